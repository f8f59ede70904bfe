"""What a layer knows besides its parameters."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import SECOND_CASTS, Casts, Float8LinearConfig, travels_as_float8
from fp8dist.kernels import Target
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.scaling.dynamic import Memo
from fp8dist.scaling.spans import Cut, Spans, matrix_spans


class Cohort:
    """The layers of one model. If one ran, all take part in the next update of histories.

    Ranks can differ in which layers ran, as with routed experts, but must reduce the same list.
    """

    def __init__(self) -> None:
        self.data_parallel: Cut | None = None
        """The user's group, for data parallelism that the weights' meshes do not show."""
        self.ran = False
        """Whether a backward has run since the last update."""
        self.expects_backward = False
        """Set by a compiled forward, since a compiled backward runs no Python."""

    def unite(self, root: nn.Module) -> None:
        """Takes in all float8 layers of `root`, however they were made."""
        for state in filter(None, map(state_of, root.modules())):
            self.data_parallel = self.data_parallel or state.cohort.data_parallel
            self.expects_backward |= state.cohort.expects_backward
            self.ran, state.cohort = self.ran or state.cohort.ran, self


class BackwardCasts:
    """The casts of one saved input. They last until each layer that saved it has had its turn."""

    def __init__(self) -> None:
        self.memo: Memo = {}
        self.readers = 0

    def take(self) -> Memo:
        memo, self.readers = self.memo, self.readers - 1
        if self.readers <= 0:
            self.memo = {}
        return memo


class SharedInput(NamedTuple):
    """The casts of an input that several layers read, such as q, k and v."""

    forward: Memo
    backward: dict[Target | None, BackwardCasts]
    """By the forward cast that they derive from."""


class Round:
    """One forward of a root module. It also serves that forward's recomputation and backward."""

    def __init__(self, root: nn.Module) -> None:
        self.root = id(root)
        self.ended = False
        self.ready: torch.Event | None = None
        """Recorded after the weights' amaxes, which FSDP reads on another stream."""
        self.last_input: tuple[Any, Any, SharedInput] | None = None
        """A weak reference to the last input, the conditions of its casts, and the casts."""


class LayerState:
    """Kept apart from the module, whose attribute writes are slow and show in its tree."""

    def __init__(self, config: Float8LinearConfig, device: torch.device, cohort: Cohort) -> None:
        self.config = config
        self.cohort = cohort
        self.histories = {
            first: AmaxHistory(config.amax_history_len, config.amax_compute_algo, device)
            for first, second in SECOND_CASTS.items()
            if any(t and t.format.observe for t in self._pair(first, second))
        }
        """By tensor: `input`, `weight` or `grad_output`."""
        self.rehearsed = False
        self.mesh: DeviceMesh | None = None
        """The widest mesh that the weight has had. FSDP hides its own axes during forward."""
        self.mesh_cuts: tuple[Cut, ...] = ()
        self._spans: tuple[object, Spans] | None = None
        self.wants_float8_gather = config.enable_fsdp_float8_all_gather
        self.tied = False
        """Whether another module holds the same weight, and may need it in high precision."""
        self.scatter_dim: int | None = None
        """The dim along which a row-parallel layer scatters its own output."""
        self.round: Round | None = None
        self.weight_amax: Tensor | None = None
        """The amax of each block of the global weight, as agreed for `round`."""
        self.kept_weight: tuple[Any, int, Memo] | None = None
        """A weak reference to the weight, its version, and its casts, under `reuse_weight_cast`."""
        self.probes: dict[str, Callable[..., None]] = {}
        """By operand, while the numerics monitor watches."""

    def __getstate__(self) -> dict[str, Any]:
        passing = {"round": None, "weight_amax": None, "kept_weight": None, "_spans": None}
        return {**vars(self), **passing, "probes": {}}

    def _pair(self, first: str, second: str) -> tuple[Target | None, Target | None]:
        return getattr(self.config._casts, first), getattr(self.config._casts, second)

    def gathers_float8(self) -> bool:
        """Whether FSDP gathers this layer's weight in float8."""
        allowed = self.wants_float8_gather and not self.tied
        return allowed and travels_as_float8(self.config, "weight")

    def weight_spans(self, weight: DTensor) -> Spans:
        """Where this rank's shard lies. Every forward asks, and the mesh is slow to answer."""
        layout = (weight.device_mesh, weight.placements, weight.shape)
        if self._spans is None or self._spans[0] != layout:
            self._spans = layout, matrix_spans(*layout)
        return self._spans[1]

    def current_round(self) -> Round | None:
        """The round that covers this moment. Outside one, weights may have changed."""
        if torch.compiler.is_compiling():
            return None
        if self.round is not None and self.round.ended and not compat.in_backward():
            self.round = self.weight_amax = None
        return self.round

    def forget_rehearsal(self) -> None:
        """Drops the amaxes of a pipeline's trial step: uninitialised inputs, gradients of 1."""
        if not self.histories or compat.in_backward():
            return
        rehearsed, self.rehearsed = self.rehearsed, compat.in_pipeline_rehearsal()
        if rehearsed:
            for history in self.histories.values():
                history.pending.zero_()

    def casts(self) -> Casts:
        """The six casts, with the delayed amaxes of this step and the monitor's probes."""
        watched = not torch.compiler.is_compiling() and self.probes
        if not self.histories and not watched:
            return self.config._casts
        changes = {}
        for first, history in self.histories.items():
            for name in (first, SECOND_CASTS[first]):
                target = getattr(self.config._casts, name)
                if target is not None and target.format.observe:
                    changes[name] = history.resolve(target)
        for name, probe in self.probes.items() if watched else ():
            if target := changes.get(name) or getattr(self.config._casts, name):
                changes[name] = target._replace(probes=(probe,))
        return self.config._casts._replace(**changes)

    def data_parallel_cuts(self, tensor_parallel: tuple[Cut, ...]) -> tuple[Cut, ...]:
        """The axes whose ranks hold other batches, if the recipe asks to reduce amax over them."""
        if not self.config.reduce_amax_over_data_parallel:
            return ()
        cuts = tuple(cut for cut in self.mesh_cuts if cut not in tensor_parallel)
        if self.cohort.data_parallel is not None:
            return (*cuts, self.cohort.data_parallel)
        if not cuts and _world_size() > math.prod(cut.ranks for cut in tensor_parallel):
            raise ValueError(
                "reduce_amax_over_data_parallel is set, but FSDP does not span other ranks, so "
                "the data-parallel ranks are unknown. Under DDP, pass data_parallel_group= to "
                "convert_to_float8_training."
            )
        return cuts


def state_of(module: nn.Module) -> LayerState | None:
    """The state of a Float8Linear, and `None` for any other module."""
    return module.__dict__.get("_float8")


def tied_states(roots: Sequence[nn.Module]) -> set[LayerState]:
    """Those of the float8 layers whose weight another module under `roots` holds too."""
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    holders = Counter(id(p) for module in modules for p in module.parameters(recurse=False))
    return {
        state
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
        if name == "weight" and holders[id(parameter)] > 1 and (state := state_of(module))
    }


def _world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
