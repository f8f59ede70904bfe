"""Finds the fastest layout that fits, by dry steps of the few that could be it."""

import heapq
import io
import itertools
import math
import sys
from collections.abc import Iterator, Set
from contextlib import redirect_stderr
from typing import Any

from rich.console import Console
from torch import nn

from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.model import context_parallel, modules
from fp8dist.launch.model.chain import chain_of
from fp8dist.launch.model.parallelize import SPLIT_BY_TP
from fp8dist.launch.plan.candidate import Candidate, at_least
from fp8dist.launch.plan.dry_step import peak
from fp8dist.launch.plan.gpus import Gpu
from fp8dist.launch.plan.planner import Plan, with_keys
from fp8dist.launch.plan.timing import Estimate, estimate
from fp8dist.layers.experts import count_experts, expert_modules

USABLE_MEMORY = 0.9
"""The rest is for what a plan does not count: the allocator's slack, contexts and workspaces."""
_OUT = (math.inf,)


class Search:
    """Varies the layout of a plan's job, other than its `fixed` keys."""

    def __init__(self, plan: Plan, gpu: Gpu, fixed: Set[str] = frozenset()) -> None:
        self.plan, self.gpu, self.room = plan, gpu, USABLE_MEMORY * gpu.memory_gib * 2**30
        self.stepped: list[Candidate] = []
        experts = max(map(count_experts, expert_modules(plan.model).values()), default=0)
        chosen = modules.experts_per_token(plan.model) or 1
        self._routing = plan.expert_load, experts / chosen
        self.candidates = list(_candidates(plan, fixed))
        """Each comes after all that it builds on."""

    def best(self) -> Candidate:
        """Steps whichever layout may be the fastest, until that one has had its step already."""
        queue = [(self.rank(candidate), at) for at, candidate in enumerate(self.candidates)]
        heapq.heapify(queue)
        while queue and queue[0][0] < _OUT:
            rank, at = queue[0]
            first = self.candidates[at]
            if (now := self.rank(first)) != rank:  # a dry step has told us more since
                heapq.heapreplace(queue, (now, at))
            elif first.figures is None:
                self._step(self._most_telling(first))
            else:
                return first
        if not self.stepped:
            example = "".join(f" With {c.layout}: {c.error}" for c in self.candidates[:1])
            raise JobError(
                f"No layout of {self.plan.world_size} ranks suits this model, its batch of "
                f"{self.plan.job.train.global_batch_size} and the keys that you have set. "
                f"Change one of them.{example}"
            )
        last = min(self.stepped, key=lambda c: peak(c.figures) if c.figures else math.inf)
        raise JobError(
            last.error  # no step has got as far as to show its memory
            or f"Found no layout of {self.plan.world_size} ranks that fits {USABLE_MEMORY:.0%} of "
            f"{self.gpu.memory_gib:g} GiB. Of those that were stepped, {last.layout} came nearest. "
            f"It needs {self.needs(last)[0] / 2**30:.3g} GiB."
        )

    def needs(self, c: Candidate) -> tuple[int, Estimate]:
        """Its peak and its time: those of its dry step, or else the least that they can be."""
        figures = c.figures or at_least(c, self.stepped, self._routing)
        ranks_per_node = self.plan.ranks_per_node
        return peak(figures), estimate(c.job, c.layout, figures, self.gpu, ranks_per_node)

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Of equally fast layouts, those with larger micro-batches take fewer launches."""
        if candidate.error:
            return _OUT
        memory, time = self.needs(candidate)
        return (float(f"{time.step:.3g}"), -candidate.tokens) if memory <= self.room else _OUT

    def _most_telling(self, candidate: Candidate) -> Candidate:
        """Itself, unless nothing like it has had a step. The simplest then tells about the most."""
        alike = [
            c
            for c in self.candidates
            if (c.layout.tp, c.checkpoints) == (candidate.layout.tp, candidate.checkpoints)
            if candidate.builds_on(c) and not c.error
        ]
        return candidate if any(c.figures for c in alike) else alike[0]

    def _step(self, candidate: Candidate) -> None:
        self.stepped.append(candidate)
        status = Console(file=sys.stderr).status(f"Stepping {candidate.layout}")
        try:
            with status, redirect_stderr(io.StringIO()):  # warnings of layouts that nobody chose
                candidate.figures = self.plan.step(candidate.job, candidate.layout)
        except JobError as error:
            for other in self.candidates:
                has_replicas = other.layout.dp_replicate >= candidate.layout.dp_replicate
                if other.builds_on(candidate) and has_replicas and other.figures is None:
                    other.error = other.error or str(error)


def _candidates(plan: Plan, fixed: Set[str]) -> Iterator[Candidate]:
    job, given = plan.job, plan.job.flat()
    for section in fixed & {"parallel", "train"}:  # as in `parallel={tp: 2}`
        fixed = fixed | {f"{section}.{leaf}" for leaf in getattr(job, section).model_fields_set}
    if "parallel.schedule" in fixed and job.parallel.schedule == "zero_bubble":
        raise job.error("parallel.schedule", "a search does not try zero_bubble. Use interleaved.")
    for layout in _layouts(plan):
        for overrides in _variants(job, plan.model, layout):
            if all(given[key] in (overrides[key], None) for key in fixed & overrides.keys()):
                candidate = Candidate(overrides, changed := with_keys(job, overrides), layout)
                try:
                    changed.layout(plan.world_size, plan.ranks_per_node)
                    if layout.pp > 1:
                        chain_of(changed, plan.model)
                    if layout.cp > 1:
                        context_parallel.check(changed, plan.model)
                except JobError as error:
                    candidate.error = str(error)
                yield candidate


def _layouts(plan: Plan) -> Iterator[Layout]:
    job, model, world_size = plan.job, plan.model, plan.world_size
    has_plan = job.model.plan is not None or getattr(model, "tp_plan", None)
    split = (size for key in SPLIT_BY_TP for size in modules.sizes(model, key))
    tps = _divisors(plan.ranks_per_node if has_plan else 1, *split)
    eps = _divisors(world_size, *[count_experts(e) for e in expert_modules(model).values()] or [1])
    sizes = _divisors(world_size)
    for pp, ep, tp, cp, replicas in itertools.product(sizes, eps, tps, sizes, sizes):
        shards, left = divmod(world_size, tp * cp * pp * replicas)
        if not left and (shards * cp * tp) % ep == 0:
            yield Layout(pp=pp, dp_replicate=replicas, dp_shard=shards, cp=cp, tp=tp, ep=ep)


def _variants(job: Job, model: nn.Module, layout: Layout) -> Iterator[dict[str, Any]]:
    """`zero_bubble` is not among them, since a plan does not step its split backward."""
    axes = {f"parallel.{axis}": size for axis, size in layout._asdict().items()}
    sequences = math.ceil(job.train.global_batch_size / layout.dp)
    most_stages = 1 if layout.pp == 1 else len(modules.layer_configs(model)) // layout.pp
    sizes = sorted({job.train.micro_batch_size, *_divisors(sequences, 2**20)})
    choices: dict[str, list[Any]] = {
        "parallel.schedule": ["1f1b", "interleaved"][:most_stages],
        "parallel.sync_once": [False, True] if layout.pp == 1 else [False],
        "train.micro_batch_size": sizes,
        "train.activation_checkpointing": [False, True],
    }
    for values in itertools.product(*choices.values()):
        yield axes | dict(zip(choices, values, strict=True))


def _divisors(number: int, *others: int) -> list[int]:
    """Those of `number` that divide the `others` too."""
    return [n for n in range(1, number + 1) if all(m % n == 0 for m in (number, *others))]
