"""Allocates for the Triton kernels and launches them. Importing this module imports Triton."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fp8dist.kernels import layout, tiling
from fp8dist.kernels import triton_kernels as kernels
from fp8dist.kernels.grid import Block, block_offset, grid_shape, round_up
from fp8dist.kernels.layout import ALIGNMENT
from fp8dist.kernels.quantized import Quantized, Target, needs_amax
from fp8dist.kernels.reference import exponent_addend
from fp8dist.kernels.tiling import SQUARE, Tile
from fp8dist.kernels.triton_kernels import Grid, Matrix, Output

Shift = tuple[int, ...]


def quantize(x: Tensor | Quantized, targets: Sequence[Target], shift: Shift) -> list[Quantized]:
    """One launch for all targets, after one for the amax of blocks that outgrow a tile."""
    source, source_scale = _source(x)
    rows, cols = source.rows, source.cols
    padded = [_padded_shape(rows, cols, target) for target in targets]
    height, width = map(max, zip(*padded, strict=True))
    tile = tiling.choose(x, targets, width)

    wanted = dict.fromkeys(target.format.block for target in targets if needs_amax(target))
    large = [
        block for block in wanted if not tiling.holds_blocks(tile, block, height, width, shift)
    ]
    found = dict(zip(large, amax(x, large, shift), strict=True)) if large else {}

    observed = None
    if any(target.format.observe for target in targets):
        observed = source.pointer.new_zeros((1, 1), dtype=torch.float32)
    results, outputs = [], []
    for target, shape in zip(targets, padded, strict=True):
        q = _allocate(source, target, shape, shift, observed if target.format.observe else None)
        known = found.get(q.block) if target.amax is None else target.amax
        results.append(q)
        outputs.append(_output(q, target, shape, known))
    bits = None if observed is None else observed.view(torch.int32)
    arguments = source, source_scale, tuple(outputs), bits, width, shift
    _launch(kernels.quantize, source.pointer, tile.programs(height, width, shift), tile, *arguments)
    return results


def amax(x: Tensor | Quantized, blocks: Sequence[Block], shift: Shift) -> list[Tensor]:
    """The amaxes of `x` for each block shape, from one read."""
    source, source_scale = _source(x)
    shapes = [_grid_shape(source.rows, source.cols, block, shift) for block in blocks]
    _, parts = _zero_grids(shapes, source.pointer.device)
    grids = tuple(_grid(p.view(torch.int32), block) for p, block in zip(parts, blocks, strict=True))
    programs = SQUARE.programs(source.rows, source.cols, shift)
    _launch(kernels.amax, source.pointer, programs, SQUARE, source, source_scale, grids, shift)
    return parts


def amax_many(matrices: Sequence[tuple[Tensor, Shift]], block: Block) -> list[Tensor]:
    """The amaxes of row-major matrices of one dtype, each with its offset, from one launch."""
    first = matrices[0][0]
    shapes = [_grid_shape(x.shape[0], x.shape[1], block, shift) for x, shift in matrices]
    flat, parts = _zero_grids(shapes, first.device)
    entries, programs, aligned = [], 0, True
    for (x, shift), part in zip(matrices, parts, strict=True):
        (rows, cols), address, stride = x.shape, x.data_ptr(), x.stride(0)
        grid = part.storage_offset(), part.shape[1]
        entries.append((programs, address, rows, cols, stride, *shift, *grid))
        programs += SQUARE.programs(rows, cols, shift)
        aligned &= (address | cols | stride | shift[1]) % ALIGNMENT == 0
    table = _table(tuple(entries), first.device)
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_tables.append(table)
    out = _grid(flat.view(torch.int32)[None], block)
    slots, align = 1 << (len(entries) - 1).bit_length(), ALIGNMENT if aligned else 1
    _launch(
        kernels.amax_many, first, programs, SQUARE, table, len(entries), first, out, slots, align
    )
    return parts


def dense(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """`reference.dense` in one launch, which reads and writes whole lines of memory."""
    out = data.new_empty((rows, cols))
    source, target = _matrix(data.view(torch.uint8)), _matrix(out.view(torch.uint8))
    _launch(kernels.copy, data, SQUARE.programs(rows, cols, (0, 0)), SQUARE, source, target, before)
    return out


def _launch(kernel: Any, on: Tensor, programs: int, tile: Tile, *arguments: object) -> None:
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device(on.get_device()) if on.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](*arguments, tile.rows, tile.cols, num_warps=tile.warps)


@functools.lru_cache(maxsize=256)
def _table(entries: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Weights stay where they are, so only the first step waits for this copy to the device."""
    return torch.tensor(list(zip(*entries, strict=True)), dtype=torch.int64, device=device)


# A CUDA graph goes on reading its tables after the cache has dropped them.
_captured_tables: list[Tensor] = []


def _padded_shape(rows: int, cols: int, target: Target) -> tuple[int, int]:
    """The shape that the native matmul pads this operand to."""
    along_k = max(target.format.block[target.dim] or 1, ALIGNMENT)
    down, across = (ALIGNMENT, along_k) if target.dim == 1 else (along_k, ALIGNMENT)
    return round_up(rows, down), round_up(cols, across)


def _allocate(
    x: Matrix, target: Target, padded: tuple[int, int], shift: Shift, observed: Tensor | None
) -> Quantized:
    format, block, device = target.format, target.format.block, x.pointer.device
    if target.dim == 1:
        data = layout.allocate((x.rows, x.cols), padded, format.dtype, device)
    else:
        data = layout.allocate((x.cols, x.rows), padded[::-1], format.dtype, device).t()
    down, across = _grid_shape(x.rows, x.cols, block, shift)
    e8m0 = format.rule == "e8m0" and format.static_scale is None
    # cuBLAS wants the scales of 1×128 blocks contiguous across K, and all others along it.
    across_k = block[target.dim] == 128 and block[1 - target.dim] == 1
    strides = (across, 1) if (target.dim == 1) != across_k else (1, down)
    dtype = torch.uint8 if e8m0 else torch.float32
    scale = torch.empty_strided((down, across), strides, dtype=dtype, device=device)
    return Quantized(data, scale, block, block_offset(shift, block), False, observed)


def _output(q: Quantized, target: Target, padded: tuple[int, int], amax: Tensor | None) -> Output:
    format = target.format
    top = torch.finfo(format.dtype).max
    if format.static_scale is not None:
        rule, constant = kernels.STATIC, float(format.static_scale)
    elif format.rule == "free":
        rule, constant = kernels.FREE, top * 2.0**-format.margin
    else:
        rule = kernels.E8M0 if format.rule == "e8m0" else kernels.POWER_OF_2
        constant = exponent_addend(format)
    scale = _grid(q.scale, q.block)
    return Output(
        data=Matrix(q.data, *padded, *q.data.stride()),
        scale=scale,
        amax=scale if amax is None else _grid(amax.expand_as(q.scale), q.block),
        constant=constant,
        AMAX_GIVEN=tl.constexpr(amax is not None),
        RULE=rule,
        MAX=tl.constexpr(top),
        INF_TO_NAN=tl.constexpr(format.static_scale is not None or format.observe),
    )


def _zero_grids(shapes: Sequence[list[int]], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Float32 grids in one buffer, so that one launch clears them all."""
    *starts, size = itertools.accumulate((rows * cols for rows, cols in shapes), initial=0)
    flat = torch.zeros(size, dtype=torch.float32, device=device)
    places = zip(shapes, starts, strict=True)
    return flat, [flat.as_strided(shape, (shape[1], 1), start) for shape, start in places]


def _grid_shape(rows: int, cols: int, block: Block, shift: Shift) -> list[int]:
    return grid_shape((rows, cols), block, block_offset(shift, block))


def _source(x: Tensor | Quantized) -> tuple[Matrix, Grid | None]:
    if isinstance(x, Quantized):
        return _matrix(x.data), _grid(x.scale, x.block)
    return _matrix(x), None


def _matrix(x: Tensor) -> Matrix:
    return Matrix(x, x.shape[0], x.shape[1], x.stride(0), x.stride(1))


def _grid(values: Tensor, block: Block) -> Grid:
    extents = tl.constexpr(block[0] or 0), tl.constexpr(block[1] or 0)
    return Grid(values, values.stride(0), values.stride(1), *extents)
