"""A block for the tests of fused producers, and how they compare results."""

import copy

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fp8dist import CastConfig, Float8LinearConfig, ScalingType, convert_to_float8_training


class MLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down, self.act = nn.Linear(hidden, width, False), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class JoinedMLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.both, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(nn.functional.gelu(gate, approximate="tanh") * up)


class Block(nn.Module):
    """The first norm has two readers, and its output joins the residual stream too."""

    def __init__(self, width=64, hidden=256, *, joined=False):
        super().__init__()
        self.norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width)
        self.q, self.k = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.mlp = (JoinedMLP if joined else MLP)(width, hidden)
        for norm in (self.norm, self.mlp_norm):
            nn.init.normal_(norm.weight, 1, 0.3)
            norm.weight.data[0] = 0

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.q(normed) + self.k(normed) + normed
        return x + self.mlp(self.mlp_norm(x))


def fused(model, recipe="rowwise"):
    return convert_to_float8_training(copy.deepcopy(model), config=recipe, fuse=True, experts=True)


def exact_recipe():
    """Casts nothing, so that a fused module's own error shows."""
    off = CastConfig(ScalingType.DISABLED)
    return Float8LinearConfig(off, None, off, None, off, None)


def gradients(model, x):
    """The output `y` and all gradients of one step, as whole tensors."""
    model.zero_grad()
    x = x.clone().requires_grad_(x.is_floating_point())
    y = model(x)
    y = getattr(y, "logits", y)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))
    found = {"y": y.detach(), "x": x.grad, **{name: p.grad for name, p in model.named_parameters()}}
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in found.items()
        if value is not None
    }


def snr(got, wanted):
    noise = (got.double() - wanted.double()).square().sum()
    return torch.inf if noise == 0 else 10 * torch.log10(wanted.double().square().sum() / noise)


def assert_near(got, wanted, *, decibels):
    assert got.keys() == wanted.keys()
    ratios = {name: float(snr(got[name], wanted[name])) for name in wanted}
    assert all(ratio > decibels for ratio in ratios.values()), ratios


def kept_bytes(model, x):
    """What autograd saves for each further batch like `x`."""
    return saved_bytes(model, torch.cat([x, x])) - saved_bytes(model, x)


def saved_bytes(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = model(x.clone().requires_grad_(x.is_floating_point()))
    saved += getattr(getattr(y, "grad_fn", None), "_tensors_no_vc_check", [])
    weights = {getattr(p, "_local_tensor", p).untyped_storage() for p in model.parameters()}
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in saved} - weights)
