"""FSDP's all-gather of a weight as float8: what happens before it, and after."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.kernels import Quantized, needs_amax
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.padding import pad
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans
from fp8dist.weights import amax
from fp8dist.weights.gathered import GatheredWeight
from fp8dist.weights.state import WeightState


class Gathering(NamedTuple):
    """What FSDP carries from before the gather to after it."""

    state: WeightState
    weight: Quantized
    """The gathered weight, with a meta tensor in place of its bytes."""
    source: object = None
    """Gathers with the very same one have equal scales."""


class Message(NamedTuple):
    """What `fsdp_pre_all_gather` returns."""

    tensors: tuple[Tensor, ...]
    gathering: Any
    """A `Gathering`, or that of `packed`."""


def pad_shard(shard: Tensor, mesh: DeviceMesh, whole: torch.Size) -> Tensor:
    """All ranks send equally many rows. FSDP splits any other dim evenly."""
    if shard.shape[0] != whole[0] or shard.shape[1:] == whole[1:]:
        shard = pad(shard, 0, 0, ceil_div(whole[0], mesh.size()) - shard.shape[0])
    return shard.contiguous()


def spans_after_gather(spans: Spans, mesh: DeviceMesh) -> Spans:
    group = mesh.get_group().group_name
    return tuple(span.without(group) for span in spans)


def cast_for_gather(
    state: WeightState, weight: DTensor, shard: Tensor, table: Tensor | None, scales: Tensor | None
) -> tuple[Quantized, Tensor | None, Tensor | None]:
    """The cast of a shard, and the whole weight's scales and outer ones, unless they travel.

    `table` holds the weight's amaxes, if the ranks have agreed on them for this forward. Its
    `scales` may then be known too.
    """
    target, spans = state.stored_cast(), state.spans(weight)
    assert target is not None
    format = target.format
    sharded = amax.ShardedWeight(weight, spans, amax.agreed_block(format, spans))
    whole: tuple[Tensor | None, Tensor | None] = None, None
    if format.outer_block or (needs_amax(target) and not amax.scales_travel_with_data(sharded)):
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
    probe = state.probes.get("weight")
    if probe and state.transposed:
        probe(shard.mT, q.t(), (*spans[:-2], spans[-1], spans[-2]))
    elif probe:
        probe(shard, q, spans)
    return q, *whole


def before_gather(
    state: WeightState,
    weight: DTensor,
    q: Quantized,
    scales: Tensor | None,
    mesh: DeviceMesh,
    whole: torch.Size,
) -> Message:
    """The tensors to gather over `mesh` into the shape `whole`, from `cast_for_gather`."""
    spans, block = state.spans(weight), q.block
    tensors: tuple[Tensor, ...] = (pad_shard(q.data, mesh, whole).view(torch.uint8),)
    if scales is not None:
        after = spans_after_gather(spans, mesh)
        offset, straddles = dynamic.offset(after, block), dynamic.straddles(after, block)
        scale = amax.shard_amax(scales, after, block)
        q = q._replace(scale=scale, offset=offset, straddles=straddles)
    elif amax.scales_travel_with_data(amax.ShardedWeight(weight, spans, block)):
        tensors += (q.scale.contiguous(),)
    q = q._replace(data=torch.empty(whole, dtype=q.data.dtype, device="meta"))
    return Message(tensors, Gathering(state, q, object() if scales is None else scales))


def after_gather(
    outputs: tuple[Tensor, ...],
    gathering: Gathering | None,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """FSDP's `fsdp_post_all_gather`. Without `gathering`, the weight came in high precision."""
    if out is None:
        return _after_first_gather(outputs, gathering, dtype) if gathering else outputs[0], ()
    if gathering:
        gathered_again(out, gathering.weight, gathering.source, has_scales=len(outputs) > 1)
    return None


def _after_first_gather(
    outputs: tuple[Tensor, ...], gathering: Gathering, dtype: torch.dtype
) -> GatheredWeight:
    q, has_scales = gathering.weight, len(outputs) > 1
    data = outputs[0].view(q.data.dtype).as_strided(q.shape, q.data.stride())
    q = q._replace(data=data, scale=outputs[1] if has_scales else q.scale)
    return first_gathered(q, dtype, gathering.state, has_scales=has_scales)


def first_gathered(
    q: Quantized, dtype: torch.dtype, state: WeightState, *, has_scales: bool
) -> GatheredWeight:
    """The weight that the layer sees. What has travelled stays in buffers that FSDP refills."""
    with torch.inference_mode(False):  # later gathers write to these, in any mode
        scale, seen, outer = [
            None if small is None else small.clone(memory_format=torch.contiguous_format)
            for small in _not_gathered(q, has_scales)
        ]
    q = q._replace(scale=q.scale if scale is None else scale, amax=seen, outer=outer)
    return GatheredWeight.of(q, dtype, state)


def gathered_again(
    out: Tensor, q: Quantized, source: object = None, *, has_scales: bool
) -> GatheredWeight:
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
