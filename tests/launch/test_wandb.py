"""Logging to Weights & Biases, offline, and trackers that fail."""

import contextlib
import functools
import os
import threading
from unittest import mock

import pytest

from fp8dist.launch.run import trackers
from tests.launch import jobs


@contextlib.contextmanager
def _offline(folder):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SLURM_JWT": "a-token"}
    settings |= {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, settings):
        import wandb

        yield
        wandb.teardown()


def test_all_launches_log_their_steps_to_one_run(tmp_path):
    during = functools.partial(_offline, tmp_path)
    for steps in (2, 3):
        overrides = ("log.wandb=a-project", f"train.steps={steps}")
        records = jobs.train(1, jobs.TOY, tmp_path / "run", *overrides, during=during)
    first, second = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name
    for file, logged in ((first, records[:2]), (second, records[2:])):
        data = file.read_bytes()
        assert b"a-project" in data
        assert b"a-token" not in data
        assert [r for r in records if repr(r["loss"]).encode() in data] == logged


def test_a_bad_project_gets_one_message(tmp_path):
    during = functools.partial(_offline, tmp_path)
    assert "log.wandb" in jobs.refusal(
        1, jobs.TOY, tmp_path / "run", "log.wandb=a:b", during=during
    )


@contextlib.contextmanager
def _failing(how):
    def fail(*_):
        if how == "hangs":
            released.wait()
        raise BrokenPipeError

    released, service = threading.Event(), trackers.Service(fail, fail, fail)
    with mock.patch.multiple(trackers, _tensorboard=lambda *_: service, _CLOSING_SECONDS=0.2):
        yield
    released.set()


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_no_tracker_fails_a_job_or_a_save(tmp_path, how):
    during = functools.partial(_failing, how)
    outcome = jobs.launch(1, jobs.TOY, tmp_path, "log.tensorboard=true", during=during)
    assert (outcome.code, outcome.output.count("TensorBoard has failed")) == (0, 1), outcome.output
    assert (tmp_path / "checkpoints" / "step-00000008").exists()


def test_a_figure_that_cannot_be_worked_out_does_not_stop_a_job(tmp_path):
    def without_flops():
        return mock.patch(
            "fp8dist.launch.training.flops.flops_per_token", side_effect=KeyError("heads")
        )

    outcome = jobs.launch(1, jobs.TOY, tmp_path, "train.steps=2", during=without_flops)
    assert (outcome.code, outcome.output.count("so there is no MFU")) == (0, 1), outcome.output
