# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton matmul, where PyTorch has no sound kernel: dense, or grouped along rows or K.

The programs take turns at the tiles of `a @ b.T`. A scale that changes along K multiplies each
step's partial product, in float32. Any other scale multiplies the finished sum. In four
bits, the tensor cores apply the scales of the blocks, and the others are the outer ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import target_info

from fp8dist.kernels import rows
from fp8dist.kernels.tiles.ops import Grid, Matrix, element_pointers, float_scale, tile_corner

TILE = tl.constexpr(rows.TILE)
E2M1 = tl.constexpr("e2m1")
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


class Method(NamedTuple):
    """How the tiles are computed. `launchers.Settings` says why."""

    ROWS: tl.constexpr
    COLS: tl.constexpr
    """The shape of one product. With `HALVES`, a tile has two, one above the other."""
    HALVES: tl.constexpr
    STEP: tl.constexpr
    """How many columns of the operands are multiplied at a time."""
    PACKING: tl.constexpr
    """How many of them share an element of the data."""
    RAGGED: tl.constexpr
    """Whether K may leave a remainder."""
    FAST_ACCUM: tl.constexpr
    TMA: tl.constexpr
    """Whether `a` and `b` are descriptors, and not pointers."""
    PERSISTENT: tl.constexpr
    """Whether there may be fewer programs than tiles."""
    STAGES: tl.constexpr
    """If a loop names its stages, Triton loads the scales ahead too, and not only the operands."""


# The formatter would give each argument a line of its own.
# fmt: off
@triton.jit
def matmul(
    a, a_scale, b, b_scale, result, bias, owners, ends, a_blocks, b_blocks,
    left, right, out, count, tiles, how,
):
    """`result = a @ b.T + bias`.

    With `owners`, `b` is a stack of `count`, of which each tile of rows takes its owner's.
    With `ends`, K is cut into groups there, and `result` is a stack of their products.
    With `a_blocks` and `b_blocks`, the data has four bits, and those are its swizzled scales.
    """
    if how.PERSISTENT:
        for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
            _tile(
                a, a_scale, b, b_scale, result, bias, owners, ends, a_blocks, b_blocks,
                left, right, out, count, tl.cast(index, tl.int32), how,
            )
    else:
        _tile(
            a, a_scale, b, b_scale, result, bias, owners, ends, a_blocks, b_blocks,
            left, right, out, count, tl.program_id(0), how,
        )


@triton.jit
def _tile(
    a, a_scale, b, b_scale, result, bias, owners, ends, a_blocks, b_blocks,
    left, right, out, count, index, how,
):
    """Finds where a tile lies and what it sums over, and writes it."""
    HEIGHT: tl.constexpr = 2 * how.ROWS if how.HALVES else how.ROWS
    down, across = tl.cdiv(out.rows, HEIGHT), tl.cdiv(out.cols, how.COLS)
    start, stop = 0, left.data.cols * how.PACKING
    if ends is not None:
        group, index = index // (down * across), index % (down * across)
        start = tl.multiple_of(tl.load(ends + group - 1, group > 0, other=0), TILE)
        stop = tl.load(ends + group)
        result += group.to(tl.int64) * out.rows * out.row_stride
    band, within = index // (BAND * across) * BAND, index % (BAND * across)
    height = tl.minimum(down - band, BAND)
    top = ((band + within % height) * HEIGHT).to(tl.int64)
    side = (within // height * how.COLS).to(tl.int64)
    owner, is_owned = None, True
    if owners is not None:
        owner = tl.load(owners + top // TILE)
        is_owned = owner < count
    if is_owned:
        _multiply(
            a, a_scale, b, b_scale, result, bias, a_blocks, b_blocks, left, right, out,
            owner, top, side, start, stop, how,
        )
    else:
        _clear_tile(result, out, top, side, HEIGHT, how.COLS)


@triton.jit
def _multiply(
    a, a_scale, b, b_scale, result, bias, a_blocks, b_blocks, left, right, out,
    owner, top, side, start, stop, how,
):
    if owner is not None:
        if not how.TMA:
            b += owner * right.data_step
        if b_scale is not None:
            b_scale += owner * right.scale_step
    middle = top + how.ROWS
    upper = tl.zeros((how.ROWS, how.COLS), tl.float32)
    lower = tl.zeros((how.ROWS, how.COLS), tl.float32)
    for at in tl.range(start, stop, how.STEP, num_stages=how.STAGES):
        across = 1.0  # the halves share these scales
        if left.SCALES_STEPS or right.SCALES_STEPS:
            across = _scales(b_scale, right.scale, right, side, at, how.COLS)
        x = _load(a, None, left.data, top, at, stop, how.ROWS, how)
        y = _load(b, owner, right.data, side, at, stop, how.COLS, how).T
        if a_blocks is None:
            upper = _add(upper, x, y, a_scale, across, left, right, top, at, how)
        else:
            x_scales = _block_scales(a_blocks, None, left.data, top, at, how)
            y_scales = _block_scales(b_blocks, owner, right.data, side, at, how)
            upper = tl.dot_scaled(x, x_scales, E2M1, y, y_scales, E2M1, upper)
        if how.HALVES:
            upper = _settled(upper)
            x = _load(a, None, left.data, middle, at, stop, how.ROWS, how)
            lower = _add(lower, x, y, a_scale, across, left, right, middle, at, how)
    _write(upper, a_scale, b_scale, result, bias, left, right, out, top, side, start)
    if how.HALVES:
        _write(lower, a_scale, b_scale, result, bias, left, right, out, middle, side, start)
# fmt: on


@triton.jit
def clear_unowned(result, owners, out, count):
    """Writes zeros to the tiles of rows that belong to none of the `count` groups."""
    top, side = tile_corner(tl.program_id(0), out.cols, (0, 0), TILE, TILE)
    if tl.load(owners + top // TILE) >= count:
        _clear_tile(result, out, top, side, TILE, TILE)


@triton.jit
def _clear_tile(result, out, top, side, ROWS: tl.constexpr, COLS: tl.constexpr):
    writes, inside = element_pointers(result, out, top, side, ROWS, COLS)
    tl.store(writes, 0.0, inside)


@triton.jit
def _load(source, owner, matrix, top, at, stop, ROWS: tl.constexpr, how):
    """One step of some rows, with zeros outside the matrix. No step crosses the end of a group."""
    WIDTH: tl.constexpr = how.STEP // how.PACKING
    at, stop = at // how.PACKING, stop // how.PACKING
    if not how.TMA:
        row = (top + tl.arange(0, ROWS))[:, None]
        col = tl.arange(0, WIDTH)[None, :]
        inside = row < matrix.rows
        if how.RAGGED:
            inside = inside & (col < stop - at)
        first = source + row * matrix.row_stride + col.to(tl.int64) * matrix.col_stride
        values = tl.load(first + tl.cast(at, tl.int64) * matrix.col_stride, inside, other=0.0)
    elif owner is None:
        values = source.load([top.to(tl.int32), at])
    else:
        values = source.load([owner.to(tl.int32), top.to(tl.int32), at]).reshape(ROWS, WIDTH)
    return values


@triton.jit
def _block_scales(swizzled, owner, matrix, top, at, how):
    """Those of one step of 128 rows, from tiles of 512 that each cover 64 columns, or 32 bytes."""
    TILES: tl.constexpr = how.STEP // 64
    across, band = tl.cdiv(matrix.cols, 32), top // 128
    if owner is not None:
        band += owner * tl.cdiv(matrix.rows, 128)
    tile = at // 64 + tl.arange(0, TILES)[:, None]
    pointers = swizzled + band * across * 512 + (tile * 512 + tl.arange(0, 512)[None, :])
    scales = tl.load(pointers, tile < across, other=0.0) if how.RAGGED else tl.load(pointers)
    return scales.reshape(TILES, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, 4 * TILES)


@triton.jit
def _add(total, x, y, a_scale, across, left, right, top, at, how):
    """`total` with one step's product."""
    if left.SCALES_STEPS or right.SCALES_STEPS:
        total += _scaled(tl.dot(x, y), a_scale, across, left, right, top, at)
    elif how.FAST_ACCUM:
        total = tl.dot(x, y, total, input_precision="ieee")
    else:
        # The tensor cores of sm_89 and sm_90 keep 13 bits, so each step's sum is added outside.
        # Without the option, Triton would move the addition back in. Given `total` as well, it
        # heeds the option on sm_90 alone.
        total += tl.dot(x, y, max_num_imprecise_acc=how.STEP)
    return total


@triton.jit
def _settled(total):
    """`total` itself. LLVM would put off its sum until after the next product, and so spill."""
    if target_info.is_cuda():
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, False, 1)
    return total


@triton.jit
def _write(total, a_scale, b_scale, result, bias, left, right, out, top, side, start):
    if a_scale is not None:  # noqa: SIM102  (Triton decides each of these as it builds)
        if not (left.SCALES_STEPS or right.SCALES_STEPS):
            across = _scales(b_scale, right.scale, right, side, start, total.shape[1])
            total = _scaled(total, a_scale, across, left, right, top, start)
    if bias is not None:
        col = side + tl.arange(0, total.shape[1])
        total += tl.load(bias + col, col < out.cols).to(tl.float32)[None, :]
    writes, inside = element_pointers(result, out, top, side, total.shape[0], total.shape[1])
    tl.store(writes, total, inside)


@triton.jit
def _scaled(product, a_scale, across, left, right, top, at):
    """A product times its operands' scales at column `at`. `across` holds those of `b`."""
    down = _scales(a_scale, left.scale, left, top, at, product.shape[0])
    if not left.ONE_SCALE:
        down = down[:, None]
    if right.ONE_SCALE:  # one multiplication for each element
        product *= down * across
    else:
        product = product * down * across[None, :]
    return product


@triton.jit
def _scales(pointer, grid, operand, top, at, ROWS: tl.constexpr):
    """The scale of each row of a tile, or the one that they share."""
    if grid.COLS != 0:
        pointer += tl.cast(at // grid.COLS, tl.int64) * grid.col_stride
    if grid.ROWS == 0:
        scales = tl.load(pointer)
    elif operand.ONE_SCALE:
        scales = tl.load(pointer + top // grid.ROWS * grid.row_stride)
    elif grid.ROWS == 1:
        # Counted from the tile's top, the offsets are constants. Whole addresses would spill.
        row = tl.arange(0, ROWS)
        inside = row < (operand.data.rows - top).to(tl.int32)
        scales = tl.load(pointer + top * grid.row_stride + row * grid.row_stride, inside, other=0)
    else:
        row = top + tl.arange(0, ROWS)
        block = (row + operand.shift) // grid.ROWS
        scales = tl.load(pointer + block * grid.row_stride, row < operand.data.rows, other=0)
    return float_scale(scales)
