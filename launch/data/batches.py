"""Which sequences each step trains on, and which of them go to this rank."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8dist.launch.job import Job
from fp8dist.launch.seeds import shuffled


class MicroBatch(NamedTuple):
    tokens: Tensor
    """(sequences, length + 1): the inputs, and one more for the last target."""
    weight: float
    """Scales the mean loss, so that the average over ranks of its sum is the global mean."""
    seed: tuple[int, ...]
    """Seeds dropout. Tensor-parallel ranks share it, as they share the sequences."""


def count_micro_batches(job: Job, sequences: int, dp_size: int) -> int:
    """The same for each data-parallel rank, since every micro-batch has collectives."""
    return math.ceil(sequences / dp_size / job.train.micro_batch_size)


class Batches:
    """Cuts the corpus into sequences, holds some out, and shuffles the rest for each epoch.

    A global batch depends only on the seed and the step, so the step is the data position.
    """

    def __init__(self, job: Job, tokens: npt.NDArray[Any], mesh: DeviceMesh) -> None:
        self.job, self.tokens, self.device_type = job, tokens, mesh.device_type
        self.dp_size = mesh.size() // mesh["tp"].size()
        self.dp_rank = mesh.get_rank() // mesh["tp"].size()
        length, batch = job.data.sequence_length, job.train.global_batch_size
        self.total = max(0, len(tokens) - 1) // length
        held_out = job.validation.sequences
        self.held_out = min(256, max(1, self.total // 50)) if held_out is None else held_out
        if self.total < self.held_out + batch:
            files = job.data.files or ["the built-in text"]
            others = f" and {len(files) - 1} more files" if files[1:] else ""
            raise job.error(
                "data.files",
                f"too little data: {len(tokens):,} tokens in {files[0]}{others}, and a batch of "
                f"{batch} with {self.held_out} held-out sequences of {length} needs "
                f"{(self.held_out + batch) * length + 1:,}. Add data, or lower "
                "data.sequence_length or train.global_batch_size.",
            )

    def training(self, step: int) -> list[MicroBatch]:
        """This rank's share of the global batch of `step`, which counts from 1."""
        size = self.job.train.global_batch_size
        return list(self._share(range((step - 1) * size, step * size), step))

    def validation(self) -> Iterator[MicroBatch]:
        """This rank's share of the held-out sequences."""
        return self._share(range(-self.held_out, 0), 0)

    def _sequence(self, position: int) -> npt.NDArray[Any]:
        """The sequence at a position of the training stream. Held-out ones are at negative."""
        seed, length = self.job.train.seed, self.job.data.sequence_length
        if position >= 0:
            epoch, position = divmod(position, self.total - self.held_out)
            position = shuffled(position, self.total - self.held_out, seed, "epoch", epoch)
        start = shuffled(self.held_out + position, self.total, seed, "split") * length
        return self.tokens[start : start + length + 1]

    def _share(self, positions: range, step: int) -> Iterator[MicroBatch]:
        count = len(positions)
        parts = self.dp_size * count_micro_batches(self.job, count, self.dp_size)
        for part in range(self.dp_rank, parts, self.dp_size):
            ours = positions[part * count // parts : (part + 1) * count // parts]
            # A rank with nothing left still joins the collectives, with a weight of zero.
            rows = np.stack([self._sequence(position) for position in ours or positions[:1]])
            tokens = torch.from_numpy(rows.astype(np.int64)).to(self.device_type)
            seed = (self.job.train.seed, step, ours.start)
            yield MicroBatch(tokens, len(ours) * self.dp_size / count, seed)
