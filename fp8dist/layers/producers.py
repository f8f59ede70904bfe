"""RMSNorm and the gated activation as autograd functions that keep float8 for their backward.

A result is an ordinary tensor, which any code may read. The casts that its kernel made go to
the forward pass's cache, where the float8 layers find them. Only a result that no other code can
see leaves out its high-precision values, and is a `Float8Tensor`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.config.casts import native_dtype
from fp8dist.kernels import Format, Quantized, producers
from fp8dist.kernels.producers import Activation, Norm, Result, Wanted
from fp8dist.kernels.quantized import from_parts
from fp8dist.layers.modes import refuse_double_backward
from fp8dist.scaling.cache import CastCache, KnownCasts
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.tensor import blocks
from fp8dist.tensor.float8_tensor import high_precision, unwrap, wrap

_NO_DOUBLE_BACKWARD = "a fused norm or activation", "Convert the model without fuse=True."


class Ahead(NamedTuple):
    """What to make of a result for the layers that read it, and where they will look."""

    wanted: Wanted = Wanted()
    cache: CastCache | None = None
    histories: tuple[AmaxHistory, ...] = ()
    """Those for which its delayed casts hold."""


class Gate(NamedTuple):
    """One call of a gated activation."""

    activation: Activation
    output: Ahead
    gradients: tuple[Ahead, ...]
    """For the layers that made gate and up, or for the one that made both."""


def rms_norm(x: Tensor, weight: Tensor | None, norm: Norm, ahead: Ahead) -> Tensor:
    """Normalizes a local tensor along its last dim."""
    return _RMSNorm.apply(x, weight, norm, ahead, _has_backward(x, weight))  # type: ignore[no-any-return]


def gated(gate: Tensor, up: Tensor | None, call: Gate) -> Tensor:
    """`activation(gate) * up` of local tensors. Without `up`, it is the second half of `gate`."""
    return _Gated.apply(gate, up, call, _has_backward(gate, up))  # type: ignore[no-any-return]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, norm: Norm, ahead: Ahead, keeps: bool
    ) -> Tensor:
        keep = _kept_format() if keeps else None
        result, inverse_rms, kept = producers.rms_norm(_matrix(x), weight, norm, ahead.wanted, keep)
        if kept is not None:
            ctx.save_for_backward(inverse_rms, weight, *_to_save(kept))
            ctx.offset, ctx.dtype, ctx.grid = norm.offset, x.dtype, kept.grid
        return _deliver(result, ahead, x.shape, norm.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(*_NO_DOUBLE_BACKWARD)
        inverse_rms, weight, *parts = ctx.saved_tensors
        x_grad, weight_grad = producers.rms_norm_backward(
            _matrix(grad), from_parts(parts, ctx.grid), inverse_rms, weight, ctx.offset, ctx.dtype
        )
        return compat.reshape_new(x_grad, grad.shape), weight_grad, None, None, None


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
        refuse_double_backward(*_NO_DOUBLE_BACKWARD)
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
