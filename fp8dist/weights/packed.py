"""What a sharded four-bit weight needs beyond a float8 one: its cast, and FSDP's gather of it.

It has so many scales that they travel beside the bytes, unless shards cut its tiles. The ranks then
agree on all amaxes, as they do for float8.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8dist import compat
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.grid import ceil_div, grid_shape
from fp8dist.kernels.packing import Packing
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Span, Spans
from fp8dist.tensor import blocks, collectives
from fp8dist.tensor.float8_tensor import quantized
from fp8dist.weights import amax, fsdp
from fp8dist.weights.state import WeightState


def cast_shard(values: Tensor, target: Target, spans: Spans) -> Quantized:
    """One device's bytes. Cut blocks are gathered, unless their amaxes are known."""
    for dim, span in enumerate(spans):
        if target.amax is None and span.splits(target.format.block[dim]):
            whole = collectives.gather_span(values, dim, span)
            q = cast_shard(whole, target, (*spans[:dim], Span(span.size), *spans[dim + 1 :]))
            return blocks.narrow(q, dim, *span.bounds())
    return dynamic.cast_shard(values, [target], spans)[0]


class Gathering(NamedTuple):
    """What FSDP carries from before the gather to after it."""

    state: WeightState
    shard: Quantized
    """As it was sent, with meta tensors for what travels."""
    weight: Quantized
    """The same of the gathered weight."""
    dim: int
    kept: tuple[Tensor, ...]
    """The scales, if this rank has them all. FSDP would drop a second tensor on a lone rank."""
    is_flat: bool = True
    """See `compat.gather_flat`."""


def before_gather(
    state: WeightState,
    shard: Quantized,
    scales: Tensor | None,
    outer: Tensor,
    spans: Spans,
    mesh: DeviceMesh,
    layer: nn.Module,
) -> fsdp.Message:
    """`outer` holds the whole weight's second level of scales, and `scales` its first, if known."""
    after = fsdp.spans_after_gather(spans, mesh)
    dim = next((dim for dim, span in enumerate(spans) if span != after[dim]), 0)
    shape, offset = [span.bounds()[1] for span in after], dynamic.offset(after, shard.block)
    block, shard = (
        shard.block,
        blocks.joinable(shard, dim, ceil_div(shape[dim], mesh.size()), offset[dim]),
    )
    if scales is None:
        offset = (*offset[:dim], 0, *offset[dim + 1 :])
    else:
        shard = shard._replace(scale=amax.shard_amax(scales, after, block), block=block)
    data, packing = torch.Size(shape), shard.packing
    if packing is not None:
        data, packing = packing.shape_of_bytes(data), Packing(packing.dim, shape[packing.dim] % 2)
    weight = Quantized(
        _on_meta(shard.data, data),
        _on_meta(shard.scale, grid_shape(shape, shard.block, offset)),
        shard.block,
        offset,
        dynamic.straddles(after, shard.block),
        outer=amax.shard_amax(outer, after, (*block[:-2], None, None)),
        packing=packing,
    )
    parts = [part.contiguous().view(torch.uint8).view(-1) for part in (shard.data, shard.scale)]
    compat.gather_flat(parts, layer, along=dim)
    sent = shard.map(lambda part: _on_meta(part, part.shape))
    count = 2 if scales is None and mesh.size() > 1 else 1
    return fsdp.Message((*parts[:count],), Gathering(state, sent, weight, dim, (*parts[count:],)))


def after_gather(
    outputs: tuple[Tensor, ...],
    gathering: Gathering | fsdp.Gathering | None,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """`fsdp.after_gather` for any weight.

    Four-bit shards of dim 0 are right as they arrive. Others are copied to buffers that FSDP frees.
    """
    if not isinstance(gathering, Gathering):
        return fsdp.after_gather(outputs, gathering, dtype, out=out)
    state, shard, weight, dim, kept, _ = gathering
    if kept and kept[0].is_cuda:  # made on FSDP's side stream
        kept[0].record_stream(torch.cuda.current_stream())
    arrived, in_place = (*outputs, *kept), 0 if dim else len(outputs)
    own: list[Tensor] = []
    if out is None:
        with torch.inference_mode(False):  # later gathers write to these, in any mode
            own = [torch.empty_like(flat) for flat in arrived[in_place:]]
        data, scale = (
            flat.view(like.dtype).as_strided(like.shape, like.stride())
            for flat, like in zip([*arrived[:in_place], *own], weight.parts[:2], strict=True)
        )
        weight = weight._replace(data=data, scale=scale)
        gathered = fsdp.first_gathered(weight, dtype, state, has_scales=True)
    else:
        gathered = fsdp.gathered_again(out, weight, has_scales=True)
    for at in range(in_place, 2):
        whole, sent = quantized(gathered).parts[at].data, shard.parts[at].shape
        if whole.numel():
            shards = arrived[at].view(-1, *sent).movedim(0, dim)
            whole.view(torch.uint8).view(shards.shape).copy_(shards)
    for flat in outputs[in_place:]:
        flat.untyped_storage().resize_(0)  # FSDP allocates it again for the next gather
    return None if out is not None else (gathered, (*own,))


def _on_meta(like: Tensor, shape: torch.Size | list[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")
