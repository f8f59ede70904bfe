"""Prints a plan, or what a search has found."""

import shlex
from collections.abc import Iterator, Sequence

from fp8dist import text
from fp8dist.launch.job import JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.plan.candidate import Candidate
from fp8dist.launch.plan.dry_step import Figures, micro_batches, peak
from fp8dist.launch.plan.gpus import Gpu
from fp8dist.launch.plan.overlap import Collective
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.plan.search import Search
from fp8dist.launch.plan.timing import collectives, estimate, hidden, purpose

_NO_FORECAST = (
    "A step time is no forecast. It takes peak speeds, and leaves out latency, casts and every op "
    "but matmuls and attention."
)


def describe(plan: Plan, gpu: Gpu) -> str:
    """The whole plan, beside the same job in high precision."""
    conversion, padding = plan.layers()
    job, both = plan.job, (plan.figures, plan.baseline)
    titles = ["this job", "bf16" if job.train.dtype == "bfloat16" else job.train.dtype]
    count, sequences = micro_batches(job, plan.layout)
    load = f" Its experts get {min(plan.expert_load, plan.layout.ep):g} times the mean load."
    if plan.layout.ep == 1:
        load = " Without parallel.ep, --expert-load has no effect." * (plan.expert_load > 1)
    sections = [
        f"{plan.layout}, with {plan.ranks_per_node} ranks a node. In a step, each rank takes "
        f"{count} × {sequences} sequences of {job.data.sequence_length} tokens.{load}",
        str(conversion),
        f"Padded layers\n{text.layer_table(padding)}" if padding else "No layer is padded.",
        _table(["Memory of a rank", *titles], list(_memory(both))),
        _table(
            [
                "Collectives of a rank in a step",
                *(cell for t in titles for cell in (f"{t}: calls", "hidden", "exposed", "sent")),
            ],
            list(_traffic(plan)),
        ),
    ]
    if gpu.tflops or gpu.network_gb_per_s or gpu.node_gb_per_s:
        sections.append(_table(["Estimate at peak speeds", *titles], list(_times(plan, gpu))))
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


def describe_search(search: Search, best: Candidate, command: Sequence[str]) -> str:
    """`command` is what plans the job as it was given."""
    rows = [["layout", "micro-batches", "also", "peak", "matmuls", "waiting", "bubble", "step", ""]]
    for candidate in sorted(search.stepped, key=search.rank):
        if candidate.figures:
            memory, time = search.needs(candidate)
            parts = (f"{x:.3g} s" for x in (time.matmuls, time.waiting, time.bubble, time.step))
            verdict = "best" if candidate is best else "too large" * (memory > search.room)
            rows.append([*_cells(candidate), _size(memory), *parts, verdict])
    losers = [
        f"{name} {_why_not(search, alike, best)}"
        for name, alike in _obvious(search).items()
        if alike and best not in alike
    ]
    failed = [candidate for candidate in search.stepped if candidate.error]
    overrides = [f"{key}={str(value).lower()}" for key, value in best.overrides.items()]
    sections = [
        f"Of {sum(not c.error for c in search.candidates):,} layouts, these had a dry step. They "
        f"show that no other both fits in {_size(search.room)} and is faster:",
        text.table(rows),
        *(f"Not {', '.join(filter(None, _cells(c)))}. {c.error}" for c in failed),
        "\n".join(losers),
        _NO_FORECAST,
        f"To plan the best:\n{shlex.join([*command, *overrides])}",
        f"The best, as overrides:\n{' '.join(overrides)}",
    ]
    return "\n\n".join(filter(None, sections))


def _obvious(search: Search) -> dict[str, list[Candidate]]:
    """The layouts that a user would try first."""
    plan, given = search.plan, search.plan.job.flat()
    plain = [c for c in search.candidates if c.layout == Layout(dp_shard=plan.world_size)]
    return {
        f"The job as it is, with train.micro_batch_size={given['train.micro_batch_size']},": [
            c
            for c in search.candidates
            if all(given[k] in (v, None) for k, v in c.overrides.items())
        ],
        "Plain FSDP": [c for c in plain if not c.checkpoints],
        "FSDP with checkpointing, which repeats each forward,": [c for c in plain if c.checkpoints],
        "Tensor parallelism over a whole node, which waits in every layer,": [
            c for c in search.candidates if c.layout.tp == plan.ranks_per_node > 1
        ],
    }


def _why_not(search: Search, alike: list[Candidate], best: Candidate) -> str:
    """Why even the nearest of some layouts has lost."""
    nearest = min(alike, key=lambda c: (search.rank(c)[0], bool(c.error), not c.figures))
    (memory, time), bound = search.needs(nearest), "" if nearest.figures else "at least "
    if nearest.error:
        return f"cannot run: {nearest.error}"
    if memory > search.room:
        return f"needs {bound}{_size(memory)}."
    if search.rank(nearest)[0] == search.rank(best)[0]:
        return "is no faster."
    cause = ", held up by its traffic" * (time.step in (time.network, time.node_links))
    return f"takes {bound}{time.step:.3g} s{cause}."


def _cells(candidate: Candidate) -> list[str]:
    """Its layout, its micro-batches, and what else it turns on."""
    parallel = candidate.job.parallel
    options = {
        parallel.schedule: parallel.pp > 1,
        "sync_once": parallel.sync_once,
        "checkpointing": candidate.checkpoints,
    }
    also = ", ".join(name for name, is_on in options.items() if is_on)
    return [str(candidate.layout), f"{candidate.count} × {candidate.sequences}", also]


def _times(plan: Plan, gpu: Gpu) -> Iterator[list[str]]:
    both = plan.figures, plan.baseline
    times = [estimate(plan.job, plan.layout, figures, gpu, plan.ranks_per_node) for figures in both]
    for name, is_shown, seconds in [
        ("matmuls", gpu.tflops, [t.matmuls for t in times]),
        ("network", gpu.network_gb_per_s, [t.network for t in times]),
        ("links within a node", gpu.node_gb_per_s, [t.node_links for t in times]),
        ("step, at least", True, [max(t.matmuls, t.network, t.node_links) for t in times]),
        ("waiting for collectives", True, [t.waiting for t in times]),
        ("pipeline bubble", plan.layout.pp > 1, [t.bubble for t in times]),
        ("step, with the waits", True, [t.step for t in times]),
    ]:
        if is_shown:
            yield [name, *(f"{x:.3g} s" for x in seconds)]


def _traffic(plan: Plan) -> Iterator[list[str]]:
    columns = [
        {
            collective: (calls, hidden(plan.job, plan.layout, figures, collective)[0], sent)
            for collective, calls, sent in collectives(figures)
        }
        for figures in (plan.figures, plan.baseline)
    ]

    def row(name: str, along: Sequence[Collective]) -> list[str]:
        cells = [name]
        for column in columns:
            found = [column[collective] for collective in along if collective in column]
            calls, beside, sent = (sum(figures[at] for figures in found) for at in range(3))
            cells += [f"{calls:,}", f"{beside:,}", f"{calls - beside:,}", _size(sent)]
        return cells

    by_axes: dict[str, list[Collective]] = {}
    for collective in sorted({*columns[0], *columns[1]}):
        by_axes.setdefault(_group_name(collective, plan.layout), []).append(collective)
    for name, along in sorted(by_axes.items()):
        yield row(name, along)
        yield from (row(f"  {collective.kind}", [collective]) for collective in along)


def _group_name(collective: Collective, layout: Layout) -> str:
    """The mesh axes along which the ranks of a collective differ. `ep` regroups those."""
    if (use := purpose(collective, layout)) in ("ep", "experts"):
        return "ep" if use == "ep" else "FSDP of the experts"
    places = [layout.coordinates(rank) for rank in collective.ranks]
    return " × ".join(name for name in places[0] if len({at[name] for at in places}) > 1)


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
