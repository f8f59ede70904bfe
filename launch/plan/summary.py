"""Prints a plan, and bounds its step time from the speeds of links and devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8dist import text
from fp8dist.launch.job import JobError
from fp8dist.launch.layout import Layout
from fp8dist.launch.plan.dry_step import Figures, micro_batches
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.plan.probe import Route


class Speeds(NamedTuple):
    """Of one rank. A speed of 0 is unknown, and counts as infinitely fast."""

    tflops: float = 0
    """Dense, in the job's dtype. Float8 is taken to be twice as fast."""
    network: float = 0
    """GB/s that it can send to other nodes."""
    node_link: float = 0
    """GB/s that it can send within its node."""


def describe(plan: Plan, speeds: Speeds) -> str:
    """The whole plan, with float8 beside the same job without it."""
    job, both = plan.job, (plan.figures, plan.baseline)
    titles = ["this job", "bf16" if job.train.dtype == "bfloat16" else job.train.dtype]
    count, sequences = micro_batches(job, plan.layout)
    load = f" Its experts get {plan.expert_load:g} times the mean load." * (plan.layout.ep > 1)
    sections = [
        f"{plan.layout}, with "
        f"{plan.ranks_per_node} ranks a node. In a step, each rank takes {count} × {sequences} "
        f"sequences of {job.data.sequence_length} tokens.{load}",
        str(plan.conversion),
        f"Padded layers\n{text.layer_table(plan.padding)}"
        if plan.padding
        else "No layer is padded.",
        _table(["Memory of a rank", *titles], list(_memory(both))),
        _table(
            [
                "Collectives of a rank in a step",
                *(f"{t}: {c}" for t in titles for c in ("calls", "sent")),
            ],
            list(_traffic(plan)),
        ),
    ]
    if any(speeds):
        bounds = [time_bounds(figures, speeds, plan.ranks_per_node) for figures in both]
        rows = [[name, *(f"{bound[name]:.3g} s" for bound in bounds)] for name in bounds[0]]
        rows.append(["step, at least", *(f"{max(bound.values()):.3g} s" for bound in bounds)])
        sections.append(_table(["Estimate: peak speeds, perfect overlap", *titles], rows))
    return "\n\n".join(sections)


def check_memory(plan: Plan, gib: float) -> None:
    """Refuses a job whose peak exceeds a device's memory."""
    if (needed := peak(plan.figures)) > gib * 2**30:
        raise JobError(
            f"A rank needs {_size(needed)} at its peak, and a device has {gib:g} GiB. Use more "
            "ranks, a lower train.micro_batch_size, optimizer.state_dtype=float8, or "
            "train.activation_checkpointing."
        )


def peak(figures: Figures) -> int:
    return max(size for (kind, _), size in figures.items() if kind == "peak")


def time_bounds(figures: Figures, speeds: Speeds, ranks_per_node: int) -> dict[str, float]:
    """The seconds for which a step keeps each resource busy, at the least."""
    between = within = 0.0
    for route, _, sent in _routes(figures):
        size = len(route.ranks)
        neighbours = sum(rank < ranks_per_node for rank in route.ranks)
        # Neighbours can share a gather or add up first. An all-to-all's bytes must all cross.
        sharing = 1 if route.kind == "all_to_all" else neighbours
        crossing = sent * (size - neighbours) / (size - 1) / sharing
        between, within = between + crossing, within + sent - crossing
    flops = figures["flops", "high precision"] + figures["flops", "float8"] / 2
    work = {
        "matmuls": (flops / 1e12, speeds.tflops),
        "network": (between / 1e9, speeds.network),
        "links within a node": (within / 1e9, speeds.node_link),
    }
    return {name: amount / speed for name, (amount, speed) in work.items() if speed}


def _routes(figures: Figures) -> Iterator[tuple[Route, int, float]]:
    for (kind, route), calls in figures.items():
        if kind == "calls":
            yield route, calls, route.sent(figures["bytes", route])


def _axes(route: Route, layout: Layout) -> str:
    """The mesh axes along which the ranks of a route differ."""
    places = [layout.coordinates(rank) for rank in route.ranks]
    return " × ".join(name for name in places[0] if len({at[name] for at in places}) > 1)


def _traffic(plan: Plan) -> Iterator[list[str]]:
    columns = [
        {route: (calls, sent) for route, calls, sent in _routes(figures)}
        for figures in (plan.figures, plan.baseline)
    ]

    def row(name: str, routes: Sequence[Route]) -> list[str]:
        cells = [name]
        for column in columns:
            found = [column[route] for route in routes if route in column]
            cells += [f"{sum(n for n, _ in found):,}", _size(sum(sent for _, sent in found))]
        return cells

    by_axes: dict[str, list[Route]] = {}
    for route in sorted({*columns[0], *columns[1]}):
        by_axes.setdefault(_axes(route, plan.layout), []).append(route)
    for axes, routes in sorted(by_axes.items()):
        yield row(axes, routes)
        yield from (row(f"  {route.kind}", [route]) for route in routes)


def _memory(both: Sequence[Figures]) -> Iterator[list[str]]:
    for kind in ("parameters", "gradients", "optimizer", "activations", "head and loss"):
        yield [kind, *(_size(figures["memory", kind]) for figures in both)]
    yield ["peak, with buffers and temporaries", *(_size(peak(figures)) for figures in both)]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return text.table([header, *([f"  {name}", *cells] for name, *cells in rows)], figures=True)


def _size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:,.2f} {unit}"
    return f"{count:.0f} B"
