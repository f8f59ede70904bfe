"""An expert module of a user's own, and its twin made of one linear layer for each matrix."""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

from fp8dist import convert_to_float8_training
from fp8dist.config import load_recipe


class Experts(nn.Module):
    def __init__(self, count=4, width=40, hidden=136, *, gate=True, bias=False, transposed=False):
        super().__init__()
        self.has_gate, self.has_bias, self.is_transposed = gate, bias, transposed
        self.first = "gate_up_proj" if gate else "up_proj"
        for name, outs, ins in (
            (self.first, hidden * (1 + gate), width),
            ("down_proj", width, hidden),
        ):
            # Magnitudes differ by expert, so that a scale which crosses two of them shows.
            weight = torch.randn(count, outs, ins) * (1 + torch.arange(count))[:, None, None] / ins
            setattr(self, name, nn.Parameter(weight.mT.contiguous() if transposed else weight))
            if bias:
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(count, outs)))

    def act_fn(self, hidden):
        return hidden.relu() + 0.5  # not 0 for the rows that pad a group

    def _apply_gate(self, hidden):
        return hidden[:, ::2].relu() * hidden[:, 1::2]

    def forward(self, x, choices, weights):
        raise AssertionError("the conversion replaces this")


class Linears(nn.Module):
    """Runs each expert on its own tokens, in their order."""

    def __init__(self, experts):
        super().__init__()
        self.stacks, self.biases = nn.ModuleDict(), nn.ParameterDict()
        self.transposed = experts.is_transposed
        self.activate = experts._apply_gate if experts.has_gate else experts.act_fn
        for name in (experts.first, "down_proj"):
            self.stacks[name] = nn.ModuleList()
            for weight in getattr(experts, name).detach():
                layer = nn.Linear(1, 1, bias=False)
                layer.weight = nn.Parameter((weight.t() if self.transposed else weight).clone())
                self.stacks[name].append(layer)
            if experts.has_bias:
                self.biases[name] = nn.Parameter(getattr(experts, f"{name}_bias").detach().clone())

    def forward(self, x, choices, weights):
        out = x.new_zeros(*choices.shape, x.shape[1])
        for expert in range(len(self.stacks["down_proj"])):
            tokens, slots = (choices == expert).nonzero(as_tuple=True)
            rows = x[tokens]
            for name, stack in self.stacks.items():
                rows = stack[expert](rows) + (self.biases[name][expert] if self.biases else 0)
                rows = rows if name == "down_proj" else self.activate(rows)
            out = out.index_put((tokens, slots), rows)
        return (out * weights[..., None]).sum(1)

    def gradients(self):
        """Under the names, and in the shapes, of the expert module's parameters."""
        found = {f"{name}_bias": bias.grad for name, bias in self.biases.items()}
        for name, stack in self.stacks.items():
            stacked = torch.stack([layer.weight.grad for layer in stack])
            found[name] = stacked.mT if self.transposed else stacked
        return found


def float8(module, recipe, **changes):
    config = dataclasses.replace(load_recipe(recipe), **changes)
    return convert_to_float8_training(copy.deepcopy(module), config=config, experts=True)


def routed(tokens, count=4, width=40, k=2, seed=0):
    """Tokens of unlike magnitudes, their choices and weights, and a gradient for the output."""
    generator = torch.Generator().manual_seed(seed)
    x, grad = torch.randn(2, tokens, width, generator=generator)
    scores = torch.randn(tokens, count, generator=generator) + torch.arange(count) / 2
    weights, choices = F.softmax(scores, 1).topk(k)
    return x * (1 + choices[:, :1]), choices, weights, grad


def expert_step(module, x, choices, weights, grad):
    """The output, and the gradients of the tokens and of the routing weights."""
    module.zero_grad()
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = module(x, choices, weights)
    y.backward(grad)
    return [y.detach(), x.grad, weights.grad]
