"""Compares the jobs of `gpu_check` by their logs. It imports no torch, and so starts at once."""

import json
import math
import statistics
import sys
from typing import NamedTuple

from fp8dist.text import table


class Layout(NamedTuple):
    ranks: int
    overrides: tuple = ()


LAYOUTS = {
    "one rank": Layout(1),
    "FSDP": Layout(2),
    "FSDP with float8 reduction": Layout(2, ("float8.reduce=true",)),
    "tensor parallel": Layout(2, ("parallel.tp=2",)),
}
# These catch a lost or doubled gradient. They say nothing of the last bits, as the CPU tests do.
MAX_LOSS_GAP, MAX_NORM_GAP = 0.02, 0.05
GRAPHED = {
    "the main job": (),
    "delayed, on packed documents": ("float8.recipe=delayed", "data.packing=whole"),
    "dropout under checkpointing": (
        "model.config.attention_dropout=0.5",
        "train.activation_checkpointing=true",
    ),
    "compiled": ("train.compile=true",),
}
"""The jobs that run with `train.cuda_graphs` and without."""
GRAPHED_ON_TWO_CARDS = {
    "FSDP, on packed documents": ("data.packing=whole", "train.global_batch_size=6"),
    "tensor parallel": ("parallel.tp=2",),
}
# Both run the same kernels, so they differ by the order of attention's atomic sums alone.
MAX_GRAPH_LOSS_GAP, MAX_GRAPH_NORM_GAP = 0.005, 0.002
RIVALS = {"none": "speed ÷ compiled bf16", "torchao": "÷ compiled torchao"}


def job_folder(scratch, recipe, compile):
    return scratch / f"{recipe}-{'compiled' if compile else 'eager'}"


def layout_folder(scratch, name):
    return scratch / name.replace(" ", "-")


def read_steps(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def last_launch(folder):
    return json.loads((folder / "run.json").read_text())["launches"][-1]


def settled(steps, key):
    """The median over the second half, when all is built."""
    return statistics.median(step[key] for step in steps[len(steps) // 2 :])


def describe_job(steps):
    assert not any(step.get("skipped") for step in steps), "A step was not finite."
    speed = f"{settled(steps, 'tokens_per_second'):,.0f} tokens/s"
    mfu = f", MFU {settled(steps, 'mfu'):.1%}" if "mfu" in steps[-1] else ""
    losses = " ".join(f"{step['loss']:.3f}" for step in steps)
    return f"{speed}{mfu}, {steps[-1]['peak_memory_gib']:.2f} GiB at most\nlosses {losses}"


def jobs(size, scratch):
    """The targets are 1.3 times the tokens per second of compiled bf16, and 1.05 of torchao."""

    def ratio(steps, key, recipe, compile):
        other = read_steps(job_folder(scratch, recipe, compile))
        is_whole = len(other) == size.steps
        return f"{settled(steps, key) / settled(other, key):.3f}×" if is_whole else ""

    rows = [("job", "speed", "peak memory", "loss of the second half", *RIVALS.values())]
    for compile in (False, True):
        baseline = read_steps(job_folder(scratch, "none", compile))
        for recipe in size.job_recipes:
            steps = read_steps(folder := job_folder(scratch, recipe, compile))
            if len(steps) == len(baseline) == size.steps:
                keys = ("tokens_per_second", "peak_memory_gib", "loss")
                ratios = [ratio(steps, key, "none", compile) for key in keys]
                ratios += [ratio(steps, keys[0], rival, compile=True) for rival in RIVALS]
                rows.append((folder.name, *ratios))
    if len(rows) == 1:
        sys.exit("No float8 job finished along with its baseline.")
    print(table(rows, figures=True))


def ranks(scratch):
    alone, *others = (read_steps(layout_folder(scratch, name)) for name in LAYOUTS)
    pairs = {name: (steps, alone) for name, steps in zip([*LAYOUTS][1:], others, strict=True)}
    _check_gaps("layout", pairs, MAX_LOSS_GAP, MAX_NORM_GAP)


def graphs(names, scratch):
    pairs = {
        name: [read_steps(layout_folder(scratch, f"{name} {on}")) for on in (True, False)]
        for name in names
    }
    for name, pair in pairs.items():
        if all(pair):
            speed = settled(pair[0], "tokens_per_second") / settled(pair[1], "tokens_per_second")
            print(f"{name}: {speed:.3f} times the speed without graphs")
    _check_gaps("with graphs", pairs, MAX_GRAPH_LOSS_GAP, MAX_GRAPH_NORM_GAP)


def _check_gaps(title, pairs, most_in_loss, most_in_norm):
    """Each pair has a job's steps, and those that it should repeat."""
    rows, are_close = [(title, "largest gap in loss", "gap in the first gradient norm")], []
    for name, (steps, wanted) in pairs.items():
        loss = norm = math.inf
        if wanted and len(steps) == len(wanted):
            loss = max(_gap(*pair, "loss") for pair in zip(steps, wanted, strict=True))
            norm = _gap(steps[0], wanted[0], "grad_norm")
        rows.append((name, *(f"{gap:.3%}" if gap < math.inf else "failed" for gap in (loss, norm))))
        are_close.append(loss <= most_in_loss and norm <= most_in_norm)
    print(table(rows, figures=True))
    if not all(are_close):
        sys.exit(f"The limits are {most_in_loss:.1%} and {most_in_norm:.1%}.")


def _gap(step, wanted, key):
    return abs(step[key] / wanted[key] - 1) if step[key] and wanted[key] else math.inf
