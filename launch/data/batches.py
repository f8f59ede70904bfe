"""This rank's share of each global batch, as micro-batches."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fp8dist.launch.data import words
from fp8dist.launch.data.corpus import Corpus
from fp8dist.launch.data.order import Order
from fp8dist.launch.data.words import Words
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.distributed.upload import upload
from fp8dist.launch.job import Job
from fp8dist.launch.model.microbatch import MicroBatch


class Batches:
    """A global batch depends only on the seed and the step, so the step is the data position."""

    def __init__(self, job: Job, corpus: Corpus, mesh: Mesh) -> None:
        self.job, self.order, self.device_type = job, Order(job, corpus), mesh.device_type
        self.dp_size, self.dp_rank = mesh.layout.dp, mesh.dp_rank
        self.cp_size, self.cp_rank = mesh.layout.cp, mesh.cp_rank
        self.held_out = self.order.held_out
        self.is_packed = any(tokens.packing == "whole" for tokens in corpus.parts)
        self.is_all_targets = all(tokens.targets == tokens.length for tokens in corpus.parts)
        self.failure: OSError | None = None
        """Why tokens could not be read ahead, or for validation. The job saves before it stops."""
        self._ahead: dict[int, list[MicroBatch]] = {}
        if corpus.training:
            self.order.training(0)  # fails now, on a node that does not see the cache
        self.held_out_targets = self._count_targets(self.order.validation, range(self.held_out))
        if self.held_out and not self.held_out_targets:
            raise job.error("validation.sequences", "no held-out token is a target. Raise it.")

    def training(self, step: int) -> list[MicroBatch]:
        """This rank's share of the global batch of `step`, which counts from 1."""
        return self._ahead.pop(step, None) or self._read(step)

    def upload_ahead(self, step: int) -> None:
        """Prepares `training(step)`. Call it while the device is busy."""
        try:
            self._ahead = {step: self._read(step)}
        except OSError as error:
            self.failure = error

    def validation(self) -> Iterator[MicroBatch]:
        """This rank's share of the held-out sequences."""
        return self._share(self._held_out, range(self.held_out), self.held_out_targets, 0)

    def _held_out(self, position: int) -> Words:
        try:
            return self.order.validation(position)
        except OSError as error:  # the other ranks wait for this one's forward
            self.failure = error
            return np.full(self.order.length + 1, words.NO_TARGET, words.DTYPE)

    def _read(self, step: int) -> list[MicroBatch]:
        size = self.job.train.global_batch_size
        positions = range((step - 1) * size, step * size)
        targets = self._count_targets(self.order.training, positions)
        most = 0
        if self.is_packed and self.job.train.cuda_graphs:
            each = (len(_document_lengths(self.order.training(at)[None])) for at in positions)
            most = max(each) * self.job.train.micro_batch_size
        batches = self._share(self.order.training, positions, targets, step)
        return [batch._replace(most_documents=most) for batch in batches]

    def _count_targets(self, read: Callable[[int], Words], positions: range) -> int:
        """Every rank counts for itself, which takes no collective."""
        if self.is_all_targets:
            return len(positions) * self.job.data.sequence_length
        return sum(int(np.count_nonzero(read(at)[1:] < words.NO_TARGET)) for at in positions)

    def _share(
        self, read: Callable[[int], Words], positions: range, targets: int, step: int
    ) -> Iterator[MicroBatch]:
        count = len(positions)
        parts = self.dp_size * self.job.micro_batches(self.dp_size, count)
        for part in range(self.dp_rank, parts, self.dp_size):
            ours = positions[part * count // parts : (part + 1) * count // parts]
            # A rank with nothing left still joins the collectives, with a weight of zero.
            rows = np.stack([read(position) for position in ours or positions[:1]])
            weight = self.dp_size * self.cp_size / targets if ours and targets else 0.0
            seed: tuple[int, ...] = (self.job.train.seed, step, ours.start)
            seed += (self.cp_rank,) if self.cp_size > 1 else ()
            documents = _document_lengths(rows) if self.is_packed else None
            arrays = self._arrays(rows)
            inputs, labels, places = upload(arrays, self.device_type)
            own_targets = int(np.count_nonzero(arrays[1] != words.IGNORE))
            yield MicroBatch(inputs, labels, places, weight, seed, documents, own_targets)

    def _arrays(self, rows: Words) -> NDArray[np.int64]:
        """The inputs, targets and positions of this rank's stretch."""
        ids = (rows & words.ID).astype(np.int64)
        labels = np.where(rows & words.NO_TARGET, words.IGNORE, ids)
        columns = np.arange(rows.shape[1] - 1)
        last_start = np.maximum.accumulate(np.where(rows[:, :-1] & words.STARTS, columns, 0), 1)
        stretch = np.split(columns, self.cp_size)[self.cp_rank]
        arrays = (ids[:, :-1], labels[:, 1:], columns - last_start)
        return np.ascontiguousarray(np.stack(arrays)[:, :, stretch])


def _document_lengths(rows: Words) -> tuple[int, ...]:
    starts = (rows[:, :-1] & words.STARTS).astype(bool)
    starts[:, 0] = True
    return tuple(np.diff(np.flatnonzero(starts), append=starts.size).tolist())
