"""Checkpoints as the hub has them: renamed, with separate experts, multimodal or quantized."""

import json
from itertools import pairwise
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from fp8dist import convert_to_float8_training, export_model
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import Job, JobError, record
from fp8dist.launch.model import hub
from fp8dist.launch.model import stored as stored_tensors
from fp8dist.launch.model.build import build_model, constructor
from fp8dist.layers import Float8Layer
from tests.architectures import FAMILIES, load, stored, tiny
from tests.launch.jobs import refusal, train
from tests.launch.test_models import ONE_STEP, edit_config, edit_weights, first_loss, job
from tests.test_released import RELEASED

__all__ = ["job"]
EXHAUSTIVE = pytest.mark.exhaustive


def read_in_slices(folder):
    """Each tensor as a job reads it, from four uneven pieces."""
    job = Job(output_dir="unused", model={"name": str(folder)})
    with torch.device("meta"):
        model = constructor(job)()

    def halves(source, dim, region=()):
        if dim == len(source.shape):
            return source[region].float()
        size = source.shape[dim]
        cuts = [0, size // 3 + 1, size] if dim < 2 and size > 2 else [0, size]
        parts = (slice(*pair) for pair in pairwise(cuts))
        return torch.cat([halves(source, dim + 1, (*region, part)) for part in parts], dim)

    files = stored_tensors.open_checkpoint(job)
    return {k: halves(v, 0) for k, v in stored_tensors.for_model(job, model, files).items()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "family",
    [
        *("gpt_neox", "mixtral", "deepseek_v3", "gemma3", "qwen3_5"),
        *(pytest.param(f, marks=EXHAUSTIVE) for f in ("qwen3_moe", "granitemoe", "gpt_oss")),
    ],
)
def test_a_job_starts_from_it_and_exports_the_same_keys(job, tmp_path, family):
    saved, run, out = tmp_path / "saved", tmp_path / "run", tmp_path / "out"
    tiny(family).save_pretrained(saved, max_shard_size="50KB")
    (saved / "preprocessor_config.json").write_text("{}")
    overrides = (*ONE_STEP, "optimizer.lr=1e-30")
    (record,) = train(2, job, run, *overrides)
    expected = first_loss(load(saved), job, *overrides, f"output_dir={run}")
    assert record["loss"] == pytest.approx(expected, rel=1e-5)

    source = stored(saved)  # with Qwen3.5's vision tower, which a job does not build
    saved.rename(tmp_path / "gone")
    export_run(run, out)
    exported = stored(out)
    rounded = {key: tensor.to(exported[key].dtype) for key, tensor in source.items()}
    torch.testing.assert_close(exported, rounded, rtol=0, atol=1e-20)
    # DeepSeek's router balances by a bias whose steps are too small for bf16.
    assert all(v.dtype == torch.float32 for k, v in exported.items() if "e_score" in k)
    load(out)
    assert (out / "preprocessor_config.json").exists() == (family in ("gemma3", "qwen3_5"))
    configs = (json.loads((each / "config.json").read_text()) for each in (out, tmp_path / "gone"))
    assert len({(config["model_type"], *config["architectures"]) for config in configs}) == 1


def test_a_vision_tower_stays_out_of_float8_and_keeps_its_published_keys(job, tmp_path):
    saved, run = tmp_path / "saved", tmp_path / "run"
    tiny("gemma3").save_pretrained(saved)
    tower = ("vision_tower.", "vision_tower.vision_model.")
    edit_weights(lambda old: {k.replace(*tower): v for k, v in old.items()})(saved)
    overrides = (*ONE_STEP, "float8.recipe=rowwise", "parallel.tp=2")
    assert "Turn sequence_parallel off" in refusal(2, job, run, *overrides)
    train(2, job, run, *overrides, "parallel.sequence_parallel=false")
    keys = set(stored(saved))
    (saved / "model.safetensors").unlink()  # a resume does not read it again
    train(2, job, run, *overrides, "parallel.tp=1", "train.steps=2")
    report = export_run(run, tmp_path / "out", format="compressed-tensors")
    assert len(report.as_trained) == 7
    assert all("language_model" in name for name in report.as_trained)
    assert {key for key in stored(tmp_path / "out") if not key.endswith("_scale")} == keys
    load(tmp_path / "out")


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_settings_reach_the_language_model_and_leave_the_rest_as_published(tmp_path, family):
    from transformers import AutoConfig

    text = FAMILIES[family].get("text_config", FAMILIES[family]) | {"rope_theta": 5e5}
    settings = text if family == "llama" else FAMILIES[family] | {"text_config": text}
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)

    def configured(output_dir="unused", **settings):
        job = Job(output_dir=output_dir, model={"name": str(tmp_path), "config": settings})
        record.inherit(job)
        config = hub.load_config(job).get_text_config()
        assert config.hidden_size == 32
        return config, config.rope_parameters.get("full_attention", config.rope_parameters)

    assert configured(max_position_embeddings=77)[0].max_position_embeddings == 77
    assert configured(rope_theta=7e5)[1]["rope_theta"] == 7e5
    assert (LINEAR | {"rope_theta": 5e5}).items() <= configured(rope_scaling=LINEAR)[1].items()
    if family == "llama":  # a run of format 1 ignored this setting, and goes on as it began
        assert configured(RELEASED / "format-1/run", rope_theta=7e5)[1]["rope_theta"] == 5e5
    else:
        assert configured(text_config={"rms_norm_eps": 0.5})[0].rms_norm_eps == 0.5


def test_gpt2_trains_in_float8_and_exports_as_bf16(job, tmp_path):
    saved, run = tmp_path / "saved", tmp_path / "run"
    tiny("gpt2").save_pretrained(saved)
    overrides = (
        *ONE_STEP,
        "optimizer.lr=1e-30",
        "float8.recipe=rowwise",
        "float8.skip=[lm_head, '*.c_fc']",
    )
    (record,) = train(2, job, run, *overrides)
    wanted = lambda _, name: name.endswith(("c_attn", "c_proj"))  # noqa: E731
    model = convert_to_float8_training(
        load(saved), config="rowwise", module_filter_fn=wanted, conv1d=True
    )
    expected = first_loss(model, job, *overrides, f"output_dir={run}")
    assert record["loss"] == pytest.approx(expected, rel=1e-5)

    with pytest.raises(JobError, match="Export it as bf16"):
        export_run(run, tmp_path / "out", format="compressed-tensors")
    assert len(export_run(run, tmp_path / "out").high_precision) == 5
    rounded = {key: tensor.bfloat16() for key, tensor in stored(saved).items()}
    torch.testing.assert_close(stored(tmp_path / "out"), rounded, rtol=0, atol=1e-20)


def test_a_run_of_format_1_keeps_conv1d_in_high_precision(tmp_path):
    settings = {"model": {"config": {"model_type": "gpt2", "n_layer": 1}}, "float8": {"skip": []}}
    for output_dir, count in ((tmp_path, 5), (RELEASED / "format-1/run", 1)):
        record.inherit(job := Job(output_dir=output_dir, **settings))
        layers = build_model(job, constructor(job)).modules()
        assert sum(isinstance(layer, Float8Layer) for layer in layers) == count


def test_a_rank_reads_only_its_own_experts(tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path)
    job, key = Job(output_dir="unused", model={"name": str(tmp_path)}), "model.layers.0.mlp.experts"
    kind = stored_tensors.FileTensor
    files, real = stored_tensors.open_checkpoint(job), kind.__getitem__
    with mock.patch.object(kind, "__getitem__", autospec=True, side_effect=real) as read:
        source = stored_tensors.for_model(job, model, files)[f"{key}.gate_up_proj"]
        assert_same(source[9:11, 40:60, 0:32], model.get_submodule(key).gate_up_proj[9:, 40:60])
    assert read.call_count == 4  # the gate and the up projection of two experts


@pytest.mark.parametrize("gone", ["experts.10.w3", "experts.10."])
def test_a_missing_expert_is_refused(job, tmp_path, gone):
    tiny("mixtral").save_pretrained(tmp_path / "saved")
    edit_weights(lambda old: {k: v for k, v in old.items() if gone not in k})(tmp_path / "saved")
    assert "experts.gate_up_proj" in refusal(2, job, tmp_path / "run", *ONE_STEP)


@pytest.mark.parametrize(
    ("recipe", "format"),
    [("rowwise", "compressed-tensors"), ("tensorwise", "compressed-tensors"), ("blockwise", "fp8")],
)
def test_our_float8_exports_read_as_transformers_reads_them(tmp_path, recipe, format):
    model = tiny("gpt_neox", hidden_size=128, intermediate_size=256, head_dim=32)
    convert_to_float8_training(model, config=recipe)
    assert len(export_model(model, tmp_path, format=format).as_trained) == 5
    theirs = load(tmp_path)
    theirs(torch.zeros(1, 1, dtype=torch.long))  # compressed-tensors dequantizes on first use
    assert_same(read_in_slices(tmp_path), {k: theirs.state_dict()[k] for k in model.state_dict()})


def test_a_job_trains_on_from_a_float8_export(job, tmp_path):
    model = tiny("llama", hidden_size=128, intermediate_size=128, head_dim=32)
    export_model(model, tmp_path / "saved", format="fp8")
    (record,) = train(2, job, tmp_path / "run", *ONE_STEP, "parallel.tp=2")
    expected = first_loss(load(tmp_path / "saved"), job, *ONE_STEP, f"output_dir={tmp_path}/run")
    assert record["loss"] == pytest.approx(expected, rel=1e-5)
    export_run(tmp_path / "run", tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def quantize_experts(folder, block):
    """Gives each expert's matrices random bytes and scales, and returns their values."""
    tensors, values = stored(folder), {}
    for key in [key for key in tensors if ".experts." in key]:
        rows, columns = tensors[key].shape
        tensors[key] = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        scale = tensors[f"{key}_scale_inv"] = torch.rand(-(-rows // block), -(-columns // block))
        spread = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)
        values[key] = tensors[key].float() * spread[:rows, :columns]
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [block, block]}
    edit_config(quantization_config=quantization)(folder)
    return values


def test_float8_experts_read_as_transformers_reads_them(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    quantize_experts(tmp_path, block=8)
    assert_same(read_in_slices(tmp_path), load(tmp_path).state_dict())


def test_a_last_block_may_be_short(tmp_path):
    """48 rows with two scales are 32 and 16, where transformers would guess 24 and 24."""
    tiny("mixtral").save_pretrained(tmp_path)
    values = quantize_experts(tmp_path, block=32)
    ours = read_in_slices(tmp_path)["model.layers.0.mlp.experts.gate_up_proj"]
    assert_same(ours[10, 48:], values["model.layers.0.block_sparse_moe.experts.10.w3.weight"])

    edit_weights(lambda old: {k: v for k, v in old.items() if "3.w1.weight_s" not in k})(tmp_path)
    with pytest.raises(JobError, match=r"3.w1.weight is float8, but the files lack its scales"):
        read_in_slices(tmp_path)


def test_mxfp4_experts_read_as_transformers_reads_them(tmp_path):
    from transformers import Mxfp4Config

    tiny("gpt_oss").save_pretrained(tmp_path)
    tensors = stored(tmp_path)
    for key in [key for key in tensors if ".experts." in key and key.endswith("proj")]:
        experts, rows, columns = tensors.pop(key).shape
        grid = (experts, columns, rows // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 130, grid, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(quantization_config={"quant_method": "mxfp4"})(tmp_path)
    theirs = load(tmp_path, quantization_config=Mxfp4Config(dequantize=True)).float()
    assert_same(read_in_slices(tmp_path), theirs.state_dict())


@pytest.mark.parametrize("options", ["", ", device_map='cpu'"])
def test_a_factory_that_calls_from_pretrained_is_told_the_way(job, tmp_path, options):
    tiny("llama").save_pretrained(tmp_path / "saved")
    (tmp_path / "own.py").write_text(
        "from transformers import AutoModelForCausalLM\n"
        f"build = lambda: AutoModelForCausalLM.from_pretrained('{tmp_path}/saved'{options})\n"
    )
    overrides = ("model.name=null", f"model.factory={tmp_path}/own.py:build")
    assert "Set model.name instead" in refusal(2, job, tmp_path / "run", *ONE_STEP, *overrides)


def test_qwen3_5_trains_with_tensor_parallelism(job, tmp_path):
    tiny("qwen3_5").save_pretrained(tmp_path / "saved")
    (alone,) = train(2, job, tmp_path / "a", *ONE_STEP)
    (split,) = train(2, job, tmp_path / "b", *ONE_STEP, "parallel.tp=2")
    for key in ("loss", "grad_norm"):
        assert split[key] == pytest.approx(alone[key], rel=1e-5)
