"""The time of a step, from a plan's figures and the speeds of devices and links."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fp8dist.launch.job import Job
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.plan.dry_step import Figures, micro_batches
from fp8dist.launch.plan.gpus import Gpu
from fp8dist.launch.plan.overlap import Collective


class Estimate(NamedTuple):
    """In seconds, at peak speeds."""

    matmuls: float
    network: float
    node_links: float
    waiting: float
    """For the collectives that are exposed, or outlast the matmuls that hide them."""
    bubble: float
    """For which a pipeline fills and drains."""

    @property
    def step(self) -> float:
        return max(self.matmuls + self.waiting + self.bubble, self.network, self.node_links)


def estimate(job: Job, layout: Layout, figures: Figures, gpu: Gpu, ranks_per_node: int) -> Estimate:
    count, _ = micro_batches(job, layout)
    flops_per_second = 1e12 * (gpu.tflops or math.inf)
    network = node_links = within_layers = around_layers = 0.0
    for collective, _, sent in collectives(figures):
        crossing, staying = _split(collective, sent / 1e9, ranks_per_node)
        between = crossing / (gpu.network_gb_per_s or math.inf)
        within = staying / (gpu.node_gb_per_s or math.inf)
        network, node_links = network + between, node_links + within
        seconds = max(between, within)
        spared = seconds * hidden(job, layout, figures, collective)[1] / (sent or 1)
        if purpose(collective, layout) in ("tp", "cp", "ep"):
            in_nvfp4 = figures["nvfp4 flops beside", collective] / gpu.nvfp4_speedup
            beside = (figures["flops beside", collective] + in_nvfp4) / flops_per_second
            within_layers += seconds - min(spared, beside)
        elif collective.kind != "send":  # which the bubble stands for
            around_layers += seconds - spared
    matmuls = plain_flops(figures, gpu.nvfp4_speedup) / flops_per_second
    idle = (layout.pp - 1) / (count * job.parallel.stages_per_rank())
    bubble = idle * (matmuls + within_layers)
    return Estimate(matmuls, network, node_links, within_layers + around_layers, bubble)


def hidden(job: Job, layout: Layout, figures: Figures, collective: Collective) -> tuple[int, float]:
    """The calls of a collective that run beside other work, and the bytes that they send."""
    use = purpose(collective, layout)
    is_once = use == "dp_replicate" or (job.parallel.syncs_once() and use in ("fsdp", "experts"))
    if is_once and micro_batches(job, layout)[0] > 1:
        return 0, 0.0  # one micro-batch's matmuls do not hide the traffic of a whole step
    return figures["hidden calls", collective], collective.sent(figures["hidden bytes", collective])


def plain_flops(figures: Figures, nvfp4_speedup: float = 1) -> float:
    """The flops in high precision that would take as long as the step's."""
    speedups = {"high precision": 1, "float8": 2, "nvfp4": nvfp4_speedup}
    return sum(figures["flops", precision] / speedup for precision, speedup in speedups.items())


def collectives(figures: Figures) -> Iterator[tuple[Collective, int, float]]:
    """Each collective with its calls, and the bytes that a rank sends on it."""
    for (kind, collective), calls in figures.items():
        if kind == "calls":
            yield collective, calls, collective.sent(figures["bytes", collective])


@functools.cache
def groups(layout: Layout) -> dict[str, tuple[int, ...]]:
    """The ranks with which the first one talks, for each purpose."""
    stage = layout.fsdp * layout.tp
    found = {
        "ep": range(layout.ep),
        "cp": range(0, layout.cp * layout.tp, layout.tp),
        "tp": range(layout.tp),
        "fsdp": range(0, stage, layout.tp),
        "experts": range(0, stage, layout.ep) if layout.ep > 1 else (),
        "dp_replicate": range(0, layout.dp_replicate * stage, stage),
    }
    return {use: tuple(ranks) for use, ranks in found.items()}


def purpose(collective: Collective, layout: Layout) -> str:
    """Which of the `groups` a collective runs in, if any. `ep` and `cp` trade only all-to-all."""
    ranks = tuple(rank - collective.ranks[0] for rank in collective.ranks)
    uses = (use for use, group in groups(layout).items() if group == ranks)
    return next((u for u in uses if collective.kind == "all_to_all" or u not in ("ep", "cp")), "")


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
