"""`train.cuda_graphs`: each micro-batch's forward, loss and backward is one replay of a CUDA graph.

A graph repeats its kernels on the same addresses. So a micro-batch is copied into fixed tensors,
and the gradients stay where the capture left them. The first micro-batch of a step writes them, the
others add to them, and the last may reduce them. Each of those three has a graph.

NCCL wants all ranks to capture together, so every decision here rests on what all of them know.
"""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fp8dist.launch.attention.reach import Documents
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.seeds import seed_everything
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import keeping_buffers
from fp8dist.launch.model.refusals import cause_of
from fp8dist.runtime.model import weights_under

_KEY = "train.cuda_graphs"

Work = Callable[[MicroBatch, bool], Tensor]
"""Runs a micro-batch, which may be the last of its step, and returns its loss."""


class _Kind(NamedTuple):
    """Micro-batches of one kind issue the same ops, on every rank."""

    is_first: bool
    is_last: bool
    position: int | None
    """If their sizes differ, on this rank or another."""


def check_layout(job: Job) -> None:
    """Refuses what is known not to capture. The first step finds what else the model does."""
    reasons = {
        "pp": "a pipeline interleaves its micro-batches on the host",
        "ep": "expert parallelism reads the sizes of its messages on the host",
    }
    for axis, reason in reasons.items():
        if job.train.cuda_graphs and getattr(job.parallel, axis) > 1:
            raise job.error(_KEY, f"{reason}. Remove this key or parallel.{axis}.")


class Recorder:
    """Makes CUDA graphs that share their memory."""

    def __init__(self, job: Job, device: torch.device) -> None:
        if device.type != "cuda":
            raise job.error(_KEY, "this job runs on a CPU, which has no graphs. Remove the key.")
        self._stream = torch.cuda.Stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """On the stream of the captures, since cuBLAS sets itself up for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        """Yields what replays the block."""
        pool = self._graphs[0].pool() if self._graphs else None
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # NCCL's watchdog may still be asking about earlier collectives, from its own thread.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            yield graph.replay

    def release(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()
        torch.cuda.empty_cache()


class Graphs:
    """The graphs of one model on one rank. It captures them whenever a step has none that fit."""

    def __init__(
        self, job: Job, model: nn.Module, layout: Layout, device: torch.device, work: Work
    ) -> None:
        self._job, self._model, self._device, self._work = job, model, device, work
        self._recorder = Recorder(job, device)
        count = job.micro_batches(layout.dp)
        is_even = job.train.global_batch_size % (count * layout.dp) == 0
        self._kinds = [_Kind(n == 0, n == count - 1, None if is_even else n) for n in range(count)]
        self._weights = list(weights_under(model.modules()))
        self._inputs: dict[torch.Size, MicroBatch] = {}
        self._documents = 0
        """How many the fixed tensors have room for."""
        self._replays: dict[_Kind, tuple[Callable[[], None], Tensor]] = {}
        """Each with the tensor that gets its loss."""
        self._gradients: list[tuple[nn.Parameter, Tensor | None]] = []
        self._warm_for: list[bool] | None = None
        """Which amax histories had an entry at the last warm-up. Others take other kernels."""

    def prepare(self, batches: Sequence[MicroBatch]) -> bool:
        """Gets ready to `replay` this step. Returns false if it has to run eagerly instead."""
        if any(weight.probes for weight in self._weights):  # the monitor counts in Python
            self.release()
            return False
        ready = [h.ready for weight in self._weights for h in weight.histories.values()]
        if (documents := batches[0].most_documents) > self._documents:
            self._documents, self._inputs = 2 * documents, {}
        if self._inputs and self._replays and ready == self._warm_for:
            return True
        self.release()
        examples, is_first = dict(zip(self._kinds, batches, strict=True)), self._warm_for is None
        if ready != self._warm_for:
            self._warm_up(examples)
            self._warm_for = ready
        with self._refusing() if is_first else contextlib.nullcontext():
            self._capture(examples)
        return True

    def replay(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Computes the step's gradients, and returns the loss of each micro-batch."""
        losses = []
        for kind, batch in zip(self._kinds, batches, strict=True):
            replay, loss = self._replays[kind]
            self._load(batch)
            seed_everything(*batch.seed)  # a replay reads the generator, and draws as eager code
            replay()
            losses.append(loss.clone())
        for parameter, gradient in self._gradients:  # an optimizer may have dropped it
            parameter.grad = gradient
        return losses

    def release(self) -> None:
        """Frees the graphs' memory, which no eager work could use, and with it the gradients."""
        self._replays, self._gradients = {}, []
        self._model.zero_grad()
        self._recorder.release()

    def _warm_up(self, examples: dict[_Kind, MicroBatch]) -> None:
        """Builds kernels and sets FSDP up. The amaxes that this records, the step records too."""
        with keeping_buffers(self._model), self._recorder.warming_up():
            for kind, batch in examples.items():
                self._work(self._load(batch), kind.is_last)
        self._model.zero_grad()

    def _capture(self, examples: dict[_Kind, MicroBatch]) -> None:
        with warnings.catch_warnings():
            # `prepare` captures again after that step.
            warnings.filterwarnings("ignore", "A CUDA graph is capturing delayed scaling's first")
            for kind, batch in examples.items():
                fixed = self._load(batch)
                with self._recorder.capturing() as replay:
                    self._replays[kind] = replay, self._work(fixed, kind.is_last)
        self._gradients = [(parameter, parameter.grad) for parameter in self._model.parameters()]

    def _load(self, batch: MicroBatch) -> MicroBatch:
        """Copies a micro-batch into the fixed one of its shape, and returns that."""
        if (fixed := self._inputs.get(batch.inputs.shape)) is None:
            fixed = self._inputs[batch.inputs.shape] = self._fixed_like(batch)
        for name in ("inputs", "targets", "positions"):
            getattr(fixed, name).copy_(getattr(batch, name))
        assert isinstance(fixed.weight, Tensor)
        fixed.weight.fill_(batch.weight)
        if fixed.fixed_documents is not None and batch.documents:
            fixed.fixed_documents.refill(batch.documents)
        return fixed._replace(seed=batch.seed)

    def _fixed_like(self, batch: MicroBatch) -> MicroBatch:
        documents = None
        if batch.documents:
            length = self._job.data.sequence_length
            documents = Documents.room_for(self._documents, len(batch.inputs), length, self._device)
        return batch._replace(
            inputs=torch.empty_like(batch.inputs),
            targets=torch.empty_like(batch.targets),
            positions=torch.empty_like(batch.positions),
            weight=torch.empty((), dtype=torch.float32, device=self._device),
            target_count=None,  # so that the loss has the same shapes for every micro-batch
            fixed_documents=documents,
        )

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """For the first capture. What has just run eagerly fails only because it is captured."""
        before = self._host_generators()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            while isinstance(error.__context__, RuntimeError):  # ending the capture fails too
                error = error.__context__
            error.args = (str(error).partition("\n")[0],)  # CUDA's go on with general advice
            raise self._refusal(f"does what a graph cannot repeat ({cause_of(error)})") from None
        if self._host_generators() != before:
            raise self._refusal("draws random numbers on the host, which a graph would freeze")

    def _refusal(self, what: str) -> JobError:
        return self._job.error(_KEY, f"the model {what}. Remove the key.")

    def _host_generators(self) -> list[object]:
        of_numpy = np.random.get_state()
        states = [random.getstate(), of_numpy[1].tobytes(), of_numpy[2:]]  # type: ignore[index]
        return states if self._device.type == "cpu" else [*states, torch.get_rng_state().tolist()]
