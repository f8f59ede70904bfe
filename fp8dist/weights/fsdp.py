"""FSDP's all-gather of a weight as float8: what happens before it, and after."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.kernels import Quantized, needs_amax
from fp8dist.kernels.cast import reference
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
    gathering: Gathering


def pad_shard(shard: Tensor, mesh: DeviceMesh, whole: torch.Size) -> Tensor:
    """All ranks send equally many rows. FSDP splits any other dim evenly."""
    if shard.shape[0] != whole[0] or shard.shape[1:] == whole[1:]:
        shard = pad(shard, 0, 0, ceil_div(whole[0], mesh.size()) - shard.shape[0])
    return shard.contiguous()


def spans_after_gather(spans: Spans, mesh: DeviceMesh) -> Spans:
    group = mesh.get_group().group_name
    return tuple(span.without(group) for span in spans)


def before_gather(
    state: WeightState,
    weight: DTensor,
    shard: Tensor,
    mesh: DeviceMesh,
    whole: torch.Size,
    table: Tensor | None,
    scales: Tensor | None,
) -> Message:
    """Casts a shard, and returns the tensors to gather over `mesh` into the shape `whole`.

    `table` holds the weight's amaxes, if the ranks have agreed on them for this forward. Its
    `scales` may then be known too.
    """
    target, spans = state.stored_cast(), state.spans(weight)
    assert target is not None
    block = target.format.block
    sharded = amax.ShardedWeight(weight, spans, block)
    scales_travel = amax.scales_travel_with_data(sharded)
    if scales_travel or not needs_amax(target):
        (q,) = dynamic.cast_shard(shard, [target], spans)
        gathered = q
    else:
        if table is None:
            (table,) = amax.agree([sharded])
        if target.earlier is not None:
            table = target.earlier.or_else(table)
        own = target._replace(amax=amax.shard_amax(table, spans, block))
        (q,) = dynamic.cast_shard(shard, [own], spans)
        # Every rank works the gathered weight's scales out from the table.
        after = spans_after_gather(spans, mesh)
        whole_scales = reference.scales(table, target.format)[1] if scales is None else scales
        scale = amax.shard_amax(whole_scales, after, block)
        offset, straddles = dynamic.offset(after, block), dynamic.straddles(after, block)
        gathered = q._replace(scale=scale, offset=offset, straddles=straddles)
    probe = state.probes.get("weight")
    if probe and state.transposed:
        probe(shard.mT, q.t(), (*spans[:-2], spans[-1], spans[-2]))
    elif probe:
        probe(shard, q, spans)
    data = pad_shard(q.data, mesh, whole).view(torch.uint8)
    gathered = gathered._replace(data=torch.empty(whole, dtype=q.data.dtype, device="meta"))
    tensors = (data, q.scale.contiguous()) if scales_travel else (data,)
    return Message(tensors, Gathering(state, gathered, object() if scales is None else scales))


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
        _after_later_gather(outputs, gathering, out)
    return None


def _after_first_gather(
    outputs: tuple[Tensor, ...], gathering: Gathering, dtype: torch.dtype
) -> GatheredWeight:
    """The weight that the layer sees. Its bytes stay in FSDP's buffer, which FSDP refills."""
    q = _on_this_stream(gathering.weight)
    with torch.inference_mode(False):  # later gathers write to these, in any mode
        scale = (
            outputs[1] if len(outputs) > 1 else q.scale.clone(memory_format=torch.contiguous_format)
        )
        seen = None if q.amax is None else q.amax.clone()
    data = outputs[0].view(q.data.dtype).as_strided(q.shape, q.data.stride())
    return GatheredWeight.of(q._replace(data=data, scale=scale, amax=seen), dtype, gathering.state)


def _after_later_gather(outputs: tuple[Tensor, ...], gathering: Gathering, out: Tensor) -> None:
    """Brings the scales of the weight that the first gather made up to date."""
    weight = compat.local_tensor(out)
    assert isinstance(weight, GatheredWeight)
    if gathering.source is None or gathering.source is not weight.source_of_scales:
        q = _on_this_stream(gathering.weight)
        weight.update(scale=None if len(outputs) > 1 else q.scale, amax=q.amax)
        weight.source_of_scales = gathering.source


def _on_this_stream(q: Quantized) -> Quantized:
    for small in (q.scale, q.amax):
        if small is not None and small.is_cuda:  # made on FSDP's side stream
            small.record_stream(torch.cuda.current_stream())
    return q
