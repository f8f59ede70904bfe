"""The training loop. Every decision in it rests on figures that all ranks have seen."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8dist import sync_float8_amax_and_scale_history
from fp8dist.diagnostics.monitor import Numerics, monitor_numerics
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.distributed.signals import stop_requests
from fp8dist.launch.distributed.upload import upload
from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, JobError, warn
from fp8dist.launch.job.errors import cause
from fp8dist.launch.job.manifests import Position
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import keeping_buffers
from fp8dist.launch.model.refusals import trying_the_layout
from fp8dist.launch.run import checkpoint
from fp8dist.launch.run.metrics import Metrics, peak_memory_gib
from fp8dist.launch.training import flops
from fp8dist.launch.training.optimizer import update
from fp8dist.launch.training.schedule import Decay, learning_rate
from fp8dist.launch.training.step import Trainer
from fp8dist.text import one_line


@dataclass
class Run:
    """A job that is ready to take its next step on this rank."""

    job: Job
    world: World
    trainer: Trainer
    optimizer: torch.optim.Optimizer
    batches: Batches
    position: Position
    decay: Decay
    loss_to_beat: float = -math.inf
    id: str | None = None
    """On rank 0. A save does not read it again, so that a lost run.json costs no checkpoint."""

    def __post_init__(self) -> None:
        self.model, self.first_step = self.trainer.model, self.position.step + 1

    @functools.cached_property
    def peak_tokens_per_second(self) -> float | None:
        try:
            if pipeline := self.trainer.pipeline:
                return flops.peak_tokens_per_second(pipeline.flops_per_token, self.world)
            work = flops.flops_per_token(self.model, self.job.data.sequence_length)
            return flops.peak_tokens_per_second(work, self.world)
        except Exception as error:  # it reads the config, which any model may fill as it likes
            if self.world.rank == 0:
                warn(f"This model's FLOPs are not known ({one_line(error)}), so there is no MFU.")
            return None


def run_steps(run: Run, metrics: Metrics | None) -> bool:
    """Trains to the last step. Returns false if it was asked to stop, and saved, before that."""
    job, world = run.job, run.world
    with stop_requests() as is_asked_to_stop:
        initial = _validate_first(run, metrics)
        for step in range(run.first_step, job.train.steps + 1):
            record, found, stop = _step(
                run,
                lambda: (
                    is_asked_to_stop() or bool(run.batches.failure or (metrics and metrics.failure))
                ),
            )
            is_last = step == job.train.steps
            record |= initial if step == 1 else {}
            if run.batches.held_out and _is_due(step, job.validation.every, is_last):
                loss = validate(run.trainer, run.batches, world)
                stop = stop or loss is None
                record |= {} if loss is None else {"val_loss": loss}
            if metrics:
                metrics.write(record, found)
            if run.position.skipped_in_a_row >= job.train.max_skipped_steps:
                could_monitor = job.float8.recipe != "none" and not job.log.numerics_every
                hint = "Set log.numerics_every to find the first layer." if could_monitor else ""
                raise JobError(
                    f"Stopped at step {step}: the loss or the gradient was not finite for "
                    f"{run.position.skipped_in_a_row} steps in a row. None of them was applied. "
                    "Try a lower optimizer.lr, or a finer float8.recipe such as rowwise. "
                    f"{found.first_non_finite or hint}".rstrip()
                )
            val_loss = record.get("val_loss", math.nan)
            if is_best := val_loss < run.loss_to_beat:
                run.loss_to_beat = val_loss
            if stop or is_last or is_best or _is_due(step, job.checkpoint.every):
                _save(run, metrics, val_loss, is_best)
            if stop and not is_last:
                world.say("Stopped on request. Run the same command again to resume.")
                return False
    return True


def validate(trainer: Trainer, batches: Batches, world: World) -> float | None:
    """The mean loss of all held-out targets, or `None` if some rank could not read its share."""
    loss = trainer.evaluate(batches.validation())
    losses, failures = _from_all_ranks(world, loss, batches.failure is not None)
    return None if failures.any() else losses.mean().item()


def _validate_first(run: Run, metrics: Metrics | None) -> dict[str, float]:
    """The baseline of a new run. It joins step 1's record, so that each line of a log is a step."""
    if run.position.step or not (run.batches.held_out and run.job.validation.every):
        return {}
    with trying_the_layout(run.job):
        loss = validate(run.trainer, run.batches, run.world)
    if run.job.train.compile:  # having seen this batch size, it would leave training's dynamic
        torch.compiler.reset()
    if loss is None:
        return {}
    if metrics:
        metrics.show({"step": 0, "val_loss": loss})
    return {"initial_val_loss": loss}


def _step(run: Run, wants_to_stop: Callable[[], bool]) -> tuple[dict[str, Any], Numerics, bool]:
    """Takes one step. Returns its record, its numerics, and whether any rank wants to stop."""
    job, step, started = run.job, run.position.step + 1, time.perf_counter()
    is_monitored = _is_due(step, _monitors_every(job), step == 1)
    with monitor_numerics(run.model, enabled=is_monitored) as found:
        batches = run.batches.training(step)
        with trying_the_layout(job) if step == run.first_step else nullcontext():
            loss, norm = run.trainer.compute_gradients(batches)
    if step < job.train.steps:
        run.batches.upload_ahead(step + 1)
    memory = peak_memory_gib(run.world.device)
    losses, norms, memories, stops = _from_all_ranks(run.world, loss, norm, memory, wants_to_stop())
    record: dict[str, Any] = {
        "step": step,
        "loss": losses.mean().item(),
        "grad_norm": norms.max().item(),
        "lr": learning_rate(job, step, run.decay),
    }
    if balance := run.trainer.balance:
        record |= balance.figures()
    if math.isfinite(record["loss"]) and math.isfinite(record["grad_norm"]):
        update(run.optimizer, record["lr"])
        if balance:
            balance.move_biases()
        run.position = Position(step)
    else:
        if _monitors_every(job) and not is_monitored:
            found = _repeat_monitored(run, batches)
        # The optimizer's step would have done this, and a checkpoint holds no pending amax.
        sync_float8_amax_and_scale_history(run.model)
        run.position = Position(step, run.position.skipped_in_a_row + 1)
        record["skipped"] = True
    if run.world.device.type == "cuda":
        torch.cuda.synchronize()
    tokens = job.train.global_batch_size * job.data.sequence_length
    record["tokens_per_second"] = round(tokens / (time.perf_counter() - started), 1)
    if run.peak_tokens_per_second:
        record["mfu"] = round(record["tokens_per_second"] / run.peak_tokens_per_second, 4)
    record["peak_memory_gib"] = round(memories.max().item(), 3)
    return record, found, bool(stops.any())


def _monitors_every(job: Job) -> int:
    return 0 if job.float8.recipe == "none" else job.log.numerics_every


def _repeat_monitored(run: Run, batches: list[MicroBatch]) -> Numerics:
    """Repeats a step that was not applied. Its weights, batch and dropout are as they were."""
    with keeping_buffers(run.model), monitor_numerics(run.model) as found:
        run.trainer.compute_gradients(batches)
    return found


def _save(run: Run, metrics: Metrics | None, val_loss: float, is_best: bool) -> None:
    with run.world.together():
        if metrics:
            metrics.sync()
    saved = checkpoint.save(
        run.job, run.model, run.optimizer, run.position, run.world, run.id, val_loss
    )
    run.world.say(f"Saved {saved}{', the best so far' if is_best else ''}")
    with run.world.together():
        if error := run.batches.failure or (metrics and metrics.failure):
            where = f"{error.filename}: " if error.filename else ""
            raise JobError(
                f"Stopped after saving step {run.position.step}. {where}{cause(error)} "
                "Put that right, and run the same command again."
            )


def _is_due(step: int, every: int, also_now: bool = False) -> bool:
    return every > 0 and (step % every == 0 or also_now)


def _from_all_ranks(world: World, *figures: Tensor | float) -> Tensor:
    """One row for each figure, with every rank's value of it, in a single collective."""
    on_device = (f if isinstance(f, Tensor) else upload(f, world.device) for f in figures)
    ours = torch.stack([figure.double() for figure in on_device])
    table = [torch.empty_like(ours) for _ in range(world.size)]
    dist.all_gather(table, ours)
    return torch.stack(table, dim=1).cpu()
