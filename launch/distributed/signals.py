"""Lets a job that is asked to stop finish its step and save it."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
"""From a scheduler, Ctrl-C, a lost terminal, and Slurm's usual warning before its time limit."""


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turns those signals, and the death of torchrun, into a question for the loop to ask."""
    received: list[int] = []
    agent = os.getppid() if dist.is_torchelastic_launched() else None
    with handling(STOPPING, received.append):
        yield lambda: bool(received) or agent not in (None, os.getppid())


def outlive_the_terminal() -> None:
    """Drops what cannot be printed. After a hang-up every write to the terminal fails."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__") and stream is not None:
            stream.flush()
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, None, True))


def give_workers_time(seconds: int) -> None:
    """Makes torchrun wait this long for workers that it stops while all of them are well.

    Its own setting does not hold when a node joins an elastic job, where it kills them after 30
    seconds. A second signal, as a shell sends after the terminal's, would also end its wait.
    """
    from torch.distributed.elastic.multiprocessing.api import SubprocessContext

    close = SubprocessContext.close

    def close_patiently(context: Any, death_sig: Any = None, timeout: int = 30) -> None:
        are_well = all(one.proc.poll() is None for one in context.subprocess_handlers.values())
        received: list[int] = []
        with handling({*STOPPING} - {signal.SIGINT}, received.append):
            close(context, death_sig, seconds if are_well else timeout)
        if received:  # so that torchrun does not start them again
            signal.raise_signal(received[0])

    SubprocessContext.close = close_patiently  # type: ignore[method-assign, assignment]


@contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    previous = {n: signal.signal(n, lambda number, _: handle(number)) for n in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)
