"""Launches and bytes moved by one layer's step on a GPU, outside its matmuls, for each recipe.

It runs the real layer and launchers on meta tensors, so it needs Triton but no GPU:

    python -m benchmarks.kernels [--list]
"""

import argparse
import contextlib
import dataclasses
import math
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks.phantom.values import PlainOps
from benchmarks.swiglu import SwiGLU
from fp8dist import (
    Float8Linear,
    compat,
    convert_to_float8_training,
    sync_float8_amax_and_scale_history,
)
from fp8dist.config import SECOND_CASTS, named_recipe, recipe_names
from fp8dist.kernels import backend
from fp8dist.kernels.tiles import zeros
from fp8dist.kernels.tiles.launch import Launch


class Block(nn.Module):
    """The seven layers of a block of Llama 3 8B, joined as its attention and its MLP join them."""

    def __init__(self):
        super().__init__()
        sizes = (4096, 1024, 1024, 4096)
        self.q, self.k, self.v, self.o = (nn.Linear(4096, size, bias=False) for size in sizes)
        self.mlp = SwiGLU(4096, 14336)

    def forward(self, x):
        attended = self.q(x) * (self.k(x) * self.v(x)).repeat(1, 4)
        return self.mlp(x + self.o(attended))


def size_of(*trees):
    tensors = {x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)}
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)  # if it is expanded


@contextlib.contextmanager
def recording():
    """Yields a list that gets the name and bytes of each launch, Triton's and PyTorch's."""
    launches = []

    def launch(self, *tensors):
        launches.append((self.kernel.fn.__name__, size_of(tensors)))

    class Recorder(PlainOps):
        def run(self, op, args, kwargs):
            out = op(*args, **kwargs)
            if op._opname not in ("mm", "_scaled_mm", "_scaled_mm_v2"):
                read = () if op._opname == "new_zeros" else args
                launches.append((str(op.overloadpacket), size_of(read, out)))
            return out

    with (
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(Launch, "__call__", launch),
        # Or the clearing of a buffer would hide from the recorder, as it does from checkpointing.
        mock.patch.object(compat, "count_dispatch_modes", return_value=0),
        mock.patch.object(compat, "is_intercepted", return_value=False),  # or a custom op would
        mock.patch.object(zeros, "_spares", {}),  # no kernel runs to clear these
        Recorder(),
    ):
        yield launches


def measure(recipe, tokens, ins, outs):
    options = {"device": "meta", "dtype": torch.bfloat16}
    layer = Float8Linear(ins, outs, bias=False, config=recipe, **options)
    x = torch.empty(tokens, ins, requires_grad=True, **options)
    grad = torch.empty(tokens, outs, **options)
    return second_step(layer, lambda: torch.autograd.grad(layer(x), [x, layer.weight], grad))


def measure_block(recipe, tokens=8192):
    """The launches that float8 adds to a block of Llama 3 8B, Triton's and PyTorch's."""
    counts = []
    for converted in (True, False):
        with torch.device("meta"):
            block = Block().bfloat16()
            x = torch.empty(tokens, 4096, dtype=torch.bfloat16, requires_grad=True)
        if converted:
            config = dataclasses.replace(named_recipe(recipe), high_precision_tail=0)
            convert_to_float8_training(block, config=config)

        def step(block=block, x=x):
            torch.autograd.grad(block(x), [x, *block.parameters()], x)

        counts.append(Counter(name for name, _ in second_step(block, step)))
    return counts[0] - counts[1]


def second_step(model, step):
    """Delayed scaling's first step is dynamic, and a first amax has no cleared buffer yet."""
    with recording() as launches:
        step()
        sync_float8_amax_and_scale_history(model)
        launches.clear()
        step()
    return launches


def least(recipe, tokens, ins, outs):
    """The launches and bytes that no kernels could do without, not counting float8's scales.

    Each bf16 tensor is read once and each copy is written once. A dynamic scale that spans all
    rows needs a second pass, which reads float8 where the recipe requantizes.
    """
    config, launches, moved = named_recipe(recipe), 0, 0
    elements = {"input": tokens * ins, "weight": outs * ins, "grad_output": tokens * outs}
    for tensor, second in SECOND_CASTS.items():
        casts = (getattr(config._casts, name) for name in (tensor, second))
        formats = [cast.format for cast in casts if cast is not None]
        twice = any((f.outer_block or f.block)[0] is None and not f.observe for f in formats)
        written = sum(0.5 + 1 / math.prod(f.block) if f.outer_block else 1 for f in formats)
        from_bytes = config.requantize_for_backward and tensor != "grad_output"
        launches += 1 + twice
        moved += elements[tensor] * (2 + written + twice * (1 if from_bytes else 2))
    return launches, moved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=3, default=[16384, 4096, 14336])
    parser.add_argument("--list", action="store_true", help="name each launch")
    args = parser.parse_args()
    print("{} tokens, {}→{}, bf16, forward and backward\n".format(*args.sizes))
    print("| recipe | Triton launches | other launches | least launches | MB | least MB | ratio |")
    print("|---|---|---|---|---|---|---|")
    for recipe in recipe_names():
        launches = measure(recipe, *args.sizes)
        others = sum(name.startswith("aten.") for name, _ in launches)
        moved = sum(size for _, size in launches)
        fewest, floor = least(recipe, *args.sizes)
        print(
            f"| `{recipe}` | {len(launches) - others} | {others} | {fewest} "
            f"| {moved / 1e6:.0f} | {floor / 1e6:.0f} | {moved / floor:.2f} |"
        )
        if args.list:
            print(*(f"    {name:<24}{size / 1e6:8.1f} MB" for name, size in launches), sep="\n")
    print("\nWhat float8 adds to a block of Llama 3 8B with 8192 tokens\n")
    print("| recipe | Triton launches | other launches |\n|---|---|---|")
    for recipe in recipe_names():
        added = measure_block(recipe)
        others = sum(count for name, count in added.items() if name.startswith("aten."))
        print(f"| `{recipe}` | {added.total() - others} | {others} |")
        if args.list:
            print(*(f"    {name:<24}{count:4}" for name, count in added.items()), sep="\n")


if __name__ == "__main__":
    main()
