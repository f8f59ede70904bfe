"""Configs, and their way to YAML and back."""

import dataclasses

import pytest
import torch

from fp8dist import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    ScalingGranularity,
    ScalingType,
)
from fp8dist.config import load_recipe, recipe_file
from tests.helpers import RECIPES

AXISWISE = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "recipe.yaml").write_bytes(text.encode())
        return load_recipe(tmp_path / "recipe.yaml")

    return load_text


def test_each_name_has_one_file():
    assert sorted(path.stem for path in recipe_file._FOLDER.glob("*.yaml")) == sorted(RECIPES)
    assert load_recipe("tensorwise") == Float8LinearConfig()
    assert load_recipe("RowWise") == load_recipe(Float8LinearRecipeName.ROWWISE)
    with pytest.raises(ValueError, match="Did you mean 'rowwise'"):
        Float8LinearConfig.from_recipe_name("rowise")


def test_default_dtypes_show():
    config = Float8LinearConfig(cast_config_weight=CastConfig(target_dtype=torch.float8_e4m3fnuz))
    assert config.cast_config_input.short_str() == "dyn_ten_e4m3"
    assert config.cast_config_grad_output_for_grad_weight.short_str() == "dyn_ten_e5m2"
    assert config.cast_config_weight_for_grad_input.short_str() == "dyn_ten_e4m3fnuz"


def test_configs_survive_yaml(load):
    custom = Float8LinearConfig(
        cast_config_input=CastConfig(ScalingType.STATIC, static_scale=1e-5),
        cast_config_input_for_grad_weight=CastConfig(ScalingType.DELAYED),
        cast_config_weight=CastConfig(target_dtype=torch.float8_e5m2fnuz),
        cast_config_weight_for_grad_input=dataclasses.replace(AXISWISE),
        gemm_config_grad_input=Float8GemmConfig(True),
        amax_compute_algo="most_recent",
        layers={"*.down": load_recipe("rowwise_with_gw_hp"), "0": None},
    )
    for config in (*map(load_recipe, RECIPES), custom):
        assert load(config.to_yaml()) == config
        hash(config)


def test_a_file_extends_a_recipe_and_overrides_layers(load):
    config = load(
        "\ufeffextends: Rowwise\r\n"
        "cast_config_grad_output: {target_dtype: E5M2}\r\n"
        "layers:\r\n"
        "  lm_head: none\r\n"
        "  '*.down_proj': blockwise\r\n"
        "  '*.o_proj': {extends: delayed, amax_history_len: 1_6}\r\n"
    )
    assert config.cast_config_grad_output_for_grad_weight.short_str() == "dyn_axs_e5m2"
    assert config.requantize_for_backward
    assert dict(config.layers) == {
        "lm_head": None,
        "*.down_proj": load_recipe("blockwise"),
        "*.o_proj": dataclasses.replace(load_recipe("delayed"), amax_history_len=16),
    }


def test_a_layer_name_that_looks_like_a_number_stays_as_typed(load):
    assert dict(load("layers:\n  1.10: none\n  1.1: none").layers) == {"1.10": None, "1.1": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: Expected 'key: value'"),
        ("extends: rowwise\nemulat: true", ":2: Unknown key 'emulat'. Did you mean 'emulate'"),
        ("emulate: true\nextends: row", ":2: Unknown recipe 'row'"),
        ("emulate: true\nemulate: false", ":2: 'emulate' is already set"),
        ("amax_margin: 1\nemulate: maybe", ":2: emulate must be of type bool"),
        ("cast_config_input:\n  target_dtype: e4m4", ":2: Unknown target_dtype 'e4m4'"),
        ("cast_config_input:\n  scaling_type: static", ":2: Set static_scale"),
        ("layers:\n  a: none\n  b: mxfp9", ":3: Unknown recipe 'mxfp9'"),
        ("layers: [a]", ":1: layers must map"),
        ("emulate: !!python/object/apply:os.getpid []", ":1: could not determine a constructor"),
    ],
)
def test_a_bad_file_gets_its_line(load, text, message):
    with pytest.raises(ValueError, match=f"recipe.yaml{message}"):
        load(text)


@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (lambda: CastConfig(ScalingType.STATIC), "static_scale.*scaling_type"),
        (lambda: CastConfig(static_scale=2), "static_scale.*scaling_type"),
        (lambda: CastConfig(ScalingType.STATIC, static_scale=torch.nan), "static_scale"),
        (lambda: CastConfig("dynamic"), "scaling_type"),
        (lambda: CastConfig(target_dtype=torch.int8), "target_dtype"),
        (
            lambda: CastConfig(ScalingType.DELAYED, ScalingGranularity.MX),
            "scaling_type.*scaling_granularity",
        ),
        (
            lambda: Float8LinearConfig(cast_config_input=CastConfig(ScalingType.DISABLED)),
            "cast_config_input and cast_config_weight",
        ),
        (
            lambda: Float8LinearConfig(CastConfig(target_dtype=torch.float8_e5m2)),
            "grad_output_for_grad_weight and cast_config_input_for_grad_weight.*e5m2",
        ),
        (
            lambda: Float8LinearConfig(AXISWISE, requantize_for_backward=True),
            "requantize_for_backward.*round_scales_to_power_of_2",
        ),
        (lambda: Float8LinearConfig(amax_history_len=0), "amax_history_len"),
        (lambda: Float8LinearConfig(amax_compute_algo="mean"), "amax_compute_algo"),
        (
            lambda: Float8LinearConfig(
                reuse_weight_cast=True, force_recompute_fp8_weight_in_bwd=True
            ),
            "reuse_weight_cast.*force_recompute",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(build, fields):
    with pytest.raises(ValueError, match=fields):
        build()
