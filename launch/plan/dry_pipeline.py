"""A plan's pipeline, which takes one micro-batch at a time and works out what many would hold."""

import itertools
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from fp8dist.launch.job.schema import Parallel
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.plan.probe import Probe
from fp8dist.launch.training.pipeline import Pipeline
from fp8dist.launch.training.stages import Stage


class DryPipeline(Pipeline):
    """Its collectives and matmuls are those of a real schedule, in another order."""

    def peaks(self, probe: Probe, count: int) -> list[int]:
        """The most that a real schedule of `count` micro-batches holds in each phase."""
        further = self.further_bytes(probe, count)
        if len(self.stages) > 1:
            return [peak + further for peak in probe.peaks]
        # Only the last backward reduces gradients, and by then no other micro-batch is waiting.
        forward, *later = probe.peaks
        last = [forward + further, *(peak + self._message_bytes(count) for peak in later)]
        earlier = (peak + further for peak in probe.earlier_peaks)
        return [max(pair) for pair in itertools.zip_longest(last, earlier, fillvalue=0)]

    def further_bytes(self, probe: Probe, count: int) -> int:
        """What a real schedule of `count` micro-batches holds beyond the one of a dry step."""
        message, total = self.stages[0].stream.empty("meta").nbytes, self._message_bytes(count)
        waiting = in_flight(self.job.parallel, self.mesh.pp_rank, count)
        for stage, micro_batches in zip(self.stages, waiting, strict=True):
            depth = sum(name in stage.chain.blocks for name in stage.names)
            total += (micro_batches - 1) * (depth * probe.blocks[-1] + message)
        return total

    def _message_bytes(self, count: int) -> int:
        """PyTorch has a buffer for each that a rank receives. With two stages it keeps all sent."""
        stages, is_at_an_end = len(self.stages), self.mesh.pp_rank in (0, self.mesh.layout.pp - 1)
        return (
            count
            * (2 * stages - is_at_an_end)
            * stages
            * self.stages[0].stream.empty("meta").nbytes
        )

    def _run_schedule(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        for batch in batches:
            calls = [self._forward(stage) for stage in self.stages]
            while calls:
                self._backward(*calls.pop(), is_last_batch=batch is batches[-1])
        return []

    def _forward(self, stage: Stage) -> tuple[Stage, Tensor, Tensor]:
        message = stage.stream.empty("cpu").requires_grad_()
        output = stage(message)
        if not stage.is_last:
            self._send(output)
        return stage, message, output

    def _backward(
        self, stage: Stage, message: Tensor, output: Tensor, *, is_last_batch: bool
    ) -> None:
        assert isinstance(stage, FSDPModule)
        stage.set_requires_gradient_sync(is_last_batch)
        stage.set_reshard_after_backward(is_last_batch)
        if output.requires_grad:
            output.backward(output.new_empty(output.shape))
        if not stage.is_first:
            self._send(message)

    def _send(self, tensor: Tensor) -> None:
        peer = (self.mesh.pp_rank + 1) % self.mesh.layout.pp
        dist.send(tensor.detach(), group=self.group, group_dst=peer)


def in_flight(parallel: Parallel, rank: int, count: int) -> list[int]:
    """For each stage of a rank, the most micro-batches that await their backward."""
    later_ranks = parallel.pp - 1 - rank
    if parallel.stages_per_rank() == 1:
        return [min(count, later_ranks + 1)]
    total = parallel.pp + 2 * later_ranks + 1
    if parallel.schedule == "zero_bubble":  # which keeps them until their weights' gradients
        total = max(total, 2 * parallel.pp)
    second = min(count, total - parallel.pp, parallel.pp)
    return [min(count, total - second), second]
