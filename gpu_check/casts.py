"""Bandwidth of the casts on a large tensor, as a share of the device's copy. The target is 85%.

python -m gpu_check.casts
"""

import argparse
import functools

import torch

from benchmarks.kernels import recording
from fp8dist import kernels
from fp8dist.config import SECOND_CASTS, named_recipe
from fp8dist.diagnostics.bench import time_in_turns
from fp8dist.diagnostics.device import device_name, find_device
from gpu_check.turns import building, timing

RECIPES = ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8", "nvfp4")


def cases(recipe, x):
    """The kinds of call that a layer makes, by name."""
    config = named_recipe(recipe)
    first, second = config._casts.input, config._casts.input_for_grad_weight
    if first.format.observe:
        amax = kernels.amax(x, first.format.block, (0, 0))
        first, second = first._replace(amax=amax), second._replace(amax=amax)
    yield "one way", functools.partial(kernels.quantize, x, [first])
    yield "both ways", functools.partial(kernels.quantize, x, [first, second])
    if config.requantize_for_backward:
        (kept,) = kernels.quantize(x, [first])
        yield "requantize", functools.partial(kernels.quantize, kept, [second])
    if first.format.outer_block is not None:  # its gradients and weights have casts of their own
        for name in ("grad_output", "weight"):
            pair = [getattr(config._casts, each) for each in (name, SECOND_CASTS[name])]
            yield f"{name} both ways", functools.partial(kernels.quantize, x, pair)


def measure(recipe, shape, device):
    device = find_device(device)
    with building():
        x = torch.randn(shape, dtype=torch.bfloat16, device=device)
        casts = {f"{recipe}, {name}": cast for name, cast in cases(recipe, x)}
    print_bandwidths(casts, x)


def print_bandwidths(calls, x):
    """Of each call's kernels, beside that of a copy of `x`."""
    with building():
        for call in calls.values():
            call()
    with timing():
        copy = functools.partial(torch.empty_like(x).copy_, x)
        for name, call in calls.items():
            with recording() as launches:
                call()
            seconds = time_in_turns({"copy": copy, "call": call}, x.device)
            rate = sum(size for _, size in launches) / seconds["call"]
            share = rate / (2 * x.nbytes / seconds["copy"])
            figures = f"{seconds['call'] * 1e3:.3f} ms, {rate / 1e9:.0f} GB/s"
            print(f"{name}: {figures}, {share:.0%} of a copy")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=[32768, 14336])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    print(f"{device_name(find_device(args.device))}, {tuple(args.shape)} in bf16\n")
    for recipe in RECIPES:
        measure(recipe, args.shape, args.device)


if __name__ == "__main__":
    main()
