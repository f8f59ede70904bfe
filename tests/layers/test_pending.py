"""A norm's backward adds up gradients for autograd, and no bit changes."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fp8dist.kernels import producers
from fp8dist.layers import pending
from tests import architectures
from tests.fusable import fused, gradients


class Block(nn.Module):
    """`extra` gives a further use of the norm's input and output."""

    def __init__(self, readers=3, extra=lambda x, normed: 0):
        super().__init__()
        self.first, self.norm, self.extra = nn.Linear(32, 32), nn.RMSNorm(32), extra
        self.names = [f"reader{at}" for at in range(readers)]
        for name in self.names:
            setattr(self, name, nn.Linear(32, 32))

    def forward(self, x):
        x = self.first(x)
        normed = self.norm(x)
        y = self.reader0(normed)
        for name in self.names[1:]:
            y = y * getattr(self, name)(normed)
        return x + (y + self.extra(x, normed))


@contextlib.contextmanager
def watching():
    """For each backward of a norm, the number of gradients that it got, and of residual ones."""
    seen, backward = [], producers.rms_norm_backward

    def watched(*args):
        seen.append((1 + len(args[-1].terms), int(args[-1].addend is not None)))
        return backward(*args)

    with mock.patch.object(producers, "rms_norm_backward", watched):
        yield seen


def by_autograd(function, *args):
    with mock.patch.object(pending, "_waits", return_value=False), watching() as seen:
        result = function(*args)
    assert set(seen) == {(1, 0)}
    return result


def assert_equal(got, wanted):
    assert all(type(x) is torch.Tensor for x in torch.utils._pytree.tree_leaves(got))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "sums"),
    [
        ("llama", [(1, 0), (2, 1), (3, 1)]),
        ("qwen3_moe", [(1, 0), (1, 1), (1, 0), (1, 0), (3, 1)]),
        ("gemma3_text", [(1, 0), (1, 0), (2, 1), (1, 0), (1, 0), (1, 0), (3, 1)]),
    ],
)
def test_families(family, sums):
    model, ids = fused(architectures.tiny(family)).bfloat16(), torch.randint(256, (2, 11))
    with watching() as seen:
        got = gradients(model, ids)
    assert seen == sums
    assert_equal(got, by_autograd(gradients, model, ids))


@pytest.mark.parametrize(
    ("readers", "extra", "sums"),
    [
        (5, lambda x, normed: 0, (3, 1)),
        (2, lambda x, normed: normed.sin(), (3, 1)),
        (2, lambda x, normed: normed.sum(), (3, 1)),  # whose gradient is expanded
        (2, lambda x, normed: x.sin() + x.float().cos().to(x.dtype), (2, 1)),
    ],
)
def test_more_readers_and_other_readers(readers, extra, sums):
    model, x = fused(Block(readers, extra)).bfloat16(), torch.randn(2, 9, 32).bfloat16()
    with watching() as seen:
        got = gradients(model, x)
    assert seen == [sums]
    assert_equal(got, by_autograd(gradients, model, x))


def test_the_models_own_code_may_hook_or_ask_for_these_gradients():
    kept = {}

    def spy(x, normed):
        if type(x) is torch.Tensor:
            kept.update(x=x, normed=normed)
        return 0

    def run():
        y, seen = model(x), []
        offset = torch.ones_like(y)
        kept["normed"].register_hook(lambda grad: seen.append(grad + offset) or grad * 2)
        kept["normed"].retain_grad()
        inner = [kept["x"], model.norm.weight]
        of_the_norm = torch.autograd.grad(kept["normed"].sum(), inner, retain_graph=True)
        (of_its_weight,) = torch.autograd.grad(y.sum(), inner[1], retain_graph=True)
        y.sum().backward()
        offset.zero_()
        return [
            *(grad.clone() for grad in (*of_the_norm, *seen)),
            of_its_weight,
            kept["normed"].grad,
        ]

    model, x = fused(Block(extra=spy)), torch.randn(9, 32)
    assert_equal(run(), by_autograd(run))


@pytest.mark.parametrize(
    "mode",
    [lambda: FlopCounterMode(display=False), lambda: torch.autograd.set_detect_anomaly(True)],
)
def test_modes_that_look_at_every_gradient(mode):
    model, x = fused(Block()), torch.randn(9, 32)
    with mode():
        got = gradients(model, x)
    assert_equal(got, by_autograd(gradients, model, x))


def test_a_frozen_gain_and_a_gain_with_a_hook():
    model, x, seen = fused(Block()), torch.randn(9, 32), []
    model.norm.weight.register_hook(seen.append)
    assert_equal(seen, [gradients(model, x)["norm.weight"]])
    model.norm.weight.requires_grad_(False)
    assert_equal(gradients(model, x), by_autograd(gradients, model, x))


@pytest.mark.parametrize("trains", [False, True])
def test_the_gain_may_be_gone_before_the_gradient_is_read(trains):
    """FSDP frees it at the input of its module, which the gradient passes without a reader."""
    kept = {}
    model = fused(Block(extra=lambda x, normed: kept.update(x=x, normed=normed) or 0))
    model.norm.weight.requires_grad_(trains)
    model(torch.randn(9, 32))
    wanted = torch.autograd.grad(kept["normed"].sum(), kept["x"], retain_graph=True)[0].clone()
    (got,) = torch.autograd.grad(kept["normed"].sum(), kept["x"])
    model.norm.weight.data.zero_()
    assert_equal(got.clone(), wanted)


@pytest.mark.gpu
def test_readers_and_a_residual_on_other_streams():
    model, side = fused(Block()).cuda(), torch.cuda.Stream()
    x = torch.randn(4096, 32, device="cuda")
    wanted = gradients(model, x)

    def on_the_side(layer):
        def forward(x, own=layer.forward):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = own(x)
            torch.cuda.current_stream().wait_stream(side)
            return y

        layer.forward = forward

    on_the_side(model.first)
    on_the_side(model.reader1)
    assert_equal(gradients(model, x), wanted)
