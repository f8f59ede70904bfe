"""What `output_dir` holds, and the record that says which job it belongs to. It needs no torch."""

import importlib.metadata
import json
import platform
import uuid
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from fp8dist.diagnostics import numerics
from fp8dist.launch.job import fingerprints
from fp8dist.launch.job.disk import replace_text
from fp8dist.launch.job.errors import JobError, warn
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.schema import Job

FORMAT = 3
"""Format 2 has no `id`, `commit` or `chat_packing`, and no decay in its launches. Format 1 also
has no `sources`, and no format in its launches."""
FILE = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
MODEL = "model"
RECIPE = "recipe.yaml"
_OURS = (METRICS, numerics.FILE, CHECKPOINTS, MODEL, TENSORBOARD)

MAY_CHANGE = (
    *("output_dir", "parallel.", "checkpoint.", "log.", "validation.every"),
    *("train.steps", "train.epochs", "train.micro_batch_size", "train.max_skipped_steps"),
    *("train.activation_checkpointing", "train.compile", "float8.fuse", "optimizer.decay_until"),
    *("model.plan", "model.trust_remote_code", "data.cache_dir", "data.max_skipped"),
    # These are compared by their content instead, so files can move.
    *("data.files", "data.tokenizer", "float8.recipe"),
    *("data.dataset", "data.subset", "data.split", "data.mixture", "data.chat_template"),
    *("validation.files", "validation.split"),
)
"""The keys that can differ when a job resumes. A change to any other makes it another job."""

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


class Record(NamedTuple):
    job: Job
    contents: dict[str, str]
    """What stands for the files behind a key: a hash of the `data`, the text of `float8.recipe`."""
    sources: dict[str, str]
    """The digests of the model's local files."""
    launches: list[dict[str, Any]]
    chat_packing: str | None
    """How its conversations are packed, if it trains on any."""
    id: str | None
    """Its checkpoints carry it."""

    @property
    def first_format(self) -> int:
        """The format that the run began in."""
        return int(self.launches[0].get("format", 1)) if self.launches else 1

    def launch_before(self, step: int) -> dict[str, Any]:
        """The launch that took this step, or would have. It is empty if the record has none."""
        earlier = (at for at in reversed(self.launches) if at.get("from_step", step) < step)
        return next(earlier, {})


def read(folder: Path) -> Record | None:
    """The record of the job in `folder`, if it holds one."""
    if not (path := folder / FILE).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format"]) in range(1, FORMAT + 1):
            contents = {key: stored["contents"][key] for key in ("data", "float8.recipe")}
            job = Job.model_validate(stored["job"])
            for key, value in FORMER_DEFAULTS.items():
                job.set_default(key, value)
            fingerprints.follow(job, folder)
            job._commit = stored.get("commit")
            # Up to format 2, each launch stretched the whole decay to the job's length.
            decay = [job.optimizer.warmup_steps, 0, job.optimizer.decay_until or job.train.steps]
            launches = [{"decay": decay, **launch} for launch in stored["launches"]]
            packing = stored["chat_packing"] if "chat_packing" in stored else _chat_packing(job)
            return Record(
                job, contents, dict(stored.get("sources", {})), launches, packing, stored.get("id")
            )
    except (ValueError, KeyError, TypeError):
        raise unreadable(path) from None
    raise JobError(f"{path} has format {version}. Use the fp8dist that wrote it.")


def first_format(job: Job) -> int:
    """The format in which the job's run began. A new run begins in the current one."""
    return record.first_format if (record := _resumed_by(job)) else FORMAT


def is_older_run(job: Job) -> bool:
    """Whether the job resumes a run that chose its files and tokens by the rules of format 2."""
    return first_format(job) < 3


def chat_packing(job: Job) -> str | None:
    """What `data.packing=auto` has meant for the conversations of the run that the job resumes."""
    if is_older_run(job):
        return "whole"
    return record.chat_packing if (record := _resumed_by(job)) else None


def _chat_packing(job: Job) -> str | None:
    """For a record that does not say it, as far as the job shows."""
    data = job.data
    fields = [part.field or data.field for part in data.mixture or ()] or [data.field]
    is_chat = data.chat_template or {"messages", "conversations", "conversation", "chosen"} & {
        *fields
    }
    return None if not is_chat else "single" if data.packing == "single" else "whole"


def keep_defaults(job: Job) -> None:
    """Gives a job that resumes a run the defaults, and the hub's commit, that it began with."""
    if record := _resumed_by(job):
        stored = record.job.flat()
        for key in FORMER_DEFAULTS:
            job.set_default(key, stored[key])
        if (job.model.name, job.model.revision) == (stored["model.name"], stored["model.revision"]):
            job._commit = record.job._commit


def _resumed_by(job: Job) -> Record | None:
    with suppress(JobError, OSError):  # `check_same` reports these, to the commands that care
        return read(job.output_dir)
    return None


def unreadable(path: Path) -> JobError:
    return JobError(
        f"{path} is damaged, or from another program or a later fp8dist. "
        "Restore it from a copy, or use the fp8dist that wrote it."
    )


def check_same(job: Job, contents: dict[str, str]) -> None:
    """Refuses a folder that holds another job. `contents` stands for the files behind keys."""
    folder = job.output_dir
    if (record := read(folder)) is None:
        if taken := [name for name in _OURS if (folder / name).exists()]:
            raise job.error(
                "output_dir",
                f"{folder} holds another job's {taken[0]}, or has lost its {FILE}. "
                f"Choose another output_dir, or put {FILE} back.",
            )
    elif found := changes(record, job, contents):
        raise job.error(
            "output_dir",
            f"{folder} holds another job: {'; '.join(found)}. "
            "Undo that to resume it, or choose another output_dir.",
        )


def changes(record: Record, job: Job, contents: dict[str, str]) -> list[str]:
    """What makes `job` another job than the one on record."""
    before, moved = record.job.flat(), fingerprints.moved_keys(record.job, record.sources, job)
    found = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in job.flat().items()
        if value != before[key] and not key.startswith(MAY_CHANGE) and key not in moved
    ]
    differing = [
        key
        for key, content in contents.items()
        if content != record.contents[key]
        and not (key == "float8.recipe" and is_same_recipe(record.contents[key], content))
    ]
    differing += [
        source for source in _edited(record, job) if source not in fingerprints.CODE.values()
    ]
    return found + [f"the content of {name} differs" for name in differing]


def has_moved(job: Job) -> bool:
    """Whether the run's record would no longer lead an export to the job's factory."""
    record = read(job.output_dir)
    return record is not None and record.job.model.factory != job.model.factory


def _edited(record: Record, job: Job) -> list[str]:
    now = fingerprints.digests(job)
    if job.is_on_the_hub():  # its cache may lack a file so far, so LoRA checks after the download
        now.pop(fingerprints.WEIGHTS, None)
    return [source for source in now if record.sources.get(source, now[source]) != now[source]]


def is_same_recipe(stored: str, current: str) -> bool:
    """Compares two recipes as text. The fields that the stored one lacks have their defaults."""
    if stored == current or "none" in (stored, current):
        return stored == current
    from fp8dist.config import Float8LinearConfig, recipe_file

    try:
        return recipe_file.parse(Float8LinearConfig, stored, RECIPE).to_yaml() == current
    except ValueError:
        return False


def layout_at(folder: Path, step: int) -> Layout | None:
    """The layout that took this step, if the record knows it."""
    launch = stored.launch_before(step) if (stored := read(folder)) else {}
    return Layout(**launch["layout"]) if launch else None


def write(
    job: Job,
    contents: dict[str, str],
    layout: dict[str, int],
    step: int,
    chat_packing: str | None = None,
    **of_launch: Any,
) -> None:
    """Stores the resolved job, and adds this launch with its versions to the history."""
    launch = {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "format": FORMAT,
        "from_step": step,
        "layout": layout,
        **of_launch,
        "versions": _versions(),
    }
    earlier = read(job.output_dir)
    for source in _edited(earlier, job) if earlier else ():
        warn(f"{source} has changed since the last launch, and the new code runs.")
    known = earlier.sources if earlier else {}
    record = {
        "format": FORMAT,
        "id": (earlier and earlier.id) or uuid.uuid4().hex,
        "job": job.model_dump(mode="json"),
        "commit": job._commit,
        "contents": contents,
        "chat_packing": chat_packing,
        "sources": known | fingerprints.digests(job) | fingerprints.base_digests(job, known),
        "launches": [*(earlier.launches if earlier else ()), launch],
    }
    replace_text(job.output_dir / FILE, json.dumps(record, indent=1) + "\n")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("fp8dist", "torch", "triton", "transformers", "tokenizers", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
