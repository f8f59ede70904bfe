"""Which ranks share an amax: data-parallel ranks on request, and pipeline stages never."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate

from fp8dist import (
    CastConfig,
    Float8Linear,
    Float8LinearConfig,
    ScalingType,
    convert_to_float8_training,
    sync_float8_amax_and_scale_history,
)
from fp8dist.parallel_styles import fully_shard_float8
from fp8dist.runtime import checks
from tests import ranks
from tests.helpers import (
    RECIPES,
    SwiGLU,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    full,
    mlp,
    sampled,
    step,
    tensor_parallel,
)
from tests.ranks import on_ranks


def histories(model):
    return {key: value for key, value in model.state_dict().items() if key.endswith("history")}


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed"])
@pytest.mark.parametrize("layout", ["ddp", "hsdp", "fsdp_tp"])
@pytest.mark.sample
@on_ranks(4)
def test_reducing_over_data_parallel_ranks_equals_the_whole_batch(recipe, layout):
    plain, x, grad = SwiGLU(), torch.randn(4, 6, 32), torch.randn(4, 6, 32)
    x[-1] *= 30
    expected = step(converted(plain, recipe), x, grad)
    model, replicas = converted(plain, recipe, reduce_amax_over_data_parallel=True), 4
    if layout == "ddp":
        with pytest.raises(ValueError, match="data_parallel_group"):
            model(x)
        convert_to_float8_training(model, data_parallel_group=dist.group.WORLD)
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "hsdp":
        fully_shard_float8(model, mesh=ranks.mesh(replicate=2, shard=2))
    else:
        mesh, replicas = ranks.mesh(shard=2, tp=2), 2
        fully_shard_float8(tensor_parallel(model, mesh["tp"], Replicate()), mesh=mesh["shard"])

    def mine(tensor):
        return tensor.chunk(replicas)[dist.get_rank() * replicas // 4]

    actual = step(model, mine(x), mine(grad))
    wanted = [*map(mine, expected[:2]), *(grad / replicas for grad in expected[2:])]
    for pair in zip(actual, wanted, strict=True):
        assert_same_but_for_summation(*pair)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed"])
@on_ranks(2)
def test_context_parallel_ranks_scale_as_one_device(recipe):
    plain, x, grad = SwiGLU(), torch.randn(2, 6, 32), torch.randn(2, 6, 32)
    x[:, -1] *= 30
    alone, model = converted(plain, recipe), converted(plain, recipe)
    convert_to_float8_training(model, context_parallel_group=dist.group.WORLD)

    def mine(tensor):
        return tensor.chunk(2, dim=1)[dist.get_rank()]

    expected, actual = step(alone, x, grad), step(model, mine(x), mine(grad))
    for part in actual[2:]:
        dist.all_reduce(part)
    for pair in zip(actual, [*map(mine, expected[:2]), *expected[2:]], strict=True):
        assert_same_but_for_summation(*pair)
    for each in (alone, model):
        sync_float8_amax_and_scale_history(each)
    torch.testing.assert_close(histories(model), histories(alone))


@on_ranks(2)
def test_under_ddp_each_rank_keeps_its_history_unless_it_is_given_a_group():
    model = converted(nn.Linear(4, 4), "delayed")
    wrapped, x = nn.parallel.DistributedDataParallel(model), torch.ones(2, 4) + dist.get_rank()
    for group in (None, dist.group.WORLD):
        step(wrapped, x)
        sync_float8_amax_and_scale_history(wrapped, group=group)
    assert histories(model)["input_amax_history"][:2].tolist() == [2, 1 + dist.get_rank()]


@on_ranks(4)
def test_all_histories_advance_in_one_all_reduce_and_only_once():
    delayed = CastConfig(ScalingType.DELAYED)
    config = Float8LinearConfig(delayed, None, delayed, None, delayed)
    plain, mesh = nn.Sequential(SwiGLU(), SwiGLU()), ranks.mesh(shard=2, tp=2)
    plain[1].requires_grad_(False)
    model, single = converted(plain, config), converted(plain, config)
    for block in model:
        fully_shard_float8(tensor_parallel(block, mesh["tp"], Replicate()), mesh=mesh["shard"])
    fully_shard_float8(model, mesh=mesh["shard"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(3):
        batches = torch.randn(2, 1, 5, 32)
        expected = [step(single, x) for x in batches][mesh["shard"].get_local_rank()]
        actual = step(model, batches[mesh["shard"].get_local_rank()])
        assert_same_but_for_summation(actual[0], expected[0])
        with Wire() as wire:
            optimizer.step()
            torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
            sync_float8_amax_and_scale_history(model)
        assert [call.kind for call in wire.calls] == ["all_reduce"]
        torch.testing.assert_close(histories(model), histories(single), rtol=1e-5, atol=0)
        with torch.no_grad():  # the second step's weights outgrow their delayed scale
            for parameter in (*model.parameters(), *single.parameters()):
                parameter.mul_(1.5)


@on_ranks(2)
def test_a_discarded_model_joins_no_all_reduce():
    model = fully_shard_float8(converted(mlp(4, 4), "delayed"), mesh=ranks.mesh())
    step(model, torch.randn(2, 4))
    del model
    if dist.get_rank() == 0:
        gc.collect()
    with Wire() as wire:
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    assert not wire.calls


@on_ranks(2)
def test_another_models_optimizer_leaves_the_histories_alone():
    model = fully_shard_float8(converted(nn.Linear(4, 4), "delayed"), mesh=ranks.mesh())
    own, foreign = (torch.optim.SGD(each.parameters()) for each in (model, nn.Linear(4, 4)))
    for amax in (2.0, 3.0):
        step(model, torch.full((2, 4), amax))
        with Wire() as wire:
            foreign.step()
    assert not wire.calls
    own.step()
    assert model.input_amax_history[:2].tolist() == [3, 0]


@on_ranks(2)
def test_one_rank_may_step_another_optimizer_beside_a_compiled_model():
    model = converted(nn.Linear(4, 4), "delayed")
    convert_to_float8_training(model, data_parallel_group=dist.group.WORLD)
    step(torch.compile(model, backend="eager", fullgraph=True), torch.ones(2, 4))
    sync_float8_amax_and_scale_history(model)
    with mock.patch.object(checks, "all_agree") as agree, Wire() as wire:
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    assert not agree.called
    assert not wire.calls


@on_ranks(2)
def test_an_optimizer_that_is_split_among_the_ranks_ends_the_step_on_all():
    model = converted(nn.Linear(4, 4, bias=False), "delayed")
    convert_to_float8_training(model, data_parallel_group=dist.group.WORLD)
    both = [model.weight, nn.Parameter(torch.ones(4, 4))]
    optimizer = ZeroRedundancyOptimizer(both, torch.optim.SGD, lr=0)
    for amax in (1.0, 2.0):
        step(model, torch.full((2, 4), amax * (1 + dist.get_rank())))
        optimizer.step()
    assert model.input_amax_history[:3].tolist() == [4, 2, 0]


@pytest.mark.parametrize("recipe", sampled(RECIPES, "delayed", "blockwise"))
@on_ranks(2, 4)
def test_two_pipeline_stages_equal_one_device(recipe):
    replicas = dist.get_world_size() // 2
    mesh = ranks.mesh(pp=2, shard=replicas)
    index, own = mesh["pp"].get_local_rank(), mesh["shard"].get_local_rank()
    plain = nn.Sequential(mlp(16, 160, 24), mlp(24, 8, 16))
    single, module = converted(plain, recipe), converted(plain, recipe)[index]
    if replicas > 1:
        fully_shard_float8(module, mesh=mesh["shard"])

    def loss(y, target):
        return (y * target).sum()

    stage = PipelineStage(module, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, 2, loss_fn=loss, scale_grads=False)
    optimizer = torch.optim.SGD(module.parameters(), lr=0)
    for step_index in range(4):
        xs, targets = torch.randn(2, replicas, 8, 16) * 2**step_index
        module.zero_grad(), single.zero_grad()
        schedule.step(xs[own]) if index == 0 else schedule.step(target=targets[own])
        for x, target in zip(xs.view(-1, 4, 16), targets.view(-1, 4, 16), strict=True):
            loss(single(x), target).backward()
        for ours, theirs in zip(module.parameters(), single[index].parameters(), strict=True):
            assert_same_but_for_summation(full(ours.grad), theirs.grad / replicas)
        optimizer.step()
        assert_identical(histories(module), histories(single[index]))


@on_ranks(2)
def test_ranks_that_ran_different_experts_reduce_the_same_histories():
    experts = nn.ModuleList(Float8Linear(4, 4, config="delayed") for _ in range(2))
    convert_to_float8_training(experts, data_parallel_group=dist.group.WORLD)
    step(experts[dist.get_rank()], torch.full((2, 4), 100.0 ** dist.get_rank()))
    torch.optim.SGD(experts.parameters()).step()
    assert [expert.input_amax_history[0] for expert in experts] == [1, 100]
