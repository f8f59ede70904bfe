"""Reads runs for the report, finished or not, and compares them with a baseline."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8dist.diagnostics import numerics
from fp8dist.diagnostics.numerics import CastFigures, NonFinite
from fp8dist.launch.job import JobError, manifests, record
from fp8dist.text import printable

Curve = dict[int, float]
"""By step. A loss that was not finite is NaN."""

EXPERT_FIGURES = {"balancing_loss": "{:.3f}", "busiest_expert": "{:.2f}×", "idle_experts": "{:.1%}"}

_PRECISION = (
    "float8.",
    "train.dtype",
    "optimizer.state_dtype",
    "lora.freeze_in_float8",
    "lora.frozen_format",
)
_DATA = ("data.sequence_length", "data.sha256")
"""The hash stands for all other keys of `data`."""


@dataclass
class Results:
    """What one run's folder holds."""

    name: str
    keys: dict[str, Any] = field(default_factory=dict)
    """The job's dotted keys. A run of the user's own loop has none."""
    losses: dict[str, Curve] = field(default_factory=lambda: {"loss": {}, "val_loss": {}})
    experts: dict[str, Curve] = field(default_factory=dict)
    """Those of `EXPERT_FIGURES` that the run has logged."""
    checkpoints: dict[int, Path] = field(default_factory=dict)
    """By step, those that have a validation loss, the best first."""
    casts: dict[int, list[CastFigures]] = field(default_factory=dict)
    non_finite: dict[int, NonFinite] = field(default_factory=dict)

    @property
    def recipe(self) -> str:
        seen = dict.fromkeys(cast.recipe for casts in self.casts.values() for cast in casts)
        return Path(self.keys.get("float8.recipe", "")).name or ", ".join(seen) or "unknown"


def load_runs(
    folders: Sequence[Path], baseline: Path | None
) -> tuple[list[Results], Results | None]:
    """The runs, and the one among them that is the baseline."""
    paths = list(dict.fromkeys(path.resolve() for path in (*folders, *filter(None, [baseline]))))
    runs = [_load(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    if baseline is not None:
        return runs, runs[paths.index(baseline.resolve())]
    return runs, next((run for run in runs if run.keys.get("float8.recipe") == "none"), None)


def gap(run: Results, baseline: Results, kind: str) -> Curve:
    """How far a loss lies above the baseline's, in percent, at the steps that both have."""
    theirs = baseline.losses[kind]
    return {
        step: 100 * (loss - theirs[step]) / abs(theirs[step])
        for step, loss in run.losses[kind].items()
        if theirs.get(step)
    }


def differences(run: Results, baseline: Results) -> list[str]:
    """The keys other than precision that make two jobs' losses differ."""
    # What may change when a job resumes leaves its losses as they are.
    ignored = (*record.MAY_CHANGE, *_PRECISION, "data.")
    return [
        key.removesuffix(".sha256")
        for key, value in run.keys.items()
        if (key in _DATA or not key.startswith(ignored)) and value != baseline.keys.get(key, value)
    ]


def _names(paths: list[Path]) -> list[str]:
    """As few of the last parts of the paths as tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [printable(str(Path(*path.parts[-depth:]))) for path in paths]


def _load(folder: Path, name: str) -> Results:
    run, path = Results(name), folder / record.METRICS
    try:
        for line in _lines(path):
            if "initial_val_loss" in line:
                run.losses["val_loss"][0] = _figure(line["initial_val_loss"])
            for kind in (run.losses.keys() | EXPERT_FIGURES) & line.keys():
                curve = run.losses[kind] if kind in run.losses else run.experts.setdefault(kind, {})
                curve[int(line["step"])] = _figure(line[kind])
        for line in _lines(path := folder / numerics.FILE):
            step = int(line["step"])
            run.casts[step], first = numerics.from_record(line)
            if first is not None:
                run.non_finite[step] = first
        if (found := record.read(folder)) is not None:
            run.keys = found.job.flat() | {"data.sha256": found.contents["data"]}
            run.checkpoints = {manifests.step_of(p): p for p in manifests.validation_losses(folder)}
            if "balancing_loss" not in run.experts:  # then the key has had no effect
                run.keys["train.balancing_loss"] = False
            # Unless it is pinned, the schedule stretches with the run.
            run.keys["optimizer.decay_until"] = (
                found.job.optimizer.decay_until or found.job.train.steps
            )
    except JobError:
        raise
    except OSError as error:
        raise JobError(f"Could not read {error.filename or path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise record.unreadable(path) from None
    if not run.casts and not any(run.losses.values()):
        raise JobError(
            f"{folder} has no step in {record.METRICS} or {numerics.FILE}. Name the output_dir of "
            "a job that has begun to train."
        )
    return run


def _figure(logged: Any) -> float:
    return float(logged) if logged is not None and math.isfinite(float(logged)) else math.nan


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):  # else a job is still writing it, or was cut short
                    raise
