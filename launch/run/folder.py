"""`output_dir`: who may write to it, and the model's files that it keeps."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from fp8dist.export.config import save_config
from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, JobError, record, warn
from fp8dist.launch.run import for_export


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
                record.check_same(job, {})
                (folder / probes[0]).touch()
        try:
            with world.together():
                if not (folder / probes[0]).exists():
                    raise job.error("output_dir", "must be on a file system that all nodes share.")
        finally:
            if world.rank == 0:
                (folder / probes[0]).unlink()
        yield


def write_model_files(
    job: Job, model: Any, tokenizer: Any, recipe: str, source_keys: list[str]
) -> None:
    """Keeps the config, tokenizer and recipe, so that an export does not need their sources.

    A later launch writes again only those that are missing or damaged.
    """
    folder = job.output_dir / record.MODEL
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        (partial / record.RECIPE).write_text(recipe)
        if job.model.factory is None:
            save_config(partial, model)
            for_export.keep(job, model, source_keys, partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
    except Exception as error:  # tokenizers reports a failed write as a bare Exception
        raise JobError(f"Could not write {folder}: {error}") from None
    if not folder.exists():
        partial.rename(folder)
        return
    for fresh in partial.iterdir():
        kept = folder / fresh.name
        if not _is_whole(kept, fresh):
            warn(f"{kept} was missing or damaged, and has been written again.")
            fresh.replace(kept)
    shutil.rmtree(partial)


def check_model_files(run: Path, found: record.Record) -> None:
    """Refuses to export without a file whose loss would go unnoticed."""
    folder, job = run / record.MODEL, found.job
    needed = [record.RECIPE, *(["config.json"] if job.model.factory is None else [])]
    if (job.data.tokenizer or job.model.name) not in (None, "bytes"):
        needed.append("tokenizer_config.json")
    lost = [name for name in needed if not (folder / name).is_file()]
    if lost or not record.is_same_recipe(
        (folder / record.RECIPE).read_text(errors="replace"), found.contents["float8.recipe"]
    ):
        raise JobError(
            f"{folder / (lost or needed)[0]} is missing or damaged. "
            "Run the job's `fp8dist train` command again, which writes it anew."
        )


def _is_whole(kept: Path, fresh: Path) -> bool:
    """Other versions of transformers write other bytes, and users may edit a chat template."""
    if not kept.exists() or kept.stat().st_size == 0:
        return False
    if kept.name == record.RECIPE:
        return record.is_same_recipe(kept.read_text(errors="replace"), fresh.read_text())
    try:
        if kept.suffix == ".json":
            json.loads(kept.read_bytes())
    except ValueError:
        return False
    return True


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
