"""The launches of one expert layer's forward and backward on a phantom GPU, for 8 and 128 experts.

    python -m benchmarks.experts [--sm 90]

It needs the environment of `make test-cuda`, and no GPU. See docs/phantom.md.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.phantom import device, process
from benchmarks.phantom.values import Values
from benchmarks.recipes import for_all_layers
from fp8dist import convert_to_float8_training
from fp8dist.config import recipe_names


class Sizes(NamedTuple):
    """By default, one rank's share of a layer of DeepSeek-V3's widths."""

    tokens: int = 16384
    experts: int = 8
    choices: int = 2
    width: int = 7168
    hidden: int = 2048


class Experts(nn.Module):
    """SwiGLU experts on PyTorch's grouped matmul, with the interface that the conversion knows."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, count, width, hidden):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(count, 2 * hidden, width) * width**-0.5)
        self.down_proj = nn.Parameter(torch.randn(count, width, hidden) * hidden**-0.5)

    def forward(self, x, choices, weights):
        experts, order = choices.flatten().sort()
        every = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        hidden = torch._grouped_mm(x[order // choices.shape[1]], self.gate_up_proj.mT, ends)
        y = torch._grouped_mm(self._apply_gate(hidden), self.down_proj.mT, ends)
        y = torch.empty_like(y).index_copy_(0, order, y)
        return (y.unflatten(0, choices.shape) * weights[..., None]).sum(1)

    def _apply_gate(self, hidden):
        gate, up = hidden.chunk(2, dim=-1)
        return F.silu(gate) * up


class Layer(nn.Module):
    """Experts under a fixed, random routing."""

    def __init__(self, sizes):
        super().__init__()
        self.experts = Experts(sizes.experts, sizes.width, sizes.hidden).bfloat16()
        scores = torch.rand(sizes.tokens, sizes.experts, dtype=torch.bfloat16)
        self.weights, self.choices = scores.topk(sizes.choices)

    def forward(self, x):
        return self.experts(x, self.choices, self.weights)


def count_launches(recipe, sizes):
    """By the kind of kernel, and whether it is a matmul."""
    with torch.device("cuda"), Values():
        layer = Layer(sizes)
        x = torch.empty(sizes.tokens, sizes.width, dtype=torch.bfloat16, requires_grad=True)
    if recipe is not None:
        convert_to_float8_training(layer, config=for_all_layers(recipe), experts=True)
    for _ in range(2):  # a first amax has no cleared buffer yet
        with device.recording() as issued:
            torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
    return Counter((event.kind, event.name == "matmul" or event.is_cutlass) for event in issued)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sm", type=int, default=90, help="the card: 89, 90, 100 or 120")
    process.move_onto_the_phantom(parser.parse_args().sm)
    print("| recipe | experts | native matmuls | Triton matmuls | other Triton | other PyTorch |")
    print("|---|---|---|---|---|---|")
    for recipe in (None, *recipe_names()):
        for experts in (8, 128):
            counts = count_launches(recipe, Sizes(experts=experts))
            kinds = ("torch", True), ("triton", True), ("triton", False), ("torch", False)
            figures = (counts[kind] for kind in kinds)
            print(
                f"| {f'`{recipe}`' if recipe else 'bf16'}", experts, *figures, sep=" | ", end=" |\n"
            )


if __name__ == "__main__":
    main()
