"""A frozen weight, which is stored as the bytes of its forward cast, or in NVFP4, and nothing else.

Sharding moves only the bytes, as it would those of any tensor. The scales stay in a table on the
global grid of blocks, and `attach` gives each new parameter its part of that table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fp8dist import compat
from fp8dist.kernels import Block, Format, Quantized, Target, dequantize, needs_amax
from fp8dist.kernels.grid import first_blocks, grid_shape
from fp8dist.kernels.packing import Packing
from fp8dist.kernels.quantized import FOUR_OVER_SIX
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans, spans_of
from fp8dist.tensor.float8_tensor import Float8Tensor, like, quantized
from fp8dist.weights import amax, fsdp, packed
from fp8dist.weights.readable import ReadableWeight, values_of
from fp8dist.weights.rounding import MOST_LOST, lost_share
from fp8dist.weights.state import WeightState

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.constant_pad_nd.default, compat.TO_COPY_OP)
_ALLOCATIONS = (aten.empty_like.default, aten.new_zeros.default, aten.new_empty.default)
FORMATS: dict[str, Format | None] = {"float8": None, "nvfp4": FOUR_OVER_SIX}
"""What a weight can be frozen in. `None` is its recipe's cast."""


@dataclass(frozen=True, eq=False)
class ScaleTable:
    """The scales of a frozen weight that this rank needs, and how the weight is sharded."""

    state: WeightState
    target: Target
    scale: Tensor
    """Those of the whole weight, unless FSDP can gather them beside the bytes."""
    first: tuple[int, ...]
    """Where `scale` begins in the global grid."""
    spans: Spans
    layout: tuple[DeviceMesh, tuple[Placement, ...]] | None = None
    travels: bool = False
    outer: Tensor | None = None
    """The second level of scales, if the format has one. Always those of the whole weight."""

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(span.bounds()[1] for span in self.spans)

    def quantized(self, data: Tensor, packing: Packing | None, spans: Spans) -> Quantized:
        """The bytes of the shard at `spans`, with a view of their scales."""
        block = self.target.format.block
        offset = dynamic.offset(spans, block)
        at = [max(0, a - b) for a, b in zip(self.first_of(spans), self.first, strict=True)]
        shape = data.shape if packing is None else packing.shape_of_values(data.shape)
        scale = dynamic.window(self.scale, at, grid_shape(shape, block, offset))
        straddles = dynamic.straddles(spans, block)
        return Quantized(data, scale, block, offset, straddles, None, self.outer_of(spans), packing)

    def outer_of(self, spans: Spans) -> Tensor | None:
        block = self.target.format.outer_block
        return (
            None
            if block is None or self.outer is None
            else amax.shard_amax(self.outer, spans, block)
        )

    def to(self, device: torch.device) -> "ScaleTable":
        def moved(part: Tensor) -> Tensor:
            new = torch.empty_like(part, device=device)
            return new if part.is_meta else new.copy_(part)

        outer = None if self.outer is None else moved(self.outer)
        return replace(self, scale=moved(self.scale), outer=outer)

    def first_of(self, spans: Spans) -> tuple[int, ...]:
        return (*first_blocks([span.bounds()[0] for span in spans], self.target.format.block),)

    def agree(self, values: Tensor, block: Block) -> Tensor:
        """The amax of every such block of the whole weight, of which `values` is this shard."""
        assert self.layout is not None
        whole = compat.wrap_local(values, *self.layout, [span.size or 0 for span in self.spans])
        return amax.agree([amax.ShardedWeight(whole, self.spans, block)])[0]

    def fill(self, scales: Tensor | None, outer: Tensor | None) -> None:
        """Takes its part of the scales of the whole weight."""
        if scales is not None:
            self.scale.copy_(dynamic.window(scales, self.first, self.scale.shape))
        if self.outer is not None:
            assert outer is not None
            self.outer.copy_(outer)


class FrozenWeight(ReadableWeight):
    """A parameter, or its shard. `copy_` and `.data =` cast new values into it.

    Under sharding, `copy_` is a collective, since the ranks must agree on the scales.
    """

    table: ScaleTable | None = None
    """Unknown in a graph."""
    _role: Literal["stored", "copy", "blank"] = "copy"
    """The parameter or a view of it, a copy with scales of its own, or bytes without scales."""
    _unflattened: "FrozenWeight | None" = None
    """What a blank is a flat view of, if its blocks have no flat form."""
    _is_data = False
    """Whether it came from `.data`, through which PEFT merges adapters."""

    @classmethod
    def _without_reading(cls, op: Any, args: Any, kwargs: Any) -> Any:
        this = args[0]
        if isinstance(this, FrozenWeight) and this._unflattened is not None:
            return NotImplemented
        if op in compat.FROM_ONE_RANK_OPS:
            return _from_one_rank(op, args, kwargs)
        if op is aten.copy_.default and isinstance(this, FrozenWeight):
            return this._take(args[1])
        if op in _ALLOCATIONS and kwargs.get("dtype") in (None, this.dtype):
            return this._allocate(op, args, kwargs)
        if op is aten.is_pinned.default:
            return op(this._data, *args[1:], **kwargs)
        if op is compat.PIN_MEMORY_OP:  # FSDP offloads a shard to the result, and tells nobody
            pinned = quantized(this)._replace(data=op(this._data, *args[1:], **kwargs))
            return _wrap(pinned, this.dtype, this.table, this._role)
        if op in _COPIES:
            return this._in_float8(op, args, kwargs)
        result = super()._without_reading(op, args, kwargs)
        if result is NotImplemented and op is aten.view.default and len(args[1]) == 1:
            return this._flattened(args[1])  # FSDP keeps a flat view of each shard
        return result

    def _allocate(self, op: Any, args: Any, kwargs: Any) -> "FrozenWeight":
        data, packing, (*rest,) = self._data.view(torch.uint8), self._packing, args[1:]
        if packing is not None and rest:
            shape = torch.Size(rest[0])
            if len(shape) != self.ndim:
                return op(like(self), shape, **{**kwargs, "dtype": self.dtype})  # type: ignore[no-any-return]
            packing = Packing(packing.dim, shape[packing.dim] % 2)
            rest[0] = packing.shape_of_bytes(shape)
        data = op(data, *rest, **{**kwargs, "dtype": torch.uint8})
        return self._blank(data.view(self._data.dtype), packing)

    def _flattened(self, shape: list[int]) -> "FrozenWeight":
        if self._packing is None:
            flat = self._blank(self._data.view(shape), None)
        else:  # only to have the length, since its values are read from the whole
            (count,) = like(self).view(shape).shape
            flat = self._blank(self._data.view(-1)[: (count + 1) // 2], Packing(0, count % 2))
        flat._unflattened = self
        return flat

    def _cannot_change(self, how: object) -> RuntimeError:
        return RuntimeError(
            f"{how} would change a weight that is frozen in {self.format_name}. Copy a whole new "
            "weight into it, or call convert_from_float8_training first, which gives it a master "
            "copy again."
        )

    @property
    def data(self) -> Tensor:
        alias = super().data
        vars(alias)["_is_data"] = True
        return alias

    @data.setter
    def data(self, new: Tensor) -> None:
        self._replace_data(new)

    def _replace_data(self, new: Tensor) -> None:
        """Takes new memory, as any tensor does, so an earlier `.data` keeps the earlier values."""
        table = self.table
        if table is None or table.layout or self._role != "stored" or new.shape != self.shape:
            raise self._cannot_change("Assigning another shape, or a shard, to .data")
        fresh = _empty(table.state, new)
        if isinstance(new, FrozenWeight) and _layout(new) == _layout(fresh):
            fresh.load_bytes(new._data, new._scale, new._outer)  # a second cast could round again
        elif not new.is_meta:
            fresh._take(values_of(new).detach())
            if new.dtype == self.dtype and not self.is_meta:
                self._check_change_survives(values_of(new), fresh._read())
        compat.set_data(self, fresh)
        vars(self).update(vars(fresh))

    def _read(self) -> Tensor:
        whole = self._unflattened
        return super()._read() if whole is None else whole._read().reshape(-1)

    def _derive(self, part: Float8Tensor, op: Any) -> "FrozenWeight":
        role = "copy" if op in _COPIES and self._role == "stored" else self._role
        derived, table = _wrap(quantized(part), part.dtype, self.table, role), self.table
        is_cut = op is aten.slice.Tensor and role == "blank"
        if (
            is_cut
            and table
            and (part.shape, part.device) == (table.local_shape, table.scale.device)
        ):
            derived._store_with(table)  # FSDP has padded the shard again, and tells nobody
        return derived

    def _blank(self, data: Tensor, packing: Packing | None) -> "FrozenWeight":
        unknown = torch.full((1,) * data.ndim, math.nan, device=data.device)
        q = Quantized(data, unknown, (None,) * data.ndim, (0,) * data.ndim, packing=packing)
        return _wrap(q, self.dtype, self.table, "blank")

    def _store_with(self, table: ScaleTable) -> None:
        self._hold(table.quantized(self._data, self._packing, table.spans))
        self.table, self._role = table, "stored"

    def _take(self, source: Tensor) -> "FrozenWeight":
        table = self.table
        if isinstance(source, FrozenWeight) and source.table is table and self._role != "copy":
            self._data.copy_(source._data)  # FSDP pads a shard, on some ranks only
            return self
        is_whole_shard = table and self.shape == table.local_shape and self.is_contiguous()
        if table is None or self._role != "stored" or not is_whole_shard:
            raise self._cannot_change("copy_ to a part or a copy")
        table.state.drop_cached_casts()  # a write through `.data` raises no version
        values = values_of(source).to(self.device).expand(self.shape)
        target, format = table.target, table.target.format
        if table.layout is not None and needs_amax(target):
            block = amax.agreed_block(format, table.spans)
            agreed = table.agree(values, block)
            target = amax.with_amaxes(target, agreed, table.spans)
            table.fill(*amax.scales_from(agreed, format, block))
            values = values if format.outer_block is None else values.to(agreed.device)
        if format.outer_block is None:
            (q,) = dynamic.cast_shard(values, [target], table.spans)
        else:
            q = packed.cast_shard(values, target, table.spans)
        if self._is_data and table.layout is None and not self.is_meta:
            self._check_change_survives(values, dequantize(q))
        for part, new in zip(quantized(self).parts, q.parts, strict=True):
            part.copy_(new)
        return self

    def _check_change_survives(self, new: Tensor, stored: Tensor) -> None:
        """A small change rounds back to the old values, as when PEFT merges a DoRA adapter."""
        change = new.detach().float() - (old := self._read().to(new.device, torch.float32))
        if (lost := lost_share(change, stored.float() - old)) > MOST_LOST:
            raise RuntimeError(
                f"A weight that is frozen in {self.format_name} would round {lost:.0%} of this "
                "change away. To merge adapters, use export_model. "
                "To cast the values anyway, use weight.copy_."
            )

    def load_bytes(self, data: Tensor, scales: Tensor, outer: Tensor | None = None) -> None:
        """Takes this shard's bytes as they are, with the scales of the whole weight."""
        assert self.table is not None
        self._data.copy_(data)
        self.table.fill(scales, outer)

    # FSDP's all-gather extension. Nothing is cast, and no amax is needed.

    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, whole: torch.Size, stride: Any, module: Any, mp_policy: Any
    ) -> fsdp.Message:
        table = self.table
        assert table is not None
        scales = None if table.travels else table.scale.to(self.device)
        outer = None if table.outer is None else table.outer.to(self.device)
        cast = fsdp.ShardCast(quantized(self), scales, outer)
        return fsdp.before_gather(table.state, cast, table.spans, mesh, whole, module)

    fsdp_post_all_gather = staticmethod(fsdp.after_gather)


def frozen_shard(weight: Tensor | None) -> FrozenWeight | None:
    """This rank's part of a parameter, if that is stored as its cast."""
    local = None if weight is None else compat.local_tensor(weight)
    return local if isinstance(local, FrozenWeight) else None


def freeze(state: WeightState, weight: Tensor) -> FrozenWeight:
    """The cast of a whole weight. On the meta device it has no values until it is loaded."""
    frozen = _empty(state, weight)
    return frozen if weight.is_meta else frozen._take(weight.detach())


def _empty(state: WeightState, weight: Tensor) -> FrozenWeight:
    target, origin = _target(state, weight.ndim), (0,) * weight.ndim
    format = target.format

    def new(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=weight.device)

    grid = grid_shape(weight.shape, format.block, origin)
    if format.outer_block is None:
        scale = new(grid, torch.uint8 if format.rule == "e8m0" else torch.float32)
        data, packing, outer = new(weight.shape, format.dtype), None, None
    else:
        packing = Packing(target.dim, weight.shape[target.dim] % 2)
        data = new(packing.shape_of_bytes(weight.shape), torch.uint8)
        scale = new(grid, torch.float8_e4m3fn)
        outer = new(grid_shape(weight.shape, format.outer_block, origin), torch.float32)
    table = ScaleTable(state, target, scale, origin, spans_of(weight), outer=outer)
    return _wrap(table.quantized(data, packing, table.spans), weight.dtype, table, "stored")


def _target(state: WeightState, ndim: int) -> Target:
    if state.frozen_as is not None:
        return stored_as(state.frozen_as, ndim, transposed=state.transposed)
    cast = state.stored_cast()
    assert cast is not None
    # A weight that never changes is its own amax history.
    return Target(cast.format._replace(observe=False), cast.dim)


def stored_as(format: Format, ndim: int, *, transposed: bool) -> Target:
    """The cast to `format` of a matrix or stack, in the order of the parameter's dims."""
    block = (1,) * (ndim - 2) + (format.block[::-1] if transposed else format.block)
    return Target(format._replace(block=block), ndim - 1 - transposed)


def attach(weight: Tensor, shard: FrozenWeight) -> None:
    """Gives a parameter that was sharded, moved or allocated its scales. It talks to no rank."""
    table = shard.table
    assert table is not None
    if table.scale.device != shard.device:
        table = table.to(shard.device)
    if isinstance(weight, DTensor) and table.layout != (weight.device_mesh, weight.placements):
        spans = table.state.spans(weight)
        format = table.target.format
        if format.outer_block is None:
            travels = amax.scales_travel_with_data(amax.ShardedWeight(weight, spans, format.block))
        else:
            travels = amax.agreed_block(format, spans) == format.outer_block
        layout = (weight.device_mesh, weight.placements)
        table = replace(table, spans=spans, layout=layout, travels=travels)
        if travels:
            own = table.quantized(shard._data, shard._packing, spans).scale
            table = replace(table, scale=own.clone(), first=table.first_of(spans))
    if shard.table is not table or shard._role != "stored":
        shard._store_with(table)


def _layout(weight: FrozenWeight) -> tuple[object, ...]:
    q = quantized(weight)
    return *[part.dtype for part in q.parts], q.block, q.offset, q.packing


def _wrap(q: Quantized, dtype: torch.dtype, table: ScaleTable | None, role: Any) -> FrozenWeight:
    weight = FrozenWeight(dtype, *q.fields)
    weight.table, weight._role = table, role
    return weight


def _from_one_rank(op: Any, args: Any, kwargs: Any) -> Any:
    """A parallel style's scatter or broadcast. The sender's scales go with its bytes."""
    (output,) = outputs = args[0]
    assert output.table is not None
    scale, outer = output.table.scale, output.table.outer
    compat.broadcast_like(op, args, scale.view(torch.uint8) if scale.itemsize == 1 else scale)
    if outer is not None:
        compat.broadcast_like(op, args, outer)
    as_bytes = compat.tree_map(
        lambda x: x._data.view(torch.uint8) if isinstance(x, FrozenWeight) else x, args
    )
    return outputs, op(*as_bytes, **kwargs)[1]
