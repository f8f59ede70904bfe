"""FSDP's all-gather of a weight as its cast: what happens before it, and after."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.kernels import Format, Quantized, needs_amax
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.padding import pad
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans
from fp8dist.tensor.float8_tensor import quantized
from fp8dist.weights import amax, packed
from fp8dist.weights.gathered import GatheredWeight
from fp8dist.weights.state import WeightState


class Gathering(NamedTuple):
    """What FSDP carries from before the gather to after it."""

    state: WeightState
    weight: Quantized
    """The gathered weight, with a meta tensor in place of its bytes."""
    source: object = None
    """Gathers with the very same one have equal scales."""
    flat: packed.Flat | None = None
    """For four bits. See `compat.gather_flat`."""


class ShardCast(NamedTuple):
    """The cast of a shard, and what every rank knows of the whole weight's."""

    shard: Quantized
    scales: Tensor | None
    """`None` if they travel beside the bytes."""
    outer: Tensor | None = None
    source: object = None
    """See `Gathering`."""


class Message(NamedTuple):
    """What `fsdp_pre_all_gather` returns."""

    tensors: tuple[Tensor, ...]
    gathering: Gathering | None


def pad_shard(shard: Tensor, mesh: DeviceMesh, whole: torch.Size) -> Tensor:
    """All ranks send equally many rows. FSDP splits any other dim evenly."""
    if shard.shape[0] != whole[0] or shard.shape[1:] == whole[1:]:
        shard = pad(shard, 0, 0, ceil_div(whole[0], mesh.size()) - shard.shape[0])
    return shard.contiguous()


def cast_for_gather(
    state: WeightState, weight: DTensor, shard: Tensor, table: Tensor | None, scales: Tensor | None
) -> ShardCast:
    """`table` holds the weight's amaxes, if the ranks have agreed on them for this forward.

    Its `scales` may then be known too.
    """
    target, spans = state.stored_cast(), state.spans(weight)
    assert target is not None
    format = target.format
    sharded = amax.ShardedWeight(weight, spans, amax.agreed_block(format, spans))
    whole: tuple[Tensor | None, Tensor | None] = None, None
    travels = format.outer_block is None and amax.scales_travel_with_data(sharded)
    is_dynamic = needs_amax(target)
    if is_dynamic and not travels:
        if table is None:
            (table,) = amax.agree([sharded])
        if target.earlier is not None:
            table = target.earlier.or_else(table)
        target = amax.with_amaxes(target, table, spans)
        if scales is None:  # every rank works them out from the table
            whole = amax.scales_from(table, format, sharded.block)
        else:
            whole = (None, scales) if format.outer_block else (scales, None)
    (q,) = dynamic.cast_shard(shard, [target], spans)
    if not (is_dynamic or travels):  # one scale serves the whole weight
        whole = _for_each_matrix(q.scale, weight, format), None
    probe = state.probes.get("weight")
    if probe and state.transposed:
        probe(shard.mT, q.t(), (*spans[:-2], spans[-1], spans[-2]))
    elif probe:
        probe(shard, q, spans)
    return ShardCast(q, *whole, source=object() if scales is None else scales)


def _for_each_matrix(scale: Tensor, weight: DTensor, format: Format) -> Tensor:
    """A rank may hold none of a stack's matrices, which can only have a static scale."""
    if weight.ndim == 2:
        return scale
    assert format.static_scale is not None
    return scale.new_full((len(weight), 1, 1), format.static_scale).reciprocal()


def before_gather(
    state: WeightState,
    cast: ShardCast,
    spans: Spans,
    mesh: DeviceMesh,
    whole: torch.Size,
    layer: nn.Module,
) -> Message:
    """What to gather over `mesh` into the shape `whole`, for a shard that lies at `spans`."""
    q, block, group = cast.shard, cast.shard.block, mesh.get_group().group_name
    after, flat = tuple(span.without(group) for span in spans), None
    scales = None if cast.scales is None else amax.shard_amax(cast.scales, after, block)
    tensors: tuple[Tensor, ...]
    if cast.outer is None:
        data = pad_shard(q.data.view(torch.uint8), mesh, whole)
        tensors = (data, q.scale.contiguous()) if scales is None else (data,)
        weight = q._replace(
            data=torch.empty(whole, dtype=q.data.dtype, device="meta"),
            scale=q.scale if scales is None else scales,
            offset=dynamic.offset(after, block),
            straddles=dynamic.straddles(after, block),
        )
    else:
        dim = next((dim for dim, span in enumerate(spans) if span != after[dim]), 0)
        tensors, weight, flat = packed.flatten(q, scales, after, dim, mesh.size(), layer)
        weight = weight._replace(
            outer=amax.shard_amax(cast.outer, after, (*block[:-2], None, None))
        )
    return Message(tensors, Gathering(state, weight, cast.source, flat))


def after_gather(
    outputs: tuple[Tensor, ...],
    gathering: Gathering | None,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """FSDP's `fsdp_post_all_gather`. Without `gathering`, the weight came in high precision."""
    if gathering is None:
        return (outputs[0], ()) if out is None else None
    state, q, source, flat = gathering
    has_scales = flat is not None or len(outputs) > 1
    own: list[Tensor] = []
    if out is not None:
        weight = _gathered_again(out, q, source, has_scales)
    elif flat is not None:
        q, own = flat.allocate(q, outputs)
        weight = _first_gathered(q, dtype, state, has_scales)
    else:
        data = outputs[0].view(q.data.dtype).as_strided(q.shape, q.data.stride())
        q = q._replace(data=data, scale=outputs[1] if has_scales else q.scale)
        weight = _first_gathered(q, dtype, state, has_scales)
    if flat is not None:
        flat.fill(quantized(weight), outputs)
    return (weight, (*own,)) if out is None else None


def _first_gathered(
    q: Quantized, dtype: torch.dtype, state: WeightState, has_scales: bool
) -> GatheredWeight:
    """The weight that the layer sees. What has travelled stays in buffers that FSDP refills."""
    with torch.inference_mode(False):  # later gathers write to these, in any mode
        scale, seen, outer = [
            None if small is None else small.clone(memory_format=torch.contiguous_format)
            for small in _not_gathered(q, has_scales)
        ]
    q = q._replace(scale=q.scale if scale is None else scale, amax=seen, outer=outer)
    return GatheredWeight.of(q, dtype, state)


def _gathered_again(out: Tensor, q: Quantized, source: object, has_scales: bool) -> GatheredWeight:
    """Brings the scales of the weight that the first gather made up to date."""
    weight = compat.local_tensor(out)
    assert isinstance(weight, GatheredWeight)
    if source is None or source is not weight.source_of_scales:
        weight.update(*_not_gathered(q, has_scales))
        weight.source_of_scales = source
    return weight


def _not_gathered(q: Quantized, has_scales: bool) -> tuple[Tensor | None, ...]:
    """The scales, amax and outer scales that every rank has worked out, for use on this stream."""
    parts = None if has_scales else q.scale, q.amax, q.outer
    for small in parts:
        if small is not None and small.is_cuda:  # made on FSDP's side stream
            small.record_stream(torch.cuda.current_stream())
    return parts
