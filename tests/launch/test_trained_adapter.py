"""An adapter folder in `model.name`: ours, and what PEFT itself writes."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import hub
from tests.architectures import load, tiny
from tests.launch import jobs
from tests.launch.layouts import slow
from tests.launch.test_lora import TOKENS

JOB = (
    *("data.tokenizer=bytes", "data.sequence_length=16", "validation.sequences=2"),
    *("train.steps=1", "train.global_batch_size=2", "train.micro_batch_size=1"),
    *("optimizer.warmup_steps=0", "float8.recipe=none"),
)
STILL = "optimizer.lr=1e-12"
STACKS = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}


def saved_by_peft(folder, family="llama", *, tied=False, rows=None, kind="LoraConfig", **settings):
    """Returns the adapter's logits. All that it trains has moved."""
    tiny(
        family, num_hidden_layers=2, num_local_experts=4, tie_word_embeddings=tied
    ).save_pretrained(folder / "base")
    base = load(folder / "base")
    if rows:
        base.resize_token_embeddings(rows)
    if kind == "LoraConfig":
        settings = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"]} | settings
    model = peft.get_peft_model(base, getattr(peft, kind)(task_type="CAUSAL_LM", **settings))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.eval()(TOKENS).logits


def arguments(folder, overrides="", adapter="adapter"):
    return (
        jobs.TINY,
        folder / "run",
        f"model={{name: {folder / adapter}}}",
        *JOB,
        *overrides.split(),
    )


def assert_logits(model, expected):
    torch.testing.assert_close(model(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("ranks", "overrides", "settings"),
    [
        (2, "parallel.tp=2", {"use_dora": True, "rows": 259}),
        slow(1, "", {"target_modules": ["embed_tokens", "lm_head"], "bias": "all"}),
        slow(2, "parallel.pp=2", {"family": "gpt2", "target_modules": ["c_attn"]}),
        slow(2, "parallel.ep=2", {"family": "gpt_oss", **STACKS}),
        slow(1, "", {"kind": "IA3Config"}),
        slow(1, "", {"tied": True, "trainable_token_indices": [41, 42]}),
        slow(1, "model.config.tie_word_embeddings=false", {"tied": True, **TABLES}),
    ],
)
def test_a_job_without_lora_starts_from_the_merged_model(tmp_path, ranks, overrides, settings):
    expected = saved_by_peft(tmp_path, **settings)
    jobs.train(ranks, *arguments(tmp_path, f"{STILL} {overrides}"))
    shutil.rmtree(tmp_path / "adapter")
    export_run(tmp_path / "run", tmp_path / "out", format="float32")
    assert_logits(load(tmp_path / "out"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("ranks", "overrides", "settings"),
    [
        (1, "lora.rank=4 lora.targets=null", {"use_rslora": True, "rank_pattern": {"q_proj": 3}}),
        slow(2, "lora.rank=2 parallel.tp=2", {"rows": 259, **TABLES}),
        slow(2, "lora.rank=2 parallel.pp=2", {"rows": 250, "tied": True}),
        slow(1, "lora.rank=2", {"target_modules": ["q_proj", "lm_head"]}),
        slow(2, "lora.rank=2 parallel.ep=2", {"family": "qwen3_moe", **STACKS}),
        slow(1, "lora.rank=4", {"family": "qwen3_moe", "target_modules": "all-linear"}),
        slow(1, "lora.rank=2", {"family": "llama4_text", **STACKS}),
    ],
)
def test_a_lora_job_goes_on_with_the_adapter(tmp_path, ranks, overrides, settings):
    expected = saved_by_peft(tmp_path, **settings)
    jobs.train(ranks, *arguments(tmp_path, f"{STILL} {overrides}"))
    shutil.rmtree(tmp_path / "adapter")
    for format in ("float32", "adapter"):
        export_run(tmp_path / "run", tmp_path / format, format=format)
    assert_logits(load(tmp_path / "float32"), expected)
    base = load(tmp_path / "base")
    base.resize_token_embeddings(expected.shape[-1])
    assert_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", slow("gpt_oss"), slow("llama4_text")])
def test_our_own_export_starts_where_its_run_ended(tmp_path, family):
    tiny(family, num_local_experts=4).save_pretrained(tmp_path / "base")
    first = "lora.rank=2 lora.targets=[experts,v_proj] lora.train_also=norm optimizer.lr=0.05"
    (ended,) = jobs.train(1, *arguments(tmp_path, f"{first} float8.recipe=rowwise", "base"))
    export_run(tmp_path / "run", tmp_path / "adapter", format="adapter")
    shutil.rmtree(tmp_path / "run")
    again = arguments(tmp_path, f"lora.rank=2 {STILL} float8.recipe=rowwise")
    assert jobs.train(1, *again)[0]["val_loss"] == pytest.approx(ended["val_loss"], rel=1e-6)
    assert len(jobs.train(1, *again, "train.steps=2")) == 2


def test_the_folder_gives_a_job_its_defaults(tmp_path):
    saved_by_peft(tmp_path, modules_to_save=["norm"])
    hub.byte_tokenizer().save_pretrained(tmp_path / "adapter")
    given = [f"model={{name: {tmp_path}/adapter}}", "data.tokenizer=null", "lora.rank=2"]
    job = load_job(jobs.TINY, given)
    assert (job.model.name, job.data.tokenizer) == (f"{tmp_path}/base", f"{tmp_path}/adapter")
    assert (job.lora.targets, job.lora.alpha) == (["o_proj", "q_proj"], 6)
    assert "norm" in job.lora.train_also
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(JobError, match=r"no such base model is here.*set model\.adapter="):
        load_job(jobs.TINY, given)
    both = [f"model.name={tmp_path}/moved", f"model.adapter={tmp_path}/adapter"]
    assert load_job(jobs.TINY, [*given, *both]).lora == job.lora
    (tmp_path / "adapter" / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(JobError, match="safetensors is missing or damaged"):
        load_job(jobs.TINY, given)


def edit_tensors(edit):
    def apply(folder):
        path = folder / "adapter_model.safetensors"
        save_file(edit({key: value.clone() for key, value in load_file(path).items()}), path)

    return apply


def edit_config(**settings):
    def apply(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return apply


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("settings", "edit", "overrides", "message"),
    [
        ({}, None, "lora.rank=1", "has the rank 2 for model.layers.0.self_attn.q_proj"),
        ({}, None, "lora.rank=2 lora.targets=q_proj", "Add o_proj to lora.targets"),
        ({}, edit_tensors(lambda old: dict([*old.items()][1:])), "", "lacks base_model"),
        slow({}, edit_config(target_modules=["q_proj"]), "", "has a stray base_model"),
        slow({}, edit_config(r=3), "", "size mismatch"),
        slow({}, edit_config(init_lora_weights="pissa"), "", "changes the base model too"),
        slow({"use_dora": True}, None, "lora.rank=2", "set lora.rank=null to merge it"),
        slow({"tied": True, **TABLES}, None, "", "Set model.config.tie_word_embeddings=false"),
        slow({"tied": True, **TABLES}, None, "lora.rank=2", "tie_word_embeddings=false"),
        slow({"kind": "PromptTuningConfig", "num_virtual_tokens": 2}, None, "", "learned prompt"),
    ],
)
def test_nothing_of_an_adapter_is_lost_in_silence(tmp_path, settings, edit, overrides, message):
    saved_by_peft(tmp_path, **settings)
    if edit:
        edit(tmp_path / "adapter")
    assert message in jobs.refusal(1, *arguments(tmp_path, overrides))
