"""Casts of shards whose scales equal one device's.

The one rule: amax is reduced over exactly the mesh axes that split a block.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Block, Operand, Quantized, Target, needs_amax
from fp8dist.kernels.cast.nvfp4.reference import rotate
from fp8dist.kernels.grid import block_offset, count_blocks, first_blocks
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import Position
from fp8dist.kernels.rows import Rows
from fp8dist.scaling import grouped
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.spans import UNSPLIT, Spans

_Amaxes = tuple[Block, bool]
"""Those of such blocks of a matrix, and whether it is rotated first."""


class CastRequest(NamedTuple):
    """A local matrix and the casts wanted of it. A target of `None` yields the matrix itself."""

    source: Operand | Rows
    targets: tuple[Target | None, ...]
    spans: Spans = UNSPLIT
    known: KnownCasts | None = None
    groups: grouped.TokenGroups | None = None
    """If the rows are the tokens of several experts. They then take the place of `spans`."""


def cast_together(*requests: CastRequest) -> list[list[Operand]]:
    """Runs the casts. Amaxes that the same ranks must agree on share one all-reduce.

    The casts that need none are made while it travels.
    """
    is_split = False
    # Loops, since a comprehension is a call, and this runs for every layer.
    for request in requests:
        for span in request.spans:
            is_split = is_split or bool(span.axes)
    results: list[list[Operand]] = []
    if not is_split:
        for request in requests:
            results.append(_cast(request, None))
        return results
    waiting, started = _start_agreeing(requests)
    for index, request in enumerate(requests):
        results.append([] if index in waiting else _cast(request, {}))
    agreed = _agreed(requests, started)
    for index in waiting:
        results[index] = _cast(requests[index], agreed[index])
    return results


def _cast(request: CastRequest, agreed: dict[_Amaxes, Tensor] | None) -> list[Operand]:
    """`agreed` is `None` if no rank holds another part of the source."""
    known = request.known
    made = {} if known is None else known.casts
    if targets := _missing(request):
        if agreed or (known is not None and known.amaxes):
            targets = [_with_amaxes(target, known, agreed or {}) for target in targets]
        if targets[0].earlier is not None or targets[-1].earlier is not None:
            targets = _with_earlier_amaxes(request, targets)
        if request.groups is not None:
            casts = grouped.cast(request.source, targets, request.groups, all_reduce_amax)
        elif agreed is not None:
            casts = cast_shard(request.source, targets, request.spans)
        else:
            casts = kernels.quantize(request.source, targets, (0,) * len(request.spans))
        for at, target in enumerate(targets):
            made[target[:2]] = casts[at]
    operands: list[Operand] = []
    for wanted in request.targets:
        if wanted is None:
            operands.append(kernels.gathered(request.source))
            continue
        cast = made[wanted[:2]]
        operands.append(cast)
        for probe in wanted.probes:
            probe(_as_it_was_cast(request.source, wanted), cast, request.spans)
    return operands


def _with_amaxes(target: Target, known: KnownCasts | None, agreed: dict[_Amaxes, Tensor]) -> Target:
    for field, (block, rotated) in _unknown_amaxes(target).items():
        own = None if known is None or rotated else known.amaxes.get(block)
        if (amax := agreed.get((block, rotated), own)) is not None:
            target = target._replace(**{field: amax})  # type: ignore[arg-type]
    return target


def _unknown_amaxes(target: Target) -> dict[str, _Amaxes]:
    """Those that are still to be found from the values, by the field that takes them."""
    format = target.format
    unknown = {"amax": (format.block, format.rotated)} if needs_amax(target) else {}
    if format.outer_block is not None and target.outer_amax is None:
        unknown["outer_amax"] = format.outer_block, format.rotated
    return unknown


def _as_it_was_cast(source: Operand | Rows, target: Target) -> Operand:
    x = kernels.gathered(source)
    if not target.format.rotated:
        return x
    return rotate(kernels.dequantize(x) if isinstance(x, Quantized) else x)


def _missing(request: CastRequest) -> list[Target]:
    missing = []
    for target in request.targets:
        if target is not None and (request.known is None or target[:2] not in request.known.casts):
            missing.append(target)
    return missing


def _with_earlier_amaxes(request: CastRequest, targets: list[Target]) -> list[Target]:
    """The delayed casts of one tensor have one history, and so one amax."""
    delayed = next(iter([t for t in targets if t.earlier is not None]))
    found, earlier = delayed.amax, delayed.earlier
    assert earlier is not None
    if found is None:
        found = kernels.amax(request.source, (None, None), (0, 0))
    amax = earlier.or_else(found)
    return [t if t.earlier is None else Target(t.format, t.dim, amax) for t in targets]


def cast_shard(source: Operand | Rows, targets: Sequence[Target], spans: Spans) -> list[Quantized]:
    """Casts a shard on the global grid of blocks, with whatever amaxes the targets bring."""
    if not [span for span in spans if span.axes]:
        return kernels.quantize(source, targets, (0,) * len(spans))
    if targets[0].format.stochastic or targets[-1].format.stochastic:
        column = spans[1].bounds()[0] if spans[1].axes else 0
        targets = [t._replace(position=Position(t.position.rows, column)) for t in targets]
    starts = [start(spans, target.format.block) for target in targets]
    first = tuple([max([at[dim] for at in starts]) for dim in range(len(spans))])
    casts = kernels.quantize(source, targets, first)
    return [cast._replace(straddles=straddles(spans, cast.block)) for cast in casts]


class _Agreeing(NamedTuple):
    """An all-reduce under way. It has a table for each (index of a request, amaxes)."""

    keys: list[tuple[int, _Amaxes]]
    shapes: list[torch.Size]
    """Of this rank's part of each table."""
    wait: Callable[[], list[Tensor]]


def _start_agreeing(requests: Sequence[CastRequest]) -> tuple[list[int], list[_Agreeing]]:
    """For blocks that other ranks hold a part of. Also returns the requests that have any."""
    calls: dict[tuple[str, ...], list[tuple[int, _Amaxes]]] = {}
    waiting: list[int] = []
    for index, request in enumerate(requests):
        if request.known is not None and request.known.is_local:
            _discard_split_casts(request.known, request.spans)
        for wanted in [w for t in _missing(request) for w in _unknown_amaxes(t).values()]:
            if groups := splitting_groups(request.spans, wanted[0]):
                waiting += [] if index in waiting else [index]
                keys = calls.setdefault(groups, [])
                if not [
                    1 for at, its in keys if its == wanted and _read_alike(requests, at, index)
                ]:
                    keys.append((index, wanted))
    started = []
    for groups, keys in calls.items():
        shapes, tables = [], []
        # The pass that finds the amax of a rotated matrix finds that of the plain one too.
        pairs = {
            (index, block): kernels.amax_with_rotated(requests[index].source, block)
            for index, (block, rotated) in keys
            if rotated
        }
        for index, (block, rotated) in keys:
            source, _, spans, known, _ = requests[index]
            own = None if known is None else known.amaxes.get(block)
            own = pairs[index, block][int(rotated)] if (index, block) in pairs else own
            local = kernels.amax(source, block, offset(spans, block)) if own is None else own
            shapes.append(local.shape)
            tables.append(to_table(local, spans, block))
        started.append(_Agreeing(keys, shapes, start_all_reduce_amax(tables, groups)))
    return waiting, started


def _agreed(
    requests: Sequence[CastRequest], started: list[_Agreeing]
) -> list[dict[_Amaxes, Tensor]]:
    """Waits for the amaxes of each request."""
    agreed: list[dict[_Amaxes, Tensor]] = [{} for _ in requests]
    for keys, shapes, wait in started:
        for at, table in enumerate(wait()):
            asker, (block, rotated) = keys[at]
            first = first_blocks(start(requests[asker].spans, block), block)
            for index in range(len(requests)):
                if _read_alike(requests, asker, index):
                    agreed[index][block, rotated] = window(table, first, shapes[at])
    return agreed


def _read_alike(requests: Sequence[CastRequest], a: int, b: int) -> bool:
    """Whether two requests are for one matrix, as those of q, k and v for their input are."""
    return a == b or (requests[a].known is not None and requests[a].known is requests[b].known)


def _discard_split_casts(known: KnownCasts, spans: Spans) -> None:
    known.is_local = False
    for format, dim in list(known.casts):
        is_dynamic = not format.observe and format.static_scale is None
        if is_dynamic and splitting_groups(spans, format.block):
            del known.casts[format, dim]


def all_reduce_amax(amaxes: Sequence[Tensor], groups: Sequence[str]) -> list[Tensor]:
    """The elementwise maximum over the ranks of `groups`, in one call for each group."""
    return start_all_reduce_amax(amaxes, groups)()


def start_all_reduce_amax(
    amaxes: Sequence[Tensor], groups: Sequence[str]
) -> Callable[[], list[Tensor]]:
    """Starts `all_reduce_amax`, and returns what waits for its result."""
    flat = torch.cat([amax.reshape(-1) for amax in amaxes]) if len(amaxes) > 1 else amaxes[0]
    # As integers, NaN is the largest value, whereas gloo's float maximum can drop it.
    bits = flat.view(torch.int32) & 0x7FFFFFFF
    for group in groups[:-1]:
        bits = compat.all_reduce(bits.contiguous(), "max", group)
    if not groups:
        return lambda: _like(bits, amaxes)
    started = compat.start_all_reduce(bits.contiguous(), "max", groups[-1])
    return lambda: _like(compat.finish(started), amaxes)


def _like(bits: Tensor, amaxes: Sequence[Tensor]) -> list[Tensor]:
    found = bits.view(torch.float32)
    return [found] if len(amaxes) == 1 else split_into(found, [amax.shape for amax in amaxes])


def split_into(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of consecutive parts of a vector."""
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def splitting_groups(spans: Spans, block: Block) -> tuple[str, ...]:
    """The groups over which the amax of such blocks is reduced."""
    split = [span for dim, span in enumerate(spans) if span.splits(block[dim])]
    return tuple([axis.group for span in split for axis in span.axes])


def start(spans: Spans, block: Block) -> tuple[int, ...]:
    return tuple([span.start(block[dim]) for dim, span in enumerate(spans)])


def offset(spans: Spans, block: Block) -> tuple[int, ...]:
    return block_offset(start(spans, block), block)


def straddles(spans: Spans, block: Block) -> bool:
    return any(block[dim] and span.splits(block[dim]) for dim, span in enumerate(spans))


def to_table(amax: Tensor, spans: Spans, block: Block) -> Tensor:
    """Places a shard's amaxes in a grid of zeros that is global where blocks straddle shards."""
    for dim, span in enumerate(spans):
        extent = block[dim]
        if extent is not None and span.size and span.splits(extent):
            before = span.bounds()[0] // extent
            after = count_blocks(span.size, extent) - before - amax.shape[dim]
            amax = pad(amax, dim, before, after)
    return amax


def window(table: Tensor, first: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The part of a grid that begins at block `first`."""
    for dim in range(table.ndim):
        if table.shape[dim] != shape[dim]:
            table = table.narrow(dim, first[dim], shape[dim])
    return table
