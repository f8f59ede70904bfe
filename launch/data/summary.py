"""What a job says about its data, and the `fp8dist tokenize` command."""

from typing import Any

import numpy as np

from fp8dist.launch.data import corpus, misread, words
from fp8dist.launch.data.corpus import Corpus, Tokens
from fp8dist.launch.data.order import Order
from fp8dist.launch.data.sample import marked
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job, record
from fp8dist.text import printable


def tokenize_job(job: Job) -> str:
    """Fills the job's cache. Returns what it holds, with a sample."""
    record.check_same(job, {})
    tokenizer = corpus.load_tokenizer(job)
    data = corpus.prepare(job, tokenizer)
    misread.check_tokens(job, record.read(job.output_dir), data, tokenizer)
    order = Order(job, data)
    record.check_same(job, {"data": data.sha256})
    return (
        f"{describe(job, order)}\nThe tokens are in {printable(str(job.data.cache_dir))}.\n"
        f"A sample, with the targets in «»:\n{_sample(order.training(0), tokenizer)}"
    )


def describe(job: Job, order: Order) -> str:
    """The notes, a line for each source, and the length of an epoch."""
    data: Corpus = order.corpus
    lines = [*data.notes, *(_source(tokens, order.length) for tokens in data.parts)]
    steps = order.epoch / job.train.global_batch_size
    lines.append(
        f"An epoch is {order.epoch:,} sequences, or {steps:,.1f} steps. "
        f"Validation has {order.held_out:,}."
    )
    return "\n".join(map(printable, lines))


def _source(tokens: Tokens, length: int) -> str:
    padding = sum(shard.findings.counts["padding"] for shard in tokens.shards)
    real, files = tokens.length - padding, len(tokens.shards)
    line = f"{tokens.source.key}: {real:,} tokens from {files:,} file{'s' * (files > 1)}"
    if tokens.targets < real:
        line += f", of which {tokens.targets:,} are targets"
    if tokens.packing != "stream":
        line += (
            f", in {tokens.sequences(length):,} sequences that are {real / tokens.length:.1%} full"
        )
    return f"{line}."


def _sample(sequence: Words, tokenizer: Any) -> str:
    """The first document of a sequence."""
    (starts,) = np.nonzero(sequence[1:] & words.STARTS)
    document = sequence[: starts[0] + 1] if len(starts) else sequence[:-1]
    return printable(marked(document, tokenizer), keep="\n")
