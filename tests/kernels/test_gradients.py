"""The reduction's two kernels give the reference's bits, and build to what a fast one needs."""

import contextlib
import math
import re
from unittest import mock

import pytest
import torch

from fp8dist.kernels import hardware, reduce
from fp8dist.kernels.reduce import Part
from tests.helpers import sampled
from tests.kernels.cases import assert_same, every_bfloat16, matrix
from tests.kernels.interpreter import on_triton

# Ragged blocks, a part of two tiles, single elements, and plain parts between and at the ends.
RAGGED = (Part(13, False), Part(4200, True), Part(1, True), Part(40, False), Part(90, True))
ALIGNED = (Part(512, True), Part(16, False), Part(4096 + 64, True))


def like(gpu):
    support = {
        "sm_80": hardware.nvidia_support((8, 0), (12, 9)),
        "gfx942": hardware.amd_support("gfx942", (6, 4)),
    }.get(gpu, hardware.nvidia_support((9, 0), (12, 9)))
    return mock.patch.object(hardware, "support", return_value=support)


def check(rows, parts, factor):
    from fp8dist.kernels.reduce import kernels

    with (
        mock.patch.object(kernels, "launch_encode", wraps=kernels.launch_encode) as encode,
        mock.patch.object(reduce.reference, "decode_sum", None),
    ):
        message, total = reduce.encode(rows, parts), torch.empty_like(rows[0])
        reduce.decode_sum(message, parts, factor, total)
    assert encode.called
    wanted, wanted_total = reduce.reference.encode(rows.cpu(), parts), total.cpu().clone()
    reduce.reference.decode_sum(wanted, parts, factor, wanted_total)
    # Devices differ in the sign of a NaN.
    both_nan = (
        (message.cpu() & 0x7F == 0x7F) & (wanted & 0x7F == 0x7F) & ~rows.isfinite().all().cpu()
    )
    assert ((message.cpu() == wanted) | both_nan).all()
    assert_same(total, wanted_total)


@on_triton
def test_layouts_dtypes_and_factors(device):
    for parts, ranks, dtype, factor in [
        (RAGGED, 3, torch.float32, 1 / 3),
        (RAGGED, 1, torch.float16, 1),
        (ALIGNED, 2, torch.bfloat16, 1 / 7),
        ((Part(3, True), Part(2, False)) * 17, 1, torch.float32, 0.5),
    ]:
        check(matrix(ranks, sum(part.length for part in parts), dtype, device), parts, factor)


def check_every_value(device):
    """Every rounding, -0, subnormal values and scales, inf and NaN."""
    every = every_bfloat16().float()
    in_range = every[(every.abs() <= 448) & ((every.abs() >= 2**-12) | (every == 0))]
    in_range = torch.cat([in_range, in_range * (1 - 2**-23), in_range * (1 + 2**-23)])
    blocks = torch.nn.functional.pad(in_range, (0, -len(in_range) % 31)).view(-1, 31)
    unscaled = torch.nn.functional.pad(blocks, (0, 1), value=448)
    extreme = torch.tensor([1e38, 1e-20, 1e-38, 1e-41, 0, math.inf, math.nan, 1])[:, None]
    extreme = torch.cat([extreme, extreme.nan_to_num(1, 1) * (torch.rand(8, 31) - 0.5)], dim=1)
    rows = torch.cat([unscaled, extreme]).view(1, -1)
    check(rows.to(device), (Part(rows.numel(), True),), 1.0)


@on_triton
def test_every_value_by_the_hardware_and_without_it(device):
    with like("gfx942"):
        check_every_value(device)
    with like("sm_90") if device == "cpu" else contextlib.nullcontext():
        check_every_value(device)


def build(gpu):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    parts = (Part(2**21, True), Part(512, False))
    rows = torch.empty(8, 2**21 + 512, device="meta")
    with like(gpu), builds.building_for(gpu) as built:
        reduce.decode_sum(reduce.encode(rows, parts), parts, 1 / 8, rows[0])
    assert [kernel.name for kernel in built] == ["encode_gradients", "decode_and_sum"]
    return built


@pytest.mark.parametrize("gpu", sampled(["sm_89", "sm_90", "sm_100"], "sm_90"))
def test_nvidia_converts_in_hardware_and_moves_vectors_without_spills(gpu):
    encode, decode = build(gpu)
    from tests.kernels import builds

    assert set(re.findall(r"cvt\.rn\.satfinite\.e4m3x2\.(\w+)", encode.asm["ptx"])) == {"f32"}
    assert "cvt.rn.f16x2.e4m3x2" in decode.asm["ptx"]
    for kernel in (encode, decode):
        ptx = kernel.asm["ptx"]
        assert ".ftz" not in ptx  # the least scales and gradients are subnormal
        assert builds.resources(kernel)["STACK"] == 0
        # A thread holds half of a block. Only its scale may move as a single byte.
        assert len(re.findall(r"(ld|st)\.global\.[bu](8|16)", ptx)) == 1
        assert re.search(r"ld\.global\.v4\.b32", ptx)
        assert re.search(r"st\.global\.v4\.b32", ptx)


def test_mi300_needs_no_fnuz_and_moves_vectors_without_spills():
    for kernel in build("gfx942"):
        code = kernel.asm["amdgcn"]
        assert not re.search(r"v_cvt\w*_[fb][pf]8", code)
        assert re.search(r"_load_dwordx4", code)
        assert re.search(r"_store_dwordx4", code)
        assert re.search(r"\.vgpr_spill_count:\s+0", code)


def test_a_gpu_without_float8_builds_them_too():
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    assert not any("e4m3x2" in kernel.asm["ptx"] for kernel in build("sm_80"))
