"""Allocates for the Triton kernels and launches them. Importing this module imports Triton.

This runs for every cast of every step. Whatever follows from shapes alone belongs in `plans`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist.kernels import padding
from fp8dist.kernels.cast import plans
from fp8dist.kernels.grid import Block, grid_shape
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import Operand, Quantized, Swizzled, Target
from fp8dist.kernels.rows import Rows
from fp8dist.kernels.tiles import zeros
from fp8dist.kernels.tiles.arguments import Pair, describe
from fp8dist.kernels.tiles.table import device_table
from fp8dist.kernels.tiles.tiling import SQUARE

_Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""The data, scales, amaxes and swizzled scales of a cast, as the kernel takes them."""
_NO_OUTPUT: Any = (None,) * 4


def launch_quantize(
    x: Operand | Rows, targets: Sequence[Target], start: Pair
) -> list[Quantized] | None:
    """One launch for up to two targets, after one for the amax of blocks that outgrow a tile.

    `None` if the kernels cannot make these casts.
    """
    data, data_scale, index, source = describe(x)
    device = data.device
    plan = plans.quantize(source, requests_of(targets), start, device)
    if plan is None:
        return None
    found = plan.amax and zeros.launch_with(
        plan.amax.launch, plan.amax.length, data, data_scale, index
    )
    first = allocate(plan.casts[0], targets[0].amax, found, device, None)
    second = _NO_OUTPUT
    if len(targets) == 2:
        is_shared = plan.equal_scales and targets[0].amax is targets[1].amax
        scale = first[1] if is_shared else None
        second = allocate(plan.casts[1], targets[1].amax, found, device, scale)
    seen = None
    if plan.observes:
        seen = zeros.launch_with(plan.launch, 1, data, data_scale, index, *first, *second)
    else:
        plan.launch(data, data_scale, index, *first, *second, None, None)
    if len(targets) == 1:
        return [_result(plan.casts[0], first, seen)]
    return [_result(plan.casts[0], first, seen), _result(plan.casts[1], second, seen)]


def allocate(
    cast: plans.CastPlan,
    given: Tensor | None,
    found: Tensor | None,
    device: torch.device,
    scale: Tensor | None,
) -> _Tensors:
    data = torch.empty_strided(cast.padded, cast.strides, dtype=cast.format.dtype, device=device)
    if cast.shape != cast.padded:
        data = padding.corner(data, cast.shape)
    if scale is None:
        scale = torch.empty_strided(
            cast.scale_shape, cast.scale_strides, dtype=cast.scale_dtype, device=device
        )
    tiles = None
    if cast.swizzled_size:
        tiles = torch.empty(cast.swizzled_size, dtype=torch.float8_e8m0fnu, device=device)
    return data, scale, found if cast.reads_found else given, tiles


def _result(cast: plans.CastPlan, tensors: _Tensors, seen: Tensor | None) -> Quantized:
    data, scale, _, tiles = tensors
    format, swizzled = cast.format, None if tiles is None else Swizzled(scale, tiles)
    amax = seen if format.observe else None
    return Quantized(data, scale, format.block, cast.offset, False, amax, None, None, swizzled)


def launch_amax(x: Operand | Rows, block: Block, offset: Pair) -> Tensor | None:
    """The amax of each block, or `None` if the kernels cannot find it."""
    data, scale, index, source = describe(x)
    plan = plans.amax(source, block, offset, data.device)
    if plan is None:
        return None
    shape, start = plan.grids[block[-2:]]
    found = zeros.launch_with(plan.launch, plan.length, data, scale, index)
    if len(block) == 3:
        return found.as_strided((len(data), *shape), (plan.step, shape[1], 1), start)
    return found.as_strided(shape, (shape[1], 1), start)


def launch_amax_many(matrices: Sequence[tuple[Tensor, Pair]], block: Block) -> list[Tensor]:
    """The amaxes of row-major matrices of one dtype, each with its offset, from one launch."""
    first = matrices[0][0]
    shapes = [grid_shape(x.shape, block, offset) for x, offset in matrices]
    *starts, size = itertools.accumulate((rows * cols for rows, cols in shapes), initial=0)
    entries, programs, aligned = [], 0, True
    for (x, offset), (_, across), start in zip(matrices, shapes, starts, strict=True):
        (rows, cols), address, stride = x.shape, x.data_ptr(), x.stride(0)
        entries.append((programs, address, rows, cols, stride, *offset, start, across))
        programs += SQUARE.programs(rows, cols, offset)
        aligned &= (address | cols | stride | offset[1]) % ALIGNMENT == 0
    table = device_table(tuple(entries), first.device)
    # One launch clears it for a whole model, and a spare as large would be a waste.
    found = first.new_zeros(size, dtype=torch.float32)
    plans.amax_many(programs, len(entries), block, aligned)(first, table, found)
    places = zip(shapes, starts, strict=True)
    return [found.as_strided(shape, (shape[1], 1), start) for shape, start in places]


def launch_record(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """`record`, in one launch for every three pairs."""
    tensors: list[Tensor | None] = [*itertools.chain(*pairs), None, None, None, None]
    for start in range(0, 2 * len(pairs), 6):
        plans.RECORD(*tensors[start : start + 6])


def requests_of(targets: Sequence[Target]) -> tuple[plans.Request, ...]:
    """What a plan needs to know of them."""
    requests: tuple[plans.Request, ...] = ()
    for format, dim, given, _, _, _, _ in targets:
        requests += ((format, dim, None if given is None else (given.shape, given.stride())),)
    return requests
