# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""`encode` and `decode_sum`, in one launch each. Importing this module imports Triton.

A program handles one tile of one part, which it finds in a table. A row of the tile is one block.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels import hardware
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import MX_BLOCK, MXFP8
from fp8dist.kernels.reduce.reference import Part
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.mx import BLOCK, decode, row_scales, to_e4m3
from fp8dist.kernels.tiles.table import device_table

_BLOCKS_IN_TILE = tl.constexpr(128)
_WARPS = 8
_ALIGNMENT = tl.constexpr(ALIGNMENT)


class _Entry(NamedTuple):
    """A part's column in the table."""

    first_tile: int
    start: int
    """In a row of gradients, in elements."""
    message_start: int
    """In a row of the message, in bytes."""
    length: int
    padded_length: int
    in_float8: int


class _Layout(NamedTuple):
    ranks: int
    parts: int
    tiles: int
    """In one row."""
    width: int
    message_width: int
    SLOTS: tl.constexpr
    """A power of two that is at least `parts`."""
    ALIGN: tl.constexpr
    """Divides the length of every part."""
    CONVERTS: tl.constexpr


class _Plan(NamedTuple):
    layout: _Layout
    entries: tuple[_Entry, ...]
    encode: Launch


def launch_encode(rows: Tensor, parts: tuple[Part, ...]) -> Tensor:
    plan = _plan(parts, len(rows), rows.dtype, _converts(rows.device))
    message = rows.new_empty((len(rows), plan.layout.message_width), dtype=torch.uint8)
    plan.encode(rows, message, device_table(plan.entries, rows.device))
    return message


def launch_decode_sum(message: Tensor, parts: tuple[Part, ...], factor: float, out: Tensor) -> None:
    plan = _plan(parts, len(message), out.dtype, _converts(out.device))
    _decode_launch(plan.layout, float(factor))(message, out, device_table(plan.entries, out.device))


def _converts(device: torch.device) -> bool:
    """Whether the hardware converts to and from e4m3fn. MI300 has only fnuz, and A100 neither."""
    return MXFP8.dtype in hardware.support(device).dtypes


@functools.lru_cache(maxsize=256)
def _plan(parts: tuple[Part, ...], ranks: int, dtype: torch.dtype, converts: bool) -> _Plan:
    entries, tiles, width, message_width = [], 0, 0, 0
    for part in parts:
        entries.append(
            _Entry(tiles, width, message_width, part.length, part.padded_length, part.in_float8)
        )
        tiles += ceil_div(part.padded_length, _BLOCKS_IN_TILE.value * MX_BLOCK)
        width += part.length
        message_width += part.message_bytes(dtype)
    layout = _Layout(
        ranks=Varying(ranks),
        parts=Varying(len(parts)),
        tiles=Varying(tiles),
        width=Varying(width),
        message_width=message_width,
        SLOTS=tl.constexpr(max(triton.next_power_of_2(len(parts)), 32)),
        ALIGN=tl.constexpr(math.gcd(ALIGNMENT, *(part.length for part in parts))),
        CONVERTS=tl.constexpr(converts),
    )
    launch = Launch(encode_gradients, ranks * tiles, layout, warps=_WARPS)
    return _Plan(layout, tuple(entries), launch)


@functools.lru_cache(maxsize=256)
def _decode_launch(layout: _Layout, factor: float) -> Launch:
    return Launch(decode_and_sum, int(layout.tiles), layout, factor, warps=_WARPS)


@triton.jit
def encode_gradients(rows, message, table, layout):
    rank = (tl.program_id(0) // layout.tiles).to(tl.int64)
    part, block, at = _locate(tl.program_id(0) % layout.tiles, table, layout)
    source = rows + tl.multiple_of(rank * layout.width + part.start, layout.ALIGN)
    target = message + rank * layout.message_width + part.message_start
    values = tl.load(source + at, at < part.length, other=0.0)
    if part.in_float8 != 0:
        wide = values.to(tl.float32)
        multiplier, scale = row_scales(wide)
        codes = to_e4m3(wide * multiplier[:, None], layout.CONVERTS)
        tl.store(target + at, codes, at < part.padded_length)
        tl.store(target + part.padded_length + block, scale, block * BLOCK < part.padded_length)
    else:
        tl.store(target.to(rows.dtype) + at, values, at < part.padded_length)


@triton.jit
def decode_and_sum(message, out, table, layout, factor):
    part, block, at = _locate(tl.program_id(0), table, layout)
    source = message + part.message_start
    inside, block_inside = at < part.padded_length, block * BLOCK < part.padded_length
    total = tl.zeros(at.shape, tl.float32)
    if part.in_float8 != 0:
        for _ in range(layout.ranks):
            codes = tl.load(source + at, inside, other=0)
            scales = tl.load(source + part.padded_length + block, block_inside, other=0)
            total += decode(codes, scales, layout.CONVERTS)
            source += layout.message_width
    else:
        for _ in range(layout.ranks):
            total += tl.load(source.to(out.dtype) + at, inside, other=0.0).to(tl.float32)
            source += layout.message_width
    tl.store(out + part.start + at, (total * factor).to(out.dtype.element_ty), at < part.length)


@triton.jit
def _locate(tile, table, layout):
    """The part that holds a tile, and the positions of the tile's blocks and values within it."""
    slots = tl.arange(0, layout.SLOTS)
    first_tiles = tl.load(table + slots, slots < layout.parts, other=tile + 1)
    column = table + tl.sum((first_tiles <= tile).to(tl.int32)) - 1
    part = _Entry(
        first_tile=tl.load(column),
        start=tl.multiple_of(tl.load(column + layout.parts), layout.ALIGN),
        message_start=tl.multiple_of(tl.load(column + 2 * layout.parts), _ALIGNMENT),
        length=tl.multiple_of(tl.load(column + 3 * layout.parts), layout.ALIGN),
        padded_length=tl.multiple_of(tl.load(column + 4 * layout.parts), _ALIGNMENT),
        in_float8=tl.load(column + 5 * layout.parts),
    )
    block = (tile - part.first_tile) * _BLOCKS_IN_TILE + tl.arange(0, _BLOCKS_IN_TILE)
    return part, block, block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
