"""A layout in a search, and the least that it needs, going by the dry steps of simpler layouts.

Nothing here knows a size or a dtype. It only shares out what a dry step has counted, as evenly as a
layout could at best: with twice the `cp`, a rank has at least half of the tokens. So a search can
pass over a layout that would lose even then.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fp8dist.kernels.rows import TILE
from fp8dist.launch.job import Job
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.plan.dry_pipeline import in_flight
from fp8dist.launch.plan.dry_step import Figures, micro_batches, peak
from fp8dist.launch.plan.overlap import Collective
from fp8dist.launch.plan.timing import collectives, groups, plain_flops, purpose

_DOUBT = 0.99
"""A few small tensors, such as rotary tables, shrink faster than the rest."""
_ENOUGH = 10**30
"""Flops that hide any collective. Under another layout, more may run beside one."""


class Candidate:
    """`job` under `layout`, to which `overrides` have brought it."""

    def __init__(self, overrides: dict[str, Any], job: Job, layout: Layout) -> None:
        self.overrides, self.job, self.layout = overrides, job, layout
        self.figures: Figures | None = None
        """Of its dry step, once it has had one."""
        self.error: str | None = None
        """Why it cannot run."""
        self.count, self.sequences = micro_batches(job, layout)
        self.tokens = self.sequences * job.data.sequence_length / (layout.cp * layout.tp)
        """A rank's share of a micro-batch."""
        self.checkpoints = job.train.activation_checkpointing
        self.syncs_once = job.parallel.syncs_once()
        self.in_flight = in_flight(job.parallel, 0, self.count)
        self.accumulates = self.count > sum(self.in_flight)
        """Whether gradients wait while the most micro-batches are in flight."""
        self.splits = layout.tp, layout.ep, layout.pp, len(self.in_flight)
        self.options = self.syncs_once, self.checkpoints

    def builds_on(self, other: "Candidate") -> bool:
        """Whether this has all the splits and options of `other`, and so all that they cost."""
        own, others = ((c.layout.cp, *c.splits, *c.options) for c in (self, other))
        # Expert parallelism changes how experts run, and which ranks shard them.
        return (self.layout.ep > 1) == (other.layout.ep > 1) and _covers(own, others)

    def holds_all_of(self, other: "Candidate") -> bool:
        """Whether a rank has the same layers and options as under `other`, and no less of each."""
        own, others = (
            (c.layout.cp, c.layout.dp_replicate, c.tokens, c.accumulates) for c in (self, other)
        )
        return (self.splits, self.options) == (other.splits, other.options) and _covers(own, others)


def at_least(new: Candidate, stepped: Sequence[Candidate], routing: tuple[float, float]) -> Figures:
    """Figures that a dry step of `new` would reach or exceed. `routing` is as `_rows` takes it."""
    least: Figures = Counter()
    flops: Figures = Counter()
    for old in stepped:
        if old.figures is not None and new.builds_on(old):
            # Where experts get less padding, a token may cost that much less.
            thrift = min(1, _rows(new, *routing) / _rows(old, *routing))
            # Not the most of each precision, of which a pipeline's stages have other shares.
            flops = max(flops, _flops(old.figures, old, new, thrift), key=plain_flops)
            least |= _collectives(old.figures, old, new) | _memory(old.figures, old, new, thrift)
            if new.holds_all_of(old):
                least |= Counter({("peak", "of another"): int(_DOUBT * peak(old.figures))})

    least |= flops
    forward = least["memory", "blocks"] * sum(new.in_flight) / len(new.in_flight)
    for collective, _, _ in collectives(least) if new.syncs_once else ():
        # A rank then keeps all that FSDP gathers in a step, and all that it will reduce.
        if purpose(collective, new.layout) in ("fsdp", "experts"):
            is_kept = collective.kind == "all_gather" or new.accumulates
            forward += _whole(collective) * least["bytes", collective] * is_kept
    stored = least["memory", "parameters"] + least["memory", "optimizer"]
    least["peak", "sum"] = int(_DOUBT * (stored + max(forward, least["memory", "gradients"])))
    return least


def _flops(figures: Figures, old: Candidate, new: Candidate, thrift: float) -> Figures:
    """Those of `old`, at the scale of `new`."""
    least: Figures = Counter()
    for precision in ("nvfp4", "float8", "high precision"):
        flops = figures["flops", precision] - (1 - thrift) * figures["expert flops", precision]
        least["flops", precision] = int(flops * _tokens_by_layers(new) / _tokens_by_layers(old))
    return least


def _collectives(figures: Figures, old: Candidate, new: Candidate) -> Figures:
    """The traffic of `old`, at the scale of `new`."""
    least: Figures = Counter()
    for collective, _, _ in collectives(figures):
        use = purpose(collective, old.layout)
        ranks = groups(new.layout).get(use, ())
        # Amaxes and norms' gradients are small, and grow with neither tokens nor gathers.
        if len(ranks) > 1 and (collective.kind != "all_reduce" or use == "dp_replicate"):
            moved = collective._replace(ranks=ranks)
            times = _traffic(new, use, collective.kind) / _traffic(old, use, collective.kind)
            times *= _whole(collective) / _whole(moved)
            least["calls", moved] += 1
            for kind in ("bytes", "hidden bytes"):
                least[kind, moved] += int(times * figures[kind, collective])
            least["flops beside", moved] = _ENOUGH
    return least


def _memory(figures: Figures, old: Candidate, new: Candidate, thrift: float) -> Figures:
    """What `old` stores, and what its blocks keep of a micro-batch, at the scale of `new`."""
    replicas = new.layout.dp_replicate / old.layout.dp_replicate
    times = dict.fromkeys(("parameters", "gradients", "optimizer"), replicas)
    least = Counter({("memory", k): int(figures["memory", k] * n) for k, n in times.items()})
    if new.checkpoints == old.checkpoints:
        # A first stage may get only the blocks that keep least, as before a high-precision tail.
        kept = figures["memory", "blocks" if new.layout.pp == 1 else "blocks, as the least"]
        share = (new.tokens / new.layout.pp) / (old.tokens / old.layout.pp)
        least["memory", "blocks"] = int(kept * thrift * share)
    return least


def _traffic(c: Candidate, use: str, kind: str) -> float:
    """What the bytes of a step's collectives are in proportion to."""
    if use == "dp_replicate":
        return c.layout.dp_replicate
    if use in ("fsdp", "experts"):
        syncs = 1 if c.syncs_once else c.count * (2 if kind == "all_gather" else 1)
        return syncs / c.layout.pp / (c.layout.tp if use == "fsdp" else c.layout.ep)
    return _tokens_by_layers(c) * (c.layout.tp if use == "tp" else 1)


def _tokens_by_layers(c: Candidate) -> float:
    return c.count * c.tokens / c.layout.pp


def _rows(c: Candidate, load: float, experts_per_choice: float) -> float:
    """The rows of the experts' matmuls for each choice of a token: each expert is padded a tile."""
    return min(load, c.layout.ep) + TILE * experts_per_choice / (c.layout.ep * c.tokens)


def _whole(collective: Collective) -> int:
    """How many times larger its buffer is than what a rank puts in."""
    return len(collective.ranks) if collective.kind == "all_gather" else 1


def _covers(these: Sequence[float], those: Sequence[float]) -> bool:
    return all(this >= that for this, that in zip(these, those, strict=True))
