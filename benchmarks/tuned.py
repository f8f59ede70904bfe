"""Fine-tunes SmolLM2 with more and more of its most harmed layers in float32.

    fp8dist tune smollm2 --singly --share 50 --out tuned.yaml
    python -m benchmarks.tuned tuned.yaml --shares 10 30 50

The file lists the worst layers first, so each share takes the beginning of that list. Each run
writes its result as it ends, so the command resumes. `--leads` instead compares other ways to
narrow the gap, in one forward pass each.
"""

import argparse
import json
import math
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import mean, stdev

import torch
import torch.nn.functional as F

from benchmarks import convergence
from fp8dist import Float8Linear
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


def centre_inputs(model):
    """Subtracts each input's mean over the tokens before its cast, and adds its product back."""

    def centre(layer):
        in_float8 = layer.forward

        def forward(x):
            middle = x.flatten(0, -2).mean(0)
            return in_float8(x - middle) + F.linear(middle, layer.weight)

        layer.forward = forward

    for layer in model.modules():
        if isinstance(layer, Float8Linear):
            centre(layer)


@torch.no_grad()
def compare_leads(tuned):
    model, tokens = convergence.build("finetune", 0).eval(), convergence.data("finetune", 0)[1][:8]
    exact = model(tokens).logits.flatten(0, 1).log_softmax(-1)
    for share in (0, 10):
        recipe = cut(tuned, model, share)
        free = replace(recipe, round_scales_to_power_of_2=False, requantize_for_backward=False)
        for name, config in (("as it is", recipe), ("free scales", free), ("centred", recipe)):
            model = convergence.convert(convergence.build("finetune", 0).eval(), config)
            if name == "centred":
                centre_inputs(model)
            rounded = model(tokens).logits.flatten(0, 1).log_softmax(-1)
            kl = F.kl_div(rounded, exact, reduction="batchmean", log_target=True)
            print(f"{share}% in float32, {name}: KL {kl:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", type=load_recipe)
    parser.add_argument("--shares", nargs="+", type=int, default=[0, 10, 30, 50])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--leads", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("runs/tuned"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.leads:
        return compare_leads(args.recipe)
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
