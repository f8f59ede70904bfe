"""What a job computes, in every layout and under every recipe."""

import contextlib
import json
import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8dist.config import recipe_names
from fp8dist.launch.data import batches, corpus
from fp8dist.launch.job.load import load_job
from fp8dist.launch.job.seeds import seed_everything
from fp8dist.launch.training import step
from tests.helpers import sampled
from tests.launch import jobs, toy
from tests.launch.jobs import ONE_BLOCK, TINY, TOY, losses, train, trajectory

SHORT = ("train.steps=3", "train.global_batch_size=6", "data.sequence_length=15")


def test_tensor_parallel_with_fsdp_learns_like_one_rank(tmp_path):
    job = ("train.steps=16", "data.sequence_length=16", "validation.every=0")
    alone = losses(train(1, TINY, tmp_path / "1", *job))
    records = train(4, TINY, tmp_path / "4", *job, "parallel.tp=2", "parallel.dp_shard=2")
    assert [record["step"] for record in records] == list(range(1, 17))
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]
    assert records[-1]["loss"] == pytest.approx(alone[-1], rel=0.01)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return train(1, TINY, tmp_path_factory.mktemp("one"), *SHORT, *TIED_FLOAT32)


TIED_FLOAT32 = ("float8.recipe=none", "model.config.tie_word_embeddings=true", ONE_BLOCK)


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (2, "parallel.tp=2 parallel.sequence_parallel=false"),
        (2, "train.micro_batch_size=2 train.activation_checkpointing=true"),
        (4, "parallel.tp=2 parallel.dp_replicate=2"),
        # 6 sequences on 4 ranks, one at a time: two ranks run an empty micro-batch.
        (4, "parallel.dp_replicate=2 train.micro_batch_size=1"),
    ],
)
def test_weights_batches_and_gradients_do_not_depend_on_the_layout(
    tmp_path, one_rank, world_size, layout
):
    records = train(world_size, TINY, tmp_path, *SHORT, *TIED_FLOAT32, *layout.split())
    for ours, theirs in zip(trajectory(records), trajectory(one_rank), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_job_equals_a_plain_pytorch_loop(tmp_path):
    overrides = ("float8.recipe=none", "optimizer.max_grad_norm=0.05", "train.micro_batch_size=3")
    records = train(2, TOY, tmp_path, *overrides)

    job = load_job(TOY, [f"output_dir={tmp_path}"])
    data = batches.Batches(job, corpus.prepare(job, None), jobs.fake_mesh())
    seed_everything(0, "weights", 0)
    model = toy.Toy()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    def loss_of(batch):
        return F.cross_entropy(model(batch.inputs).transpose(1, 2), batch.targets)

    cosine = [0.1 + 0.45 * (1 + math.cos(math.pi * n / 6)) for n in range(1, 7)]
    for record, factor in zip(records, [0.5, 1, *cosine], strict=True):
        optimizer.zero_grad()
        (loss := loss_of(*data.training(record["step"]))).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        assert norm > 0.05
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * factor
        optimizer.step()
        expected = [loss.item(), norm.item(), 3e-3 * factor]
        assert [record[key] for key in ("loss", "grad_norm", "lr")] == pytest.approx(expected, 1e-5)
    assert records[-1]["val_loss"] == pytest.approx(loss_of(*data.validation()).item(), rel=1e-5)


@pytest.mark.parametrize("recipe", sampled(recipe_names(), "rowwise_with_gw_hp", "mxfp8"))
def test_every_recipe_trains_close_to_float32(tmp_path, one_rank, recipe):
    overrides = (*SHORT, *TIED_FLOAT32, f"float8.recipe={recipe.title()}", "parallel.tp=2")
    ours = losses(train(4, TINY, tmp_path, *overrides))
    assert ours == pytest.approx(losses(one_rank), rel=0.01)
    assert ours != pytest.approx(losses(one_rank), rel=1e-5), "nothing ran in float8"


def test_a_recipe_file_and_skipped_layers(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: rowwise\nlayers:\n  '*.up': none\n")
    by_file = train(1, TOY, tmp_path / "a", f"float8.recipe={tmp_path}/mine.yaml")
    by_skip = train(1, TOY, tmp_path / "b", "float8.skip=[head, '*.up']")
    assert trajectory(by_file) == trajectory(by_skip) != trajectory(train(1, TOY, tmp_path / "c"))


def test_bf16_mixed_precision_follows_float32(tmp_path):
    exact = losses(train(2, TOY, tmp_path / "a"))
    mixed = losses(train(2, TOY, tmp_path / "b", "train.dtype=bfloat16"))
    assert mixed == pytest.approx(exact, rel=0.01)
    assert mixed != exact


def test_activation_checkpointing_recomputes_and_changes_nothing(tmp_path):
    @contextlib.contextmanager
    def counting():
        with mock.patch.object(F, "layer_norm", wraps=F.layer_norm) as norm:
            yield
        print(f"{norm.call_count} norms")

    overrides = ("model.config.dropout=0.1", "float8.recipe=delayed", "validation.every=0")
    for name, calls in (("false", 16), ("true", 32)):
        switch = f"train.activation_checkpointing={name}"
        outcome = jobs.launch(2, TOY, tmp_path / name, *overrides, switch, during=counting)
        assert f"{calls} norms" in outcome.output
    assert trajectory(jobs.metrics(tmp_path / "true")) == trajectory(
        jobs.metrics(tmp_path / "false")
    )


@pytest.mark.parametrize("recipe", sampled(["rowwise", "none"], "rowwise"))
def test_compile_builds_one_training_graph_for_all_blocks(tmp_path, recipe):
    overrides = (*SHORT, "validation.every=0", "train.activation_checkpointing=true")
    overrides += ("parallel.tp=2", "data.sequence_length=16", f"float8.recipe={recipe}")
    compiled = ("train.compile=true", *overrides)
    outcome = jobs.launch(2, TINY, tmp_path / "a", *compiled, during=jobs.counting_graphs)
    assert outcome.output.splitlines().count("1 graphs") == 2, outcome.output
    eager = train(2, TINY, tmp_path / "b", *overrides)
    assert trajectory(jobs.metrics(tmp_path / "a")) == trajectory(eager)


@pytest.mark.exhaustive
def test_a_job_under_inductor_follows_the_eager_one(tmp_path):
    overrides = (*SHORT, "validation.every=0", "parallel.tp=2", "data.sequence_length=16")
    eager = losses(train(2, TINY, tmp_path / "a", *overrides))
    compiled = losses(train(2, TINY, tmp_path / "b", *overrides, "train.compile=true"))
    # Fused norms round differently, which flips a few bytes of the casts after them.
    assert compiled == pytest.approx(eager, rel=1e-3)


def poisoned(*steps):
    """Makes the last rank's loss infinite in these steps."""

    def loss(model, batch, real=step.loss_of):
        is_hit = batch.seed[1] in steps and dist.get_rank() == dist.get_world_size() - 1
        return real(model, batch) * (math.inf if is_hit else 1)

    return mock.patch.object(step, "loss_of", loss)


def test_a_non_finite_step_on_one_rank_is_skipped_on_all(tmp_path):
    overrides = ("float8.recipe=delayed", "validation.every=1", "train.max_skipped_steps=2")
    outcome = jobs.launch(2, TOY, tmp_path, *overrides, during=lambda: poisoned(3, 5))
    records = jobs.metrics(tmp_path)
    assert outcome.code == 0
    assert outcome.output.count("skipped: not finite") == 2
    assert [r["step"] for r in records if r.get("skipped")] == [3, 5]
    assert [r["step"] for r in records if r["loss"] is None] == [3, 5]
    assert records[-1]["val_loss"] < records[3]["val_loss"] < records[1]["val_loss"]


def test_several_non_finite_steps_in_a_row_stop_the_job(tmp_path):
    overrides = ("train.max_skipped_steps=3", "validation.every=1")
    error = jobs.refusal(2, TOY, tmp_path, *overrides, during=lambda: poisoned(3, 4, 5))
    assert "step 5" in error
    assert "3 steps in a row" in error
    assert len({record["val_loss"] for record in jobs.metrics(tmp_path)[1:]}) == 1


def test_the_logs_and_the_record_of_a_run(tmp_path):
    outcome = jobs.launch(2, TOY, tmp_path, "log.tensorboard=true")
    records = jobs.metrics(tmp_path)
    figures = {"loss", "grad_norm", "lr", "tokens_per_second", "peak_memory_gib"}
    assert all(record[key] > 0 for record in records for key in figures)
    assert [record["step"] for record in records if "val_loss" in record] == [4, 8]
    assert outcome.output.count(f"step 8  loss {records[-1]['loss']:.4f}  grad norm") == 1
    assert "8/8" in outcome.output

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) == {*figures, "val_loss"}
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses(records))

    record = json.loads((tmp_path / "run.json").read_text())
    assert record["job"]["optimizer"]["lr"] == 3e-3
    assert record["job"]["optimizer"]["betas"] == [0.9, 0.95]
    assert record["launches"][0]["versions"]["torch"].startswith(torch.__version__.split("+")[0])


@pytest.mark.exhaustive  # tests/kernels/test_job.py has a case for `make test`
@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
def test_the_triton_kernels_give_the_losses_of_the_reference(tmp_path):
    script = """
import sys
from tests.kernels import interpreter
interpreter.patch()
from triton.runtime.interpreter import InterpretedFunction as Kernel
from unittest import mock
from fp8dist.launch.run import worker
from tests.kernels.test_job import only_exact_kernels
chosen = only_exact_kernels()
with mock.patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as launches:
    assert worker.run(sys.argv[1], sys.argv[2:]) == 0
assert launches.call_count > 20
"""
    small = ["model.config.num_hidden_layers=1", "train.global_batch_size=2", "validation.every=0"]
    small += ["model.config.hidden_size=32", "model.config.intermediate_size=48", *SHORT[::2]]
    env = {"FP8DIST_BACKEND": "triton", "TRITON_INTERPRET": "1", "PYTHONPATH": str(jobs.ROOT)}
    command = [sys.executable, "-c", script, TINY, "output_dir=triton", *small]
    outcome = jobs.execute(command, tmp_path, **env)
    assert outcome.code == 0, outcome.output
    reference = train(1, TINY, tmp_path / "reference", *small)
    assert trajectory(jobs.metrics(tmp_path / "triton")) == trajectory(reference)
