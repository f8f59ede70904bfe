"""Turns whatever a model raises because of its layout into one message."""

import functools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8dist import compat
from fp8dist.launch.distributed.failures import explain_collective
from fp8dist.launch.job import Exit, Job, JobError
from fp8dist.text import one_line

_PATIENCE_SECONDS = 10
_LIBRARIES = tuple(Path(sys.modules[name].__path__[0]) for name in ("torch", "fp8dist"))
_before_first_step: weakref.WeakSet[nn.Module] = weakref.WeakSet()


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


def watch_first_forward(job: Job, model: nn.Module) -> None:
    """Some models take a plan, and fail only when their tensors arrive split."""
    forward, own = model.forward, vars(model).get("forward")

    @functools.wraps(forward)
    def first_forward(*args: Any, **kwargs: Any) -> Any:
        del model.forward
        if own is not None:
            model.forward = own
        with _on_all_ranks(job, "fails in its first forward"):
            return forward(*args, **kwargs)

    model.forward = first_forward
    _before_first_step.add(model)


def watching_first_step(job: Job, model: nn.Module) -> AbstractContextManager[None]:
    """For a micro-batch's loss and backward, of a model whose first forward is watched."""
    if model not in _before_first_step:
        return nullcontext()
    _before_first_step.remove(model)
    return _on_all_ranks(job, "fails in its first loss or backward")


@contextmanager
def _on_all_ranks(job: Job, failure: str) -> Iterator[None]:
    try:
        with blaming_the_layout(job, failure):
            yield
    except JobError as error:
        if not hasattr(error, "is_agreed"):
            _leave_unless_all_ranks_failed(error)
            vars(error)["is_agreed"] = True  # the forward lies inside the step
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
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    cause = f"{type(error).__name__}{place}: {one_line(error).rstrip('.')}"
    message = f"under {layout}, the model {failure} ({cause}). {advice}"
    return job.error(keys[0] if keys else "model", message.rstrip())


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
