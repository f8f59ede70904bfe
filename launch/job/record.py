"""What `output_dir` holds, and the record that says which job it belongs to. It needs no torch."""

import importlib.metadata
import json
import os
import platform
import uuid
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from fp8dist.diagnostics import numerics
from fp8dist.launch.job import fingerprints, migrations
from fp8dist.launch.job.disk import replace_text
from fp8dist.launch.job.errors import JobError, warn
from fp8dist.launch.job.schema import Job

FILE = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
MODEL = "model"
RECIPE = "recipe.yaml"
BASE = "start-weights"
"""The frozen weights of a LoRA run, if they came from `train.start_from`."""
BEST = "best"
"""No file has this name. RUN/best stands for the checkpoint with the lowest validation loss."""
_OURS = (METRICS, numerics.FILE, CHECKPOINTS, MODEL, TENSORBOARD, BASE)

MAY_CHANGE = (
    *("output_dir", "parallel.", "checkpoint.", "log.", "validation.every"),
    *("train.steps", "train.epochs", "train.micro_batch_size", "train.max_skipped_steps"),
    *("train.activation_checkpointing", "train.compile", "float8.fuse", "optimizer.decay_until"),
    *("train.cuda_graphs", "model.plan", "model.trust_remote_code"),
    *("data.cache_dir", "data.max_skipped"),
    # These are compared by their content instead, so files can move.
    *("data.files", "data.tokenizer", "float8.recipe"),
    *("data.dataset", "data.subset", "data.split", "data.mixture", "data.chat_template"),
    *("validation.files", "validation.split"),
)
"""The keys that can differ when a job resumes. A change to any other makes it another job."""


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
    unsigned_until: float
    """Up to this step, they may carry none."""

    @property
    def start(self) -> dict[str, Any]:
        """The `checkpoint` that it began on, the id of that `run`, and whether it has a `base`."""
        return next((at["start"] for at in reversed(self.launches) if at.get("start")), {})

    @property
    def has_chatted(self) -> bool:
        """Whether it has trained on conversations, or a run that it began on has."""
        return bool(self.chat_packing or self.start.get("has_chatted"))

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
        if (version := stored["format"]) in range(1, migrations.FORMAT + 1):
            stored = migrations.upgrade(stored)
            job = stored["job"]
            job._commit, job._rules = stored["commit"], stored["rules"]
            fingerprints.follow(job, folder)
            stored["contents"] = {key: stored["contents"][key] for key in ("data", "float8.recipe")}
            found = Record(*(stored[field] for field in Record._fields))
            job._base = folder / BASE if found.start.get("base") else None
            return found
    except (ValueError, KeyError, TypeError):
        raise unreadable(path) from None
    raise JobError(f"{path} has format {version}. Use the fp8dist that wrote it.")


def split(name: str | os.PathLike[str]) -> tuple[Path, str]:
    """The run that a path lies in, and the checkpoint that it names there, if any."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not _is_checkpoint(path):  # which may link to another disk
        path = path.resolve()
    if (path / FILE).exists():
        return path, ""
    if _is_checkpoint(path):
        return path.parent.parent, BEST if path.name == BEST else f"{CHECKPOINTS}/{path.name}"
    return (path.parent, BEST) if path.name == BEST else (path, "")


def _is_checkpoint(path: Path) -> bool:
    """Users also give that folder's name to a run, or to the folder of their runs."""
    is_in_a_run = path.name.startswith("step-") or (path.parent.parent / FILE).exists()
    return path.parent.name == CHECKPOINTS and is_in_a_run and not (path.parent / FILE).exists()


def inherit(job: Job) -> None:
    """Gives a job that resumes a run the defaults, rules and hub's commit that it began with.

    A job that starts from another run takes only that run's commit.
    """
    with suppress(JobError, OSError):  # `check_same` reports these, to the commands that care
        if record := read(job.output_dir):
            for key in migrations.FORMER_DEFAULTS:
                job.set_default(key, record.job.flat()[key])
            job._rules = record.job.rules
            job._base = record.job._base if job.train.start_from else None
        elif job.train.start_from is not None:
            record = read(split(job.train.start_from)[0])
        ours, theirs = job.model, record and record.job.model
        if record and theirs and (ours.name, ours.revision) == (theirs.name, theirs.revision):
            job._commit = record.job._commit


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
            "Undo that to resume it, or choose another output_dir. To go on from its weights "
            f"there, add train.start_from={folder}.",
        )


def changes(record: Record, job: Job, contents: dict[str, str]) -> list[str]:
    """What makes `job` another job than the one on record."""
    before, moved = record.job.flat(), fingerprints.moved_keys(record.job, record.sources, job)
    with suppress(JobError, OSError):  # a resume needs no source, so that may be unreadable
        moved |= {"train.start_from"} if _has_source_moved(record, job) else set()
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


def _has_source_moved(record: Record, job: Job) -> bool:
    """Whether `train.start_from` names the same in another place. The source may be gone."""
    if record.job.train.start_from is None or job.train.start_from is None:
        return False
    (old, before), (new, now) = (split(str(one.train.start_from)) for one in (record.job, job))
    if (source := read(new)) and source.id:
        return now == before and source.id == record.start.get("run")
    # A relative path that no longer leads anywhere is read from the working directory.
    return now == before and not (source and old.exists()) and old.name == new.name


def _edited(record: Record, job: Job) -> list[str]:
    now = fingerprints.digests(job)
    if job.is_on_the_hub():  # its cache may lack a file so far, so LoRA checks after the download
        now.pop(fingerprints.WEIGHTS, None)
    return [source for source in now if record.sources.get(source, now[source]) != now[source]]


def is_same_recipe(stored: str, current: str) -> bool:
    """Compares two recipes as text. The fields that either lacks have their defaults."""
    if stored == current or "none" in (stored, current):
        return stored == current
    from fp8dist.config import Float8LinearConfig, recipe_file

    try:
        recipes = [
            recipe_file.parse(Float8LinearConfig, each, RECIPE) for each in (stored, current)
        ]
    except ValueError:
        return False
    return recipes[0].to_yaml() == recipes[1].to_yaml()


def write(
    job: Job,
    contents: dict[str, str],
    layout: dict[str, int],
    step: int,
    chat_packing: str | None = None,
    **of_launch: Any,
) -> str:
    """Stores the resolved job, adds this launch to the history, and returns the run's id."""
    launch = {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "format": migrations.FORMAT,
        "from_step": step,
        "layout": layout,
        **of_launch,
        "versions": _versions(),
    }
    earlier = read(job.output_dir)
    for source in _edited(earlier, job) if earlier else ():
        warn(f"{source} has changed since the last launch, and the new code runs.")
    known = earlier.sources if earlier else {}
    run_id = (earlier and earlier.id) or uuid.uuid4().hex
    record = {
        "format": migrations.FORMAT,
        "id": run_id,
        "job": job.model_dump(mode="json"),
        "commit": job._commit,
        "contents": contents,
        "chat_packing": chat_packing,
        "sources": known | fingerprints.digests(job) | fingerprints.base_digests(job, known),
        "launches": [*(earlier.launches if earlier else ()), launch],
    }
    replace_text(job.output_dir / FILE, json.dumps(record, indent=1) + "\n")
    return run_id


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("fp8dist", "torch", "triton", "transformers", "tokenizers", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
