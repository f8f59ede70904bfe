# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""What the Triton kernels do with a tile. Importing this module imports Triton.

A program loads one tile and views it as (blocks down, block rows, blocks across, block columns).
A block that spans a whole dim is as long as the tile there. Tiles start `shift` before the matrix,
on the grid of the global tensor's blocks. Positions are widened to int64 for a stride.

Magnitudes are compared as int32 bits, which order like the floats and let NaN win. Triton's
float `max` would drop it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import target_info

# Triton 3.6 cannot pass on a tuple that holds a string or None. Hence numbers and flags.
FREE, POWER_OF_2, E8M0, STATIC = map(tl.constexpr, range(4))


class Matrix(NamedTuple):
    rows: int
    cols: int
    row_stride: int
    col_stride: int


class Grid(NamedTuple):
    """One value per block of a matrix. An extent of 0 is the whole dim."""

    start: int
    row_stride: int
    col_stride: int
    ROWS: tl.constexpr
    COLS: tl.constexpr


class Stack(NamedTuple):
    """Matrices of one shape, which one launch works through."""

    programs: int
    """For each matrix."""
    source: tuple[int, int]
    """The strides from one matrix to the next, of the source and of its scales."""
    outputs: tuple[tuple[int, ...], ...]
    """The same for the tensors of each output."""


class Output(NamedTuple):
    """A cast to write. `data` includes its padding, which gets zeros."""

    data: Matrix
    scale: Grid
    amax: Grid
    """Read if amaxes are given. Otherwise the tile holds whole blocks, or the scale is static."""
    constant: float
    """The static multiplier, the free rule's numerator, or `Format.exponent_addend`."""
    RULE: tl.constexpr
    MAX: tl.constexpr
    INF_TO_NAN: tl.constexpr
    """For a scale that has not seen the values, where the clamp would hide an inf."""


@triton.jit
def write_cast(values, data, scales, amaxes, swizzled, out, x, top, left):
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    scale_pointers, inside = block_pointers(scales, out.scale, x, top, left, ROWS, COLS)
    if out.RULE == STATIC:
        multiplier = tl.full(scale_pointers.shape, out.constant, tl.float32)
        scale = tl.div_rn(1.0, multiplier)
    else:
        if amaxes is not None:
            amax_pointers, _ = block_pointers(amaxes, out.amax, x, top, left, ROWS, COLS)
            found = tl.load(amax_pointers, inside, other=0.0)
        else:
            found = block_amax(values, out.scale, ROWS, COLS).to(tl.float32, bitcast=True)
        multiplier, scale = scales_of(found, out.constant, out.RULE)
    # Of the tiles that share a block, the first writes its scale.
    first = ((out.scale.ROWS != 0) | (top <= 0)) & ((out.scale.COLS != 0) | (left <= 0))
    tl.store(scale_pointers, scale, inside & first)
    if swizzled is not None:
        tl.store(swizzled + _swizzle(scale, out.scale, x, top, left), scale)

    scaled = values * spread(multiplier, ROWS, COLS)
    scaled = tl.clamp(scaled, -out.MAX, out.MAX, propagate_nan=tl.PropagateNan.ALL)
    if out.INF_TO_NAN:
        scaled = tl.where(tl.abs(values) < float("inf"), scaled, float("nan"))
    pointers, inside = element_pointers(data, out.data, top, left, ROWS, COLS)
    tl.store(pointers, to_float8(scaled, pointers.dtype.element_ty), inside)


@triton.jit
def _swizzle(scale, grid, x, top, left):
    """Where `swizzle` puts a tile's scales, for the matmul along which their blocks run."""
    down = top // grid.ROWS + tl.arange(0, scale.shape[0])[:, None]
    across = left // grid.COLS + tl.arange(0, scale.shape[1])[None, :]
    if grid.ROWS == 1:
        row, block, k = down, across, x.cols
    else:
        row, block, k = across, down, x.rows
    tile = row // 128 * ((k + 127) // 128) + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


@triton.jit
def scales_of(amax, constant, RULE: tl.constexpr):
    """`reference.scales`, with no division where the scale is a power of two."""
    finite = amax < float("inf")
    if RULE != E8M0:
        amax = tl.maximum(amax, 1e-12)
    if RULE == FREE:
        multiplier = tl.div_rn(tl.full(amax.shape, constant, tl.float32), amax)
        scale = tl.div_rn(1.0, multiplier)  # `/` is approximate
    else:
        exponent = tl.minimum(tl.maximum((magnitude_bits(amax) + constant) >> 23, 0), 254)
        multiplier, scale = power_of_2(254 - exponent), power_of_2(exponent)
    if RULE == E8M0:
        scale = tl.where(finite, exponent, 0xFF).to(tl.uint8)
    else:
        scale = tl.where(finite, scale, float("nan"))
    return tl.where(finite, multiplier, float("nan")), scale


@triton.jit
def to_float8(values, dtype: tl.constexpr):
    if target_info.cuda_capability_geq(8, 9) and not target_info.cuda_capability_geq(9, 0):
        # For Ada, Triton converts through float16 and so rounds twice.
        cvt: tl.constexpr = "cvt.rn.satfinite." + ("e4m3" if dtype == tl.float8e4nv else "e5m2")
        asm: tl.constexpr = (
            "{ .reg .b16 lo, hi; "
            + (cvt + "x2.f32 lo, $2, $1; ")
            + (cvt + "x2.f32 hi, $4, $3; ")
            + "mov.b32 $0, {lo, hi}; }"
        )
        raw = tl.inline_asm_elementwise(asm, "=r,f,f,f,f", [values], tl.uint8, True, pack=4)
        result = raw.to(dtype, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def load_values(
    source, source_scale, x, x_grid, top, left, ROWS: tl.constexpr, COLS: tl.constexpr, index=None
):
    """A tile in float32, with zeros outside the matrix."""
    if index is None:
        pointers, inside = element_pointers(source, x, top, left, ROWS, COLS)
    else:
        pointers, inside = indexed_pointers(source, index, 1, x, top, left, ROWS, COLS)
    if source_scale is None:
        values = tl.load(pointers, inside, other=0.0).to(tl.float32)
    else:
        raw = tl.load(pointers.to(tl.pointer_type(tl.uint8)), inside, other=0)
        values = raw.to(pointers.dtype.element_ty, bitcast=True).to(tl.float32)
        scale_pointers, present = block_pointers(source_scale, x_grid, x, top, left, ROWS, COLS)
        scale = float_scale(tl.load(scale_pointers, present, other=0))
        # A NaN scale must not turn the padding into NaN.
        values = tl.where(inside, values * spread(scale, ROWS, COLS), 0.0)
    return values


@triton.jit
def float_scale(scale):
    if scale.dtype == tl.uint8:
        scale = tl.where(scale == 0xFF, float("nan"), power_of_2(scale.to(tl.int32)))
    return scale


@triton.jit
def raise_amaxes(values, found, grid, x, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    pointers, inside = block_pointers(as_bits(found), grid, x, top, left, ROWS, COLS)
    tl.atomic_max(pointers, block_amax(values, grid, ROWS, COLS), inside, sem="relaxed")


@triton.jit
def clear_spare(buffer, length):
    """The programs share the work. Most have none."""
    start = tl.program_id(0).to(tl.int64) * 1024
    while start < length:
        at = start + tl.arange(0, 1024)
        tl.store(buffer + at, 0.0, at < length)
        start += tl.num_programs(0).to(tl.int64) * 1024


@triton.jit
def block_amax(values, grid, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The bits of the amax of each block's part of the tile."""
    R: tl.constexpr = ROWS if grid.ROWS == 0 else grid.ROWS
    C: tl.constexpr = COLS if grid.COLS == 0 else grid.COLS
    blocks = tl.reshape(magnitude_bits(values), (ROWS // R, R, COLS // C, C))
    return tl.max(tl.max(blocks, 3), 1)


@triton.jit
def spread(per_block, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Repeats one value per block over the tile."""
    DOWN: tl.constexpr = per_block.shape[0]
    ACROSS: tl.constexpr = per_block.shape[1]
    blocks = per_block[:, None, :, None].broadcast_to(DOWN, ROWS // DOWN, ACROSS, COLS // ACROSS)
    return tl.reshape(blocks, (ROWS, COLS))


@triton.jit
def tile_corner(program, width, shift, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The position of a program's tile. Neighbouring programs lie side by side."""
    across = (tl.cast(width, tl.int64) + shift[1] + COLS - 1) // COLS
    return program // across * ROWS - shift[0], program % across * COLS - shift[1]


@triton.jit
def element_pointers(pointer, matrix, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Pointers to a tile, and which of them lie inside the matrix."""
    row = (top + tl.arange(0, ROWS))[:, None]
    col = (left + tl.arange(0, COLS))[None, :]
    inside = (row >= 0) & (row < matrix.rows) & (col >= 0) & (col < matrix.cols)
    row, col = row.to(tl.int64), col.to(tl.int64)
    return pointer + row * matrix.row_stride + col * matrix.col_stride, inside


@triton.jit
def indexed_pointers(
    pointer, index, STEP: tl.constexpr, matrix, top, left, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """As above, if row `i` of the matrix is row `index[i * STEP]` in memory, or none for -1."""
    at = top + tl.arange(0, ROWS)
    row = tl.load(index + at * STEP, (at >= 0) & (at < matrix.rows), other=-1).to(tl.int64)[:, None]
    col = (left + tl.arange(0, COLS))[None, :]
    inside = (row >= 0) & (col >= 0) & (col < matrix.cols)
    return pointer + row * matrix.row_stride + col * matrix.col_stride, inside


@triton.jit
def block_pointers(pointer, grid, x, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Pointers to the entries of `grid` for a tile's blocks, and which blocks `x` touches."""
    row, row_inside = _block_indices(top, x.rows, grid.ROWS, ROWS)
    col, col_inside = _block_indices(left, x.cols, grid.COLS, COLS)
    row, col = row.to(tl.int64), col.to(tl.int64)
    at = grid.start + row[:, None] * grid.row_stride + col[None, :] * grid.col_stride
    return pointer + at, row_inside[:, None] & col_inside[None, :]


@triton.jit
def _block_indices(corner, size, EXTENT: tl.constexpr, TILE: tl.constexpr):
    if EXTENT == 0:
        index = tl.zeros((1,), tl.int64)
        inside = index == 0
    else:
        start = corner + tl.arange(0, TILE // EXTENT) * EXTENT
        index = (start + EXTENT - 1) // EXTENT  # block 0 may start before the matrix
        inside = (start + EXTENT > 0) & (start < size)
    return index, inside


@triton.jit
def as_bits(pointer):
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def magnitude_bits(values):
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def power_of_2(biased):
    """`2 ** (biased - 127)`. The least of these is subnormal."""
    return tl.maximum(biased << 23, 1 << 22).to(tl.float32, bitcast=True)
