"""Lets one job at a time write to an `output_dir`."""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import filelock

from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, record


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


def _locked(job: Job) -> AbstractContextManager[object]:
    # The operating system releases the lock when its holder dies, so a crash leaves none.
    lock = filelock.FileLock(job.output_dir / ".lock")
    # After an elastic restart, a rank 0 that was cut off may still be waiting for its timeout.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    try:
        return lock.acquire(timeout=job.parallel.timeout if is_restart else 1)
    except filelock.Timeout:
        raise job.error(
            "output_dir", f"{job.output_dir} is in use by a running job. Stop it, or use another."
        ) from None
