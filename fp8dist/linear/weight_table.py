"""The amax of every block of the sharded weights, which each rank fills in for its own shards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat, kernels
from fp8dist.kernels import Block, needs_amax
from fp8dist.kernels.grid import first_blocks, grid_shape
from fp8dist.linear.state import LayerState
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans, joint_groups
from fp8dist.tensor.casts import is_float8


class Entry(NamedTuple):
    """A sharded weight and the blocks of its cast."""

    weight: DTensor
    spans: Spans
    block: Block


def entry_for(layer: nn.Module, state: LayerState) -> Entry | None:
    """The layer's entry in the table, if it needs one."""
    weight = layer.weight
    if not isinstance(weight, DTensor) or not isinstance(weight, nn.Parameter):
        return None
    target = state.casts().weight
    if target is None or not needs_amax(target) or is_float8(weight):
        return None
    entry = Entry(weight, state.weight_spans(weight), target.format.block)
    if compat.is_fsdp_managed(layer):
        # A weight gathered in high precision may be rounded on the way, which changes its amax.
        return entry if state.gathers_float8() and not scales_travel_with_data(entry) else None
    return entry if dynamic.splitting_groups(entry.spans, entry.block) else None


def scales_travel_with_data(entry: Entry) -> bool:
    """Whether FSDP gathers the scales beside the bytes, as it can for small blocks on even shards.

    A table of all such amaxes would be an eighth as large as the weights.
    """
    weight, (rows, columns), block = entry
    if block[0] != 1 or block[1] is None or columns.splits(block[1]) or not rows.cuts:
        return False
    # FSDP's own axis comes before the tensor-parallel one, and must split the rows.
    first = next(p for p in weight.placements if not p.is_replicate())
    axis = weight.placements.index(first)
    splits_rows = first.dim == 0 and weight.device_mesh.size(axis) > 1  # type: ignore[attr-defined]
    return splits_rows and weight.shape[0] % math.prod(cut.ranks for cut in rows.cuts) == 0


def agree(entries: Sequence[Entry]) -> list[Tensor]:
    """The amax of every block of each global weight. Weights on one mesh share an all-reduce."""
    meshes: dict[DeviceMesh, list[int]] = {}
    for index, entry in enumerate(entries):
        meshes.setdefault(entry.weight.device_mesh, []).append(index)
    tables: dict[int, Tensor] = {}
    for mesh, indices in meshes.items():
        tables.update(zip(indices, _agree_on(mesh, [entries[i] for i in indices]), strict=True))
    return [tables[index] for index in range(len(entries))]


def shard_amax(table: Tensor, spans: Spans, block: Block) -> Tensor:
    """The part of a weight's table that this rank's shard touches."""
    starts, lengths = zip(*(span.bounds() for span in spans), strict=True)
    offset = dynamic.offset(spans, block)
    shape = grid_shape(lengths, block, offset)
    return dynamic.window(table, first_blocks(starts, block), shape)


def _agree_on(mesh: DeviceMesh, entries: list[Entry]) -> list[Tensor]:
    shards = [
        (compat.local_tensor(weight).detach(), block, dynamic.offset(spans, block))
        for weight, spans, block in entries
    ]
    tables = [
        dynamic.to_table(amax, entry.spans, entry.block, everywhere=True)
        for amax, entry in zip(kernels.amax_many(shards), entries, strict=True)
    ]
    if tables[0].device.type not in (mesh.device_type, "meta"):  # offloaded to the CPU
        tables = [table.to(mesh.device_type, non_blocking=True) for table in tables]
    groups = {group for entry in entries for span in entry.spans for group in span.groups()}
    return dynamic.all_reduce_amax(tables, joint_groups(mesh, sorted(groups))) if groups else tables
