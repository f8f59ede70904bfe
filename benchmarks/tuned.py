"""Fine-tunes SmolLM2 with more and more of its most harmed layers in float32.

    fp8dist tune smollm2 --singly --share 50 --out tuned.yaml
    python -m benchmarks.tuned tuned.yaml --shares 10 30 50

The file lists the worst layers first, so each share takes the beginning of that list. Each run
writes its result as it ends, so the command resumes.
"""

import argparse
import json
import math
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import mean, stdev

import torch

from benchmarks import convergence
from fp8dist.config import load_recipe


def cut(recipe, model, share):
    """The recipe with its first layers only, up to `share` percent of the blocks' weights."""
    total = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    spent = accumulate(model.get_submodule(name).weight.numel() for name, _ in recipe.layers)
    return replace(recipe, layers=recipe.layers[: sum(100 * n / total <= share for n in spent)])


def fine_tune(task, recipe, share):
    """The loss of each held-out sequence after training. A share of 100 is the baseline."""
    model, (batches, held_out) = convergence.build("finetune", 0), convergence.data("finetune", 0)
    if share < 100:
        convergence.convert(model, cut(recipe, model, share))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step, batch in enumerate(batches, 1):
        convergence.loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = convergence.learning_rate(task, step)
        optimizer.step()
        optimizer.zero_grad()
    return convergence.validate(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", type=load_recipe)
    parser.add_argument("--shares", nargs="+", type=int, default=[0, 10, 30, 50])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--results", type=Path, default=Path("runs/tuned"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    task = convergence.TASKS["finetune"]._replace(steps=args.steps)
    convergence.TASKS["finetune"] = task
    args.results.mkdir(parents=True, exist_ok=True)
    losses = {}
    for share in (100, *args.shares):
        if not (path := args.results / f"{args.steps}-steps-{share}.json").exists():
            path.write_text(json.dumps(fine_tune(task, args.recipe, share)))
        losses[share] = json.loads(path.read_text())
        rises = [
            100 * (a - b) / mean(losses[100])
            for a, b in zip(losses[share], losses[100], strict=True)
        ]
        print(
            f"{share}% in float32: loss {mean(losses[share]):.4f}, "
            f"gap {mean(rises):+.2f}% ± {stdev(rises) / math.sqrt(len(rises)):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
