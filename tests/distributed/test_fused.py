"""Fused producers under FSDP and tensor parallelism equal those of one device."""

from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from fp8dist import convert_to_float8_training
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
    fully_shard_float8,
    transformers_plan,
)
from fp8dist.scaling.cache import CastCache
from tests.architectures import tiny
from tests.fusable import Block, assert_near, fused, gradients, kept_bytes
from tests.ranks import mesh, on_ranks


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def llama(recipe, family="llama", hidden=128):
    model = tiny(family, intermediate_size=hidden, use_cache=False).train()
    keeps_head = {"module_filter_fn": lambda _, name: name != "lm_head"}
    return convert_to_float8_training(model, config=recipe, fuse=True, **keeps_head)


@pytest.mark.parametrize(
    ("recipe", "family", "hidden", "sequence_parallel"),
    [
        ("tensorwise", "llama", 128, True),
        ("rowwise", "llama", 128, True),
        slow("rowwise", "llama", 128, False),
        slow("delayed", "llama", 128, True),
        slow("blockwise", "llama", 256, True),
        slow("mxfp8", "llama", 72, True),
        slow("rowwise_with_gw_hp", "phi3", 128, True),
    ],
)
@on_ranks(2)
def test_tensor_parallelism(recipe, family, hidden, sequence_parallel):
    one, model = llama(recipe, family, hidden), llama(recipe, family, hidden)
    plan = transformers_plan(model, sequence_parallel=sequence_parallel)
    parallelize_module(model, mesh(), plan)
    ids = torch.randint(256, (2, 23))
    for _ in range(1 + (recipe == "delayed")):
        assert_near(gradients(model, ids), gradients(one, ids), decibels=60)
        torch.optim.SGD(model.parameters(), lr=0).step()


@pytest.mark.parametrize("recipe", ["rowwise", slow("tensorwise"), slow("blockwise")])
@on_ranks(2)
def test_fsdp_with_checkpointing(recipe):
    one, model = llama(recipe), llama(recipe)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    fully_shard_float8(model.model.layers[0], mesh=mesh(dp=2))
    fully_shard_float8(model, mesh=mesh(dp=2))
    ids = torch.randint(256, (2, 23))
    got = {
        k.replace("._checkpoint_wrapped_module", ""): v for k, v in gradients(model, ids).items()
    }
    assert_near(got, gradients(one, ids), decibels=60)
    with pytest.raises(ValueError, match="before fully_shard"):
        convert_to_float8_training(model, fuse=True, module_filter_fn=lambda *_: False)


def branch(recipe):
    """A norm on a part of the sequence, and an MLP whose layers pass DTensors on."""
    torch.manual_seed(0)
    block = Block()
    return fused(torch.nn.Sequential(block.norm, block.mlp), recipe)


def split(model):
    plan = {
        "0": SequenceParallel(),
        "1": PrepareFloat8ModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "1.gate": Float8ColwiseParallel(use_local_output=False),
        "1.up": Float8ColwiseParallel(use_local_output=False),
        "1.down": Float8RowwiseParallel(),
    }
    return parallelize_module(model, mesh(), plan)


@pytest.mark.parametrize("writes", [False, True])
@on_ranks(2)
def test_the_gather_takes_the_norms_cast_unless_the_dtensor_was_written_to(writes):
    one, model = branch("rowwise"), split(branch("rowwise"))
    for each in (one, model) if writes else ():
        each[0].register_forward_hook(lambda _, args, y: y.mul_(3))
    x, taken, take = torch.randn(2, 9, 64), [], CastCache.take

    def spy(cache, matrix, *histories):
        known = take(cache, matrix, *histories)
        taken.extend(known.casts if known and matrix.shape[-1] == 64 else ())
        return known

    with torch.no_grad():
        with mock.patch.object(CastCache, "take", spy):
            y = model(distribute_tensor(x, mesh(), [Shard(1)]))
        assert_near({"y": y}, {"y": one(x)}, decibels=60)
    assert len(taken) == (not writes)


@pytest.mark.parametrize("backend", [None, slow("aot_eager_decomp_partition")])
@on_ranks(2)
def test_dtensors_between_the_layers_keep_float8(backend):
    one, model = branch("rowwise"), split(branch("rowwise"))
    ranks = mesh()

    def shard(_, args):
        return DTensor.from_local(args[0], ranks, [Replicate()]).redistribute(ranks, [Shard(1)])

    model.register_forward_pre_hook(shard)
    x = torch.randn(2, 8, 64)
    if backend is None:
        # A part of the norm's input, of gate, up and their product; all of the MLP's input.
        assert kept_bytes(model, x) < 1.1 * 16 * (64 / 2 + 3 * 256 / 2 + 64)
    else:
        model.compile(backend=backend, fullgraph=True)
    assert_near(gradients(model, x), gradients(one, x), decibels=60)
