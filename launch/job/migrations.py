"""Turns the record of any stored run into today's. No other code asks which format a run has.

| format | what its record lacks, beside what the next one's does                  |
|--------|-------------------------------------------------------------------------|
| 1      | `sources`, and the format of each launch                                |
| 2      | `id`, `commit`, `chat_packing`, and the decay of each launch            |
| 3      | the `start` of a launch, which may say that the run has its own base    |

When a job comes to be read differently, give `Rules` a field, and say here which runs keep the
former way. When a key's default changes, add it to `FORMER_DEFAULTS`.
"""

import math
from pathlib import Path
from typing import Any

from fp8dist.launch.job.schema import Job, Rules

FORMAT = 4

FORMER_DEFAULTS: dict[str, Any] = {
    "data.check_files": False,
    "data.labels": None,
    "data.max_skipped": 1.0,
    "float8.experts": False,
    "float8.fuse": False,
    "train.balancing_loss": False,
}
"""What runs did before a key existed or its default changed, where that now is something else.

A record that lacks such a key has this value, and a job that leaves it unset resumes with its
record's. Any other key that a record lacks has its default.
"""


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a run.json with all of today's fields, its `job` parsed, and its `rules`."""
    job = Job.model_validate(stored["job"])
    for key, value in FORMER_DEFAULTS.items():
        job.set_default(key, value)
    # Up to format 2, each launch stretched the whole decay to the job's length.
    decay = [job.optimizer.warmup_steps, 0, job.optimizer.decay_until or job.train.steps]
    launches = [{"decay": decay, **launch} for launch in stored["launches"]]
    formats = [int(launch.get("format", 1)) for launch in launches]
    signed = (at["from_step"] for at, format in zip(launches, formats, strict=True) if format > 2)
    stored = {"id": None, "commit": None, "chat_packing": _chat_packing(job)} | stored
    return stored | {
        "job": job,
        "sources": dict(stored.get("sources", {})),
        "launches": launches,
        "rules": _rules(next(iter(formats), 1), stored["chat_packing"]),
        "unsigned_until": next(signed, math.inf),
    }


def _rules(began_in: int, chat_packing: str | None) -> Rules:
    rules = Rules(chat_packing)
    if began_in <= 2:
        rules = Rules(
            chat_packing="whole",
            leaves_out_splits=False,
            reads_text_by_line=False,
            verbatim_chats=True,
            may_have_misread=True,
        )
    if began_in == 1:
        rules = rules._replace(keeps_typed_text=False, routes_config=False, converts_conv1d=False)
    return rules


def _chat_packing(job: Job) -> str | None:
    """For a record that does not say it, as far as the job shows."""
    data = job.data
    fields = {part.field or data.field for part in data.mixture or ()} or {data.field}
    if data.chat_template or fields & {"messages", "conversations", "conversation", "chosen"}:
        return "single" if data.packing == "single" else "whole"
    return None


def drop_former_cache(cache_dir: Path) -> None:
    """Format 1 had one file for all of a run's tokens."""
    for tokens in cache_dir.glob(f"{'[0-9a-f]' * 24}.tokens"):
        for suffix in (".json", ".lock", ".tokens"):
            tokens.with_suffix(suffix).unlink(missing_ok=True)
