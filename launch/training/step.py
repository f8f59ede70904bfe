"""One step of training: gradients and their clipping."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import evaluating
from fp8dist.launch.model.parallelize import shard_blocks
from fp8dist.launch.training.balance import watch_routers
from fp8dist.launch.training.graphs import Graphs, check_layout
from fp8dist.launch.training.loss import loss_of
from fp8dist.launch.training.optimizer import by_mesh
from fp8dist.launch.training.pipeline import Pipeline
from fp8dist.runtime import hooks


class Trainer:
    """This rank's part of a job's model, with its pipeline and the balancing of its experts."""

    def __init__(
        self, job: Job, model: nn.Module, mesh: Mesh, pipeline: type[Pipeline] = Pipeline
    ) -> None:
        """Cuts and shards a meta model in place, after `split_layers`."""
        check_layout(job)
        self.job, self.model, self.mesh = job, model, mesh
        self._graphs: Graphs | None = None
        self.balance = watch_routers(job, model, mesh)
        self.pipeline = pipeline(job, model, mesh, self.balance) if mesh.layout.pp > 1 else None
        shard_blocks(job, model, mesh, self.pipeline.stages if self.pipeline else [model])

    @contextlib.contextmanager
    def graphs_if_asked(self, device: torch.device) -> Iterator[None]:
        """Steps in the block obey `train.cuda_graphs`. NCCL cannot shut down while graphs live."""
        if self.job.train.cuda_graphs:
            self._graphs = Graphs(self.job, self.model, self.mesh.layout, device, self._micro_batch)
        try:
            yield
        finally:
            self._release_graphs()
            self._graphs = None

    def compute_gradients(self, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """Accumulates and clips gradients, without waiting for the device.

        Returns this rank's loss, whose average over ranks is the global batch's mean, and the
        global gradient norm before clipping.
        """
        graphs = self._graphs if self._graphs and self._graphs.prepare(batches) else None
        if self.balance:
            self.balance.begin_step()
        if graphs:
            loss = torch.stack(graphs.replay(batches)).sum()
        else:
            self.model.zero_grad()
            loss = self.pipeline.accumulate(batches) if self.pipeline else self._accumulate(batches)
        if self.balance:
            self.balance.end_step()
        return loss, _clip(self.model, self.job.optimizer.max_grad_norm, self.pipeline)

    def evaluate(self, batches: Iterable[MicroBatch]) -> Tensor:
        """This rank's loss, whose average over ranks is the mean over all targets of `batches`."""
        self._release_graphs()
        if self.pipeline:
            with evaluating(self.pipeline.modules):
                return self.pipeline.evaluate(batches)
        with evaluating(self.model):
            return torch.stack([loss_of(self.model, batch) for batch in batches]).sum()

    def _release_graphs(self) -> None:
        if self._graphs:
            self._graphs.release()

    def _accumulate(self, batches: Sequence[MicroBatch]) -> Tensor:
        with hooks.one_forward(self.model):
            losses = [self._micro_batch(batch, batch is batches[-1]) for batch in batches]
        return torch.stack(losses).sum()

    def _micro_batch(self, batch: MicroBatch, is_last: bool) -> Tensor:
        """Its forward and backward. Returns its loss."""
        model = self.model
        assert isinstance(model, FSDPModule)
        if self.job.parallel.sync_once:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        model.set_requires_all_reduce(is_last)  # replicas always meet once a step
        if self.balance:
            self.balance.batch = batch
        loss = loss_of(model, batch)
        loss.backward()
        return loss.detach()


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
