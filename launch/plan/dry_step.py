"""Takes a job's own step on fake tensors, as one rank of a world that does not exist."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.model import hub
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import blocks
from fp8dist.launch.plan.dry_pipeline import DryPipeline
from fp8dist.launch.plan.probe import Probe, local_bytes
from fp8dist.launch.training.optimizer import build_optimizer, update
from fp8dist.launch.training.step import Trainer
from fp8dist.layers import routing
from fp8dist.layers.experts import Float8Llama4Experts

Figures = Counter[tuple[str, Any]]
"""A probe's counts, the `memory` of each kind, and the `peak` of each phase."""

_LOGGED_FIGURES = 4


@contextmanager
def fake_mesh(layout: Layout, pp_rank: int = 0) -> Iterator[Mesh]:
    """The mesh of the first among the ranks that have this `pp_rank`."""
    compat.init_fake_world(pp_rank * layout.world_size // layout.pp, layout.world_size)
    try:
        yield Mesh(layout, "cpu")
    finally:
        dist.destroy_process_group()


def micro_batches(job: Job, layout: Layout) -> tuple[int, int]:
    """How many micro-batches a rank takes in a step, and the sequences of the largest."""
    count = job.micro_batches(layout.dp)
    return count, math.ceil(job.train.global_batch_size / layout.dp / count)


def peak(figures: Figures) -> int:
    return max(size for (kind, _), size in figures.items() if kind == "peak")


def dry_step(trainer: Trainer, expert_load: float) -> Figures:
    """The figures of a step after the first, for a sharded meta model, which is used up."""
    job, model, mesh, pipeline = trainer.job, trainer.model, trainer.mesh, trainer.pipeline
    assert isinstance(pipeline, DryPipeline | None)
    count, sequences = micro_batches(job, mesh.layout)
    load = _stated_load(model, expert_load)
    with compat.fake_tensors(), load, Probe() as probe:
        model.to_empty(device="cpu")
        optimizer = build_optimizer(job, model)
        tokens = torch.zeros(
            sequences, job.data.sequence_length // mesh.layout.cp, dtype=torch.int64
        )
        batch = functools.partial(MicroBatch, tokens, tokens, tokens, 1.0, (0,))
        # FSDP sets itself up in the first step, and delayed scaling has no history yet.
        _step(trainer, optimizer, [batch()])
        probe.counts.clear()
        weights = _alike(count, first_differs=job.parallel.syncs_once())
        mark_phases(
            model, optimizer, probe, iter(weights), pipeline.stages[0] if pipeline else model
        )
        _step(trainer, optimizer, [batch() for _ in weights])
    further = pipeline.further_bytes(probe, count) if pipeline else 0
    memory = {
        "parameters": local_bytes(model.parameters()),
        "gradients": local_bytes(parameter.grad for parameter in model.parameters()),
        "optimizer": local_bytes(t for state in optimizer.state.values() for t in state.values()),
        "activations": probe.activations + further,
        "head and loss": probe.loss,
        "blocks": sum(probe.blocks[1:]),  # the first also leaves buffers that the others reuse
        "blocks, as the least": min(probe.blocks[1:], default=0) * len(probe.blocks[1:]),
    }
    figures: Figures = probe.counts.copy()
    figures.update({("memory", kind): size for kind, size in memory.items()})
    # Memory is linear in the depth within a phase, but the highest phase can change with it.
    # Between the second block and the last but one, it only rises or only falls.
    peaks = pipeline.peaks(probe, count) if pipeline else probe.peaks
    for phase in (0, 1, 2, 3, -3, -2, -1):
        if -len(peaks) <= phase < len(peaks):
            figures["peak", phase] = peaks[phase]
    return figures


def _alike(count: int, *, first_differs: bool) -> list[int]:
    """The lengths of the runs of micro-batches that do the same, so that one stands for each."""
    runs = [1, count - 2, 1] if first_differs and count > 1 else [count - 1, 1]
    return [length for length in runs if length]


def _step(
    trainer: Trainer, optimizer: torch.optim.Optimizer, batches: Sequence[MicroBatch]
) -> None:
    """The loop's step, without its decisions, which need values."""
    trainer.compute_gradients(batches)
    logged = torch.zeros(_LOGGED_FIGURES, dtype=torch.float64)
    compat.all_gather(logged, dist.get_world_size(), dist.group.WORLD.group_name)  # type: ignore[union-attr]
    update(optimizer, trainer.job.optimizer.lr)


def mark_phases(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    probe: Probe,
    weights: Iterator[int],
    first: nn.Module,
) -> None:
    """Phases are the forward, the backward of the head and of each block, and the update.

    A micro-batch begins with a call of `first`: the model, or the first of a rank's stages.
    """

    def before_model(*_: Any) -> None:
        probe.weight = next(weights)
        probe.begin_forward()

    def after_block(module: nn.Module, args: Any, output: Any) -> None:
        probe.end_block()
        tensors = (leaf for leaf in compat.tree_leaves(output) if isinstance(leaf, Tensor))
        if (tensor := next((t for t in tensors if t.requires_grad), None)) is not None:
            tensor.register_hook(before_backward)
            probe.begin_loss()

    def before_backward(_: Tensor) -> None:
        probe.end_loss()
        probe.begin_phase()

    first.register_forward_pre_hook(before_model, prepend=True)
    optimizer.register_step_pre_hook(lambda *_: probe.begin_update())
    for block in blocks(model):
        block.register_forward_pre_hook(lambda *_: probe.begin_block(), prepend=True)
        block.register_forward_hook(after_block)


@contextmanager
def _stated_load(model: nn.Module, load: float) -> Iterator[None]:
    """This rank sends its tokens evenly, and receives `load` times as many."""
    config, share = hub.text_config(model), 1.0
    if any(isinstance(module, Float8Llama4Experts) for module in model.modules()):
        share = config.num_experts_per_tok / config.num_local_experts  # the rest are zeros

    def sizes(ranks: int, choices: int) -> list[list[int]]:
        sent = round(choices * share)
        totals = sent, round(sent * load)
        return [[(total + rank) // ranks for rank in range(ranks)] for total in totals]

    token = routing.stated_sizes.set(sizes)
    try:
        yield
    finally:
        routing.stated_sizes.reset(token)
