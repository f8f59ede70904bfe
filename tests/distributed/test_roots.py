"""However a sharded model was built and is called, its weights' amaxes take one all-reduce."""

import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

from fp8dist import Float8Linear, Float8LinearConfig, precompute_float8_dynamic_scale_for_fsdp
from fp8dist.parallel_styles import fully_shard_float8
from tests import ranks
from tests.helpers import (
    SwiGLU,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    mlp,
    step,
    tensor_parallel,
)
from tests.ranks import on_ranks


def all_reduces(model, x):
    with Wire() as wire:
        step(model, x)
    return len(wire.of("all_reduce"))


@pytest.mark.parametrize("root_is_sharded", [False, True])
@on_ranks(2)
def test_layers_that_were_built_directly(root_is_sharded):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    model = nn.Sequential(*(Float8Linear(8, 8, config=config) for _ in range(6)))
    for module in [*model, model][: 6 + root_is_sharded]:
        fully_shard(module, mesh=ranks.mesh(), reshard_after_forward=True)
    assert all_reduces(model, torch.randn(2, 8)) == (1 if root_is_sharded else 6)
    precompute_float8_dynamic_scale_for_fsdp(model)
    assert all_reduces(model, torch.randn(2, 8)) == 1


@pytest.mark.parametrize("layout", ["fsdp", "fsdp_by_flag", "fsdp_layers_only", "tp"])
@on_ranks(2)
def test_a_submodule_called_as_the_root(layout):
    plain = nn.ModuleDict({"model": nn.Sequential(SwiGLU(), SwiGLU()), "head": nn.Linear(32, 8)})
    outer = converted(plain, "blockwise", enable_fsdp_float8_all_gather=layout == "fsdp_by_flag")
    shard = fully_shard if layout == "fsdp_by_flag" else fully_shard_float8
    for block in outer.model:
        if layout == "tp":
            tensor_parallel(block, ranks.mesh(), Replicate())
        else:
            shard(block, mesh=ranks.mesh())
    if layout in ("fsdp", "fsdp_by_flag"):
        shard(outer.model, mesh=ranks.mesh())
    x = torch.randn(2, 4, 32)
    with Wire() as wire:
        y = outer.model(x)
    assert_same_but_for_summation(y, converted(plain, "blockwise").model(x))
    activations = 2 if layout == "tp" else 0
    assert sum(call.dtype == torch.int32 for call in wire.calls) == 1 + activations


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "delayed"])
@on_ranks(4)
def test_a_second_model_on_an_equal_mesh(recipe):
    plain, x, results = SwiGLU(160, 576), torch.randn(2, 4, 160), []
    for _ in range(2):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
        model = tensor_parallel(
            converted(plain, recipe, reduce_amax_over_data_parallel=True), mesh["tp"]
        )
        fully_shard_float8(model, mesh=mesh["shard"])
        with Wire() as wire:
            results.append([step(model, x)])
            torch.optim.SGD(model.parameters()).step()
        results[-1].append(len(wire.calls))
    assert_identical(*results)


@on_ranks(2)
def test_neither_assigning_a_weight_nor_stepping_does_more_than_it_says():
    model = converted(mlp(4, 4, 4), "delayed")
    weight = nn.Parameter(distribute_tensor(model[0].weight.detach(), ranks.mesh()))
    with mock.patch.object(dist, "all_reduce") as all_reduce:
        model[0].weight = weight
    assert not all_reduce.called

    model = fully_shard_float8(converted(mlp(4, 4, 4), "delayed"), mesh=ranks.mesh())
    step(model, torch.randn(2, 4))
    gc.collect()  # the models of other tests
    with mock.patch.object(gc, "collect") as collect:
        torch.optim.SGD(model.parameters()).step()
    assert not collect.called


@pytest.mark.parametrize("change", ["step", "load"])
@on_ranks(2)
def test_a_part_that_fails_as_the_root_leaves_no_stale_scale(change):
    model, x = converted(nn.Sequential(SwiGLU(bias=False)), "tensorwise"), torch.randn(2, 4, 32)
    block = tensor_parallel(model[0], ranks.mesh(), Replicate())
    y = block.up(x)
    with block.down.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        block(x)
    if change == "load":
        model.load_state_dict({key: 4 * value for key, value in model.state_dict().items()})
    else:
        block.up.weight.grad = -3 * block.up.weight.detach()
        torch.optim.SGD([block.up.weight], lr=1).step()
    torch.testing.assert_close(block.up(x), 4 * y)


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
@on_ranks(2)
def test_a_weight_that_is_written_during_the_forward_gets_a_new_scale(layout):
    plain, x = nn.Sequential(nn.Tanh(), SwiGLU()), torch.randn(2, 4, 32)
    single, model = converted(plain, "tensorwise"), converted(plain, "tensorwise")
    if layout == "tp":
        tensor_parallel(model[1], ranks.mesh(), Replicate())
    for module in (model[1], model) if layout == "fsdp" else ():
        fully_shard_float8(module, mesh=ranks.mesh())

    def grow(weight, *_):
        with torch.no_grad():
            weight.mul_(4)

    for each in (single, model):
        each[0].register_forward_hook(functools.partial(grow, each[1].up.weight))
    for pair in zip(step(model, x), step(single, x), strict=True):
        assert_same_but_for_summation(*pair)
