"""Jobs with mixtures of experts: their layouts, their balance, and their checkpoints."""

import contextlib
import json
from unittest import mock

import pytest
import torch

from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import Job
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.training.balance import watch_routers
from fp8dist.layers import shared_expert
from tests.architectures import FAMILIES, load, tiny
from tests.launch import jobs
from tests.launch.layouts import assert_same_steps, slow

FLOAT8 = "float8.recipe=rowwise"
FIGURES = ("loss", "grad_norm", "balancing_loss", "busiest_expert", "idle_experts")


@pytest.fixture(scope="module")
def mixtures(layouts, tmp_path_factory):
    """Trains two layers of four experts, on packed documents that end in padding."""
    alone = {}

    def train(ranks, family, overrides, folder=None, run=jobs.train, **options):
        if ranks == 1 and folder is None and (family, overrides) in alone:
            return alone[family, overrides]
        job = json.loads(layouts.job(family).read_text())
        config = job["model"]["config"] | {"num_hidden_layers": 2}
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][:2]
        if "num_local_experts" in FAMILIES[family]:
            config |= {"num_local_experts": 4, "router_aux_loss_coef": 0.5}
        path = tmp_path_factory.mktemp("job") / "job.yaml"
        path.write_text(json.dumps(job | {"model": {"config": config}, "validation": {"every": 0}}))
        records = run(ranks, path, folder or path.with_name("run"), *overrides.split(), **options)
        if ranks == 1 and folder is None:
            alone[family, overrides] = records
        return records

    return train


def assert_same_figures(ours, theirs, rel=1e-4):
    assert ours.keys() == theirs.keys()
    for key in ours.keys() & FIGURES:
        assert ours[key] == pytest.approx(theirs[key], rel=rel), key


@pytest.mark.parametrize(
    "family", ["mixtral", *map(slow, ("qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"))]
)
def test_four_ranks_begin_as_one_does_and_learn(mixtures, family):
    ours = mixtures(4, family, f"{FLOAT8} parallel.ep=2 train.steps=6")
    # An expert's weight gradient has scales along its tokens, which the layout regroups.
    alone = mixtures(1, family, f"{FLOAT8} train.steps=1")[0]
    assert_same_figures(ours[0] | {"grad_norm": 0}, alone | {"grad_norm": 0}, rel=1e-5)
    assert ours[0]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=2e-3)
    assert ours[-1]["loss"] < ours[0]["loss"] - 1


@pytest.mark.parametrize(
    ("ranks", "family", "layout"),
    [
        (4, "mixtral", "parallel.tp=2 parallel.ep=4 train.activation_checkpointing=true"),
        slow(4, "mixtral", "parallel.ep=2 parallel.dp_replicate=2"),
        slow(4, "mixtral", "parallel.ep=2 parallel.cp=2 parallel.tp=2"),
        slow(4, "mixtral", "parallel.ep=2 parallel.pp=2"),
        slow(3, "mixtral", ""),  # a rank repeats a sequence, and FSDP splits inside each expert
        slow(2, "mixtral", "parallel.tp=2 train.micro_batch_size=4"),
        slow(4, "deepseek_v3", "parallel.ep=2 parallel.tp=2"),
        slow(4, "gpt_oss", "parallel.ep=2 parallel.tp=2 parallel.sequence_parallel=false"),
    ],
)
def test_no_figure_depends_on_the_layout(mixtures, ranks, family, layout):
    for pair in zip(mixtures(ranks, family, layout), mixtures(1, family, ""), strict=True):
        assert_same_figures(*pair)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        "float8.reduce=true optimizer.state_dtype=float8 float8.recipe=blockwise",
        "float8.recipe=delayed train.dtype=bfloat16 parallel.sync_once=true",
        "float8.recipe=rowwise float8.fuse=true parallel.tp=2",
    ],
)
def test_the_other_options_work_where_fsdp_splits_each_expert(mixtures, tmp_path, options):
    """Two experts on four ranks. The run is saved, resumed on two and exported."""
    # At a real rate, AdamW would turn the first step's rounding into other weights for the second.
    options += " model.config.n_routed_experts=2 optimizer.lr=1e-6"
    mixtures(4, "deepseek_v3", f"{options} parallel.ep=2 train.steps=1", tmp_path / "run")
    ours = mixtures(2, "deepseek_v3", options, tmp_path / "run")
    alone = mixtures(1, "deepseek_v3", options.replace("parallel.tp=2", ""))
    assert_same_steps(ours, alone, rel=0.05)  # each option rounds in its own way
    report = export_run(tmp_path / "run", tmp_path / "served", format="compressed-tensors")
    assert not report.stacked
    assert load(tmp_path / "served")(torch.arange(8)[None]).logits.isfinite().all()


@pytest.mark.exhaustive
def test_compiled_blocks_equal_eager_ones(mixtures):
    layout = "parallel.tp=2 parallel.ep=2 train.activation_checkpointing=true train.compile=true"
    ours = mixtures(2, "deepseek_v3", layout, during=jobs.traced_but_not_lowered)
    assert_same_steps(ours, mixtures(1, "deepseek_v3", ""))


def test_the_report_shows_the_load_and_a_remedy_that_names_the_experts(mixtures, tmp_path):
    from fp8dist.launch.report.page import report  # the other tests need no matplotlib

    mixtures(1, "mixtral", f"{FLOAT8} log.numerics_every=1 train.steps=1", tmp_path)
    record = json.loads((tmp_path / "numerics.jsonl").read_text())
    cast = next(c for c in record["casts"] if c["layer"].endswith("1.mlp.experts[down_proj]"))
    cast |= {"weak_channels": 5, "worst_channel_snr_db": 0}
    (tmp_path / "numerics.jsonl").write_text(json.dumps(record))
    text = report([tmp_path], None, tmp_path / "report.html")
    assert "  model.layers.1.mlp.experts: none" in text
    assert f"{jobs.metrics(tmp_path)[0]['busiest_expert']:.2f}×" in text
    assert "The load of the experts" in (tmp_path / "report.html").read_text()


def test_a_run_resumes_under_another_ep(mixtures, tmp_path):
    mixtures(2, "mixtral", "parallel.ep=2 train.steps=1", tmp_path)
    resumed = mixtures(4, "mixtral", "parallel.ep=2 train.steps=2", tmp_path)
    assert_same_steps(resumed, mixtures(1, "mixtral", ""))
    assert len(mixtures(1, "mixtral", "train.steps=3", tmp_path)) == 3


def test_a_run_from_before_the_keys_resumes_without_them(mixtures, tmp_path):
    off = f"{FLOAT8} float8.experts=false train.balancing_loss=false"
    mixtures(1, "mixtral", f"{off} train.steps=1", tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["job"]["float8"]["experts"], stored["job"]["train"]["balancing_loss"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    resumed = mixtures(1, "mixtral", FLOAT8, tmp_path)
    assert jobs.trajectory(resumed) == jobs.trajectory(mixtures(1, "mixtral", off))
    assert "balancing_loss" not in resumed[-1]


def test_the_balancing_loss_is_transformers_for_each_layer_and_sequence():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    ours, theirs = (tiny("mixtral", num_hidden_layers=2, router_aux_loss_coef=3.0) for _ in "ab")
    tokens, mask = torch.randint(256, (2, 9)), torch.arange(9) < torch.tensor([[9], [5]])
    logits = theirs(tokens, output_router_logits=True).router_logits
    expected = sum(
        load_balancing_loss_func((layer.view(2, 9, -1)[i],), 11, 2, mask[i]) * mask[i].sum() / 28
        for layer in logits
        for i in range(2)
    )
    (3.0 * expected).backward()

    mesh = jobs.fake_mesh()
    mesh.cp = None
    balance = watch_routers(Job(output_dir="unused", model={}), ours, mesh)
    balance.batch = MicroBatch(tokens, torch.where(mask, tokens, -100), tokens, 1 / 14, (0,))
    (0 * ours(tokens).logits.sum()).backward()
    assert balance.sums[:, 0].mean().item() == pytest.approx(expected.item())
    for actual, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        if wanted.grad is not None:
            torch.testing.assert_close(actual.grad, wanted.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.exhaustive
def test_a_routers_bias_moves_only_on_request_and_evens_the_load(mixtures):
    frozen = "optimizer.lr=1e-9 train.steps=5 train.micro_batch_size=4"
    fixed = mixtures(1, "deepseek_v3", frozen)
    moved = mixtures(1, "deepseek_v3", f"{frozen} optimizer.router_bias_rate=0.03")
    assert moved[0]["busiest_expert"] == fixed[0]["busiest_expert"]
    assert moved[-1]["busiest_expert"] < fixed[-1]["busiest_expert"]


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("mixtral", "parallel.ep=4", "4 does not divide their 2"),
        ("mixtral", "parallel.ep=2 model.config.num_local_experts=5", "a layer's 5 experts"),
        ("mixtral", "optimizer.router_bias_rate=0.1", "no router of this model has"),
        ("llama", "parallel.ep=2", "no expert module"),
    ],
)
def test_what_cannot_work_is_refused(mixtures, family, overrides, message):
    assert message in mixtures(2, family, overrides, run=jobs.refusal)


@contextlib.contextmanager
def telling_of_shared_experts():
    real = shared_expert.run_ahead

    def run_ahead():
        real()
        print(f"[ahead: {shared_expert._call.get().result is not None}]")

    with mock.patch.object(shared_expert, "run_ahead", run_ahead):
        yield


def test_a_job_runs_the_shared_expert_during_the_dispatch(layouts, tmp_path):
    keys = (jobs.ONE_BLOCK, "parallel.ep=2", "train.steps=1", "validation.every=0")
    job = layouts.job("deepseek_v3")
    outcome = jobs.launch(2, job, tmp_path, *keys, during=telling_of_shared_experts)
    assert outcome.code == 0, outcome.output
    assert "[ahead: True]" in outcome.output
    assert "[ahead: False]" not in outcome.output
