"""RMSNorm and the gated activation on local matrices, with the casts that follow them.

Each function sends its work to one Triton kernel, or else does it as the reference that defines it.
Both compute in float32 and round once, to the result's dtype. Casts are made from that rounded
result, so they are the bytes that `quantize` would give.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.grid import Block
from fp8dist.kernels.producers import reference
from fp8dist.kernels.producers.reference import (
    ACTIVATIONS,
    Activation,
    Around,
    Norm,
    Result,
    Writes,
)
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target, needs_amax
from fp8dist.kernels.rope import Rotation
from fp8dist.kernels.tiles.tiling import MAX_EXTENT, MAX_ROW

MAX_TERMS = 3
"""The most gradients that a norm's backward adds up, such as those of q, k and v."""
_NOTHING = Around()


class Wanted(NamedTuple):
    """What the readers of a result will make of it."""

    targets: tuple[Target, ...] = ()
    is_split: bool = False
    """Whether other ranks hold the rest of each row."""
    float8_only: bool = False
    """Whether the casts are all that anyone reads."""
    shares_tokens: bool = False
    """Whether a scale that spans the tokens spans those of other ranks too."""


def kept_format(dtype: torch.dtype) -> Format:
    """The format of an input that is kept for backward. Short blocks confine an outlier."""
    return Format(dtype, (1, 64), "e8m0")


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    norm: Norm,
    wanted: Wanted,
    keep: Format | None,
    rotation: Rotation | None = None,
) -> tuple[Result, Tensor, Quantized | None]:
    """The norm of each row, the reciprocal of its root mean square, and `x` as `keep`."""
    writes = _one_pass(wanted, by_rows=True)._replace(values=True)
    if x.shape[1] <= MAX_ROW and _uses_triton(x, [writes], keep):
        from fp8dist.kernels.producers.launchers import launch_rms_norm

        return launch_rms_norm(x, weight, norm, writes, keep, rotation)
    return reference.rms_norm(x, weight, norm, writes, keep, rotation)


def rms_norm_backward(
    grad: Tensor,
    x: Operand,
    inverse_rms: Tensor,
    weight: Tensor | None,
    offset: int,
    dtype: torch.dtype,
    around: Around = _NOTHING,
) -> tuple[Result, Tensor | None]:
    """The gradient of `x`, as `dtype`, and that of the weight."""
    kept = kept_format(x.data.dtype) if isinstance(x, Quantized) else None
    if grad.shape[1] <= MAX_ROW and _uses_triton(grad, [], kept):
        from fp8dist.kernels.producers.launchers import launch_rms_norm_backward

        return launch_rms_norm_backward(grad, x, inverse_rms, weight, offset, dtype, around)
    return reference.rms_norm_backward(grad, x, inverse_rms, weight, offset, dtype, around)


def amaxes_for(wanted: Wanted, width: int) -> tuple[Block, ...]:
    """Those that a norm's backward can find for these casts of its result."""
    blocks = _one_pass(wanted, by_rows=False).amaxes if width <= MAX_ROW // 2 else ()  # registers
    return tuple([block for block in blocks if set(block) <= {1, None}])


def gated(
    gate: Tensor, up: Tensor, activation: Activation, wanted: Wanted, keep: Format | None
) -> tuple[Result, Quantized | None, Quantized | None]:
    """`activation(gate) * up`, and `gate` and `up` as `keep`."""
    by_rows = [target.format.block for target in wanted.targets[:1]] == [(1, None)]
    by_rows = by_rows and not wanted.is_split and gate.shape[1] <= MAX_ROW
    writes = _one_pass(wanted, by_rows=by_rows)
    if _uses_triton(gate, [writes], keep):
        from fp8dist.kernels.producers.launchers import launch_gated

        return launch_gated(gate, up, activation, writes, keep, by_rows=by_rows)
    return reference.gated(gate, up, activation, writes, keep)


def gated_backward(
    grad: Tensor, gate: Quantized, up: Quantized, activation: Activation, wanted: tuple[Wanted, ...]
) -> list[Result]:
    """The gradients of gate and up. For a single `wanted` they are one matrix, side by side."""
    if len(wanted) == 1 and wanted[0].targets and grad.shape[1] % MAX_EXTENT:
        wanted = (Wanted(),)  # a tile would straddle the two halves
    writes = [_two_passes(each) or _one_pass(each, by_rows=False) for each in wanted]
    if _uses_triton(grad, writes, kept_format(gate.data.dtype)):
        from fp8dist.kernels.producers.launchers import launch_gated_backward

        return launch_gated_backward(grad, gate, up, activation, writes)
    return reference.gated_backward(grad, gate, up, activation, writes)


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


def _two_passes(wanted: Wanted) -> Writes | None:
    """All casts and no values, if a first pass that only finds amaxes allows that.

    Reading the kernel's float8 inputs twice moves less than writing its result and reading that.
    """
    is_whole = wanted.float8_only and not (wanted.is_split or wanted.shares_tokens)
    is_dynamic = all([needs_amax(t) and t.earlier is None for t in wanted.targets])  # noqa: C419
    return Writes(False, wanted.targets, ()) if is_whole and is_dynamic and wanted.targets else None


def _uses_triton(x: Tensor, writes: list[Writes], kept: Format | None) -> bool:
    dtypes = [target.format.dtype for each in writes for target in each.casts]
    return backend.uses_triton(x, [*dtypes, kept.dtype] if kept else dtypes) and x.numel() > 0
