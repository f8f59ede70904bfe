"""One large layer's eager forward and backward, beside bf16 and compiled torchao.

The target is 1.5 times the speed of bf16, and no less than that of compiled torchao.

    python -m gpu_check.layer
"""

import argparse
import copy
import dataclasses
import importlib.util

import torch
from torch import nn

from fp8dist import convert_to_float8_training
from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics.bench import time_in_turns, training_step
from fp8dist.diagnostics.device import device_name, find_device, matmul_path
from gpu_check.turns import building, timing

TORCHAO_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")


def torchao_layer(plain, recipe, device):
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=device.type == "cpu")
    return float8.convert_to_float8_training(copy.deepcopy(plain), config=config)


def measure(recipe, sizes, device, compile=True):
    """Prints each comparison as it ends, so that a compiler's failure loses no earlier one."""
    (tokens, ins, outs), device = sizes, find_device(device)
    options = {"device": device, "dtype": torch.bfloat16}
    path = matmul_path(named_recipe(recipe), device)
    with building():
        plain = nn.Sequential(nn.Linear(ins, outs, bias=False, **options))
        x = torch.randn(tokens, ins, requires_grad=True, **options)
        grad = torch.randn(tokens, outs, **options)
        ours = convert_to_float8_training(copy.deepcopy(plain), config=recipe)
        eager = training_step(ours, x, grad)
        eager()  # delayed scaling's second step has kernels of its own

    def compare(name, module, *, compile):
        with building():
            other = training_step(module, x, grad, compile=compile)
        with timing():
            seconds = time_in_turns({"ours": eager, "other": other}, device)
        speed = f"{seconds['ours'] * 1e3:.2f} ms, {seconds['other'] / seconds['ours']:.2f} times"
        print(f"{recipe} ({path}), eager: {speed} {name}")

    compare("bf16", plain, compile=False)
    if compile and recipe in TORCHAO_RECIPES:
        if importlib.util.find_spec("torchao"):
            compare("compiled torchao", torchao_layer(plain, recipe, device), compile=True)
        else:
            print("Python lacks torchao, so that comparison is left out.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=3, default=[16384, 4096, 14336])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    tokens, ins, outs = args.sizes
    print(f"{device_name(find_device(args.device))}, {tokens} tokens, {ins}→{outs}\n")
    for recipe in recipe_names():
        measure(recipe, args.sizes, args.device)


if __name__ == "__main__":
    main()
