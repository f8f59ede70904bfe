# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""One family of Triton kernels that casts and finds amaxes, for every block shape.

A kernel takes its tensors first, and then what describes them, as `Launch` requires.
"""

import triton
import triton.language as tl

from fp8dist.kernels.tiles.ops import (
    Grid,
    Matrix,
    as_bits,
    clear_spare,
    load_values,
    magnitude_bits,
    raise_amaxes,
    tile_corner,
    write_cast,
)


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
    top, left = tile_corner(program, width, shift, ROWS, COLS)
    values = load_values(source, source_scale, x, x_grid, top, left, ROWS, COLS, index)
    if observed is not None:
        tl.atomic_max(as_bits(observed), tl.max(magnitude_bits(values)), sem="relaxed")
        tl.store(spare, 0.0, tl.program_id(0) == 0)
    write_cast(values, first_data, first_scale, first_amax, first_swizzled, first, x, top, left)
    if second_data is not None:
        write_cast(
            values, second_data, second_scale, second_amax, second_swizzled, second, x, top, left
        )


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
    top, left = tile_corner(program, x.cols, shift, ROWS, COLS)
    values = load_values(source, source_scale, x, x_grid, top, left, ROWS, COLS, index)
    for i in tl.static_range(len(grids)):
        raise_amaxes(values, found, grids[i], x, top, left, ROWS, COLS)
    clear_spare(spare, length)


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
    top, left = tile_corner(program - tl.load(entry), x.cols, shift, ROWS, COLS)
    values = load_values(source, None, x, None, top, left, ROWS, COLS)
    raise_amaxes(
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
def _raise_to_finite(largest, amax):
    bits = magnitude_bits(tl.load(amax))
    tl.atomic_max(as_bits(largest), tl.where(bits < 0x7F800000, bits, 0), sem="relaxed")
