"""The scaled matmul: the native kernel's operands, and the values of every path."""

import itertools
import math
import warnings
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.kernels import backend, hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.matmul import dense, emulation, native
from tests.kernels import cublas
from tests.kernels.cases import E4M3, E5M2, dtypes, matrix, target

PAIRS = [
    ("tensorwise", "tensorwise"),
    ("rowwise", "rowwise"),
    ("rowwise", "tensorwise"),
    ("tensorwise", "rowwise"),
    ("1x128", "128x128"),
    ("128x128", "1x128"),
    ("128x128", "128x128"),
    ("1x128", "1x128"),
    ("rowwise", "1x128"),
    ("128x128", "tensorwise"),
    ("mx", "mx"),
]
each_pair = pytest.mark.parametrize("pair", PAIRS, ids="-".join)
# (M, N, K), and where the operands start along each in the global tensors.
PROBLEMS = [
    ((32, 256, 512), (0, 0, 0)),
    ((5, 7, 30), (0, 0, 0)),
    ((1, 1, 1), (0, 0, 0)),
    ((1, 16, 16), (0, 0, 0)),
    ((131, 200, 385), (0, 0, 0)),
    ((33, 140, 400), (120, 64, 100)),
    ((3, 20, 10), (0, 127, 120)),
    ((3, 20, 10), (0, 0, 67)),
]
OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def operands(pair, sizes=(32, 256, 512), start=(0, 0, 0), device="cpu", types=(E4M3, E4M3)):
    """`a` is row-major. `b` is the transpose of a row-major cast, as in backward."""
    (m, n, k), (i, j, at) = sizes, start
    x, y = matrix(m, k, device=device), matrix(k, n, device=device) / 64
    (a,) = kernels.quantize(x, [target(pair[0], 1, types[0])], (i, at))
    (b,) = kernels.quantize(y, [target(pair[1], 0, types[1])], (at, j))
    return a, b.t()


def assert_product(out, a, b, bias=None, accumulation=2**-20):
    """Within one rounding to its dtype, and `accumulation` of the sum of the terms' magnitudes."""
    x, y = reference.dequantize(a).double(), reference.dequantize(b).double()
    exact = x @ y.t() + (0 if bias is None else bias.to(out.dtype).double())
    info = torch.finfo(out.dtype)
    bound = info.eps / 2 * (exact.abs() + info.tiny)
    bound += accumulation * (x.abs() @ y.abs().t() + exact.abs())
    assert out.shape == exact.shape
    assert ((out - exact).abs() <= bound).all()
    assert out.is_contiguous()
    assert out._base is None


@pytest.mark.sample
@each_pair
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_values(pair, out_dtype):
    for (sizes, start), with_bias in itertools.product(PROBLEMS, [False, True]):
        a, b = operands(pair, sizes, start, types=(E4M3, E5M2) if with_bias else (E5M2, E4M3))
        bias = torch.randn(sizes[1] * 2 + 1)[1::2].to(out_dtype) if with_bias else None
        with cublas.checking():
            out = native.scaled_mm(a, b, native.kind_of(a, b), out_dtype, bias, True)
            chosen = kernels.scaled_mm(a, b, out_dtype, bias=bias)  # which may be the short way
        for result in (out, chosen, kernels.scaled_mm(a, b, out_dtype, bias=bias)):
            assert result.dtype == out_dtype
            assert_product(result, a, b, bias)


@each_pair
def test_operands_pass_pytorchs_checks_on_meta(pair):
    for (sizes, start), out_dtype in itertools.product(PROBLEMS, OUT_DTYPES[::2]):
        a, b = operands(pair, sizes, start, "meta")
        bias = torch.empty(sizes[1], device="meta")
        with cublas.checking() as calls:
            out = kernels.scaled_mm(a, b, out_dtype, bias=bias, fast_accum=True)
        assert len(calls) == 1
        assert (out.shape, out.dtype) == (sizes[:2], out_dtype)


@pytest.mark.parametrize(
    ("pair", "k", "out_dtype", "expected"),
    [
        (("tensorwise", "tensorwise"), 512, torch.float16, ("tensorwise", True)),
        (("tensorwise", "tensorwise"), 512, torch.float32, ("tensorwise", False)),
        (("rowwise", "tensorwise"), 512, torch.bfloat16, ("rowwise", True)),
        (("rowwise", "rowwise"), 512, torch.float16, ("rowwise", True)),
        (("rowwise", "rowwise"), 512, torch.float32, ("tensorwise", False)),
        (("1x128", "128x128"), 512, torch.bfloat16, ("128x128", True)),
        (("1x128", "128x128"), 576, torch.bfloat16, ("1x128", True)),
        (("1x128", "128x128"), 128, torch.bfloat16, ("rowwise", True)),
        (("mx", "mx"), 512, torch.bfloat16, ("mx", True)),
    ],
)
def test_which_kernel_runs_and_whether_it_adds_the_bias(pair, k, out_dtype, expected):
    a, b = operands(pair, (32, 256, k), device="meta")
    with cublas.checking() as calls:
        kernels.scaled_mm(a, b, out_dtype, bias=torch.empty(256, device="meta"))
    assert calls == [expected]


@each_pair
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_values_on_gfx950(pair, out_dtype):
    for sizes, start in PROBLEMS:
        a, b = operands(pair, sizes, start)
        if (kind := native.kind_of(a, b)) != "blockwise":
            with cublas.checking(cublas.GFX950) as calls:
                assert_product(kernels.scaled_mm(a, b, out_dtype), a, b)
            assert (calls == [("mx by rows", False)]) == (kind == "mx")


def test_gfx950_has_no_mx_matmul_into_float32():
    a, b = operands(("mx", "mx"), device="meta")
    with cublas.checking(cublas.GFX950) as calls:
        kernels.scaled_mm(a, b, torch.float32)
    assert calls == []


def test_unaligned_slices_are_moved():
    a, b = operands(("rowwise", "rowwise"), (33, 16, 32))
    a = a._replace(data=a.data.view(-1)[1:-31].view(32, 32), scale=a.scale[1:])
    with cublas.checking():
        assert_product(native.scaled_mm(a, b, "rowwise", torch.bfloat16, None, False), a, b)


def test_the_scale_of_a_single_row_gets_a_unit_stride():
    a, b = operands(("rowwise", "rowwise"), (1, 16, 32))
    a = a._replace(scale=a.scale.as_strided((1, 1), (7, 7)))
    with cublas.checking():
        assert_product(native.scaled_mm(a, b, "rowwise", torch.bfloat16, None, False), a, b)


def test_the_swizzle_is_torchaos():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scale = torch.randint(255, (300, 9), dtype=torch.uint8)
    swizzled = native.swizzle(scale).view(torch.uint8).flatten()
    assert torch.equal(swizzled, utils.to_blocked(scale).flatten())


@each_pair
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_empty_dims(pair, device):
    for m, n, k in [(0, 7, 200), (5, 0, 200), (5, 7, 0)]:
        a, b = operands(pair, (m, n, k), (0, 0, 3), device)
        bias = torch.ones(n, device=device)
        out = kernels.scaled_mm(a, b, torch.bfloat16, bias=bias)
        assert (out.shape, out.dtype) == ((m, n), torch.bfloat16)
        assert out.is_meta or out.eq(1).all()


@each_pair
def test_inf_reaches_the_output(pair):
    x = matrix(5, 200)
    x[4, 199] = math.inf
    (a,), (_, b) = kernels.quantize(x, [target(pair[0])]), operands(pair, (5, 7, 200))
    with cublas.checking():
        out = native.scaled_mm(a, b, native.kind_of(a, b), torch.bfloat16, None, False)
    assert out[4].isnan().all()
    assert kernels.scaled_mm(a, b, torch.bfloat16)[4].isnan().all()


@pytest.mark.parametrize(
    ("pair", "types"),
    [
        (("mx", "1x128"), (E4M3, E4M3)),
        (("mx", "rowwise"), (E4M3, E4M3)),
        (("tensorwise", "tensorwise"), (E5M2, E5M2)),
        (("tensorwise", "tensorwise"), (E4M3, torch.float8_e4m3fnuz)),
    ],
)
def test_what_no_gpu_has_is_emulated(pair, types):
    with cublas.checking() as calls:
        kernels.scaled_mm(*operands(pair, device="meta", types=types), torch.float32)
    assert calls == []
    a, b = operands(pair, types=types)
    assert_product(kernels.scaled_mm(a, b, torch.float32), a, b)


def test_emulate_skips_the_native_kernel():
    with cublas.checking() as calls:
        kernels.scaled_mm(*operands(PAIRS[0], device="meta"), torch.float32, emulate=True)
    assert calls == []


def test_mismatched_shapes_are_refused_before_padding_hides_them():
    a, _ = operands(PAIRS[0], (4, 4, 30), device="meta")
    _, b = operands(PAIRS[0], (4, 4, 31), device="meta")
    with pytest.raises(RuntimeError, match=r"\(4, 30\) and \(31, 4\)"):
        kernels.scaled_mm(a, b, torch.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_emulation_ignores_the_float32_matmul_precision(device, precision):
    """Most CPUs ignore it too, so this also checks that no float32 matmul was given the chance."""
    a, b = operands(PAIRS[0], device=device)
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                seen.append(args[0].dtype)
            return function(*args, **kwargs or {})

    torch.set_float32_matmul_precision(precision)
    try:
        with Watch():
            out = kernels.scaled_mm(a, b, torch.float32, emulate=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [torch.float64]
    assert_product(out, a, b)


@pytest.fixture
def bf16_matmuls(monkeypatch):
    """Makes the CPU an A100, and returns a list that gets the operand dtypes of each matmul."""
    seen, mm, linear = [], torch.mm, torch.nn.functional.linear

    def wide_mm(x, y, out_dtype):  # which only GPUs have
        seen.append((x.dtype, y.dtype))
        assert mm(x.to("meta"), y.to("meta"), out_dtype=out_dtype).dtype == torch.float32
        return mm(x.float(), y.float())

    def wide_linear(x, y, bias):
        seen.append((x.dtype, y.dtype))
        return linear(x.float(), y.float(), None if bias is None else bias.float()).to(x.dtype)

    monkeypatch.setattr(hardware, "support", lambda _: hardware.nvidia_support((8, 0), (12, 8)))
    monkeypatch.setattr(dense, "is_accelerator", lambda _: True)
    monkeypatch.setattr(dense, "_warn_once", mock.Mock())
    monkeypatch.setattr(torch, "mm", wide_mm)
    monkeypatch.setattr(torch.nn.functional, "linear", wide_linear)
    return seen


@pytest.mark.sample
@each_pair
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_a_gpu_without_the_kernel_multiplies_exactly_in_bf16(pair, out_dtype, bf16_matmuls):
    # The one free scale here is tensorwise, and must not be rounded into a decoded operand.
    for (sizes, start), with_bias in itertools.product(PROBLEMS, [False, True]):
        a, b = operands(pair, sizes, start, types=(E5M2, E4M3))
        bias = torch.randn(sizes[1]).to(out_dtype) if with_bias else None
        assert_product(kernels.scaled_mm(a, b, out_dtype, bias=bias), a, b, bias)
    assert set(bf16_matmuls) == {(torch.bfloat16, torch.bfloat16)}


def test_free_scales_along_k_are_rounded_to_bf16_unless_emulate_is_set(bf16_matmuls):
    a, b = (kernels.quantize(matrix(8, 256), [target("1x128", rule="free")])[0] for _ in range(2))
    assert_product(kernels.scaled_mm(a, b, torch.float32), a, b, accumulation=2**-7)
    assert_product(kernels.scaled_mm(a, b, torch.float32, emulate=True), a, b)
    assert bf16_matmuls == [(torch.bfloat16,) * 2, (torch.float32,) * 2]


@pytest.mark.parametrize(
    ("capability", "cost"), [((8, 0), "bfloat16 tensor cores"), ((7, 5), "many times as long")]
)
def test_a_gpu_without_the_kernel_warns_once(monkeypatch, capability, cost):
    monkeypatch.setattr(hardware, "support", lambda _: hardware.nvidia_support(capability, (12, 8)))
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(emulation, "scaled_mm", lambda *_, **__: None)
    with torch._subclasses.FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data, scale = torch.empty(4, 4, dtype=E4M3, device="cuda"), torch.empty(1, 1, device="cuda")
        q = kernels.Quantized(data, scale, (None, None), (0, 0))
        kernels.scaled_mm(q, q, torch.float32, emulate=True)
        assert not caught
        for _ in range(2):
            kernels.scaled_mm(q, q, torch.float32)
    assert [cost in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("support", "kinds"),
    [
        (hardware.nvidia_support((8, 6), (13, 0)), set()),
        (hardware.nvidia_support((8, 9), (13, 0)), {"tensorwise", "rowwise"}),
        (hardware.nvidia_support((9, 0), (12, 8)), {"tensorwise", "rowwise"}),
        (hardware.nvidia_support((9, 0), (12, 9)), {"tensorwise", "rowwise", "blockwise"}),
        (hardware.nvidia_support((10, 0), (13, 0)), {"tensorwise", "rowwise", "mx", "nvfp4"}),
        (hardware.nvidia_support((12, 0), (13, 0)), {"tensorwise", "rowwise", "mx", "nvfp4"}),
        (hardware.amd_support("gfx90a", (7, 0)), set()),
        (hardware.amd_support("gfx942", (7, 0)), {"tensorwise", "rowwise"}),
        (hardware.amd_support("gfx950", (6, 5)), {"tensorwise", "rowwise"}),
        (hardware.amd_support("gfx950", (7, 0)), {"tensorwise", "rowwise", "mx"}),
        (hardware.amd_support("gfx950", (7, 14)), {"tensorwise", "rowwise"}),
    ],
)
def test_kinds_by_gpu(support, kinds):
    assert set(support.kinds) == kinds


@pytest.mark.gpu
@each_pair
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:.*will not be faster")
def test_values_on_a_gpu(pair, out_dtype):
    e4m3, e5m2 = dtypes("cuda")
    for (sizes, start), types in itertools.product(PROBLEMS, [(e4m3, e5m2), (e5m2, e4m3)]):
        a, b = operands(pair, sizes, start, "cuda", types)
        bias = torch.randn(sizes[1], device="cuda")
        out = kernels.scaled_mm(a, b, out_dtype, bias=bias)
        # Tensor cores keep about 14 bits while they add up a run of products.
        assert_product(out, a, b, bias, accumulation=2**-8)
