"""The time of a step, from a plan's figures and the speeds of devices and links."""

from collections.abc import Iterator
from typing import NamedTuple

from fp8dist.launch.job import Job
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.plan.dry_step import Figures, micro_batches
from fp8dist.launch.plan.probe import Collective


class Speeds(NamedTuple):
    """Of one rank. A speed of 0 is unknown, and counts as infinitely fast."""

    tflops: float = 0
    """Dense, in the job's dtype. Float8 is taken to be twice as fast."""
    network: float = 0
    """GB/s that it can send to other nodes."""
    node_link: float = 0
    """GB/s that it can send within its node."""


class Estimate(NamedTuple):
    """In seconds, at peak speeds."""

    bounds: dict[str, float]
    """For how long each resource is busy."""
    matmuls: float
    waiting: float
    """For the collectives that no matmul can hide."""
    bubble: float
    """For which a pipeline fills and drains."""

    @property
    def step(self) -> float:
        return max([self.matmuls + self.waiting + self.bubble, *self.bounds.values()])


def estimate(
    job: Job, layout: Layout, figures: Figures, speeds: Speeds, ranks_per_node: int
) -> Estimate:
    bounds, (count, _) = time_bounds(figures, speeds, ranks_per_node), micro_batches(job, layout)
    within_layers = once_a_step = 0.0
    for collective, _, sent in collectives(figures):
        loads = zip(_split(collective, sent, ranks_per_node), speeds[1:], strict=True)
        seconds = max((amount / 1e9 / speed for amount, speed in loads if speed), default=0.0)
        along = group_name(collective, layout)
        if along in ("tp", "ep") or (along == "cp" and collective.kind == "all_to_all"):
            within_layers += seconds
        elif collective.kind != "send" and count > 1:
            # FSDP hides a micro-batch's traffic behind its matmuls, but not a whole step's.
            once_a_step += seconds * (job.parallel.syncs_once() or along == "dp_replicate")
    matmuls = bounds.get("matmuls", 0.0)
    idle = (layout.pp - 1) / (count * job.parallel.stages_per_rank())
    return Estimate(bounds, matmuls, within_layers + once_a_step, idle * (matmuls + within_layers))


def time_bounds(figures: Figures, speeds: Speeds, ranks_per_node: int) -> dict[str, float]:
    """The seconds for which a step keeps each resource busy, at the least."""
    loads = [
        _split(collective, sent, ranks_per_node) for collective, _, sent in collectives(figures)
    ]
    work = {
        "matmuls": (plain_flops(figures) / 1e12, speeds.tflops),
        "network": (sum(between for between, _ in loads) / 1e9, speeds.network),
        "links within a node": (sum(within for _, within in loads) / 1e9, speeds.node_link),
    }
    return {name: amount / speed for name, (amount, speed) in work.items() if speed}


def plain_flops(figures: Figures) -> float:
    """The flops in high precision that would take as long as the step's."""
    return figures["flops", "high precision"] + figures["flops", "float8"] / 2


def collectives(figures: Figures) -> Iterator[tuple[Collective, int, float]]:
    """Each collective with its calls, and the bytes that a rank sends on it."""
    for (kind, collective), calls in figures.items():
        if kind == "calls":
            yield collective, calls, collective.sent(figures["bytes", collective])


def group_name(collective: Collective, layout: Layout) -> str:
    """The mesh axes along which the ranks of a collective differ.

    `ep` regroups the ranks of other axes, so its two kinds of group are told by their ranks.
    """
    if layout.ep > 1:
        steps = [rank - collective.ranks[0] for rank in collective.ranks]
        if collective.kind == "all_to_all" and steps == list(range(layout.ep)):
            return "ep"
        if layout.ep != layout.tp and steps == list(range(0, layout.fsdp * layout.tp, layout.ep)):
            return "FSDP of the experts"
    places = [layout.coordinates(rank) for rank in collective.ranks]
    return " × ".join(name for name in places[0] if len({at[name] for at in places}) > 1)


def _split(collective: Collective, sent: float, ranks_per_node: int) -> tuple[float, float]:
    """The bytes that go to other nodes, and those that stay within this one."""
    size, node = len(collective.ranks), collective.ranks[0] // ranks_per_node
    neighbours = sum(rank // ranks_per_node == node for rank in collective.ranks)
    if collective.kind == "send":  # the slowest link sets a pipeline's pace
        return (sent, 0.0) if neighbours < size else (0.0, sent)
    # Neighbours can share a gather or add up first. An all-to-all's bytes must all cross.
    sharing = 1 if collective.kind == "all_to_all" else neighbours
    crossing = sent * (size - neighbours) / (size - 1) / sharing
    return crossing, sent - crossing
