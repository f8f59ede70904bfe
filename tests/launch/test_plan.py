"""`fp8dist plan`, against a real run and against sums that can be done by hand."""

import contextlib
import functools
import itertools
import json
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

from fp8dist.launch import cli
from fp8dist.launch.job import JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model.build import build_model, constructor
from fp8dist.launch.plan import dry_step
from fp8dist.launch.plan.dry_pipeline import in_flight
from fp8dist.launch.plan.dry_step import peak
from fp8dist.launch.plan.gpus import GPUS, Gpu
from fp8dist.launch.plan.overlap import Collective
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.plan.probe import Probe, local_bytes
from fp8dist.launch.plan.summary import describe
from fp8dist.launch.plan.timing import estimate
from fp8dist.launch.run import loop
from tests.helpers import Wire
from tests.launch import jobs
from tests.launch.jobs import TINY, TOY
from tests.launch.layouts import slow
from tests.launch.toy import Toy


def planned(path, world_size, *overrides, every_layer=False):
    """A plan's figures, without the time that its baseline takes."""
    return Plan(load_job(path, overrides), world_size, world_size, every_layer).figures


def whole_plan(job, world_size, **options):
    """A plan's figures, those of its baseline, and its text."""
    plan = Plan(job, world_size, world_size, **options)
    return plan.figures, plan.baseline, describe(plan, Gpu())


def lora_overrides(folder, layers):
    """They make `TINY` a LoRA job, whose base is a folder with nothing but a config."""
    config = load_job(TINY).model.config | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return [f"model.name={folder}", "model.config={}", "lora.rank=4"]


def command(*words):
    result = CliRunner().invoke(cli.app, ["plan", *map(str, words)], catch_exceptions=False)
    return result.output


def select(figures, *kinds):
    return {key: value for key, value in figures.items() if key[0] in kinds}


@contextlib.contextmanager
def watching_second_step(path):
    """Has the first rank write down its second step, as a probe and as the tests' `Wire` see it."""
    real_step = loop._step

    def step(run, *args):
        if run.position.step != 1:
            return real_step(run, *args)
        probe.counts.clear()
        dry_step.mark_phases(run.model, run.optimizer, probe, itertools.repeat(1), run.model)
        with Wire() as wire:
            result = real_step(run, *args)
        state = [t for state in run.optimizer.state.values() for t in state.values()]
        memory = {
            "parameters": local_bytes(run.model.parameters()),
            "gradients": local_bytes(p.grad for p in run.model.parameters()),
            "optimizer": local_bytes(state),
            "activations": probe.activations,
            "peak": max(probe.peaks),
        }
        if dist.get_rank() == 0:
            path.write_bytes(pickle.dumps((probe.counts, wire.calls, memory)))
        return result

    with Probe() as probe, mock.patch.object(loop, "_step", step):
        yield


@pytest.mark.parametrize(
    ("job", "overrides"),
    [
        (TINY, "float8.fuse=true parallel.tp=2 train.global_batch_size=4"),
        (
            TOY,
            "parallel.dp_replicate=2 model.config.depth=5 model.config.width=41 "
            "float8.recipe=delayed "
            "float8.reduce=true train.global_batch_size=12 train.micro_batch_size=1 "
            "train.activation_checkpointing=true",
        ),
        (
            TINY,
            "parallel.cp=2 parallel.sync_once=true parallel.reduce_dtype=bfloat16 "
            "train.global_batch_size=8 train.micro_batch_size=1 data.sequence_length=16 "
            "model.config.num_hidden_layers=1",
        ),
        slow(TINY, "float8.recipe=nvfp4 parallel.tp=2 train.global_batch_size=4"),
    ],
    ids=[
        "llama with tp",
        "hsdp with float8 reduction and accumulation",
        "cp, syncing once",
        "nvfp4",
    ],
)
def test_a_plan_equals_a_real_run_on_four_ranks(apart, tmp_path, job, overrides):
    overrides = overrides.split()
    overrides += ["train.dtype=float32", "train.steps=2", "validation.sequences=0"]
    watch = functools.partial(watching_second_step, tmp_path / "seen")
    jobs.train(4, job, tmp_path / "run", *overrides, during=watch)
    counts, calls, memory = pickle.loads((tmp_path / "seen").read_bytes())
    figures = apart(planned, job, 4, *overrides)

    hidden = ("hidden calls", "hidden bytes", "flops beside", "nvfp4 flops beside")
    assert select(figures, "calls", "bytes", "flops", *hidden) == counts
    by_kind = Counter()
    for (unit, route), value in select(figures, "calls", "bytes").items():
        by_kind[unit, route.kind] += value
    for call in calls:
        by_kind.subtract({("calls", call.kind): 1, ("bytes", call.kind): call.bytes})
    assert len(calls) > 20
    assert not any(by_kind.values()), by_kind
    for kind in ("parameters", "gradients", "optimizer"):
        assert figures["memory", kind] == memory[kind]
    # gloo's threads let go of a collective's buffers a moment after it has ended.
    assert figures["memory", "activations"] == pytest.approx(memory["activations"], rel=0.05)
    assert peak(figures) == pytest.approx(memory["peak"], rel=0.05)


@contextlib.contextmanager
def watching_a_pipeline(folder):
    """Has each rank write down its second step, and the most micro-batches it had in flight."""
    real_step = loop._step

    def step(run, *args):
        if run.position.step != 1:
            return real_step(run, *args)
        probe.counts.clear()
        probe.begin_phase()
        waiting, schedule = Counter(), run.trainer.pipeline._schedule
        stages = getattr(schedule, "_stages", None) or [schedule._stage]

        def count(*_):
            waiting[sum(len(stage.fwd_cache) for stage in stages) + 1] += 1

        for stage in run.trainer.pipeline.stages:
            stage.register_forward_hook(count)
        result = real_step(run, *args)
        seen = probe.counts, probe.peaks[-1], max(waiting)
        (folder / f"seen{dist.get_rank()}").write_bytes(pickle.dumps(seen))
        return result

    with Probe() as probe, mock.patch.object(loop, "_step", step):
        yield


def planned_rank(path, world_size, pp_rank, *overrides):
    plan = Plan(load_job(path, overrides), world_size, world_size)
    waiting = in_flight(plan.job.parallel, pp_rank, plan.job.micro_batches(plan.layout.dp))
    return plan.step_rank(plan.job, plan.layout, pp_rank), sum(waiting)


@pytest.mark.parametrize(
    ("world_size", "overrides"),
    [
        (2, "model.config.num_hidden_layers=2 model.config.tie_word_embeddings=true"),
        slow(4, "parallel.schedule=interleaved model.config.num_hidden_layers=10 parallel.tp=2"),
        slow(4, "parallel.schedule=interleaved train.activation_checkpointing=true"),
    ],
)
def test_a_plan_equals_a_real_pipeline(apart, layouts, tmp_path, world_size, overrides):
    overrides = f"{overrides} parallel.pp=2 float8.recipe=rowwise data.packing=stream".split()
    overrides += ["train.dtype=float32", "validation.sequences=0"]
    overrides += [f"train.global_batch_size={2 * world_size}"]
    watch = functools.partial(watching_a_pipeline, tmp_path)
    jobs.train(world_size, layouts.job(), tmp_path / "run", *overrides, during=watch)
    for pp_rank in (0, 1):
        seen = tmp_path / f"seen{pp_rank * world_size // 2}"
        counts, most_bytes, most_waiting = pickle.loads(seen.read_bytes())
        figures, waiting = apart(planned_rank, layouts.job(), world_size, pp_rank, *overrides)
        kinds = ("calls", "bytes", "flops")  # a real schedule has another order, and hides others
        assert select(figures, *kinds) == select(counts, *kinds)
        assert any(route.kind == "send" for _, route in select(figures, "calls"))
        assert waiting == most_waiting
        # A plan takes a rank with two stages to hold all that it sends in a step at its peak.
        most = 1.1 if "parallel.schedule=interleaved" in overrides else 1.05
        assert 0.95 * most_bytes <= peak(figures) <= most * most_bytes


def test_a_plan_counts_what_fusing_saves(apart):
    keys = ("model.config.num_hidden_layers=1", "train.dtype=bfloat16")
    plain, fused = (apart(planned, TINY, 1, *keys, f"float8.fuse={on}") for on in (False, True))
    assert fused["memory", "activations"] < 0.8 * plain["memory", "activations"]


def test_lora_is_compared_with_a_bf16_base(apart, tmp_path):
    job = load_job(TINY, lora_overrides(tmp_path, layers=1))
    figures, baseline, _ = apart(whole_plan, job, 1)
    parameters = [*build_model(job, constructor(job)).parameters()]
    adapters, base = (sum(p.numel() for p in parameters if p.requires_grad == t) for t in (1, 0))
    assert baseline["memory", "parameters"] == 2 * base + 4 * adapters
    assert figures["memory", "parameters"] < baseline["memory", "parameters"]


def test_extrapolation_equals_stepping_every_layer(apart):
    overrides = ("model.config.depth=6", "float8.skip=[head, blocks.0.up]")
    short = apart(planned, TOY, 2, *overrides)
    full = apart(planned, TOY, 2, *overrides, every_layer=True)
    assert short == full


@pytest.mark.exhaustive
def test_extrapolation_follows_a_high_precision_tail(apart, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("extends: nvfp4\nhigh_precision_tail: 0.5")
    overrides = ("model.config.depth=11", f"float8.recipe={recipe}")
    assert apart(planned, TOY, 2, *overrides) == apart(
        planned, TOY, 2, *overrides, every_layer=True
    )


@pytest.mark.parametrize("job", [TINY, slow("tiny_moe")])
def test_four_bits_have_the_flops_of_eight_at_their_own_speed(apart, tmp_path, job):
    (recipe := tmp_path / "recipe.yaml").write_text("extends: nvfp4\nhigh_precision_tail: 0")
    keys = ("model.config.num_hidden_layers=1", "float8.fuse=false")
    four, eight = (apart(planned, job, 2, *keys, f"float8.recipe={r}") for r in (recipe, "mxfp8"))
    flops, rest = eight["flops", "float8"], eight["flops", "high precision"]
    assert select(four, "flops") == {("flops", "nvfp4"): flops, ("flops", "high precision"): rest}
    for name, speedup in {"b200": 4, "h100": 1}.items():
        time = estimate(load_job(job), Layout(dp_shard=2), four, GPUS[name], 2).matmuls
        assert time * GPUS[name].tflops * 1e12 == pytest.approx(rest + flops / speedup)


def test_the_report_on_a_thousand_ranks(apart):
    keys = ("model.config={depth: 1, width: 40}", "train.global_batch_size=512", "parallel.tp=2")
    text = apart(command, TOY, *keys, "--world-size", 1024, "--network-gb-per-s", 1)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "dp_shard=512 tp=2" in lines[0]
    assert any(line.startswith("head not converted; ") for line in lines)
    assert (
        "blocks.0.up FSDP pads 40 rows to 512; 472 of its 512 shards are empty; "
        "the matmul pads 40 × 40 to 48 × 48"
    ) in lines
    gathers = lines[lines.index(next(x for x in lines if x.startswith("dp_shard "))) + 1].split()
    assert gathers[0] == "all_gather"
    assert float(gathers[4]) < float(gathers[9]), "float8 should gather less than bf16"
    for start in ("Memory of a rank this job bf16", "dp_shard × tp", "Estimate", "step, at least"):
        assert any(line.startswith(start) for line in lines), start


def test_which_collectives_are_hidden(apart):
    keys = ("parallel.tp=2", "float8.recipe=rowwise", "model.config.num_hidden_layers=6")
    figures = apart(
        planned, TINY, 4, *keys, "train.global_batch_size=4", "train.micro_batch_size=1"
    )

    def calls(kind, ranks):
        """Hidden and exposed, in each of the two micro-batches."""
        hidden = figures["hidden calls", Collective(kind, ranks)]
        return hidden / 2, (figures["calls", Collective(kind, ranks)] - hidden) / 2

    # FSDP waits for the root and the first block: to begin a forward, and to end a backward.
    assert calls("all_gather", (0, 2)) == (5 + 6, 2)
    assert calls("reduce_scatter", (0, 2)) == (5, 2)
    # Of attention's and the MLP's, those of backward. The embedding and the head have two more.
    assert calls("reduce_scatter", (0, 1)) == (2 * 6, 2 * 6 + 2)
    assert calls("all_gather", (0, 1))[0] == calls("all_reduce", (0, 1))[0] == 2 * 6


def test_experts_are_planned_under_a_stated_load(apart):
    keys = ("tiny_moe", "model.config.num_hidden_layers=1", "train.global_batch_size=4")
    job = load_job(keys[0], [*keys[1:], "parallel.ep=4", "float8.recipe=tensorwise"])
    figures, baseline, text = apart(whole_plan, job, 4, expert_load=2)
    route, rows, width = Collective("all_to_all", (0, 1, 2, 3)), 64 * 2, 128
    # The counts, then tokens and gradients on their way out, and twice as many on their way back.
    assert figures["calls", route] - 2 == baseline["calls", route] == 5  # and twice the scales
    assert figures["bytes", route] == 4 * 8 + 2 * rows * (width + 4) + 4 * rows * 2 * width
    assert baseline["bytes", route] == 4 * 8 + 6 * rows * 2 * width
    assert figures["flops", "float8"] > 6 * 2 * rows * 3 * width * width
    assert "\n  ep " in text


@pytest.mark.exhaustive
def test_experts_are_planned_without_ep_too(apart):
    keys = ("tiny_moe", "model.config.num_hidden_layers=1", "train.global_batch_size=4")
    assert "Memory of a rank" in apart(command, *keys, "--world-size=4")


def test_time_bounds_tell_rings_from_all_to_all():
    def bounds(kind, ranks):
        route = Collective(kind, tuple(ranks))
        figures = Counter({("calls", route): 1, ("bytes", route): 16e9})
        figures.update({("flops", "float8"): 8e12, ("flops", "high precision"): 2e12})
        time = estimate(load_job(TINY), Layout(dp_shard=32), figures, Gpu(0, 2, 1, 10), 8)
        return [time.matmuls, time.network, time.node_links]

    assert bounds("all_reduce", range(8)) == pytest.approx([3, 0, 2.8])
    assert bounds("all_gather", [0, 8, 16]) == pytest.approx([3, 32, 0])
    # Two nodes: half of the buffer belongs to the other, and eight neighbours can add it up first.
    assert bounds("reduce_scatter", range(16)) == pytest.approx([3, 1, 1.4])
    assert bounds("all_to_all", range(16)) == pytest.approx([3, 8, 0.7])


class Heads(Toy):
    """Reshapes by the unsharded width, which works only without tensor parallelism."""

    def __init__(self):
        super().__init__()
        self.blocks[0].down.register_forward_pre_hook(lambda _, x: x[0].view(*x[0].shape[:2], 64))


class Routed(nn.Embedding):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, tokens):
        return super().forward(tokens if tokens.any() else tokens + 1)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([TOY, "parallel.tp=4", "--world-size=6"], "but the world size is 6"),
        ([TOY, "parallel.tp=16", "--world-size=32"], "stays inside a node"),
        ([TOY, "--world-size=16"], "data-parallel ranks idle"),
        ([TINY, "--world-size=2", "--expert-load=0.5"], "at least 1, which is an even load"),
        ([TINY, "parallel.tp=8", "--world-size=8"], "num_key_value_heads of 4"),
        ([TOY, "model.config.depth=1", "--world-size=2", "--memory-gib=1e-5"], "at its peak"),
        (
            [TOY, f"model.factory={__name__}:Heads", "parallel.tp=2", "--world-size=4"],
            "On 4 ranks the model fails in its first step.*shape",
        ),
        (
            [TOY, f"model.factory={__name__}:Routed", "float8.recipe=none", "--world-size=2"],
            "reads the values of a tensor",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(apart, words, reason):
    with pytest.raises(JobError, match=reason):
        apart(command, *words)


@pytest.mark.parametrize(
    ("name", "world_size", "billions"),
    [
        *(("llama3_8b", 8, 8.03), ("llama3_70b", 256, 70.55), ("llama3_405b", 1024, 405.85)),
        ("llama3_8b_128k", 8, 8.03),
        *(("qwen3_30b_a3b", 32, 30.53), ("deepseek_v3", 1024, 671.03)),
    ],
)
def test_the_shipped_jobs_have_their_models_sizes_and_fit_their_ranks(name, world_size, billions):
    job = load_job(name, ["float8.recipe=none"])
    job.layout(world_size, 8)
    parameters = sum(p.numel() for p in build_model(job, constructor(job)).parameters())
    assert round(parameters / 1e9, 2) == billions
