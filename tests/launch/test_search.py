"""`fp8dist plan --search`: what it ranks first, what it steps, and what it prints."""

from collections import Counter
from unittest import mock

import pytest

from fp8dist.launch.job import JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.load import load_job
from fp8dist.launch.plan import planner, search
from fp8dist.launch.plan.probe import Collective
from fp8dist.launch.plan.timing import Speeds, estimate
from tests.launch.jobs import TINY, TOY
from tests.launch.test_plan import command

H100 = Speeds(989, 50, 450)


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
    time = estimate(job, layout, figures, Speeds(1, 1, 10), ranks_per_node=2)
    assert list(time.bounds.values()) == [6, 3 + 1, 2]
    assert (time.waiting, time.bubble, time.step) == (2 + 3, (6 + 2) / 4, 13)


def test_a_step_waits_for_the_experts_tokens_and_not_for_a_float8_reduction():
    job, figures = load_job(TINY), Counter()
    for ranks, given in [((0, 1), 2e9), ((0, 1, 2, 3), 40e9)]:
        collective = Collective("all_to_all", ranks)
        figures.update({("calls", collective): 1, ("bytes", collective): given})
    assert estimate(job, Layout(dp_shard=4, ep=2), figures, Speeds(1, 1, 1), 4).waiting == 1


def searched(needs, *overrides, **options):
    """A search whose dry steps need the given GiB in turn, and the layouts that it stepped."""
    job = load_job(
        "llama3_70b", ["float8.recipe=none", "model.config.num_hidden_layers=8", *overrides]
    )
    results = [n if isinstance(n, Exception) else Counter({("peak", 0): n * 2**30}) for n in needs]
    with mock.patch.object(planner, "figures_of", side_effect=results) as stepped:
        found = search.search(job, 16, 8, H100, 78, **options)
    return found, [call.args[0] for call in stepped.call_args_list]


def test_a_dry_step_has_the_last_word_and_set_keys_stay():
    needs = [71, JobError("It broke."), 10, 10, 10]
    found, stepped = searched(needs, "parallel.tp=2", fixed=frozenset({"parallel.tp"}))
    assert found.considered > 100
    assert [job.parallel.tp for job in stepped] == [2] * 5
    assert [reason for _, reason in found.rejected] == ["It needs 71 GiB.", "It broke."]
    assert f"Not {found.rejected[1][0].layout}, " in search.describe(found)
    assert len({candidate.split() for candidate in found.fitting}) == 3
    with pytest.raises(JobError, match=r"no layout of 16 ranks that fits 90% of 78 GiB.*500 GiB"):
        searched([500])


def test_the_printed_overrides_are_a_job_that_fits(apart):
    job = (TOY, "model.config.depth=1", "parallel.tp=1")
    text = apart(command, *job, "--world-size=4", "--search", "--gpu=H100")
    overrides = text.split("as overrides:\n")[1].splitlines()[0].split()
    assert str(load_job(TOY, overrides).layout(4, 8)) in text


@pytest.mark.parametrize(
    ("flag", "reason"), [("--tflops=1", "needs --gpu, or all of"), ("--gpu=k80", "no preset 'k80'")]
)
def test_a_search_needs_a_device(flag, reason):
    with pytest.raises(JobError, match=reason):
        command(TOY, "--world-size=2", "--search", flag)
