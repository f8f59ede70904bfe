"""The casts that the recipes make, inputs for them, and how to compare their results."""

import torch

from fp8dist.kernels import Format, Target, hardware

E4M3, E5M2 = hardware.OCP_DTYPES
WHOLE = (None, None)

# The block for a contraction along dim 1, and the scale rule.
GRANULARITIES = {
    "tensorwise": (WHOLE, "free"),
    "rowwise": ((1, None), "power_of_2"),
    "1x128": ((1, 128), "power_of_2"),
    "128x128": ((128, 128), "power_of_2"),
    "mx": ((1, 32), "e8m0"),
}


def target(granularity, dim=1, dtype=E4M3, amax=None, **format):
    block, rule = GRANULARITIES[granularity]
    format = {"rule": rule, **format}
    return Target(Format(dtype, block if dim == 1 else block[::-1], **format), dim, amax)


def dtypes(device):
    """The e4m3 and e5m2 that Triton converts to on `device`."""
    return hardware.support(torch.device(device)).dtypes or hardware.OCP_DTYPES


def matrix(rows, cols, dtype=torch.float32, device="cpu"):
    """Magnitudes differ by row and by column, so that a scale in the wrong place shows."""
    x = torch.randn(rows, cols) * torch.randn(rows, 1).exp() * torch.randn(1, cols).exp()
    return x.to(device, dtype)


def assert_same(actual, expected):
    """Equal bits. Only the sign and payload of a NaN may differ, as they do between devices."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.cpu().float(), expected.cpu().float()
    same = actual.view(torch.int32) == expected.view(torch.int32)
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), f"{actual[wrong][:5]} != {expected[wrong][:5]} at {wrong.nonzero()[:5]}"


def assert_same_cast(actual, expected):
    assert (actual.block, actual.offset) == (expected.block, expected.offset)
    assert_same(actual.scale, expected.scale)
    assert_same(actual.data, expected.data)
    assert (actual.amax is None) == (expected.amax is None)
    if expected.amax is not None:
        assert_same(actual.amax, expected.amax)


def every_bfloat16():
    return torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
