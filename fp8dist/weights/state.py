"""The state of one weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import SECOND_CASTS, Casts, Float8LinearConfig, travels_as_float8
from fp8dist.kernels import Format, Target
from fp8dist.scaling.cache import CastCache, KnownCasts
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.scaling.spans import MeshAxis, Spans, mesh_axis, tensor_spans
from fp8dist.tensor.float8_tensor import Float8Tensor


class _CachedSpans(NamedTuple):
    layout: object
    spans: Spans


class WeightState:
    """All that is known about one weight, and about the three matmuls that use it.

    The last two dims of the weight are a matrix, and any dims before them stack such matrices, as
    experts do. No scale crosses from one matrix to the next. The state lasts as long as its layer
    has this recipe. It does not hold the parameter, which sharding and loading replace.
    """

    frozen_as: Format | None = None
    """Set if the weight is stored in a format that its matmuls decode, and not as their cast."""

    def __init__(self, config: Float8LinearConfig, weight: Tensor, *, transposed: bool) -> None:
        self.config = config
        self.name = ""
        """The name of its layer in the model, for messages."""
        self.transposed = transposed
        """Whether the matrix is stored as (in, out), and not as `nn.Linear`'s (out, in)."""
        self._recipe = _for_stack(config._casts) if weight.ndim == 3 else config._casts
        experts = weight.shape[0] if weight.ndim == 3 else None
        self.histories = {
            tensor: AmaxHistory(
                config.amax_history_len, config.amax_compute_algo, weight.device, experts
            )
            for tensor in SECOND_CASTS
            if _is_delayed(config, tensor)
        }
        """By tensor: `input`, `weight` or `grad_output`."""
        self.mesh: DeviceMesh | None = None
        """The widest mesh that the weight has had. FSDP hides its own axes during forward."""
        self.mesh_axes: tuple[MeshAxis, ...] = ()
        self.recipe_is_checked = True
        """Whether the ranks of `mesh` have compared their recipes."""
        self.wants_float8_gather = config.enable_fsdp_float8_all_gather
        self.tied = False
        """Whether another module holds the same weight, and may need it in high precision."""
        self.probes: dict[str, Callable[..., None]] = {}
        """By operand, while the numerics monitor watches."""
        self.warnings: set[str] = set()
        self._spans: _CachedSpans | None = None
        self._casts: CastCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "probes": {}, "_spans": None, "_casts": None}

    def follow(self, weight: Tensor, *, moved: bool) -> bool:
        """Takes note of a parameter that was assigned, loaded or moved. It talks to no other rank.

        Returns whether the parameter is sharded over more mesh axes than any before it.
        """
        self.drop_cached_casts()
        device, is_wider = weight.device, False
        if isinstance(weight, DTensor):
            mesh = weight.device_mesh
            is_wider = self.mesh is None or mesh.ndim > self.mesh.ndim
            if is_wider:
                axes = (mesh_axis(mesh, mesh_dim) for mesh_dim in range(mesh.ndim))
                self.mesh, self.mesh_axes = mesh, tuple(axis for axis in axes if axis.ranks > 1)
                self.recipe_is_checked = False
            if device.type not in ("meta", mesh.device_type):  # offloaded to the CPU
                device = torch.empty(0, device=mesh.device_type).device
        for history in self.histories.values():
            if moved or is_wider or history.values.is_meta:
                history.move(device)
        return is_wider

    def request_float8_gather(self, *, tied: bool) -> None:
        """Asks for what `enable_fsdp_float8_all_gather` does. Call it before sharding."""
        self.wants_float8_gather, self.tied = True, tied

    def gathers_float8(self) -> bool:
        """Whether FSDP gathers this weight in float8."""
        allowed = self.wants_float8_gather and not self.tied
        return allowed and travels_as_float8(self.config, "weight")

    def spans(self, weight: DTensor) -> Spans:
        """Where this rank's shard lies. Every forward asks, and the mesh is slow to answer."""
        layout = (weight.device_mesh, weight.placements, weight.shape)
        if self._spans is None or self._spans.layout != layout:
            self._spans = _CachedSpans(layout, tensor_spans(*layout))
        return self._spans.spans

    def casts(self) -> Casts:
        """The six casts, with the delayed amaxes of this step and the monitor's probes."""
        compiling = torch.compiler.is_compiling()
        watched = not compiling and self.probes
        if not (self.histories or watched or compiling):
            return self._recipe
        changes = {}
        for name in Casts._fields if compiling else ():
            target = getattr(self._recipe, name)
            if target is not None and target.format.static_scale is not None:
                fixed = compat.specialized(target.format.static_scale)
                changes[name] = target._replace(format=target.format._replace(static_scale=fixed))
        for first, history in self.histories.items():
            for name in (first, SECOND_CASTS[first]):
                target = getattr(self._recipe, name)
                if target is not None and target.format.observe:
                    changes[name] = history.resolve(target)
        for name, probe in self.probes.items() if watched else ():
            if target := changes.get(name) or getattr(self._recipe, name):
                changes[name] = target._replace(probes=(probe,))
        return self._recipe._replace(**changes)

    def stored_cast(self) -> Target | None:
        """Forward's cast of the weight, with its blocks in the order of the parameter's dims."""
        target = self.casts().weight
        if target is None or not self.transposed:
            return target
        *stack, outs, ins = target.format.block
        return target._replace(format=target.format._replace(block=(*stack, ins, outs)))

    def cached_casts(self, weight: Tensor) -> KnownCasts | None:
        """The casts of the weight since the last optimizer step, or write that autograd saw."""
        if compat.current_dispatch_mode() is not None:
            return None
        local = compat.local_tensor(weight)
        local = local._data if isinstance(local, Float8Tensor) else local
        self._casts = self._casts or CastCache()
        layout = id(weight), local.storage_offset(), local.stride()
        # Not the weight as the owner, which a weak reference would keep `Module.to` from swapping.
        return self._casts.of(weight, local, layout, owner=local.untyped_storage())

    def drop_cached_casts(self) -> None:
        self._casts = None

    def is_first_warning(self, subject: str) -> bool:
        """Whether to warn of this now. Each warning is given once."""
        is_first = subject not in self.warnings
        self.warnings.add(subject)
        return is_first


def _for_stack(casts: Casts) -> Casts:
    """The casts of a layer whose weight is a stack."""
    first, second = casts.weight, casts.weight_for_grad_input
    return casts._replace(
        weight=first and first.for_stack(), weight_for_grad_input=second and second.for_stack()
    )


def _is_delayed(config: Float8LinearConfig, tensor: str) -> bool:
    targets = (getattr(config._casts, name) for name in (tensor, SECOND_CASTS[tensor]))
    return any(target is not None and target.format.observe for target in targets)
