"""What crosses the wire: one byte for each gathered element, in few collectives."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from fp8dist import precompute_float8_dynamic_scale_for_fsdp
from fp8dist.parallel_styles import Float8ColwiseParallel, fully_shard_float8
from tests import ranks
from tests.helpers import (
    ALL_FLOAT8,
    EIGHT_BITS,
    SwiGLU,
    Wire,
    assert_identical,
    converted,
    matmuls,
    step,
    tensor_parallel,
)
from tests.ranks import on_ranks

WIDTH, HIDDEN, TOKENS = 256, 512, 128


def blocks(count, hidden=HIDDEN):
    return nn.Sequential(*(SwiGLU(WIDTH, hidden, bias=False) for _ in range(count)))


def watch_step(model, x):
    with Wire() as wire:
        model(x.requires_grad_()).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    return wire


@pytest.mark.parametrize("recipe", EIGHT_BITS)
@pytest.mark.parametrize("by_flag", [False, True])
@pytest.mark.sample
@on_ranks(2, 3)
def test_fsdp_gathers_bytes_after_one_all_reduce(recipe, by_flag):
    model = converted(blocks(2), recipe, enable_fsdp_float8_all_gather=by_flag)
    shard, mesh = fully_shard if by_flag else fully_shard_float8, ranks.mesh()
    shard(model[0], mesh=mesh)
    shard(model, mesh=mesh, reshard_after_forward=True)  # holds the second block's weights itself
    elements = sum(-(-len(p) // mesh.size()) * p.shape[1] for p in model.parameters())
    scales_travel = recipe == "mxfp8" and mesh.size() == 2
    for _ in range(2):
        wire = watch_step(model, torch.randn(4, WIDTH))
        with Wire() as extra:
            precompute_float8_dynamic_scale_for_fsdp(model)
        gathers = wire.of("all_gather")
        assert [call.dtype for call in gathers] == [torch.uint8] * 4
        per_gather = elements * 33 // 32 if scales_travel else elements
        assert sum(call.bytes for call in gathers) == 2 * per_gather
        assert len(wire.of("all_reduce")) == (not scales_travel) + (recipe == "delayed")
        assert not extra.calls


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("axes", [("shard", "tp"), ("replicate", "shard")])
@on_ranks(4)
def test_one_all_reduce_serves_two_mesh_axes(recipe, axes):
    model, mesh = converted(blocks(2), recipe), ranks.mesh(**dict.fromkeys(axes, 2))
    for block in model:
        if "tp" in axes:
            tensor_parallel(block, mesh["tp"])
        fully_shard_float8(block, mesh=mesh["shard"] if "tp" in axes else mesh)
    fully_shard_float8(model, mesh=mesh["shard"] if "tp" in axes else mesh)
    with Wire() as wire:
        model(torch.randn(1, 4, WIDTH))
    activations = 2 * {"tensorwise": 2, "rowwise": 1}[recipe] if "tp" in axes else 0
    assert len(wire.of("all_reduce")) == 1 + activations
    assert {call.dtype for call in wire.of("all_gather")} == {torch.uint8}


@pytest.mark.parametrize(
    ("recipe", "collectives"),
    [
        ("tensorwise", 9),
        ("rowwise", 7),
        ("rowwise_with_gw_hp", 8),
        ("delayed", 6),
        ("blockwise", 4),
        ("mxfp8", 4),
    ],
)
@on_ranks(2)
def test_a_block_under_sequence_parallelism(recipe, collectives):
    model = converted(blocks(1), recipe)
    tensor_parallel(model[0], ranks.mesh())
    x = torch.randn(2, TOKENS // 2, WIDTH)
    watch_step(model, x)  # the first step of delayed scaling is dynamic
    wire = watch_step(model, x)
    assert len(wire.calls) == collectives
    assert len(wire.of("all_gather")) == len(wire.of("reduce_scatter")) == 2
    if recipe in ALL_FLOAT8:
        for call in wire.of("all_gather"):
            assert call.dtype == torch.uint8
            assert x.numel() <= call.bytes <= x.numel() * 33 / 32


@on_ranks(2)
def test_a_colwise_layer_casts_before_its_own_gather():
    layer = converted(nn.Linear(WIDTH, 8), "tensorwise")
    style = Float8ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    x = torch.randn(2, 3, WIDTH)
    wire = watch_step(parallelize_module(layer, ranks.mesh(), style), x)
    assert wire.of("all_gather")[0] == ("all_gather", torch.uint8, x.numel())


@on_ranks(2)
def test_recomputation_stops_before_the_last_matmul_and_its_scatter():
    model, x = converted(blocks(1), "mxfp8"), torch.randn(2, 3, WIDTH)
    tensor_parallel(model[0], ranks.mesh())
    expected = step(model, x)
    model.forward = lambda x: checkpoint(model[0], x, use_reentrant=False)
    assert_identical(step(model, x), expected)
    with matmuls() as seen:
        wire = watch_step(model, x.clone())
    assert (len(seen), len(wire.of("reduce_scatter"))) == (9 + 2, 2)
