# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The copies in one launch each. Importing this module imports Triton."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.grid import Block, ceil_div
from fp8dist.kernels.packing import Packing
from fp8dist.kernels.quantized import Quantized
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, matrix, stacked
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Matrix, element_pointers, indexed_pointers, tile_corner
from fp8dist.kernels.tiles.tiling import SQUARE, Tile


def launch_copy(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """`reference.dense`, which reads and writes whole lines of memory."""
    out = data.new_empty((*data.shape[:-2], rows, cols))
    launch = _plan_copy(data.shape, data.stride(), rows, cols, before)
    # As bytes, since a GPU can move float8 dtypes that Triton does not know on it.
    launch(data.view(torch.uint8), out.view(torch.uint8))
    return out


def launch_take_rows(source: Tensor, index: Tensor) -> Tensor:
    """`reference.take_rows`, for a result that has elements."""
    out = source.new_empty((index.shape[0], source.shape[1]))
    launch = _plan_take_rows(out.shape, source.stride(), index.numel() // index.shape[0])
    if source.element_size() == 1:
        launch(source.view(torch.uint8), index.contiguous(), out.view(torch.uint8))
    else:
        launch(source, index.contiguous(), out)
    return out


def launch_repack(q: Quantized, rows: int, cols: int, data: Tensor | None) -> tuple[Tensor, Tensor]:
    """`reference.packed`, unless that is given as `data`, and `reference.swizzled`."""
    source, scale, writes = q.data, q.scale, data is None
    layout = source.shape, source.stride(), q.packing, scale.stride(), q.block, q.offset
    launch, length = _plan_repack(*layout, rows, cols, writes)
    scales = scale.new_empty(length)
    copied: tuple[Tensor | None, ...] = None, None
    if data is None:
        data = source.new_empty((*source.shape[:-2], rows, cols // 2), dtype=torch.uint8)
        copied = source.view(torch.uint8), data
    launch(scale.view(torch.uint8), scales.view(torch.uint8), *copied)
    return data, scales


@functools.lru_cache(MAX_PLANS)
def _plan_repack(
    shape: torch.Size,
    strides: Pair,
    packing: Packing | None,
    scale_strides: Pair,
    block: Block,
    offset: Pair,
    rows: int,
    cols: int,
    writes: bool,
) -> tuple[Launch, int]:
    """Also returns the number of scales."""
    values = shape if packing is None else packing.shape_of_values(shape)
    width = 128 if writes else 1024
    count, down = math.prod(shape[:-2]), ceil_div(rows, 128)
    programs, length = down * ceil_div(cols, width), down * ceil_div(cols, 64) * 512
    steps = strides[0], Varying(scale_strides[0]), rows * cols // 2, length
    launch = Launch(
        repack,
        count * programs,
        Varying(programs),
        steps if len(shape) == 3 else None,
        matrix(shape[-2:], strides[-2:]) if writes else None,
        matrix((rows, cols // 2), (cols // 2, 1)),
        tuple(map(Varying, values[-2:])),
        tuple(map(Varying, scale_strides[-2:])),
        Varying(offset[-2]),
        offset[-1],
        block[-2],
        0 if packing is None else packing.dim - len(shape),
        width,
        warps=4,
    )
    return launch, count * length


@functools.lru_cache(MAX_PLANS)
def _plan_copy(shape: Pair, strides: Pair, rows: int, cols: int, before: int) -> Launch:
    programs, stack = SQUARE.programs(rows, cols, (0, 0)), None
    if len(shape) == 3:
        programs, stack = stacked((shape, strides, None), programs, [(rows * cols,)])
    x, out = matrix(shape[-2:], strides[-2:]), matrix((rows, cols), (cols, 1))
    return Launch(copy, programs, x, out, before, stack, *SQUARE, warps=SQUARE.warps)


@functools.lru_cache(MAX_PLANS)
def _plan_take_rows(shape: Pair, strides: Pair, terms: int) -> Launch:
    """For a result of `shape`, from a source with `strides`."""
    width = min(1 << (shape[1] - 1).bit_length(), 512)
    tile = Tile(2048 // width, width)
    x, out = (Matrix(Varying(shape[0]), shape[1], *steps) for steps in (strides, (shape[1], 1)))
    programs = tile.programs(shape[0], shape[1], (0, 0))
    return Launch(take_rows, programs, x, out, terms, *tile, warps=4)


@triton.jit
def copy(source, target, x, out, before, stack, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Copies bytes to other strides, `before` columns to the right, with zeros around them."""
    program = tl.program_id(0)
    if stack is not None:
        matrix, program = (program // stack.programs).to(tl.int64), program % stack.programs
        source += matrix * stack.source[0]
        target += matrix * stack.outputs[0][0]
    top, left = tile_corner(program, out.cols, (0, 0), ROWS, COLS)
    reads, present = element_pointers(source, x, top, left - before, ROWS, COLS)
    writes, inside = element_pointers(target, out, top, left, ROWS, COLS)
    tl.store(writes, tl.load(reads, present, other=0), inside)


# fmt: off
@triton.jit
def repack(
    scales, swizzled, source, target, programs, steps, x, out, shape, scale_strides, shift, before,
    BLOCK_ROWS: tl.constexpr, PACKED: tl.constexpr, COLS: tl.constexpr,
):
    """128 rows of `copy.repack`. `x` and `out` describe bytes, and `shape` the source's values.

    `PACKED` is the source's packed dim, counted from the end, or 0. `steps` lead along a stack.
    Without a `source` and a `target`, it only swizzles.
    """
    program = tl.program_id(0)
    if steps is not None:
        matrix, program = (program // programs).to(tl.int64), program % programs
        scales, swizzled = scales + matrix * steps[1], swizzled + matrix * steps[3]
        if target is not None:
            source, target = source + matrix * steps[0], target + matrix * steps[2]
    top, left = tile_corner(program, 2 * out.cols, (0, 0), 128, COLS)
    if target is not None:
        codes = _codes(source, x, top, left - before, PACKED, COLS)
        row, col = top + tl.arange(0, 128)[:, None], left - before + tl.arange(0, COLS)[None, :]
        codes = tl.where((row < shape[0]) & (col < shape[1]), codes, 0)  # a spare half may be set
        low, high = tl.split(tl.reshape(codes.to(tl.uint8), (128, COLS // 2, 2)))
        half = tl.multiple_of(left // 2, COLS // 2)
        writes, inside = element_pointers(target, out, top, half, 128, COLS // 2)
        tl.store(writes, low | high << 4, inside)

    tile, byte = left // 64 + tl.arange(0, COLS // 64)[:, None], tl.arange(0, 512)[None, :]
    down, block = top + byte // 16 + byte // 4 % 4 * 32, tile * 4 + byte % 4
    scales += (down + shift) // BLOCK_ROWS * scale_strides[0] + block * scale_strides[1]
    scale = tl.load(scales, (down < shape[0]) & (block * 16 < before + shape[1]), other=0)
    across = tl.cdiv(out.cols, 32)
    tl.store(swizzled + (top // 128 * across + tile) * 512 + byte, scale, tile < across)
# fmt: on


@triton.jit
def _codes(source, x, top, left, PACKED: tl.constexpr, COLS: tl.constexpr):
    """The four bits of each value of a tile, with zeros outside the bytes."""
    if PACKED == -2:
        reads, present = element_pointers(source, x, tl.multiple_of(top // 2, 64), left, 64, COLS)
        pairs = tl.load(reads, present, other=0)
        codes = tl.reshape(tl.permute(tl.join(pairs & 15, pairs >> 4), (0, 2, 1)), (128, COLS))
    elif PACKED == -1:  # a shard may start inside a byte
        row, col = top + tl.arange(0, 128)[:, None], left + tl.arange(0, COLS)[None, :]
        present = (row < x.rows) & (col >= 0) & (col >> 1 < x.cols)
        pairs = tl.load(source + row * x.row_stride + (col >> 1) * x.col_stride, present, other=0)
        codes = tl.where(col & 1 == 0, pairs & 15, pairs >> 4)
    else:  # e4m3, as in `packing.pack`
        reads, present = element_pointers(source, x, top, left, 128, COLS)
        bits = tl.load(reads, present, other=0)
        size = (bits & 0x7F) >> 2
        codes = tl.where(size > 0, tl.maximum(size, 13) - 12, 0) | (bits & 0x80) >> 4
    return codes


@triton.jit
def take_rows(
    source, index, target, x, out, TERMS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """Each row of `target` is the sum of the `TERMS` rows of `source` that `index` names for it."""
    top, left = tile_corner(tl.program_id(0), out.cols, (0, 0), ROWS, COLS)
    reads, present = indexed_pointers(source, index, TERMS, x, top, left, ROWS, COLS)
    values = tl.load(reads, present, other=0)
    if TERMS > 1:
        if values.dtype != tl.float64:
            values = values.to(tl.float32)
        for term in tl.static_range(1, TERMS):
            reads, present = indexed_pointers(source, index + term, TERMS, x, top, left, ROWS, COLS)
            values += tl.load(reads, present, other=0).to(values.dtype)
    writes, inside = element_pointers(target, out, top, left, ROWS, COLS)
    tl.store(writes, values, inside)
