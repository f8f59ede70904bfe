"""RMSNorm and the gated activation as autograd functions that keep float8 for their backward.

A result is an ordinary tensor, which any code may read. The casts that its kernel made go to
the forward pass's cache, where the float8 layers find them. Only a result that no other code can
see leaves out its high-precision values, and is a `Float8Tensor`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.config.casts import native_dtype
from fp8dist.kernels import Format, Quantized, producers
from fp8dist.kernels.producers import Activation, Around, Norm, Result, Wanted
from fp8dist.kernels.quantized import from_parts
from fp8dist.kernels.rope import Rotation
from fp8dist.layers import modes, pending
from fp8dist.scaling.cache import CastCache, KnownCasts
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.tensor import blocks
from fp8dist.tensor.float8_tensor import high_precision, unwrap, wrap

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
"""Those that the kernels take."""


class Ahead(NamedTuple):
    """What to make of a result for the layers that read it, and where they will look."""

    wanted: Wanted = Wanted()
    cache: CastCache | None = None
    histories: tuple[AmaxHistory, ...] = ()
    """Those for which its delayed casts hold."""


class NormCall(NamedTuple):
    """One call of a norm."""

    norm: Norm
    ahead: Ahead = Ahead()
    keeps_float8: bool = True
    """Whether backward gets the input in float8, or as it is."""
    takes_terms: bool = False
    """Whether the layers that read the result leave it to its backward to add their gradients."""
    residual: Ahead | None = None
    """If its backward waits to add the gradient of the residual stream: who will read that sum."""
    rotation: Rotation | None = None


class Gate(NamedTuple):
    """One call of a gated activation."""

    activation: Activation
    output: Ahead
    gradients: tuple[Ahead, ...]
    """For the layers that made gate and up, or for the one that made both."""


def rms_norm(x: Tensor, weight: Tensor | None, call: NormCall) -> Tensor:
    """Normalizes a local tensor along its last dim."""
    keeps = _has_backward(x, weight)
    if call.residual is not None and keeps and weight is not None and weight.requires_grad:
        weight = pending.Settled.apply(weight)
    return _RMSNorm.apply(x, weight, call, keeps)  # type: ignore[no-any-return]


def refuse_double_backward() -> None:
    modes.refuse_double_backward("a fused module", "Convert the model without fuse=True.")


def gated(gate: Tensor, up: Tensor | None, call: Gate) -> Tensor:
    """`activation(gate) * up` of local tensors. Without `up`, it is the second half of `gate`."""
    return _Gated.apply(gate, up, call, _has_backward(gate, up))  # type: ignore[no-any-return]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, call: NormCall, keeps: bool) -> Tensor:
        norm, matrix, rotation = call.norm, _matrix(x), call.rotation
        keep = _kept_format() if keeps and call.keeps_float8 else None
        wanted = call.ahead.wanted
        result, inverse_rms, kept = producers.rms_norm(matrix, weight, norm, wanted, keep, rotation)
        if keeps:
            tables = (None, None) if rotation is None else rotation[:2]
            parts = [x] if kept is None else _to_save(kept)
            ctx.save_for_backward(inverse_rms, weight, *tables, *parts)
            ctx.offset, ctx.dtype, ctx.grid = norm.offset, x.dtype, kept and kept.grid
            ctx.rotation = rotation and rotation[2:]
            ctx.takes_terms, ctx.residual = call.takes_terms, call.residual
        return _deliver(result, call.ahead, x.shape, norm.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        inverse_rms, weight, cos, sin, *parts = ctx.saved_tensors
        x = _matrix(parts[0]) if ctx.grid is None else from_parts(parts, ctx.grid)
        rotation = None if cos is None else Rotation(cos, sin, *ctx.rotation)
        grad, *terms = (grad,) if torch.compiler.is_compiling() else pending.terms_of(grad)
        offset, dtype, ahead = ctx.offset, ctx.dtype, ctx.residual or Ahead()
        waits = ctx.residual is not None and not torch.compiler.is_compiling()
        if waits and weight is not None and not compat.wanted_gradients(ctx, 2)[1]:
            weight = weight.clone()  # no `Settled` runs the kernel before FSDP frees the weight
        amaxes = producers.amaxes_for(ahead.wanted, grad.shape[-1])

        def gradients(residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
            addend = None if residual is None else _matrix(residual)
            around = Around(tuple([_matrix(term) for term in terms]), rotation, addend, amaxes)
            x_grad, weight_grad = producers.rms_norm_backward(
                _matrix(grad), x, inverse_rms, weight, offset, dtype, around
            )
            return _deliver(x_grad, ahead, grad.shape, dtype), weight_grad

        if not waits:
            return *gradients(), None, None
        return *_with_the_residuals(gradients, grad, dtype, weight), None, None


def _with_the_residuals(
    gradients: Callable[..., tuple[Tensor, Any]],
    like: Tensor,
    dtype: torch.dtype,
    weight: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Puts the kernel off until autograd adds the gradient of the residual stream to that of `x`.

    It does so right after the norm's backward, and so before anything reads the weight's gradient.
    """
    of_weight: list[Tensor] = []

    def of_x(residual: Tensor | None = None) -> Tensor:
        x_grad, weight_grad = gradients(residual)
        of_weight.append(weight_grad)
        return x_grad

    def settle() -> Tensor:
        if not of_weight:  # nothing was added
            x_grad.value()
        return of_weight[0]

    x_grad = pending.deferred(like, dtype, of_x, plus=of_x)
    return x_grad, None if weight is None else pending.deferred(weight, weight.dtype, settle)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, call: Gate, keeps: bool) -> Tensor:
        z, u = _matrix(gate).chunk(2, dim=1) if up is None else (_matrix(gate), _matrix(up))
        keep = _kept_format() if keeps else None
        result, kept_z, kept_u = producers.gated(z, u, call.activation, call.output.wanted, keep)
        if kept_z is not None and kept_u is not None:
            ctx.save_for_backward(*_to_save(kept_z), *_to_save(kept_u))
            ctx.activation, ctx.ahead, ctx.grid = call.activation, call.gradients, kept_z.grid
        return _deliver(result, call.output, (*gate.shape[:-1], z.shape[1]), gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        parts, ahead = ctx.saved_tensors, ctx.ahead
        half = len(parts) // 2
        z, u = from_parts(parts[:half], ctx.grid), from_parts(parts[half:], ctx.grid)
        # Anomaly detection reads every gradient.
        if torch.compiler.is_compiling() or torch.is_anomaly_enabled():
            ahead = (Ahead(),) * len(ahead)
        wanted = tuple([each.wanted for each in ahead])
        results = producers.gated_backward(_matrix(grad), z, u, ctx.activation, wanted)
        if len(results) == 1:
            shape = (*grad.shape[:-1], 2 * grad.shape[-1])
            return _deliver(results[0], ahead[0], shape, grad.dtype), None, None, None
        gate_grad, up_grad = (
            _deliver(results[at], ahead[at], grad.shape, grad.dtype) for at in (0, 1)
        )
        return gate_grad, up_grad, None, None


def _deliver(result: Result, ahead: Ahead, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    casts = result.casts
    if result.values is not None:
        y = memory = compat.reshape_new(result.values, shape)
    else:  # the other cast is offered, so that it is not derived from the first's bytes
        first, casts = blocks.from_matrix(casts[0][1], shape), casts[1:]
        y, memory = wrap(first, dtype), first.data
    if ahead.cache is not None:
        made = {target[:2]: cast for target, cast in casts}
        ahead.cache.offer(memory, KnownCasts(made, result.amaxes, ahead.histories, is_local=True))
    return y


def _matrix(x: Tensor) -> Tensor:
    return high_precision(unwrap(x), x.dtype).reshape(-1, x.shape[-1])


def _kept_format() -> Format:
    return producers.kept_format(native_dtype("e4m3"))


def _to_save(kept: Quantized) -> list[Tensor]:
    """A compiler would rather save the high-precision input, and cast it in backward."""
    return [compat.not_recomputed(part) for part in kept.parts]


def _has_backward(first: Tensor, second: Tensor | None) -> bool:
    needs_grad = first.requires_grad or (second is not None and second.requires_grad)
    return needs_grad and torch.is_grad_enabled()
