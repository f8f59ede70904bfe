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
    rows, are_close = [("layout", "largest gap in loss", "gap in the first gradient norm")], []
    for name, steps in zip([*LAYOUTS][1:], others, strict=True):
        loss = norm = math.inf
        if alone and len(steps) == len(alone):
            loss = max(_gap(*pair, "loss") for pair in zip(steps, alone, strict=True))
            norm = _gap(steps[0], alone[0], "grad_norm")
        rows.append((name, *(f"{gap:.3%}" if gap < math.inf else "failed" for gap in (loss, norm))))
        are_close.append(loss <= MAX_LOSS_GAP and norm <= MAX_NORM_GAP)
    print(table(rows, figures=True))
    if not all(are_close):
        sys.exit(f"The limits are {MAX_LOSS_GAP:.0%} and {MAX_NORM_GAP:.0%}.")


def _gap(step, wanted, key):
    return abs(step[key] / wanted[key] - 1) if step[key] and wanted[key] else math.inf
