"""A rank's part of a tensor, which is rounded where it lies, so that only stored bytes travel."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.kernels import Format, Operand, Quantized, Target
from fp8dist.kernels.cast.reference import float_scale
from fp8dist.kernels.grid import grid_shape
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans, spans_of
from fp8dist.tensor import blocks
from fp8dist.tensor.collectives import gather_span
from fp8dist.tensor.float8_tensor import quantized
from fp8dist.weights import packed
from fp8dist.weights.amax import shard_amax
from fp8dist.weights.frozen import FrozenWeight
from fp8dist.weights.readable import values_of


class Shard(NamedTuple):
    """A local tensor and where it lies in the whole one. All ranks call the same methods."""

    local: Tensor
    spans: Spans

    @staticmethod
    def of(tensor: Tensor) -> "Shard":
        """Any tensor that is no DTensor is its own only shard."""
        local, spans = compat.local_tensor(tensor).detach(), spans_of(tensor)
        if local.numel() == 0 and not isinstance(local, FrozenWeight):
            local = local.reshape([span.bounds()[1] for span in spans])  # FSDP drops its rows
        if isinstance(tensor, DTensor) and local.device.type != tensor.device_mesh.device_type:
            local = local.to(tensor.device_mesh.device_type)  # FSDP has offloaded it
        return Shard(local, spans)

    @property
    def values(self) -> Tensor:
        """In high precision, also if the weight is frozen in float8."""
        values: Tensor = values_of(self.local)
        return values

    def cast(self, format: Format, outer_amax: Tensor | None = None) -> Quantized:
        """This part of the cast that one device would make, in memory of its own."""
        local = self.local
        table = local.table if isinstance(local, FrozenWeight) and outer_amax is None else None
        if isinstance(local, FrozenWeight) and table and table.target.format == format:
            return quantized(local).map(Tensor.clone)  # a second cast could choose other scales
        targets = (Target(format, dim=local.ndim - 1, outer_amax=outer_amax),)
        if format.rule == "four_over_six":  # which needs more of a block than its amax
            return packed.cast_shard(self.values, targets[0], self.spans)
        ((cast,),) = dynamic.cast_together(dynamic.CastRequest(self.values, targets, self.spans))
        assert isinstance(cast, Quantized)
        return cast

    def whole(self) -> Tensor:
        return gather(self.values, self.spans)

    def among_zeros(self) -> Tensor:
        """The whole tensor in float32, with zeros for the parts that other ranks hold."""
        values = self.values
        whole = values.new_zeros(_shape(self.spans), dtype=torch.float32)
        part_of(whole, self.spans).copy_(values)
        return whole


def part_of(whole: Tensor, spans: Spans) -> Tensor:
    """This rank's part, as a view."""
    for dim, span in enumerate(spans):
        whole = whole.narrow(dim, *span.bounds())
    return whole


def gather(local: Tensor, spans: Spans) -> Tensor:
    """The whole tensor, on every rank."""
    for dim, span in enumerate(spans):
        local = gather_span(local, dim, span)
    return local


def gather_stored(stored: Operand, spans: Spans) -> Operand:
    """`gather` for what may be a cast. Its scales become float32, and its values are unpacked."""
    if not isinstance(stored, Quantized):
        return gather(stored, spans)
    stored = blocks.unpacked(stored)
    block, origin = stored.block, (0,) * stored.ndim
    scales = stored.data.new_zeros(grid_shape(_shape(spans), block, origin), dtype=torch.float32)
    shard_amax(scales, spans, block).copy_(float_scale(stored.scale))
    # Unlike a gather, a maximum takes blocks that straddle shards. Ranks have agreed on those.
    groups = [g for span, extent in zip(spans, block, strict=True) if extent for g in span.groups()]
    if groups:
        (scales,) = dynamic.all_reduce_amax([scales], groups)
    return Quantized(gather(stored.data, spans), scales, block, origin, outer=stored.outer)


def _shape(spans: Spans) -> list[int]:
    return [span.size or 0 for span in spans]
