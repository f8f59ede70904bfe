"""A job's data as tokens: checks its files, finds them in the cache, and tokenizes the rest."""

import bisect
import itertools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec
import numpy as np

from fp8dist.launch.data import documents, findings, formats, sources, tokenizing, words
from fp8dist.launch.data.cache import Cache, Shard, name_of
from fp8dist.launch.data.conversations import Conversation
from fp8dist.launch.data.encoding import Encoder
from fp8dist.launch.data.sources import Source
from fp8dist.launch.data.tokenizing import Settings, Task
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub


@dataclass
class Tokens:
    """The shards of one source, read as if they stood end to end."""

    source: Source
    packing: str
    shards: list[Shard]

    def __post_init__(self) -> None:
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


def load_tokenizer(job: Job) -> Any:
    """The job's tokenizer with the job's chat template, so that an export has both."""
    tokenizer = hub.load_tokenizer(job)
    if job.data.chat_template is not None:
        tokenizer = hub.byte_tokenizer() if tokenizer is None else tokenizer
        tokenizer.chat_template = "".join(formats.text(job.data.chat_template))
    return tokenizer


def prepare(job: Job, tokenizer: Any) -> Corpus:
    """Finds the job's tokens in the cache, or makes them. A `tokenizer` of `None` takes bytes."""
    training, validation, notes = sources.find(job)
    chosen = [*training, *filter(None, [validation])]
    cache, encoder = Cache(job), Encoder(tokenizer)
    for path in (path for source in chosen for path in source.files if "://" not in path):
        formats.check(path, job.data.token_dtype, headers=job.data.check_files)
    tasks = [_tasks(job, source, encoder, cache) for source in chosen]
    shards = _shards([task for group in tasks for task in group], encoder, cache, notes)

    parts, hashes, cached = [], [], list(shards)
    for source, group in zip(chosen, tasks, strict=True):
        tokens = Tokens(source, group[0].settings.packing, [shards[task.name] for task in group])
        notes += findings.report({task.path: shards[task.name].findings for task in group})
        if empty := [task.path for task in group if not shards[task.name].length]:
            notes.append(f"Nothing to train on in {sources.some_of(empty)}.")
        cached.append(name_of([shard.sha256 for shard in tokens.shards]))
        hashes.append(cache.joint_sha256(cached[-1], tokens.shards))
        parts.append(tokens)
    shares = [source.weight / sum(one.weight for one in training) for source in training]
    return Corpus(
        training=parts[: len(training)],
        validation=parts[-1] if validation else None,
        top_token=max(shard.top_token for shard in shards.values()),
        sha256=name_of(hashes, shares) if hashes[1:] else hashes[0],
        notes=notes,
        cached=cached,
    )


def drop_stale(job: Job, corpus: Corpus) -> None:
    """For a job that has been accepted. A mistyped one must not cost a run its tokens."""
    Cache(job).keep_only(corpus.cached)


def _tasks(job: Job, source: Source, encoder: Encoder, cache: Cache) -> list[Task]:
    settings, tasks = _settings(job, source, encoder.tokenizer), []
    for path in source.files:
        identity: Any
        if path == formats.BUILT_IN:
            size, identity = 0, sys.version
        elif "://" in path:
            size, identity = fsspec.url_to_fs(path)[0].size(path), path
        else:
            stat = os.stat(path)
            size, identity = stat.st_size, (cache.relative(path), stat.st_mtime_ns)
        name = name_of(identity, size, settings, encoder.fingerprint)
        tasks.append(Task(path, size, settings, name))
    return tasks


def _settings(job: Job, source: Source, tokenizer: Any) -> Settings:
    """A source holds conversations if its first document is one."""
    data = job.data
    fields = documents.Fields(source.field, data.labels, data.token_dtype)
    firsts = (_first(path, fields) for path in source.files)
    first = next(filter(None, firsts), None)
    is_chat = first is not None and isinstance(first.content, Conversation)
    if is_chat and not getattr(tokenizer, "chat_template", None):
        raise job.error(
            "data.field",
            f"{source.files[0]} holds conversations, and the tokenizer has no chat template. Name "
            "a Jinja file in data.chat_template, or an instruct model in data.tokenizer.",
        )
    if is_chat and not hasattr(tokenizer, "backend_tokenizer"):
        raise job.error("data.tokenizer", "conversations need a tokenizer with a tokenizer.json.")
    packing = data.packing if data.packing != "auto" else "whole" if is_chat else "stream"
    if is_chat and packing == "stream":
        raise job.error("data.packing", "conversations are not cut. Use whole or single.")
    if packing == "stream":
        return Settings(fields, is_chat, packing, None)
    for path in source.files:
        if formats.kind(path) in ("npy", "bin"):
            raise job.error("data.packing", f"{path} does not mark its documents. Use stream.")
    return Settings(fields, is_chat, packing, data.sequence_length)


def _first(path: str, fields: documents.Fields) -> documents.Piece | None:
    return next(documents.read(path, fields, findings.Findings()), None)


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
                _first(task.path, task.settings.fields)
        if damaged := [task.path for task in missing if cache.has_trace_of(task.name)]:
            notes.append(f"Rebuilt the damaged token cache of {sources.some_of(damaged)}.")
        shards |= tokenizing.tokenize(missing, encoder, cache)
    return shards
