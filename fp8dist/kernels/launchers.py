"""Allocates for the Triton kernels and launches them. Importing this module imports Triton.

This runs for every cast of every step. Whatever follows from shapes alone belongs in `plans`.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist.kernels import hardware, layout, plans, zeros
from fp8dist.kernels.grid import Block, grid_shape
from fp8dist.kernels.layout import ALIGNMENT
from fp8dist.kernels.plans import Pair
from fp8dist.kernels.quantized import Quantized, Swizzled, Target
from fp8dist.kernels.tiling import SQUARE

_NO_OUTPUT = (None,) * 4


def quantize(
    x: Tensor | Quantized, targets: Sequence[Target], start: Pair
) -> list[Quantized] | None:
    """One launch for up to two targets, after one for the amax of blocks that outgrow a tile.

    `None` if the kernels cannot tile these blocks.
    """
    data, data_scale, source = _source(x)
    device = data.device
    requests = [
        (t.format, t.dim, None if t.amax is None else (t.amax.shape, t.amax.stride()))
        for t in targets
    ]
    plan = plans.quantize(source, tuple(requests), start, hardware.support(device).swizzles_mx)
    if plan is None:
        return None
    found = plan.amax and zeros.launch_with(plan.amax.launch, plan.amax.length, data, data_scale)

    results, tensors = [], [data_scale]
    for target, cast in zip(targets, plan.casts, strict=True):
        out = layout.allocate(cast.shape, cast.padded, cast.strides, cast.format.dtype, device)
        scale = torch.empty_strided(
            cast.scale_shape, cast.scale_strides, dtype=cast.scale_dtype, device=device
        )
        tiles = swizzled = None
        if cast.swizzled_size:
            tiles = scale.new_empty(cast.swizzled_size)
            swizzled = Swizzled(scale, tiles)
        results.append(Quantized(out, scale, cast.format.block, cast.offset, False, None, swizzled))
        tensors += out, scale, found if cast.reads_found else target.amax, tiles
    if len(results) == 1:
        tensors += _NO_OUTPUT
    if not plan.observes:
        plan.launch(data, *tensors, None, None)
        return results
    seen = zeros.launch_with(plan.launch, 1, data, *tensors)
    pairs = zip(results, targets, strict=True)
    return [q._replace(amax=seen) if target.format.observe else q for q, target in pairs]


def amax(x: Tensor | Quantized, block: Block, offset: Pair) -> Tensor | None:
    """The amax of each block, or `None` if the kernels cannot tile them."""
    data, scale, source = _source(x)
    plan = plans.amax(source, block, offset)
    if plan is None:
        return None
    shape, start = plan.grids[block]
    found = zeros.launch_with(plan.launch, plan.length, data, scale)
    return found.as_strided(shape, (shape[1], 1), start)


def amax_many(matrices: Sequence[tuple[Tensor, Pair]], block: Block) -> list[Tensor]:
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
    table = _table(tuple(entries), first.device)
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_tables.append(table)
    # One launch clears it for a whole model, and a spare as large would be a waste.
    found = first.new_zeros(size, dtype=torch.float32)
    plans.amax_many(programs, len(entries), block, aligned)(first, table, found)
    places = zip(shapes, starts, strict=True)
    return [found.as_strided(shape, (shape[1], 1), start) for shape, start in places]


def record(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """`backend.record` for up to three pairs, in one launch."""
    plans.RECORD(*itertools.chain(*pairs), *[None, None] * (3 - len(pairs)))


def dense(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """`reference.dense` in one launch, which reads and writes whole lines of memory."""
    out = data.new_empty((rows, cols))
    launch = plans.copy(data.shape, data.stride(), rows, cols, before)
    # As bytes, since a GPU can move float8 dtypes that Triton does not know on it.
    launch(data.view(torch.uint8), out.view(torch.uint8))
    return out


def _source(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None, plans.Source]:
    if isinstance(x, Quantized):
        scales = x.scale.stride(), x.block, x.offset
        return x.data, x.scale, (x.data.shape, x.data.stride(), scales)
    return x, None, (x.shape, x.stride(), None)


@functools.lru_cache(maxsize=256)
def _table(entries: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Weights stay where they are, so only the first step waits for this copy to the device."""
    return torch.tensor(list(zip(*entries, strict=True)), dtype=torch.int64, device=device)


# A CUDA graph goes on reading its tables after the cache has dropped them.
_captured_tables: list[Tensor] = []
