"""Gathers of float8 bytes with their scales, and the scatter that mirrors them."""

import math

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Quantized, reference
from fp8dist.kernels.grid import ceil_div, count_blocks, round_up
from fp8dist.scaling.spans import Cut, Span
from fp8dist.tensor import blocks


def gather(q: Quantized, dim: int, size: int, cut: Cut) -> Quantized:
    """Gathers a dim of global `size`, for a cast whose amax the ranks have agreed on."""
    extent, chunk = q.block[dim], ceil_div(size, cut.ranks)
    if extent is None:
        return q._replace(data=gather_tensor(q.data, dim, size, cut))
    q = blocks.pad(q, dim, chunk - q.data.shape[dim])
    if extent != 1 and chunk % extent != 0:
        extent = math.gcd(extent, int(chunk))
        q = blocks.refine(q, dim, extent)
    if torch.compiler.is_compiling():
        # Inductor overlaps a gather with its matmul only if the scales travel apart.
        data = gather_tensor(q.data, dim, size, cut)
        scale = gather_tensor(q.scale, dim, count_blocks(size, extent), cut)
        return q._replace(data=data, scale=scale)
    scale_bytes = q.scale.reshape(-1).view(torch.uint8)
    packed = torch.cat([q.data.view(torch.uint8).reshape(-1), scale_bytes])
    stacked = compat.all_gather(packed[None], cut.ranks, cut.group)
    data, scale = stacked.split([q.data.numel(), len(scale_bytes)], dim=1)
    scale = scale.reshape(-1).clone().view(q.scale.dtype)  # a copy is aligned for its dtype
    return q._replace(
        data=_join(data.view(q.data.dtype), q.data.shape, dim, size, cut.ranks),
        scale=_join(scale, q.scale.shape, dim, count_blocks(size, extent), cut.ranks),
    )


def _join(stacked: Tensor, shape: torch.Size, dim: int, size: int, ranks: int) -> Tensor:
    joined = stacked.reshape(ranks, *shape).movedim(0, dim).flatten(dim, dim + 1)
    return joined.narrow(dim, 0, size).contiguous()


def gather_tensor(shard: Tensor, dim: int, size: int, cut: Cut) -> Tensor:
    """Gathers a dim of global `size` of a plain tensor of any dtype."""
    dtype, padded = shard.dtype, round_up(size, cut.ranks)
    shard = reference.pad(shard, dim, 0, padded // cut.ranks - shard.shape[dim]).contiguous()
    whole = compat.all_gather(_for_the_wire(shard), cut.ranks, cut.group)
    if dim > 0:
        pieces = whole.chunk(cut.ranks)
        whole = blocks.cat_bytes(pieces, dim) if dtype.itemsize == 1 else torch.cat(pieces, dim)
    whole = whole if whole.dtype == dtype else whole.view(dtype)
    return whole if padded == size else whole.narrow(dim, 0, size).contiguous()


def _for_the_wire(tensor: Tensor) -> Tensor:
    # gloo takes no float8. Inductor's fused gather and matmul needs the true dtype, and no gloo.
    fusable = torch.compiler.is_compiling() and tensor.device.type != "cpu"
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 and not fusable else tensor


def scatter_sum(partial: Tensor, dim: int, cut: Cut) -> Tensor:
    """Sums over the ranks and keeps this rank's chunk of `dim`."""
    size = partial.shape[dim]
    padded = round_up(size, cut.ranks)
    partial = reference.pad(partial, dim, 0, padded - size)
    if dim > 0 and partial.numel() > 0:
        partial = torch.cat(partial.chunk(cut.ranks, dim))
    if partial.numel() == 0:
        return partial.narrow(dim, 0, Span(size, (cut,)).bounds()[1]).clone()
    shard = compat.reduce_scatter(partial, cut.ranks, cut.group)
    if padded == size:
        return shard
    return shard.narrow(dim, 0, Span(size, (cut,)).bounds()[1]).clone()


def stack_ranks(q: Quantized, ranks: int, group: str) -> Quantized:
    """Starts a gather along dim 0, which is how DTensor begins a gather along any dim.

    The result is valid as it stands, and also once it is split and joined along another dim.
    """
    for dim, extent in enumerate(q.block):
        size = q.data.shape[dim]
        if extent is None and dim == 0 and not blocks.is_tensorwise(q):
            q = blocks.refine(q, 0, max(size, 1))
        elif extent not in (None, 1) and (q.straddles or dim == 0):
            # Ranks differ in their offsets, and so in their number of scales, but not in this.
            q = blocks.refine(q, dim, math.gcd(extent or 0, int(size), q.offset[dim]))
    # The scales arrive before the bytes leave. Two gathers that end together corrupt gloo's heap,
    # whose threads write the name of the last one without a lock.
    scale = compat.all_gather(q.scale.contiguous(), ranks, group)
    if blocks.is_tensorwise(q):
        scale = blocks.one_scale(scale.split(1))
    data = compat.ALL_GATHER_OP(_for_the_wire(q.data.contiguous()), ranks, group)
    return Quantized(data.view(q.data.dtype), scale, q.block, q.offset)
