# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The rotary embedding of a tile, and in a launch of its own. Importing this imports Triton."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.rope.reference import Rotation
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, matrix
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import element_pointers, load_values
from fp8dist.kernels.tiles.tiling import whole_rows

Sizes = tuple[Pair, int, bool]
"""A `Rotation` without its tensors."""


class Table(NamedTuple):
    """Describes `cos` and `sin` to a kernel."""

    positions: int
    heads: int
    WIDTH: tl.constexpr
    NEIGHBOURS: tl.constexpr


def sizes_of(rotation: Rotation) -> Sizes:
    return rotation.cos.shape, rotation.heads, rotation.neighbours


def table_of(sizes: Sizes) -> Table:
    (positions, width), heads, neighbours = sizes
    return Table(Varying(positions), Varying(heads), tl.constexpr(width), tl.constexpr(neighbours))


def launch_rotate(x: Tensor, rotation: Rotation, dtype: torch.dtype, backward: bool) -> Tensor:
    """`reference.rotate`."""
    out = x.new_empty(x.shape, dtype=dtype)
    _plan(x.shape, x.stride(), sizes_of(rotation), backward)(x, rotation.cos, rotation.sin, out)
    return out


@functools.lru_cache(MAX_PLANS)
def _plan(shape: Pair, strides: Pair, sizes: Sizes, backward: bool) -> Launch:
    tile, x, out = whole_rows(shape[1]), matrix(shape, strides), matrix(shape, (shape[1], 1))
    programs = tile.programs(shape[0], 1, (0, 0))
    return Launch(rotate, programs, x, out, table_of(sizes), backward, *tile, warps=8)


@triton.jit
def rotate(
    source,
    cos,
    sin,
    target,
    x,
    out,
    table,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    top = tl.program_id(0).to(tl.int64) * ROWS
    tile = load_values(source, None, x, None, top, 0, ROWS, COLS)
    tile = rotated(tile, cos, sin, table, top, BACKWARD)
    pointers, inside = element_pointers(target, out, top, 0, ROWS, COLS)
    tl.store(pointers, tile.to(target.dtype.element_ty), inside)


@triton.jit
def rotated(tile, cos, sin, table, top, BACKWARD: tl.constexpr):
    """`reference.rotate` of whole rows in float32, which begin at row `top`."""
    row = (top.to(tl.int32) + tl.arange(0, tile.shape[0]))[:, None]  # int64 divides slowly
    col = tl.arange(0, tile.shape[1])[None, :]
    at, turns = (row // table.heads % table.positions).to(tl.int64) * table.WIDTH, col < table.WIDTH
    cosines = tl.load(cos + at + col, turns, other=0.0).to(tl.float32)
    sines = tl.load(sin + at + col, turns, other=0.0).to(tl.float32)
    STEP: tl.constexpr = 1 if table.NEIGHBOURS else table.WIDTH // 2
    is_first = col // STEP % 2 == 0
    partner = tl.where(turns, tl.where(is_first, col + STEP, col - STEP), col)
    partner, sines = tl.broadcast_to(partner, tile.shape), tl.where(is_first, -sines, sines)
    if BACKWARD:
        turned = tile * cosines + tl.gather(tile * sines, partner, 1)
    else:
        turned = tile * cosines + tl.gather(tile, partner, 1) * sines
    return tl.where(turns, turned, tile)
