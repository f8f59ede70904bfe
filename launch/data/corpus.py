"""A job's data as tokens: checks its files, finds them in the cache, and tokenizes the rest."""

import bisect
import functools
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8dist.launch.data import (
    dataset,
    documents,
    examples,
    findings,
    formats,
    sources,
    tokenizing,
    words,
)
from fp8dist.launch.data.cache import Cache, Shard, name_of
from fp8dist.launch.data.conversations import Conversation
from fp8dist.launch.data.encoding import Encoder
from fp8dist.launch.data.sources import Source
from fp8dist.launch.data.tokenizing import Settings, Task
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub, isolation

_READING = 3
"""Part of the names of some kinds of shard. Raise it when those kinds are read differently."""


@dataclass
class Tokens:
    """The shards of one source, read as if they stood end to end."""

    source: Source
    tasks: list[Task]
    shards: list[Shard]
    """One for each task."""

    def __post_init__(self) -> None:
        self.packing, self.is_chat = self.tasks[0].settings.packing, self.tasks[0].settings.is_chat
        self.starts = [0, *itertools.accumulate(shard.length for shard in self.shards)]
        self.length = self.starts[-1]
        self.targets = sum(shard.targets for shard in self.shards)

    def sequences(self, length: int) -> int:
        """In a stream, the last token of a sequence needs one after it as its target."""
        return max(0, self.length - (self.packing == "stream")) // length

    def read(self, start: int, count: int) -> Words:
        """`count` words from `start` on. What lies past the end is no target."""
        found = np.full(count, words.NO_TARGET, words.DTYPE)
        at, stop = start, min(start + count, self.length)
        while at < stop:
            index = bisect.bisect_right(self.starts, at) - 1
            part = found[at - start : min(stop, self.starts[index + 1]) - start]
            with self.shards[index].path.open("rb") as file:
                file.seek((at - self.starts[index]) * words.DTYPE.itemsize)
                if file.readinto(part.data) != part.nbytes:
                    raise OSError(f"{file.name} was cut short. Run the same command again.")
            at += len(part)
        return found


class Corpus(NamedTuple):
    training: list[Tokens]
    validation: Tokens | None
    top_token: int
    sha256: str
    """Stands for all that the job will see, wherever its files lie."""
    notes: list[str]
    cached: list[str]
    """The names that it uses in the cache."""

    @property
    def parts(self) -> list[Tokens]:
        return [*self.training, *filter(None, [self.validation])]

    @property
    def chat_packing(self) -> str | None:
        """How its conversations for training are packed, if it has any."""
        return next((tokens.packing for tokens in self.training if tokens.is_chat), None)


def load_tokenizer(job: Job) -> Any:
    """The job's tokenizer with the job's chat template, so that an export has both."""
    tokenizer = hub.load_tokenizer(job)
    if job.data.chat_template is not None:
        tokenizer = hub.byte_tokenizer() if tokenizer is None else tokenizer
        tokenizer.chat_template = "".join(formats.text(job.data.chat_template))
    return tokenizer


def prepare(job: Job, tokenizer: Any, scratch: Path | None = None) -> Corpus:
    """Finds the job's tokens in the cache, or makes them. A `tokenizer` of `None` takes bytes.

    With `scratch`, new tokens go to that folder, and the cache is only read.
    """
    cache, encoder = Cache(job, scratch), Encoder(tokenizer)
    training, validation, notes = sources.find(job, cache)
    chosen = [*training, *filter(None, [validation])]
    for source in chosen:
        for path in source.files:
            if "://" not in path and (formats.kind(path) or not source.listing):
                formats.check(path, job.data.token_dtype, headers=job.data.check_files)
    separates = functools.cache(lambda: isolation.separates(job))
    tasks = [_tasks(job, source, encoder, cache, separates) for source in chosen]
    if job.data.packing == "auto" and any(g[0].settings.packing == "single" for g in tasks):
        notes.append("Each conversation gets its own sequence, or this model might mix them.")
    shards = _shards([task for group in tasks for task in group], encoder, cache, notes)

    parts, hashes = [], []
    for source, group in zip(chosen, tasks, strict=True):
        tokens = Tokens(source, group, [shards[task.name] for task in group])
        found = {task.path: shards[task.name].findings for task in group}
        notes += findings.report(found, job.data.max_skipped)
        if empty := [task.path for task in group if not shards[task.name].length]:
            notes.append(f"Nothing to train on in {sources.some_of(empty)}.")
        hashes.append(cache.joint_sha256(tokens.shards))
        parts.append(tokens)
    shares = [source.weight / sum(one.weight for one in training) for source in training]
    return Corpus(
        training=parts[: len(training)],
        validation=parts[-1] if validation else None,
        top_token=max(shard.top_token for shard in shards.values()),
        sha256=name_of(hashes, shares) if hashes[1:] else hashes[0],
        notes=notes,
        cached=sorted(cache.claimed),
    )


def drop_stale(job: Job, corpus: Corpus) -> None:
    """Only for an accepted job that holds its folder's lock, or a run might lose its tokens."""
    Cache(job).keep_only(corpus.cached)


def _tasks(
    job: Job, source: Source, encoder: Encoder, cache: Cache, separates: Callable[[], bool | None]
) -> list[Task]:
    data = job.data
    fields = documents.Fields(source.field, data.labels, data.token_dtype)
    stamps = {path: _stamp(source, path, cache) for path in source.files}
    loaders = {path: _loader(job, source, path) for path in source.files}

    @functools.cache
    def check_access() -> None:
        if source.dataset and "://" in source.files[0]:
            dataset.check_access(job, source.key, source.dataset, source.files[0])

    def look() -> dict[str, Any]:
        """A source holds conversations if its first document is one."""
        check_access()
        firsts = (_first(path, fields, loader) for path, loader in loaders.items())
        first = next((piece.content for piece in firsts if piece), None)
        needs_template = isinstance(first, Conversation) and first.joint is None
        return {"is_chat": isinstance(first, Conversation), "needs_template": needs_template}

    # It is kept, so that a dataset of the hub needs no network once it has been tokenized.
    kind = cache.once(name_of("kind", [*stamps.values()], [*loaders.values()], fields), look)
    is_chat, tokenizer = kind["is_chat"], encoder.tokenizer
    if kind["needs_template"] and not getattr(tokenizer, "chat_template", None):
        message = f"{source.files[0]} holds conversations, and {examples.NO_TEMPLATE}"
        raise job.error("data.field", message)
    if is_chat and tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise job.error("data.tokenizer", "conversations need a tokenizer with a tokenizer.json.")
    packing, tasks = _packing(job, source, is_chat, separates), []
    length = None if packing == "stream" else data.sequence_length
    for path in source.files:
        size, identity = stamps[path]
        is_verbatim = is_chat and job.rules.verbatim_chats
        settings = Settings(fields, is_chat, packing, length, loaders[path], is_verbatim)
        name = name_of(identity, size, settings[:4], encoder.fingerprint)
        if is_chat or settings.loader or formats.kind(path) in ("csv", "tsv"):
            name = name_of(name, settings, _READING)
        tasks.append(Task(path, size, identity, settings, name, data.max_skipped))
    if not all(cache.has_trace_of(task.name) for task in tasks):
        check_access()
    return tasks


def _stamp(source: Source, path: str, cache: Cache) -> tuple[int, Any]:
    """A file's size, and what else changes with its content."""
    if path == formats.BUILT_IN:
        return 0, sys.version
    if source.listing and (on_the_hub := source.listing.files[path]):
        return on_the_hub
    stat = os.stat(path)
    return stat.st_size, (cache.relative(path), stat.st_mtime_ns)


def _loader(job: Job, source: Source, path: str) -> dataset.Loader | None:
    if source.listing is None or (loader := source.listing.loader).adds_nothing(path):
        return None
    return loader if job.rules.reads_text_by_line or loader != ("text", {}) else None


def _packing(job: Job, source: Source, is_chat: bool, separates: Callable[[], bool | None]) -> str:
    packing: str = job.data.packing
    if packing == "auto" and is_chat:
        packing = job.rules.chat_packing or ("whole" if separates() else "single")
    elif packing == "auto":
        packing = "stream"
    if is_chat and packing == "stream":
        raise job.error("data.packing", "conversations are not cut. Use whole or single.")
    for path in source.files if packing != "stream" else ():
        if formats.kind(path) in ("npy", "bin"):
            raise job.error("data.packing", f"{path} does not mark its documents. Use stream.")
    if packing == "whole" and separates() is False:
        raise isolation.refusal(job)
    return packing


def _first(
    path: str, fields: documents.Fields, loader: dataset.Loader | None
) -> documents.Piece | None:
    return next(documents.read(path, fields, findings.Findings(), loader), None)


def _shards(
    tasks: Sequence[Task], encoder: Encoder, cache: Cache, notes: list[str]
) -> dict[str, Shard]:
    by_name = {task.name: task for task in tasks}
    cache.claim(by_name)
    with ThreadPoolExecutor(tokenizing.cores()) as pool:
        loaded = zip(by_name, pool.map(cache.load, by_name), strict=True)
        shards = {name: shard for name, shard in loaded if shard is not None}
    if missing := [task for name, task in by_name.items() if name not in shards]:
        for task in missing:  # a wrong field in the last file should not wait for all the others
            if "://" not in task.path:
                _first(task.path, task.settings.fields, task.settings.loader)
        if damaged := [task.path for task in missing if cache.has_trace_of(task.name)]:
            notes.append(f"Rebuilt the damaged token cache of {sources.some_of(damaged)}.")
        shards |= tokenizing.tokenize(missing, encoder, cache)
    return shards
