"""Float8Tensor on one device."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8dist import (
    CastConfig,
    Float8Tensor,
    ScalingGranularity,
    ScalingType,
    grad_to_float8,
    to_float8,
)
from fp8dist.kernels import Format, Target
from fp8dist.kernels.cast import reference
from fp8dist.tensor.float8_tensor import quantized, wrap
from tests.helpers import (
    GRANULARITIES,
    assert_identical,
    assert_same_but_for_summation,
    relative_error,
)

ROWWISE = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)
CASTS = [CastConfig(scaling_granularity=granularity) for granularity in GRANULARITIES]
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("cast", CASTS, ids=CastConfig.short_str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cast_and_dequantize_pass_the_gradient_through(cast, dtype):
    x = torch.randn(130, 200, dtype=dtype, requires_grad=True)
    cast_x = to_float8(x, cast)
    assert isinstance(cast_x, Float8Tensor)
    assert (cast_x.shape, cast_x.dtype) == (x.shape, dtype)
    assert to_float8(cast_x) is cast_x
    assert 0.01 < relative_error(cast_x.dequantize(), x) < 0.03
    grad = torch.randn_like(x)
    cast_x.dequantize().backward(grad)
    assert_identical(x.grad, grad)


@pytest.mark.parametrize("shape", [(), (5,), (0, 4), (2, 0, 4), (2, 3, 4, 5)])
@pytest.mark.parametrize("cast", [CastConfig(), ROWWISE], ids=CastConfig.short_str)
def test_any_rank(shape, cast):
    x = torch.randn(shape)
    torch.testing.assert_close(to_float8(x, cast).dequantize(), x, rtol=0.07, atol=0.01)


def test_grad_to_float8_is_the_identity_with_an_e5m2_gradient():
    x, grad, seen = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8), []
    hidden = x.view(4, 8)
    hidden.register_hook(seen.append)
    y = grad_to_float8(hidden)
    assert_identical(y, x)
    y.backward(grad)
    assert quantized(seen[0]).data.dtype == torch.float8_e5m2
    expected = to_float8(grad, CastConfig(target_dtype=torch.float8_e5m2))
    assert_identical(seen[0].dequantize(), expected.dequantize())


PRODUCTS = {
    "mm": ((6, 16), lambda x, w, b: torch.mm(x, w.t())),
    "addmm": ((6, 16), lambda x, w, b: torch.addmm(b, x, w.t())),
    "matmul": ((2, 3, 16), lambda x, w, b: torch.matmul(x, w.T)),
    "matmul_batched": ((2, 3, 16), lambda x, w, b: x @ w.t().expand(2, -1, -1)),
    "linear": ((2, 3, 16), F.linear),
    "linear_vector": ((16,), F.linear),
    "linear_strided": ((2, 3, 16), lambda x, w, b: F.linear(x[:, 1:], w, b)),
}


@pytest.mark.parametrize("cast", [CastConfig(), ROWWISE], ids=CastConfig.short_str)
@pytest.mark.parametrize("float8_gradient", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_equal_those_of_the_dequantized_operands(name, float8_gradient, cast):
    shape, product = PRODUCTS[name]
    leaves = [torch.randn(size, requires_grad=True) for size in (shape, (8, 16), (8,))]
    y = product(to_float8(leaves[0], cast), to_float8(leaves[1], cast), leaves[2])
    grad = torch.randn_like(y)
    out = grad_to_float8(y, cast) if float8_gradient else y
    actual = torch.autograd.grad(out, leaves, grad, allow_unused=True)

    rounded = [to_float8(leaf, cast).dequantize() for leaf in leaves[:2]]
    expected_y = product(*rounded, leaves[2])
    if float8_gradient:
        e5m2 = CastConfig(cast.scaling_type, cast.scaling_granularity, torch.float8_e5m2)
        grad = to_float8(grad, e5m2).dequantize()
    expected = torch.autograd.grad(expected_y, leaves, grad, allow_unused=True)
    for got, wanted in zip((y, *actual), (expected_y, *expected), strict=True):
        if wanted is not None:
            got = got.dequantize() if isinstance(got, Float8Tensor) else got
            assert_same_but_for_summation(got, wanted)


def test_products_under_inference_mode_and_with_factors():
    x, w, b = torch.randn(2, 3, 16), torch.randn(8, 16), torch.randn(8)
    expected = F.linear(to_float8(x), to_float8(w), b)
    with torch.inference_mode():
        assert_identical(F.linear(to_float8(x), to_float8(w), b), expected)
    scaled = torch.addmm(b, to_float8(x)[0], to_float8(w).t(), beta=3, alpha=2)
    assert_same_but_for_summation(scaled, 2 * (expected[0] - b) + 3 * b)


@pytest.mark.parametrize("op", [torch.sin, lambda x: x + 1, lambda x: x.mul_(2), torch.sum])
def test_an_unsupported_op_names_itself_and_the_way_out(op):
    with pytest.raises(NotImplementedError, match=r"aten\.(sin|add|mul_|sum).*dequantize\(\)"):
        op(to_float8(torch.randn(4, 4)))


def test_casts_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="history"):
        to_float8(torch.randn(4), CastConfig(ScalingType.DELAYED))
    with pytest.raises(TypeError, match="int64"):
        to_float8(torch.arange(4))
    with pytest.raises(RuntimeError, match="different scales"):
        torch.cat([to_float8(torch.randn(4, 4)), to_float8(torch.randn(4, 4))])
    with pytest.raises(RuntimeError, match="break up"):
        to_float8(torch.randn(4, 6), ROWWISE).view(6, 4)


def test_it_yields_to_a_subclass_that_it_does_not_know():
    class Other(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(float(isinstance(args[0], Float8Tensor)))

    other = torch.Tensor._make_wrapper_subclass(Other, (4, 4))
    with torch._C.DisableTorchFunctionSubclass():
        assert torch.mm(to_float8(torch.randn(4, 4)), other) == 1


@st.composite
def tensors(draw):
    """Any block shape, starting anywhere in a larger tensor."""
    rank = draw(st.integers(1, 3))
    shape = draw(st.lists(st.integers(1, 8), min_size=rank, max_size=rank))
    block = draw(st.tuples(*[st.sampled_from([None, 1, 2, 3, 4])] * rank))
    start = draw(st.tuples(*[st.sampled_from([0, 0, 1, 5])] * rank))
    rule = draw(st.sampled_from(["free", "power_of_2", "e8m0"]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    x = torch.randn(shape, generator=generator) * 8 ** torch.randn(shape, generator=generator)
    (q,) = reference.quantize(x, [Target(Format(torch.float8_e4m3fn, block, rule))], start)
    return wrap(q, torch.float32)


@quick
@given(tensors(), st.data())
def test_views_commute_with_dequantize(x, data):
    dim = data.draw(st.integers(-x.ndim, x.ndim - 1))
    at, size = data.draw(st.integers(0, x.shape[dim] - 1)), data.draw(st.integers(1, 8))
    order = data.draw(st.permutations(range(x.ndim)))
    for view in (
        lambda t: t.permute(order).contiguous(),
        lambda t: t.transpose(0, dim),
        lambda t: t.narrow(dim, at, min(size - 1, t.shape[dim] - at)),
        lambda t: t.select(dim, at),
        lambda t: t.unsqueeze(dim).squeeze(),
        lambda t: t.expand(2, *t.shape),
        lambda t: torch.cat(t.split(size, dim), dim),
        lambda t: torch.cat(t.split(size, dim)[::-1], dim),
        lambda t: F.pad(t, [0, size] * t.ndim),
        lambda t: t.clone().detach(),
    ):
        assert_identical(view(x).dequantize(), view(x.dequantize()))


@quick
@given(tensors(), st.data())
def test_a_reshape_is_right_or_refused(x, data):
    shape, left = [], x.numel()
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left = x.numel() // math.prod(shape)
    refusal = None
    try:
        assert_identical(x.reshape(*shape, left).dequantize(), x.dequantize().reshape(*shape, left))
    except RuntimeError as error:
        refusal = str(error)
    uniform = set(quantized(x).block) in ({None}, {1})
    assert refusal is None or ("break up" in refusal and not uniform)


@pytest.mark.parametrize("cast", [CASTS[1], CASTS[2], CASTS[4]], ids=CastConfig.short_str)
def test_token_dims_merge_and_split_freely(cast):
    x = to_float8(torch.randn(2, 6, 200), cast)
    for shape in [(12, 200), (1, 12, 200), (3, 2, 2, 200)]:
        assert quantized(x.view(shape)).block == (1,) * (len(shape) - 1) + quantized(x).block[-1:]
        assert_identical(x.view(shape).dequantize(), x.dequantize().view(shape))


@quick
@given(tensors())
def test_flattening_and_copying_lose_nothing(x):
    names, layout = x.__tensor_flatten__()
    hash(layout)
    inner = {name: getattr(x, name) for name in names}
    rebuilt = Float8Tensor.__tensor_unflatten__(inner, layout, x.shape, x.stride())
    for twin in (rebuilt, copy.deepcopy(x)):
        assert twin.__tensor_flatten__() == (names, layout)
        assert_identical(twin.dequantize(), x.dequantize())


def test_fake_tensors():
    real = to_float8(torch.randn(8, 16), ROWWISE)
    with FakeTensorMode() as mode:
        x = torch.randn(2, 3, 16, requires_grad=True)
        grad_to_float8(F.linear(to_float8(x), mode.from_tensor(real))).sum().backward()
    assert x.grad.shape == x.shape
