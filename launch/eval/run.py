"""Loads a job's or a run's model on all ranks, and prints its validation loss."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from fp8dist.launch.data import corpus
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.data.corpus import Corpus
from fp8dist.launch.data.order import Order
from fp8dist.launch.data.sources import some_of
from fp8dist.launch.distributed.world import World
from fp8dist.launch.eval.subject import is_job
from fp8dist.launch.export.command import unwinding_on_sigterm
from fp8dist.launch.job import Job, JobError, warn
from fp8dist.launch.job.errors import cause
from fp8dist.launch.job.record import Record
from fp8dist.launch.model.refusals import trying_the_layout
from fp8dist.launch.run import checkpoint, start
from fp8dist.launch.run.loop import validate
from fp8dist.launch.run.train import build_trainer, check_packing


def evaluate(name: str, job: Job, world: World) -> bool:
    """`name` is where `job` came from. Only a temporary folder on each node is written to."""
    folder, run = (None, None) if is_job(name) else checkpoint.find_named(name, world)
    trainer, construct = build_trainer(job, world)
    with unwinding_on_sigterm(), ExitStack() as stack:
        scratch, data = _prepare_on_each_node(job, world, stack)
        with world.together():
            batches = Batches(job, data, trainer.mesh)
            if not batches.held_out:
                raise job.error("validation.sequences", "is 0. Raise it, or set validation.files.")
            if run and world.rank == 0 and data.training and not _was_held_out(batches.order, run):
                warn("This is not what the run held out, so it may have trained on these tokens.")
        if folder and run:
            start.prepare_for_checkpoint(run.job, world, trainer.model, construct, run)
            checkpoint.load_weights(folder, trainer.model, world, histories=True)
        elif note := start.begin(job, world, trainer.model, construct, scratch=scratch).note:
            world.say(note)
        start.check_data_fits(job, world, trainer.model, data.top_token)
        check_packing(trainer, batches, world)
        with trying_the_layout(job):
            loss = validate(trainer, batches, world)
        with world.together():
            if batches.failure:
                raise JobError(f"Could not read the tokens: {cause(batches.failure)}")
    assert loss is not None
    world.say(_describe(str(folder or f"{name} before training"), batches, loss))
    return True


def _prepare_on_each_node(job: Job, world: World, stack: ExitStack) -> tuple[Path, Corpus]:
    """A folder that lasts as long as `stack`, and the tokens. Nodes may share no such folder."""
    made = None
    with world.together():
        if world.is_first_of_node:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fp8dist-")))
            made = scratch, corpus.prepare(job, corpus.load_tokenizer(job), scratch)
    ours = world.gather(made)[world.rank - int(os.environ.get("LOCAL_RANK", 0))]
    assert ours is not None
    return ours


def _was_held_out(order: Order, run: Record) -> bool:
    if (order.corpus.sha256, order.length) != (run.contents["data"], run.job.data.sequence_length):
        return False
    return order.held_out <= Order(run.job, order.corpus).held_out


def _describe(subject: str, batches: Batches, loss: float) -> str:
    data = batches.order.corpus
    files = [path for tokens in data.parts for path in tokens.source.files]
    lines = (
        *data.notes,
        f"Evaluated {subject}",
        f"on {batches.held_out_targets:,} targets in {batches.held_out:,} sequences "
        f"{'held out from' if data.training else 'of'} {some_of(files)}",
        f"validation loss {loss:.6f}  perplexity {torch.tensor(loss).double().exp():.3f}",
    )
    return "\n".join(lines)
