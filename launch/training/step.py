"""One step of training: gradients and their clipping."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from fp8dist.launch.data.microbatch import MicroBatch
from fp8dist.launch.job import Job
from fp8dist.launch.model.refusals import watching_first_step
from fp8dist.launch.training.balance import balance_of
from fp8dist.launch.training.loss import loss_of
from fp8dist.launch.training.optimizer import by_mesh
from fp8dist.launch.training.pipeline import Pipeline


def compute_gradients(
    job: Job, model: nn.Module, batches: Sequence[MicroBatch], pipeline: Pipeline | None = None
) -> tuple[Tensor, Tensor]:
    """Accumulates and clips gradients, without waiting for the device.

    Returns this rank's loss, whose average over ranks is the global batch's mean, and the global
    gradient norm before clipping.
    """
    model.zero_grad()
    if balance := balance_of(model):
        balance.begin_step()
    loss = pipeline.accumulate(batches) if pipeline else _accumulate(job, model, batches)
    if balance:
        balance.end_step()
    return loss, _clip(model, job.optimizer.max_grad_norm, pipeline)


def _accumulate(job: Job, model: nn.Module, batches: Sequence[MicroBatch]) -> Tensor:
    assert isinstance(model, FSDPModule)
    losses = []
    for batch in batches:
        is_last = batch is batches[-1]
        if job.parallel.sync_once:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        model.set_requires_all_reduce(is_last)  # replicas always meet once a step
        if balance := balance_of(model):
            balance.batch = batch
        with watching_first_step(job, model):
            loss = loss_of(model, batch)
            loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def evaluate(
    model: nn.Module, batches: Iterable[MicroBatch], pipeline: Pipeline | None = None
) -> Tensor:
    """This rank's loss, whose average over ranks is the mean over all targets of `batches`."""
    if pipeline:
        with evaluating(pipeline.modules):
            return pipeline.evaluate(batches)
    with evaluating(model):
        return torch.stack([loss_of(model, batch) for batch in batches]).sum()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For forwards that leave the model as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    for module, training in modes.items():
        module.training = training
        # Without a backward, FSDP keeps the root's parameters gathered.
        if isinstance(module, FSDPModule):
            module.reshard()


def _clip(model: nn.Module, max_norm: float | None, pipeline: Pipeline | None = None) -> Tensor:
    # `clip_grad_norm_` cannot mix meshes, and would take a collective for each mesh axis.
    parameters = [p for p in model.parameters() if p.grad is not None]
    shards: dict[int, list[Tensor]] = {}
    ranks_of_stage = dist.get_world_size() // (pipeline.mesh.layout.pp if pipeline else 1)
    counted_elsewhere = pipeline.second_copy() if pipeline else None
    for grad in (p.grad for p in parameters if p is not counted_elsewhere):
        assert isinstance(grad, DTensor)
        axes = zip(grad.device_mesh.shape, grad.placements, strict=True)
        pieces = math.prod(size for size, placement in axes if not placement.is_replicate())
        shards.setdefault(ranks_of_stage // pieces, []).append(grad.to_local())
    squares = [get_total_norm(local).square() / copies for copies, local in shards.items()]
    dist.all_reduce(total := torch.stack(squares).sum())
    if max_norm is not None:
        for group in by_mesh(parameters):
            clip_grads_with_norm_(group, max_norm, total.sqrt())
    return total.sqrt()
