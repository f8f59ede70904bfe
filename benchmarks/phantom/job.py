"""Runs a job in this process, as a worker would, and lets the caller watch each of its steps."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.phantom.values import Values
from fp8dist.launch.job import Job
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import weights
from fp8dist.launch.run import loop, worker
from fp8dist.runtime.model import weights_under


def take_steps(
    job: str,
    overrides: Sequence[str],
    folder: Path,
    watchers: Sequence[contextlib.AbstractContextManager[Any]],
) -> None:
    """Takes a step inside each of `watchers`, and neither initialises, validates nor saves.

    Setting up runs under `Values`. A step does so only if its watcher says so. All ranks
    must be given the same `folder`.
    """
    waiting, step = list(watchers), loop._step
    with contextlib.ExitStack() as setting_up:

        def watched(run: loop.Run, *args: Any) -> Any:
            if len(waiting) == len(watchers):
                setting_up.close()
                fill_histories(run.model)
            with waiting.pop(0):
                record, numerics, _ = step(run, *args)
            assert not record.get("skipped"), "The step's loss or gradient was not finite."
            return record, numerics, not waiting

        own = [f"output_dir={folder}/run", "validation.every=0", "checkpoint.every=0"]
        data = _random_tokens(load_job(job, overrides), folder)
        with (
            mock.patch.object(loop, "_step", watched),
            mock.patch.object(loop, "_save"),
            mock.patch.object(weights, "initialize"),  # which takes long, and writes nothing here
        ):
            setting_up.enter_context(Values())
            worker.run(job, [*own, *data, *overrides])
    assert not waiting, "The job ended before its last watched step."


def fill_histories(model: torch.nn.Module) -> None:
    """Takes delayed scaling past its first step. Here no kernel finds the amax that would."""
    with Values():
        for weight in weights_under(model.modules()):
            for history in weight.histories.values():
                history.load(torch.ones_like(history.values))


def _random_tokens(job: Job, folder: Path) -> list[str]:
    """For a job that names no data, since the built-in text is too short for a large batch."""
    data = job.data
    if data.files or data.dataset or data.mixture or data.packing in ("whole", "single"):
        return []
    if dist.get_rank() == 0:  # which alone reads it
        count = max(1 << 20, 2 * job.train.global_batch_size * data.sequence_length)
        np.random.default_rng(0).integers(3, 256, count, dtype=np.uint8).tofile(folder / "data.bin")
    return [f"data.files={folder}/data.bin", "data.token_dtype=uint8", "data.tokenizer=bytes"]
