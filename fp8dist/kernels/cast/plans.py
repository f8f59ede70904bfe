"""What to allocate and launch for a cast, worked out once for each shape and format.

A plan follows from sizes and strides alone, and holds no tensor. A stack of matrices gets the plan
of one of them, with a dim in front. Importing this module imports Triton.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from fp8dist.kernels import hardware
from fp8dist.kernels.cast import kernels
from fp8dist.kernels.grid import Block, block_offset, grid_shape, round_up
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import Format
from fp8dist.kernels.tiles import ops, tiling, zeros
from fp8dist.kernels.tiles.arguments import (
    MAX_PLANS,
    Pair,
    Scales,
    Source,
    extents,
    grid,
    matrix,
    stacked,
)
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Grid, Output
from fp8dist.kernels.tiles.tiling import SQUARE

Request = tuple[Format, int, tuple[Pair, Pair] | None]
"""A target's format and dim, and the shape and strides of the amaxes that it brings."""


class AmaxPlan(NamedTuple):
    launch: Launch
    length: int
    """Of the buffer that the grids share."""
    grids: dict[Block, tuple[Pair, int]]
    """The shape of each row-major grid, and its start in the buffer."""
    step: int
    """The size of the grids of one matrix. In a stack, those of the next follow them."""


class CastPlan(NamedTuple):
    """One float8 copy and its scales."""

    format: Format
    shape: Pair
    padded: Pair
    strides: Pair
    offset: Pair
    scale_shape: Pair
    scale_strides: Pair
    scale_dtype: torch.dtype
    swizzled_size: int
    """The bytes of a second copy of the scales, as Blackwell's matmul reads them, or 0."""
    reads_found: bool
    """Whether its amaxes come from the launch before."""


class QuantizePlan(NamedTuple):
    amax: AmaxPlan | None
    """A launch to run first, for the blocks that outgrow a tile."""
    launch: Launch
    casts: tuple[CastPlan, ...]
    observes: bool
    equal_scales: bool
    """Whether two casts from the same amax can share one tensor, for one scale."""


@functools.lru_cache(MAX_PLANS)
def quantize(
    source: Source, requests: tuple[Request, ...], start: Pair, device: torch.device
) -> QuantizePlan | None:
    """For one or two casts. `None` if they are left to the reference."""
    formats = [format for format, _, _ in requests]
    if not _is_supported(source, [f.block for f in formats], [f.dtype for f in formats], device):
        return None
    whole, whole_requests, is_stack = source, requests, len(source[0]) == 3
    if is_stack:
        if any(format.observe for format in formats):
            return None
        source, start = _one_matrix(source), start[1:]
        requests = tuple(_for_one_matrix(request) for request in requests)
    shape, strides, scales = source
    blocks = [format.block for format, _, _ in requests]
    shift = _shift(scales, [(block, block_offset(start, block)) for block in blocks])
    if shift is None:
        return None
    dynamic = [f.block for f, _, given in requests if given is None and f.static_scale is None]
    tile = tiling.choose(
        blocks if scales is None else [*blocks, scales[1]],
        shape[1],
        by_rows=bool(dynamic) and all(dim == 1 for _, dim, _ in requests),
    )
    large = [b for b in dict.fromkeys(dynamic) if not tiling.holds_blocks(tile, b, shape[1], shift)]
    found = _amax(whole, large, shift) if large else None

    casts, outputs, swizzles = [], [], hardware.support(device).swizzles_mx and not is_stack
    for request in requests:
        casts.append(_cast(request, shape, shift, large, swizzles))
        outputs.append(_output(casts[-1], request, found))
    height, width = (max(cast.padded[dim] for cast in casts) for dim in (0, 1))
    if any(cast.swizzled_size for cast in casts):
        height = round_up(height, 128)  # so that the padding of those scales is written too
    programs, stack = tile.programs(height, width, shift), None
    if is_stack:
        casts = [_for_stack(cast, whole[0][0]) for cast in casts]
        steps = [_steps(*pair, found) for pair in zip(casts, whole_requests, strict=True)]
        programs, stack = stacked(whole, programs, steps)
    launch = Launch(
        kernels.quantize,
        programs,
        matrix(shape, strides),
        _source_grid(scales),
        outputs[0],
        outputs[1] if len(outputs) > 1 else None,
        width,
        shift,
        stack,
        *tile,
        warps=tile.warps,
    )
    observes = any(cast.format.observe for cast in casts)
    equal_scales = casts[0].format == casts[-1].format and blocks[0] == (None, None)
    return QuantizePlan(found, launch, tuple(casts), observes, equal_scales)


@functools.lru_cache(MAX_PLANS)
def amax(source: Source, block: Block, offset: Pair, device: torch.device) -> AmaxPlan | None:
    """`None` if it is left to the reference."""
    if not _is_supported(source, [block], [], device):
        return None
    shift = _shift(_one_matrix(source)[2], [(block[-2:], offset[-2:])])
    return None if shift is None else _amax(source, [block[-2:]], shift)


@functools.lru_cache(MAX_PLANS)
def amax_many(programs: int, count: int, block: Block, aligned: bool) -> Launch:
    slots, align = 1 << (count - 1).bit_length(), ALIGNMENT if aligned else 1
    fixed = count, *extents(block), slots, align, *SQUARE
    return Launch(kernels.amax_many, programs, *fixed, warps=SQUARE.warps)


RECORD = Launch(kernels.record, 1, warps=1)


def lone_cast(request: Request, shape: Pair) -> tuple[CastPlan, Output]:
    """For another kernel that casts its own tiles, which hold whole blocks or need no amax."""
    cast = _cast(request, shape, (0, 0), large=(), swizzles=False)
    return cast, _output(cast, request, None)


def _is_supported(
    source: Source, blocks: list[Block], written: list[torch.dtype], device: torch.device
) -> bool:
    """Whether this is a matrix, or a stack of them with blocks of their own, that has elements, and
    whether a GPU converts its float8 dtypes in hardware.
    """
    shape, _, scales = source
    dtypes = written if scales is None else [*written, scales[3]]
    known = hardware.support(device).dtypes if device.type == "cuda" else hardware.DTYPES
    converts = set(dtypes) <= set(known)
    blocks = blocks if scales is None else [*blocks, scales[1]]
    is_stack = len(shape) == 3 and all(block[0] == 1 for block in blocks)
    return converts and (len(shape) == 2 or is_stack) and 0 not in shape


def _one_matrix(source: Source) -> Source:
    shape, strides, scales = source
    if scales is not None:
        scales = scales[0][-2:], scales[1][-2:], scales[2][-2:], scales[3]
    return shape[-2:], strides[-2:], scales


def _for_one_matrix(request: Request) -> Request:
    format, dim, given = request
    return format._replace(block=format.block[1:]), dim - 1, given and (given[0][1:], given[1][1:])


def _for_stack(cast: CastPlan, count: int) -> CastPlan:
    return cast._replace(
        format=cast.format._replace(block=(1, *cast.format.block)),
        shape=(count, *cast.shape),
        padded=(count, *cast.padded),
        strides=(math.prod(cast.padded), *cast.strides),
        offset=(0, *cast.offset),
        scale_shape=(count, *cast.scale_shape),
        scale_strides=(math.prod(cast.scale_shape), *cast.scale_strides),
    )


def _steps(cast: CastPlan, request: Request, found: AmaxPlan | None) -> tuple[int, ...]:
    """The strides along a stack of a cast's data, of its scales, and of the amaxes it reads."""
    amax = 0 if found is None else found.step
    if (given := request[2]) is not None:
        amax = _broadcast(*given, cast.scale_shape)[0]
    return cast.strides[0], Varying(cast.scale_strides[0]), Varying(amax)


def _amax(source: Source, blocks: Sequence[Block], shift: Pair) -> AmaxPlan:
    """`blocks` are those of one matrix."""
    shape, strides, scales = _one_matrix(source)
    shapes = [tuple(grid_shape(shape, block, block_offset(shift, block))) for block in blocks]
    *starts, size = itertools.accumulate((rows * cols for rows, cols in shapes), initial=0)
    grids = dict(zip(blocks, zip(shapes, starts, strict=True), strict=True))
    length = zeros.capacity(size * math.prod(source[0][:-2]))
    programs, stack = SQUARE.programs(shape[0], shape[1], shift), None
    if len(source[0]) == 3:
        programs, stack = stacked(source, programs, [(Varying(size),)])
    launch = Launch(
        kernels.amax,
        programs,
        matrix(shape, strides),
        _source_grid(scales),
        tuple(grid((cols, 1), block, at) for block, ((_, cols), at) in grids.items()),
        Varying(length),
        shift,
        stack,
        *SQUARE,
        warps=SQUARE.warps,
    )
    return AmaxPlan(launch, length, grids, size)


def _cast(
    request: Request, shape: Pair, shift: Pair, large: Sequence[Block], swizzles: bool
) -> CastPlan:
    format, dim, given = request
    block, offset = format.block, block_offset(shift, format.block)
    # The data is born with the padding and the strides that the native matmul wants.
    along_k = max(block[dim] or 1, ALIGNMENT)
    rows = round_up(shape[0], ALIGNMENT if dim == 1 else along_k)
    cols = round_up(shape[1], along_k if dim == 1 else ALIGNMENT)
    down, across = grid_shape(shape, block, offset)
    # cuBLAS wants the scales of 1×128 blocks contiguous across K, and all others along it.
    run = block[dim] if block[1 - dim] == 1 else None
    e8m0 = format.rule == "e8m0" and format.static_scale is None
    swizzled = swizzles and e8m0 and run == 32 and shift == (0, 0)
    return CastPlan(
        format=format,
        shape=tuple(shape),
        padded=(rows, cols),
        strides=(cols, 1) if dim == 1 else (1, rows),
        offset=offset,
        scale_shape=(down, across),
        scale_strides=(across, 1) if (dim == 1) != (run == 128) else (1, down),
        scale_dtype=torch.uint8 if e8m0 else torch.float32,
        swizzled_size=round_up(rows, 128) * round_up(cols, 128) // 32 if swizzled else 0,
        reads_found=given is None and format.static_scale is None and block in large,
    )


def _output(cast: CastPlan, request: Request, found: AmaxPlan | None) -> Output:
    format, _, given = request
    top = torch.finfo(format.dtype).max
    if format.static_scale is not None:
        rule, constant = ops.STATIC, float(format.static_scale)
    elif format.rule == "free":
        rule, constant = ops.FREE, top * 2.0**-format.margin
    else:
        rule = ops.E8M0 if format.rule == "e8m0" else ops.POWER_OF_2
        constant = format.exponent_addend()
    amax = scale = grid(cast.scale_strides, format.block)
    if given is not None:
        amax = grid(_broadcast(*given, cast.scale_shape), format.block)
    elif cast.reads_found and found is not None:
        (_, across), start = found.grids[format.block]
        amax = grid((across, 1), format.block, start)
    return Output(
        data=matrix(cast.padded, cast.strides),
        scale=scale,
        amax=amax,
        constant=constant,
        RULE=rule,
        MAX=tl.constexpr(top),
        INF_TO_NAN=tl.constexpr(format.static_scale is not None or format.observe),
    )


def _broadcast(shape: Pair, strides: Pair, wanted: Pair) -> Pair:
    if len(shape) != len(wanted) or any(
        size not in (1, n) for size, n in zip(shape, wanted, strict=True)
    ):
        raise ValueError(f"Amaxes of shape {tuple(shape)} do not fit a grid of {wanted} blocks.")
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def _shift(scales: Scales | None, grids: list[tuple[Block, Pair]]) -> Pair | None:
    return tiling.shift(grids if scales is None else [*grids, scales[1:3]])


def _source_grid(scales: Scales | None) -> Grid | None:
    return None if scales is None else grid(scales[0], scales[1])
