"""The validation before the first step, the best checkpoint, and `fp8dist eval`."""

import contextlib
import functools
import json
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8dist.launch.data import tokenizing
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from fp8dist.launch.report.page import report
from fp8dist.launch.run import loop
from tests.architectures import stored, tiny
from tests.launch import jobs
from tests.launch.jobs import TINY, TOY, evaluated, snapshot, train
from tests.launch.layouts import slow
from tests.launch.test_resume import STATEFUL, names

TEXT = "One byte for each value, and a scale for each row. " * 3


def near(loss):
    return pytest.approx(loss, abs=1e-6)  # six places are printed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(2, TOY, folder, *STATEFUL, "log.tensorboard=true")
    return folder


def test_the_first_validation_changes_no_step(run, tmp_path):
    def steps(records):
        return [(record["loss"], record["grad_norm"]) for record in records]

    without, records = train(2, TOY, tmp_path, *STATEFUL, "validation.every=0"), jobs.metrics(run)
    assert steps(without) == steps(records)
    assert [["initial_val_loss" in r for r in log] for log in (without, records)] == [
        [False] * 8,
        [True] + [False] * 7,
    ]
    first = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("val_loss")[0]
    assert (first.step, first.value) == (0, pytest.approx(records[0]["initial_val_loss"]))


def test_it_repeats_what_a_run_logged_and_changes_nothing(run, tmp_path):
    before, records = snapshot(run), jobs.metrics(run)
    assert evaluated(2, run) == near(records[7]["val_loss"])
    assert evaluated(2, run / "checkpoints" / "step-00000004") == near(records[3]["val_loss"])
    for folder in (run, tmp_path / "new"):
        untrained = evaluated(2, TOY, f"output_dir={folder}", *STATEFUL)
        assert untrained == near(records[0]["initial_val_loss"])
    assert (snapshot(run), [*tmp_path.iterdir()]) == (before, [])


def test_a_runs_tokens_are_read_and_its_files_are_found_after_a_move(tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "a.txt").write_text(TEXT * 3)
    (record,) = train(1, TOY, old / "run", f"data.files={old}/*.txt", "train.steps=1")
    new = old.rename(tmp_path / "new")
    no_tokenizing = mock.patch.object(tokenizing, "tokenize", side_effect=AssertionError)
    outcome = jobs.evaluate(1, new / "run", during=lambda: no_tokenizing)
    assert f"validation loss {record['val_loss']:.6f}" in outcome.output
    assert "warning" not in outcome.output
    (new / "a.txt").write_text(TEXT * 4)
    assert "may have trained on these tokens" in jobs.evaluate(1, new / "run").output
    (new / "a.txt").rename(other := tmp_path / "b.txt")
    assert "found no" in jobs.only_error(jobs.evaluate(1, new / "run"))
    assert "38 sequences of" in jobs.evaluate(1, new / "run", f"validation.files={other}").output


@pytest.mark.parametrize(
    ("trained", "layout"),
    [
        ("lora.rank=2", "parallel.tp=2"),
        slow("", "parallel.pp=2"),
        slow("parallel.dp_shard=1 parallel.tp=1", "parallel.cp=2"),
        slow("lora.rank=2 lora.freeze_in_float8=false", ""),
    ],
)
def test_the_loss_on_other_files_is_that_of_transformers(tmp_path, trained, layout):
    def expected(model):
        ids = torch.tensor(list(TEXT.encode()))
        logits = model(ids[:144].view(9, 16)).logits
        return pytest.approx(F.cross_entropy(logits.flatten(0, 1), ids[1:145]).item(), rel=1e-5)

    (model := tiny("llama", num_hidden_layers=2)).save_pretrained(tmp_path / "base")
    (tmp_path / "other.txt").write_text(TEXT)
    job = [f"model={{name: {tmp_path}/base}}", "data.tokenizer=bytes", "data.sequence_length=16"]
    job += ["train.steps=1", "train.global_batch_size=1", "validation.sequences=1"]
    job += ["optimizer.warmup_steps=0", "optimizer.lr=0.1"]
    train(1, TINY, run := tmp_path / "run", *job, *trained.split())
    asked = (f"validation.files={tmp_path}/other.txt", "float8.recipe=none", *layout.split())
    job = [f"output_dir={tmp_path}/next", *job[:3], *asked]
    assert evaluated(2, TINY, *job) == expected(model)

    export_run(run, tmp_path / "out", format="float32")
    model.load_state_dict(stored(tmp_path / "out"))
    assert evaluated(2, run, *asked) == expected(model)
    assert evaluated(2, TINY, *job, f"train.start_from={run}") == expected(model)
    assert not (tmp_path / "next").exists()


def test_a_run_with_validation_files_needs_no_training_data(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(name + TEXT)
    job = (f"data.files={tmp_path}/a.txt", f"validation.files={tmp_path}/b.txt", "train.steps=1")
    (record,) = train(1, TOY, run := tmp_path / "run", *job)
    (tmp_path / "a.txt").unlink()
    assert evaluated(1, run) == near(record["val_loss"])
    assert "a.txt" in jobs.only_error(jobs.evaluate(1, run, "validation.files=null"))


def test_refusals(run, tmp_path):
    for words, said in (
        ((run, "lora.rank=4"), "lora.rank cannot change"),
        ((run, "validation.file=a"), "Did you mean 'validation.files'"),
        ((run, "validation.sequences=0"), "is 0"),
        ((tmp_path,), "holds no run.json"),
    ):
        assert said in jobs.only_error(jobs.evaluate(1, *words))
    for key in ("validation.every", "validation.sequences"):
        job = (1, TOY, tmp_path / "run", "checkpoint.keep_best=true", f"{key}=0")
        assert f"but {key} is 0" in jobs.refusal(*job)


def scripted(*losses):
    """For `during`: what the validations find."""
    return lambda: mock.patch.object(loop, "validate", side_effect=losses)


def test_the_best_checkpoint_is_kept_across_resumes_and_can_be_named(tmp_path, capsys):
    run, nan = tmp_path / "run", float("nan")
    job = (2, TOY, run, "checkpoint={every: 2, keep: 1, keep_best: true}", "validation.every=1")
    train(*job, "train.steps=6", during=scripted(9.0, 5.0, nan, 3.0, 4.0, 3.5, 6.0))
    assert names(run) == ["step-00000003", "step-00000006"]
    (run / "metrics.jsonl").rename(log := tmp_path / "log")
    train(*job, during=scripted(3.2, 7.0))
    assert names(run) == ["step-00000003", "step-00000008"]
    (run / "metrics.jsonl").write_text(log.read_text() + (run / "metrics.jsonl").read_text())

    table = report([run], None, tmp_path / "page.html").split("\n\n")[1]
    assert table.split()[-6:] == ["run", "step-00000003", "3.0000", "9.0000", "3.0000", "3"]
    for out, name in (("best", "best"), ("third", "checkpoints/step-00000003"), ("last", "")):
        export_run(run / name, tmp_path / out, format="float32")
    best, third, last = (
        stored(tmp_path / out)["blocks.0.up.weight"] for out in ("best", "third", "last")
    )
    assert (torch.equal(best, third), torch.equal(best, last)) == (True, False)
    assert capsys.readouterr().err.count("step-00000003 has a lower validation loss") == 1
    assert "step-00000003\n" in jobs.evaluate(1, run / "best").output

    train(*job, "train.steps=10", during=scripted(2.0, 8.0))
    assert names(run) == ["step-00000009", "step-00000010"]


def test_without_keep_best_the_best_is_the_best_that_is_left(tmp_path, capsys):
    job = (1, TOY, run := tmp_path / "run", "validation.every=2", "checkpoint.keep=2")
    train(*job, "train.steps=6", during=scripted(9.0, 1.0, 2.0, 3.0))
    for path in run.glob("checkpoints/*/manifest.json"):  # as an earlier release wrote them
        manifest = json.loads(path.read_text())
        del manifest["val_loss"]
        path.write_text(json.dumps(manifest))
    export_run(run / "best", tmp_path / "out")
    said = capsys.readouterr().err
    assert "Step 2 had a lower validation loss" in said
    assert f"Exporting {run}/checkpoints/step-00000004" in said
    (run / "metrics.jsonl").unlink()
    with pytest.raises(JobError, match="none is the best"):
        export_run(run / "best", tmp_path / "again")


@contextlib.contextmanager
def printing_graphs_for_training():
    def backend(graph, inputs):
        if torch.is_grad_enabled():
            print("graph of", [type(value).__name__ for value in inputs])
        return graph

    torch.compiler.reset()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=backend)):
        yield


def test_the_first_validation_leaves_the_shapes_of_training_static(tmp_path):
    job = ("train.compile=true", "float8.recipe=none", "train.steps=1")
    said = jobs.launch(1, TOY, tmp_path, *job, during=printing_graphs_for_training).output
    assert ("graph of" in said, "SymInt" in said) == (True, False), said


@pytest.mark.parametrize(
    ("asked", "warns"),
    [
        ("validation.sequences=4", False),
        ("validation.sequences=6", True),
        ("data.sequence_length=8", True),
    ],
)
def test_it_warns_of_sequences_that_the_run_did_not_hold_out(run, asked, warns):
    outcome = jobs.evaluate(1, run, asked)
    assert (outcome.code, "may have trained on these tokens" in outcome.output) == (0, warns)


def test_a_resume_without_keep_best_says_what_it_will_remove(tmp_path):
    job = (1, TOY, tmp_path, "checkpoint.keep=1", "validation.every=1")
    train(*job, "checkpoint.keep_best=true", "train.steps=2", during=scripted(9.0, 1.0, 2.0))
    assert "step-00000001 will go" in jobs.launch(*job, "train.steps=3").output
    assert "warning" not in jobs.launch(*job, "train.steps=4").output


@pytest.mark.exhaustive
def test_a_stopped_evaluation_removes_its_temporary_folder(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "long.txt").write_text(TEXT * 20_000)
    command = [*jobs.FP8DIST, "eval", TOY, "validation.files=long.txt", "--nproc-per-node=2"]
    with jobs.Process(command, tmp_path, TMPDIR=str(scratch), PYTHONPATH=str(jobs.ROOT)) as process:
        while not [*scratch.glob("fp8dist-*/*/*.tokens")]:
            assert process.popen.poll() is None, process.log.read_text()
            time.sleep(0.05)
        time.sleep(3)  # into the validation
        process.members()
        process.popen.terminate()
        outcome = process.finish()
    assert outcome.code != 0
    assert ([*scratch.glob("fp8dist-*")], "Traceback" in outcome.output) == ([], False), (
        outcome.output
    )
