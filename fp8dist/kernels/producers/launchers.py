"""Plans, allocates for and launches the producers' kernels. Importing this imports Triton."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist.kernels.cast import launchers, plans
from fp8dist.kernels.cast.plans import CastPlan
from fp8dist.kernels.grid import Block, ceil_div, grid_shape
from fp8dist.kernels.producers import kernels
from fp8dist.kernels.producers.reference import Activation, Around, Norm, Result, Writes
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target, needs_amax
from fp8dist.kernels.rope import Rotation
from fp8dist.kernels.rope import kernels as rope
from fp8dist.kernels.tiles import tiling, zeros
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, Source, describe, grid, matrix
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Output
from fp8dist.kernels.tiles.tiling import Tile

_ACTIVATIONS = {"silu": kernels.SILU, "gelu": kernels.GELU, "gelu_tanh": kernels.GELU_TANH}
_WHOLE: Block = (None, None)
_NORM_PROGRAMS = 512
"""In backward. Enough to fill a GPU, and few enough that their sums are small beside the rows."""

_Requests = tuple[tuple[plans.Request, ...], tuple[Block, ...]]
"""The casts and amaxes of a `Writes`, without tensors."""


class _ResultPlan(NamedTuple):
    shape: Pair
    casts: tuple[CastPlan, ...]
    grids: dict[Block, tuple[Pair, int]]
    """The shape of each row-major grid of amaxes, and its start in the launch's buffer."""
    end: int
    """Of those grids."""
    written: kernels.Written


class _Plan(NamedTuple):
    launch: Launch
    results: tuple[_ResultPlan, ...]
    kept: CastPlan | None = None


def launch_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    norm: Norm,
    writes: Writes,
    keep: Format | None,
    rotation: Rotation | None,
) -> tuple[Result, Tensor, Quantized | None]:
    """`reference.rms_norm` in one launch."""
    sizes, tables = _rotating(rotation)
    plan = _plan_norm(x.shape, x.stride(), norm, _requests(writes), keep, sizes)
    inverse_rms, kept = x.new_empty((len(x), 1), dtype=torch.float32), _new(plan.kept, x)
    tensors = _allocate(plan.results[0], writes, x, norm.dtype)
    weight = None if weight is None else weight.contiguous()
    found = _run(plan, x, weight, *tables, inverse_rms, *_parts(kept), *tensors)
    return _result(plan.results[0], writes, tensors, found), inverse_rms, kept


def launch_rms_norm_backward(
    grad: Tensor,
    x: Operand,
    inverse_rms: Tensor,
    weight: Tensor | None,
    offset: int,
    dtype: torch.dtype,
    around: Around,
) -> tuple[Result, Tensor | None]:
    """`reference.rms_norm_backward` in one launch, and a sum for the weight."""
    (data, scale, _, source), (sizes, tables) = describe(x), _rotating(around.rotation)
    plan = _plan_norm_backward(grad.stride(), source, offset, sizes, around.amaxes)
    terms = [term.contiguous() for term in around.terms] + [None] * (2 - len(around.terms))
    addend = None if around.addend is None else around.addend.contiguous()
    x_grad, sums = grad.new_empty(grad.shape, dtype=dtype), None
    if weight is not None:
        weight = weight.contiguous()
        sums = grad.new_empty((plan.launch.programs, grad.shape[1]), dtype=torch.float32)
    found = _run(
        plan, grad, *terms, *tables, addend, data, scale, inverse_rms, weight, x_grad, sums
    )
    result = _result(plan.results[0], Writes(True, (), around.amaxes), [x_grad], found)
    return result, None if sums is None or weight is None else sums.sum(0).to(weight.dtype)


def launch_gated(
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    writes: Writes,
    keep: Format | None,
    *,
    by_rows: bool,
) -> tuple[Result, Quantized | None, Quantized | None]:
    """`reference.gated` in one launch."""
    strides = gate.stride(), up.stride()
    plan = _plan_gated(gate.shape, strides, activation, _requests(writes), keep, by_rows)
    kept_gate, kept_up = _new(plan.kept, gate), _new(plan.kept, gate)
    tensors = _allocate(plan.results[0], writes, gate, gate.dtype)
    found = _run(plan, gate, up, *_parts(kept_gate), *_parts(kept_up), *tensors)
    return _result(plan.results[0], writes, tensors, found), kept_gate, kept_up


def launch_gated_backward(
    grad: Tensor, gate: Quantized, up: Quantized, activation: Activation, writes: list[Writes]
) -> list[Result]:
    """`reference.gated_backward` in one launch, after one for the amaxes of blocks that outgrow a
    tile. `gate` and `up` are as `gated` has kept them.
    """

    def launch(writes: list[Writes]) -> list[Result]:
        requests, kept = tuple([_requests(each) for each in writes]), _kept_layout(gate)
        plan = _plan_gated_backward(grad.shape, grad.stride(), kept, activation, requests)
        pairs = list(zip(plan.results, writes, strict=True))
        tensors = [_allocate(*pair, grad, grad.dtype) for pair in pairs]
        found = _run(plan, grad, *_parts(gate), *_parts(up), *tensors[0], *tensors[-1])
        return [_result(*pair, own, found) for pair, own in zip(pairs, tensors, strict=True)]

    first = [Writes(False, (), _large_blocks(each.casts)) for each in writes]
    if not any(each.amaxes for each in first):
        return launch(writes)
    pairs = zip(writes, launch(first), strict=True)
    return launch([_with_amaxes(each, found.amaxes) for each, found in pairs])


def _large_blocks(targets: Sequence[Target]) -> tuple[Block, ...]:
    blocks = [t.format.block for t in targets if needs_amax(t) and None in t.format.block]
    return tuple(dict.fromkeys(blocks))


def _with_amaxes(writes: Writes, found: dict[Block, Tensor]) -> Writes:
    casts = [t._replace(amax=found.get(t.format.block, t.amax)) for t in writes.casts]
    return writes._replace(casts=tuple(casts))


# Tensors


def _requests(writes: Writes) -> _Requests:
    return launchers.requests_of(writes.casts), writes.amaxes


def _rotating(rotation: Rotation | None) -> tuple[rope.Sizes | None, tuple[Tensor | None, ...]]:
    return (None, (None, None)) if rotation is None else (rope.sizes_of(rotation), rotation[:2])


def _kept_layout(q: Quantized) -> tuple[Pair, Pair, Block]:
    return q.data.stride(), q.scale.stride(), q.block


def _new(cast: CastPlan | None, like: Tensor) -> Quantized | None:
    if cast is None:
        return None
    data, scale, _, _ = launchers.allocate(cast, None, None, like.device, None)
    return Quantized(data, scale, cast.format.block, cast.offset)


def _parts(q: Quantized | None) -> tuple[Tensor | None, ...]:
    return (None, None) if q is None else q.parts


def _allocate(
    plan: _ResultPlan, writes: Writes, like: Tensor, dtype: torch.dtype
) -> list[Tensor | None]:
    """The seven tensors of a result."""
    tensors = [like.new_empty(plan.shape, dtype=dtype) if writes.values else None]
    for cast, target in zip(plan.casts, writes.casts, strict=True):
        tensors += *_parts(_new(cast, like)), target.amax
    return tensors + [None] * (7 - len(tensors))


def _run(plan: _Plan, first: Tensor, *others: Tensor | None) -> Tensor | None:
    """Launches the kernel, and returns the buffer of its amaxes if it finds any."""
    if size := plan.results[-1].end:
        return zeros.launch_with(plan.launch, zeros.capacity(size), first, *others)
    plan.launch(first, *others, None, None)
    return None


def _result(
    plan: _ResultPlan, writes: Writes, tensors: list[Tensor | None], found: Tensor | None
) -> Result:
    amaxes = {
        block: found.as_strided(shape, (shape[1], 1), start)
        for block, (shape, start) in plan.grids.items()
        if found is not None
    }
    casts: list[tuple[Target, Quantized]] = []
    for target, data, scale in zip(writes.casts, tensors[1::3], tensors[2::3], strict=False):
        assert data is not None and scale is not None  # noqa: PT018
        seen = amaxes[_WHOLE] if target.format.observe else None
        casts.append((target, Quantized(data, scale, target.format.block, (0, 0), amax=seen)))
    return Result(tensors[0], casts, {block: amaxes[block] for block in writes.amaxes})


# Plans


@functools.lru_cache(MAX_PLANS)
def _plan_norm(
    shape: Pair,
    strides: Pair,
    norm: Norm,
    requests: _Requests,
    keep: Format | None,
    rotation: rope.Sizes | None,
) -> _Plan:
    result, (kept, kept_output) = _plan_result(shape, requests), _plan_kept(shape, keep)
    tile, table = tiling.whole_rows(shape[1]), rotation and rope.table_of(rotation)
    fixed = matrix(shape, strides), kept_output, result.written, table, _length(result)
    programs = ceil_div(_padded([result], kept)[0], tile.rows)
    launch = Launch(
        kernels.rms_norm, programs, *fixed, float(norm.eps), norm.offset, *tile, warps=_warps(tile)
    )
    return _Plan(launch, (result,), kept)


@functools.lru_cache(MAX_PLANS)
def _plan_norm_backward(
    strides: Pair, x: Source, offset: int, rotation: rope.Sizes | None, amaxes: tuple[Block, ...]
) -> _Plan:
    shape, data_strides, scales = x
    tile, result = tiling.whole_rows(shape[1]), _plan_result(shape, ((), amaxes))
    launch = Launch(
        kernels.rms_norm_backward,
        min(ceil_div(shape[0], tile.rows), _NORM_PROGRAMS),
        matrix(shape, strides),
        matrix(shape, data_strides),
        scales and grid(*scales[:2]),
        result.written,
        rotation and rope.table_of(rotation),
        _length(result),
        offset,
        *tile,
        warps=min(2 * _warps(tile), 16),  # it holds more tiles at once than the others
    )
    return _Plan(launch, (result,))


@functools.lru_cache(MAX_PLANS)
def _plan_gated(
    shape: Pair,
    strides: tuple[Pair, Pair],
    activation: Activation,
    requests: _Requests,
    keep: Format | None,
    by_rows: bool,
) -> _Plan:
    result, (kept, kept_output) = _plan_result(shape, requests), _plan_kept(shape, keep)
    tile = tiling.whole_rows(shape[1]) if by_rows else _square([result])
    height, width = _padded([result], kept)
    launch = Launch(
        kernels.gated,
        tile.programs(height, width, (0, 0)),
        *[matrix(shape, each) for each in strides],
        kept_output,
        result.written,
        _length(result),
        width,
        _ACTIVATIONS[activation],
        *tile,
        warps=_warps(tile),
    )
    return _Plan(launch, (result,), kept)


@functools.lru_cache(MAX_PLANS)
def _plan_gated_backward(
    shape: Pair,
    strides: Pair,
    kept: tuple[Pair, Pair, Block],
    activation: Activation,
    requests: tuple[_Requests, ...],
) -> _Plan:
    (rows, cols), (data_strides, scale_strides, block) = shape, kept
    if len(requests) == 1:
        results = [_plan_result((rows, 2 * cols), requests[0])]
        both, up_left = results[0].written, cols
        of_gate = both._replace(matrix=both.matrix._replace(cols=cols))
        height, width = _padded(results)[0], cols
    else:
        results = [_plan_result(shape, requests[0])]
        results.append(_plan_result(shape, requests[1], results[0].end))
        of_gate, up_left, (height, width) = results[0].written, 0, _padded(results)
    tile = _square(results, rows=32)  # with 64, one program can take most of an SM's registers
    launch = Launch(
        kernels.gated_backward,
        tile.programs(height, width, (0, 0)),
        matrix(shape, strides),
        matrix(shape, data_strides),
        grid(scale_strides, block),
        of_gate,
        results[-1].written,
        up_left,
        _length(results[-1]),
        width,
        _ACTIVATIONS[activation],
        *tile,
        warps=_warps(tile),
    )
    return _Plan(launch, tuple(results))


def _plan_result(shape: Pair, requests: _Requests, start: int = 0) -> _ResultPlan:
    wanted, blocks = requests
    if any(format.observe for format, _, _ in wanted):
        blocks = (*blocks, _WHOLE)
    grids = {}
    for block in dict.fromkeys(blocks):
        down, across = grid_shape(shape, block, (0, 0))
        grids[block] = (down, across), start
        start += down * across
    casts = [plans.lone_cast(request, shape) for request in wanted]
    written = kernels.Written(
        matrix=matrix(shape, (shape[1], 1)),
        casts=tuple(output for _, output in casts),
        amaxes=tuple(grid((size[1], 1), block, at) for block, (size, at) in grids.items()),
    )
    return _ResultPlan(tuple(shape), tuple(cast for cast, _ in casts), dict(grids), start, written)


def _plan_kept(shape: Pair, keep: Format | None) -> tuple[CastPlan, Output] | tuple[None, None]:
    return (None, None) if keep is None else plans.lone_cast((keep, 1, None), shape)


def _padded(results: Sequence[_ResultPlan], kept: CastPlan | None = None) -> Pair:
    """The area that the programs must cover, so that the padding of every cast gets its zeros."""
    shapes = [results[0].shape, *[cast.padded for result in results for cast in result.casts]]
    return tuple(map(max, zip(*shapes, kept.padded if kept else (0, 0), strict=True)))


def _length(result: _ResultPlan) -> Varying:
    return Varying(zeros.capacity(result.end))


def _square(results: Sequence[_ResultPlan], rows: int = 64) -> Tile:
    """A tile of this many rows, or of more if a block is taller."""
    heights = [cast.format.block[0] or 1 for result in results for cast in result.casts]
    return Tile(max([rows, *heights]), tiling.MAX_EXTENT)


def _warps(tile: Tile) -> int:
    """A thread holds half as many values as in a cast, since there are several tiles at once."""
    return 2 * tile.warps
