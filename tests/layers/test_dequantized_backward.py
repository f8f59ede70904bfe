"""`dequantize_for_backward`: a high-precision backward on the values that forward multiplied."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from fp8dist import Float8LinearConfig, ScalingType, freeze_in_float8, kernels
from fp8dist.config import load_recipe, recipe_file
from fp8dist.launch.job.record import is_same_recipe
from fp8dist.parallel_styles import fully_shard_float8
from tests import experts, fusable, ranks
from tests.helpers import (
    RECIPES,
    Recorder,
    SwiGLU,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    matmuls,
    saved_for_backward,
    step,
    tensor_parallel,
)
from tests.launch.layouts import Comparer
from tests.ranks import on_ranks

ON = {"dequantize_for_backward": True}


@pytest.mark.parametrize(
    "changes", [{}, {"force_recompute_fp8_weight_in_bwd": True}, {"reuse_weight_cast": True}]
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_gradients_are_those_of_the_rounded_operands(recipe, changes):
    plain, x, grad = nn.Linear(160, 136), torch.randn(24, 160), torch.randn(24, 136)
    with matmuls() as seen:
        y, dx, dw, db = step(converted(plain, recipe, **ON, **changes), x, grad)
    ((rounded_x, rounded_w),) = [map(kernels.dequantize, operands) for operands in seen]
    assert_identical(y, converted(plain, recipe)(x))
    assert_identical([dx, dw, db], [grad @ rounded_w, grad.T @ rounded_x, grad.sum(0)])


def test_backward_keeps_one_byte_a_value_and_takes_frozen_weights():
    layer, x = converted(nn.Linear(256, 256, False), "rowwise", **ON), torch.randn(512, 256)
    with saved_for_backward() as saved:
        _, dx, _ = step(layer, x)
    assert sum(saved.values()) < 1.02 * (x.numel() + layer.weight.numel())
    assert_identical(step(freeze_in_float8(layer.requires_grad_(False)), x)[1], dx)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_experts_equal_linear_layers(recipe):
    stack, inputs = experts.Experts(), experts.routed(40)
    ours, twin = (experts.float8(each, recipe, **ON) for each in (stack, experts.Linears(stack)))
    results = [experts.expert_step(each, *inputs) for each in (ours, twin)]
    for actual, expected in zip(*results, strict=True):
        assert_same_but_for_summation(actual, expected)
    for name, expected in twin.gradients().items():
        assert_same_but_for_summation(getattr(ours, name).grad, expected)


def test_fused_and_compiled_models_agree_with_eager_ones():
    block, x = fusable.Block(), torch.randn(2, 8, 64)
    config = dataclasses.replace(load_recipe("rowwise"), **ON)
    expected = fusable.gradients(eager := converted(block, config), x)
    # Fused norms and activations keep their own inputs in float8, under any recipe.
    fusable.assert_near(fusable.gradients(fusable.fused(block, config), x), expected, decibels=25)
    eager.compile(backend=Recorder().backend, fullgraph=True)
    fusable.assert_near(fusable.gradients(eager, x), expected, decibels=80)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@on_ranks(2)
def test_sharded_equals_one_device_and_forward_gathers_float8(recipe):
    alone = converted(SwiGLU(bias=False), recipe, **ON, round_scales_to_power_of_2=False)
    x, grad = torch.randn(2, 2, 6, 32)
    expected = step(alone, x, grad)
    own = lambda tensor: tensor.chunk(2, dim=1)[dist.get_rank()]  # noqa: E731
    for how in (fully_shard_float8, fully_shard, tensor_parallel):
        model = how(copy.deepcopy(alone), mesh=ranks.mesh())
        part = own if how is tensor_parallel else torch.clone
        with Wire() as wire:
            model(part(x))
        in_float8 = {call.dtype for call in wire.of("all_gather")} == {torch.uint8}
        assert in_float8 == (how is not fully_shard)
        wanted = [part(expected[0]), part(expected[1]), *expected[2:]]
        for actual, each in zip(step(model, part(x), part(grad)), wanted, strict=True):
            assert_same_but_for_summation(actual, each)


def test_the_recipe_shows_its_disabled_casts_and_earlier_recipes_resume():
    config = recipe_file.parse(Float8LinearConfig, "dequantize_for_backward: true", "recipe")
    assert config.cast_config_grad_output.scaling_type is ScalingType.DISABLED
    assert recipe_file.parse(Float8LinearConfig, config.to_yaml(), "recipe") == config
    today = load_recipe("rowwise").to_yaml()
    earlier = today.replace("dequantize_for_backward: false\n", "")
    assert earlier != today
    assert is_same_recipe(earlier, today)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "delayed"])
def test_a_fused_job_with_experts_takes_one_ranks_step(tmp_path_factory, recipe):
    path = tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    path.write_text(f"extends: {recipe}\ndequantize_for_backward: true\n")
    layout = "parallel.ep=2 parallel.tp=2"
    Comparer(tmp_path_factory).check(2, layout, f"float8.recipe={path}", "qwen2_moe")
