"""Sets a job up, new or from its last checkpoint, and hands it to the loop."""

import functools
import math
from contextlib import ExitStack

from torch import nn

from fp8dist import conversion_report
from fp8dist.launch.attention.kernels import warn_of_the_mask
from fp8dist.launch.data import corpus, misread, summary
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.distributed.world import World
from fp8dist.launch.export import for_export
from fp8dist.launch.job import Job, record
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.manifests import Position
from fp8dist.launch.model import fetching, hub, lora
from fp8dist.launch.model.attention import will_need_a_mask
from fp8dist.launch.model.build import Constructor, build_model, check_fit, constructor, recipe
from fp8dist.launch.model.isolation import check_isolation
from fp8dist.launch.model.parallelize import split_layers
from fp8dist.launch.model.refusals import blaming_the_layout, trying_the_layout
from fp8dist.launch.run import checkpoint, folder, start
from fp8dist.launch.run.loop import Run, run_steps
from fp8dist.launch.run.metrics import Metrics
from fp8dist.launch.training import schedule
from fp8dist.launch.training.optimizer import build_optimizer
from fp8dist.launch.training.step import Trainer
from fp8dist.runtime.model import weights_under


def train(job: Job, world: World) -> bool:
    """Runs or resumes a job. Returns false if it was asked to stop before its last step."""
    trainer, construct = build_trainer(job, world)
    with folder.claimed(job, world), ExitStack() as stack:
        stack.enter_context(trainer.graphs_if_asked(world.device))
        with start.leaving_no_base(job, world):
            run = _set_up(job, world, trainer, construct)
        if run.position.step >= job.train.steps:
            world.say(
                f"{job.output_dir} is already at step {run.position.step}. "
                "Raise train.steps or train.epochs to go on, or choose another output_dir. "
                "With train.start_from, a run there begins on this one's weights."
            )
            return True
        with world.together():
            is_writer = world.rank == 0
            metrics = stack.enter_context(Metrics(job, run.position.step)) if is_writer else None
        is_done = run_steps(run, metrics)
        with world.together():  # a tracker may take longer to close than a collective waits
            stack.close()
        return is_done


def build_trainer(job: Job, world: World) -> tuple[Trainer, Constructor]:
    """The job's model in its layout, still without memory."""
    mesh = world.mesh(job)
    fetching.fetch_config(job, world)
    with world.together():
        if job.train.start_from is None or job.model.factory:
            lora.check_has_base(job)
        construct = constructor(job)
        model = build_model(job, construct)
    # A block of its own, since sharding may talk to other ranks.
    with world.together(), blaming_the_layout(job, "cannot be sharded"):
        split_layers(job, model, mesh)
        trainer = Trainer(job, model, mesh)
    return trainer, construct


def check_packing(trainer: Trainer, batches: Batches, world: World) -> None:
    if batches.is_packed and not trainer.pipeline:  # there, `separates` has decided
        with world.together(), trying_the_layout(trainer.job):
            top_token = batches.order.corpus.top_token
            check_isolation(trainer.job, trainer.model, top_token, world.device)


def _set_up(job: Job, world: World, trainer: Trainer, construct: Constructor) -> Run:
    model, mesh = trainer.model, trainer.mesh
    tokenizer = functools.cache(lambda: corpus.load_tokenizer(job))  # only rank 0 needs it
    data = world.from_rank_0(lambda: corpus.prepare(job, tokenizer()))
    config = recipe(job)
    contents = {"data": data.sha256, "float8.recipe": config.to_yaml() if config else "none"}
    with world.together():
        before = record.read(job.output_dir)
        if world.rank == 0:
            misread.check_tokens(job, before, data, tokenizer())
        batches = Batches(job, data, mesh)
        if job.train.epochs is not None:
            sequences = round(job.train.epochs * batches.order.epoch)
            job.train.steps = max(1, math.ceil(sequences / job.train.global_batch_size))
        if job.train.start_from is None:  # before any weights are downloaded
            check_fit(job, model, data.top_token)
        if job.checkpoint.keep_best and not (batches.held_out and job.validation.every):
            key = "validation.every" if batches.held_out else "validation.sequences"
            raise job.error("checkpoint.keep_best", f"needs a validation loss, but {key} is 0.")
        if world.rank == 0:
            record.check_same(job, contents)

    latest = checkpoint.find_whole(job.output_dir, world)
    if latest is None:
        begun = start.begin(job, world, model, construct, before)
    else:
        begun = start.Start(start.prepare_for_checkpoint(job, world, model, construct, before))
    if job.train.start_from is not None:
        start.check_data_fits(job, world, model, data.top_token)
    with world.together():
        optimizer = build_optimizer(job, model)
    position = checkpoint.load(job, latest, model, optimizer, world) if latest else Position()
    with world.together():
        decay = schedule.decay_after(job, before, position.step)
        if latest and before and (launch := before.launch_before(position.step)):
            _rescale_gradient_histories(model, Layout(**launch["layout"]), mesh.layout)
    check_packing(trainer, batches, world)

    run = Run(
        job,
        world,
        trainer,
        optimizer,
        batches,
        position,
        decay,
        checkpoint.loss_to_beat(job, world),
    )
    # Last, so that a job that was refused has not made the folder its own.
    with world.together():
        if world.rank == 0:
            has_steps_left = position.step < job.train.steps
            # An export finds the factory through the record.
            if has_steps_left or (before and before.job.model.factory != job.model.factory):
                layout = mesh.layout.named()
                facts = {"decay": decay} | ({"start": begun.facts} if begun.facts else {})
                run.id = record.write(
                    job, contents, layout, position.step, data.chat_packing, **facts
                )
            start.keep_base(job)
            hub.load_generation_config(job, model)
            for_export.keep(job, model, tokenizer(), contents["float8.recipe"], begun.keys)
            corpus.drop_stale(job, data)
            if has_steps_left:
                checkpoint.warn_of_the_best(job, before)
                _announce(run, f"Resuming from {latest}" if latest else begun.note)
    return run


def _announce(run: Run, origin: str) -> None:
    job, world, trainer = run.job, run.world, run.trainer
    world.say(summary.describe(job, run.batches.order))
    report = trainer.pipeline.report if trainer.pipeline else conversion_report(run.model)
    if job.float8.recipe != "none" or job.lora.is_in_nvfp4():
        world.say(str(report))
    is_packed = run.batches.is_packed
    if world.device.type == "cuda" and will_need_a_mask(job, run.model, is_packed=is_packed):
        warn_of_the_mask()
    if trainer.balance:
        world.say(trainer.balance.describe())
    world.say(
        f"{report.total_parameters:,} parameters on {world.size} × {world.device.type} "
        f"({trainer.mesh.layout}), writing to {job.output_dir}"
    )
    if origin:
        world.say(origin)
    if note := schedule.describe(job, run.position.step, run.decay):
        world.say(note)


def _rescale_gradient_histories(model: nn.Module, before: Layout, now: Layout) -> None:
    """A rank's gradients grow with the number of ranks that FSDP then averages them over.

    Left as they were saved, delayed scales would clip the first step on more ranks.
    """
    factor = (now.dp * now.cp) / (before.dp * before.cp)
    for weight in weights_under(model.modules()):
        if (history := weight.histories.get("grad_output")) is not None:
            history.load(history.values * factor)
