# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton matmul, where PyTorch has no sound kernel: dense, or grouped along rows or K.

Each program computes one square tile of `a @ b.T`. A scale that changes along K multiplies each
step's partial product, in float32. Any other scale multiplies the finished sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8dist.kernels import rows
from fp8dist.kernels.tiles.ops import Grid, Matrix, element_pointers, float_scale, tile_corner

TILE = tl.constexpr(rows.TILE)
BAND = tl.constexpr(8)
"""Programs go down this many tiles before they go across, so that they share reads in the cache."""


class Operand(NamedTuple):
    """A matrix of (rows, K), or a stack of them, and its scales if it has any."""

    data: Matrix
    scale: Grid
    shift: int
    """How far into its first block of rows the matrix starts."""
    data_step: int
    scale_step: int
    """The strides along a stack."""
    ONE_SCALE: tl.constexpr
    """Whether all rows of a tile have the same scale."""
    SCALES_STEPS: tl.constexpr
    """Whether the scale changes within a sum."""


@triton.jit
def matmul(
    a,
    a_scale,
    b,
    b_scale,
    result,
    bias,
    owners,
    ends,
    left,
    right,
    out,
    count,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    FAST_ACCUM: tl.constexpr,
):
    """`result = a @ b.T + bias`, `STEP` columns at a time. `RAGGED` says that K has a remainder.

    With `owners`, `b` is a stack of `count`, of which each tile of rows takes its owner's.
    With `ends`, K is cut into groups there, and `result` is a stack of their products.
    """
    down, across = tl.cdiv(out.rows, TILE), tl.cdiv(out.cols, TILE)
    program = tl.program_id(0)
    start, stop = 0, left.data.cols
    if ends is not None:
        group, program = program // (down * across), program % (down * across)
        start = tl.multiple_of(tl.load(ends + group - 1, group > 0, other=0), TILE)
        stop = tl.load(ends + group)
        result += group.to(tl.int64) * out.rows * out.row_stride
    band, within = program // (BAND * across) * BAND, program % (BAND * across)
    height = tl.minimum(down - band, BAND)
    top, side = (band + within % height).to(tl.int64) * TILE, (within // height).to(tl.int64) * TILE
    if owners is not None:
        owner = tl.load(owners + top // TILE)
        if owner >= count:
            _clear_tile(result, out, top, side)
            return
        b += owner * right.data_step
        if b_scale is not None:
            b_scale += owner * right.scale_step

    xs, x_rows = _first_step(a, left.data, top, start, STEP)
    ys, y_rows = _first_step(b, right.data, side, start, STEP)
    total = tl.zeros((TILE, TILE), tl.float32)
    for at in range(start, stop, STEP):
        x = _load_step(xs, x_rows, stop - at, RAGGED)
        y = _load_step(ys, y_rows, stop - at, RAGGED).T
        if left.SCALES_STEPS or right.SCALES_STEPS:
            total += _scaled(tl.dot(x, y), a_scale, b_scale, left, right, top, side, at)
        elif FAST_ACCUM or not x.dtype.is_fp8():
            total = tl.dot(x, y, total, input_precision="ieee")
        else:
            # The tensor cores of sm_89 and sm_90 keep 13 bits, so each step's sum is added outside.
            # Without the option, Triton would move the addition back in. Given `total` as well, it
            # heeds the option on sm_90 alone.
            total += tl.dot(x, y, max_num_imprecise_acc=STEP)
        xs += STEP * tl.cast(left.data.col_stride, tl.int64)
        ys += STEP * tl.cast(right.data.col_stride, tl.int64)
    if a_scale is not None:  # noqa: SIM102  (Triton decides each of these as it builds)
        if not (left.SCALES_STEPS or right.SCALES_STEPS):
            total = _scaled(total, a_scale, b_scale, left, right, top, side, start)
    if bias is not None:
        col = side + tl.arange(0, TILE)
        total += tl.load(bias + col, col < out.cols).to(tl.float32)[None, :]
    writes, inside = element_pointers(result, out, top, side, TILE, TILE)
    tl.store(writes, total, inside)


@triton.jit
def clear_unowned(result, owners, out, count):
    """Writes zeros to the tiles of rows that belong to none of the `count` groups."""
    top, side = tile_corner(tl.program_id(0), out.cols, (0, 0), TILE, TILE)
    if tl.load(owners + top // TILE) >= count:
        _clear_tile(result, out, top, side)


@triton.jit
def _clear_tile(result, out, top, side):
    writes, inside = element_pointers(result, out, top, side, TILE, TILE)
    tl.store(writes, 0.0, inside)


@triton.jit
def _first_step(pointer, matrix, top, start, STEP: tl.constexpr):
    """Pointers to a tile's first `STEP` columns, and which of its rows exist."""
    row = (top + tl.arange(0, TILE))[:, None]
    col = (start + tl.arange(0, STEP)).to(tl.int64)[None, :]
    return pointer + row * matrix.row_stride + col * matrix.col_stride, row < matrix.rows


@triton.jit
def _load_step(pointers, inside, remaining, RAGGED: tl.constexpr):
    if RAGGED:
        inside = inside & (tl.arange(0, pointers.shape[1]) < remaining)[None, :]
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _scaled(product, a_scale, b_scale, left, right, top, side, at):
    """A tile times its operands' scales at column `at`."""
    down = _scales(a_scale, left.scale, left, top, at)
    across = _scales(b_scale, right.scale, right, side, at)
    if not left.ONE_SCALE:
        down = down[:, None]
    if right.ONE_SCALE:  # one multiplication for each element
        product *= down * across
    else:
        product = product * down * across[None, :]
    return product


@triton.jit
def _scales(pointer, grid, operand, top, at):
    """The scale of each row of a tile, or the one that they share."""
    if grid.COLS != 0:
        pointer += tl.cast(at // grid.COLS, tl.int64) * grid.col_stride
    if grid.ROWS == 0:
        scales = tl.load(pointer)
    elif operand.ONE_SCALE:
        scales = tl.load(pointer + top // grid.ROWS * grid.row_stride)
    elif grid.ROWS == 1:
        # Counted from the tile's top, the offsets are constants. Whole addresses would spill.
        row = tl.arange(0, TILE)
        inside = row < (operand.data.rows - top).to(tl.int32)
        scales = tl.load(pointer + top * grid.row_stride + row * grid.row_stride, inside, other=0)
    else:
        row = top + tl.arange(0, TILE)
        block = (row + operand.shift) // grid.ROWS
        scales = tl.load(pointer + block * grid.row_stride, row < operand.data.rows, other=0)
    return float_scale(scales)
