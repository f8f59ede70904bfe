"""Finds the fastest layout that fits: arithmetic ranks them all, and the best few are stepped."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress
from torch import nn

from fp8dist import text
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.model import context_parallel, modules
from fp8dist.launch.model.build import build_model, constructor
from fp8dist.launch.model.families import decoder_of
from fp8dist.launch.model.parallelize import SPLIT_BY_TP
from fp8dist.launch.plan import planner
from fp8dist.launch.plan.arithmetic import Sketch, sizes_of
from fp8dist.launch.plan.dry_step import micro_batches, peak
from fp8dist.launch.plan.timing import Estimate, Speeds, estimate
from fp8dist.layers.experts import count_experts, expert_modules

USABLE_MEMORY = 0.9
"""The rest is for what a plan does not count: the allocator's slack, contexts and workspaces."""
_WANTED = 3
_MOST_STEPPED = 6


class Candidate(NamedTuple):
    overrides: dict[str, Any]
    job: Job
    layout: Layout
    peak: float
    time: Estimate

    def split(self) -> tuple[int, ...]:
        """What candidates share that are only variants of each other."""
        return self.layout.tp, self.layout.cp, self.layout.pp, self.layout.ep


class Found(NamedTuple):
    fitting: list[Candidate]
    """With the figures of their dry steps, the fastest first."""
    rejected: list[tuple[Candidate, str]]
    considered: int


def search(
    job: Job,
    world_size: int,
    ranks_per_node: int,
    speeds: Speeds,
    memory_gib: float,
    *,
    fixed: frozenset[str] = frozenset(),
    every_layer: bool = False,
    expert_load: float = 1,
) -> Found:
    """Varies the layout of `job`, other than its `fixed` keys. Raises if none fits."""
    ranks_per_node, room = min(ranks_per_node, world_size), USABLE_MEMORY * memory_gib * 2**30
    candidates = _sketch_all(job, world_size, ranks_per_node, speeds, fixed)
    found = Found([], [], len(candidates))
    # If arithmetic takes none to fit, a dry step has the last word.
    queue = [c for c in candidates if c.peak <= room] or [min(candidates, key=lambda c: c.peak)]
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=_WANTED)
        while queue and len(found.fitting) < _WANTED:
            best = queue.pop(0)
            progress.update(
                task, description=f"Stepping {best.layout}", completed=len(found.fitting)
            )
            try:
                load = min(expert_load, best.layout.ep)
                figures = planner.figures_of(
                    best.job, best.layout, every_layer=every_layer, expert_load=load
                )
            except JobError as error:
                found.rejected.append((best, str(error)))
                queue = [c for c in queue if c.split() != best.split()]
            else:
                if (needed := peak(figures)) <= room:
                    time = estimate(best.job, best.layout, figures, speeds, ranks_per_node)
                    found.fitting.append(best._replace(peak=needed, time=time))
                    queue = [c for c in queue if c.split() != best.split()]
                else:
                    found.rejected.append((best, f"It needs {needed / 2**30:.3g} GiB."))
                    # Arithmetic is likely to be as far off for the others.
                    queue = [c for c in queue if c.peak + needed - best.peak <= room]
            if len(found.fitting) + len(found.rejected) == _MOST_STEPPED:
                break
    if not found.fitting:
        last, reason = found.rejected[-1]
        raise JobError(
            f"Found no layout of {world_size} ranks that fits {USABLE_MEMORY:.0%} of "
            f"{memory_gib:g} GiB. The last that was stepped is {last.layout}. {reason}"
        )
    found.fitting.sort(key=lambda candidate: candidate.time.step)
    return found


def describe(found: Found) -> str:
    rows = [["layout", "micro-batches", "also", "peak", "matmuls", "waiting", "bubble", "step"]]
    for candidate in found.fitting:
        time = candidate.time
        rows.append(
            [
                *_cells(candidate),
                f"{candidate.peak / 2**30:.3g} GiB",
                *(f"{part:.3g} s" for part in (time.matmuls, time.waiting, time.bubble, time.step)),
            ]
        )
    overrides = (f"{key}={str(value).lower()}" for key, value in found.fitting[0].overrides.items())
    lines = [
        f"Of {found.considered:,} layouts, these are the fastest that fit:",
        text.table(rows),
        *(f"Not {', '.join(filter(None, _cells(c)))}. {why}" for c, why in found.rejected),
        f"The best, as overrides:\n{' '.join(overrides)}",
    ]
    return "\n\n".join(lines)


def _cells(candidate: Candidate) -> list[str]:
    """Its layout, its micro-batches, and what else it turns on."""
    job = candidate.job
    options = {
        job.parallel.schedule: job.parallel.pp > 1,
        "sync_once": job.parallel.sync_once,
        "checkpointing": job.train.activation_checkpointing,
    }
    return [
        str(candidate.layout),
        "{} × {}".format(*micro_batches(job, candidate.layout)),
        ", ".join(name for name, is_on in options.items() if is_on),
    ]


def _sketch_all(
    job: Job, world_size: int, ranks_per_node: int, speeds: Speeds, fixed: frozenset[str]
) -> list[Candidate]:
    """All layouts that can run, the fastest first, with the figures of arithmetic."""
    model = build_model(job, constructor(job))
    sizes, given, candidates = sizes_of(model), job.flat(), []
    for overrides in _choices(job, model, world_size, ranks_per_node, sizes.depth):
        if any(overrides[key] != given[key] for key in fixed & overrides.keys()):
            continue
        changed = _with(job, overrides)
        try:
            layout = changed.layout(world_size, ranks_per_node)
            if layout.cp > 1:
                context_parallel.check(changed, decoder_of(changed, model, "parallel.cp").config)
        except JobError:
            continue
        sketch = Sketch(changed, layout, sizes)
        time = estimate(changed, layout, sketch.figures(), speeds, ranks_per_node)
        candidates.append(Candidate(overrides, changed, layout, sketch.peak(), time))
    if not candidates:
        raise JobError(
            f"No layout of {world_size} ranks suits this model, its batch of "
            f"{job.train.global_batch_size} and the keys that you have set. Change one of them."
        )
    # Of equally fast ones, larger micro-batches take fewer launches, and then less memory is safer.
    return sorted(
        candidates,
        key=lambda c: (float(f"{c.time.step:.3g}"), -c.job.train.micro_batch_size, c.peak),
    )


def _choices(
    job: Job, model: nn.Module, world_size: int, ranks_per_node: int, depth: int
) -> Iterator[dict[str, Any]]:
    """`zero_bubble` is not among them, since a plan does not step its split backward."""
    has_plan = job.model.plan is not None or getattr(model, "tp_plan", None)
    split = (size for key in SPLIT_BY_TP for size in modules.sizes(model, key))
    tps = _divisors(ranks_per_node if has_plan else 1, *split)
    experts = [count_experts(e) for e in expert_modules(model).values()]
    eps = _divisors(world_size, *experts or [1])
    splits = _divisors(world_size if _can_be_cut(job, model) else 1)
    for tp, cp, pp, ep, replicas in itertools.product(
        tps, splits, splits, eps, _divisors(world_size)
    ):
        shards, left = divmod(world_size, tp * cp * pp * replicas)
        if left or (shards * cp * tp) % ep:
            continue
        sequences = math.ceil(job.train.global_batch_size / (shards * replicas))
        sizes = sorted({job.train.micro_batch_size, *_divisors(sequences, 2**20)})
        schedules = ["1f1b", "interleaved"][: 1 if pp == 1 else depth // pp]
        for schedule, once, size, checkpointing in itertools.product(
            schedules, [False, True] if pp == 1 else [False], sizes, [False, True]
        ):
            yield {
                **{"parallel.tp": tp, "parallel.cp": cp, "parallel.pp": pp, "parallel.ep": ep},
                **{"parallel.dp_shard": shards, "parallel.dp_replicate": replicas},
                **{"parallel.schedule": schedule, "parallel.sync_once": once},
                **{"train.micro_batch_size": size, "train.activation_checkpointing": checkpointing},
            }


def _can_be_cut(job: Job, model: nn.Module) -> bool:
    try:
        decoder_of(job, model, "parallel.pp")
    except JobError:
        return False
    return True


def _divisors(number: int, *others: int) -> list[int]:
    """Those of `number` that divide the `others` too."""
    return [n for n in range(1, number + 1) if all(m % n == 0 for m in (number, *others))]


def _with(job: Job, overrides: dict[str, Any]) -> Job:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in overrides.items():
        section, leaf = key.split(".")
        sections.setdefault(section, {})[leaf] = value
    return job.model_copy(
        update={name: getattr(job, name).model_copy(update=new) for name, new in sections.items()}
    )
