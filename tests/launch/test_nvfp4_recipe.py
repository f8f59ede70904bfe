"""Jobs that train in four bits."""

import peft
import pytest

from fp8dist import convert_from_float8_training, convert_to_float8_training, freeze_in_float8
from fp8dist.launch.export.command import export_run
from fp8dist.launch.report.advice import findings
from fp8dist.launch.report.runs import load_runs
from tests.architectures import load, stored
from tests.helpers import assert_identical
from tests.launch import jobs
from tests.launch.layouts import NO_NOISE, Comparer, slow
from tests.launch.test_lora import Runs
from tests.launch.test_nvfp4 import quantize_folder
from tests.test_export_nvfp4 import forward_weights, values

LORA = "float8.recipe=nvfp4 train.steps=2 data.sequence_length=16"
WHOLE = f"{LORA} lora.rank=null"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory, num_local_experts=2, intermediate_size=48)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return Comparer(tmp_path_factory)


@pytest.mark.parametrize(
    ("ranks", "layout", "family"),
    [
        (2, "parallel.pp=2", "llama"),
        slow(2, "parallel.pp=2 parallel.schedule=interleaved", "llama"),
        slow(4, "parallel.pp=4", "llama"),
        slow(2, "parallel.tp=2", "llama"),
        slow(2, "parallel.tp=2 parallel.sequence_parallel=false", "llama"),
        slow(2, "parallel.cp=2", "llama"),
        slow(2, "train.activation_checkpointing=true", "gpt2"),
    ],
)
def test_every_layout_rounds_the_layers_that_one_rank_does(layouts, ranks, layout, family):
    """One layer more or less would move the loss. Regrouped tokens get other noise."""
    job = "float8.recipe=nvfp4 train.steps=1"
    (ours,) = layouts.train(ranks, f"{job} {layout}", family)
    (alone,) = layouts.one_rank(job, family)
    assert ours["loss"] == pytest.approx(alone["loss"], rel=1e-6)
    assert ours["grad_norm"] == pytest.approx(alone["grad_norm"], 0.03 if "cp" in layout else 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "pp"), [("deepseek_v3", 1), ("gpt_oss", 2)])
def test_divided_experts_give_one_ranks_step_without_the_noise(layouts, family, pp, tmp_path):
    """Under tensor parallelism an expert gets one batch's tokens, as on one rank."""
    (recipe := tmp_path / "recipe.yaml").write_text(f"extends: nvfp4\n{NO_NOISE}")
    job = f"float8.recipe={recipe} train.steps=1"
    (ours,) = layouts.train(2 * pp, f"{job} parallel.ep=2 parallel.tp=2 parallel.pp={pp}", family)
    (alone,) = layouts.one_rank(job, family)
    assert ours["loss"] == pytest.approx(alone["loss"], rel=1e-6)
    assert ours["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)


@pytest.mark.parametrize(
    ("job", "family"),
    [
        (WHOLE, "llama"),
        slow(f"{WHOLE} parallel.tp=2 train.dtype=bfloat16", "llama"),
        slow(f"{WHOLE} parallel.ep=2", "mixtral"),
        slow(LORA, "llama"),
    ],
)
def test_a_resume_is_exact_and_eval_gives_the_runs_loss(runs, job, family, tmp_path):
    straight = runs.steps(2, job, family)
    jobs.train(2, jobs.TINY, tmp_path, *runs.arguments(f"{job} train.steps=1", family))
    resumed = jobs.train(2, jobs.TINY, tmp_path, *runs.arguments(job, family))
    assert jobs.trajectory(resumed)[1] == jobs.trajectory(straight)[1]
    for run, folder in ((tmp_path, "resumed"), (runs.run(2, job, family), "straight")):
        export_run(run, tmp_path / folder, format="float32")
    assert_identical(stored(tmp_path / "resumed"), stored(tmp_path / "straight"))
    layout = [option for option in job.split() if option.startswith("parallel.")]
    assert jobs.evaluated(2, tmp_path, *layout) == pytest.approx(straight[1]["val_loss"], abs=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("layout", "family"), [("tp", "llama"), ("ep", "mixtral")])
def test_the_monitor_changes_nothing_and_finds_no_fault_in_a_sound_job(runs, layout, family):
    job = f"{WHOLE} parallel.{layout}=2"
    watched = runs.run(2, f"{job} log.numerics_every=1", family)
    assert jobs.trajectory(jobs.metrics(watched)) == jobs.trajectory(runs.steps(2, job, family))
    (run,), _ = load_runs([watched], None)
    assert {(f.cast.bits, f.cast.clipped, f.remedy) for f in findings(run)} == {(4, 0, None)}


def test_a_checkpoint_is_exported_with_the_weights_of_its_next_forward(runs, tmp_path):
    run = runs.run(2, WHOLE, "llama")
    export_run(run, tmp_path / "master", format="float32")
    report = export_run(run, tmp_path / "out", format="nvfp4")
    model = convert_to_float8_training(load(tmp_path / "master"), config="nvfp4")
    exported = [values(stored(tmp_path / "out"), name) for name in report.as_trained]
    assert len(exported) == 7
    assert_identical(exported, forward_weights(model))


@pytest.mark.parametrize(
    ("job", "family"),
    [
        (LORA, "llama"),
        slow(f"{LORA} lora.freeze_in_float8=false", "llama"),
        slow(f"{LORA} lora.targets=[experts,o_proj]", "mixtral"),
        slow(LORA, "gpt2"),
    ],
)
def test_adapters_merge_into_the_rounded_weights_that_they_learned_on(runs, job, family, tmp_path):
    run = runs.run(2, job, family)
    export_run(run, tmp_path / "merged", format="float32")
    assert "base in NVFP4" in str(export_run(run, tmp_path / "adapter", format="adapter"))
    base = load(runs.base(family)).requires_grad_(False)
    convert_to_float8_training(base, config="nvfp4", experts=True, conv1d=True)
    convert_from_float8_training(freeze_in_float8(base))
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    assert_identical(load(tmp_path / "merged").state_dict(), expected.state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "layout", "family"),
    [(2, "", "llama"), (4, "parallel.tp=2", "llama"), (4, "parallel.ep=2", "mixtral")],
)
def test_frozen_weights_give_the_losses_of_master_weights(runs, ranks, layout, family):
    frozen = runs.steps(ranks, f"{LORA} {layout}".strip(), family)
    master = runs.steps(ranks, f"{LORA} {layout} lora.freeze_in_float8=false", family)
    assert jobs.trajectory(frozen) == jobs.trajectory(master)


@pytest.mark.exhaustive
def test_a_second_phase_begins_at_the_same_loss_or_says_why_not(runs, tmp_path):
    def second(first, job, name):
        job += f" train.start_from={runs.run(2, first, 'llama')} train.steps=1"
        return jobs.launch(2, jobs.TINY, tmp_path / name, *runs.arguments(job))

    for name, job in {"whole": WHOLE, "lora": LORA}.items():
        assert "NVFP4" not in second(job, job, name).output
        loss = runs.steps(2, job, "llama")[-1]["val_loss"]
        assert jobs.metrics(tmp_path / name)[0]["initial_val_loss"] == loss
    assert "NVFP4 again" in jobs.only_error(second(LORA, f"{LORA} lora.rank=8", "wider"))
    merged = second(LORA, WHOLE, "merged")
    assert (merged.code, "NVFP4 again" in merged.output) == (0, True)
    assert "another base" in second(LORA, f"{LORA} float8.recipe=rowwise", "float8").output


@pytest.mark.exhaustive
def test_lora_on_an_nvfp4_checkpoint_warns_that_tiles_may_round_it_again(runs, tmp_path):
    quantize_folder(runs.base(), tmp_path / "base")
    job = runs.arguments(f"{LORA} model.name={tmp_path}/base train.steps=1")
    outcome = jobs.launch(1, jobs.TINY, tmp_path / "run", *job)
    assert (outcome.code, "to square tiles" in outcome.output) == (0, True), outcome.output
