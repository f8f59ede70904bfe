"""LoRA jobs, against PEFT's own model and against jobs that keep their master weights."""

import contextlib
import functools
import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp

from fp8dist import export_model
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.run import train
from fp8dist.weights.frozen import frozen_shard
from tests.architectures import load, stored, tiny
from tests.helpers import converted
from tests.launch import jobs
from tests.launch.layouts import assert_same_steps, slow

TOKENS = torch.arange(40, 64).view(2, 12)


class Runs:
    def __init__(self, folders, **settings):
        self.folders, self.settings = folders, settings

    @functools.cache  # noqa: B019
    def base(self, family="llama"):
        folder = self.folders.mktemp(family)
        tiny(family, num_hidden_layers=2, **self.settings).save_pretrained(folder)
        return folder

    def arguments(self, overrides, family="llama"):
        return (
            f"model={{name: {self.base(family)}}}",
            *("data.tokenizer=bytes", "data.sequence_length=15", "validation.sequences=2"),
            *("train.steps=3", "train.global_batch_size=4", "train.micro_batch_size=1"),
            *("optimizer.lr=0.02", "optimizer.warmup_steps=0", "lora.rank=4", *overrides.split()),
        )

    @functools.cache  # noqa: B019
    def run(self, ranks, overrides="", family="llama"):
        folder = self.folders.mktemp("run")
        jobs.train(ranks, jobs.TINY, folder, *self.arguments(overrides, family))
        return folder

    def steps(self, *args):
        return jobs.metrics(self.run(*args))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory)


@pytest.mark.parametrize(
    ("ranks", "overrides", "family"),
    [
        (2, "", "llama"),
        slow(4, "parallel.tp=2 float8.recipe=blockwise train.dtype=bfloat16", "llama"),
        slow(2, "float8.recipe=delayed train.activation_checkpointing=true", "llama"),
        slow(2, "float8.recipe=mxfp8 parallel.pp=2", "llama"),
        slow(2, "float8.fuse=true parallel.cp=2 data.sequence_length=16", "llama"),
        slow(2, "log.numerics_every=1 optimizer.state_dtype=float8 lora.dropout=0.1", "llama"),
        slow(2, "", "gpt2"),
        slow(2, "", "mixtral"),
        slow(4, "parallel.tp=2 parallel.ep=2", "deepseek_v3"),
    ],
)
def test_the_losses_equal_those_with_master_weights(runs, ranks, overrides, family):
    frozen = runs.steps(ranks, overrides, family)
    master = runs.steps(ranks, f"{overrides} lora.freeze_in_float8=false", family)
    assert jobs.trajectory(frozen) == jobs.trajectory(master)


@pytest.mark.parametrize(
    ("ranks", "layout", "family"),
    [
        (2, "parallel.tp=2", "llama"),
        slow(4, "parallel.tp=2 parallel.sequence_parallel=false", "llama"),
        slow(2, "parallel.pp=2", "llama"),
        slow(2, "parallel.tp=2", "phi3"),
        slow(2, "parallel.tp=2 parallel.ep=2", "deepseek_v3"),
    ],
)
def test_every_layout_trains_the_adapters_of_one_rank(runs, ranks, layout, family):
    ours = runs.steps(ranks, f"float8.recipe=none {layout}", family)
    assert_same_steps(ours, runs.steps(1, "float8.recipe=none", family))


def test_a_checkpoint_holds_the_adapters_alone_and_resumes(runs, tmp_path):
    jobs.train(2, jobs.TINY, tmp_path, *runs.arguments("train.steps=2"))
    (saved,) = (tmp_path / "checkpoints").iterdir()
    keys = dcp.FileSystemReader(saved).read_metadata().state_dict_metadata
    assert all(".lora_" in key for key in keys)
    assert sum(key.startswith("model.") for key in keys) == 2 * 7 * 2
    resumed = jobs.train(2, jobs.TINY, tmp_path, *runs.arguments(""))
    assert jobs.trajectory(resumed)[2] == jobs.trajectory(runs.steps(2, "", "llama"))[2]


@pytest.mark.parametrize(
    "family", ["llama", slow("gpt2"), slow("mixtral"), slow("deepseek_v3"), slow("gemma3")]
)
def test_the_merged_model_is_what_peft_makes_of_the_adapter(runs, family, tmp_path):
    run = runs.run(2, "", family)
    for format in ("bf16", "adapter"):
        export_run(run, tmp_path / format, format=format)
    before = load(runs.base(family))(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(load(runs.base(family)), tmp_path / "adapter")
    assert (adapted(TOKENS).logits - before).abs().max() > 0.1
    ours = load(tmp_path / "bf16").state_dict()
    torch.testing.assert_close(ours, adapted.merge_and_unload().state_dict(), rtol=2**-8, atol=0)
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(runs.base(family))


def test_an_adapter_holds_the_router_bias_that_was_trained(runs, tmp_path):
    job = "optimizer.router_bias_rate=0.1 float8.recipe=none lora.targets=o_proj"
    run = runs.run(1, job, "deepseek_v3")
    export_run(run, tmp_path / "merged", format="float32")
    assert "2 modules" in str(export_run(run, tmp_path / "adapter", format="adapter"))
    base, merged = load(runs.base("deepseek_v3")), load(tmp_path / "merged")
    biases = (m.model.layers[1].mlp.gate.e_score_correction_bias for m in (base, merged))
    assert not torch.equal(*biases)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, rtol=1e-4, atol=1e-4)
    ours = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(ours, merged.state_dict(), rtol=0, atol=0)


def test_a_float8_export_is_merged_too(runs, tmp_path):
    for format in ("bf16", "compressed-tensors"):
        export_run(runs.run(2, "", "llama"), tmp_path / format, format=format)
    key, tensors = "model.layers.0.mlp.up_proj.weight", stored(tmp_path / "compressed-tensors")
    values = tensors[key].float() * tensors[f"{key}_scale"]
    torch.testing.assert_close(values, stored(tmp_path / "bf16")[key].float(), rtol=0.07, atol=1e-4)


@contextlib.contextmanager
def _expecting_bytes(expected):
    """Checks the loaded weight of a layer before the first step."""
    run_steps = train.run_steps

    def check(run, metrics):
        shard = frozen_shard(run.model.model.layers[0].mlp.down_proj.base_layer.weight)
        for ours, theirs in zip((shard._data, shard._scale), expected, strict=True):
            assert torch.equal(ours.float(), theirs.chunk(2)[run.world.rank])
        return run_steps(run, metrics)

    with mock.patch.object(train, "run_steps", side_effect=check) as checked:
        yield
    checked.assert_called_once()


def test_a_float8_checkpoint_keeps_its_own_bytes(runs, tmp_path):
    # Its scales are no powers of two, so a new cast would round the values again.
    free = {"round_scales_to_power_of_2": False, "requantize_for_backward": False}
    export_model(
        converted(tiny("llama"), "rowwise", **free), tmp_path / "base", format="compressed-tensors"
    )
    key, tensors = "model.layers.0.mlp.down_proj.weight", stored(tmp_path / "base")
    during = functools.partial(_expecting_bytes, (tensors[key].float(), tensors[f"{key}_scale"]))
    arguments = runs.arguments(f"model.name={tmp_path}/base train.steps=1")
    jobs.train(2, jobs.TINY, tmp_path / "run", *arguments, during=during)


def test_another_base_is_refused(runs, tmp_path):
    shutil.copytree(runs.base(), tmp_path / "base")
    arguments = runs.arguments(f"model.name={tmp_path}/base train.steps=1 lora.targets=v_proj")
    jobs.train(1, jobs.TINY, tmp_path / "run", *arguments)
    tiny("llama", num_hidden_layers=2, initializer_range=0.1).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", tmp_path / "base")
    with pytest.raises(JobError, match="not those on which this run trained"):
        export_run(tmp_path / "run", tmp_path / "out")
    assert "weights of model.name" in jobs.refusal(1, jobs.TINY, tmp_path / "run", *arguments)
    assert "of 2 layers" in str(export_run(tmp_path / "run", tmp_path / "out", format="adapter"))


def test_refusals(runs, tmp_path):
    with pytest.raises(JobError, match=r"lora\.alpha: has no effect without lora\.rank"):
        load_job("tiny", ["lora.alpha=8"])
    assert "pretrained model" in jobs.refusal(1, jobs.TINY, tmp_path, "lora.rank=4")
    misspelt = runs.arguments("lora.targets=[q_proj,query]")
    assert "They have q_proj, k_proj" in jobs.refusal(1, jobs.TINY, tmp_path, *misspelt)


@pytest.mark.exhaustive
def test_llama_70b_is_planned_to_fit_two_devices():
    overrides = ["lora.rank=16", "parallel.tp=1", "train.micro_batch_size=1"]
    overrides += ["train.activation_checkpointing=true", "float8.fuse=false"]
    figures = Plan(load_job("llama3_70b", overrides), 2, 2).figures
    assert max(size for (kind, _), size in figures.items() if kind == "peak") < 80e9
