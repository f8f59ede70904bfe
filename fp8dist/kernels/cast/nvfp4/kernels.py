# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of the casts to NVFP4. Importing this module imports Triton.

They follow `reference` step by step, and need no float8 or float4 instruction. They must be built
without fused multiply-adds, which would round otherwise.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import target_info

from fp8dist.kernels.cast.nvfp4.reference import NEGATED
from fp8dist.kernels.noise import KEY_STRIDE
from fp8dist.kernels.tiles.noise import mix
from fp8dist.kernels.tiles.ops import (
    Grid,
    Matrix,
    block_amax,
    block_pointers,
    clear_spare,
    element_pointers,
    magnitude_bits,
    raise_amaxes,
    spread,
)
from fp8dist.kernels.tiles.tiling import MAX_EXTENT

TILE = tl.constexpr(MAX_EXTENT)
WARPS = 8
"""A thread holds four blocks."""
REGISTERS = 128
"""Two programs then fit an SM. Experts' casts with noise would spill, so they get no limit."""
_NEGATED, _KEY_STRIDE = tl.constexpr(NEGATED), tl.constexpr(KEY_STRIDE)


class Steps(NamedTuple):
    """From one matrix of a stack to the next."""

    data: int
    scale: int
    outer: int
    swizzled: int
    amax: int
    outer_amax: int


class Output(NamedTuple):
    """A cast to write. `data` counts in bytes and includes its padding, which gets zeros."""

    data: Matrix
    scale: Grid
    outer: Grid
    amax: Grid
    outer_amax: Grid
    """Like `outer`, it has one entry, or one for each row."""
    outer_amax_of_blocks: Grid
    """The same entries, of which a block takes that of its first row."""
    steps: Steps
    first_column: int
    DIM: tl.constexpr
    ROTATED: tl.constexpr
    STOCHASTIC: tl.constexpr
    POWER_OF_2: tl.constexpr


# fmt: off
@triton.jit
def quantize_nvfp4(
    source, index,
    data_0, scales_0, outers_0, swizzled_0, amaxes_0, outer_amaxes_0, positions_0,
    data_1, scales_1, outers_1, swizzled_1, amaxes_1, outer_amaxes_1, positions_1,
    x, out_0, out_1, width, programs, step,
    SHIFT_0: tl.constexpr, SHIFT_1: tl.constexpr, BY_COLUMNS: tl.constexpr,
):
    """Writes one or two `Output`s of each matrix `x` in a stack, in one pass over memory.

    If their blocks run along different dims, a program loads its tile again, from the cache.
    Tensors that do not apply are `None`. `index` names the row of `source` for each of `x`, and
    `positions` its row in the global matrix. A matrix takes `programs`, and lies `step` after the
    one before. `BY_COLUMNS` says that its columns are contiguous.
    """
    matrix, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    top, left = _corner(program, width, SHIFT_0, SHIFT_1)
    source += matrix * step
    values = _load(source, index, x, top, left, out_0.scale, BY_COLUMNS)
    _write_cast(
        values, data_0, scales_0, outers_0, swizzled_0, amaxes_0, outer_amaxes_0, positions_0,
        out_0, x, matrix, top, left, SHIFT_0 + SHIFT_1 == 0,
    )
    if data_1 is not None:
        if out_1.scale.ROWS != out_0.scale.ROWS or out_1.scale.COLS != out_0.scale.COLS:
            values = _load(source, index, x, top, left, out_1.scale, BY_COLUMNS)
        _write_cast(
            values, data_1, scales_1, outers_1, swizzled_1, amaxes_1, outer_amaxes_1, positions_1,
            out_1, x, matrix, top, left, SHIFT_0 + SHIFT_1 == 0,
        )


@triton.jit
def _write_cast(
    values, data, scales, outers, swizzled, amaxes, outer_amaxes, positions,
    out, x, matrix, top, left, ALIGNED: tl.constexpr,
):
    if out.ROTATED:
        values = _to_bfloat16(_rotate(values))
    if amaxes is None:
        amax = block_amax(values, out.scale, TILE, TILE).to(tl.float32, bitcast=True)
    else:
        amax = _read(amaxes + matrix * out.steps.amax, out.amax, x, top, left)
    outer_amaxes += matrix * out.steps.outer_amax
    largest = _read(outer_amaxes, out.outer_amax_of_blocks, x, top, left)
    outer = _outer_scale(largest, out.POWER_OF_2)
    scale, code = _block_scales(amax, outer)

    scaled = values * spread(tl.div_rn(tl.div_rn(1.0, outer), scale), TILE, TILE)
    if out.STOCHASTIC:
        mantissa = (largest.to(tl.int32, bitcast=True) >> 16) & 0x7F
        keys = (code | mantissa << 8 | out.DIM << 15).to(tl.uint32) * _KEY_STRIDE
        noise = _noise(keys, positions, out, x, top, left)
        low, high = _pairs(_round_by_noise(scaled, noise), out.DIM)
        pairs = (low | high << 4).to(tl.uint8)
    else:
        low, high = _pairs(scaled, out.DIM)
        pairs = _nearest_pairs(low, high)
    # Only a scale can show a NaN, so its block gets zeros.
    pairs = tl.where(spread(code, TILE >> (1 - out.DIM), TILE >> out.DIM) == 0x7F, 0, pairs)

    half = tl.multiple_of((left if out.DIM == 1 else top) // 2, TILE // 2 if ALIGNED else 1)
    if out.DIM == 1:
        pointers, inside = element_pointers(data, out.data, top, half, TILE, TILE // 2)
    else:
        pointers, inside = element_pointers(data, out.data, half, left, TILE // 2, TILE)
    tl.store(pointers + matrix * out.steps.data, pairs, inside)

    code = code.to(tl.uint8)
    pointers, inside = block_pointers(scales, out.scale, x, top, left, TILE, TILE)
    tl.store(pointers + matrix * out.steps.scale, code, inside)
    if swizzled is not None:
        swizzled += matrix * out.steps.swizzled
        if out.DIM == 1:
            _write_swizzled(swizzled, code, x.rows, x.cols, top, left)
        else:
            _write_swizzled(swizzled, tl.trans(code), x.cols, x.rows, left, top)
    # Of the tiles that share an outer scale, the first writes it.
    if (left <= 0) & ((out.outer.ROWS != 0) | (top <= 0)):
        each = _outer_scale(_read(outer_amaxes, out.outer_amax, x, top, left), out.POWER_OF_2)
        writes, present = block_pointers(outers, out.outer, x, top, left, TILE, TILE)
        tl.store(writes + matrix * out.steps.outer, each, present)
# fmt: on


@triton.jit
def amax_with_rotated(source, index, found, spare, x, plain, rotated, length):
    """Reads `x` once, raises two grids in `found` from zero to its amaxes, and clears `spare`.

    The grids count in runs of 16 rows, whose amaxes each thread first finds by itself.
    """
    top, left = _corner(tl.program_id(0), x.cols, 0, 0)
    values = _load_by_rows(source, index, x, top, left, 16)
    before, after = _amax_of_runs(values), _to_bfloat16(_amax_of_runs(_rotate(values)))
    runs = Matrix((x.rows + 15) // 16, x.cols, 0, 0)
    raise_amaxes(before, found, plain, runs, top // 16, left, TILE // 16, TILE)
    raise_amaxes(after, found, rotated, runs, top // 16, left, TILE // 16, TILE)
    clear_spare(spare, length)


@triton.jit
def _amax_of_runs(values):
    # A shift drops the sign. A mask would become a float's `abs`, with a register for each value.
    bits = tl.reshape(values.to(tl.uint32, bitcast=True) << 1, (TILE // 16, 16, TILE))
    return (tl.max(bits, 1) >> 1).to(tl.float32, bitcast=True)


@triton.jit
def _corner(program, width, SHIFT_0: tl.constexpr, SHIFT_1: tl.constexpr):
    """`ops.tile_corner` in int32, which makes masks cheaper."""
    across = (width + SHIFT_1 + TILE - 1) // TILE
    return program // across * TILE - SHIFT_0, program % across * TILE - SHIFT_1


@triton.jit
def _load(source, index, x, top, left, blocks, BY_COLUMNS: tl.constexpr):
    if BY_COLUMNS and index is None:
        transposed = Matrix(x.cols, x.rows, x.col_stride, x.row_stride)
        values = tl.trans(_load_by_rows(source, None, transposed, left, top, blocks.COLS))
    else:
        values = _load_by_rows(source, index, x, top, left, blocks.ROWS)
    return values


@triton.jit
def _load_by_rows(source, index, x, top, left, BLOCK_ROWS: tl.constexpr):
    """A tile in float32, with zeros outside the matrix, and each block's 16 values in one thread.

    A thread then rotates them and finds their scale by itself, and no other repeats its divisions.
    Triton gives neighbouring vectors of a load to different threads, and distant ones to the same.
    So the load takes a first part of every block, then a second, and a view puts them in order.
    """
    if BLOCK_ROWS == 1:
        VECTOR: tl.constexpr = 128 // source.dtype.element_ty.primitive_bitwidth
        PARTS: tl.constexpr = 16 // VECTOR
        down, across = tl.arange(0, PARTS * TILE), tl.arange(0, TILE // PARTS)[None, :]
        col = left + (down // TILE * VECTOR)[:, None] + (across // VECTOR * 16 + across % VECTOR)
        parts = _load_at(source, index, x, top + down % TILE, col)
        values = tl.permute(tl.reshape(parts, (PARTS, TILE, TILE // 16, VECTOR)), (1, 2, 0, 3))
    else:
        RUNS: tl.constexpr = TILE // 16
        down, col = tl.arange(0, TILE), tl.max_contiguous(left + tl.arange(0, TILE), 4)
        parts = _load_at(source, index, x, top + down % RUNS * 16 + down // RUNS, col[None, :])
        values = tl.permute(tl.reshape(parts, (16, RUNS, TILE)), (1, 0, 2))
    return tl.reshape(values, (TILE, TILE)).to(tl.float32)


@triton.jit
def _load_at(source, index, x, row, col):
    present = (row >= 0) & (row < x.rows)
    if index is not None:
        row = tl.load(index + row, present, other=-1)
        present = row >= 0
    at = row.to(tl.int64)[:, None] * x.row_stride + col.to(tl.int64) * x.col_stride
    return tl.load(source + at, present[:, None] & (col >= 0) & (col < x.cols), other=0.0)


@triton.jit
def _read(pointer, grid, x, top, left):
    pointers, inside = block_pointers(pointer, grid, x, top, left, TILE, TILE)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _rotate(values):
    """`reference.rotate`, before its rounding. That can wait until after an amax."""
    is_negated = (_NEGATED >> (tl.arange(0, TILE) % 16)) & 1
    values *= tl.where(is_negated == 1, -0.25, 0.25)[:, None]
    for level in tl.static_range(4):
        halves = tl.reshape(values, (TILE >> (level + 1), 2, 1 << level, TILE))
        a, b = tl.split(tl.permute(halves, (0, 2, 3, 1)))
        values = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 3, 1, 2)), (TILE, TILE))
    return values


@triton.jit
def _to_bfloat16(values):
    return values.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _outer_scale(amax, POWER_OF_2: tl.constexpr):
    scale = tl.div_rn(tl.maximum(amax, 1e-12), 6.0 * 448.0)
    if POWER_OF_2:
        scale = ((magnitude_bits(scale) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(amax < float("inf"), scale, float("nan"))


@triton.jit
def _block_scales(amax, outer):
    """Their values, and their e4m3 codes as int32."""
    exact = tl.div_rn(tl.div_rn(amax, 6.0), outer)
    bits = magnitude_bits(tl.minimum(tl.maximum(exact, 2.0**-6), 448.0))
    kept = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # three bits of mantissa, ties to even
    scale, code = (kept << 20).to(tl.float32, bitcast=True), kept - ((127 - 7) << 3)
    return tl.where(exact == exact, scale, float("nan")), tl.where(exact == exact, code, 0x7F)


@triton.jit
def _pairs(tile, DIM: tl.constexpr):
    """The elements at even places along `DIM`, and those at odd ones."""
    if DIM == 1:
        pairs = tl.reshape(tile, (TILE, TILE // 2, 2))
    else:
        pairs = tl.permute(tl.reshape(tile, (TILE // 2, 2, TILE)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def _nearest_pairs(low, high):
    if target_info.cuda_capability_geq(10, 0):
        asm: tl.constexpr = (
            "{ .reg .b8 a, b, c, d; "
            "cvt.rn.satfinite.e2m1x2.f32 a, $5, $1; cvt.rn.satfinite.e2m1x2.f32 b, $6, $2; "
            "cvt.rn.satfinite.e2m1x2.f32 c, $7, $3; cvt.rn.satfinite.e2m1x2.f32 d, $8, $4; "
            "mov.b32 $0, {a, b, c, d}; }"
        )
        pairs = tl.inline_asm_elementwise(asm, "=r" + ",f" * 8, [low, high], tl.uint8, True, pack=4)
    else:
        pairs = (_nearest(low) | _nearest(high) << 4).to(tl.uint8)
    return pairs


@triton.jit
def _nearest(values):
    """The e2m1 codes, with ties to even.

    As a function of the magnitude, a code is the least of four lines. From 2**23 on, float32 holds
    only whole numbers, so adding that does the rounding.
    """
    size = tl.abs(values)
    below_4 = tl.minimum(tl.fma(size, 2.0, 2.0**23), size + (2.0**23 + 2))
    code = tl.minimum(below_4, tl.minimum(tl.fma(size, 0.5, 2.0**23 + 4), 2.0**23 + 7))
    return code.to(tl.int32, bitcast=True) & 7 | _sign(values)


@triton.jit
def _round_by_noise(values, noise):
    """The e2m1 codes. Times 2**-126, float32's subnormals fall on those of e2m1, so its bits hold
    the code below, and behind that 22 bits of the way to the next.
    """
    fixed = (tl.minimum(tl.abs(values), 6.0) * 2.0**-126).to(tl.int32, bitcast=True)
    return (fixed + noise) >> 22 | _sign(values)


@triton.jit
def _sign(values):
    return (values.to(tl.int32, bitcast=True) >> 28) & 8


@triton.jit
def _noise(keys, positions, out, x, top, left):
    """22 bits for each element of a tile, from a key for each block."""
    ROWS: tl.constexpr = out.scale.ROWS
    COLS: tl.constexpr = out.scale.COLS
    row = top + ROWS * tl.arange(0, TILE // ROWS)
    if positions is not None:
        row = tl.load(positions + row, (row >= 0) & (row < x.rows), other=0)
    column = (out.first_column + left + COLS * tl.arange(0, TILE // COLS)).to(tl.uint32)
    first = mix((mix(row.to(tl.uint32))[:, None] + column[None, :]) ^ keys)
    step = mix(first ^ _KEY_STRIDE)
    places = tl.expand_dims((tl.arange(0, TILE) % 16).to(tl.uint32), 1 - out.DIM)
    return ((spread(first, TILE, TILE) + places * spread(step, TILE, TILE)) >> 10).to(tl.int32)


@triton.jit
def _write_swizzled(swizzled, codes, rows, k, top, left):
    """Scales whose blocks run along dim 1, in `swizzle`'s tiles of 128 rows by 4 blocks."""
    codes = spread(codes, TILE, TILE // 16)
    row, col = top + tl.arange(0, TILE), left + 16 * tl.arange(0, TILE // 16)
    codes = tl.where((row < rows)[:, None] & (col < k)[None, :], codes, 0)
    tiles = tl.permute(tl.reshape(codes, (4, 32, TILE // 64, 4)), (2, 1, 0, 3))
    across, at = (k + 63) // 64, left // 64 * 512 + tl.arange(0, 8 * TILE)
    swizzled += top.to(tl.int64) // 128 * across * 512
    tl.store(swizzled + at, tl.ravel(tiles), at < across * 512)
