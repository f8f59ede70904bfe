"""Prints a plan."""

from collections.abc import Iterator, Sequence

from fp8dist import text
from fp8dist.launch.job import JobError
from fp8dist.launch.plan.dry_step import Figures, micro_batches, peak
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.plan.probe import Collective
from fp8dist.launch.plan.timing import Speeds, collectives, estimate, group_name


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
        sections.append(_table(["Estimate at peak speeds", *titles], list(_times(plan, speeds))))
    if job.parallel.pp > 1 and job.parallel.schedule == "zero_bubble":
        sections.append(
            "zero_bubble is stepped as interleaved. Its bubble is smaller than that, and it needs "
            "more memory, for the gradients that wait for a weight's turn."
        )
    return "\n\n".join(sections)


def check_memory(plan: Plan, gib: float) -> None:
    """Refuses a job whose peak exceeds a device's memory."""
    if (needed := peak(plan.figures)) > gib * 2**30:
        raise JobError(
            f"A rank needs {_size(needed)} at its peak, and a device has {gib:g} GiB. Use more "
            "ranks, a lower train.micro_batch_size, optimizer.state_dtype=float8, or "
            "train.activation_checkpointing."
        )


def _times(plan: Plan, speeds: Speeds) -> Iterator[list[str]]:
    columns = []
    for figures in (plan.figures, plan.baseline):
        time = estimate(plan.job, plan.layout, figures, speeds, plan.ranks_per_node)
        column = time.bounds | {"step, at least": max(time.bounds.values())}
        column["waiting for collectives"] = time.waiting
        column |= {"pipeline bubble": time.bubble} if plan.layout.pp > 1 else {}
        columns.append(column | {"step, with the waits": time.step})
    for name in columns[0]:
        yield [name, *(f"{column[name]:.3g} s" for column in columns)]


def _traffic(plan: Plan) -> Iterator[list[str]]:
    columns = [
        {collective: (calls, sent) for collective, calls, sent in collectives(figures)}
        for figures in (plan.figures, plan.baseline)
    ]

    def row(name: str, along: Sequence[Collective]) -> list[str]:
        cells = [name]
        for column in columns:
            found = [column[collective] for collective in along if collective in column]
            cells += [f"{sum(n for n, _ in found):,}", _size(sum(sent for _, sent in found))]
        return cells

    by_axes: dict[str, list[Collective]] = {}
    for collective in sorted({*columns[0], *columns[1]}):
        by_axes.setdefault(group_name(collective, plan.layout), []).append(collective)
    for name, along in sorted(by_axes.items()):
        yield row(name, along)
        yield from (row(f"  {collective.kind}", [collective]) for collective in along)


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
