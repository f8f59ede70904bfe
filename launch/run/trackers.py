"""The services that a job can send its figures to, beside metrics.jsonl. None can stop a job."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from fp8dist.launch.job import Job, JobError, record, warn
from fp8dist.launch.job.seeds import derive_seed
from fp8dist.text import one_line

_CLOSING_SECONDS = 60


class Service(NamedTuple):
    write: Callable[[int, Mapping[str, float]], object]
    flush: Callable[[], object]
    close: Callable[[bool], object]
    """Takes whether the job has failed."""


class Tracker(AbstractContextManager["Tracker"]):
    """Calls a service from a thread of its own, where it can neither fail a step nor hang one."""

    def __init__(self, name: str, service: Service) -> None:
        self.name, self.service, self.has_failed = name, service, False
        self.calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        self._ask(lambda: self.service.write(step, figures))

    def flush(self) -> None:
        self._ask(self.service.flush)

    def __exit__(self, kind: object, *_: object) -> None:
        self.has_failed = kind is not None
        self.calls.put(None)
        self.thread.join(_CLOSING_SECONDS)
        if self.thread.is_alive():
            _give_up(self.name, f"no answer in {_CLOSING_SECONDS} s")

    def _ask(self, call: Callable[[], object]) -> None:
        if self.thread.is_alive():
            self.calls.put(call)

    def _serve(self) -> None:
        try:
            for call in iter(self.calls.get, None):
                call()
            self.service.close(self.has_failed)
        except Exception as error:  # its process may have died, or its disk be full
            _give_up(self.name, one_line(error))
            with suppress(Exception):  # or it would fail once more as Python exits
                self.service.close(self.has_failed)


def of(job: Job, step: int) -> Iterator[Tracker]:
    """The trackers of a job that goes on after `step`."""
    for is_on, name, start in (
        (job.log.tensorboard, "TensorBoard", _tensorboard),
        (job.log.wandb, "Weights & Biases", _weights_and_biases),
    ):
        try:
            if is_on:
                yield Tracker(name, start(job, step))
        except JobError:
            raise
        except Exception as error:  # such as a service that is down
            _give_up(name, one_line(error))


def _tensorboard(job: Job, step: int) -> Service:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise job.error("log.tensorboard", "needs TensorBoard: pip install tensorboard") from None
    first = step + 1 if step else 0  # a new run begins with a validation
    writer = SummaryWriter(str(job.output_dir / record.TENSORBOARD), purge_step=first)

    def write(step: int, figures: Mapping[str, float]) -> None:
        for key, value in figures.items():
            writer.add_scalar(key, value, step)

    return Service(write, writer.flush, lambda _: writer.close())


def _weights_and_biases(job: Job, step: int) -> Service:
    """All launches of a job share one run. wandb's own variables choose the account and mode."""
    try:
        import wandb
    except ImportError:
        raise job.error("log.wandb", "needs Weights & Biases: pip install wandb") from None
    stored = record.read(job.output_dir)
    assert stored is not None
    first = {key: value for key, value in stored.launches[0].items() if key != "decay"}
    try:
        run: Any = wandb.init(
            project=job.log.wandb,
            name=job.output_dir.name,
            id=f"{derive_seed(first, job.output_dir.name):016x}",
            resume="allow",
            dir=job.output_dir,
            config=job.model_dump(mode="json"),
            # It would capture the progress bar, and send each SLURM_* variable, tokens among them.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        # Its own counter cannot go back, as a job does when it resumes from a checkpoint.
        run.define_metric("*", step_metric="step")
    except (wandb.errors.UsageError, ValueError) as error:
        if step:
            raise
        # A wrong name or a missing account is worth refusing a job that has done nothing yet.
        advice = "With WANDB_MODE=offline it needs no account."
        raise job.error("log.wandb", f"{str(error).rstrip('.')}. {advice}") from None

    def write(step: int, figures: Mapping[str, float]) -> None:
        run.log({"step": step, **figures})

    def close(has_failed: bool) -> None:
        try:
            run.finish(exit_code=int(has_failed))
        finally:
            wandb.teardown()

    return Service(write, lambda: None, close)  # its own process flushes


def _give_up(name: str, reason: str) -> None:
    warn(f"{name} has failed ({reason}). The job goes on, and logs to {record.METRICS}.")
