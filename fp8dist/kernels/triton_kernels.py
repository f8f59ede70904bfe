# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""One family of Triton kernels for every block shape.

Each program loads one tile and views it as (blocks down, block rows, blocks across, block
columns). A block that spans a whole dim is as long as the tile there. Tiles start `shift` before
the matrix, on the grid of the global tensor's blocks. All positions are int64.

A kernel takes its tensors first, and then what describes them, as `launch.Launch` requires.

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


class Output(NamedTuple):
    """A cast to write. `data` includes its padding, which gets zeros."""

    data: Matrix
    scale: Grid
    amax: Grid
    """Read if amaxes are given. Otherwise the tile holds whole blocks, or the scale is static."""
    constant: float
    """The static multiplier, the free rule's numerator, or `reference.exponent_addend`."""
    RULE: tl.constexpr
    MAX: tl.constexpr
    INF_TO_NAN: tl.constexpr
    """For a scale that has not seen the values, where the clamp would hide an inf."""


class Stack(NamedTuple):
    """Matrices of one shape, which one launch works through."""

    programs: int
    """For each matrix."""
    source: tuple[int, int]
    """The strides from one matrix to the next, of the source and of its scales."""
    outputs: tuple[tuple[int, ...], ...]
    """The same for the tensors of each output."""


@triton.jit
def quantize(
    source,
    source_scale,
    index,
    first_data,
    first_scale,
    first_amax,
    first_swizzled,
    second_data,
    second_scale,
    second_amax,
    second_swizzled,
    observed,
    spare,
    x,
    x_grid,
    first,
    second,
    width,
    shift,
    stack,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Reads the matrix `x` once, and writes the `Output`s `first` and `second`.

    Tensors that do not apply are `None`. `source_scale` is for a float8 source, and `index` names
    the row of `source` for each of `x`. `observed` starts at zero and is raised to the amax of all
    of `x`, while `spare` is cleared.
    """
    program = tl.program_id(0)
    if stack is not None:
        matrix, program = (program // stack.programs).to(tl.int64), program % stack.programs
        source += matrix * stack.source[0]
        if source_scale is not None:
            source_scale += matrix * stack.source[1]
        first_data += matrix * stack.outputs[0][0]
        first_scale += matrix * stack.outputs[0][1]
        if first_amax is not None:
            first_amax += matrix * stack.outputs[0][2]
        if second_data is not None:
            second_data += matrix * stack.outputs[1][0]
            second_scale += matrix * stack.outputs[1][1]
            if second_amax is not None:
                second_amax += matrix * stack.outputs[1][2]
    top, left = _corner(program, width, shift, ROWS, COLS)
    values = _load_values(source, source_scale, x, x_grid, top, left, ROWS, COLS, index)
    if observed is not None:
        tl.atomic_max(_as_bits(observed), tl.max(_magnitude(values)), sem="relaxed")
        tl.store(spare, 0.0, tl.program_id(0) == 0)
    _cast(values, first_data, first_scale, first_amax, first_swizzled, first, x, top, left)
    if second_data is not None:
        _cast(values, second_data, second_scale, second_amax, second_swizzled, second, x, top, left)


@triton.jit
def amax(
    source,
    source_scale,
    index,
    found,
    spare,
    x,
    x_grid,
    grids,
    length,
    shift,
    stack,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Reads `x` once, raises each grid in `found` from zero to its amaxes, and clears `spare`."""
    program = tl.program_id(0)
    if stack is not None:
        matrix, program = (program // stack.programs).to(tl.int64), program % stack.programs
        source += matrix * stack.source[0]
        if source_scale is not None:
            source_scale += matrix * stack.source[1]
        found += matrix * stack.outputs[0][0]
    top, left = _corner(program, x.cols, shift, ROWS, COLS)
    values = _load_values(source, source_scale, x, x_grid, top, left, ROWS, COLS, index)
    for i in tl.static_range(len(grids)):
        _accumulate(values, found, grids[i], x, top, left, ROWS, COLS)
    _clear(spare, length)


@triton.jit
def amax_many(
    first,
    table,
    found,
    count,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """`amax` of `count` matrices of the dtype of `first`, into parts of `found`.

    `table` has a column for each: its first program, address, rows, columns, row stride, the two
    shifts, and the start and row stride of its grid. `ALIGN` divides whatever bears on addresses.
    """
    program = tl.program_id(0)
    slots = tl.arange(0, SLOTS)
    starts = tl.load(table + slots, slots < count, other=program + 1)
    entry = table + tl.sum((starts <= program).to(tl.int32)) - 1
    source = tl.multiple_of(tl.load(entry + count).to(first.dtype), ALIGN)
    x = Matrix(
        tl.load(entry + 2 * count),
        tl.multiple_of(tl.load(entry + 3 * count), ALIGN),
        tl.multiple_of(tl.load(entry + 4 * count), ALIGN),
        1,
    )
    shift = tl.load(entry + 5 * count), tl.multiple_of(tl.load(entry + 6 * count), ALIGN)
    start, stride = tl.load(entry + 7 * count), tl.load(entry + 8 * count)
    top, left = _corner(program - tl.load(entry), x.cols, shift, ROWS, COLS)
    values = _load_values(source, None, x, None, top, left, ROWS, COLS)
    _accumulate(
        values, found, Grid(start, stride, 1, BLOCK_ROWS, BLOCK_COLS), x, top, left, ROWS, COLS
    )


@triton.jit
def record(largest_0, amax_0, largest_1, amax_1, largest_2, amax_2):
    """Raises each `largest` that is given to its `amax`, unless that is not finite.

    A cast cannot do this itself: none of its programs knows whether another will meet an inf.
    """
    _raise_to_finite(largest_0, amax_0)
    if largest_1 is not None:
        _raise_to_finite(largest_1, amax_1)
    if largest_2 is not None:
        _raise_to_finite(largest_2, amax_2)


@triton.jit
def copy(source, target, x, out, before, stack, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Copies bytes to other strides, `before` columns to the right, with zeros around them."""
    program = tl.program_id(0)
    if stack is not None:
        matrix, program = (program // stack.programs).to(tl.int64), program % stack.programs
        source += matrix * stack.source[0]
        target += matrix * stack.outputs[0][0]
    top, left = _corner(program, out.cols, (0, 0), ROWS, COLS)
    reads, present = _elements(source, x, top, left - before, ROWS, COLS)
    writes, inside = _elements(target, out, top, left, ROWS, COLS)
    tl.store(writes, tl.load(reads, present, other=0), inside)


@triton.jit
def take_rows(
    source, index, target, x, out, TERMS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """Each row of `target` is the sum of the `TERMS` rows of `source` that `index` names for it."""
    top, left = _corner(tl.program_id(0), out.cols, (0, 0), ROWS, COLS)
    reads, present = _indexed_elements(source, index, TERMS, x, top, left, ROWS, COLS)
    values = tl.load(reads, present, other=0)
    if TERMS > 1:
        if values.dtype != tl.float64:
            values = values.to(tl.float32)
        for term in tl.static_range(1, TERMS):
            reads, present = _indexed_elements(
                source, index + term, TERMS, x, top, left, ROWS, COLS
            )
            values += tl.load(reads, present, other=0).to(values.dtype)
    writes, inside = _elements(target, out, top, left, ROWS, COLS)
    tl.store(writes, values, inside)


@triton.jit
def _cast(values, data, scales, amaxes, swizzled, out, x, top, left):
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    scale_pointers, inside = _blocks(scales, out.scale, x, top, left, ROWS, COLS)
    if out.RULE == STATIC:
        multiplier = tl.full(scale_pointers.shape, out.constant, tl.float32)
        scale = tl.div_rn(1.0, multiplier)
    else:
        if amaxes is not None:
            amax_pointers, _ = _blocks(amaxes, out.amax, x, top, left, ROWS, COLS)
            found = tl.load(amax_pointers, inside, other=0.0)
        else:
            found = _block_amax(values, out.scale, ROWS, COLS).to(tl.float32, bitcast=True)
        multiplier, scale = _scales(found, out.constant, out.RULE)
    # Of the tiles that share a block, the first writes its scale.
    first = ((out.scale.ROWS != 0) | (top <= 0)) & ((out.scale.COLS != 0) | (left <= 0))
    tl.store(scale_pointers, scale, inside & first)
    if swizzled is not None:
        tl.store(swizzled + _swizzle(scale, out.scale, x, top, left), scale)

    scaled = values * _spread(multiplier, ROWS, COLS)
    scaled = tl.clamp(scaled, -out.MAX, out.MAX, propagate_nan=tl.PropagateNan.ALL)
    if out.INF_TO_NAN:
        scaled = tl.where(tl.abs(values) < float("inf"), scaled, float("nan"))
    pointers, inside = _elements(data, out.data, top, left, ROWS, COLS)
    tl.store(pointers, _to_float8(scaled, pointers.dtype.element_ty), inside)


@triton.jit
def _swizzle(scale, grid, x, top, left):
    """Where `native.swizzle` puts a tile's scales, for the matmul along which their blocks run."""
    down = top // grid.ROWS + tl.arange(0, scale.shape[0])[:, None]
    across = left // grid.COLS + tl.arange(0, scale.shape[1])[None, :]
    if grid.ROWS == 1:
        row, block, k = down, across, x.cols
    else:
        row, block, k = across, down, x.rows
    tile = row // 128 * ((k + 127) // 128) + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


@triton.jit
def _scales(amax, constant, RULE: tl.constexpr):
    """`reference.scales`, with no division where the scale is a power of two."""
    finite = amax < float("inf")
    if RULE != E8M0:
        amax = tl.maximum(amax, 1e-12)
    if RULE == FREE:
        multiplier = tl.div_rn(tl.full(amax.shape, constant, tl.float32), amax)
        scale = tl.div_rn(1.0, multiplier)  # `/` is approximate
    else:
        exponent = tl.minimum(tl.maximum((_magnitude(amax) + constant) >> 23, 0), 254)
        multiplier, scale = _power_of_2(254 - exponent), _power_of_2(exponent)
    if RULE == E8M0:
        scale = tl.where(finite, exponent, 0xFF).to(tl.uint8)
    else:
        scale = tl.where(finite, scale, float("nan"))
    return tl.where(finite, multiplier, float("nan")), scale


@triton.jit
def _to_float8(values, dtype: tl.constexpr):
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
def _load_values(
    source, source_scale, x, x_grid, top, left, ROWS: tl.constexpr, COLS: tl.constexpr, index=None
):
    """A tile in float32, with zeros outside the matrix."""
    if index is None:
        pointers, inside = _elements(source, x, top, left, ROWS, COLS)
    else:
        pointers, inside = _indexed_elements(source, index, 1, x, top, left, ROWS, COLS)
    if source_scale is None:
        values = tl.load(pointers, inside, other=0.0).to(tl.float32)
    else:
        raw = tl.load(pointers.to(tl.pointer_type(tl.uint8)), inside, other=0)
        values = raw.to(pointers.dtype.element_ty, bitcast=True).to(tl.float32)
        scale_pointers, present = _blocks(source_scale, x_grid, x, top, left, ROWS, COLS)
        scale = float_scale(tl.load(scale_pointers, present, other=0))
        # A NaN scale must not turn the padding into NaN.
        values = tl.where(inside, values * _spread(scale, ROWS, COLS), 0.0)
    return values


@triton.jit
def float_scale(scale):
    if scale.dtype == tl.uint8:
        scale = tl.where(scale == 0xFF, float("nan"), _power_of_2(scale.to(tl.int32)))
    return scale


@triton.jit
def _accumulate(values, found, grid, x, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    pointers, inside = _blocks(_as_bits(found), grid, x, top, left, ROWS, COLS)
    tl.atomic_max(pointers, _block_amax(values, grid, ROWS, COLS), inside, sem="relaxed")


@triton.jit
def _raise_to_finite(largest, amax):
    bits = _magnitude(tl.load(amax))
    tl.atomic_max(_as_bits(largest), tl.where(bits < 0x7F800000, bits, 0), sem="relaxed")


@triton.jit
def _clear(buffer, length):
    """The programs share the work. Most have none."""
    start = tl.program_id(0).to(tl.int64) * 1024
    while start < length:
        at = start + tl.arange(0, 1024)
        tl.store(buffer + at, 0.0, at < length)
        start += tl.num_programs(0).to(tl.int64) * 1024


@triton.jit
def _block_amax(values, grid, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The bits of the amax of each block's part of the tile."""
    R: tl.constexpr = ROWS if grid.ROWS == 0 else grid.ROWS
    C: tl.constexpr = COLS if grid.COLS == 0 else grid.COLS
    blocks = tl.reshape(_magnitude(values), (ROWS // R, R, COLS // C, C))
    return tl.max(tl.max(blocks, 3), 1)


@triton.jit
def _spread(per_block, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Repeats one value per block over the tile."""
    DOWN: tl.constexpr = per_block.shape[0]
    ACROSS: tl.constexpr = per_block.shape[1]
    blocks = per_block[:, None, :, None].broadcast_to(DOWN, ROWS // DOWN, ACROSS, COLS // ACROSS)
    return tl.reshape(blocks, (ROWS, COLS))


@triton.jit
def _corner(program, width, shift, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The position of a program's tile. Neighbouring programs lie side by side."""
    across = (tl.cast(width, tl.int64) + shift[1] + COLS - 1) // COLS
    return program // across * ROWS - shift[0], program % across * COLS - shift[1]


@triton.jit
def _elements(pointer, matrix, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Pointers to a tile, and which of them lie inside the matrix."""
    row = (top + tl.arange(0, ROWS))[:, None]
    col = (left + tl.arange(0, COLS))[None, :]
    inside = (row >= 0) & (row < matrix.rows) & (col >= 0) & (col < matrix.cols)
    return pointer + row * matrix.row_stride + col * matrix.col_stride, inside


@triton.jit
def _indexed_elements(
    pointer, index, STEP: tl.constexpr, matrix, top, left, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """`_elements` of a matrix whose row `i` is row `index[i * STEP]` in memory, or none for -1."""
    at = top + tl.arange(0, ROWS)
    row = tl.load(index + at * STEP, (at >= 0) & (at < matrix.rows), other=-1).to(tl.int64)[:, None]
    col = (left + tl.arange(0, COLS))[None, :]
    inside = (row >= 0) & (col >= 0) & (col < matrix.cols)
    return pointer + row * matrix.row_stride + col * matrix.col_stride, inside


@triton.jit
def _blocks(pointer, grid, x, top, left, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Pointers to the entries of `grid` for a tile's blocks, and which blocks `x` touches."""
    row, row_inside = _block_indices(top, x.rows, grid.ROWS, ROWS)
    col, col_inside = _block_indices(left, x.cols, grid.COLS, COLS)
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
def _as_bits(pointer):
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def _magnitude(values):
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _power_of_2(biased):
    """`2 ** (biased - 127)`. The least of these is subnormal."""
    return tl.maximum(biased << 23, 1 << 22).to(tl.float32, bitcast=True)
