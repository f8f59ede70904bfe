"""A run that begins on another's weights.

A first step at a rate of almost 0 changes no weight, so its export shows what the run began on.
"""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from tests.architectures import load, stored, tiny
from tests.launch import jobs
from tests.launch.chats import PLAIN, tokenizer_for, turns
from tests.launch.corpora import lines
from tests.launch.hub_server import pointing_at, serving
from tests.launch.jobs import TINY, TOY, trajectory
from tests.launch.layouts import slow
from tests.launch.test_base_model import save_base
from tests.test_released import FORMATS, RELEASED

STILL = "train.steps=1 optimizer.lr=1e-30"
LORA = "lora.rank=4"
EXPERTS = f"{LORA} lora.targets=experts"


class Runs:
    def __init__(self, folders):
        self.folders = folders

    @functools.cache  # noqa: B019
    def base(self, family="llama"):
        folder = self.folders.mktemp(family)
        tiny(family, num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(folder)
        return folder

    def job(self, overrides, source=None, family="llama"):
        return (
            f"model={{name: {self.base(family)}}}",
            *("data.tokenizer=bytes", "data.sequence_length=16", "validation.sequences=2"),
            *("train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=1"),
            *("optimizer.lr=0.02", "optimizer.warmup_steps=0", "optimizer.decay=constant"),
            *("float8.recipe=rowwise", f"train.start_from={source or 'null'}", *overrides.split()),
        )

    @functools.cache  # noqa: B019
    def run(self, overrides="", source=None, ranks=1, family="llama"):
        folder = self.folders.mktemp("run")
        jobs.train(ranks, TINY, folder, *self.job(overrides, source, family))
        return folder

    def weights(self, run, format="float32"):
        export_run(run, out := self.folders.mktemp("out"), format=format)
        return stored(out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-20)


@pytest.mark.parametrize(
    ("first", "second", "ranks", "family"),
    [
        ("", "parallel.tp=2 float8.recipe=delayed", 2, "llama"),
        slow(LORA, "", 1, "llama"),
        slow("", LORA, 2, "llama"),
        slow(LORA, "lora.rank=2 lora.targets=o_proj", 1, "llama"),
        slow(LORA, f"{LORA} lora.alpha=1", 1, "llama"),
        slow("float8.recipe=delayed", "parallel.pp=2 float8.recipe=none", 2, "llama"),
        slow(LORA, f"{LORA} parallel.pp=2", 2, "llama"),
        slow(f"{LORA} lora.train_also=embed_tokens", "parallel.cp=2", 2, "llama"),
        slow(LORA, "", 1, "gpt2"),
        slow("", "", 2, "gemma3"),
        slow("", "", 2, "mixtral"),
        slow(EXPERTS, "", 1, "qwen3_moe"),
        slow(EXPERTS, f"{EXPERTS} parallel.ep=2", 2, "deepseek_v3"),
        slow("optimizer.router_bias_rate=0.1", f"{LORA} parallel.ep=2", 2, "deepseek_v3"),
    ],
)
def test_a_run_begins_on_the_float32_weights_of_its_source(runs, first, second, ranks, family):
    source = runs.run(first, None, 1, family)
    run = runs.run(f"{STILL} {second}", source, ranks, family)
    trained, base = runs.weights(source), stored(runs.base(family))
    assert any(not torch.equal(trained[key], base[key]) for key in trained)
    assert_same(runs.weights(run), trained)
    has_other_adapters = "lora.rank" in second and second.split(" parallel")[0] != first
    assert (run / "start-weights").exists() == has_other_adapters


@pytest.mark.exhaustive
def test_the_same_adapters_train_on(runs):
    source = runs.run(LORA, None, 1, "llama")
    run = runs.run(f"{STILL} {LORA} lora.alpha=8 parallel.tp=2", source, 2)
    assert_same(runs.weights(run, "adapter"), runs.weights(source, "adapter"))
    assert not (run / "start-weights").exists()


@pytest.mark.exhaustive
def test_it_trains_as_it_would_on_an_export(runs, tmp_path):
    """So it has a new optimizer, schedule and amax histories."""
    source = runs.run("float8.recipe=delayed")
    export_run(source, tmp_path / "export", format="float32")
    job = "float8.recipe=delayed optimizer.warmup_steps=2 train.seed=1"
    ours, theirs = runs.run(job, source), runs.run(f"{job} model.name={tmp_path}/export")
    assert trajectory(jobs.metrics(ours)) == trajectory(jobs.metrics(theirs))


def test_adapters_on_a_runs_weights_outlive_that_run(runs, tmp_path):
    original = runs.run("", None, 1, "llama")
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    shutil.copytree(original, first)
    jobs.train(1, TINY, second, *runs.job(f"{LORA} train.steps=1", first))
    shutil.rmtree(first)
    resumed = jobs.train(1, TINY, second, *runs.job(LORA, first))
    assert trajectory(resumed)[1] == trajectory(jobs.metrics(runs.run(LORA, original)))[1]

    merged = runs.weights(second)
    jobs.train(1, TINY, third, *runs.job(f"{STILL} {LORA}", second))
    shutil.rmtree(second)
    third = third.rename(tmp_path / "moved")
    assert_same(runs.weights(third), merged)
    assert jobs.evaluated(1, third) == pytest.approx(resumed[1]["val_loss"], abs=1e-6)
    export_run(third, adapter := tmp_path / "adapter", format="adapter")
    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    by_peft = peft.PeftModel.from_pretrained(load(base), adapter).merge_and_unload().state_dict()
    assert_same({key: by_peft[key] for key in merged}, merged)

    weights = load_file(file := third / "start-weights" / "model.safetensors")
    save_file({key: tensor * 2 for key, tensor in weights.items()}, tmp_path / "other")
    (tmp_path / "other").replace(file)
    again = (1, TINY, third, *runs.job(f"{STILL} {LORA} train.steps=2", second))
    assert "not those on which this run trained" in jobs.refusal(*again)
    shutil.rmtree(file.parent)
    assert "start-weights is missing" in jobs.refusal(*again)
    with pytest.raises(JobError, match="start-weights is missing"):
        export_run(third, tmp_path / "out")


@pytest.mark.exhaustive
def test_adapters_train_on_at_their_commit_of_a_hub_model(runs, tmp_path):
    with serving(save_base(tmp_path / "a")) as hub:

        def train(name, source):
            job = runs.job(f"{LORA} model.name=owner/model", source)
            during = functools.partial(pointing_at, hub.url, tmp_path / f"cache of {name}")
            return jobs.train(1, TINY, tmp_path / name, *job, during=during)

        first = train("first", None)
        hub.files = save_base(tmp_path / "b", seed=1)
        assert train("second", tmp_path / "first")[0]["initial_val_loss"] == first[-1]["val_loss"]


def test_a_resume_needs_no_source_but_takes_no_other(tmp_path):
    first, other, run = (tmp_path / name for name in ("first", "other", "run"))
    jobs.train(1, TOY, first, "train.steps=2")
    jobs.train(1, TOY, other, "train.steps=2", "train.seed=1")
    assert f"train.start_from={first}" in jobs.refusal(1, TOY, first, "optimizer.lr=0.1")
    whole = jobs.train(1, TOY, tmp_path / "whole", f"train.start_from={first}", "train.steps=3")
    jobs.train(1, TOY, run, f"train.start_from={first}", "train.steps=1")
    jobs.train(1, TOY, first, "train.steps=4")
    jobs.train(1, TOY, run, f"train.start_from={first}", "train.steps=2")
    for name in (other, "null", first / "best"):
        assert "train.start_from was" in jobs.refusal(1, TOY, run, f"train.start_from={name}")
    moved = first.rename(tmp_path / "moved")
    resumed = jobs.train(1, TOY, run, f"train.start_from={moved}", "train.steps=3")
    assert jobs.losses(resumed) == jobs.losses(whole)
    start = json.loads((run / "run.json").read_text())["launches"][0]["start"]
    assert start["checkpoint"] == f"{first}/checkpoints/step-00000002"


@pytest.mark.exhaustive
def test_a_damaged_source_is_left_as_it_is(tmp_path):
    logged = jobs.train(
        1, TOY, source := tmp_path / "source", "train.steps=4", "validation.every=2"
    )
    (source / "checkpoints" / "step-00000004" / ".metadata").unlink()
    before = jobs.snapshot(source)
    job = (2, TOY, tmp_path / "run", "train.steps=1")
    for name, said in (
        (source / "checkpoints" / "step-00000004", "is damaged"),
        (source / "checkpoints" / "step-00000003", "The run has step-00000002, step-00000004"),
        (source / "model", "holds no run.json"),
        (tmp_path / "typo", "holds no run.json"),
    ):
        assert said in jobs.refusal(*job, f"train.start_from={name}")
    assert "Using step-00000002" in jobs.launch(*job, f"train.start_from={source}").output
    initial = jobs.metrics(tmp_path / "run")[0]["initial_val_loss"]
    assert initial == pytest.approx(logged[1]["val_loss"], rel=1e-5)
    assert jobs.snapshot(source) == before


def test_another_model_is_refused(runs, tmp_path):
    def launch(overrides, first=""):
        source = runs.run(first, None, 1, "llama")
        return jobs.launch(1, TINY, tmp_path / "run", *runs.job(f"{STILL} {overrides}", source))

    for overrides, said in (
        ("model.config.intermediate_size=64", "is [48, 32] there, and [64, 32] in the model"),
        ("model.config.num_hidden_layers=3", "it lacks model.layers.2."),
        ("model.config.num_hidden_layers=1", "the model has no model.layers.1."),
    ):
        assert said in jobs.only_error(launch(overrides))
    untied = "model.config.tie_word_embeddings=false"
    jobs.train(1, TINY, tmp_path / "untied", *runs.job(untied, runs.run("", None, 1, "llama")))
    tied = jobs.refusal(1, TINY, tmp_path / "run", *runs.job("", tmp_path / "untied"))
    assert "no lm_head.weight of its own" in tied

    other = tiny("llama", num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.1)
    other.save_pretrained(tmp_path / "other")
    on_another = launch(f"{LORA} model.name={tmp_path}/other", LORA)
    assert "not those on which this run trained" in jobs.only_error(on_another)

    changed = launch("model.config.rope_theta=500")
    (warning,) = [line for line in changed.output.splitlines() if line.startswith("warning")]
    assert (changed.code, "rope_parameters was" in warning) == (0, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("second", ["", LORA, f"{LORA} lora.train_also=embed_tokens"])
def test_a_vocabulary_grows_in_one_phase_after_another(runs, tmp_path, second):
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.save_pretrained(tmp_path / "chat")
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(tmp_path / "more")
    (tmp_path / "chats.jsonl").write_text(lines([{"messages": turns("a", "b")}] * 9))
    chats = f"data.files={tmp_path}/chats.jsonl data.sequence_length=32"
    source = runs.run(f"{chats} data.tokenizer={tmp_path}/chat")
    assert "Set data.tokenizer=" in jobs.refusal(1, TINY, tmp_path / "run", *runs.job("", source))

    # The adapters need not train the rows that their base has learned.
    run = runs.run(f"{STILL} {chats} {second} data.tokenizer={tmp_path}/more", source)
    before, after, key = runs.weights(source), runs.weights(run), "model.embed_tokens.weight"
    assert len(after[key]) == len(before[key]) + 1 == len(tokenizer)
    torch.testing.assert_close(after[key][-1], before[key].mean(0))
    assert_same(after | {key: after[key][:-1]}, before)

    # A later phase on plain text still stops where the conversations did.
    export_run(runs.run(f"{STILL} data.tokenizer={tmp_path}/chat", source), tmp_path / "out")
    ends = json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("<e>") in ends


@pytest.mark.exhaustive
def test_adapters_on_a_model_that_was_trained_from_scratch(runs, tmp_path):
    small = (jobs.ONE_BLOCK, "data.sequence_length=16", "train.global_batch_size=2")
    jobs.train(1, TINY, source := tmp_path / "source", *small, "train.steps=1")
    job = (*small, *STILL.split(), LORA, f"train.start_from={source}")
    jobs.train(1, TINY, tmp_path / "run", *job)
    assert_same(runs.weights(tmp_path / "run"), runs.weights(source))


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_of_each_released_format_is_a_source_and_is_evaluated(runs, tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    source, before = folder / "run", jobs.snapshot(folder)
    (tmp_path / "other.txt").write_text("One byte for each value. " * 9)
    asked = ("float8.recipe=none", f"validation.files={tmp_path}/other.txt", "data.field=text")
    asked += ("validation.sequences=null", "data.packing=stream")
    job = (*STILL.split(), f"train.start_from={source}", "data.files=null", *asked)
    (record,) = jobs.train(1, folder / "job.yaml", tmp_path / "run", *job)
    assert_same(runs.weights(tmp_path / "run"), runs.weights(source))
    loss = jobs.evaluated(1, source, *asked)
    assert loss == pytest.approx(record["initial_val_loss"], abs=1e-6)
    assert jobs.snapshot(source).items() <= before.items()


@pytest.mark.parametrize("first", [slow(""), f"{LORA} lora.targets=kv_a_proj_with_mqa"])
def test_weights_are_not_reordered_for_servers_on_their_way(runs, first):
    halves = "model.config.rope_interleave=false float8.recipe=none"
    source = runs.run(f"{halves} {first}", None, 1, "deepseek_v3")
    run = runs.run(f"{halves} {STILL} lora.rank=2 lora.targets=o_proj", source, 1, "deepseek_v3")
    initial = jobs.metrics(run)[0]["initial_val_loss"]
    assert initial == pytest.approx(jobs.metrics(source)[-1]["val_loss"], rel=1e-6)
    assert_same(runs.weights(run), runs.weights(source))
    assert not load(run / "start-weights").config.rope_interleave  # PEFT's base for an adapter


def test_start_weights_belong_to_a_run_or_are_left_alone(runs, tmp_path):
    job = runs.job(f"{STILL} {LORA}", runs.run("", None, 1, "llama"))
    assert "positions" in jobs.refusal(1, TINY, tmp_path, *job, "data.sequence_length=4096")
    assert not [*tmp_path.glob("start-weights*")]

    # What is left of a run whose adapter was exported.
    (kept := tmp_path / "start-weights" / "model.safetensors").parent.mkdir()
    kept.write_text("another base")
    assert "holds another job's start-weights" in jobs.refusal(1, TINY, tmp_path, *job)
    assert kept.read_text() == "another base"


@pytest.mark.exhaustive
def test_a_base_with_several_chat_templates_is_handed_on(runs, tmp_path):
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.chat_template = {"default": PLAIN, "tool_use": PLAIN + " "}
    tokenizer.save_pretrained(tmp_path)
    run, job = None, f"data.tokenizer={tmp_path}"
    for overrides in ("", LORA, LORA):
        run = runs.run(f"{job} {overrides}", run)
    assert (run / "start-weights" / "additional_chat_templates" / "tool_use.jinja").exists()


@pytest.mark.exhaustive
def test_a_factorys_adapters_are_not_scaled_anew(runs, tmp_path):
    (tmp_path / "own.py").write_text(
        "import transformers as t\n"
        f"build = lambda: t.LlamaForCausalLM(t.AutoConfig.from_pretrained('{runs.base()}'))\n"
    )
    job = f"{LORA} model.factory={tmp_path}/own.py:build"
    source = runs.run(job)
    assert_same(runs.weights(runs.run(f"{STILL} {job}", source)), runs.weights(source))
    other = runs.job(f"{job} lora.alpha=1", source)
    assert "keep the lora keys" in jobs.refusal(1, TINY, tmp_path / "run", *other)


def test_a_resume_survives_what_happens_to_its_source(tmp_path):
    """The job file names the source from its own folder, and a run may be called `checkpoints`."""
    source, file = tmp_path / "checkpoints", tmp_path / "job.yaml"
    jobs.train(1, TOY, source, "train.steps=2")
    assert jobs.evaluated(1, source / "best") == jobs.evaluated(1, source)
    start = "train:\n  start_from: checkpoints/checkpoints/step-00000002\n"
    file.write_text(TOY.read_text().replace("train:\n", start))
    shutil.copy(TOY.with_suffix(".py"), tmp_path)
    jobs.train(1, file, run := tmp_path / "run", "train.steps=1")
    (source / "run.json").write_text("{")
    jobs.train(1, file, run, "train.steps=2")
    shutil.rmtree(source / "checkpoints")
    assert len(jobs.train(1, file, run, "train.steps=3")) == 3
