"""RMSNorm and the gated activation on local matrices, with the casts that follow them.

Each function sends its work to one Triton kernel, or else does it as the reference that defines it.
Both compute in float32 and round once, to the result's dtype. Casts are made from that rounded
result, so they are the bytes that `quantize` would give.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist.kernels import backend, lazy, reference
from fp8dist.kernels.grid import Block
from fp8dist.kernels.quantized import Format, Quantized, Target, needs_amax
from fp8dist.kernels.tiling import MAX_EXTENT, MAX_ROW

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class Wanted(NamedTuple):
    """What the readers of a result will make of it."""

    targets: tuple[Target, ...] = ()
    is_split: bool = False
    """Whether other ranks hold the rest of each row."""
    float8_only: bool = False
    """Whether the casts are all that anyone reads."""


class Writes(NamedTuple):
    """The part of that which one pass over the result can do."""

    values: bool
    casts: tuple[Target, ...]
    amaxes: tuple[Block, ...]
    """For the casts that have to wait for the rest of a block."""


class Result(NamedTuple):
    """What was written."""

    values: Tensor | None
    casts: list[tuple[Target, Quantized]]
    amaxes: dict[Block, Tensor]


class Norm(NamedTuple):
    """`x / sqrt(mean(x²) + eps) * (offset + weight)`, as `dtype`."""

    eps: float
    offset: int
    dtype: torch.dtype


def kept_format(dtype: torch.dtype) -> Format:
    """The format of an input that is kept for backward. Short blocks confine an outlier."""
    return Format(dtype, (1, 64), "e8m0")


def rms_norm(
    x: Tensor, weight: Tensor | None, norm: Norm, wanted: Wanted, keep: Format | None
) -> tuple[Result, Tensor, Quantized | None]:
    """The norm of each row, the reciprocal of its root mean square, and `x` as `keep`."""
    writes = _one_pass(wanted, by_rows=True)._replace(values=True)
    if x.shape[1] <= MAX_ROW and _uses_triton(x, [writes], keep):
        return lazy.producer_launchers.rms_norm(x, weight, norm, writes, keep)
    values = x.float()
    inverse_rms = torch.rsqrt(values.square().mean(1, keepdim=True) + norm.eps)
    y = values * inverse_rms
    if weight is not None:
        y = y * (weight.float() + norm.offset)
    return _write(y.to(norm.dtype), writes), inverse_rms, _keep(x, keep)


def rms_norm_backward(
    grad: Tensor,
    x: Quantized,
    inverse_rms: Tensor,
    weight: Tensor | None,
    offset: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x`, as `dtype`, and that of the weight."""
    if grad.shape[1] <= MAX_ROW and _uses_triton(grad, [], kept_format(x.data.dtype)):
        return lazy.producer_launchers.rms_norm_backward(
            grad, x, inverse_rms, weight, offset, dtype
        )
    normed, g, weight_grad = reference.dequantize(x) * inverse_rms, grad.float(), None
    if weight is not None:
        weight_grad = (g * normed).sum(0).to(weight.dtype)
        g = g * (weight.float() + offset)
    x_grad = (g - normed * (g * normed).mean(1, keepdim=True)) * inverse_rms
    return x_grad.to(dtype), weight_grad


def gated(
    gate: Tensor, up: Tensor, activation: Activation, wanted: Wanted, keep: Format | None
) -> tuple[Result, Quantized | None, Quantized | None]:
    """`activation(gate) * up`, and `gate` and `up` as `keep`."""
    by_rows = [target.format.block for target in wanted.targets[:1]] == [(1, None)]
    by_rows = by_rows and not wanted.is_split and gate.shape[1] <= MAX_ROW
    writes = _one_pass(wanted, by_rows=by_rows)
    if _uses_triton(gate, [writes], keep):
        return lazy.producer_launchers.gated(gate, up, activation, writes, keep, by_rows=by_rows)
    y = ACTIVATIONS[activation](gate.float()) * up.float()
    return _write(y.to(gate.dtype), writes), _keep(gate, keep), _keep(up, keep)


def gated_backward(
    grad: Tensor, gate: Quantized, up: Quantized, activation: Activation, wanted: tuple[Wanted, ...]
) -> list[Result]:
    """The gradients of gate and up. For a single `wanted` they are one matrix, side by side."""
    if len(wanted) == 1 and wanted[0].targets and grad.shape[1] % MAX_EXTENT:
        wanted = (Wanted(),)  # a tile would straddle the two halves
    writes = [_one_pass(each, by_rows=False) for each in wanted]
    if _uses_triton(grad, writes, kept_format(gate.data.dtype)):
        return lazy.producer_launchers.gated_backward(grad, gate, up, activation, writes)
    g, z = grad.float(), reference.dequantize(gate)
    gate_grad = _times_derivative(g * reference.dequantize(up), z, activation).to(grad.dtype)
    up_grad = (g * ACTIVATIONS[activation](z)).to(grad.dtype)
    if len(writes) == 1:
        return [_write(torch.cat([gate_grad, up_grad], dim=1), writes[0])]
    return [_write(gate_grad, writes[0]), _write(up_grad, writes[1])]


def _times_derivative(g: Tensor, z: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(g, z)  # type: ignore[no-any-return]
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(g, z, approximate=approximate)  # type: ignore[no-any-return]


def _one_pass(wanted: Wanted, *, by_rows: bool) -> Writes:
    """What a kernel can write whose programs each hold whole rows, or else a square tile."""
    casts, amaxes = [], []
    for target in wanted.targets:
        rows, cols = block = target.format.block
        if by_rows:  # a transpose, or an amax for each column, would go a few bytes at a time
            holds_blocks = rows == 1 and not (cols is None and wanted.is_split)
            can_cast, can_reduce = target.dim == 1, cols is None
        else:
            holds_blocks = None not in block
            can_cast, can_reduce = True, not holds_blocks
        if can_cast and (holds_blocks or not needs_amax(target)):
            casts.append(target)
        elif can_reduce and needs_amax(target) and block not in amaxes:
            amaxes.append(block)
    is_complete = wanted.float8_only and 0 < len(casts) == len(wanted.targets)
    return Writes(not is_complete, tuple(casts), tuple(amaxes))


def _write(values: Tensor, writes: Writes) -> Result:
    casts = reference.quantize(values, writes.casts, (0, 0))
    return Result(
        values if writes.values else None,
        [(target, casts[at]) for at, target in enumerate(writes.casts)],
        {block: reference.amax(values, block, (0, 0)) for block in writes.amaxes},
    )


def _keep(x: Tensor, format: Format | None) -> Quantized | None:
    return None if format is None else reference.quantize(x, [Target(format)], (0, 0))[0]


def _uses_triton(x: Tensor, writes: list[Writes], kept: Format | None) -> bool:
    dtypes = [target.format.dtype for each in writes for target in each.casts]
    return backend.uses_triton(x, [*dtypes, kept.dtype] if kept else dtypes) and x.numel() > 0
