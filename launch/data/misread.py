"""Tells a run that began on wrong tokens why its files no longer give those."""

from typing import Any

import numpy as np

from fp8dist.launch.data import words
from fp8dist.launch.data.cache import Cache, Shard, name_of
from fp8dist.launch.data.corpus import Corpus
from fp8dist.launch.data.encoding import Encoder
from fp8dist.launch.data.sample import marked
from fp8dist.launch.data.tokenizing import Task
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job
from fp8dist.launch.job.record import Record

_LOOKED_AT = 1 << 22
_FIX = (
    "Those cannot be made again. Choose another output_dir, and give this run as train.start_from."
)


def check_tokens(job: Job, stored: Record | None, data: Corpus, tokenizer: Any) -> None:
    """Call it before `record.check_same`, which would only say that the data differs."""
    if stored is None or not job.rules.may_have_misread or stored.contents["data"] == data.sha256:
        return
    cache, encoder, suspects = Cache(job), Encoder(tokenizer), []
    made = (pair for one in data.parts for pair in zip(one.tasks, one.shards, strict=True))
    for task, shard in made:
        if (name := former_name(task, encoder)) == task.name:
            continue
        suspects.append(task.path)
        former = cache.load(name)
        if former is not None and former.sha256 != shard.sha256:
            right = {document.tobytes() for document in _documents(shard)}
            wrong = (one for one in _documents(former) if one.tobytes() not in right)
            sample = next((f" One was {marked(one, tokenizer)!r}." for one in wrong), "")
            raise job.error(
                "output_dir",
                f"{job.output_dir} began on wrong tokens for {task.path}, which an earlier fp8dist "
                f"misread (see CHANGELOG.md).{sample} {_FIX}",
            )
    if suspects:
        raise job.error(
            "output_dir",
            f"{job.output_dir} holds another job: the content of data differs. If you changed it, "
            f"undo that. If not, the run began on wrong tokens, since an earlier fp8dist misread "
            f"conversations, tables and datasets such as {suspects[0]} (see CHANGELOG.md). {_FIX}",
        )


def former_name(task: Task, encoder: Encoder) -> str:
    """What the shard of the same file, tokenizer and keys was called when such a run began."""
    identity = task.path if "://" in task.path else task.identity
    return name_of(identity, task.size, task.settings[:4], encoder.fingerprint)


def _documents(shard: Shard) -> list[Words]:
    """The first ones, if they are packed."""
    tokens = np.fromfile(shard.path, words.DTYPE, min(shard.length, _LOOKED_AT))
    documents = np.split(tokens, np.flatnonzero(tokens & words.STARTS))[1:]
    return [one for one in documents if (one < words.NO_TARGET).any()]
