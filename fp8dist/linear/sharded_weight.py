"""The shard of a weight that FSDP gathers as float8."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.kernels import Quantized, Target, needs_amax, reference
from fp8dist.kernels.grid import ceil_div
from fp8dist.linear import rounds, weight_table
from fp8dist.linear.state import LayerState, state_of
from fp8dist.scaling import dynamic
from fp8dist.tensor.casts import is_float8
from fp8dist.tensor.float8_tensor import Float8Tensor, wrap


def mark(weight: Tensor) -> None:
    """Makes FSDP gather this sharded parameter as float8."""
    if isinstance(weight, DTensor) and not is_float8(weight):
        _mark(compat.local_tensor(weight))


def _mark(shard: Tensor) -> Tensor:
    """Gives one tensor the two methods that FSDP's all-gather extension looks for.

    A subclass would show in optimizers, checkpoints and the compiler. This way the shard stays a
    plain tensor, and nothing that is derived from it carries a trace.
    """
    if "fsdp_pre_all_gather" in vars(shard):
        return shard
    this: Any = weakref.ref(shard)  # a cycle would hold the memory until the collector runs

    def keeping_the_mark(name: str) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: _mark(getattr(Tensor, name)(this(), *args, **kwargs))

    vars(shard).update(
        # FSDP pads, pins and moves the shard with these, and then looks for the extension.
        {name: keeping_the_mark(name) for name in ("new_zeros", "narrow", "pin_memory", "to")},
        fsdp_pre_all_gather=functools.partial(_pre_all_gather, this),
        fsdp_post_all_gather=_post_all_gather,
        __reduce_ex__=lambda protocol: this().detach().__reduce_ex__(protocol),
        __deepcopy__=lambda memo: this().detach().clone(),
    )
    return shard


def _pre_all_gather(
    this: Callable[[], Tensor],
    mesh: DeviceMesh,
    outer_size: torch.Size,
    outer_stride: tuple[int, ...],
    module: nn.Module,
    mp_policy: Any,
) -> tuple[tuple[Tensor, ...], Quantized | None]:
    """Returns what to gather, and the gathered weight with a meta tensor for its bytes."""
    shard, state = this().detach(), state_of(module)
    missing = 0
    if shard.shape[0] != outer_size[0] or shard.shape[1] == outer_size[1]:
        missing = ceil_div(outer_size[0], mesh.size()) - shard.shape[0]
    if state is not None and state.current_round() is None:
        rounds.begin_for_fsdp(module)
    if state is None or not state.gathers_float8():  # tied after it was converted
        shard = shard.to(mp_policy.param_dtype or shard.dtype)
        return (reference.pad(shard, 0, 0, missing).contiguous(),), None
    q, whole = _cast_shard(shard, module.weight, state, mesh)  # type: ignore[arg-type]
    if probe := state.probes.get("weight"):
        probe(shard, q, state.weight_spans(module.weight))  # type: ignore[arg-type]
    data = reference.pad(q.data, 0, 0, missing).contiguous().view(torch.uint8)
    stand_in = torch.empty(outer_size, dtype=q.data.dtype, device="meta")
    if whole is None:
        return (data, q.scale.contiguous()), q._replace(data=stand_in)
    return (data,), whole._replace(data=stand_in, amax=q.amax)


def _post_all_gather(
    gathered: tuple[Tensor, ...],
    q: Quantized | None,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """The bytes stay in FSDP's own buffer, which it frees and refills."""
    if q is None:
        return None if out is not None else (gathered[0], ())
    for small in (q.scale, q.amax):
        if small is not None and small.is_cuda:  # made on FSDP's side stream
            small.record_stream(torch.cuda.current_stream())
    if out is None:
        scale = gathered[1] if len(gathered) > 1 else q.scale.clone()
        amax = None if q.amax is None else q.amax.clone()
        data = gathered[0].view(q.data.dtype).as_strided(q.data.shape, q.data.stride())
        return wrap(q._replace(data=data, scale=scale, amax=amax), dtype), ()
    weight = compat.local_tensor(out) if isinstance(out, DTensor) else out
    assert isinstance(weight, Float8Tensor)
    # Through `.data`, because autograd has saved these tensors and expects them unchanged.
    if len(gathered) == 1:
        weight._scale.data.copy_(q.scale)
    if weight._amax is not None and q.amax is not None:
        weight._amax.data.copy_(q.amax)
    return None


def _cast_shard(
    shard: Tensor, weight: DTensor, state: LayerState, mesh: DeviceMesh
) -> tuple[Quantized, Quantized | None]:
    """The shard's cast, and the scales of the gathered weight unless they are to be gathered."""
    target = state.casts().weight
    assert target is not None
    block, spans = target.format.block, state.weight_spans(weight)
    entry = weight_table.Entry(weight, spans, block)
    if weight_table.scales_travel_with_data(entry):
        return dynamic.cast_shard(shard, [target], spans)[0], None
    if not needs_amax(target):
        (q,) = dynamic.cast_shard(shard, [target], spans)
        return q, q
    round, table = state.current_round(), state.weight_amax
    if round is None or table is None:
        (table,) = weight_table.agree([entry])
    elif round.ready is not None:
        round.ready.wait()
    target = Target(target.format, 1, weight_table.shard_amax(table, spans, block))
    (q,) = dynamic.cast_shard(shard, [target], spans)
    group = mesh.get_group().group_name
    spans = (spans[0].without(group), spans[1].without(group))
    _, scale = reference.scales(weight_table.shard_amax(table, spans, block), target.format)
    offset, straddles = dynamic.offset(spans, block), dynamic.straddles(spans, block)
    return q, Quantized(q.data, scale, block, offset, straddles)
