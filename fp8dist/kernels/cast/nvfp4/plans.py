"""What to allocate and launch for a four-bit cast, worked out once for each shape and format.

A plan holds no tensor. It takes a matrix for a stack of one. Importing this module imports Triton.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl

from fp8dist.kernels import hardware
from fp8dist.kernels.cast import plans as float8
from fp8dist.kernels.cast.nvfp4 import kernels
from fp8dist.kernels.grid import Block, block_offset, count_blocks, grid_shape, round_up
from fp8dist.kernels.packing import Packing
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import NVFP4_BLOCK, Format
from fp8dist.kernels.tiles import tiling, zeros
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, Source, extents, grid, matrix
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Grid, Matrix
from fp8dist.kernels.tiles.tiling import SQUARE

Layout = tuple[Pair, Pair]
"""A shape and its strides."""
Request = tuple[Format, int, Layout | None, Layout | None, int | None, int]
"""A target's format and dim, its amaxes and outer amaxes, the number of rows whose positions it
brings, and its first column."""


class AmaxPlan(NamedTuple):
    launch: Launch
    length: int
    """Of its buffer."""
    runs: int
    """The number of plain amaxes in the buffer. As many rotated ones follow."""


class CastPlan(NamedTuple):
    """One four-bit copy. Its bytes and block scales are contiguous along the packed dim."""

    block: Block
    offset: Pair
    packing: Packing
    bytes: Pair
    padded: Layout
    scale: Layout
    outer: Pair
    swizzled_size: int
    """The bytes of a second copy of the scales, as Blackwell's matmul reads them, or 0."""


class QuantizePlan(NamedTuple):
    amax: AmaxPlan | float8.AmaxPlan | None
    """A launch to run first, for the outer amaxes that the targets do not bring."""
    launch: Launch
    casts: tuple[CastPlan, ...]


@functools.lru_cache(MAX_PLANS)
def quantize(
    source: Source, requests: tuple[Request, ...], start: Pair, device: torch.device, swizzles: bool
) -> QuantizePlan | None:
    """For one or two casts. `None` if they are left to the reference."""
    shape, strides, _ = source
    if not _has_tiles(shape) or not all(_is_supported(shape, each, start) for each in requests):
        return None
    blocks = [format.block for format, *_ in requests]
    shift = tiling.shift([(block[-2:], block_offset(start, block)[-2:]) for block in blocks])
    assert shift is not None
    # A tile holds whole bytes, and whole runs of the rows that are rotated together.
    if any(shift[dim - len(shape)] % 2 or (f.rotated and shift[0]) for f, dim, *_ in requests):
        return None

    lacking = [format for format, _, _, outer_amax, _, _ in requests if outer_amax is None]
    found: AmaxPlan | float8.AmaxPlan | None = None
    if any(format.rotated for format in lacking):
        found = amax_with_rotated(source, None)
    elif lacking:
        found = float8.amax(source, lacking[0].outer_block, (0,) * len(shape), device)

    swizzles = swizzles and shift == (0, 0) and "nvfp4" in hardware.support(device).kinds
    casts = [_cast(shape, request, start, swizzles) for request in requests]
    outputs = [_output(cast, request) for cast, request in zip(casts, requests, strict=True)]
    height, width = (round_up(size, 2 * ALIGNMENT) for size in shape[-2:])  # with any padding
    programs = SQUARE.programs(height, width, shift)
    would_spill = any(request[0].stochastic for request in requests) and casts[0].outer[0] > 1
    launch = Launch(
        kernels.quantize_nvfp4,
        programs * math.prod(shape[:-2]),
        matrix(shape[-2:], strides[-2:]),
        outputs[0],
        outputs[1] if len(outputs) > 1 else None,
        Varying(width),
        Varying(programs),
        _step(strides),
        *shift,
        strides[-2] == 1 and strides[-1] != 1,
        warps=kernels.WARPS,
        fuses_multiply_add=False,
        registers=None if would_spill else kernels.REGISTERS,
        sees_bytes=True,
    )
    return QuantizePlan(found, launch, tuple(casts))


@functools.lru_cache(MAX_PLANS)
def amax_with_rotated(source: Source, run: int | None) -> AmaxPlan | None:
    """For blocks of `run` rows, or of all. `None` if it is left to the reference."""
    shape, strides, _ = source
    if not _has_tiles(shape) or (run is not None and (run % NVFP4_BLOCK or SQUARE.rows % run)):
        return None
    runs = count_blocks(shape[0], run)
    length = zeros.capacity(2 * runs)
    launch = Launch(
        kernels.amax_with_rotated,
        SQUARE.programs(shape[0], shape[1], (0, 0)),
        matrix(shape, strides),
        *(grid((1, 0), (run and run // NVFP4_BLOCK, None), start) for start in (0, runs)),
        Varying(length),
        warps=kernels.WARPS,
        fuses_multiply_add=False,
    )
    return AmaxPlan(launch, length, runs)


def _has_tiles(shape: Pair) -> bool:
    """The kernels count rows and columns in int32, though not elements."""
    return min(shape, default=0) > 0 and max(shape) <= 2**30


def _is_supported(shape: Pair, request: Request, start: Pair) -> bool:
    format, dim, amax, outer_amax, positions, _ = request
    block, rank = format.block, len(shape)
    if format.rule not in ("e4m3", "e4m3_by_power_of_2") or len(block) != rank:
        return False
    if block[dim] != NVFP4_BLOCK or not set(block) <= {1, NVFP4_BLOCK}:
        return False
    if rank != 2 and (rank != 3 or block[0] != 1 or format.rotated or format.stochastic):
        return False
    values, offset = format.shape_of_cast(shape), block_offset(start, block)
    if positions not in (None, values[0]):
        return False
    if outer_amax is None:
        return amax is None  # or the outer amax is that of the given ones
    if amax is not None and [*amax[0]] != grid_shape(values, block, offset):
        return False
    # One for all, or one for each row or for each matrix.
    ones = (1,) * (rank - 1)
    return outer_amax[0] == (1, *ones) or (outer_amax[0] == (shape[0], *ones) and not offset[0])


def _cast(source: Pair, request: Request, start: Pair, swizzles: bool) -> CastPlan:
    format, dim, _, outer_amax, _, _ = request
    shape, block = format.shape_of_cast(source), format.block
    packing, offset = Packing(dim, shape[dim] % 2), block_offset(start, block)
    data = tuple(packing.shape_of_bytes(shape))
    # The bytes are born with the padding that the native matmul wants.
    padded = (*data[:-2], *(round_up(size, ALIGNMENT) for size in data[-2:]))
    scale = tuple(grid_shape(shape, block, offset))
    outer = (*shape[:-2], 1, 1) if outer_amax is None else outer_amax[0]
    rows = shape[-2] if dim == len(shape) - 1 else shape[-1]
    swizzled = math.prod(shape[:-2]) * round_up(rows, 128) * round_up(scale[dim], 4) * swizzles
    layouts = _along(padded, dim), _along(scale, dim)
    return CastPlan(block, offset, packing, data, *layouts, outer, swizzled)


def _output(cast: CastPlan, request: Request) -> kernels.Output:
    format, dim, amax, outer_amax, _, first_column = request
    block, rank = cast.block[-2:], len(cast.block)
    (padded, data), (_, scale) = cast.padded, cast.scale
    amax_strides = scale if amax is None else amax[1]
    # Found amaxes lie side by side: one for each matrix, or the plain one and then the rotated one.
    stride, first = (1, int(format.rotated)) if outer_amax is None else (outer_amax[1][0], 0)
    by_rows, by_matrices = (cast.outer[0] > 1 and rank == n for n in (2, 3))
    rows = 1 if by_rows else None
    steps = kernels.Steps(
        data=_step(data),
        scale=Varying(_step(scale)),
        outer=Varying(by_matrices),
        swizzled=cast.swizzled_size // math.prod(padded[:-2]),
        amax=Varying(_step(amax_strides)),
        outer_amax=Varying(stride * by_matrices),
    )
    # Triton orders a store by the stride that it knows to be 1.
    down, across = (1 if at == dim else Varying(scale[at]) for at in (rank - 2, rank - 1))
    return kernels.Output(
        data=Matrix(*padded[-2:], *data[-2:]),
        scale=Grid(0, down, across, *extents(block)),
        outer=grid((1, 0), (rows, None)),
        amax=grid(amax_strides[-2:], block),
        outer_amax=grid((stride, 0), (rows, None), first),
        outer_amax_of_blocks=grid((stride * (block[0] or 1), 0), (rows and block[0], None), first),
        steps=steps,
        first_column=Varying(first_column),
        DIM=tl.constexpr(dim - rank + 2),
        ROTATED=tl.constexpr(format.rotated),
        STOCHASTIC=tl.constexpr(format.stochastic),
        POWER_OF_2=tl.constexpr(format.rule == "e4m3_by_power_of_2"),
    )


def _along(shape: Pair, dim: int) -> Layout:
    """That of dense matrices whose `dim` is contiguous."""
    rows, cols = shape[-2:]
    strides = (rows * cols, cols, 1) if dim == len(shape) - 1 else (rows * cols, 1, rows)
    return shape, strides[-len(shape) :]


def _step(strides: Pair) -> int:
    return strides[0] if len(strides) == 3 else 0
