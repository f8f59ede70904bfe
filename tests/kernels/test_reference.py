"""The reference casts against ml_dtypes and exact arithmetic."""

import itertools
import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist import compat
from fp8dist.kernels import Format, Quantized, Target, hardware
from fp8dist.kernels.cast import reference
from tests.kernels.cases import (
    E4M3,
    GRANULARITIES,
    WHOLE,
    assert_same,
    every_bfloat16,
    matrix,
    target,
)

each_dtype = pytest.mark.parametrize("dtype", hardware.DTYPES, ids=str)
each_rule = pytest.mark.parametrize("rule", ["free", "power_of_2", "e8m0"])


def oracle_dtype(dtype):
    return getattr(ml_dtypes, str(dtype).removeprefix("torch."))


def oracle(x, amax, dtype, rule, margin=0):
    """The cast values and the float scale, from the definitions, for finite numpy inputs."""
    top = float(ml_dtypes.finfo(oracle_dtype(dtype)).max)
    floor = 2.0**-200 if rule == "e8m0" else 1e-12
    ratio = top * 2.0**-margin / np.maximum(amax.astype(np.float64), floor)
    if rule != "free":
        ratio = np.ldexp(1.0, np.minimum(np.frexp(ratio)[1] - 1, 127))
    multiplier = ratio.astype(np.float32)
    with np.errstate(over="ignore"):
        data = np.clip(x * multiplier, -top, top).astype(oracle_dtype(dtype))
    return torch.from_numpy(data.astype(np.float32)), torch.from_numpy(1 / multiplier)


def check(x, amax, dtype, rule, margin=0):
    format = Format(dtype, (1, None), rule, margin)
    (q,) = reference.quantize(x, [Target(format, amax=amax)], (0, 0))
    data, scale = oracle(x.float().numpy(), amax.numpy(), dtype, rule, margin)
    assert_same(reference.float_scale(q.scale), scale)
    assert_same(q.data.float(), data)
    with mock.patch.object(compat, "is_tracing", return_value=True):
        assert_same(reference.scales(amax, format)[1], q.scale)


@each_dtype
@each_rule
def test_every_bfloat16_value(dtype, rule):
    values = every_bfloat16()
    amax = torch.tensor([[0.0], [1e-30], [0.3], [torch.finfo(dtype).max], [1000.0], [3e38]])
    check(values[values.isfinite()].expand(len(amax), -1), amax, dtype, rule)


@each_dtype
@each_rule
@pytest.mark.parametrize("margin", [0, 2])
def test_every_bfloat16_amax_and_its_float32_neighbours(dtype, rule, margin):
    bits = every_bfloat16()[1:0x7F80].float().view(torch.int32)
    amax = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)[:, None]
    amax = amax[(amax != 1e-12)[:, 0]]
    check(amax * torch.tensor([1, -1, 0.37, 0.001]), amax, dtype, rule, margin)


@each_dtype
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[:, 1:], lambda x: x[:1]])
def test_every_byte_decodes(dtype, view):
    raw = view(torch.arange(1 << 16).to(torch.uint16).view(torch.uint8).view(512, 256))
    expected = torch.from_numpy(raw.numpy().view(oracle_dtype(dtype)).astype(np.float32))
    q = Quantized(raw.view(dtype), torch.tensor([[2.0]]), WHOLE, (0, 0))
    assert_same(reference.dequantize(q), 2 * expected)


def test_every_e8m0_byte_decodes():
    raw = torch.arange(256).to(torch.uint8)
    expected = raw.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_same(reference.float_scale(raw), torch.from_numpy(expected))


extents = st.sampled_from([None, 1, 2, 3, 8])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    shape=st.tuples(st.integers(0, 13), st.integers(0, 13)),
    block=st.tuples(extents, extents),
    start=st.tuples(st.integers(0, 20), st.integers(0, 20)),
)
def test_each_block_is_cast_on_its_own(shape, block, start):
    x = matrix(*shape)
    (q,) = reference.quantize(x, [Target(Format(E4M3, block))], start)
    assert q.data.shape == shape

    def members(dim):
        ids = [(start[dim] + i) // (block[dim] or math.inf) for i in range(shape[dim])]
        return enumerate(slice(ids.index(i), ids.index(i) + ids.count(i)) for i in sorted(set(ids)))

    for (i, rows), (j, cols) in itertools.product(members(0), members(1)):
        part = x[rows, cols].numpy()
        data, scale = oracle(part, abs(part).max(keepdims=True), E4M3, "free")
        assert_same(q.data.float()[rows, cols], data)
        assert_same(reference.dequantize(q)[rows, cols], data * scale)
        assert q.scale[i, j] == scale


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "options", [{}, {"static_scale": 2.0}, {"observe": True, "amax": torch.ones(1, 1)}]
)
def test_a_non_finite_value_becomes_nan(granularity, bad, options):
    x = torch.ones(1, 20)
    x[0, 3] = bad
    (q,) = reference.quantize(x, [target(granularity, **options)], (0, 0))
    assert reference.dequantize(q)[0, 3].isnan()


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_zeros_stay_zeros(granularity):
    (q,) = reference.quantize(torch.zeros(3, 40), [target(granularity)], (0, 0))
    assert_same(reference.dequantize(q), torch.zeros(3, 40))


def test_mx_zeros_stay_zeros_where_subnormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        (q,) = reference.quantize(torch.zeros(3, 40), [target("mx")], (0, 0))
        assert_same(reference.dequantize(q), torch.zeros(3, 40))
    finally:
        torch.set_flush_denormal(False)


def test_equal_formats_with_different_amaxes_are_cast_apart():
    targets = [target("tensorwise", amax=torch.tensor([[amax]])) for amax in (448.0, 896.0)]
    casts = reference.quantize(matrix(2, 2), targets, (0, 0))
    assert [q.scale.item() for q in casts] == [1, 2]
