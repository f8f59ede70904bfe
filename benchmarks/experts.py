"""The launches of one expert layer's forward and backward on an H100, for 8 and for 128 experts.

It runs the real layer on meta tensors, so it needs Triton but no GPU:

    python -m benchmarks.experts [--list]
"""

import argparse
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.kernels import second_step
from fp8dist import convert_to_float8_training
from fp8dist.config import recipe_names
from fp8dist.kernels import hardware

H100 = hardware.nvidia_support((9, 0), (12, 9))
NATIVE_MATMULS = ("aten._scaled_grouped_mm", "aten._grouped_mm")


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


def count_launches(recipe, sizes, support=H100):
    """By name. Each of PyTorch's ops counts as one, although a sort takes several."""
    with torch.device("meta"):
        layer = Layer(sizes)
        x = torch.empty(sizes.tokens, sizes.width, dtype=torch.bfloat16, requires_grad=True)
    if recipe is not None:
        convert_to_float8_training(layer, config=recipe, experts=True)

    def step():
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x)

    with mock.patch.object(hardware, "support", return_value=support):
        return Counter(name for name, _ in second_step(layer, step))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--list", action="store_true", help="name each launch")
    args = parser.parse_args()
    print("| recipe | experts | native matmuls | Triton matmuls | other Triton | other PyTorch |")
    print("|---|---|---|---|---|---|")
    for recipe in (None, *recipe_names()):
        for experts in (8, 128):
            counts = count_launches(recipe, Sizes(experts=experts))
            native = sum(counts[name] for name in NATIVE_MATMULS)
            pytorchs = sum(n for name, n in counts.items() if name.startswith("aten."))
            tritons = counts.total() - pytorchs - counts["matmul"]
            figures = native, counts["matmul"], tritons, pytorchs - native
            print(
                f"| {f'`{recipe}`' if recipe else 'bf16'}", experts, *figures, sep=" | ", end=" |\n"
            )
        if args.list:
            print(*(f"    {name:<28}{count:4}" for name, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
