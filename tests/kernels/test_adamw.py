"""The optimizer's kernel gives the reference's bits, and builds to what a fast one needs."""

import math
import re
from unittest import mock

import pytest
import torch

from fp8dist.kernels import adamw, backend
from fp8dist.kernels.adamw import Coefficients, Moments, ShardBounds
from tests.kernels.cases import assert_same
from tests.kernels.interpreter import on_triton


def zeros(shard, device):
    *rows, columns = shard.shape
    scales = math.ceil((shard.global_shape[2] if shard.straddles else columns) / 32)
    widths = (columns, scales) * 2
    return Moments(*(torch.zeros(*rows, n, dtype=torch.uint8, device=device) for n in widths))


def steps(shard, device):
    generator = torch.Generator().manual_seed(0)
    weight, moments = torch.randn(shard.shape, generator=generator).to(device), zeros(shard, device)
    sizes = (8 * torch.randn(shard.shape, generator=generator)).exp()
    sizes[0, :4] *= torch.tensor([0, 1e-25, 1e-42, 1e20])[:, None]
    for step in range(1, 4):
        grad = torch.randn(shard.shape, generator=generator) * sizes
        grad[-1, -1, 0], grad[-1, -2, -1] = (math.inf, math.nan) if step == 2 else (0, 0)
        coefficients = Coefficients.of(step, 0.1, (0.9, 0.999), 1e-8, 0.1)
        # Another rank has larger values in some blocks.
        adamw.step(weight, grad.to(device), moments, shard, coefficients, lambda s: s.clamp(120))
    return weight, *moments


@on_triton
def test_the_kernel_gives_the_bits_of_the_reference(device):
    for shard in [
        ShardBounds((1, 40, 64), (0, 0, 0), (1, 40, 64), False),
        ShardBounds((3, 7, 45), (250, 9, 64), (256, 2**18, 109), False),  # the index passes 2**32
        ShardBounds((1, 9, 50), (0, 9, 50), (1, 18, 150), True),
    ]:
        with mock.patch.object(adamw.reference, "run_pass", None):
            found = steps(shard, device)
        with mock.patch.object(backend, "uses_triton", return_value=False):
            expected = steps(shard, "cpu")
        assert_same(found[0], expected[0])
        assert all(map(torch.equal, (x.cpu() for x in found[1:]), expected[1:]))


def test_rounding_picks_a_neighbour_and_is_right_on_average():
    values = torch.tensor([0, 448, 447.9, -1.03, 2.0**-6 * 0.999, 2.0**-9 * 2.25, -(2.0**-12)])
    noise = torch.arange(2**16, dtype=torch.int32)[:, None]
    codes = adamw.reference._round(values.expand(2**16, -1).contiguous(), noise)
    rounded = codes.to(torch.uint8).view(torch.float8_e4m3fn).double()
    torch.testing.assert_close(rounded.mean(0), values.double(), rtol=2e-5, atol=0)
    assert (codes.amax(0) - codes.amin(0)).max() == 1


def build(gpu, straddles=False):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    columns = 360 if straddles else 4096
    shard = ShardBounds((1, 512, columns), (0, 512, columns), (1, 4096, 8 * columns), straddles)
    weight, numbers = torch.empty(shard.shape, device="meta"), Coefficients.of(1, 1, (0, 0), 1, 1)
    with builds.building_for(gpu) as built:
        adamw.step(weight, weight, zeros(shard, "meta"), shard, numbers, lambda scales: scales)
    assert len(built) == 1 + straddles
    return built


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("gpu", ["sm_90", exhaustive("sm_89"), exhaustive("sm_100")])
def test_nvidia_rounds_as_the_reference_and_moves_vectors_without_spills(gpu):
    (kernel,) = build(gpu)
    from tests.kernels import builds

    ptx = kernel.asm["ptx"]
    assert not re.search(r"\.ftz|\.approx|fma\.rn|div\.full", ptx)
    assert builds.resources(kernel)["STACK"] == 0
    # Only the two scales of a block may move as single bytes.
    assert len(re.findall(r"(ld|st)\.global\.[bu](8|16)", ptx)) <= 4
    assert re.search(r"ld\.global\.v4\.b32", ptx)
    assert re.search(r"st\.global\.v4\.b32", ptx)


@pytest.mark.exhaustive
@pytest.mark.parametrize("straddles", [False, True])
def test_mi300_builds_both_passes_without_spills(straddles):
    for kernel in build("gfx942", straddles):
        assert re.search(r"\.vgpr_spill_count:\s+0", kernel.asm["amdgcn"])
