"""Bandwidth of the casts on a large tensor, as a share of the device's copy. The target is 85%.

python -m benchmarks.gpu_casts
"""

import argparse
import functools

import torch

from benchmarks.kernels import recording
from fp8dist import kernels
from fp8dist.config import named_recipe
from fp8dist.diagnostics.bench import time_in_turns
from fp8dist.diagnostics.device import device_name, find_device


def cases(x):
    """The kinds of call that a layer makes, by name."""
    for recipe in ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"):
        config = named_recipe(recipe)
        first, second = config._casts.input, config._casts.input_for_grad_weight
        if first.format.observe:
            amax = kernels.amax(x, first.format.block, (0, 0))
            first, second = first._replace(amax=amax), second._replace(amax=amax)
        yield f"{recipe}, one way", x, [first]
        yield f"{recipe}, both ways", x, [first, second]
        if config.requantize_for_backward:
            yield f"{recipe}, requantize", kernels.quantize(x, [first])[0], [second]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=[32768, 14336])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    device = find_device(args.device)
    x = torch.randn(args.shape, dtype=torch.bfloat16, device=device)
    copy = functools.partial(torch.empty_like(x).copy_, x)
    print(f"{device_name(device)}, {tuple(x.shape)} in bf16\n")
    print("| cast | ms | GB/s | share of copy |\n|---|---|---|---|")
    for name, source, targets in cases(x):
        cast = functools.partial(kernels.quantize, source, targets)
        with recording() as launches:
            cast()
        seconds = time_in_turns({"copy": copy, "cast": cast}, device)
        rate = sum(size for _, size in launches) / seconds["cast"]
        share = rate / (2 * x.nbytes / seconds["copy"])
        print(f"| {name} | {seconds['cast'] * 1e3:.3f} | {rate / 1e9:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
