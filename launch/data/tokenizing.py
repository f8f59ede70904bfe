"""Turns data files into shards, on all the cores of this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from fp8dist.launch.data import documents, examples, findings, packing
from fp8dist.launch.data.cache import Cache, Shard
from fp8dist.launch.data.conversations import Conversation
from fp8dist.launch.data.dataset import Loader
from fp8dist.launch.data.documents import Fields, Piece
from fp8dist.launch.data.encoding import Encoder
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import JobError

_BYTES_FOR_A_PROCESS = 16 << 20
"""Less work than this does not repay the seconds in which a process imports transformers."""


class Settings(NamedTuple):
    """With the tokenizer, all that decides a file's words."""

    fields: Fields
    is_chat: bool
    packing: str
    sequence_length: int | None
    """`None` where the words do not depend on it."""
    loader: Loader | None
    is_verbatim: bool


class Task(NamedTuple):
    path: str
    size: int
    identity: Any
    """What else changes with the file's content."""
    settings: Settings
    name: str
    """Of its shard."""
    max_skipped: float


def cores() -> int:
    """Those that this process may use, which under a scheduler are not all."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def tokenize(tasks: Sequence[Task], encoder: Encoder, cache: Cache) -> dict[str, Shard]:
    """The shard of each task, by name. Each is in the cache as soon as it is finished."""
    processes = min(cores(), len(tasks), sum(task.size for task in tasks) // _BYTES_FOR_A_PROCESS)
    if processes > 1:
        finished = _in_processes(tasks, encoder, cache, processes)
    else:  # the tokenizer's own threads still use every core
        finished = ((task, _shard(task, encoder, cache)) for task in tasks)
    columns = ("Tokenizing", MofNCompleteColumn(), "files", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        return {task.name: shard for task, shard in progress.track(finished, len(tasks))}


def _shard(task: Task, encoder: Encoder, cache: Cache) -> Shard:
    found = Findings()
    return cache.load_or_write(task.name, _words(task, encoder, found), found)


def _words(task: Task, encoder: Encoder, found: Findings) -> Iterator[Words]:
    fields, is_chat, how, length, loader, is_verbatim = task.settings
    pieces = (_of_one_kind(one, task) for one in documents.read(task.path, fields, found, loader))
    if length is None:
        yield from (part.words for part in encoder.encode(pieces))
    else:
        parts = (
            examples.encoded(pieces, encoder, length, task.path, found, is_verbatim)
            if is_chat
            else encoder.encode(pieces)
        )
        whole = packing.documents(parts, length, found)
        yield from packing.sequences(whole, length, found, share=how == "whole")
    findings.report({task.path: found}, task.max_skipped)  # now, not after all the other files


def _of_one_kind(piece: Piece, task: Task) -> Piece:
    if isinstance(piece.content, Conversation) != task.settings.is_chat:
        raise JobError(
            f"{task.path}{piece.place}: conversations and plain documents are mixed. "
            "Give each kind its own files, and its own entry in data.mixture."
        )
    return piece


def _in_processes(
    tasks: Sequence[Task], encoder: Encoder, cache: Cache, processes: int
) -> Iterator[tuple[Task, Shard]]:
    # A rank has threads and may hold a GPU, so it must not fork.
    context = multiprocessing.get_context("spawn")
    lifeline, our_end = context.Pipe(duplex=False)
    setup = (encoder, lifeline, cores() // processes)
    with ProcessPoolExecutor(processes, context, _start_worker, setup) as pool, lifeline:
        try:
            largest_first = sorted(tasks, key=lambda task: -task.size)
            futures = {pool.submit(_work, task, cache): task for task in largest_first}
            yield from ((futures[done], done.result()) for done in as_completed(futures))
            pool.shutdown()
        except BrokenProcessPool:
            raise JobError(
                "a process died while tokenizing, perhaps for lack of memory. Finished files are "
                "kept, so run the same command again."
            ) from None
        finally:
            our_end.close()


_worker_encoder: Encoder


def _start_worker(encoder: Encoder, lifeline: Connection, threads: int) -> None:
    """A worker ends as soon as its parent fails, is stopped or is killed."""

    def end_with_parent() -> None:
        wait([lifeline])
        os._exit(1)

    global _worker_encoder
    _worker_encoder = encoder
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(task: Task, cache: Cache) -> Shard:
    return _shard(task, _worker_encoder, cache)
