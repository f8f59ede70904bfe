"""Sets a job up, new or from its last checkpoint, and hands it to the loop."""

import functools
import math
from contextlib import ExitStack

from torch import nn

from fp8dist import conversion_report
from fp8dist.launch.attention.kernels import warn_of_the_mask
from fp8dist.launch.data import corpus, earlier, summary
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, record
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.model import fetching, hub, lora, weights
from fp8dist.launch.model.attention import will_need_a_mask
from fp8dist.launch.model.build import Constructor, build_model, check_fit, constructor, recipe
from fp8dist.launch.model.parallelize import parallelize
from fp8dist.launch.run import checkpoint, folder
from fp8dist.launch.run.loop import Run, run_steps
from fp8dist.launch.run.metrics import Metrics
from fp8dist.launch.training import schedule
from fp8dist.launch.training.balance import balance_of
from fp8dist.launch.training.isolation import check_isolation
from fp8dist.launch.training.optimizer import build_optimizer
from fp8dist.launch.training.pipeline import Pipeline
from fp8dist.runtime.model import weights_under


def train(job: Job, world: World) -> bool:
    """Runs or resumes a job. Returns false if it was asked to stop before its last step."""
    mesh = world.mesh(job)
    fetching.fetch_config(job, world)
    with world.together():
        lora.check_has_base(job)
        construct = constructor(job)
        model = build_model(job, construct)
    with world.together():  # a block of its own, since sharding may talk to other ranks
        pipeline = parallelize(job, model, mesh)
    with folder.claimed(job, world), ExitStack() as stack:
        run = _set_up(job, world, mesh, model, construct, pipeline)
        if run.position.step >= job.train.steps:
            world.say(
                f"{job.output_dir} is already at step {run.position.step}. "
                "Raise train.steps or train.epochs to go on, or choose another output_dir."
            )
            return True
        with world.together():
            is_writer = world.rank == 0
            metrics = stack.enter_context(Metrics(job, run.position.step)) if is_writer else None
        is_done = run_steps(run, metrics)
        with world.together():  # a tracker may take longer to close than a collective waits
            stack.close()
        return is_done


def _set_up(
    job: Job,
    world: World,
    mesh: Mesh,
    model: nn.Module,
    construct: Constructor,
    pipeline: Pipeline | None,
) -> Run:
    tokenizer = functools.cache(lambda: corpus.load_tokenizer(job))  # only rank 0 needs it
    data = world.from_rank_0(lambda: corpus.prepare(job, tokenizer()))
    config = recipe(job)
    contents = {"data": data.sha256, "float8.recipe": config.to_yaml() if config else "none"}
    with world.together():
        if world.rank == 0:
            earlier.check_tokens(job, data, tokenizer())
        batches = Batches(job, data, mesh)
        if job.train.epochs is not None:
            sequences = round(job.train.epochs * batches.order.epoch)
            job.train.steps = max(1, math.ceil(sequences / job.train.global_batch_size))
        check_fit(job, model, data.top_token)
        if world.rank == 0:
            record.check_same(job, contents)

    latest = checkpoint.find_whole(job.output_dir, world)
    is_loaded = (latest is None or job.lora.rank) and job.model.name and job.model.pretrained
    if is_loaded:
        fetching.fetch_weights(job, world)
        with world.together():
            if world.is_first_of_node:  # each node may have a copy of its own
                lora.check_same_base(job)
    with world.together():
        weights.allocate(job, model, construct, world.device)
        source_keys = []
        if is_loaded:
            source_keys = weights.load_pretrained(job, model, construct)
        elif latest is None:
            weights.initialize(job, model, construct, world.device)
        optimizer = build_optimizer(job, model)
    position = checkpoint.load(latest, model, optimizer, world) if latest else checkpoint.Position()
    with world.together():
        decay = schedule.decay_after(job, position.step)
        if latest and (before := record.layout_at(job.output_dir, position.step)):
            _rescale_gradient_histories(model, before, mesh.layout)
    if batches.is_packed and not pipeline:  # whose families are known to keep documents apart
        with world.together():
            check_isolation(job, model, data.top_token, world.device)

    # Last, so that a job that was refused has not made the folder its own.
    with world.together():
        has_steps_left = position.step < job.train.steps
        if world.rank == 0:
            if has_steps_left or record.has_moved(job):
                record.write(
                    job,
                    contents,
                    mesh.layout.named(),
                    position.step,
                    data.chat_packing,
                    decay=decay,
                )
            hub.load_generation_config(job, model)
            folder.write_model_files(
                job, model, tokenizer(), contents["float8.recipe"], source_keys
            )
            corpus.drop_stale(job, data)
        if world.rank == 0 and has_steps_left:
            world.say(summary.describe(job, batches.order))
            report = pipeline.report if pipeline else conversion_report(model)
            if config is not None:
                world.say(str(report))
            if world.device.type == "cuda" and will_need_a_mask(
                job, model, is_packed=batches.is_packed
            ):
                warn_of_the_mask()
            if balance := balance_of(model):
                world.say(balance.describe())
            world.say(
                f"{report.total_parameters:,} parameters "
                f"on {world.size} × {world.device.type} "
                f"({mesh.layout}), "
                f"writing to {job.output_dir}"
            )
            if latest:
                world.say(f"Resuming from {latest}")
            if note := schedule.describe(job, position.step, decay):
                world.say(note)
        stored = record.read(job.output_dir) if world.rank == 0 else None
    run_id = stored.id if stored else None
    return Run(job, world, model, optimizer, batches, position, pipeline, decay, run_id)


def _rescale_gradient_histories(model: nn.Module, before: Layout, now: Layout) -> None:
    """A rank's gradients grow with the number of ranks that FSDP then averages them over.

    Left as they were saved, delayed scales would clip the first step on more ranks.
    """
    factor = (now.dp * now.cp) / (before.dp * before.cp)
    for weight in weights_under(model.modules()):
        if (history := weight.histories.get("grad_output")) is not None:
            history.load(history.values * factor)
