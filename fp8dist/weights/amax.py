"""The amax of every block of the sharded weights, which each rank fills in for its own shards."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat, kernels
from fp8dist.kernels import Block, Format, Target, needs_amax
from fp8dist.kernels.cast import reference
from fp8dist.kernels.cast.nvfp4 import reference as nvfp4
from fp8dist.kernels.grid import first_blocks, grid_shape
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans, joint_groups
from fp8dist.tensor.casts import is_float8
from fp8dist.weights.state import WeightState


class ShardedWeight(NamedTuple):
    """A sharded weight, where this rank's shard lies, and the blocks whose amaxes are wanted."""

    weight: DTensor
    spans: Spans
    block: Block
    gathered_as: Format | None = None
    """If FSDP gathers its cast, whose scales follow from the amaxes alone."""


def needing_agreement(
    state: WeightState, weight: Tensor | None, *, under_fsdp: bool
) -> ShardedWeight | None:
    """The weight, if its ranks must agree on amaxes before any of them can cast it."""
    if not isinstance(weight, DTensor) or is_float8(weight):
        return None
    target = state.stored_cast()
    if target is None or not needs_amax(target):
        return None
    spans = state.spans(weight)
    sharded = ShardedWeight(weight, spans, agreed_block(target.format, spans))
    if under_fsdp:
        # A weight gathered in high precision may be rounded on the way, which changes its amax.
        if not state.gathers_float8():
            return None
        if target.format.outer_block is not None:
            is_outer = sharded.block == target.format.outer_block
            return sharded._replace(gathered_as=target.format) if is_outer else sharded
        if scales_travel_with_data(sharded):
            return None
        return sharded._replace(gathered_as=target.format) if target.earlier is None else sharded
    return sharded if dynamic.splitting_groups(sharded.spans, sharded.block) else None


def agreed_block(format: Format, spans: Spans) -> Block:
    """The blocks of a weight's table. Four-bit ones are so many that only cut ones are listed."""
    if format.outer_block is None:
        return format.block
    is_cut = format.rule != "four_over_six" and dynamic.splitting_groups(spans, format.block)
    return format.block if is_cut else format.outer_block


def with_amaxes(target: Target, table: Tensor, spans: Spans) -> Target:
    """The cast of the shard at `spans`, with its part of the weight's table."""
    format, block = target.format, agreed_block(target.format, spans)
    if block == format.block:
        target = target._replace(amax=shard_amax(table, spans, block))
    if (outer := format.outer_block) is not None:
        table = table if block == outer else reference.amax(table, outer, (0,) * table.ndim)
        target = target._replace(outer_amax=shard_amax(table, spans, outer))
    return target


def scales_from(table: Tensor, format: Format, block: Block) -> tuple[Tensor | None, Tensor | None]:
    """The weight's scales and its outer ones, as far as a table of such blocks gives them."""
    if format.outer_block is None:
        return reference.scales(table, format)[1], None
    if block == format.outer_block:
        return None, nvfp4.outer_scale(table, format)
    outer = nvfp4.outer_scale(reference.amax(table, format.outer_block, (0,) * table.ndim), format)
    return nvfp4.block_scales(table, outer), outer


def scales_travel_with_data(sharded: ShardedWeight) -> bool:
    """Whether FSDP gathers the scales beside the bytes, which needs whole blocks on even shards.

    It does so where a table of all amaxes would be large: for small blocks, and for experts.
    """
    weight, spans, block, _ = sharded
    has_many_blocks = len(block) > 2 or block[1] is not None
    if block[0] != 1 or not has_many_blocks or not spans[0].axes:
        return False
    if dynamic.splitting_groups(spans, block):
        return False
    # FSDP's own axis comes before the tensor-parallel one, and must split the first dim.
    first = next(p for p in weight.placements if not p.is_replicate())
    mesh_dim = weight.placements.index(first)
    splits_rows = first.dim == 0 and weight.device_mesh.size(mesh_dim) > 1  # type: ignore[attr-defined]
    return splits_rows and weight.shape[0] % math.prod(axis.ranks for axis in spans[0].axes) == 0


def agree(weights: Sequence[ShardedWeight]) -> list[Tensor]:
    """The amax of every block of each global weight. Weights on one mesh share an all-reduce."""
    meshes: dict[DeviceMesh, list[int]] = {}
    for index, sharded in enumerate(weights):
        meshes.setdefault(sharded.weight.device_mesh, []).append(index)
    tables: dict[int, Tensor] = {}
    for mesh, indices in meshes.items():
        tables.update(zip(indices, _agree_on(mesh, [weights[i] for i in indices]), strict=True))
    return [tables[index] for index in range(len(weights))]


def gathered_scales(
    weights: Sequence[ShardedWeight], tables: Sequence[Tensor]
) -> list[Tensor | None]:
    """The scales that go with each table, where `gathered_as` says how: in NVFP4, outer ones.

    They take a few launches for all weights of one format, and would take as many for each.
    """
    formats: dict[Format, list[int]] = {}
    for index, sharded in enumerate(weights):
        if sharded.gathered_as is not None:
            formats.setdefault(sharded.gathered_as, []).append(index)
    scales: list[Tensor | None] = [None] * len(tables)
    for format, indices in formats.items():
        flat = torch.cat([tables[at].reshape(-1) for at in indices])
        is_outer = format.outer_block is not None
        flat = nvfp4.outer_scale(flat, format) if is_outer else reference.scales(flat, format)[1]
        parts = dynamic.split_into(flat, [tables[at].shape for at in indices])
        for at, own in zip(indices, parts, strict=True):
            scales[at] = own
    return scales


def shard_amax(table: Tensor, spans: Spans, block: Block) -> Tensor:
    """The part of a weight's table that this rank's shard touches."""
    return dynamic.window(table, *_touched_blocks(spans, block))


@functools.lru_cache(1024)  # every forward asks several times for each weight
def _touched_blocks(spans: Spans, block: Block) -> tuple[Sequence[int], Sequence[int]]:
    """The first of them, and their number, along each dim."""
    starts, lengths = zip(*(span.bounds() for span in spans), strict=True)
    return first_blocks(starts, block), grid_shape(lengths, block, dynamic.offset(spans, block))


def _agree_on(mesh: DeviceMesh, weights: list[ShardedWeight]) -> list[Tensor]:
    shards = [
        (compat.local_tensor(weight).detach(), block, dynamic.offset(spans, block))
        for weight, spans, block, _ in weights
    ]
    own = kernels.amax_many(shards)
    shapes = [grid_shape(w.weight.shape, w.block, (0,) * len(w.block)) for w in weights]
    # One buffer of zeros and one copy fill all tables, where padding takes two launches for each.
    flat = own[0].new_zeros(sum(map(math.prod, shapes)))
    pairs = zip(dynamic.split_into(flat, shapes), weights, strict=True)
    compat.foreach_copy_([shard_amax(table, w.spans, w.block) for table, w in pairs], own)
    if flat.device.type not in (mesh.device_type, "meta"):  # offloaded to the CPU
        flat = flat.to(mesh.device_type, non_blocking=True)
    if groups := {group for w in weights for span in w.spans for group in span.groups()}:
        (flat,) = dynamic.all_reduce_amax([flat], joint_groups(mesh, sorted(groups)))
    return dynamic.split_into(flat, shapes)
