"""RMSNorm and the gated activation as autograd functions that keep float8 for their backward.

A result is an ordinary tensor, which any code may read. The casts that its kernel made go to
`premade`, where the float8 layers find them. Only a result that no other code can see leaves out
its high-precision values, and is a `Float8Tensor`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.config.casts import native_dtype
from fp8dist.kernels import Format, Quantized, premade, producers
from fp8dist.kernels.producers import Activation, Norm, Result, Wanted
from fp8dist.layers.modes import refuse_double_backward
from fp8dist.tensor import blocks
from fp8dist.tensor.float8_tensor import high_precision, unwrap, wrap

_NO_DOUBLE_BACKWARD = "a fused norm or activation", "Convert the model without fuse=True."


class Gate(NamedTuple):
    """One call of a gated activation."""

    activation: Activation
    output: Wanted
    gradients: tuple[Wanted, ...]
    """By the layers that made gate and up, or by the one that made both."""


def rms_norm(x: Tensor, weight: Tensor | None, norm: Norm, wanted: Wanted) -> Tensor:
    """Normalizes a local tensor along its last dim."""
    return _RMSNorm.apply(x, weight, norm, wanted, _has_backward(x, weight))  # type: ignore[no-any-return]


def gated(gate: Tensor, up: Tensor | None, call: Gate) -> Tensor:
    """`activation(gate) * up` of local tensors. Without `up`, it is the second half of `gate`."""
    return _Gated.apply(gate, up, call, _has_backward(gate, up))  # type: ignore[no-any-return]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, norm: Norm, wanted: Wanted, keeps: bool
    ) -> Tensor:
        keep = _kept_format() if keeps else None
        result, inverse_rms, kept = producers.rms_norm(_matrix(x), weight, norm, wanted, keep)
        if kept is not None:
            ctx.save_for_backward(*_to_save(kept), inverse_rms, weight)
            ctx.offset, ctx.dtype = norm.offset, x.dtype
        return _deliver(result, x.shape, norm.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(*_NO_DOUBLE_BACKWARD)
        data, scale, inverse_rms, weight = ctx.saved_tensors
        x_grad, weight_grad = producers.rms_norm_backward(
            _matrix(grad), _kept(data, scale), inverse_rms, weight, ctx.offset, ctx.dtype
        )
        return compat.reshape_new(x_grad, grad.shape), weight_grad, None, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, call: Gate, keeps: bool) -> Tensor:
        z, u = _matrix(gate).chunk(2, dim=1) if up is None else (_matrix(gate), _matrix(up))
        keep = _kept_format() if keeps else None
        result, kept_z, kept_u = producers.gated(z, u, call.activation, call.output, keep)
        if kept_z is not None and kept_u is not None:
            ctx.save_for_backward(*_to_save(kept_z), *_to_save(kept_u))
            ctx.activation, ctx.wanted = call.activation, call.gradients
        return _deliver(result, (*gate.shape[:-1], z.shape[1]), gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(*_NO_DOUBLE_BACKWARD)
        z_data, z_scale, u_data, u_scale = ctx.saved_tensors
        wanted = ctx.wanted
        # Anomaly detection reads every gradient.
        if torch.compiler.is_compiling() or torch.is_anomaly_enabled():
            wanted = (Wanted(),) * len(wanted)
        results = producers.gated_backward(
            _matrix(grad), _kept(z_data, z_scale), _kept(u_data, u_scale), ctx.activation, wanted
        )
        if len(results) == 1:
            shape = (*grad.shape[:-1], 2 * grad.shape[-1])
            return _deliver(results[0], shape, grad.dtype), None, None, None
        gate_grad, up_grad = (_deliver(result, grad.shape, grad.dtype) for result in results)
        return gate_grad, up_grad, None, None


def _deliver(result: Result, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if result.values is not None:
        values = compat.reshape_new(result.values, shape)
        premade.offer(values, result.casts, result.amaxes)
        return values
    (_, first), *others = result.casts
    first = blocks.from_matrix(first, shape)
    premade.offer(first.data, others, {})  # so that they are not derived from the first's bytes
    return wrap(first, dtype)


def _matrix(x: Tensor) -> Tensor:
    return high_precision(unwrap(x), x.dtype).reshape(-1, x.shape[-1])


def _kept_format() -> Format:
    return producers.kept_format(native_dtype("e4m3"))


def _to_save(kept: Quantized) -> tuple[Tensor, Tensor]:
    """A compiler would rather save the high-precision input, and cast it in backward."""
    return compat.not_recomputed(kept.data), compat.not_recomputed(kept.scale)


def _kept(data: Tensor, scale: Tensor) -> Quantized:
    return Quantized(data, scale, _kept_format().block, (0, 0))


def _has_backward(first: Tensor, second: Tensor | None) -> bool:
    needs_grad = first.requires_grad or (second is not None and second.requires_grad)
    return needs_grad and torch.is_grad_enabled()
