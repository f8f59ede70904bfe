"""`output_dir`: who may write to it, and the record of the job that it holds."""

import importlib.metadata
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import filelock

from fp8dist.export import save_config
from fp8dist.launch.files import replace_text
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.world import World

FORMAT = 1
RECORD = "run.json"
MODEL = "model"
RECIPE = "recipe.yaml"
_OURS = ("metrics.jsonl", "numerics.jsonl", "checkpoints", MODEL, "tensorboard")

MAY_CHANGE = (
    *("output_dir", "parallel.", "checkpoint.", "log.", "validation.every"),
    *("train.steps", "train.micro_batch_size", "train.max_skipped_steps"),
    *("train.activation_checkpointing", "train.compile"),
    *("model.plan", "model.trust_remote_code", "data.cache_dir"),
    # These are compared by their content instead, so files can move.
    *("data.files", "data.tokenizer", "float8.recipe"),
)
"""The keys that can differ when a job resumes. A change to any other makes it another job."""


@contextmanager
def claimed(job: Job, world: World) -> Iterator[None]:
    """Locks `output_dir`, after checking that all ranks have the same job and see the folder."""
    folder = job.output_dir
    jobs, probes = zip(*world.gather((job.flat(), f".probe-{uuid.uuid4().hex}")), strict=True)
    with ExitStack() as stack:
        with world.together():
            if key := next((k for k, v in jobs[0].items() if v != jobs[world.rank][k]), None):
                raise job.error(key, f"differs from rank 0's {jobs[0][key]!r}. Give all one job.")
            if world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(job))
                check_same(job, {})
                (folder / probes[0]).touch()
        try:
            with world.together():
                if not (folder / probes[0]).exists():
                    raise job.error("output_dir", "must be on a file system that all nodes share.")
        finally:
            if world.rank == 0:
                (folder / probes[0]).unlink()
        yield


def read_record(folder: Path) -> dict[str, Any] | None:
    """The record of the job in `folder`, if it holds one."""
    if not (folder / RECORD).exists():
        return None
    try:
        record: dict[str, Any] = json.loads((folder / RECORD).read_text())
        if (version := record["format"]) == FORMAT:
            Job.model_validate(record["job"])
    except (ValueError, KeyError, TypeError):
        raise JobError(
            f"{folder / RECORD} is damaged, or from another program or a later fp8dist."
        ) from None
    if version != FORMAT:
        raise JobError(f"{folder / RECORD} has format {version}. Use the fp8dist that wrote it.")
    return record


def check_same(job: Job, contents: dict[str, str]) -> None:
    """Refuses a folder that holds another job. `contents` stands for the files behind keys."""
    folder, advice = job.output_dir, "Choose another output_dir, or remove this one."
    if (record := read_record(folder)) is None:
        if taken := [name for name in _OURS if (folder / name).exists()]:
            raise job.error("output_dir", f"{folder} holds another job's {taken[0]}. {advice}")
        return
    before = Job.model_validate(record["job"]).flat()
    changes = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in job.flat().items()
        if value != before[key] and not key.startswith(MAY_CHANGE)
    ]
    changes += [
        f"the content of {key} differs"
        for key in contents
        if contents[key] != record["contents"][key]
    ]
    if changes:
        raise job.error("output_dir", f"{folder} holds another job: {'; '.join(changes)}. {advice}")


def write_record(job: Job, contents: dict[str, str], layout: dict[str, int], step: int) -> None:
    """Stores the resolved job, and adds this launch with its versions to the history."""
    launch = {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "from_step": step,
        "layout": layout,
        "versions": _versions(),
    }
    earlier = (read_record(job.output_dir) or {}).get("launches", [])
    record = {
        "format": FORMAT,
        "job": job.model_dump(mode="json"),
        "contents": contents,
        "launches": [*earlier, launch],
    }
    replace_text(job.output_dir / RECORD, json.dumps(record, indent=1) + "\n")


def write_model_files(job: Job, model: Any, tokenizer: Any, recipe: str) -> None:
    """Keeps the config, tokenizer and recipe, so that an export does not need their sources."""
    folder = job.output_dir / MODEL
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        (partial / RECIPE).write_text(recipe)
        if job.model.factory is None:
            save_config(partial, model)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
    except Exception as error:  # tokenizers reports a failed write as a bare Exception
        raise JobError(f"Could not write {folder}: {error}") from None
    partial.rename(folder)


@contextmanager
def _locked(job: Job) -> Iterator[None]:
    # The operating system releases the lock when its holder dies, so a crash leaves none.
    lock = filelock.FileLock(job.output_dir / ".lock")
    # After an elastic restart, a rank 0 that was cut off may still be waiting for its timeout.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    try:
        lock.acquire(timeout=job.parallel.timeout if is_restart else 1)
    except filelock.Timeout:
        raise job.error(
            "output_dir", f"{job.output_dir} is in use by a running job. Stop it, or use another."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("fp8dist", "torch", "triton", "transformers", "tokenizers", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
