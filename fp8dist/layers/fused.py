"""The modules that `fuse=True` makes of RMSNorms, gated MLPs and attention.

Each keeps its class as a base, whose `forward` serves any call that the kernels do not cover.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement

from fp8dist import compat
from fp8dist.kernels.producers import ACTIVATIONS, Activation, Norm
from fp8dist.layers import producers, readers, rotary
from fp8dist.layers.linear import Float8Linear
from fp8dist.layers.producers import DTYPES, Ahead, NormCall
from fp8dist.names import class_before
from fp8dist.runtime import ModuleState
from fp8dist.runtime.model import ensure_state


class NormForm(NamedTuple):
    """How a module spells an RMSNorm."""

    weight: str | None
    eps: str
    """The names of its attributes."""
    offset: int
    """The gain is this plus the weight."""
    promotes: bool
    """Whether a wider dtype of the weight becomes that of the output."""
    readers: tuple[Float8Linear, ...] = ()
    between: tuple[nn.Module, ...] = ()
    """The modules through which the output reaches them, such as attention."""
    has_residual: bool = False
    """Whether its input is also added to what comes after it."""
    keeps_float8: bool = True


class GateForm(NamedTuple):
    """How a module spells `down(activation(gate(x)) * up(x))`."""

    activation: Activation
    inputs: tuple[str, ...]
    """The names of gate and up, or of the one layer whose output has them side by side."""
    down: str
    skipped: tuple[tuple[str, type[nn.Module]], ...] = ()
    """The name and class of each child that the kernel stands in for, such as the activation."""
    up_first: bool = False
    """Whether it calls up before gate. Hooks would see that, and so would an adapter's dropout."""


class AttentionForm(NamedTuple):
    """Where a module's `forward` rotates its queries and keys."""

    function: str
    """The name of the global that it calls."""
    norms: tuple[str, ...] = ()
    """The names of those whose output goes to that call alone."""


Form = NormForm | GateForm | AttentionForm


class Fused(nn.Module):
    """Goes before the class of a fused module. Its form is `_float8.fusion`."""

    _float8: ModuleState

    def _instead_of(self, own_forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = [*args, *kwargs.values()]
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and not compat.is_exporting():
            y = self._fused_forward(inputs[0])
            if y is not None:
                return y
        return own_forward(self, *args, **kwargs)

    def _fused_forward(self, x: Tensor) -> Any:
        """`None` leaves the call to the module's own `forward`."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class exists only in this process.
        return new_fused, type(self).__bases__, self.__getstate__()


class FusedNorm(Fused):
    def _fused_forward(self, x: Tensor) -> Tensor | rotary.Unnormed | None:
        form: NormForm = self._float8.fusion
        weight = None if form.weight is None else getattr(self, form.weight)
        if x.dtype not in DTYPES or x.ndim == 0 or not _fits_norm(x, weight):
            return None
        dtype = x.dtype
        if weight is not None and form.promotes:
            dtype = torch.promote_types(dtype, weight.dtype)
        norm = Norm(compat.specialized(eps_of(self, form.eps)), form.offset, dtype)
        is_plain = not torch.compiler.is_compiling() and not compat.is_wrapper(x)
        if is_plain and self in (rotary.waiting_norms.get() or ()):
            return rotary.Unnormed(x, weight, norm)
        is_unseen = not _casts_later() and not _is_watched(self, form)
        ahead = readers.ahead_of_readers(form.readers if is_unseen else ())
        call = NormCall(norm, ahead, form.keeps_float8)
        if is_unseen and is_plain:
            call = call._replace(takes_terms=len(form.readers) > 1)
            if form.has_residual and x.grad_fn is not None:
                call = call._replace(residual=readers.ahead_of_the_stream(form.readers))
        if not isinstance(x, DTensor):
            return producers.rms_norm(x, weight, call)
        if isinstance(weight, DTensor):
            grads = [Partial() if at.is_shard() else at for at in x.placements]
            weight = weight.to_local(grad_placements=grads)
        return _like(x, producers.rms_norm(x.to_local(), weight, call), ahead)


class FusedGatedMLP(Fused):
    _was_intact = True

    def _takes_the_kernel(self, form: GateForm) -> bool:
        """A recomputation must save what its forward did, although a hook may be gone by then."""
        if torch.compiler.is_compiling():
            return is_intact(self, form)
        if not compat.in_backward():
            self.__dict__["_was_intact"] = is_intact(self, form)
        return self._was_intact

    def _fused_forward(self, x: Tensor) -> Tensor | None:
        form: GateForm = self._float8.fusion
        if not self._takes_the_kernel(form):
            return None
        layers, down = [getattr(self, name) for name in form.inputs], getattr(self, form.down)
        is_eager, gradients = not torch.compiler.is_compiling(), (Ahead(),) * len(layers)
        if is_eager:  # before the calls, in which a hook may remove itself
            gradients = tuple([readers.ahead_of(layer, "grad_output") for layer in layers])
        order = -1 if form.up_first else 1
        outputs = [layer(x) for layer in layers[::order]][::order]
        gate, up = outputs[0], outputs[1] if len(outputs) == 2 else None
        if not _fits_gate(gate, up):
            gate, up = gate.chunk(2, dim=-1) if up is None else (gate, up)
            return down(ACTIVATIONS[form.activation](gate) * up)  # type: ignore[no-any-return]
        output = readers.ahead_of(down, "input") if is_eager else Ahead()
        call = producers.Gate(form.activation, output, gradients)
        if not isinstance(gate, DTensor) or not isinstance(up, DTensor):
            return down(producers.gated(gate, up, call))  # type: ignore[no-any-return]
        return down(_like(gate, producers.gated(gate.to_local(), up.to_local(), call), output))  # type: ignore[no-any-return]


class FusedAttention(Fused):
    _waiting: Sequence[str] = ()

    def _instead_of(self, own_forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiler fuses the rotation by itself
            return own_forward(self, *args, **kwargs)
        form: AttentionForm = self._float8.fusion
        if not compat.in_backward():  # a recomputation must save what its forward did
            self.__dict__["_waiting"] = [name for name in form.norms if _can_wait(self, name)]
        norms = [getattr(self, name) for name in self._waiting]
        with rotary.standing_in(globals_of(own_forward), form.function, norms):
            return own_forward(self, *args, **kwargs)


def globals_of(forward: Callable[..., Any]) -> dict[str, Any]:
    """Those of the function itself, and not of a decorator."""
    return getattr(inspect.unwrap(forward), "__globals__", {})


def gate_of_experts(experts: nn.Module, both: Tensor) -> Tensor | None:
    """The gated activation of grouped rows, or `None` if the experts are not fused."""
    form = ensure_state(experts).fusion
    if not isinstance(form, GateForm) or not is_intact(experts, form) or compat.is_exporting():
        return None
    if not _fits_gate(both, None):
        return None
    call = producers.Gate(form.activation, Ahead(), (Ahead(),))
    # A bias fills the rows of padding, which the layer must clear before it casts. An adapter
    # reads the activation and the gradient in high precision.
    if not (torch.compiler.is_compiling() or experts.has_bias or experts.lora_scale):
        output = readers.ahead_of_experts(experts, form.down, "input")
        gradient = readers.ahead_of_experts(experts, form.inputs[0], "grad_output")
        call = producers.Gate(form.activation, output, (gradient,))
    return producers.gated(both, None, call)


def fuse(module: nn.Module, form: Form) -> None:
    """Turns the module itself into a fused one, so that all that refers to it stays valid."""
    if not isinstance(module, Fused):
        kinds = {NormForm: FusedNorm, GateForm: FusedGatedMLP, AttentionForm: FusedAttention}
        plain = type(module)
        module.__class__ = _fused_class(kinds[type(form)], plain, plain.forward)  # type: ignore[arg-type]
    ensure_state(module).fusion = form


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before it was fused."""
    plain: type[nn.Module] = class_before(type(module), Fused)
    return plain


def new_fused(kind: type[Fused], plain: type[nn.Module]) -> Fused:
    """An empty module, for pickle and `copy` to fill."""
    return object.__new__(_fused_class(kind, plain, plain.forward))  # type: ignore[arg-type]


def eps_of(norm: nn.Module, name: str) -> float:
    """`nn.RMSNorm` takes `None` for the precision of the dtype that it computes in."""
    eps: float | None = getattr(norm, name)
    return torch.finfo(torch.float32).eps if eps is None else eps


def is_intact(module: nn.Module, form: GateForm) -> bool:
    """Whether no child that the kernel stands in for has been replaced, or given a hook."""
    for name, kind in form.skipped:
        child = getattr(module, name)
        if type(child) is not kind or not _is_unseen(child):
            return False
    return True


def _is_unseen(module: nn.Module) -> bool:
    if compat.runs_hooks(module) or "forward" in module.__dict__:
        return False
    return all([_is_unseen(child) for child in module.children()])  # noqa: C419


def _can_wait(attention: nn.Module, name: str) -> bool:
    """Whether nothing but attention's own code would meet what this norm returns."""
    norm = getattr(attention, name)
    return isinstance(norm, FusedNorm) and _is_unseen(norm) and not compat.is_compiled(norm)


def _is_watched(norm: nn.Module, form: NormForm) -> bool:
    """Whether a hook gets the output. A write through `.data` would miss casts made ahead."""
    return any(map(compat.runs_foreign_hooks, (norm, *form.between, *form.readers)))


@functools.cache
def _fused_class(
    kind: type[Fused], plain: type[nn.Module], own_forward: Callable[..., Any]
) -> type[Fused]:
    # With the signature of the original, since a caller or a style may name the input.
    @functools.wraps(own_forward)
    def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
        if plain.forward is not own_forward:  # the class has been patched since
            return plain.forward(self, *args, **kwargs)
        return self._instead_of(own_forward, args, kwargs)

    return type(f"Fused{plain.__name__}", (kind, plain), {"forward": forward})


def _casts_later() -> bool:
    """A compiler fuses the layers' own casts, and inference mode would hide a write to a result."""
    return torch.compiler.is_compiling() or torch.is_inference_mode_enabled()


def _fits_norm(x: Tensor, weight: Tensor | None) -> bool:
    """Whether each rank has whole rows, and the whole weight."""
    if weight is not None and (weight.shape != x.shape[-1:] or weight.dtype not in DTYPES):
        return False
    if not isinstance(x, DTensor):
        return not isinstance(weight, DTensor) and not x.is_nested
    if weight is not None:
        is_whole = isinstance(weight, DTensor) and weight.device_mesh == x.device_mesh
        if not is_whole or not all([at.is_replicate() for at in weight.placements]):  # type: ignore[attr-defined]  # noqa: C419
            return False
    return all([_splits_rows_only(at, x.ndim) for at in x.placements])  # noqa: C419


def _splits_rows_only(placement: Placement, ndim: int) -> bool:
    return placement.is_replicate() or (placement.is_shard() and not placement.is_shard(ndim - 1))


def _fits_gate(gate: Tensor, up: Tensor | None) -> bool:
    """Whether each rank has the same elements of both, and not a part of a sum."""
    if gate.dtype not in DTYPES or gate.shape[-1] == 0:
        return False
    if up is not None and (up.dtype != gate.dtype or up.shape != gate.shape):
        return False
    if not isinstance(gate, DTensor) or not isinstance(up, DTensor):
        return not isinstance(gate, DTensor) and not isinstance(up, DTensor)
    is_summed = not any([at.is_partial() for at in gate.placements])  # noqa: C419
    return is_summed and gate.placements == up.placements


def _like(x: DTensor, local: Tensor, ahead: Ahead) -> DTensor:
    y = compat.wrap_local(local, x.device_mesh, x.placements, x.shape)
    if ahead.cache is not None:
        ahead.cache.note_wrapper(local, y)
    return y
