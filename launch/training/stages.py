"""Cuts a model into the stages of a pipeline.

A rank keeps the model with holes where other ranks' layers were, so that every name stays as it is
in the whole. A stage runs the model's own forward, past all layers but its own.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from fp8dist import compat
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.model.chain import Chain, chain_of
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import Elsewhere
from fp8dist.launch.model.parallelize import compute_dtype
from fp8dist.launch.training.balance import Balance
from fp8dist.launch.training.loss import loss_of
from fp8dist.scaling.spans import Span, mesh_axis


class Stream:
    """The residual stream as it travels between stages, in messages that all have one shape."""

    def __init__(self, job: Job, mesh: Mesh, width: int) -> None:
        self.length = job.data.sequence_length // mesh.layout.cp
        self.dtype = compute_dtype(job, mesh.device_type)
        self.split_by = mesh.tp if mesh.layout.tp > 1 and job.parallel.sequence_parallel else None
        axes = () if self.split_by is None else (mesh_axis(self.split_by, 0),)
        _, own_length = Span(self.length, axes).bounds()
        self.shape = (job.train.micro_batch_size, own_length, width)

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def pack(self, hidden: Tensor) -> Tensor:
        if isinstance(hidden, DTensor):
            hidden = hidden.redistribute(placements=[Shard(1)]).to_local()
        return F.pad(hidden.to(self.dtype), (0, 0, 0, 0, 0, self.shape[0] - len(hidden)))

    def unpack(self, message: Tensor, sequences: int) -> Tensor:
        hidden, whole = message[:sequences], (sequences, self.length, self.shape[2])
        if self.split_by is None:
            return hidden
        return compat.wrap_local(hidden, self.split_by, [Shard(1)], whole)


class Stage(nn.Module):
    """Some consecutive layers of a model. It is the root of their FSDP."""

    def __init__(
        self,
        model: nn.Module,
        chain: Chain,
        index: int,
        names: list[str],
        stream: Stream,
        balance: Balance | None,
    ) -> None:
        super().__init__()
        self.index, self.names, self.stream, self.balance = index, names, stream, balance
        self.is_first, self.is_last = index == 0, chain.blocks[-1] in names
        self.chain = chain
        self.layers = nn.ModuleList(model.get_submodule(name) for name in names)
        self.model: Any
        vars(self)["model"] = model  # not a child, or FSDP would take other stages' layers too
        self.batches: Iterator[MicroBatch] = iter(())
        """Each call takes the next, since every schedule runs a stage's forwards in order."""

    def forward(self, message: Tensor) -> Tensor:
        """Takes the last stage's message, and returns one for the next, or else the loss."""
        batch = next(self.batches)
        batch = batch._replace(seed=(*batch.seed, self.index))
        if self.balance:
            self.balance.batch = batch
        arriving = None if self.is_first else self.stream.unpack(message, len(batch.inputs))
        with self.chain.only(self.model, self.names, arriving, batch):
            if self.is_last:
                return loss_of(self.model, batch, is_kept=True)
            return self.stream.pack(self.chain.stream_after(self.model, self.names[-1], batch))


def blocks_per_stage(blocks: int, stages: int) -> list[int]:
    """Spare blocks go to the middle, since the first stage embeds and the last has the head."""
    each, spare = divmod(blocks, stages)
    longer = [*range(1, stages - 1), 0][:spare]
    return [each + (stage in longer) for stage in range(stages)]


def own_layers(job: Job, model: nn.Module, mesh: Mesh) -> dict[int, list[str]]:
    """The names of the layers in each of this rank's stages, by the stage's index."""
    chain = chain_of(job, model)
    depth, count = len(chain.blocks), mesh.layout.pp * job.parallel.stages_per_rank()
    if depth < count:
        raise job.error(
            "parallel.pp", f"this schedule has {count} stages, and the model only {depth} layers."
        )
    order, start = chain.names, len(chain.before)
    ends = [start + end for end in itertools.accumulate(blocks_per_stage(depth, count))]
    bounds = [0, *ends[:-1], len(order)]
    own = range(mesh.pp_rank, count, mesh.layout.pp)
    return {index: order[bounds[index] : bounds[index + 1]] for index in own}


def cut(job: Job, model: Any, mesh: Mesh, balance: Balance | None) -> list[Stage]:
    """Returns this rank's stages, and takes all other layers out of the model."""
    chain = chain_of(job, model)
    for name in chain.blocks:
        if isinstance(model.get_submodule(name), Elsewhere):  # a plan has left it out
            model.set_submodule(name, chain.stand_in(name))
    stream, layers = Stream(job, mesh, chain.width), own_layers(job, model, mesh)
    stages = [Stage(model, chain, *own, stream, balance) for own in layers.items()]
    kept = {name for stage in stages for name in stage.names}
    if stages[-1].is_last and chain.tied:
        # So the head's weight keeps the name under which a checkpoint holds its optimizer's state.
        stages[-1].layers.append(model.get_submodule(chain.tied))
        kept.add(chain.tied)
    for name in set(chain.names) - kept:
        model.set_submodule(name, chain.stand_in(name))
    return stages
