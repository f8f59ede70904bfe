"""Runs the stages of a model on a schedule of `torch.distributed.pipelining`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist import conversion_report
from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.model.chain import chain_of
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import is_elsewhere
from fp8dist.launch.training import stages
from fp8dist.launch.training.balance import Balance
from fp8dist.launch.training.flops import flops_per_token
from fp8dist.runtime import hooks


class Pipeline:
    """This rank's stages of a model, which it cuts in place. They are still to be sharded."""

    def __init__(self, job: Job, model: nn.Module, mesh: Mesh, balance: Balance | None) -> None:
        _check(job)
        self.job, self.model, self.mesh, self.group = job, model, mesh, mesh.pp.get_group()
        self.report = conversion_report(model)
        self.flops_per_token = flops_per_token(model, job.data.sequence_length)
        """Like `report`, of the whole model."""
        self._tied = chain_of(job, model).tied
        self.stages = stages.cut(job, model, mesh, balance)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise job.error("parallel.pp", "this rank's layers have nothing to train. Lower it.")
        self.modules = nn.ModuleList([model, *self.stages])
        """All that this rank holds."""

    def accumulate(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Computes the step's gradients. Returns a loss whose average over ranks is the mean."""
        for stage in self.stages:
            stage.batches = iter(batches)
        with hooks.one_forward(self.modules):
            losses = self._run_schedule(batches)
        self._add_up_tied_gradients()
        return self._total(losses)

    def evaluate(self, batches: Iterable[MicroBatch]) -> Tensor:
        """The loss of any number of batches, where a schedule takes a fixed number."""
        losses, size, rank = [], self.mesh.layout.pp, self.mesh.pp_rank
        with hooks.one_forward(self.modules):
            for batch in batches:
                for stage in self.stages:
                    stage.batches, message = iter([batch]), stage.stream.empty(self._device)
                    if not stage.is_first:
                        dist.recv(message, group=self.group, group_src=(rank - 1) % size)
                    if stage.is_last:
                        losses.append(stage(message))
                    else:
                        dist.send(stage(message), group=self.group, group_dst=(rank + 1) % size)
        return self._total(losses)

    def second_copy(self) -> Tensor | None:
        """A tied head's weight, if this rank has it, which the first stage holds too."""
        return self._tied_weight() if self.stages[-1].is_last else None

    def _run_schedule(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        losses: list[Tensor] = []
        # The stages fetch their own batches, so a schedule gets only something to count.
        turns = torch.zeros(len(batches), device=self._device)
        inputs = [turns] if self.stages[0].is_first else []
        self._schedule.step(*inputs, target=turns, losses=losses, return_outputs=False)
        return losses

    @functools.cached_property
    def _schedule(self) -> Any:
        from torch.distributed import pipelining  # slow to import

        # Given the shapes, a stage takes no trial step.
        message = self.stages[0].stream.empty("meta").requires_grad_()
        turn, loss = torch.empty(1, device="meta"), torch.empty((), device="meta")
        own = [
            pipelining.PipelineStage(
                stage,
                stage.index,
                self.mesh.layout.pp * len(self.stages),
                self._device,
                input_args=(turn if stage.is_first else message,),
                output_args=(loss if stage.is_last else message,),
                group=self.group,
            )
            for stage in self.stages
        ]
        schedules: dict[str, Any] = {
            "1f1b": functools.partial(pipelining.Schedule1F1B, own[0]),
            "interleaved": functools.partial(pipelining.ScheduleInterleaved1F1B, [*own]),
            "zero_bubble": functools.partial(pipelining.ScheduleInterleavedZeroBubble, [*own]),
        }
        # The last stage returns the loss, in which each target already has its weight.
        count = self.job.micro_batches(self.mesh.layout.dp)
        make = schedules[self.job.parallel.schedule]
        return make(count, loss_fn=lambda loss, _: loss, scale_grads=False)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _total(self, losses: list[Tensor]) -> Tensor:
        """Only the last stage has a loss, and the loop averages over all ranks."""
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))
        return total * self.mesh.layout.pp

    def _tied_weight(self) -> Tensor | None:
        if self._tied is None or is_elsewhere(self.model, self._tied):
            return None
        return self.model.get_parameter(f"{self._tied}.weight")

    def _add_up_tied_gradients(self) -> None:
        """Both copies get the same sum, and so stay equal bit for bit."""
        if (weight := self._tied_weight()) is None or not weight.requires_grad:
            return
        assert isinstance(weight.grad, DTensor)
        ours, peer = weight.grad.to_local(), self.mesh.layout.pp - 1 - self.mesh.pp_rank
        theirs = torch.empty_like(ours)
        exchange = [
            dist.P2POp(op, tensor, group=self.group, group_peer=peer)
            for op, tensor in ((dist.isend, ours), (dist.irecv, theirs))
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        ours.add_(theirs)


def _check(job: Job) -> None:
    if job.model.plan is not None and job.parallel.tp > 1:
        raise job.error(
            "model.plan", "a pipeline must know how the blocks' outputs are split. Leave it unset."
        )
    if job.parallel.schedule == "zero_bubble":
        if BEFORE_2_13:  # whose split backward fails on a custom autograd function
            raise job.error("parallel.schedule", "zero_bubble needs PyTorch 2.13. Use interleaved.")
        for key, is_on in job.flat().items():
            if is_on and key in ("train.activation_checkpointing", "train.compile"):
                raise job.error(
                    "parallel.schedule",
                    f"zero_bubble computes each weight's gradient on its own, and with {key} each "
                    "would repeat the whole block. Use interleaved.",
                )
