"""The cross-entropy's kernels agree with float64, and build to what a fast kernel needs."""

import re

import pytest
import torch
import torch.nn.functional as F

from fp8dist.kernels import loss
from fp8dist.kernels.loss import Squash
from tests.kernels.interpreter import on_triton

CASES = [
    ((3, 4200), torch.bfloat16, Squash()),
    ((37, 50), torch.float32, Squash(0.25)),
    ((5, 300), torch.float16, Squash(1 / 3, cap=3.0)),
    ((2, 1), torch.float32, Squash(-2.0, cap=-1.0)),
]


def check_against_float64(device):
    for (rows, cols), dtype, squash in CASES:
        logits = (4 * torch.randn(rows, cols + 3)).to(device, dtype)[:, 3:]
        targets, factors = torch.randint(cols, (rows,), device=device), torch.rand(rows).to(device)
        targets[0], factors[1] = cols - 1, 0
        x = logits.double().requires_grad_()
        z = x * squash.scale if squash.cap is None else squash.cap * (x * squash.scale).tanh()
        losses = F.cross_entropy(z, targets, reduction="none")
        (wanted,) = torch.autograd.grad(losses, x, factors.double())

        totals, picked = loss.statistics(logits, targets, squash)
        torch.testing.assert_close((totals - picked).double(), losses, rtol=0, atol=1e-5)
        grad = loss.gradient(logits, targets, totals, factors, squash)
        torch.testing.assert_close(grad.double(), wanted, rtol=torch.finfo(dtype).eps, atol=2e-6)
        assert loss.gradient(logits, targets, totals, factors, squash, in_place=True) is logits
        assert torch.equal(logits, grad)


def check_special_values(device):
    logits = torch.randn(6, 4200, device=device)
    logits[0, 7], logits[1, 4100] = torch.nan, torch.inf
    logits[2, :4096] = logits[3] = -torch.inf  # as where a model masks a part of its vocabulary
    targets = torch.tensor([0, 0, 4199, 0, -100, 4200], device=device)
    totals, picked = loss.statistics(logits, targets, Squash())
    assert not totals[:2].isfinite().any()
    torch.testing.assert_close(totals[2:], logits[2:].logsumexp(1))
    assert picked[2:].tolist() == [logits[2, -1].item(), *[-torch.inf] * 3]
    grad = loss.gradient(logits, targets, totals, torch.ones_like(totals), Squash())
    assert grad.isfinite().all(1).tolist() == [False, False, True, False, True, True]


def test_the_reference():
    check_against_float64("cpu")
    check_special_values("cpu")


@on_triton
def test_the_kernels(device):
    check_against_float64(device)
    check_special_values(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_products_add_up_in_float32(device):
    a, b = torch.randint(3, (2, 40, 32, 48), device=device).bfloat16()  # each product is exact
    for dtype in (torch.bfloat16, torch.float32):
        total = None
        for x, y in zip(a.to(dtype), b.to(dtype), strict=True):
            total = loss.add_product(total, x.t(), y)
        assert torch.equal(total, (a.double().mT @ b.double()).sum(0).float())


@pytest.mark.parametrize(
    "gpu",
    [
        "sm_90",
        *(pytest.param(g, marks=pytest.mark.exhaustive) for g in ("sm_89", "sm_100", "gfx942")),
    ],
)
def test_they_build_and_move_vectors_without_spills(gpu):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    logits = torch.empty(2048, 128256, dtype=torch.bfloat16, device="meta")
    targets, squash = logits.new_empty(2048, dtype=torch.int64), Squash(1 / 30, 30.0)
    with builds.building_for(gpu) as built:
        totals, _ = loss.statistics(logits, targets, squash)
        loss.gradient(logits, targets, totals, totals, squash, in_place=True)
    assert [kernel.name for kernel in built] == ["loss_statistics", "loss_gradient"]
    for kernel in built if gpu.startswith("sm") else ():
        used = builds.resources(kernel)
        assert (used["STACK"], used["REG"] <= 64) == (0, True), used
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
