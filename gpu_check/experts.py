"""An expert layer's eager forward and backward, beside bf16's grouped matmul. The target is 1.4.

python -m gpu_check.experts
"""

import argparse
import copy

import torch

from benchmarks.experts import Layer, Sizes
from fp8dist import convert_to_float8_training
from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics.bench import time_in_turns, training_step
from fp8dist.diagnostics.device import device_name, find_device, grouped_path, quiet_emulation
from gpu_check.turns import building, timing


def measure(recipe, sizes, device):
    sizes, device = Sizes(*sizes), find_device(device)
    with building(), quiet_emulation():
        with device:
            plain = Layer(sizes)
            x, grad = torch.randn(2, sizes.tokens, sizes.width, dtype=torch.bfloat16)
        ours = convert_to_float8_training(copy.deepcopy(plain), config=recipe, experts=True)
        x.requires_grad_()
        steps = {"ours": training_step(ours, x, grad), "bf16": training_step(plain, x, grad)}
    with timing():
        seconds = time_in_turns(steps, device)
    speed = f"{seconds['ours'] * 1e3:.2f} ms, {seconds['bf16'] / seconds['ours']:.2f} times"
    print(f"{recipe} ({grouped_path(named_recipe(recipe), device)}): {speed} bf16's grouped matmul")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=5, default=Sizes(), metavar=Sizes._fields)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    print(f"{device_name(find_device(args.device))}, {Sizes(*args.sizes)}\n")
    for recipe in recipe_names():
        measure(recipe, args.sizes, args.device)


if __name__ == "__main__":
    main()
