"""Every kernel builds for four GPUs, and the code for Hopper is what a fast cast needs."""

import functools
import re

import pytest
import torch

from fp8dist import kernels
from fp8dist.kernels import copy, hardware
from fp8dist.kernels.cast import reference
from tests.helpers import sampled
from tests.kernels.cases import WHOLE, target

pytest.importorskip("triton", reason="Triton exists only for Linux")
from tests.kernels import builds


def meta(rows=16384, cols=4096, dtype=torch.bfloat16):
    return torch.empty(rows, cols, dtype=dtype, device="meta")


def cast(granularity, dtypes, dims=(1, 0), x=None, **options):
    targets = [target(granularity, dim, dtypes[0], **options) for dim in dims]
    kernels.quantize(meta() if x is None else x, targets)


def delayed(dtypes):
    cast("tensorwise", dtypes[1:], amax=meta(1, 1, torch.float32), observe=True)


def requantize(granularity, dtypes):
    (q,) = reference.quantize(meta(), [target(granularity, 1, dtypes[0])], (0, 0))
    cast(granularity, dtypes, [0], q)


CALLS = {
    "tensorwise": functools.partial(cast, "tensorwise"),
    "delayed": delayed,
    "static": functools.partial(cast, "tensorwise", static_scale=2.0),
    "whole rows": functools.partial(cast, "rowwise", dims=[1], x=meta(cols=14336)),
    "rowwise": functools.partial(cast, "rowwise"),
    "1x128": functools.partial(cast, "1x128"),
    "1x128, ragged": functools.partial(cast, "1x128", x=meta(rows=16381)),
    "128x128": functools.partial(cast, "128x128", x=meta(dtype=torch.float32)),
    "mx": functools.partial(cast, "mx"),
    "requantize rowwise": functools.partial(requantize, "rowwise"),
    "requantize 1x128": functools.partial(requantize, "1x128"),
    "requantize mx": functools.partial(requantize, "mx"),
    "amax of many": lambda _: kernels.amax_many([(meta(), WHOLE, (0, 0))] * 3),
    "transpose": lambda dtypes: copy.dense(meta(dtype=dtypes[0]).t(), 4096, 16384),
}
# Between them, these reach every kernel, scale rule and source of amax.
EVERY_PATH = [
    "tensorwise",
    "delayed",
    "static",
    "1x128",
    "requantize mx",
    "amax of many",
    "transpose",
]


def build(gpu, call):
    with builds.building_for(gpu) as built:
        CALLS[call](hardware.FNUZ_DTYPES if gpu == "gfx942" else hardware.OCP_DTYPES)
    assert built
    return built


@pytest.mark.sample
@pytest.mark.parametrize("call", EVERY_PATH)
@pytest.mark.parametrize("gpu", ["sm_89", "sm_90", "sm_100"])
def test_nvidia_converts_in_hardware_and_divides_exactly(gpu, call):
    for kernel in build(gpu, call):
        ptx = kernel.asm["ptx"]
        assert not re.search(r"div\.(full|approx)|\.ftz", ptx)
        if kernel.name == "quantize":
            # From float16, it would round twice.
            assert set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.(\w+)", ptx)) == {"f32"}


@pytest.mark.parametrize("call", sampled(EVERY_PATH, "delayed", "1x128", "requantize mx"))
def test_amd_converts_in_hardware(call):
    for kernel in build("gfx942", call):
        assert kernel.name != "quantize" or re.search(
            r"v_cvt_pk_[fb][pf]8_f32", kernel.asm["amdgcn"]
        )


@pytest.mark.parametrize("call", CALLS)
def test_hopper_moves_128_bits_at_a_time_without_spills(call):
    for kernel in build("sm_90", call):
        assert builds.resources(kernel)["STACK"] == 0
        # A thread holds 64 values. Vector accesses must account for all of their bytes.
        ptx = kernel.asm["ptx"]
        signature = re.search(r"tt\.func public.*", kernel.asm["ttir"])[0]
        item_size = 4 if call == "128x128" else 2 if "bf16" in signature else 1
        assert 16 * len(re.findall(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)) >= 64 * item_size
        outputs = len(re.findall(r"tt\.store.*ptr<f8", kernel.asm["ttir"])) + (call == "transpose")
        assert outputs or kernel.name.startswith("amax")
        assert 16 * len(re.findall(r"st\.global\.(v4\.b32|v2\.b64)", ptx)) >= 64 * outputs
