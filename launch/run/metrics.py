"""Reports each step to the terminal, metrics.jsonl and any trackers. Only rank 0 has one."""

import json
import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from rich.progress import MofNCompleteColumn, Progress

from fp8dist.diagnostics import numerics
from fp8dist.diagnostics.monitor import Numerics
from fp8dist.launch.job import Job, warn
from fp8dist.launch.job.record import METRICS
from fp8dist.launch.run import logs, trackers

_SHOWN = {
    "loss": "loss {:.4f}",
    "balancing_loss": "balancing loss {:.3f}",
    "busiest_expert": "busiest expert {:.1f}×",
    "idle_experts": "idle experts {:.0%}",
    "grad_norm": "grad norm {:.3f}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_gib": "{:.2f} GiB",
    "val_loss": "validation loss {:.4f}",
}


class Metrics(ExitStack):
    """Opens the logs of a job that goes on after `step`, and sets aside what lies beyond it."""

    def __init__(self, job: Job, step: int) -> None:
        super().__init__()
        self.job, self.first_step = job, step + 1
        self.path = job.output_dir / METRICS
        self.failure: OSError | None = None
        """A failed write. All ranks stop together for it, once they have saved."""
        self.trackers = [self.enter_context(tracker) for tracker in trackers.of(job, step)]
        if (logged := logs.rewind(self.path, step)) < step:
            warn(f"{self.path} holds only {logged} of the {step} steps so far. The job goes on.")
        self.file = self._open(self.path)
        monitored = job.output_dir / numerics.FILE
        is_needed = job.log.numerics_every or monitored.exists()
        logs.rewind(monitored, step)
        self.numerics_file = self._open(monitored) if is_needed else None
        self.progress = self.enter_context(
            Progress(*Progress.get_default_columns(), MofNCompleteColumn())
        )
        self.task = self.progress.add_task("Training", total=job.train.steps, completed=step)

    def write(self, record: dict[str, Any], found: Numerics) -> None:
        step = record["step"]
        # JSON has no NaN.
        plain = {key: value if math.isfinite(value) else None for key, value in record.items()}
        with self._failing_later():
            _append(self.file, json.dumps(plain) + "\n")
            if self.numerics_file and found.casts:
                line = numerics.to_line(step, found.casts, found.first_non_finite)
                _append(self.numerics_file, line)
        self.show(record)
        if found.first_non_finite:
            self.progress.console.out(found.first_non_finite, highlight=False)
        self.progress.update(self.task, completed=step)

    def show(self, record: dict[str, Any]) -> None:
        """To the trackers, and to the terminal if a line is due."""
        step = record["step"]
        for tracker in self.trackers:
            tracker.write(step, {key: record[key] for key in _SHOWN if key in record})
        skipped = record.get("skipped", False)
        is_due = step % self.job.log.every == 0 or step in (self.first_step, self.job.train.steps)
        if is_due or skipped or "val_loss" in record:
            parts = [form.format(record[key]) for key, form in _SHOWN.items() if key in record]
            note = ["skipped: not finite"] if skipped else []
            self.progress.console.out(f"step {step}", *parts, *note, sep="  ", highlight=False)

    def sync(self) -> None:
        """Puts every step so far on disk, so that no checkpoint gets ahead of the log."""
        for tracker in self.trackers:
            tracker.flush()
        with self._failing_later():
            for file in filter(None, (self.file, self.numerics_file)):
                os.fsync(file.fileno())

    @contextmanager
    def _failing_later(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = error.filename or str(self.path)
            self.failure = error

    def _open(self, path: Path) -> FileIO:
        return self.enter_context(path.open("ab", buffering=0))


def _append(log: FileIO, text: str) -> None:
    line = text.encode()
    while line:  # a disk that fills up takes part of a line, and refuses the rest
        line = line[log.write(line) :]


def peak_memory_gib(device: torch.device) -> float:
    """The most that this rank has held: tensors on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
