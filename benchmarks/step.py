"""What a step of a job issues on a phantom GPU, beside bf16 and compiled torchao.

    python -m benchmarks.step llama3_8b [KEY=VALUE ...] [--world-size 8] [--rows fp8dist] [--ops]

It needs the environment of `make test-cuda`, and no GPU. See docs/phantom.md.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._inductor.config

from benchmarks.peer import with_torchao
from benchmarks.phantom import device, process, traffic
from benchmarks.phantom.job import take_steps
from benchmarks.phantom.values import Values
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import build, modules
from fp8dist.launch.run import train

TIMED_STEPS = 5
H100_FLOPS = {"high precision": 700e12, "float8": 1200e12, "attention": 400e12}
H100_BYTES = 2.6e12
"""What the estimate assumes that an H100 does in a second."""
_PLAIN = ("float8.recipe=none", "float8.reduce=false", "optimizer.state_dtype=float32")


class Row(NamedTuple):
    title: str
    overrides: tuple[str, ...]
    torchao: str | None = None
    """The recipe with which the peer converts the model."""


ROWS = {
    "bf16": Row("bf16, eager", (*_PLAIN, "train.compile=false")),
    "bf16-compiled": Row("bf16, compiled", (*_PLAIN, "train.compile=true")),
    **{
        f"torchao-{name}": Row(f"torchao `{name}`, compiled", (*_PLAIN, "train.compile=true"), name)
        for name in ("tensorwise", "rowwise")
    },
    "fp8dist": Row("fp8dist, eager", ("train.compile=false",)),
    "fp8dist-compiled": Row("fp8dist, compiled", ("train.compile=true",)),
    "fp8dist-graphs": Row(
        "fp8dist, CUDA graphs", ("train.compile=false", "train.cuda_graphs=true")
    ),
}


@dataclass
class Step:
    host_seconds: list[float] = field(default_factory=list)
    issued: device.Issued = field(default_factory=device.Issued)
    work: traffic.Traffic = field(default_factory=traffic.Traffic)
    peak: int = 0
    reserved: int = 0
    blocks: int = 0


def measure(job: str, overrides: list[str], world_size: int, row: Row, timed: int) -> Step:
    """Takes over the process, as rank 0 of the world."""
    torch._inductor.config.use_static_cuda_launcher = False
    torch._inductor.config.compile_threads = 1
    device.be_alone(world_size)
    step = Step()

    def build_model(*args: Any) -> torch.nn.Module:
        model = build.build_model(*args)
        step.blocks = len(list(modules.blocks(model)))
        return with_torchao(model, row.torchao) if row.torchao else model

    @contextlib.contextmanager
    def count_bytes() -> Iterator[None]:
        with device.tape("records"), Values(), traffic.counting() as step.work:
            yield

    @contextlib.contextmanager
    def count_launches() -> Iterator[None]:
        with device.tape("plays"), device.recording() as step.issued:
            yield

    @contextlib.contextmanager
    def time_the_host() -> Iterator[None]:
        started = time.process_time()
        with device.tape("plays"):
            yield
        step.host_seconds.append(time.process_time() - started)

    # The first step builds kernels and sets FSDP up.
    watchers = [Values(), count_bytes(), count_launches()]
    watchers += [time_the_host() for _ in range(timed)]
    with (
        mock.patch.object(train, "build_model", build_model),
        contextlib.redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as folder,
    ):
        take_steps(job, [*overrides, *row.overrides], Path(folder), watchers)
    step.peak, step.reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return step


def measure_apart(*args: Any) -> Step:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def cells(step: Step, one_block: Step | None, micro_batches: int) -> list[str]:
    """A replay hides its kernels, so a row with graphs has no bytes and no estimate."""
    replays = len(step.issued.names("replay"))
    moved, each = step.work.moved.total(), ""
    if one_block is not None:
        added = (moved - one_block.work.moved.total()) / (step.blocks - one_block.blocks)
        each = f"{added / micro_batches / 1e9:.1f}"
    seconds = moved / H100_BYTES + sum(n / H100_FLOPS[kind] for kind, n in step.work.flops.items())
    figures = [
        f"{statistics.median(step.host_seconds) * 1e3:,.0f}",
        f"{len(step.issued.names(*device.LAUNCHES)) + replays:,}",
        f"{len(step.issued.names('wait'))}",
        f"{moved / 1e9:,.0f}",
        each,
        f"{step.peak / 2**30:.1f}",
        f"{step.reserved / 2**30:.1f}",
        f"{seconds * 1e3:,.0f}",
    ]
    return [*figures[:3], "", "", *figures[5:7], ""] if replays else figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job file, or the name of a shipped job")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--world-size", type=int, default=8)
    parser.add_argument("--sm", type=int, default=90, help="the card: 89, 90, 100 or 120")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--ops", action="store_true", help="list what moves the most bytes")
    args = parser.parse_intermixed_args()
    try:
        job = load_job(args.job, args.overrides)
        layout = job.layout(args.world_size, min(8, args.world_size))
    except JobError as error:
        parser.error(str(error))
    if layout.pp > 1:
        parser.error("a pipeline's rank cannot step without the others. Set parallel.pp=1.")
    process.move_onto_the_phantom(args.sm)

    print(f"A step of {args.job} on {args.world_size} phantom sm_{args.sm} GPUs ({layout})\n")
    print("| | host, ms | launches | waits | GB moved | GB for each block and micro-batch ", end="")
    print("| peak GiB | reserved GiB | estimated H100 ms |", "|---" * 9 + "|", sep="\n", flush=True)
    for row in (ROWS[name] for name in args.rows):
        step = measure_apart(args.job, args.overrides, args.world_size, row, TIMED_STEPS)
        one_block = None
        if step.blocks > 1 and "num_hidden_layers" in job.model.config:
            shallow = [*args.overrides, "model.config.num_hidden_layers=1"]
            one_block = measure_apart(args.job, shallow, args.world_size, row, 0)
        figures = cells(step, one_block, job.micro_batches(layout.dp))
        print(f"| {row.title}", *figures, sep=" | ", end=" |\n", flush=True)
        for name, moved in step.work.moved.most_common(20) if args.ops else ():
            print(f"{moved / 1e9:10.1f} GB  {name}")


if __name__ == "__main__":
    main()
