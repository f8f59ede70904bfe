"""The services that a job can send its figures to, beside metrics.jsonl."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from fp8dist.launch.job import Job
from fp8dist.launch.run import record
from fp8dist.launch.seeds import derive_seed


class Tracker(Protocol):
    def write(self, step: int, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...


class _TensorBoard:
    def __init__(self, writer: Any) -> None:
        self.writer = writer

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        for key, value in figures.items():
            self.writer.add_scalar(key, value, step)

    def flush(self) -> None:
        self.writer.flush()


class _WeightsAndBiases:
    def __init__(self, run: Any) -> None:
        self.run = run
        # Its own counter cannot go back, as a job does when it resumes from a checkpoint.
        run.define_metric("*", step_metric="step")

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        self.run.log({"step": step, **figures})

    def flush(self) -> None:
        """Its own process does that."""


@contextmanager
def tensorboard(job: Job, step: int) -> Iterator[Tracker]:
    """Goes on after `step`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise job.error("log.tensorboard", "needs TensorBoard: pip install tensorboard") from None
    with SummaryWriter(str(job.output_dir / record.TENSORBOARD), purge_step=step + 1) as writer:
        yield _TensorBoard(writer)


@contextmanager
def weights_and_biases(job: Job) -> Iterator[Tracker]:
    """All launches of a job share one run. wandb's own variables choose the account and mode."""
    try:
        import wandb
    except ImportError:
        raise job.error("log.wandb", "needs Weights & Biases: pip install wandb") from None
    stored = record.read(job.output_dir)
    assert stored is not None
    try:
        run = wandb.init(
            project=job.log.wandb,
            name=job.output_dir.name,
            id=f"{derive_seed(stored.launches[0], job.output_dir.name):016x}",
            resume="allow",
            dir=job.output_dir,
            config=job.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),  # it would capture the progress bar
        )
    except (wandb.Error, ValueError) as error:
        raise job.error(
            "log.wandb",
            f"{str(error).rstrip('.')}. With WANDB_MODE=offline it needs no account.",
        ) from None
    with run:
        yield _WeightsAndBiases(run)
