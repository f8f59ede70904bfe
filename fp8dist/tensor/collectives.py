"""The gathers and the all-to-all of float8 bytes with their scales, and the scatter."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Quantized
from fp8dist.kernels.grid import ceil_div, count_blocks, round_up
from fp8dist.kernels.packing import Packing
from fp8dist.kernels.padding import pad
from fp8dist.scaling.spans import MeshAxis, Span
from fp8dist.tensor import blocks


def gather(q: Quantized, dim: int, size: int, axis: MeshAxis) -> Quantized:
    """Gathers a dim of global `size`, for a cast whose amax the ranks have agreed on."""
    return start_gather(q, dim, size, axis)()


def start_gather(q: Quantized, dim: int, size: int, axis: MeshAxis) -> Callable[[], Quantized]:
    """Starts `gather`, and returns what waits for its result."""
    extent, chunk = q.block[dim], ceil_div(size, axis.ranks)
    if extent is None:
        data = start_gather_tensor(q.data, dim, size, axis)
        return lambda: q._replace(data=data())
    q = blocks.joinable(q, dim, chunk)
    scales = count_blocks(size, q.block[dim])
    if q.packing is not None and q.packing.dim == dim:
        q, size = q._replace(packing=Packing(dim, size % 2)), ceil_div(size, 2)
    if torch.compiler.is_compiling():
        # Inductor overlaps a gather with its matmul only if the scales travel apart.
        whole = gather_tensor(q.data, dim, size, axis)
        result = q._replace(data=whole, scale=gather_tensor(q.scale, dim, scales, axis))
        return lambda: result
    shards = [_bytes(q.data)[None], _bytes(q.scale)[None]]
    started = compat.start_all_gathers(shards, axis.ranks, axis.group)
    return lambda: q._replace(
        data=_join(compat.finish(started[0]), q.data, dim, size),
        scale=_join(compat.finish(started[1]), q.scale, dim, scales),
    )


def start_gather_rows(q: Quantized, batches: int, axis: MeshAxis) -> Callable[[], Quantized]:
    """Starts to gather a four-bit matrix whose blocks run along dim 0, which is the tokens.

    Each rank has an equal part of each of several `batches`, in whole blocks.
    """
    assert q.outer is not None
    columns, length, outer = q.shape[1], q.shape[0] // batches, q.outer

    def by_batch(part: Tensor) -> Tensor:
        return part.t().reshape(columns, batches, part.shape[0] // batches)

    data, scale, block = by_batch(q.data), by_batch(q.scale), (1, 1, q.block[0])
    own = Quantized(data, scale, block, (0, 0, 0), outer=outer[None], packing=Packing(2))
    arriving = start_gather(own, 2, length * axis.ranks, axis)

    def finish() -> Quantized:
        whole = arriving()
        return q._replace(data=whole.data.flatten(1).t(), scale=whole.scale.flatten(1).t())

    return finish


def _join(rows: Tensor, shard: Tensor, dim: int, size: int) -> Tensor:
    """Joins a row of bytes from each rank. It is a view if no dim before `dim` is longer than 1."""
    stacked = rows.view(-1).view(shard.dtype).view(len(rows), *shard.shape)
    return stacked.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    # A lone element can have any stride, which a view as bytes would refuse.
    return tensor.contiguous().view(-1).unsqueeze(1).view(torch.uint8).view(-1)


def gather_tensor(shard: Tensor, dim: int, size: int, axis: MeshAxis) -> Tensor:
    """Gathers a dim of global `size` of a plain tensor of any dtype."""
    return start_gather_tensor(shard, dim, size, axis)()


def start_gather_tensor(shard: Tensor, dim: int, size: int, axis: MeshAxis) -> Callable[[], Tensor]:
    """Starts `gather_tensor`, and returns what waits for its result."""
    if dim > 0 and _joins_as_a_view(shard, dim):
        flat = start_gather_tensor(shard.flatten(0, dim), 0, size, axis)
        return lambda: flat()[(None,) * dim]
    dtype, padded = shard.dtype, round_up(size, axis.ranks)
    own = pad(shard, dim, 0, padded // axis.ranks - shard.shape[dim]).contiguous()
    (started,) = compat.start_all_gathers([_for_the_wire(own)], axis.ranks, axis.group)

    def finish() -> Tensor:
        whole = compat.finish(started)
        if dim > 0:
            pieces = whole.chunk(axis.ranks)
            whole = blocks.cat_bytes(pieces, dim) if dtype.itemsize == 1 else torch.cat(pieces, dim)
        whole = whole if whole.dtype == dtype else whole.view(dtype)
        return whole if padded == size else whole.narrow(dim, 0, size).contiguous()

    return finish


def gather_span(shard: Tensor, dim: int, span: Span) -> Tensor:
    """Gathers a dim of a plain tensor over all the axes that split it."""
    for outer in reversed(range(len(span.axes))):
        _, size = Span(span.size, span.axes[:outer]).bounds()
        shard = gather_tensor(shard, dim, size, span.axes[outer])
    return shard


def _joins_as_a_view(tensor: Tensor, dim: int) -> bool:
    """Whether the chunks of `dim` lie one after another, as a sequence's do in a batch of one."""
    # Inductor overlaps a collective with its matmul only if it sees the chunks being joined.
    return not torch.compiler.is_compiling() and math.prod(tensor.shape[:dim]) == 1


def _for_the_wire(tensor: Tensor) -> Tensor:
    # gloo takes no float8. Inductor's fused gather and matmul needs the true dtype, and no gloo.
    fusable = torch.compiler.is_compiling() and tensor.device.type != "cpu"
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 and not fusable else tensor


def start_scatter_sum(partial: Tensor, dim: int, axis: MeshAxis) -> Callable[[], Tensor]:
    """Starts a sum over the ranks, and returns what waits for this rank's chunk of `dim`."""
    size = partial.shape[dim]
    padded, own = round_up(size, axis.ranks), Span(size, (axis,))
    partial = pad(partial, dim, 0, padded - size)
    if partial.numel() == 0:
        return lambda: partial.narrow(dim, 0, own.bounds()[1]).clone()
    if dim > 0 and _joins_as_a_view(partial, dim):
        chunks = partial.unflatten(dim, (axis.ranks, -1)).movedim(dim, 0).flatten(0, 1)
    else:
        chunks = torch.cat(partial.chunk(axis.ranks, dim)) if dim > 0 else partial
    started = compat.start_reduce_scatter(chunks, axis.ranks, axis.group)

    def finish() -> Tensor:
        shard = compat.finish_reduce_scatter(started)
        return shard if padded == size else shard.narrow(dim, 0, own.bounds()[1]).clone()

    return finish


def stack_ranks(q: Quantized, ranks: int, group: str) -> Quantized:
    """Starts a gather along dim 0, which is how DTensor begins a gather along any dim.

    The result is valid as it stands, and also once it is split and joined along another dim.
    """
    for dim, extent in enumerate(q.block):
        size = q.shape[dim]
        if extent is None and dim == 0 and not blocks.is_tensorwise(q):
            q = blocks.refine(q, 0, max(size, 1))
        elif extent not in (None, 1) and (q.straddles or dim == 0):
            q = _with_whole_blocks(q, dim)
    q = _on_a_common_grid(q, group)
    # The scales arrive before the bytes leave, since gloo must have one gather in flight at most.
    scale = compat.all_gather(q.scale.contiguous(), ranks, group)
    if blocks.is_tensorwise(q):
        scale = blocks.one_scale(scale.split(1))
    data = compat.ALL_GATHER_OP(_for_the_wire(q.data.contiguous()), ranks, group)
    return q._replace(data=data.view(q.data.dtype), scale=scale, straddles=False, amax=None)


def _with_whole_blocks(q: Quantized, dim: int) -> Quantized:
    """Refines blocks until none crosses the ends of `dim`, of which all ranks have equal parts."""
    # Ranks differ in their offsets, and so in their number of scales, but not in this.
    extent = math.gcd(q.block[dim] or 0, int(q.shape[dim]), q.offset[dim])
    return blocks.refine(q, dim, extent)


def _on_a_common_grid(q: Quantized, group: str) -> Quantized:
    """Refines blocks until all ranks of the group have the same, and so equally many scales.

    What other mesh axes did to the blocks differs between the ranks, and a local tensor cannot
    tell. So the ranks compare. A graph cannot act on the answer, and stops instead.
    """
    ranks = compat.group_named(group).size()
    if blocks.is_tensorwise(q) or ranks in (1, dist.get_world_size()):
        return q
    grid = [*(extent or 0 for extent in q.block), *q.offset]
    own = torch.stack([torch.full((), n, dtype=torch.int64, device=q.data.device) for n in grid])
    grids = compat.all_gather(own[None], ranks, group)
    if not compat.has_memory(grids) or compat.is_capturing():
        compat.assert_async(
            (grids == own).all(),
            "The ranks' float8 blocks differ after an uneven split over several mesh axes, which "
            "a graph cannot mend. Redistribute outside the graph, or before to_float8.",
        )
        return q
    extents, offsets = grids.t().view(2, len(q.block), ranks).tolist()
    for dim in range(len(q.block)):
        if len({*zip(extents[dim], offsets[dim], strict=True)}) > 1:
            q = blocks.refine(q, dim, math.gcd(*extents[dim], *offsets[dim]))
    return q


def start_all_to_all(
    tensors: Sequence[Tensor], sends: Sequence[int], receives: Sequence[int], group: str
) -> Callable[[], list[Tensor]]:
    """Starts to trade the rows of several tensors in one call, and returns what waits for them.

    Each tensor has `sum(sends)` rows along dim 0, and any dtype and further dims. The first
    `sends[0]` go to rank 0, and so on. Each result has `receives[r]` rows from rank `r`, in the
    order of the ranks. Any count may be 0. A result of one-byte elements is a view of the message,
    so its rows are spaced apart unless it travelled alone. Autograd does not see this function.
    """
    if len(tensors) == 1 and tensors[0].element_size() > 1:  # every back end takes it as it is
        alone = compat.start_all_to_all(tensors[0].contiguous(), sends, receives, group)
        return lambda: [compat.finish(alone)]
    forms = [(tensor.shape[1:], tensor.dtype) for tensor in tensors]
    widths = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    columns = [
        _bytes(tensor).view(tensor.shape[0], width)
        for tensor, width in zip(tensors, widths, strict=True)
    ]
    message = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
    started = compat.start_all_to_all(message, sends, receives, group)
    return lambda: [
        _from_bytes(rows, *form)
        for rows, form in zip(compat.finish(started).split(widths, dim=1), forms, strict=True)
    ]


def swap(tensors: Sequence[Tensor], group: str) -> list[Tensor]:
    """An all-to-all of tensors that have one row for each rank."""
    one_each = [1] * tensors[0].shape[0]
    return start_all_to_all(tensors, one_each, one_each, group)()


def _from_bytes(rows: Tensor, row_shape: torch.Size, dtype: torch.dtype) -> Tensor:
    shape = (rows.shape[0], *row_shape)
    if dtype.itemsize > 1:  # a copy is aligned for its dtype
        rows = rows.clone(memory_format=torch.contiguous_format).view(-1)
    return rows.view(dtype).view(shape)


def reshard(q: Quantized, gather_dim: int, shard_dim: int, axis: MeshAxis) -> Quantized:
    """Joins the ranks' equal parts of `gather_dim`, and keeps this rank's share of `shard_dim`."""
    if q.block[gather_dim] is not None and q.straddles:
        q = _with_whole_blocks(q, gather_dim)
    q = _on_a_common_grid(q, axis.group)
    share = q.shape[shard_dim] // axis.ranks
    pieces = blocks.split(q, [share] * axis.ranks, shard_dim)
    # Equal pieces touch unequal numbers of blocks if they start inside one.
    counts = [piece.scale.shape[shard_dim] for piece in pieces]
    scales = [
        pad(piece.scale, shard_dim, 0, max(counts) - count)
        for piece, count in zip(pieces, counts, strict=True)
    ]
    data = q.data.unflatten(shard_dim, (axis.ranks, share)).movedim(shard_dim, 0)
    data, scale = swap([data, torch.stack(scales)], axis.group)
    scale = scale.narrow(1 + shard_dim, 0, counts[axis.rank])
    own = pieces[axis.rank]
    return blocks.cat(
        [own._replace(data=data[r], scale=scale[r]) for r in range(axis.ranks)], gather_dim
    )
