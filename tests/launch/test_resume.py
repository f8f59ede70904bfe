"""Checkpoints, and folders that a job must leave alone."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import pickle
import re
import resource
import shutil
import signal
import zlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from fp8dist.config import load_recipe
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.data.order import Order
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import migrations, record
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import user_code
from fp8dist.launch.run import logs, loop, metrics
from fp8dist.launch.run import train as train_module
from tests.launch import jobs, toy
from tests.launch.jobs import ONE_BLOCK, TINY, TOY, losses, refusal, snapshot, train, trajectory
from tests.launch.test_training import poisoned

# Dropout and delayed scaling give the job all the state that it can have.
STATEFUL = ("model.config.dropout=0.1", "float8.recipe=delayed")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(2, TOY, folder, *STATEFUL)
    return folder


@pytest.fixture
def unbroken(finished):
    return trajectory(jobs.metrics(finished))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_the_last_few_checkpoints_are_kept(finished):
    assert names(finished) == ["step-00000004", "step-00000006", "step-00000008"]


def test_resuming_repeats_no_step_and_changes_no_bit(run, unbroken):
    for newer in names(run)[1:]:
        shutil.rmtree(run / "checkpoints" / newer)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert trajectory(train(2, TOY, run, *STATEFUL)) == unbroken
    launches = json.loads((run / "run.json").read_text())["launches"]
    assert [launch["from_step"] for launch in launches] == [0, 4]


def test_validation_leaves_no_trace_in_training(tmp_path, finished):
    records = train(2, TOY, tmp_path, *STATEFUL, "validation.every=1")
    assert losses(records) == losses(jobs.metrics(finished))


def test_resuming_right_after_a_skipped_step(tmp_path):
    whole = train(2, TOY, tmp_path / "a", *STATEFUL, during=lambda: poisoned(1, 4))
    train(2, TOY, tmp_path / "b", *STATEFUL, "train.steps=4", during=lambda: poisoned(1, 4))
    assert trajectory(train(2, TOY, tmp_path / "b", *STATEFUL)) == trajectory(whole)


def test_a_finished_job_is_left_as_it_is(run):
    before = snapshot(run)
    outcome = jobs.launch(2, TOY, run, *STATEFUL)
    assert (outcome.code, snapshot(run)) == (0, before)
    assert "already at step 8" in outcome.output


@pytest.mark.parametrize(("recipe", "tolerance"), [("none", 1e-5), ("delayed", 1e-2)])
def test_resuming_under_other_layouts(tmp_path, recipe, tolerance):
    job = [f"float8.recipe={recipe}", "model.config.tie_word_embeddings=true", ONE_BLOCK]
    job += ["data.sequence_length=16", "train.global_batch_size=4", "validation.every=0"]
    train(4, TINY, tmp_path / "moved", *job, "train.steps=2", "parallel.tp=2")
    train(2, TINY, tmp_path / "moved", *job, "train.steps=4")
    moved = train(1, TINY, tmp_path / "moved", *job, "train.steps=6")
    alone = train(1, TINY, tmp_path / "alone", *job, "train.steps=6")
    assert losses(moved) == pytest.approx(losses(alone), rel=tolerance)


def test_delayed_scales_do_not_clip_the_first_step_on_more_ranks(tmp_path):
    job = ["float8.recipe=delayed", "data.sequence_length=16", "validation.every=0", ONE_BLOCK]
    train(1, TINY, tmp_path / "grown", *job, "train.steps=1")
    grown = train(4, TINY, tmp_path / "grown", *job, "train.steps=2")
    alone = train(1, TINY, tmp_path / "alone", *job, "train.steps=2")
    assert grown[1]["grad_norm"] == pytest.approx(alone[1]["grad_norm"], rel=1e-3)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("__1_0.distcp", truncate, "of its"),
        ("__0_0.distcp", flip_a_bit, "fails its checksum"),
        (".metadata", os.remove, "is missing"),
        ("manifest.json", truncate, "unreadable"),
        ("manifest.json", edit('"step": 8', '"step": 9'), "says that it is step 9"),
        ("manifest.json", edit("__1_0", "__2_0"), "no checksum for __1_0"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, unbroken, name, damage, said):
    damage(run / "checkpoints" / "step-00000008" / name)
    outcome = jobs.launch(2, TOY, run, *STATEFUL)
    (warning,) = [line for line in outcome.output.splitlines() if "is damaged" in line]
    assert all(part in warning for part in ("step-00000008", name, said, "Using step-00000006"))
    assert trajectory(jobs.metrics(run)) == unbroken
    assert any(".damaged" in name for name in names(run))


def test_with_no_whole_checkpoint_the_job_does_not_start_over(run):
    for name in names(run):
        truncate(run / "checkpoints" / name / ".metadata")
    before = snapshot(run)
    assert "no earlier checkpoint is whole" in refusal(2, TOY, run, *STATEFUL)
    assert snapshot(run) == before


def test_a_later_checkpoint_format_is_refused(run):
    manifest = run / "checkpoints" / "step-00000008" / "manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    assert "has checkpoint format 2" in refusal(2, TOY, run, *STATEFUL)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("optimizer.lr=1e-3", "optimizer.lr was 0.003 and is now 0.001"),
        ("model.config.depth=3", "model.config was"),
        ("float8.recipe=rowwise", "float8.recipe differs"),
    ],
)
def test_a_folder_with_another_job_is_refused(run, change, said):
    before = snapshot(run)
    assert said in refusal(2, TOY, run, *STATEFUL, "train.steps=10", change)
    assert snapshot(run) == before


def test_a_run_older_than_a_key_keeps_what_it_did_without_it(run, tmp_path, monkeypatch):
    def resumed(folder, *overrides):
        return load_job(TOY, [f"output_dir={folder}", *STATEFUL, *overrides])

    monkeypatch.setitem(migrations.FORMER_DEFAULTS, "optimizer.eps", 0.5)
    assert resumed(run).optimizer.eps == 1e-8
    stored = json.loads((run / "run.json").read_text())
    del stored["job"]["optimizer"]["eps"]
    (run / "run.json").write_text(json.dumps(stored))
    assert resumed(tmp_path / "new").optimizer.eps == 1e-8
    record.write(resumed(run), stored["contents"], {}, 8)
    assert resumed(run).optimizer.eps == 0.5
    with pytest.raises(ValueError, match=r"optimizer.eps was 0.5 and is now 1e-08"):
        record.check_same(resumed(run, "optimizer.eps=1e-8"), {})


def test_data_may_move_but_not_change(tmp_path):
    for name, text in (
        ("a", "to be or not "),
        ("moved", "to be or not "),
        ("new", "to do or die "),
    ):
        (tmp_path / f"{name}.txt").write_text(text * 50)
    run = tmp_path / "run"
    train(1, TOY, run, f"data.files={tmp_path}/a.txt", "train.steps=1")
    assert len(train(1, TOY, run, f"data.files={tmp_path}/moved.txt", "train.steps=2")) == 2
    assert "content of data differs" in refusal(1, TOY, run, f"data.files={tmp_path}/new.txt")


def test_a_renamed_project_resumes_and_exports(tmp_path):
    old, new, last = (tmp_path / name for name in ("old", "new", "last"))
    old.mkdir()
    for name in ("toy.py", "toy.yaml"):
        shutil.copy(jobs.HERE / name, old)
    train(1, old / "toy.yaml", old / "run", "train.steps=1")
    old.rename(new)
    export_run(new / "run", tmp_path / "served")
    assert len(train(1, new / "toy.yaml", new / "run", "train.steps=2")) == 2

    # The finished run stays behind, and the factory is edited.
    run = (new / "run").rename(tmp_path / "run")
    edit("A user's", "My")(new.rename(last) / "toy.py")
    user_code._run_file.cache_clear()
    with pytest.raises(ValueError, match=r"toy.py is gone. Run the job's"):
        export_run(run, tmp_path / "again")
    assert (
        "model.factory has changed"
        in jobs.launch(1, last / "toy.yaml", run, "train.steps=2").output
    )
    export_run(run, tmp_path / "again")


@pytest.mark.parametrize("format", [1, 2])
def test_a_base_model_may_move_but_not_change(tmp_path, format):
    def job(base):
        return load_job(TINY, [f"output_dir={tmp_path}", f"model.name={tmp_path / base}"])

    for base, weights in (("a/base", "1"), ("copy", "1"), ("tuned", "2")):
        (tmp_path / base).mkdir(parents=True)
        (tmp_path / base / "config.json").write_text('{"rope_theta": 1}')
        (tmp_path / base / "model.safetensors").write_text(weights)
    record.write(job("a/base"), {"data": "", "float8.recipe": "none"}, {}, 0)
    if format == 1:
        edit('"sources"', '"unknown"')(tmp_path / "run.json")
    record.check_same(job("copy"), {})
    with pytest.raises(ValueError, match=r"model.name was"):
        record.check_same(job("tuned"), {})
    (tmp_path / "a").rename(tmp_path / "b")
    record.check_same(job("b/base"), {})
    record.write(job("b/base"), {"data": "", "float8.recipe": "none"}, {}, 0)
    edit("1", "2")(tmp_path / "b/base/config.json")
    with pytest.raises(ValueError, match=r"config.json of model.name differs"):
        record.check_same(job("b/base"), {})


def test_a_recipe_stored_before_a_field_existed_is_the_same():
    text = load_recipe("delayed").to_yaml()
    assert record.is_same_recipe(text.replace("amax_margin: 0\n", ""), text)
    assert not record.is_same_recipe(text.replace("amax_margin: 0", "amax_margin: 1"), text)


@pytest.mark.parametrize(
    "optimizer",
    [[], ["optimizer.name=torch.optim:SGD", "optimizer.options.momentum=0.9"]],
    ids=["adamw", "sgd"],
)
def test_a_layer_that_the_factory_lost_is_refused(tmp_path, optimizer):
    def without_a_block():
        shallower = functools.partial(toy.Toy, depth=1)
        return mock.patch.object(train_module, "constructor", return_value=shallower)

    job = (2, TOY, tmp_path, *optimizer)
    train(*job, "train.steps=1")
    assert "has trained blocks.1." in refusal(*job, during=without_a_block)


@pytest.mark.parametrize(
    ("log", "is_copied"),
    [
        (b'{"step": 1}\n\n \n{"step": 2}\n', False),
        (b'{"step": 1}\r\n{"step": 2}', False),
        (b'{"step": 1}\nmy note\n\0\0\n[]\n{"step": 2}\n', True),
        (b'{"step": 1}\n{"step": 3}\n{"step": 2}\n{"st', True),
    ],
)
def test_no_line_of_a_log_is_erased(tmp_path, log, is_copied):
    for _ in range(2):
        (path := tmp_path / "metrics.jsonl").write_bytes(log)
        assert logs.rewind(path, 2) == 2
        assert path.read_bytes() == b'{"step": 1}\n{"step": 2}\n'
    assert [old.read_bytes() for old in tmp_path.glob("*.old-*")] == [log, log] * is_copied


def test_without_its_checkpoints_a_run_says_so_and_keeps_its_log(run, tmp_path):
    log = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    assert "unmounted, which is missing" in refusal(2, TOY, run, *STATEFUL)
    (run / "checkpoints").unlink()
    output = jobs.launch(2, TOY, run, *STATEFUL, "train.steps=1").output
    assert "checkpoints is missing. Starting again" in output
    assert (run / "metrics.old-1.jsonl").read_bytes() == log


def test_damaged_model_files_stop_an_export_until_the_job_mends_them(run, tmp_path):
    before = snapshot(run)
    os.truncate(run / "model" / "recipe.yaml", 200)  # defaults would make up for a smaller loss
    with pytest.raises(ValueError, match=r"recipe.yaml is missing or damaged"):
        export_run(run, tmp_path / "served")
    assert "written again" in jobs.launch(2, TOY, run, *STATEFUL).output
    assert snapshot(run) == before


def test_a_recipe_that_is_written_again_may_have_fields_that_its_record_lacks(run, tmp_path):
    edit(r"dequantize_for_backward: false\n", "")(run / "run.json")
    assert "dequantize" not in (run / "run.json").read_text()
    assert export_run(run, tmp_path / "served").format == "bf16"


def test_another_programs_output_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    assert "holds another job's metrics.jsonl" in refusal(2, TOY, tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "metrics.jsonl": b"theirs"}


def test_a_refused_job_does_not_claim_its_folder(tmp_path):
    assert "too little data" in refusal(2, TOY, tmp_path, "data.sequence_length=100_000")
    train(2, TOY, tmp_path, "train.steps=1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, unbroken, number):
    def interrupted():
        def update(optimizer, lr, real=loop.update):
            if dist.get_rank() == 1 and lr == 3e-3:  # step 2, after the ranks have compared notes
                signal.raise_signal(number)
            real(optimizer, lr)

        return mock.patch.object(loop, "update", update)

    assert jobs.launch(2, TOY, tmp_path, *STATEFUL, during=interrupted).code == 143
    assert names(tmp_path)[-1] == "step-00000003"
    assert trajectory(train(2, TOY, tmp_path, *STATEFUL)) == unbroken


@contextlib.contextmanager
def file_size_limit(rank, size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_on_one_rank_loses_nothing(tmp_path, unbroken):
    train(2, TOY, tmp_path, *STATEFUL, "train.steps=4")
    error = refusal(2, TOY, tmp_path, *STATEFUL, during=lambda: file_size_limit(1, 30_000))
    assert "Could not save" in error
    assert names(tmp_path) == ["step-00000002", "step-00000004"]
    assert trajectory(train(2, TOY, tmp_path, *STATEFUL)) == unbroken


def test_a_log_that_cannot_be_written_stops_the_job_after_a_save(tmp_path):
    def failing():
        return mock.patch.object(metrics, "_append", side_effect=OSError(27, "File too large"))

    train(2, TOY, tmp_path, "train.steps=2")
    error = refusal(2, TOY, tmp_path, "checkpoint.every=0", during=failing)
    assert re.search("Stopped after saving step 4. .*metrics.jsonl: File too large", error)
    assert [record["step"] for record in train(2, TOY, tmp_path)] == [1, 2, 5, 6, 7, 8]


def test_data_that_cannot_be_read_stops_the_job_after_a_save(tmp_path, unbroken):
    def unreadable():
        def read(batches, step, real=Batches._read):
            if (dist.get_rank(), step) == (1, 5):
                raise FileNotFoundError(2, "No such file", "a.tokens")
            return real(batches, step)

        return mock.patch.object(Batches, "_read", read)

    error = refusal(2, TOY, tmp_path, *STATEFUL, "checkpoint.every=0", during=unreadable)
    assert "Stopped after saving step 4. a.tokens: No such file" in error
    assert losses(train(2, TOY, tmp_path, *STATEFUL)) == [step[1] for step in unbroken]


def test_validation_data_that_cannot_be_read_does_so_too(tmp_path):
    def unreadable():
        def update(optimizer, lr, real=loop.update):
            patches.enter_context(
                mock.patch.object(Order, "validation", side_effect=OSError("Gone"))
            )
            real(optimizer, lr)

        patches = contextlib.ExitStack()
        patches.enter_context(mock.patch.object(loop, "update", update))
        return patches

    error = refusal(2, TOY, tmp_path, "checkpoint.every=0", during=unreadable)
    assert "Stopped after saving step 4. Gone" in error
    assert "val_loss" not in jobs.metrics(tmp_path)[-1]


def test_a_record_that_is_damaged_during_the_job_costs_no_checkpoint(tmp_path):
    def damaging():
        def update(optimizer, lr, real=loop.update):
            shutil.copy(tmp_path / "run.json", tmp_path / "copy")
            (tmp_path / "run.json").write_text("{")
            real(optimizer, lr)

        return mock.patch.object(loop, "update", update)

    train(1, TOY, tmp_path, "train.steps=1", during=damaging)
    (tmp_path / "copy").replace(tmp_path / "run.json")
    assert "Resuming from" in jobs.launch(1, TOY, tmp_path, "train.steps=2").output


def test_a_checkpoint_that_was_moved_and_linked_back_is_not_deleted(run, tmp_path):
    for name in ("step-00000004", "step-00000008"):
        (run / "checkpoints" / name).symlink_to(
            (run / "checkpoints" / name).rename(tmp_path / name)
        )
    (run / "checkpoints" / "step-00000002.partial").symlink_to(tmp_path / "step-00000004")
    moved = snapshot(tmp_path / "step-00000004")
    (tmp_path / "step-00000008").rename(tmp_path / "unmounted")
    assert "step-00000008, which is missing" in refusal(2, TOY, run, *STATEFUL)
    (tmp_path / "unmounted").rename(tmp_path / "step-00000008")
    export_run(run / "checkpoints" / "step-00000004", tmp_path / "served")
    train(2, TOY, run, *STATEFUL, "train.steps=10")
    assert names(run) == ["step-00000006", "step-00000008", "step-00000010"]
    assert snapshot(tmp_path / "step-00000004") == moved


@pytest.mark.parametrize("other", ["new", "format-2"])
def test_another_runs_checkpoint_is_refused(run, tmp_path, other):
    source = jobs.ROOT / "tests" / "released" / other / "run"
    if other == "new":
        train(1, TOY, source := tmp_path / "other", *STATEFUL, "train.seed=1", "train.steps=2")
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(source / "checkpoints", run / "checkpoints")
    assert "belongs to another run" in refusal(2, TOY, run, *STATEFUL)
    with pytest.raises(ValueError, match="belongs to another run"):
        export_run(run, tmp_path / "served")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def replace_file(checkpoint, name, content):
    """With a checksum that fits, as in a run that someone has prepared."""
    (checkpoint / name).write_bytes(content)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] = [len(content), zlib.crc32(content)]
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("where", ["index", "value"])
def test_a_checkpoint_runs_no_code(run, tmp_path, where):
    last, trace = run / "checkpoints" / "step-00000008", tmp_path / "trace"
    index = Touches(trace)
    if where == "value":
        torch.save(index, value := io.BytesIO())
        replace_file(last, "__9_0.distcp", value.getvalue())
        index = dcp.FileSystemReader(last).read_metadata()
        place = dataclasses.replace(
            next(iter(index.storage_data.values())),
            relative_path="__9_0.distcp",
            offset=0,
            length=len(value.getvalue()),
        )
        index.state_dict_metadata["model.blocks.0.up.bias"] = dcp.BytesStorageMetadata()
        index.storage_data[dcp.metadata.MetadataIndex("model.blocks.0.up.bias")] = place
    replace_file(last, ".metadata", pickle.dumps(index))
    said = "Nothing in it was run" if where == "index" else "could run code"
    assert said in refusal(2, TOY, run, *STATEFUL)
    with pytest.raises(ValueError, match=said):
        export_run(run, tmp_path / "served")
    assert not trace.exists()


def test_a_longer_run_does_not_lift_the_rate(tmp_path):
    def rates(folder, steps, *more):
        outcome = jobs.launch(
            1, TOY, tmp_path / folder, "optimizer.decay_until=null", f"train.steps={steps}", *more
        )
        return [step["lr"] for step in jobs.metrics(tmp_path / folder)], outcome.output

    short, _ = rates("finished", 6)
    shutil.copytree(tmp_path / "finished", tmp_path / "stopped")
    longer, said = rates("finished", 8)
    assert longer == [*short, short[-1], short[-1]]
    assert "stays at 3.00e-04" in said
    asked, _ = rates("finished", 9, "optimizer.decay_until=30")
    assert asked[-1] > 7 * short[-1]

    shutil.rmtree(tmp_path / "stopped" / "checkpoints" / "step-00000006")
    stretched, _ = rates("stopped", 10)
    assert stretched[:4] == short[:4]
    assert short[3] > stretched[4] > short[4]
    assert stretched[-1] == pytest.approx(short[-1])
    shutil.rmtree(tmp_path / "stopped" / "checkpoints" / "step-00000010")
    assert rates("stopped", 10)[0] == stretched
