"""Tokenizes a job's data once, into one file that every rank memory-maps."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from fp8dist.launch.data import documents
from fp8dist.launch.data.documents import Piece
from fp8dist.launch.files import replace_text, replacing
from fp8dist.launch.job import Job

_FORMAT = 1
_BATCH = 4 * documents.PIECE
_DTYPE = np.dtype("<u4")


class Corpus(NamedTuple):
    """A file of token ids, with the documents end to end."""

    path: str
    length: int
    top_token: int
    sha256: str

    def tokens(self) -> npt.NDArray[np.uint32]:
        return np.memmap(self.path, _DTYPE, "r") if self.length else np.empty(0, _DTYPE)


def prepare(job: Job, tokenizer: Any) -> Corpus:
    """Finds the job's tokens in the cache, or makes them. A `tokenizer` of `None` takes bytes."""
    assert job.data.cache_dir
    job.data.cache_dir.mkdir(parents=True, exist_ok=True)
    path = job.data.cache_dir / f"{_cache_key(job, tokenizer)}.tokens"
    summary = path.with_suffix(".json")
    with FileLock(path.with_suffix(".lock")):  # jobs may share a cache
        if summary.exists() and path.exists():
            corpus = Corpus(str(path), *json.loads(summary.read_text()))
            if path.stat().st_size == corpus.length * _DTYPE.itemsize:
                return corpus
        summary.unlink(missing_ok=True)
        with Progress(console=Console(stderr=True)) as progress:
            corpus = _write(path, _encode(_pieces(job, progress), tokenizer))
        replace_text(summary, json.dumps(corpus[1:]))
        return corpus


def _cache_key(job: Job, tokenizer: Any) -> str:
    stats = [(path, os.stat(path)) for path in job.data.files or []]
    files = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats] or sys.version
    rules = None
    if tokenizer is not None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    key = [_FORMAT, files, job.data.field, job.data.token_dtype, rules, _frame(tokenizer)]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def _pieces(job: Job, progress: Progress) -> Iterator[Piece]:
    paths, done = job.data.files or [], 0
    total = sum(map(os.path.getsize, paths)) or 1
    task = progress.add_task("Tokenizing", total=total)
    if not paths:
        yield from documents.built_in()
    for path in paths:
        for piece, position in documents.read(path, job.data):
            progress.update(task, completed=done + position)
            yield piece
        done += os.path.getsize(path)
    progress.update(task, completed=total)


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens before and after each document."""
    if tokenizer is None:
        return [], [0]
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    eos = tokenizer.eos_token_id
    return [tokenizer.bos_token_id] if adds_bos else [], [] if eos is None else [eos]


def _encode(pieces: Iterable[Piece], tokenizer: Any) -> Iterator[npt.NDArray[Any]]:
    before, after = _frame(tokenizer)
    for batch in _batched(pieces):
        texts = [piece.content for piece in batch if isinstance(piece.content, str)]
        if tokenizer is None or not texts:
            encoded = iter([list(text.encode()) for text in texts])
        else:
            encoded = iter(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        for content, starts, ends in batch:
            if isinstance(content, str):
                content = np.array(before * starts + next(encoded) + after * ends, _DTYPE)
            yield content


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups small documents, which a tokenizer then spreads over its threads."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _write(path: Path, chunks: Iterable[npt.NDArray[Any]]) -> Corpus:
    length, top, digest = 0, 0, hashlib.sha256()
    with replacing(path) as file:
        for chunk in chunks:
            raw = chunk.astype(_DTYPE).tobytes()
            file.write(raw)
            digest.update(raw)
            length, top = length + len(chunk), max(top, int(chunk.max(initial=0)))
    return Corpus(str(path), length, top, digest.hexdigest())
