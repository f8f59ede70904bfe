"""torchao as a peer: the same scales and bytes, and the same script."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torchao.float8
import torchao.quantization
from torch import nn
from torchao.float8 import float8_ops

import fp8dist
from tests.helpers import assert_identical, matmuls, mlp, relative_error, step

SHARED_RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", SHARED_RECIPES)
def test_all_matmuls_get_torchaos_scales_and_bytes(recipe, dtype):
    plain, x = nn.Sequential(nn.Linear(64, 48, dtype=dtype)), torch.randn(2, 16, 64, dtype=dtype)
    x[0, 3], x[1, 2, 5] = 0, 90
    config = fp8dist.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, requantize_for_backward=False)
    with matmuls() as ours:
        step(fp8dist.convert_to_float8_training(copy.deepcopy(plain), config=config), x)

    theirs, real = [], float8_ops.preprocess_addmm

    def record(a, b):
        theirs.append([(a._data, a._scale), (b._data.t(), b._scale.t())])
        return real(a, b)

    config = torchao.float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=True)
    with mock.patch.object(float8_ops, "preprocess_addmm", record):
        step(torchao.float8.convert_to_float8_training(plain, config=config), x)

    assert len(ours) == len(theirs) >= 2
    for our_pair, their_pair in zip(ours, theirs, strict=True):
        for q, (data, multiplier) in zip(our_pair, their_pair, strict=True):
            assert q.data.dtype == data.dtype
            assert_identical(q.data.view(torch.uint8), data.view(torch.uint8))
            assert_identical(q.scale.flatten(), multiplier.reciprocal().flatten())


def script(float8):
    """Uses torchao's training API, with `float8` standing for the import."""
    torch.manual_seed(0)
    model, cast = (
        mlp(32, 64, 16),
        float8.CastConfig(
            scaling_type=float8.ScalingType.DYNAMIC,
            scaling_granularity=float8.ScalingGranularity.TENSORWISE,
            target_dtype=torch.float8_e4m3fn,
        ),
    )
    float8.Float8LinearConfig.from_recipe_name(float8.Float8LinearRecipeName.ROWWISE)
    config = float8.Float8LinearConfig(
        cast_config_grad_output=cast,
        gemm_config_output=float8.Float8GemmConfig(use_fast_accum=False),
        enable_fsdp_float8_all_gather=True,
        force_recompute_fp8_weight_in_bwd=True,
        round_scales_to_power_of_2=True,
        pad_inner_dim=True,
        emulate=True,
    )
    float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda m, n: n != "2")
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(16, 32)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    return model(x)


def test_a_script_runs_once_its_import_is_changed():
    assert relative_error(script(fp8dist), script(torchao.float8)) < 1e-5


def test_the_configs_have_torchaos_fields_in_its_order():
    for name in ("CastConfig", "Float8GemmConfig", "Float8LinearConfig"):
        ours, theirs = (
            list(getattr(m, name).__dataclass_fields__) for m in (fp8dist, torchao.float8)
        )
        assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("name", "fix"), [("_auto_filter_for_recipe", "fp8dist bench"), ("FP8Granularity", "import it")]
)
def test_names_that_only_torchao_has_fail_with_the_fix(name, fix):
    with pytest.raises(ImportError, match=fix):
        exec(f"from fp8dist import {name}")


def test_quantizing_for_inference_after_training():
    model, x = mlp(32, 32, 32), torch.randn(4, 32)
    twin = fp8dist.convert_to_float8_training(copy.deepcopy(model), config="delayed")
    step(twin, x)
    for quantized in (model, twin):
        torchao.quantization.quantize_(quantized, torchao.quantization.Int8WeightOnlyConfig())
    assert_identical(twin(x), model(x))
    assert twin.state_dict().keys() == model.state_dict().keys()
    assert "torchao has quantized" in str(fp8dist.conversion_report(twin))
