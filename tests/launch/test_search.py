"""`fp8dist plan --search`: what it ranks first, what it steps, and what it prints."""

import itertools
import shlex
from collections import Counter
from unittest import mock

import pytest

from fp8dist.launch.job import JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.load import load_job
from fp8dist.launch.plan.dry_step import peak
from fp8dist.launch.plan.gpus import GPUS, Gpu
from fp8dist.launch.plan.overlap import Collective
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.plan.search import USABLE_MEMORY, Search
from fp8dist.launch.plan.summary import describe_search
from fp8dist.launch.plan.timing import estimate
from tests.launch.jobs import TINY, TOY
from tests.launch.layouts import slow
from tests.launch.test_plan import command, lora_overrides


def test_a_step_waits_for_tensor_parallelism_the_reduction_and_the_bubble():
    layout = Layout(pp=2, dp_shard=2, tp=2)
    job = load_job(TINY, ["parallel.pp=2", "train.micro_batch_size=2"])  # 4 micro-batches
    figures = Counter({("flops", "high precision"): 6e12})
    for kind, ranks, given in [
        ("all_gather", (0, 1), 20e9),
        ("reduce_scatter", (0, 2), 6e9),
        ("send", (0, 4), 1e9),
    ]:
        figures.update(
            {("calls", Collective(kind, ranks)): 1, ("bytes", Collective(kind, ranks)): given}
        )
    time = estimate(job, layout, figures, Gpu(0, 1, 1, 10), ranks_per_node=2)
    assert (time.matmuls, time.network, time.node_links) == (6, 3 + 1, 2)
    assert (time.waiting, time.bubble, time.step) == (2 + 3, (6 + 2) / 4, 13)


def test_a_step_waits_for_what_is_exposed_or_outlasts_its_matmuls():
    job, figures = load_job(TINY), Counter()
    for ranks, given in [((0, 1), 2e9), ((0, 1, 2, 3), 40e9)]:
        collective = Collective("all_to_all", ranks)
        figures.update({("calls", collective): 1, ("bytes", collective): given})
    experts, reduction = (collective for kind, collective in figures if kind == "calls")

    def waiting():
        return estimate(job, Layout(dp_shard=4, ep=2), figures, Gpu(0, 1, 1, 1), 4).waiting

    assert waiting() == 1 + 30
    figures["hidden bytes", reduction] = 40e9
    assert waiting() == 1
    figures.update({("hidden bytes", experts): 1e9, ("flops beside", experts): 0.25e12})
    assert waiting() == 0.75  # for as long as it outlasts the matmuls
    figures["flops beside", experts] = 9e12
    assert waiting() == 0.5


def searching(path, world_size, overrides, gpu, **options):
    """A search that leaves the overridden keys alone, as the command's does."""
    plan = Plan(load_job(path, overrides), world_size, 2, **options)
    return Search(plan, gpu, {word.partition("=")[0] for word in overrides})


def step_all(search):
    steps = {}
    for c in search.candidates:
        if not c.error:
            steps[str(c.job.flat())] = c, search.plan.step(c.job, c.layout)
    return steps


def compare_with_all_dry_steps(path, world_size, overrides, expert_load):
    """Searches on devices of many speeds and sizes. Returns the share of layouts that it steps."""
    first = searching(path, world_size, overrides, Gpu(), expert_load=expert_load)
    plan, steps, shares = first.plan, step_all(first), []
    plan.step = lambda job, _: steps[str(job.flat())][1]
    fixed = {word.partition("=")[0] for word in overrides}
    peaks = sorted({peak(figures) for _, figures in steps.values()})
    # From slow matmuls to slow links, and at each size that a further layout just fits in.
    speeds = [(1e-3, 50, 450), (0.1, 50, 450), (1, 5, 450), (1, 1, 1)]
    for speed, room in itertools.product(speeds, peaks):
        gpu = Gpu((room + 1) / USABLE_MEMORY / 2**30, *speed)
        search = Search(plan, gpu, fixed)
        memory, time = search.needs(search.best())
        fitting = [(c, figures) for c, figures in steps.values() if peak(figures) <= room]
        fastest = min(estimate(c.job, c.layout, figures, gpu, 2).step for c, figures in fitting)
        assert memory <= room
        assert f"{time.step:.3g}" == f"{fastest:.3g}", (speed, room)
        for c in search.candidates:  # so none that fits is dropped
            assert c.error or search.needs(c)[0] <= peak(steps[str(c.job.flat())][1]), c.overrides
        shares.append(len(search.stepped) / len(steps))
    return sum(shares) / len(shares)


FEW = "train.global_batch_size=4 train.micro_batch_size=1 parallel.sync_once=false"
TWO_LAYERS = "model.config.num_hidden_layers=2 train.global_batch_size=4"


@pytest.mark.parametrize(
    ("path", "world_size", "overrides"),
    [
        (TOY, 2, f"model.config.depth=2 {FEW}"),
        slow(TOY, 4, "model.config.depth=2 optimizer.state_dtype=float8 parallel.cp=1"),
        slow(TINY, 2, TWO_LAYERS),
        slow(TINY, 2, "LORA train.global_batch_size=4 parallel.sync_once=false"),
        slow("tiny_moe", 2, f"{TWO_LAYERS} parallel.sync_once=false parallel.pp=1 parallel.cp=1"),
        slow(TINY, 2, f"model.config.num_hidden_layers=4 {FEW} float8.recipe=nvfp4"),
    ],
    ids=["a few layouts", "float8 state", "dense", "lora", "mixture", "a high-precision tail"],
)
def test_the_search_finds_the_best_of_all_dry_steps(apart, tmp_path, path, world_size, overrides):
    overrides = overrides.replace("LORA", " ".join(lora_overrides(tmp_path, layers=2))).split()
    load = 1.5 if path == "tiny_moe" else 1
    assert apart(compare_with_all_dry_steps, path, world_size, overrides, load) < 0.8


def test_set_keys_stay_and_the_losers_get_their_reasons():
    def figures(job, layout):
        if layout.cp > 1:
            raise JobError("It broke.")
        checkpoints = job.train.activation_checkpointing
        flops, gib = (2e15, 10) if checkpoints else (1e15, 71)
        return Counter({("flops", "high precision"): flops, ("peak", 0): gib * 2**30})

    keys = ["float8.recipe=none", "parallel.tp=1", "parallel.pp=1", "train.micro_batch_size=1"]
    search = searching(TINY, 4, keys, GPUS["h100"])
    with mock.patch.object(search.plan, "step", figures):
        text = describe_search(search, search.best(), [])
        assert {candidate.layout.tp for candidate in search.candidates} == {1}
        assert "The job as it is, with train.micro_batch_size=1, needs 71.00 GiB." in text
        assert "Plain FSDP needs 71.00 GiB." in text
        assert text.count("It broke.") == 1
        assert "no forecast" in text
        assert text.endswith("train.activation_checkpointing=true")
        with pytest.raises(JobError, match=r"no layout of 4 ranks that fits 90% of 1 GiB.* 10 GiB"):
            Search(search.plan, Gpu(1, 1, 1, 1)).best()


def test_the_printed_command_plans_the_best_to_the_same_figures(apart):
    keys = ("model.config={depth: 1}", "parallel.tp=1")
    flags = ("--world-size=4", "--gpu=H100", "--tflops=0.001", "--expert-load=1.5", "--every-layer")
    found = apart(command, TOY, *keys, *flags, "--search")
    words = shlex.split(found.split("To plan the best:\n")[1].splitlines()[0])
    assert words[:2] == ["fp8dist", "plan"]
    assert {*keys, *flags, *found.splitlines()[-1].split()} <= {*words}
    assert "Tensor parallelism" not in found

    lines = apart(command, *words[2:]).splitlines()
    (best,) = (line for line in found.splitlines() if line.endswith(" best"))
    assert best.startswith(lines[0].partition(",")[0])
    assert "--expert-load has no effect" in lines[0]
    (step,) = (line.split()[4] for line in lines if "step, with the waits" in line)
    (size,) = (line.split()[5:7] for line in lines if "peak, with buffers" in line)
    assert best.split()[-3] == step
    assert " ".join(size) in best


@pytest.mark.parametrize(
    ("flag", "reason"), [("--tflops=1", "needs --gpu, or all of"), ("--gpu=k80", "no preset 'k80'")]
)
def test_a_search_needs_a_device(flag, reason):
    with pytest.raises(JobError, match=reason):
        command(TOY, "--world-size=2", "--search", flag)


@pytest.mark.parametrize(
    ("key", "tps"), [("parallel={tp: 2}", {2}), ("parallel.dp_shard=null", {1, 2})]
)
def test_a_key_may_be_set_through_its_section_or_to_null(key, tps):
    search = searching(TOY, 4, [key], GPUS["h100"])
    assert {candidate.layout.tp for candidate in search.candidates} == tps
    assert len({candidate.layout.dp_shard for candidate in search.candidates}) > 1


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("parallel.cp=2", "suits this model.* parallel.cp: "),
        ("parallel.schedule=zero_bubble", "does not try zero_bubble"),
        ("parallel.tp=1", "^It broke.$"),
    ],
)
def test_a_search_in_which_nothing_runs_gives_the_cause(key, reason):
    with (
        mock.patch.object(Plan, "step", side_effect=JobError("It broke.")),
        pytest.raises(JobError, match=reason),
    ):
        searching(TOY, 4, [key], GPUS["h100"]).best()
