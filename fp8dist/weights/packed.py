"""What a sharded four-bit weight needs beyond a float8 one: its cast, and its bytes in a gather.

It has so many scales that they travel beside the bytes, unless shards cut its tiles. The ranks then
agree on all amaxes, as they do for float8.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.grid import ceil_div, grid_shape
from fp8dist.kernels.packing import Packing
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Span, Spans
from fp8dist.tensor import blocks, collectives


def cast_shard(values: Tensor, target: Target, spans: Spans) -> Quantized:
    """One device's bytes. Cut blocks are gathered, unless their amaxes are known."""
    for dim, span in enumerate(spans):
        if target.amax is None and span.splits(target.format.block[dim]):
            whole = collectives.gather_span(values, dim, span)
            q = cast_shard(whole, target, (*spans[:dim], Span(span.size), *spans[dim + 1 :]))
            return blocks.narrow(q, dim, *span.bounds())
    return dynamic.cast_shard(values, [target], spans)[0]


class Flat(NamedTuple):
    """How to put a weight together from the flat shards that FSDP lays end to end."""

    shard: Quantized
    """As it was sent, with meta tensors."""
    dim: int
    kept: tuple[Tensor, ...]
    """The scales, if this rank has them all. FSDP would drop a second tensor on a lone rank."""

    def allocate(
        self, weight: Quantized, outputs: Sequence[Tensor]
    ) -> tuple[Quantized, list[Tensor]]:
        """The memory of `weight`, and the buffers that FSDP must free besides its `outputs`."""
        in_place = self._in_place(outputs)
        with torch.inference_mode(False):  # later gathers write to these, in any mode
            own = [torch.empty_like(flat) for flat in (*outputs, *self.kept)[in_place:]]
        data, scale = (
            flat.view(like.dtype).as_strided(like.shape, like.stride())
            for flat, like in zip([*outputs[:in_place], *own], weight.parts[:2], strict=True)
        )
        return weight._replace(data=data, scale=scale), own

    def fill(self, weight: Quantized, outputs: Sequence[Tensor]) -> None:
        """Copies what has not arrived in its place."""
        arrived, in_place = (*outputs, *self.kept), self._in_place(outputs)
        if self.kept and self.kept[0].is_cuda:  # made on FSDP's side stream
            self.kept[0].record_stream(torch.cuda.current_stream())
        for at in range(in_place, 2):
            whole, sent = weight.parts[at].data, self.shard.parts[at].shape
            if whole.numel():
                shards = arrived[at].view(-1, *sent).movedim(0, self.dim)
                whole.view(torch.uint8).view(shards.shape).copy_(shards)
        for flat in outputs[in_place:]:
            flat.untyped_storage().resize_(0)  # FSDP allocates it again for the next gather

    def _in_place(self, outputs: Sequence[Tensor]) -> int:
        """How many of them are right as they arrive, as shards of dim 0 are."""
        return 0 if self.dim else len(outputs)


def flatten(
    shard: Quantized, scales: Tensor | None, after: Spans, dim: int, ranks: int, layer: nn.Module
) -> tuple[tuple[Tensor, ...], Quantized, Flat]:
    """What to gather along `dim`, the weight that will lie at `after`, and how to put it together.

    `scales` are that weight's, if they need not travel.
    """
    block, shape = shard.block, [span.bounds()[1] for span in after]
    offset = dynamic.offset(after, block)
    shard = blocks.joinable(shard, dim, ceil_div(shape[dim], ranks), offset[dim])
    if scales is None:
        offset = (*offset[:dim], 0, *offset[dim + 1 :])
    else:
        shard = shard._replace(scale=scales, block=block)
    data, packing = torch.Size(shape), shard.packing
    if packing is not None:
        data, packing = packing.shape_of_bytes(data), Packing(packing.dim, shape[packing.dim] % 2)
    weight = Quantized(
        _on_meta(shard.data, data),
        _on_meta(shard.scale, grid_shape(shape, shard.block, offset)),
        shard.block,
        offset,
        dynamic.straddles(after, shard.block),
        packing=packing,
    )
    parts = [part.contiguous().view(torch.uint8).view(-1) for part in (shard.data, shard.scale)]
    compat.gather_flat(parts, layer, along=dim)
    sent = shard.map(lambda part: _on_meta(part, part.shape))
    count = 2 if scales is None and ranks > 1 else 1
    return (*parts[:count],), weight, Flat(sent, dim, (*parts[count:],))


def _on_meta(like: Tensor, shape: torch.Size | list[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")
