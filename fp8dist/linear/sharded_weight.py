"""The shard of a weight that FSDP gathers as float8."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import _torch
from fp8dist.kernels import Quantized, Target, reference
from fp8dist.linear import rounds
from fp8dist.linear.state import LayerState, state_of
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import ceil_div
from fp8dist.tensor.float8_tensor import Float8Tensor, wrap


def mark(weight: Tensor) -> None:
    """Makes FSDP gather this sharded parameter as float8."""
    if isinstance(weight, DTensor):
        local = _torch.local_tensor(weight)
        if type(local) is Tensor or isinstance(local, _torch.TRACING_TENSORS):
            _torch.set_local_tensor(weight, _marked(local))


def _marked(shard: Tensor) -> Tensor:
    if type(shard) is Tensor:
        return shard.as_subclass(ShardedWeight)
    # A fake tensor cannot change its class, and FSDP asks only for the methods.
    for name in ("fsdp_pre_all_gather", "fsdp_post_all_gather", "new_zeros", "narrow"):
        setattr(shard, name, getattr(ShardedWeight, name).__get__(shard))
    return shard


class ShardedWeight(Tensor):
    """An ordinary tensor that also has the two methods of FSDP's all-gather extension.

    It intercepts no op, so optimizers run at full speed, and whatever is derived from it, such as
    the entry in `state_dict()`, is a plain tensor.
    """

    __torch_function__ = _torch.no_torch_function

    # FSDP pads, pins and moves the shard with these methods, and then looks for the extension.

    def new_zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        return _marked(Tensor.new_zeros(self, *args, **kwargs))

    def narrow(self, *args: Any, **kwargs: Any) -> Tensor:
        return _marked(Tensor.narrow(self, *args, **kwargs))

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        return Tensor.pin_memory(self, *args, **kwargs).as_subclass(ShardedWeight)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return Tensor.to(self, *args, **kwargs).as_subclass(ShardedWeight)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _marked(self.detach().clone())

    def fsdp_pre_all_gather(
        self,
        mesh: DeviceMesh,
        outer_size: torch.Size,
        outer_stride: tuple[int, ...],
        module: nn.Module,
        mp_policy: Any,
    ) -> tuple[tuple[Tensor, ...], Quantized | None]:
        """Returns what to gather, and the gathered weight with a meta tensor for its bytes."""
        shard, state = self.detach(), state_of(module)
        missing = 0
        if shard.shape[0] != outer_size[0] or shard.shape[1] == outer_size[1]:
            missing = ceil_div(outer_size[0], mesh.size()) - shard.shape[0]
        if state is not None and state.current_round() is None:
            rounds.begin_for_fsdp(module)
        if state is None or not rounds.gathers_float8(state):  # tied after it was converted
            shard = shard.to(mp_policy.param_dtype or shard.dtype)
            return (reference.pad(shard, 0, 0, missing).contiguous(),), None
        q, whole = _cast_shard(shard, module.weight, state, mesh)  # type: ignore[arg-type]
        if probe := state.probes.get("weight"):
            probe(shard, q, rounds.weight_spans(module.weight))  # type: ignore[arg-type]
        data = reference.pad(q.data, 0, 0, missing).contiguous().view(torch.uint8)
        stand_in = torch.empty(outer_size, dtype=q.data.dtype, device="meta")
        if whole is None:
            return (data, q.scale.contiguous()), q._replace(data=stand_in)
        return (data,), whole._replace(data=stand_in, amax=q.amax)

    def fsdp_post_all_gather(
        self,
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
        weight = _torch.local_tensor(out) if isinstance(out, DTensor) else out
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
    block, spans = target.format.block, rounds.weight_spans(weight)
    if rounds.scales_travel_with_data(weight, spans, block):
        return dynamic.cast_shard(shard, [target], spans)[0], None
    if not dynamic.needs_amax(target):
        (q,) = dynamic.cast_shard(shard, [target], spans)
        return q, q
    round, table = state.current_round(), state.weight_amax
    if round is None or table is None:
        (table,) = rounds.agree([(weight, block)])
    elif round.ready is not None:
        round.ready.wait()
    target = Target(target.format, 1, rounds.shard_amax(table, spans, block))
    (q,) = dynamic.cast_shard(shard, [target], spans)
    group = mesh.get_group().group_name
    spans = (spans[0].without(group), spans[1].without(group))
    _, scale = reference.scales(rounds.shard_amax(table, spans, block), target.format)
    offset, straddles = dynamic.offset(spans, block), dynamic.straddles(spans, block)
    return q, Quantized(q.data, scale, block, offset, straddles)
