"""The ranks of a job: how they meet, and how they succeed or fail as one."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from fp8dist import compat
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job, JobError
from fp8dist.text import printable

T = TypeVar("T")

# Ranks start at different times, so meeting may take longer than a collective.
_MEETING_SECONDS = 600


@dataclass(frozen=True)
class World:
    """This rank's view of the job's process groups."""

    rank: int
    size: int
    device: torch.device
    timeout: timedelta
    control: dist.ProcessGroup
    """A gloo group for decisions and checkpoints, apart from the model's collectives."""

    @property
    def is_first_of_node(self) -> bool:
        return os.environ.get("LOCAL_RANK", "0") == "0"

    def say(self, message: str) -> None:
        """Prints once for the whole job."""
        if self.rank == 0:
            print(printable(message, keep="\n"), flush=True)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that may be slow, or fail, on some ranks only.

        Ranks leave the block together, however long the slowest takes, and a `JobError` or
        `OSError` on one is a `JobError` on all. The block must not use the control group.
        """
        done, problem = threading.Event(), None
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(self._wait_for_all, done)
            try:
                yield
            except JobError as error:
                problem = str(error)
            except OSError as error:
                problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            finally:
                done.set()
            waiting.result()
        problems = self.gather(problem)
        for rank, problem in enumerate(problems):
            if problem is not None:
                raise JobError(f"on rank {rank}: {problem}" if rank else problem)

    def from_rank_0(self, make: Callable[[], T]) -> T:
        """Calls `make` on rank 0 alone, as `together` would, and gives all ranks its result."""
        with self.together():
            made = [make()] if self.rank == 0 else []
        return self.gather(made)[0][0]

    def _wait_for_all(self, done: threading.Event) -> None:
        # A busy rank answers every second, so only a lost one runs into the timeout.
        everyone = torch.zeros(1, dtype=torch.int32, device="cpu")
        while not everyone.item():
            everyone.fill_(done.wait(1))
            dist.all_reduce(everyone, dist.ReduceOp.MIN, group=self.control)

    def mesh(self, job: Job) -> Mesh:
        with self.together():
            layout = job.layout(self.size, int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))
        mesh = Mesh(layout, self.device.type)
        for group in mesh.groups:
            group.set_timeout(self.timeout)
        return mesh


def connect(timeout_seconds: float) -> World:
    """Joins the ranks that torchrun started. Without torchrun, the world is this process."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        device, backend = torch.device("cuda", index), "nccl"
        torch.cuda.set_device(device)
        compat.use_expandable_segments(device)
    timeout = timedelta(seconds=timeout_seconds)
    if not dist.is_initialized():
        store, rank, size = _store() if "RANK" in os.environ else (dist.HashStore(), 0, 1)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout)
    return World(dist.get_rank(), dist.get_world_size(), device, timeout, control)


def _store() -> tuple[dist.Store, int, int]:
    """torchrun's store, under a prefix that no earlier attempt has used.

    The store outlives an elastic restart, and still holds the addresses of dead workers. Restart
    counts differ between nodes, so each rank asks rank 0 for the prefix under a name of its own.
    """
    patience = timedelta(seconds=_MEETING_SECONDS)
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    name = uuid.uuid4().hex
    store.append("fp8dist/asking", f"{name} ")
    answered: set[str] = set()
    deadline = time.monotonic() + _MEETING_SECONDS
    while rank == 0 and store.add(f"fp8dist/{name}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all {size} ranks started in {_MEETING_SECONDS} s.")
        for asker in set(store.get("fp8dist/asking").decode().split()) - answered:
            store.set(f"fp8dist/answer/{asker}", name)
            answered.add(asker)
        time.sleep(0.02)
    if rank != 0:
        name = store.get(f"fp8dist/answer/{name}").decode()
        store.add(f"fp8dist/{name}/joined", 1)
    fresh = dist.PrefixStore(f"fp8dist/{name}", store)
    if rank == 0:
        fresh.set("complete", "")
    fresh.wait(["complete"], patience)
    return fresh, rank, size
