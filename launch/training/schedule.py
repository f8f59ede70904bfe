"""A job's learning rate: a linear warm-up, then a decay to `min_lr_ratio` of the peak."""

import math
from typing import NamedTuple

from fp8dist.launch.job import Job
from fp8dist.launch.job.record import Record


class Decay(NamedTuple):
    """A stretch of the decay, of which the share `done` lies before it."""

    start: int
    done: float
    end: int

    def at(self, step: int) -> float:
        covered = min(1.0, max(0, step - self.start) / max(1, self.end - self.start))
        return self.done + (1 - self.done) * covered


def whole_decay(job: Job) -> Decay:
    return Decay(job.optimizer.warmup_steps, 0.0, job.optimizer.decay_until or job.train.steps)


def decay_after(job: Job, stored: Record | None, step: int) -> Decay:
    """For a job that goes on after `step`.

    If its length has changed, what is left of the decay fills the steps that are left. So the
    rate never jumps, unless the user moves `optimizer.decay_until`.
    """
    wanted = whole_decay(job)
    if stored is None or job.optimizer.decay_until or step <= wanted.start:
        return wanted
    launch = stored.launch_before(step + 1)
    before = Decay(*launch["decay"]) if launch else wanted
    is_settled = wanted.end == before.end or wanted.end <= step or before.at(step) == 1
    return before if is_settled else Decay(step, before.at(step), wanted.end)


def learning_rate(job: Job, step: int, decay: Decay) -> float:
    """Steps count from 1."""
    settings = job.optimizer
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = decay.at(step)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    floor = settings.min_lr_ratio
    return settings.lr * (floor + (1 - floor) * left[settings.decay])


def describe(job: Job, step: int, decay: Decay) -> str | None:
    """What the user may not expect of the rate after `step`."""
    if decay == whole_decay(job) or job.optimizer.decay == "constant":
        return None
    rate = f"{learning_rate(job, step, decay):.2e}"
    what = (
        f"stays at {rate}, since its decay is over"
        if decay.at(step) == 1
        else f"goes on down from {rate}"
    )
    return (
        f"The learning rate {what}. For the rates of a run that had this length from its start, "
        f"set optimizer.decay_until={job.train.steps}."
    )
