"""The life of a worker process: one message for a failure, and an exit code that tells which."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch.distributed as dist

from fp8dist.launch.distributed.failures import explain_collective
from fp8dist.launch.distributed.signals import outlive_the_terminal
from fp8dist.launch.distributed.world import World, connect
from fp8dist.launch.job import Exit, Job, JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.job.schema import Parallel
from fp8dist.launch.run.train import train
from fp8dist.text import print_any_character

Work = Callable[[Job, World], bool]
"""What the ranks do with a job. It returns false if it was stopped before its end."""
Load = Callable[[str, Sequence[str]], Job]


def main(
    path: str, overrides: Sequence[str], work: Work = train, load: Load = load_job
) -> NoReturn:
    print_any_character()
    outlive_the_terminal()
    if os.environ.get("LOCAL_RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        code = run(path, overrides, work, load)
    except RuntimeError as error:
        if (explanation := explain_collective(error)) is None:
            raise
        print(f"error: rank {os.environ.get('RANK', 0)} {explanation}", file=sys.stderr)
        sys.stdout.flush()
        os._exit(Exit.LOST_CONTACT)  # shutting the groups down would wait for that rank again
    dist.destroy_process_group()
    sys.exit(code)


def run(path: str, overrides: Sequence[str], work: Work = train, load: Load = load_job) -> int:
    """Runs a job on this rank, and returns the exit code."""
    try:
        timeout = load(path, overrides).parallel.timeout
    except JobError:
        timeout = Parallel().timeout  # the ranks still meet, so that only one reports it
    world = connect(timeout)
    try:
        with world.together():
            job = load(path, overrides)
        code = Exit.DONE if work(job, world) else Exit.STOPPED
    except JobError as error:
        code = Exit.REFUSED
        if world.rank == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
    # torchrun ends all workers as soon as one fails, so none leaves before rank 0 has spoken.
    dist.barrier(world.control)
    return code
