"""The weighted sum of experts' outputs agrees with float64, and builds well."""

import re

import pytest
import torch

from fp8dist.kernels import combine
from tests.kernels.interpreter import on_triton


def check_against_float64(device):
    for tokens, choices, cols, dtype, of_weights in [
        (37, 3, 70, torch.bfloat16, torch.float32),
        (3, 2, 2100, torch.float16, torch.float16),
        (5, 1, 128, torch.float32, torch.float32),
    ]:
        count = tokens * choices - 2
        index = (torch.randperm(count + 2) - 2).clamp_min(-1).view(tokens, choices).to(device)
        rows, grad = (torch.randn(cols, n).to(device, dtype).t() for n in (count, tokens))
        weights = torch.rand(tokens, choices).to(device, of_weights)
        inputs = [x.double().requires_grad_() for x in (rows, weights)]
        y = (inputs[0][index] * (inputs[1] * (index >= 0))[..., None]).sum(1)
        wanted = [y, *torch.autograd.grad(y, inputs, grad.double())]
        got = [combine.combine(rows, index, weights, dtype)]
        got += combine.combine_backward(grad, rows, index, weights)
        assert [x.dtype for x in got] == [dtype, dtype, of_weights]
        for x, exact in zip(got, wanted, strict=True):
            torch.testing.assert_close(x.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=2e-5)


def test_the_reference():
    check_against_float64("cpu")


@on_triton
def test_the_kernels(device):
    check_against_float64(device)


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

    rows = torch.empty(8 * 4096, 7168, dtype=torch.bfloat16, device="meta")
    index, weights = (
        rows.new_empty(4096, 8, dtype=dtype) for dtype in (torch.int64, torch.float32)
    )
    with builds.building_for(gpu) as built:
        combine.combine_backward(
            combine.combine(rows, index, weights, rows.dtype), rows, index, weights
        )
    assert [kernel.name for kernel in built] == ["combine", "combine_backward"]
    for kernel in built if gpu.startswith("sm") else ():
        used = builds.resources(kernel)
        assert (used["STACK"], used["REG"] <= 128) == (0, True), used
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
        assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
