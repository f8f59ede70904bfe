"""Plans and launches the Triton matmul. Importing this module imports Triton.

Both operands are turned so that K is their last dim, and have no offset along it.
"""

import functools
import math

import torch
import triton.language as tl
from torch import Tensor

from fp8dist.kernels import hardware
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.matmul import kernels
from fp8dist.kernels.quantized import Quantized
from fp8dist.kernels.rows import TILE, Groups
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, Source, describe, grid, matrix
from fp8dist.kernels.tiles.launch import Launch, Varying

_STEP_BYTES = 128
"""Of each row, in a step along K. Triton's usual stages then fit every GPU's shared memory."""
_WARPS = 8


def multiply(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    out_dtype: torch.dtype,
    groups: Groups | None = None,
    *,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    scales_span_groups: bool = False,
) -> Tensor:
    """`a @ b.mT + bias`. `groups` lie along the rows of `a` if `b` is a stack, else along K."""
    if isinstance(b, Quantized) and b.block[-2] == 1 and b.scale.stride(-2) != 1:
        # A thread needs 32 of these for a step. Unless they are neighbours, their addresses spill.
        b = b._replace(scale=b.scale.mT.contiguous().mT)
    (x, x_scale, _, left), (y, y_scale, _, right) = describe(a), describe(b)
    owners, ends, count, shape = None, None, 1, [x.shape[0], y.shape[-2]]
    if groups is not None and y.ndim == 3:
        owners, count = groups.owners.contiguous(), len(groups.ends)
    elif groups is not None:
        ends, count = groups.ends.contiguous(), len(groups.ends)
        shape.insert(0, count)
    out = x.new_empty(shape, dtype=out_dtype)
    step = _STEP_BYTES // x.element_size()
    fast_accum |= hardware.support(x.device).sums_in_float32  # where it loses nothing
    launch = _plan(left, right, out.shape, count, step, fast_accum, scales_span_groups)
    launch(x, x_scale, y, y_scale, out, bias, owners, ends)
    return out


def clear_unowned(out: Tensor, groups: Groups) -> None:
    """Fills the rows past the last group with zeros, and reads no others."""
    _clearing(out.shape, out.stride(), len(groups.ends))(out, groups.owners.contiguous())


@functools.lru_cache(MAX_PLANS)
def _plan(
    a: Source,
    b: Source,
    shape: tuple[int, ...],
    count: int,
    step: int,
    fast_accum: bool,
    scales_span_groups: bool,
) -> Launch:
    left, right = _operand(a, scales_span_groups), _operand(b, scales_span_groups)
    step = math.gcd(step, *(x.scale.COLS.value for x in (left, right) if x.SCALES_STEPS))
    programs = math.prod(shape[:-2]) * ceil_div(shape[-2], TILE) * ceil_div(shape[-1], TILE)
    out = matrix(shape[-2:], (shape[-1], 1))
    # Dense rowwise operands are not padded to whole steps. One build serves all counts of tokens.
    is_rowwise = len(shape) == len(b[0]) == 2 and not (left.SCALES_STEPS or right.SCALES_STEPS)
    ragged = is_rowwise or a[0][1] % step != 0
    fixed = left, right, out, Varying(count), step, ragged, fast_accum
    return Launch(kernels.matmul, programs, *fixed, warps=_WARPS)


@functools.lru_cache(MAX_PLANS)
def _clearing(shape: Pair, strides: Pair, count: int) -> Launch:
    programs = ceil_div(shape[0], TILE) * ceil_div(shape[1], TILE)
    out = matrix(shape, strides)
    return Launch(kernels.clear_unowned, programs, out, Varying(count), warps=_WARPS)


def _operand(source: Source, scales_span_groups: bool) -> kernels.Operand:
    shape, strides, scales = source
    scale_strides, block, offset = ((0, 0), (None, None), (0, 0)) if scales is None else scales[:3]
    (rows, along_k), shift, is_stack = block[-2:], offset[-2], len(shape) == 3
    scale = grid(scale_strides[-2:], block[-2:])
    if rows == 1 and scale_strides[-2] == 1:
        scale = scale._replace(row_stride=1)
    return kernels.Operand(
        data=matrix(shape[-2:], strides[-2:]),
        scale=scale,
        shift=Varying(shift),
        data_step=strides[0] if is_stack else 0,
        scale_step=Varying(scale_strides[0] if is_stack else 0),
        ONE_SCALE=tl.constexpr(rows is None or (rows % TILE == 0 and shift == 0)),
        SCALES_STEPS=tl.constexpr(along_k is not None and not scales_span_groups),
    )
