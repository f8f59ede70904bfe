"""The rotary embedding's kernel, alone and within the norm's."""

import re

import pytest
import torch

from fp8dist.kernels import hardware, producers, rope
from fp8dist.kernels.producers import Around, Norm, Wanted
from fp8dist.kernels.rope import Rotation
from tests.kernels.cases import dtypes
from tests.kernels.interpreter import on_triton
from tests.kernels.test_producers import norm_backward

# Sequences, positions, heads, a head's width, the columns that turn, and whether neighbours pair.
CASES = [(2, 7, 3, 128, 128, False), (1, 5, 9, 80, 20, False), (3, 4, 1, 200, 192, True)]


def sample(case, device, dtype):
    sequences, positions, heads, cols, width, neighbours = case
    x = torch.randn(sequences * positions * heads, cols + 8).to(device, dtype)[:, 8:]
    return x, Rotation(*torch.randn(2, positions, width).to(device, dtype), heads, neighbours)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_multiplies_complex_numbers(case):
    _, positions, heads, _, width, neighbours = case
    x, rotation = sample(case, "cpu", torch.float32)
    pairs = torch.arange(width).view(-1, 2).t() if neighbours else torch.arange(width).view(2, -1)
    angles, cos, sin = torch.rand(positions, width // 2) * 7, *rotation[:2]
    for columns in pairs:
        cos[:, columns], sin[:, columns] = angles.cos(), angles.sin()
    turns = torch.polar(torch.ones(()), angles).repeat_interleave(heads, 0).repeat(case[0], 1)
    turned, wanted = torch.complex(x[:, pairs[0]], x[:, pairs[1]]) * turns, x.clone()
    wanted[:, pairs[0]], wanted[:, pairs[1]] = turned.real, turned.imag
    torch.testing.assert_close(rope.rotate(x, rotation, x.dtype), wanted)


@pytest.mark.parametrize("case", CASES)
def test_the_references_backward_is_its_gradient(case):
    x, rotation = sample(case, "cpu", torch.float32)
    y, grad = rope.rotate(x.requires_grad_(), rotation, x.dtype), torch.randn(x.shape)
    (wanted,) = torch.autograd.grad(y, x, grad)
    torch.testing.assert_close(rope.rotate(grad, rotation, x.dtype, backward=True), wanted)


@on_triton
def test_the_kernel_gives_the_references_bits(device):
    """Products of 16-bit values are exact in float32, so a fused multiply-add changes nothing."""
    for case, dtype in zip(CASES, (torch.bfloat16, torch.float16, torch.bfloat16), strict=True):
        x, rotation = sample(case, device, dtype)
        for out, backward in ((dtype, False), (dtype, True), (torch.float32, False)):
            got = rope.rotate(x, rotation, out, backward=backward)
            assert torch.equal(got, rope.reference.rotate(x, rotation, out, backward))


@on_triton
def test_within_the_norm_it_rounds_as_a_launch_of_its_own(device):
    kept_as = producers.kept_format(dtypes(device)[0])
    for case in CASES:
        x, rotation = sample(case, device, torch.bfloat16)
        weight, grad, norm = torch.randn_like(x[0]), torch.randn_like(x), Norm(1e-5, 1, x.dtype)
        apart, *_ = producers.rms_norm(x, weight, norm, Wanted(), kept_as)
        y, factor, kept = producers.rms_norm(x, weight, norm, Wanted(), kept_as, rotation)
        assert torch.equal(y.values, rope.rotate(apart.values, rotation, x.dtype))
        saved = kept, factor, weight, 1, x.dtype
        got = norm_backward(grad, *saved, Around(rotation=rotation))
        turned_back = rope.rotate(grad, rotation, x.dtype, backward=True)
        torch.testing.assert_close(got, norm_backward(turned_back, *saved), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("gpu", "width", "neighbours"),
    [
        ("sm_90", 128, False),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("sm_90", 256, True),
                ("sm_89", 64, False),
                ("sm_100", 128, False),
                ("gfx942", 128, False),
            ]
        ),
    ],
)
def test_they_build_and_move_vectors_without_spills(gpu, width, neighbours):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    x = torch.empty(8192 * 32, width, dtype=torch.bfloat16, device="meta")
    rotation = Rotation(x[:8192], x[:8192], 32, neighbours)
    dtype = (hardware.FNUZ_DTYPES if gpu == "gfx942" else hardware.OCP_DTYPES)[0]
    norm, kept_as = Norm(1e-5, 0, x.dtype), producers.kept_format(dtype)
    with builds.building_for(gpu) as built:
        rope.rotate(x, rotation, x.dtype)
        _, factor, kept = producers.rms_norm(x, x[0], norm, Wanted(), kept_as, rotation)
        producers.rms_norm_backward(x, kept, factor, x[0], 0, x.dtype, Around(rotation=rotation))
    assert [kernel.name for kernel in built] == ["rotate", "rms_norm", "rms_norm_backward"]
    for kernel in built if gpu.startswith("sm") else ():
        assert builds.resources(kernel)["STACK"] == 0, kernel.name
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"]), kernel.name
        assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"]), kernel.name
