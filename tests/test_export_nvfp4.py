"""Exports in NVFP4, as transformers and compressed-tensors read them."""

from dataclasses import replace

import peft
import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import (
    convert_to_float8_training,
    export_model,
    freeze_in_float8,
    kernels,
    serving_weights,
)
from fp8dist.config import named_recipe
from fp8dist.export.fused import first_of_fused
from fp8dist.kernels import Quantized
from fp8dist.kernels.packing import Packing
from fp8dist.parallel_styles import fully_shard_float8, transformers_plan
from tests import ranks
from tests.architectures import load, stored, tiny
from tests.distributed.test_frozen_nvfp4 import frozen
from tests.helpers import assert_identical, matmuls, mlp, relative_error, sampled

TOKENS = torch.arange(40, 64).view(2, 12)


def in_nvfp4(model):
    return frozen(model, module_filter_fn=lambda _, name: name != "lm_head")


def in_training(model, recipe="nvfp4"):
    for layer in model.model.layers:  # for other outer scales than q's and gate's
        for name, factor in {"self_attn.k_proj": 5, "mlp.up_proj": 0.01}.items():
            layer.get_submodule(name).weight.data *= factor
    return convert_to_float8_training(model, config=recipe)


def trained_and_frozen(model):
    return freeze_in_float8(in_training(model).requires_grad_(False))


def forward_weights(model):
    """The weight that each four-bit layer multiplies by, in the order of the layers."""
    with torch.no_grad(), matmuls() as seen:
        model(TOKENS)
    return [kernels.dequantize(weight) for _, weight in seen]


def values(tensors, layer):
    data, scale, outer = (
        tensors[f"{layer}.weight_{p}"] for p in ("packed", "scale", "global_scale")
    )
    q = Quantized(data, scale, (1, 16), (0, 0), outer=1 / outer, packing=Packing(1))
    return kernels.dequantize(q)


@pytest.mark.parametrize(
    "family", sampled(["llama", "phi3", "granitemoe", "llama4_text", "gpt_oss"], "llama")
)
def test_transformers_loads_the_values_that_trained(family, tmp_path):
    plain = tiny(family).bfloat16().float()
    for layer in plain.model.layers if family == "llama" else ():
        layer.self_attn.k_proj.weight.data *= 5  # for another outer scale than q's
    model = in_nvfp4(plain).eval()
    report = export_model(model, tmp_path / "out", format="nvfp4")
    assert report.as_trained
    assert not report.cast_afresh
    assert bool(report.stacked) == (family not in ("llama", "phi3"))
    tensors, scales = stored(tmp_path / "out"), {}
    for key in (key for key in tensors if key.endswith("global_scale")):
        layer = key.rpartition(".")[0]
        assert scales.setdefault(first_of_fused(layer), tensors[key]) == tensors[key]
    if family == "llama":
        down = "model.layers.0.mlp.down_proj"
        assert_identical(tensors[f"{down}.weight_packed"], model.get_submodule(down).weight._data)
    loaded = load(tmp_path / "out").bfloat16()
    logits = loaded(TOKENS).logits  # which decompresses it
    assert relative_error(logits, model.bfloat16()(TOKENS).logits) < 2**-6
    for name in report.as_trained:
        assert_identical(loaded.get_submodule(name).weight, model.get_submodule(name).weight * 1)


@pytest.mark.parametrize("prepare", [in_training, trained_and_frozen])
def test_the_recipe_is_exported_with_the_weights_of_forward(prepare, tmp_path):
    model = prepare(tiny("llama", num_hidden_layers=2, intermediate_size=48, head_dim=12))
    report = export_model(model, tmp_path, format="nvfp4")
    tensors, used = stored(tmp_path), forward_weights(model)
    assert len(report.as_trained) == 7
    assert all(name.startswith("model.layers.0.") for name in report.as_trained)
    assert len(report.high_precision) == 7 + 1
    assert_identical([values(tensors, name) for name in report.as_trained], used)
    scales = [tensors[f"{name}.weight_global_scale"].item() for name in report.as_trained]
    assert scales[0] == scales[1] == scales[2] != scales[4] == scales[5]
    loaded = load(tmp_path).bfloat16()
    loaded(TOKENS)  # which decompresses it
    assert_identical([loaded.get_submodule(n).weight.float() for n in report.as_trained], used)
    for name in report.high_precision:
        assert_identical(tensors[f"{name}.weight"], model.get_submodule(name).weight.bfloat16())


@ranks.on_ranks(2)
def test_a_weight_that_fsdp_gathers_in_bf16_is_cast_from_that():
    for how in (fully_shard, fully_shard_float8):
        model = in_training(tiny("llama", num_hidden_layers=2, intermediate_size=48))
        how(model, mesh=ranks.mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        tensors = dict(weights := serving_weights(model, format="nvfp4"))
        exported = [values(tensors, name) for name in weights.report.as_trained]
        assert_identical(exported, forward_weights(model))


def test_other_formats_take_the_master_weights_of_the_recipe():
    plain = tiny("llama", num_hidden_layers=2)
    expected = dict(serving_weights(plain, format="compressed-tensors"))
    model = convert_to_float8_training(plain, config="nvfp4")
    with pytest.warns(UserWarning, match="other values than training does in 7"):
        tensors = dict(weights := serving_weights(model, format="compressed-tensors"))
    assert (len(weights.report.cast_afresh), weights.report.as_trained) == (7, [])
    for key in (f"{name}.weight" for name in weights.report.cast_afresh):
        assert_identical(tensors[key], expected[key])


def test_a_set_whose_layers_have_other_casts_still_shares_its_global_scale():
    recipe = named_recipe("nvfp4")
    free = replace(recipe.cast_config_weight, round_scales_to_power_of_2=False)
    other = replace(recipe, cast_config_weight=free, cast_config_weight_for_grad_input=free)
    recipe = replace(recipe, layers={"*.0.self_attn.q_proj": other})
    model = in_training(tiny("llama", num_hidden_layers=2), recipe)
    with pytest.warns(UserWarning, match="other values than training does in 1"):
        tensors = dict(weights := serving_weights(model, format="nvfp4"))
    q, k, v = (f"model.layers.0.self_attn.{name}_proj" for name in "qkv")
    assert weights.report.cast_afresh == [q]
    assert len({tensors[f"{name}.weight_global_scale"].item() for name in (q, k, v)}) == 1
    assert_identical([values(tensors, k), values(tensors, v)], forward_weights(model)[1:3])


def test_layers_that_a_run_kept_in_float8_are_not_rounded_to_four_bits():
    recipe = replace(named_recipe("nvfp4"), layers={"model.layers.1": named_recipe("mxfp8")})
    model = in_training(tiny("llama", num_hidden_layers=2), recipe)
    with pytest.warns(UserWarning, match="other values than training does in 7"):
        report = serving_weights(model, format="nvfp4").report
    assert (len(report.as_trained), report.cast_afresh, len(report.high_precision)) == (7, [], 8)


@ranks.on_ranks(2)
def test_adapters_merge_into_the_rounded_base_whether_or_not_it_is_frozen():
    def merged(prepare):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(in_training(tiny("llama", num_hidden_layers=2)), config)
        return dict(serving_weights(prepare(model), format="float32"))

    expected = merged(freeze_in_float8)
    assert_identical(merged(lambda model: model), expected)
    assert_identical(merged(lambda model: fully_shard_float8(model, mesh=ranks.mesh())), expected)


def test_other_weights_are_cast_afresh_or_left(tmp_path):
    model = tiny("llama", intermediate_size=40)
    weights = serving_weights(model, format="nvfp4")
    tensors, name = dict(weights), "model.layers.0.mlp.up_proj"
    assert 0.05 < relative_error(values(tensors, name), model.get_submodule(name).weight) < 0.1
    assert "no multiple of 16 (model.layers.0.mlp.down_proj" in str(weights.report)
    assert "model.layers.0.mlp.down_proj" in weights.quantization_config["ignore"]
    with pytest.raises(ValueError, match="multiples of 16"):
        export_model(mlp(8, 8, 8), tmp_path / "out", format="nvfp4")
    model.get_submodule(name).weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="holds NaN or inf"):
        export_model(model, tmp_path / "out", format="nvfp4")


def test_rows_that_are_reordered_for_servers_are_packed_once():
    model = tiny("deepseek_v3", rope_interleave=False, first_k_dense_replace=9)
    tensors, exact = (dict(serving_weights(model, format=each)) for each in ("nvfp4", "float32"))
    for name in ("q_b_proj", "kv_a_proj_with_mqa"):
        layer = f"model.layers.0.self_attn.{name}"
        assert relative_error(values(tensors, layer), exact[f"{layer}.weight"]) < 0.1


def test_experts_that_transformers_would_misread_are_refused(tmp_path):
    with pytest.raises(ValueError, match="drops the global scales of experts"):
        export_model(tiny("mixtral"), tmp_path / "out", format="nvfp4")


@pytest.mark.parametrize("prepare", [in_nvfp4, in_training])
def test_the_report_tells_if_a_shared_scale_has_changed_the_values(prepare):
    plain = tiny("llama", num_hidden_layers=2)
    plain.model.layers[0].mlp.up_proj.weight.data *= 1e8
    weights = serving_weights(prepare(plain), format="nvfp4")
    with pytest.warns(UserWarning, match="gate_proj, which the export's global scale cannot hold"):
        dict(weights)
    assert weights.report.cast_afresh == ["model.layers.0.mlp.gate_proj"]


def test_an_adapter_is_served_beside_its_base_and_not_rounded_into_it(tmp_path):
    base = in_nvfp4(tiny("llama"))
    expected = dict(serving_weights(base, format="nvfp4"))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    with pytest.raises(ValueError, match="of the adapters' change away"):
        export_model(model, tmp_path / "out", format="nvfp4")
    with model.disable_adapter():
        export_model(model, tmp_path / "out", format="nvfp4")
    assert_identical(stored(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    "prepare", [in_nvfp4, in_training, trained_and_frozen, torch.nn.Module.eval]
)
@ranks.on_ranks(4)
def test_shards_give_one_devices_bytes(prepare):
    mesh = ranks.mesh(dp=2, tp=2)
    model = prepare(tiny("llama", num_hidden_layers=2, intermediate_size=48))
    expected = dict(serving_weights(model, format="nvfp4"))
    parallelize_module(model, mesh["tp"], transformers_plan(model))
    fully_shard_float8(model, mesh=mesh["dp"])
    assert_identical(dict(serving_weights(model, format="nvfp4")), expected)
