"""Turns whatever a model raises because of its layout into one message."""

import functools
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from fp8dist import compat
from fp8dist.launch.distributed.failures import explain_collective
from fp8dist.launch.job import Exit, Job, JobError
from fp8dist.text import one_line

_PATIENCE_SECONDS = 10
_LIBRARIES = tuple(Path(sys.modules[name].__path__[0]) for name in ("torch", "fp8dist"))


@contextmanager
def blaming_the_layout(job: Job, failure: str) -> Iterator[None]:
    """For a block in which a model meets its layout. No plan can foresee all that a model does."""
    try:
        yield
    except (JobError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and explain_collective(error):
            raise
        raise _refusal(job, failure, error) from None


@contextmanager
def trying_the_layout(job: Job) -> Iterator[None]:
    """For a model's first calls. Some take a plan, and fail only when their tensors come split."""
    parallel = job.parallel
    if parallel.tp == parallel.ep == parallel.cp == parallel.pp == 1:
        yield
        return
    try:
        with blaming_the_layout(job, "fails in its first forward or backward"):
            yield
    except JobError as error:
        _leave_unless_all_ranks_failed(error)
        raise


def _refusal(job: Job, failure: str, error: Exception) -> JobError:
    given = job.flat()
    keys = [key for axis in ("tp", "ep", "cp", "pp") if given[key := f"parallel.{axis}"] > 1]
    layout = " and ".join(f"{key}={given[key]}" for key in keys) or "FSDP"
    advice = "Use parallel.dp_shard instead." if keys else ""
    if job.parallel.tp > 1 and job.model.plan is not None:
        keys, advice = ["model.plan"], "Check that the plan fits the model."
    elif job.parallel.tp > 1 and job.parallel.sequence_parallel:
        advice = "Try parallel.sequence_parallel=false, or use parallel.dp_shard instead."
    message = f"under {layout}, the model {failure} ({cause_of(error)}). {advice}"
    return job.error(keys[0] if keys else "model", message.rstrip())


def cause_of(error: Exception) -> str:
    """An error in one line, with the last place in the model's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {one_line(error).rstrip('.')}"


def _leave_unless_all_ranks_failed(error: JobError) -> None:
    """With uneven shards, other ranks may wait in a collective. Only our exit ends that."""
    count, size = functools.partial(compat.count_in_store, "fp8dist/refused"), dist.get_world_size()
    earlier, deadline = count(1) - 1, time.monotonic() + _PATIENCE_SECONDS
    while count(0) < (earlier // size + 1) * size:
        if time.monotonic() > deadline:
            if earlier % size == 0:
                print(f"error: on rank {dist.get_rank()}: {error}", file=sys.stderr, flush=True)
            os._exit(Exit.REFUSED)  # shutting the groups down would wait for those ranks
        time.sleep(0.05)
