"""Logging to Weights & Biases, offline."""

import contextlib
import functools
import os
from unittest import mock

from tests.launch import jobs


@contextlib.contextmanager
def _offline(folder):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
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
        assert [r for r in records if repr(r["loss"]).encode() in data] == logged


def test_a_bad_project_gets_one_message(tmp_path):
    during = functools.partial(_offline, tmp_path)
    assert "log.wandb" in jobs.refusal(
        1, jobs.TOY, tmp_path / "run", "log.wandb=a:b", during=during
    )
