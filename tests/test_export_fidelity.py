"""An export is the model that was trained, however it was wrapped and whoever reads it."""

import copy
import json
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fp8dist import Float8Linear, convert_to_float8_training, export_model
from fp8dist.export import files, folder
from fp8dist.launch.export.command import export_run
from fp8dist.launch.model.hub import byte_tokenizer
from fp8dist.parallel_styles import fully_shard_float8
from tests import ranks
from tests.architectures import FAMILIES, TEXT, load, stored, tiny
from tests.ranks import on_ranks
from tests.test_released import RELEASED

TOKENS = torch.arange(3, 19).view(2, 8)
WIDE = {"hidden_size": 128, "head_dim": 32}
BY_EXPERT = ("mixtral", "qwen3_moe", "deepseek_v3")


def wide(family):
    """With sides that the fp8 format takes, and four experts."""
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 128)
    sizes = {k: v for k, v in (sizes | {"num_local_experts": 4}).items() if k in FAMILIES[family]}
    return tiny(family, **sizes | (WIDE | {"head_dim": 8} if family == "deepseek_v3" else WIDE))


def assert_exports_itself(model, out):
    before = copy.deepcopy(model.state_dict())
    export_model(model, out)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    ours, theirs = model(TOKENS).logits, load(out)(TOKENS).logits
    assert (ours - theirs).norm() < 0.02 * ours.norm()  # the weights are rounded to bf16


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=4, **{"target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:  # as if trained
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


ADAPTERS = pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["lm_head", "embed_tokens"]}),
        ("llama", {"modules_to_save": ["lm_head", "model.norm"]}),
        ("llama", {"trainable_token_indices": [3, 4]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=str,
)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@ADAPTERS
def test_adapters_are_merged_and_the_model_keeps_them(tmp_path, family, settings):
    base = tiny(family, tie_word_embeddings=True)
    untrained = base(TOKENS).logits
    model = with_lora(base, **settings)
    trained = model(TOKENS).logits
    assert (trained - untrained).norm() > 0.1 * trained.norm()
    assert_exports_itself(model, tmp_path / "merged")
    assert torch.equal(model(TOKENS).logits, trained)
    assert base.config.tie_word_embeddings
    with model.disable_adapter():
        assert_exports_itself(model, tmp_path / "disabled")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@ADAPTERS
def test_adapters_that_peft_has_merged_count_once_or_when_disabled_not(tmp_path, family, settings):
    model = with_lora(tiny(family, tie_word_embeddings=False), **settings)
    model.merge_adapter()
    assert_exports_itself(model, tmp_path / "merged")
    with model.disable_adapter():
        assert_exports_itself(model, tmp_path / "disabled")


@on_ranks(2)
def test_adapters_on_sharded_float8_layers_give_the_files_of_one_device(tmp_path):
    wanted = lambda _, name: name != "lm_head"  # noqa: E731
    base = convert_to_float8_training(tiny("llama"), config="delayed", module_filter_fn=wanted)
    model, alone = with_lora(base), tmp_path / f"alone{dist.get_rank()}"
    assert len(export_model(model, alone, format="compressed-tensors").cast_afresh) == 7
    fully_shard_float8(base.model.layers[0], mesh=ranks.mesh())
    fully_shard_float8(model, mesh=ranks.mesh())
    export_model(model, tmp_path / "sharded", format="compressed-tensors")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "sharded" / name).read_bytes() == (alone / name).read_bytes()


def test_an_adapter_that_no_weight_can_hold_is_refused(tmp_path):
    from peft import PromptTuningConfig, get_peft_model

    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="cannot merge prompt_encoder"):
        export_model(get_peft_model(tiny("llama"), config), tmp_path / "out")


def test_wrappers_leave_no_trace(tmp_path):
    model = convert_to_float8_training(tiny("llama"), config="rowwise")
    export_model(model, tmp_path / "plain", format="compressed-tensors")
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[0].mlp.up_proj = torch.compile(model.model.layers[0].mlp.up_proj)
    wrapped = torch.compile(nn.DataParallel(model))
    export_model(wrapped, tmp_path / "wrapped", format="compressed-tensors")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "wrapped" / name).read_bytes() == (
            tmp_path / "plain" / name
        ).read_bytes()


@pytest.mark.parametrize("config_ties", [True, False])
def test_the_head_is_tied_as_in_the_model(tmp_path, config_ties):
    model = tiny("llama", tie_word_embeddings=config_ties).bfloat16()
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = nn.Parameter(-embedding.detach()) if config_ties else embedding
    export_model(model, tmp_path)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    assert torch.equal(load(tmp_path).lm_head.weight, model.lm_head.weight.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.model.layers.pop(0), "q_proj.weight is missing.* and 6 more"),
        (lambda m: m.add_module("value", nn.Linear(32, 1)), "value.bias has no place"),
        (lambda m: setattr(m, "lm_head", nn.Linear(32, 9, False)), r"\[9, 32\], not \[256, 32\]"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tmp_path, change, message):
    change(model := tiny("llama"))
    with pytest.raises(ValueError, match=message):
        export_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "gpt_neox"])
def test_a_gpu_expects_float8_in_just_the_layers_that_have_it(tmp_path, family):
    """On a CPU transformers dequantizes instead, which would hide a wrong list."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    report = export_model(wide(family), tmp_path, format="fp8")
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = load(tmp_path)
    converted = [name for name, module in model.named_modules() if "FP8" in type(module).__name__]
    assert converted == report.cast_afresh
    assert any(name.endswith(".experts") for name in converted) == (family in BY_EXPERT)


@pytest.mark.sample
@pytest.mark.parametrize(
    ("recipe", "format"),
    [("blockwise", "fp8"), ("rowwise", "compressed-tensors"), ("tensorwise", "compressed-tensors")],
)
@pytest.mark.parametrize("family", BY_EXPERT)
def test_experts_load_with_the_values_that_training_multiplies_by(tmp_path, family, recipe, format):
    model = convert_to_float8_training(wide(family), config=recipe, experts=True)
    report = export_model(model, tmp_path, format=format)
    assert "model.layers.0.mlp.experts" in report.as_trained
    matrices = [v for k, v in stored(tmp_path).items() if ".experts." in k and k.endswith("weight")]
    assert [matrix.dtype for matrix in matrices] == [torch.float8_e4m3fn] * 4 * 3
    ours, loaded = (each.model.layers[0].mlp.experts for each in (model, load(tmp_path)))
    for name in ("gate_up_proj", "down_proj"):
        for trained, served in zip(getattr(ours, name), getattr(loaded, name), strict=True):
            assert_serves(served, trained, recipe)


@torch.no_grad()
def assert_serves(served, trained, recipe):
    layer = Float8Linear(*trained.shape[::-1], bias=False, config=recipe)
    layer.weight.copy_(trained)
    used = layer(torch.eye(layer.in_features)).T  # the identity casts exactly
    torch.testing.assert_close(served.float(), used, rtol=2**-7, atol=0)


def test_llama_4s_experts_become_the_linear_layers_that_compressed_tensors_takes(tmp_path):
    model = convert_to_float8_training(wide("llama4_text"), config="rowwise", experts=True)
    export_model(model, tmp_path, format="compressed-tensors")
    served = load(tmp_path).model.layers[0].feed_forward.experts[3].up_proj
    trained = model.model.layers[0].feed_forward.experts.gate_up_proj[3, :, 128:].T
    assert_serves(served.weight.float() * served.weight_scale, trained, "rowwise")


@pytest.mark.parametrize(
    ("family", "format"),
    [("granitemoe", "fp8"), ("gpt_oss", "compressed-tensors"), ("llama4_text", "fp8")],
)
def test_experts_that_the_hub_stores_as_stacks_stay_in_bf16(tmp_path, family, format):
    model = convert_to_float8_training(wide(family), config="rowwise", experts=True)
    report = export_model(model, tmp_path, format=format)
    (name,) = report.stacked
    assert "stacked experts" in str(report)
    served = load(tmp_path).get_submodule(name).down_proj
    assert torch.equal(served, model.get_submodule(name).down_proj.bfloat16().float())


def test_a_server_finds_the_experts_and_routers_left_out_under_the_hubs_names(tmp_path):
    from compressed_tensors.utils import match_name

    model = convert_to_float8_training(
        tiny("mixtral", num_hidden_layers=2),
        experts=True,
        module_filter_fn=lambda _, name: name != "model.layers.0.mlp.experts",
    )
    export_model(model, tmp_path, format="compressed-tensors")
    ignore = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    matrices = {k: v for k, v in stored(tmp_path).items() if k.endswith("weight") and v.ndim == 2}
    del matrices["model.embed_tokens.weight"]
    for key, tensor in matrices.items():
        is_ignored = any(match_name(key.removesuffix(".weight"), entry) for entry in ignore)
        assert is_ignored == (tensor.dtype == torch.bfloat16), key
    load(tmp_path)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
GEMMA3 = {"rope_theta": 5e5, "rope_local_base_freq": 2e4, "rope_scaling": LINEAR}


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": None}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
        ("gpt_neox", {"rotary_emb_base": 5e5, "rotary_pct": 0.5, "rope_scaling": LINEAR}),
        ("gemma3", GEMMA3),
        ("qwen3_moe", {"rope_theta": 5e5, "num_experts": 11}),
        ("phi3", {"rope_theta": 5e5, "rope_scaling": LONGROPE}),
    ],
)
def test_settings_are_also_where_transformers_4_reads_them(tmp_path, family, published):
    settings = copy.deepcopy(published)
    model = tiny(family, **({"text_config": TEXT | settings} if family == "gemma3" else settings))
    export_model(model, tmp_path, tokenizer=byte_tokenizer())
    config = json.loads((tmp_path / "config.json").read_text())
    assert published.items() <= config.get("text_config", config).items()
    assert config["torch_dtype"] == "bfloat16"
    reloaded = load(tmp_path).config.get_text_config()
    assert reloaded.rope_parameters == model.config.get_text_config().rope_parameters
    tokenizer = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_what_a_killed_export_left_is_removed_but_not_what_one_is_writing(tmp_path):
    model, out = nn.Linear(2, 2), tmp_path / "out[1]"
    for name in ("out[1].partial-0a1b2c", "out[1].partial-mine"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0").touch()
    with files.new_folder(out) as partial:
        with pytest.raises(ValueError, match="Another export is writing"):
            export_model(model, out)
        assert partial.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out[1]", "out[1].partial-mine"]


def test_a_terminated_export_leaves_nothing(tmp_path):
    terminate = lambda *_: os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    with mock.patch.object(folder, "write_weights", terminate), pytest.raises(SystemExit):
        export_run(RELEASED / "format-1" / "run", tmp_path / "out")
    assert not list(tmp_path.iterdir())
