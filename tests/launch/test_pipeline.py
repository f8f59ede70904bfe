"""A job whose layers are split between ranks computes what one rank does."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from fp8dist import kernels
from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.launch.export.command import export_run
from fp8dist.launch.run import loop
from fp8dist.launch.training.stages import blocks_per_stage
from fp8dist.weights import amax, fsdp
from tests.architectures import tiny
from tests.launch import jobs
from tests.launch.layouts import SPLITTABLE, assert_same_steps, slow

TIED = "model.config.tie_word_embeddings=true"


@pytest.fixture(autouse=True)
def _zero_bubble_needs_2_13(request):
    if BEFORE_2_13 and "zero_bubble" in request.node.name:
        pytest.skip("a job refuses zero_bubble on this PyTorch")


def test_spare_blocks_go_to_the_middle():
    assert blocks_per_stage(126, 16) == [7, *[8] * 14, 7]
    assert blocks_per_stage(5, 2) == [3, 2]


@pytest.mark.parametrize("schedule", [slow("1f1b"), slow("interleaved"), "zero_bubble"])
def test_each_schedule_with_a_tied_head_and_uneven_micro_batches(layouts, schedule):
    overrides = f"{TIED} train.global_batch_size=3 train.micro_batch_size=2"
    layouts.check(2, f"parallel.pp=2 parallel.schedule={schedule}", overrides)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", SPLITTABLE)
def test_each_family(layouts, family):
    layouts.check(2, "parallel.pp=2 parallel.schedule=interleaved", family=family)


@pytest.mark.parametrize("family", ["bloom", slow("qwen3_5_text")])
def test_blocks_that_return_tuples_or_mix_their_tokens(layouts, family):
    layouts.check(2, "parallel.pp=2", "data.packing=stream", family)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "layout", "overrides"),
    [
        (4, "parallel.pp=4", TIED),
        (4, "parallel.schedule=zero_bubble", ""),
        (4, "parallel.schedule=zero_bubble parallel.tp=2", "float8.recipe=rowwise"),
        (4, "parallel.schedule=zero_bubble parallel.cp=2", ""),
        (4, "parallel.tp=2", f"{TIED} data.sequence_length=23"),
        (4, "parallel.tp=2 parallel.sequence_parallel=false", ""),
        (4, "parallel.dp_replicate=2 parallel.schedule=interleaved", ""),
        (4, "train.activation_checkpointing=true", "float8.recipe=delayed"),
        (2, "train.compile=true parallel.schedule=interleaved", ""),
        (2, "parallel.schedule=interleaved", "float8.recipe=tensorwise train.dtype=bfloat16"),
        (2, "parallel.schedule=zero_bubble", "float8.recipe=rowwise float8.fuse=true"),
        (2, "parallel.schedule=interleaved", f"{TIED} optimizer.state_dtype=float8"),
        (8, "parallel.tp=2 parallel.cp=2", TIED),
    ],
)
def test_with_the_other_axes_and_float8(layouts, ranks, layout, overrides):
    layouts.check(ranks, f"parallel.pp=2 {layout}", overrides)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "layout", "recipe"),
    [
        (2, "parallel.schedule=zero_bubble", ""),
        (4, "parallel.ep=2 train.activation_checkpointing=true", ""),
        (4, "parallel.ep=2 parallel.tp=2 parallel.schedule=interleaved", ""),
        (4, "parallel.ep=2 parallel.cp=2 parallel.schedule=zero_bubble", ""),
        (2, "parallel.schedule=zero_bubble", "float8.recipe=rowwise"),
    ],
)
def test_with_experts_and_their_balancing_loss(layouts, ranks, layout, recipe):
    job = f"model.config.router_aux_loss_coef=0.5 model.config.num_local_experts=4 {recipe}"
    ours = layouts.train(ranks, f"{job} parallel.pp=2 {layout}", "mixtral")
    alone, steps = layouts.one_rank(job, "mixtral"), 1 if recipe else 2
    assert_same_steps(ours[:steps], alone[:steps])
    assert ours[0]["balancing_loss"] == pytest.approx(alone[0]["balancing_loss"], rel=1e-5)


@contextlib.contextmanager
def counting_and_failing():
    """Counts a rank's work in each step, and makes the second step's last stage overflow."""
    real_step = loop._step

    def step(run, *args):
        with contextlib.ExitStack() as stack:
            spies = [
                stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
                for owner, name in (
                    (amax, "agree"),
                    (fsdp, "before_gather"),
                    (kernels, "scaled_mm"),
                )
            ]
            if run.position.step == 1:
                norm = run.model.model.norm
                if hasattr(norm, "weight"):
                    stack.enter_context(norm.register_forward_hook(lambda m, _, y: y * torch.inf))
            result = real_step(run, *args)
        print("\ncounted", *(spy.call_count for spy in spies))
        return result

    with mock.patch.object(loop, "_step", step):
        yield


@pytest.mark.parametrize(
    ("ranks", "schedule"), [(2, "zero_bubble"), slow(4, "interleaved"), slow(4, "1f1b")]
)
def test_casts_matmuls_skipped_steps_delayed_scales_and_the_monitor(
    layouts, tmp_path, ranks, schedule
):
    two_micro_batches = f"train.global_batch_size={ranks}"

    def run(ranks, *layout):
        job = ("float8.recipe=delayed", "train.steps=3", "log.numerics_every=3", *layout)
        job += (two_micro_batches,)
        folder = tmp_path / str(ranks)
        outcome = jobs.launch(ranks, layouts.job(), folder, *job, during=counting_and_failing)
        assert outcome.code == 0, outcome.output
        casts = json.loads((folder / "numerics.jsonl").read_text().splitlines()[0])["casts"]
        return outcome.output, jobs.metrics(folder), len(casts)

    output, ours, casts = run(ranks, "parallel.pp=2", f"parallel.schedule={schedule}")
    _, alone, casts_alone = run(1)
    assert [step.get("skipped", False) for step in ours] == [False, True, False]
    assert_same_steps(ours[:1], alone[:1])
    assert_same_steps(ours[2:], alone[2:], rel=0.02)
    assert casts == casts_alone
    layers, micro_batches = 2 * 7, 2
    counted = f"counted 1 {layers} {3 * layers * micro_batches}\n"
    assert output.count(counted) == 2 * ranks, output  # the skipped step runs twice


def test_a_pretrained_run_resumes_under_other_layouts_and_exports(layouts, tmp_path):
    tiny("llama", num_hidden_layers=4, tie_word_embeddings=True).save_pretrained(tmp_path / "hub")
    job, moved = f"model.name={tmp_path / 'hub'} data.tokenizer=bytes", tmp_path / "moved"
    layouts.train(2, f"{job} train.steps=1 parallel.pp=2", folder=moved)
    layouts.train(2, f"{job} train.steps=2 parallel.cp=2", folder=moved)
    last = "train.steps=3 parallel.pp=2 parallel.schedule=interleaved"
    ours = layouts.train(2, f"{job} {last}", folder=moved)
    alone = layouts.train(1, f"{job} train.steps=3 validation.every=1", folder=tmp_path / "alone")
    assert_same_steps(ours, alone)
    for name in ("moved", "alone"):
        export_run(tmp_path / name, tmp_path / f"{name}.out")
    exports = (load_file(tmp_path / f"{n}.out" / "model.safetensors") for n in ("moved", "alone"))
    torch.testing.assert_close(*exports, atol=2e-3, rtol=2**-7)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gemma4_text", "", "parallel.pp: cannot split a Gemma4ForCausalLM"),
        ("llama", "model.config.num_hidden_layers=1", "2 stages, and the model only 1 layers"),
        (
            "llama",
            "train.micro_batch_size=4",
            "at least 2 micro-batches in a step, and a rank has 1",
        ),
        ("llama", "parallel.schedule=interleaved train.global_batch_size=3", "a multiple of 2"),
        ("llama", "parallel.schedule=zero_bubble train.compile=true", "with train.compile each"),
    ],
)
def test_what_a_pipeline_cannot_run_is_refused(layouts, family, overrides, message):
    assert message in layouts.refusal(2, f"parallel.pp=2 {overrides}", family)
