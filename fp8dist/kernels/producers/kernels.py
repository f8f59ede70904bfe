# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of `producers`. Tiles and casts are those of `tiles.ops`.

A result has seven tensors, each of which may be `None`: its values, and for each of two casts the
data, the scales and any given amaxes. The amaxes that a kernel finds go to `found`, which starts at
zero, while `spare` is cleared for the next kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8dist.kernels.rope.kernels import rotated
from fp8dist.kernels.tiles.ops import (
    Grid,
    Matrix,
    Output,
    clear_spare,
    element_pointers,
    load_values,
    magnitude_bits,
    raise_amaxes,
    tile_corner,
    write_cast,
)

SILU, GELU, GELU_TANH = map(tl.constexpr, range(3))


class Written(NamedTuple):
    """Describes the tensors of a result."""

    matrix: Matrix
    casts: tuple[Output, ...]
    amaxes: tuple[Grid, ...]


# The formatter would give each of a result's tensors a line of its own.
# fmt: off
@triton.jit
def rms_norm(
    source, weight, cos, sin, inverse_rms, kept_data, kept_scale,
    values, data_0, scale_0, amax_0, data_1, scale_1, amax_1,
    found, spare,
    x, kept, out, table, length, eps, OFFSET: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """Each program normalizes whole rows."""
    top = tl.program_id(0).to(tl.int64) * ROWS
    tile = load_values(source, None, x, None, top, 0, ROWS, COLS)
    if kept_data is not None:
        write_cast(tile, kept_data, kept_scale, None, None, kept, x, top, 0)
    factor = tl.rsqrt(tl.sum(tile * tile, 1) / x.cols + eps)
    rows = top + tl.arange(0, ROWS)
    tl.store(inverse_rms + rows, factor, rows < x.rows)
    y = tile * factor[:, None]
    if weight is not None:
        y *= _gain(weight, x.cols, OFFSET, COLS)
    y = y.to(values.dtype.element_ty)
    if cos is not None:
        y = rotated(y.to(tl.float32), cos, sin, table, top, False).to(values.dtype.element_ty)
    _write(y, values, data_0, scale_0, amax_0, data_1, scale_1, amax_1, found, out, top, 0)
    if found is not None:
        clear_spare(spare, length)


@triton.jit
def rms_norm_backward(
    grad, term_0, term_1, cos, sin, addend,
    kept_data, kept_scale, inverse_rms, weight, x_grad, weight_grads, found, spare,
    g, x, x_grid, result, table, length,
    OFFSET: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """The programs take turns at the rows. Each writes a row of `weight_grads`, to be added up.

    Atomics would add them in an order that varies from run to run. The terms and the addend are
    laid out as the result.
    """
    out = result.matrix
    total, largest = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int32)
    top = tl.program_id(0).to(tl.int64) * ROWS
    while top < g.rows:
        rows = top + tl.arange(0, ROWS)
        factor = tl.load(inverse_rms + rows, rows < g.rows, other=0.0)[:, None]
        normed = load_values(kept_data, kept_scale, x, x_grid, top, 0, ROWS, COLS) * factor
        tile = load_values(grad, None, g, None, top, 0, ROWS, COLS)
        tile = _plus(_plus(tile, term_0, out, top), term_1, out, top)
        if cos is not None:
            tile = _rounded(rotated(tile, cos, sin, table, top, True), grad)
        if weight is not None:
            total += tile * normed
            tile *= _gain(weight, g.cols, OFFSET, COLS)
        tile = (tile - normed * (tl.sum(tile * normed, 1) / g.cols)[:, None]) * factor
        tile = _plus(_rounded(tile, x_grad), addend, out, top)
        pointers, inside = element_pointers(x_grad, out, top, 0, ROWS, COLS)
        tl.store(pointers, tile.to(x_grad.dtype.element_ty), inside)
        if found is not None:
            tile = tl.where(inside, tile, 0.0)
            _raise_some(tile, found, result, top, 1)
            largest = tl.maximum(largest, magnitude_bits(tile))
        top += tl.num_programs(0).to(tl.int64) * ROWS
    if found is not None:  # blocks that span the rows get one atomic from each program
        _raise_some(largest.to(tl.float32, bitcast=True), found, result, 0, 0)
        clear_spare(spare, length)
    if weight is not None:
        cols = tl.arange(0, COLS)
        tl.store(weight_grads + tl.program_id(0) * g.cols + cols, tl.sum(total, 0), cols < g.cols)


@triton.jit
def gated(
    gate, up, gate_data, gate_scale, up_data, up_scale,
    values, data_0, scale_0, amax_0, data_1, scale_1, amax_1,
    found, spare,
    z, u, kept, out, length, width, ACT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """`z` describes the gate and `u` up."""
    top, left = tile_corner(tl.program_id(0), width, (0, 0), ROWS, COLS)
    gates = load_values(gate, None, z, None, top, left, ROWS, COLS)
    if gate_data is not None:
        write_cast(gates, gate_data, gate_scale, None, None, kept, z, top, left)
    ups = load_values(up, None, u, None, top, left, ROWS, COLS)
    if up_data is not None:
        write_cast(ups, up_data, up_scale, None, None, kept, u, top, left)
    share, _ = _share_and_slope(gates, ACT)
    y = (gates * share * ups).to(gate.dtype.element_ty)
    _write(y, values, data_0, scale_0, amax_0, data_1, scale_1, amax_1, found, out, top, left)
    if found is not None:
        clear_spare(spare, length)


@triton.jit
def gated_backward(
    grad, gate_data, gate_scale, up_data, up_scale,
    z_values, z_data_0, z_scale_0, z_amax_0, z_data_1, z_scale_1, z_amax_1,
    u_values, u_data_0, u_scale_0, u_amax_0, u_data_1, u_scale_1, u_amax_1,
    found, spare,
    g, kept, kept_grid, z_out, u_out, u_left, length, width,
    ACT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """`z` is the gate's gradient. `u` is up's, which begins at column `u_left` of its tensors."""
    top, left = tile_corner(tl.program_id(0), width, (0, 0), ROWS, COLS)
    tile = load_values(grad, None, g, None, top, left, ROWS, COLS)
    gates = load_values(gate_data, gate_scale, kept, kept_grid, top, left, ROWS, COLS)
    share, _ = _share_and_slope(gates, ACT)
    u = (tile * (gates * share)).to(grad.dtype.element_ty)
    if ROWS <= 64:  # then the casts have the registers of these operands
        z = _gate_grad(tile, gates, up_data, up_scale, kept, kept_grid, top, left, ACT)
    _write(
        u, u_values, u_data_0, u_scale_0, u_amax_0, u_data_1, u_scale_1, u_amax_1,
        found, u_out, top, left + u_left,
    )
    if ROWS > 64:  # reading these again, from the cache, frees the registers that the casts need
        tile = load_values(grad, None, g, None, top, left, ROWS, COLS)
        gates = load_values(gate_data, gate_scale, kept, kept_grid, top, left, ROWS, COLS)
        z = _gate_grad(tile, gates, up_data, up_scale, kept, kept_grid, top, left, ACT)
    z = z.to(grad.dtype.element_ty)
    _write(
        z, z_values, z_data_0, z_scale_0, z_amax_0, z_data_1, z_scale_1, z_amax_1,
        found, z_out, top, left,
    )
    if found is not None:
        clear_spare(spare, length)
# fmt: on


@triton.jit
def _write(tile, values, data_0, scale_0, amax_0, data_1, scale_1, amax_1, found, out, top, left):
    """Writes a tile of a result, which has been rounded to the result's dtype."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    _, inside = element_pointers(0, out.matrix, top, left, ROWS, COLS)
    if values is not None:
        pointers, _ = element_pointers(values, out.matrix, top, left, ROWS, COLS)
        tl.store(pointers, tile, inside)
    exact = tl.where(inside, tile.to(tl.float32), 0.0)
    if data_0 is not None:
        write_cast(exact, data_0, scale_0, amax_0, None, out.casts[0], out.matrix, top, left)
    if data_1 is not None:
        write_cast(exact, data_1, scale_1, amax_1, None, out.casts[1], out.matrix, top, left)
    for i in tl.static_range(len(out.amaxes)):
        raise_amaxes(exact, found, out.amaxes[i], out.matrix, top, left, ROWS, COLS)


@triton.jit
def _raise_some(rows, found, out, top, HEIGHT: tl.constexpr):
    """`raise_amaxes` of whole rows, for the blocks of this height."""
    for i in tl.static_range(len(out.amaxes)):
        if out.amaxes[i].ROWS == HEIGHT:
            raise_amaxes(
                rows, found, out.amaxes[i], out.matrix, top, 0, rows.shape[0], rows.shape[1]
            )


@triton.jit
def _plus(tile, term, matrix, top):
    """Adds whole rows of `term`, if there is one, and rounds as an op of its own would."""
    if term is not None:
        tile += load_values(term, None, matrix, None, top, 0, tile.shape[0], tile.shape[1])
        tile = _rounded(tile, term)
    return tile


@triton.jit
def _rounded(tile, like):
    return tile.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _gain(weight, width, OFFSET: tl.constexpr, COLS: tl.constexpr):
    cols = tl.arange(0, COLS)
    return (tl.load(weight + cols, cols < width, other=0.0).to(tl.float32) + OFFSET)[None, :]


@triton.jit
def _gate_grad(grad, gates, up_data, up_scale, kept, grid, top, left, ACT: tl.constexpr):
    share, slope = _share_and_slope(gates, ACT)
    grad *= share + gates * slope
    ups = load_values(up_data, up_scale, kept, grid, top, left, grad.shape[0], grad.shape[1])
    return grad * ups


@triton.jit
def _share_and_slope(z, ACT: tl.constexpr):
    """Each activation is `z * share(z)`. Returns that share, and its derivative."""
    if ACT == SILU:
        share = tl.sigmoid(z)
        slope = share * (1 - share)
    elif ACT == GELU:
        share = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    else:  # (1 + tanh(t)) / 2 is sigmoid(2t), and 1.59... is 2 sqrt(2 / pi)
        share = tl.sigmoid(1.5957691216057308 * z * (1 + 0.044715 * z * z))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * z * z)
    return share, slope
