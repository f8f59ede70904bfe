"""One large layer's eager forward and backward, beside bf16 and compiled torchao.

The target is 1.5 times the speed of bf16, and no less than that of compiled torchao.

    python -m benchmarks.gpu_layer
"""

import argparse
import copy
import importlib.util

import torch
from torch import nn

from fp8dist import convert_to_float8_training
from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics.bench import time_in_turns, training_step
from fp8dist.diagnostics.device import device_name, find_device, runs_natively

TORCHAO_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")


def torchao_layer(plain, recipe):
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    return float8.convert_to_float8_training(copy.deepcopy(plain), config=config)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=3, default=[16384, 4096, 14336])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    (tokens, ins, outs), device = args.sizes, find_device(args.device)
    options = {"device": device, "dtype": torch.bfloat16}
    plain = nn.Sequential(nn.Linear(ins, outs, bias=False, **options))
    x = torch.randn(tokens, ins, requires_grad=True, **options)
    grad = torch.randn(tokens, outs, **options)
    has_torchao = importlib.util.find_spec("torchao") is not None

    print(f"{device_name(device)}, {tokens} tokens, {ins}→{outs}")
    print("" if has_torchao else "torchao is not installed, so its column is empty.\n")
    print("| recipe | ms | speed-up over bf16 | over compiled torchao |\n|---|---|---|---|")
    for recipe in recipe_names():
        if not runs_natively(named_recipe(recipe), device):
            print(f"| `{recipe}` | emulated here | | |")
            continue
        ours = convert_to_float8_training(copy.deepcopy(plain), config=recipe)
        steps = {"bf16": training_step(plain, x, grad), "ours": training_step(ours, x, grad)}
        if has_torchao and recipe in TORCHAO_RECIPES:
            steps["torchao"] = training_step(torchao_layer(plain, recipe), x, grad, compile=True)
        seconds = time_in_turns(steps, device)
        ratios = {name: f"{time / seconds['ours']:.2f}" for name, time in seconds.items()}
        ms = seconds["ours"] * 1e3
        print(f"| `{recipe}` | {ms:.2f} | {ratios['bf16']} | {ratios.get('torchao', '')} |")


if __name__ == "__main__":
    main()
