"""The recipe `nvfp4` on one device. The tests that run every recipe cover the rest."""

import dataclasses
import warnings

import pytest
import torch
from torch import nn
from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from transformers import LlamaConfig, LlamaForCausalLM

from fp8dist import (
    CastConfig,
    Float8LinearConfig,
    ScalingGranularity,
    conversion_report,
    convert_to_float8_training,
    freeze_in_float8,
    kernels,
    to_float8,
)
from fp8dist.config import load_recipe, recipe_file
from fp8dist.kernels.cast.nvfp4.reference import NEGATED
from fp8dist.names import last_blocks
from tests.experts import Experts, float8, routed
from tests.helpers import (
    SwiGLU,
    assert_identical,
    converted,
    matmuls,
    relative_error,
    saved_for_backward,
    step,
)

NO_NOISE = """
cast_config_grad_output: {stochastic_rounding: false}
cast_config_grad_output_for_grad_weight: {stochastic_rounding: false}
"""
NO_ROTATION = """
cast_config_input_for_grad_weight: {hadamard_rotation: false}
cast_config_grad_output_for_grad_weight: {hadamard_rotation: false}
"""


def variant(text):
    return recipe_file.parse(Float8LinearConfig, f"extends: nvfp4\n{text}", "recipe.yaml")


def by_torchao(matrix, blocks_of=None):
    """Its bytes and both scales. `blocks_of` stands in for the amaxes of the blocks."""
    outer = per_tensor_amax_to_scale(matrix.abs().max())
    if blocks_of is None:
        scale, data = nvfp4_quantize(matrix.contiguous(), per_tensor_scale=outer)
        return data, scale.view(torch.uint8), outer
    # On a CPU it has only blocks of 1×16. So each half of a block is cast beside the tile's amax.
    halves = matrix.reshape(len(matrix), -1, 8)
    amaxes = blocks_of.repeat_interleave(16, 0).repeat_interleave(2, 1)[..., None].expand_as(halves)
    scale, data = nvfp4_quantize(torch.cat([halves, amaxes], 2).flatten(1), per_tensor_scale=outer)
    return data.unflatten(1, (-1, 8))[..., :4].flatten(1), scale.view(torch.uint8)[::16, ::2], outer


def test_all_six_operands_have_torchaos_bytes_where_the_recipes_coincide():
    recipe = variant(NO_NOISE + "cast_config_weight: {round_scales_to_power_of_2: false}")
    layer = converted(nn.Linear(64, 48, dtype=torch.bfloat16), recipe)
    x, g = torch.randn(96, 64).bfloat16(), torch.randn(96, 48).bfloat16()
    x[3], x[40, 5] = 0, 90
    with matmuls() as seen:
        step(layer, x, g)

    signs = tuple(1 - 2 * (NEGATED >> at & 1) for at in range(16))
    rotation, weight = get_rht_matrix(signs, "cpu", torch.bfloat16, 16), layer.weight.detach()
    tiles = weight.view(3, 16, 4, 16).abs().amax((1, 3))

    def rotated(matrix):
        return (matrix.t().reshape(-1, 16) @ rotation).view(matrix.shape[::-1])

    theirs = [
        (by_torchao(x), by_torchao(weight, tiles)),
        (by_torchao(g), by_torchao(weight.t(), tiles.t())),
        (by_torchao(rotated(g)), by_torchao(rotated(x))),
    ]
    ours = [[(q.data, q.scale.view(torch.uint8), q.outer.squeeze()) for q in two] for two in seen]
    assert_identical(ours, theirs)


@pytest.mark.parametrize("shape", [(150,), (70, 151), (2, 35, 150), (2, 5, 7, 160)])
def test_results_are_four_bits_close_to_nn_linear(shape):
    plain, x = nn.Linear(shape[-1], 141), torch.randn(shape)
    with matmuls() as seen:
        actual = step(converted(plain, "nvfp4"), x)
    expected = step(plain, x)
    assert [q.dtype for pair in seen for q in pair] == [torch.float4_e2m1fn_x2] * 6
    assert all(0.05 < relative_error(actual[at], expected[at]) < 0.25 for at in range(2))
    assert relative_error(actual[2], expected[2]) < 0.25
    torch.testing.assert_close(actual[3], expected[3])
    assert_identical(kernels.dequantize(seen[0][1]), kernels.dequantize(seen[1][1]).t())


def test_a_ragged_shape_equals_one_that_is_padded_with_zeros():
    small, large = nn.Linear(37, 21, bias=False), nn.Linear(48, 32, bias=False)
    x, g = torch.zeros(32, 48), torch.zeros(32, 32)
    x[:19, :37], g[:19, :21] = torch.randn(19, 37), torch.randn(19, 21)
    large.weight.data.zero_()[:21, :37] = small.weight.data
    actual = step(converted(small, "nvfp4"), x[:19, :37], g[:19, :21])
    for ours, padded in zip(actual, step(converted(large, "nvfp4"), x, g), strict=True):
        torch.testing.assert_close(ours, padded[: len(ours), : ours.shape[1]])


def test_the_noise_keeps_gradients_that_nearest_rounding_loses():
    plain, x = nn.Linear(16, 16, bias=False), torch.randn(4096, 16)
    nn.init.eye_(plain.weight)
    g = torch.full((4096, 16), 0.02)  # under half of the least step, beside a 1
    g[:, 0] = 1
    with_noise, without = (step(converted(plain, r), x, g)[1] for r in ("nvfp4", variant(NO_NOISE)))
    assert not without[:, 1:].any()
    assert (with_noise[:, 1:].mean() / with_noise[:, 0].mean()).item() == pytest.approx(0.02, 0.03)


def test_the_noise_is_new_for_each_batch_and_needs_no_state():
    layer, x, g = converted(nn.Linear(32, 32), "nvfp4"), torch.randn(256, 32), torch.randn(256, 32)
    first = step(layer, x, g)
    assert_identical(step(layer, x, g * 1024)[1:], [each * 1024 for each in first[1:]])
    assert layer.state_dict().keys() == {"weight", "bias"}

    def operand(factor):
        with matmuls() as seen:
            step(layer, x, g * factor)
        return kernels.dequantize(seen[1][0]) / factor

    mean = torch.stack([operand(1 + at / 64) for at in range(64)]).mean(0)
    assert relative_error(mean, g) < relative_error(operand(1), g) / 5


def test_backward_keeps_four_and_a_half_bits_of_each_input():
    layer, x = converted(nn.Linear(256, 8), "nvfp4"), torch.randn(1024, 256)
    with saved_for_backward() as saved:
        layer(x)
    assert 0.5625 <= sum(saved.values()) / x.numel() <= 0.57
    plain, (x, choices, weights, _) = Experts(2, 256, 128), routed(4096, 2, 256, k=1)
    plain._apply_gate = lambda hidden: hidden[:, :128]
    experts = float8(plain, "nvfp4", force_recompute_fp8_weight_in_bwd=True)
    with saved_for_backward() as saved:
        experts(x, choices, weights)
    for parameter in experts.parameters():
        saved.pop(parameter.data_ptr(), None)
    assert 0.5625 <= sum(saved.values()) / (4096 * (256 + 128)) <= 0.66


def test_a_weight_that_is_frozen_as_its_cast_computes_what_it_did():
    layer, x = converted(nn.Linear(70, 41).requires_grad_(False), "nvfp4"), torch.randn(9, 70)
    expected = step(layer, x)
    freeze_in_float8(freeze_in_float8(layer))
    assert layer.weight._data.nbytes == 41 * 35
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_identical(step(layer, x), expected)
    with pytest.raises(ValueError, match="would round them a second time"):
        freeze_in_float8(layer, format="nvfp4")


def test_an_input_in_float8_is_used_as_it_is():
    plain, x = nn.Linear(32, 8), torch.randn(6, 32)
    with pytest.warns(UserWarning, match="arrives as e4m3 .* asks for e2m1"):
        assert relative_error(converted(plain, "nvfp4")(to_float8(x)), plain(x)) < 0.2
    with pytest.raises(ValueError, match="Only layers cast to NVFP4"):
        to_float8(x, CastConfig(scaling_granularity=ScalingGranularity.NVFP4))


@pytest.mark.parametrize(
    "text",
    [
        NO_ROTATION,
        "cast_config_weight: {scaling_granularity: nvfp4}",
        "dequantize_for_backward: true",
        "cast_config_input_for_grad_weight: {scaling_type: disabled}\n"
        "cast_config_grad_output_for_grad_weight: {scaling_type: disabled}",
        "cast_config_input: &mx {scaling_granularity: mx, target_dtype: e4m3}\n"
        "cast_config_weight: *mx\n"
        "cast_config_weight_for_grad_input: {scaling_granularity: nvfp4, target_dtype: e2m1}",
    ],
)
def test_recipes_of_ones_own(text):
    plain, x, recipe = nn.Linear(70, 41), torch.randn(2, 9, 70), variant(text)
    assert max(map(relative_error, step(converted(plain, recipe), x), step(plain, x))) < 0.25
    assert recipe_file.parse(Float8LinearConfig, recipe.to_yaml(), "again") == recipe
    assert ("are nvfp4" in str(conversion_report(converted(plain, recipe)))) == ("mx" not in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cast_config_input: {target_dtype: e4m3}", "go together"),
        ("cast_config_input: {scaling_granularity: mx}", "go together"),
        ("cast_config_input: {scaling_granularity: mx, target_dtype: e4m3}", "both to NVFP4"),
        ("cast_config_input: {scaling_type: delayed}", "has one scale for the tensor"),
        ("cast_config_input: {scaling_granularity: nvfp4_2d}", "which is for weights"),
        ("cast_config_weight: {stochastic_rounding: true}", "which is for gradients"),
        (
            "cast_config_grad_output: {scaling_granularity: mx, target_dtype: e4m3}",
            "casts to NVFP4",
        ),
        ("cast_config_input_for_grad_weight: {hadamard_rotation: false}", "for both, or for n"),
        (
            "cast_config_input: &r {hadamard_rotation: true}\ncast_config_weight: *r",
            "which is for the operands of dW",
        ),
        ("requantize_for_backward: true", "twice"),
        ("layers: {a: {high_precision_tail: 0.5}}", "Set it outside"),
        ("high_precision_tail: 4", "a share of the blocks"),
        ("high_precision_tail: 15%", "a share of the blocks"),
    ],
)
def test_recipes_that_cannot_work_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        variant(text)


def left_out(model, recipe):
    layers = conversion_report(convert_to_float8_training(model, config=recipe)).layers
    return {layer.name: layer.notes[0] for layer in layers if layer.recipe is None}


def test_the_last_blocks_and_the_head_stay_in_high_precision():
    with torch.device("meta"):
        left = left_out(LlamaForCausalLM(LlamaConfig(num_hidden_layers=32)), "nvfp4")
    assert len(left) == 5 * 7 + 1
    assert {name.split(".")[2] for name in left.keys() - {"lm_head"}} == {*map(str, range(27, 32))}
    assert all("high_precision_tail" in reason for reason in left.values())


def test_a_pattern_overrules_the_tail_and_brings_none():
    def blocks():
        return nn.Sequential(*(SwiGLU() for _ in range(3)))

    assert not left_out(blocks(), dataclasses.replace(load_recipe("nvfp4"), high_precision_tail=0))
    assert left_out(blocks(), variant("layers: {2.up: mxfp8}")).keys() == {"2.gate", "2.down"}
    mixed = dataclasses.replace(load_recipe("rowwise"), layers=(("*.up", load_recipe("nvfp4")),))
    assert not left_out(blocks(), mixed)
    with pytest.warns(UserWarning, match="Convert the whole model at once"):
        assert not left_out(blocks()[2], "nvfp4")


@pytest.mark.parametrize(
    ("names", "last"),
    [
        ("0 2 4", ""),
        ("layers.0.q head", ""),
        ("layers.0.q layers.1.q", "layers.1.q"),
        ("layers.9.q layers.10._orig_mod.q", "layers.10._orig_mod.q"),
        ("1.0.q 1.1.q 2", "1.1.q 2"),
        ("eyes.0.q eyes.1.q between text.0.q text.1.q", "eyes.1.q between text.1.q"),
        ("h.0.mlp.0.w h.0.mlp.1.w h.1.mlp.0.w h.1.mlp.1.w", "h.1.mlp.0.w h.1.mlp.1.w"),
        ("0.h.0.q 0.h.1.q 0.h.2.q 1.fc", "0.h.2.q 1.fc"),
        ("0.stem 1.0.q 1.1.q 1.2.q", "0.stem 1.2.q"),
        ("block0.q block1.q block2.q heads.0.fc heads.1.fc", "block2.q heads.1.fc"),
        ("a.q b.q c.q heads.0.fc heads.1.fc", ""),
        ("h.0.ssm h.1.q h.2.ssm h.3.q", "h.3.q"),
        ("experts.0.w experts.1.w gate", ""),
        (" ".join(f"h.{at}.q" for at in range(20)), "h.17.q h.18.q h.19.q"),
    ],
)
def test_which_blocks_are_last(names, last):
    assert last_blocks(names.split(), 0.15) == set(last.split())
