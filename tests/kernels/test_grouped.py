"""The grouped matmul: PyTorch's kernels and Triton's give the values of the loop."""

import contextlib
import sys
import warnings
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.config import recipe_names
from fp8dist.kernels import Groups, Quantized, Target, backend, copy, hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.rows import TILE
from tests.experts import Experts, expert_step, float8, routed
from tests.helpers import relative_error, sampled
from tests.kernels import cublas, grouped_blas, interpreter
from tests.kernels.cases import E4M3, GRANULARITIES, dtypes, matrix, target
from tests.kernels.interpreter import on_triton
from tests.kernels.test_matmul import PAIRS, PROBLEMS, assert_product, operands
from tests.kernels.test_triton import launches

pytestmark = pytest.mark.filterwarnings("ignore:.*will not be faster")
A100, L40, H100 = (hardware.nvidia_support(sm, (12, 8), (2, 12)) for sm in [(8, 0), (8, 9), (9, 0)])
OWNERS = [0, 1, 1, 2]
"""Two groups, and a tile that belongs to neither."""
each_dims = pytest.mark.parametrize("dims", [(1, 1), (1, 0), (0, 0)], ids=str)


def problem(granularity, dims, sizes, device="cpu", types=(E4M3, E4M3), dtype=torch.bfloat16):
    """The arguments of a grouped matmul. Without a granularity the operands have `dtype`."""
    (n, k), owners = sizes, torch.tensor(OWNERS)
    groups = Groups(torch.tensor([TILE, 3 * TILE], dtype=torch.int32).to(device), owners.to(device))
    spans = dims == (0, 0) and granularity in ("tensorwise", "rowwise")

    def cast(x, cast):
        if x.ndim == 3:
            cast = Target(cast.format._replace(block=(1, *cast.format.block)), cast.dim + 1)
        elif cast.format.block[0] is None:  # a scale for each group, repeated for its tiles
            block = (TILE, cast.format.block[1])
            amax = reference.amax(x, block, (0, 0))
            amax[1:3] = amax[1:3].amax(0)
            cast = Target(cast.format._replace(block=block), cast.dim, amax)
        (q,) = reference.quantize(x, [cast], (0,) * x.ndim)
        return q._replace(data=q.data.to(device), scale=q.scale.to(device))

    a = (
        matrix(len(OWNERS) * TILE, n if dims == (0, 0) else k)
        * 4 ** owners.repeat_interleave(TILE)[:, None]
    )
    a[3 * TILE :] = torch.nan  # which must reach no result
    b = matrix(len(a), k) if dims == (0, 0) else matrix(2 * n, k).view(2, n, k) / 64
    b = b.mT.contiguous() if dims == (1, 0) else b
    if granularity is None:
        a, b = a.to(device, dtype), b.to(device, dtype)
    else:
        of_tokens = "1x128" if granularity == "128x128" else granularity
        a, b = (
            cast(a, target(of_tokens, dims[0], types[0])),
            cast(b, target(granularity, dims[1], types[1])),
        )
    return a, b, groups, {"dims": dims, "scales_span_groups": spans}


def assert_grouped_product(out, a, b, dims):
    """Within one rounding of the float64 product, and the error of its additions."""
    x, y = (reference.dequantize(q) if isinstance(q, Quantized) else q for q in (a, b))
    x, y, parts = x.cpu().double(), y.cpu().double(), (slice(TILE), slice(TILE, 3 * TILE))

    def product(x, y):
        if dims == (0, 0):
            return torch.stack([x[rows].t() @ y[rows] for rows in parts])
        y = y.mT if dims[1] else y
        return torch.cat([x[parts[0]] @ y[0], x[parts[1]] @ y[1], x.new_zeros(TILE, y.shape[2])])

    exact, accumulation = product(x, y), 2**-8 if out.is_cuda else 2**-20
    bound = torch.finfo(out.dtype).eps / 2 * exact.abs() + accumulation * product(x.abs(), y.abs())
    assert out.shape == exact.shape
    assert out.is_contiguous()
    assert ((out.cpu() - exact).abs() <= bound).all()


@each_dims
@pytest.mark.parametrize("granularity", [*GRANULARITIES, None])
def test_the_loop_and_the_native_kernels(granularity, dims):
    a, b, groups, options = problem(granularity, dims, (160, 256))
    expected = {None: ["bf16"], "mx": ["mx"], "tensorwise": ["rowwise"], "rowwise": ["rowwise"]}
    with grouped_blas.checking() as kinds:
        for emulate in (False, True):
            out = kernels.grouped_mm(a, b, groups, torch.bfloat16, emulate=emulate, **options)
            assert_grouped_product(out, a, b, dims)
    assert kinds == expected.get(granularity, [])


@on_triton
@each_dims
@pytest.mark.parametrize("granularity", [*GRANULARITIES, None])
def test_triton(device, granularity, dims):
    types = dtypes(device)[::-1]  # e5m2, for which there is no native kernel
    out_dtype = torch.float32 if dims == (1, 0) else torch.bfloat16
    sizes = (40, 50) if granularity == "mx" else (130, 140) if dims[0] else (130, 20)
    a, b, groups, options = problem(granularity, dims, sizes, device, types, out_dtype)
    with launches() as names:
        out = kernels.grouped_mm(a, b, groups, out_dtype, fast_accum=dims == (1, 1), **options)
    assert [name for name in names if name != "copy"] == ["matmul"]
    assert_grouped_product(out, a, b, dims)


@pytest.mark.gpu
@each_dims
@pytest.mark.parametrize("granularity", [*GRANULARITIES, None])
@pytest.mark.parametrize("sizes", [(1280, 1152), (2176, 2048)], ids=["middling", "large"])
def test_aligned_operands_on_a_gpu(granularity, dims, sizes):
    a, b, groups, options = problem(granularity, dims, sizes, "cuda", dtypes("cuda")[:1] * 2)
    torch.full((1 << 22,), torch.nan, device="cuda")  # for the result to reuse
    assert_grouped_product(kernels.grouped_mm(a, b, groups, torch.bfloat16, **options), a, b, dims)


def under_the_interpreter(test):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    interpreter.run(test)


def test_a_native_result_is_cleared_in_one_launch():
    @under_the_interpreter
    def _():
        a, b, groups, options = problem("rowwise", (1, 1), (144, 32))
        with grouped_blas.checking(H100), launches() as names:
            out = kernels.grouped_mm(a, b, groups, torch.bfloat16, fast_accum=True, **options)
        assert names == ["clear_unowned"]
        assert_grouped_product(out, a, b, (1, 1))


def test_a_gpu_without_float8_multiplies_exactly_in_bf16_and_warns():
    @under_the_interpreter
    def _():
        a, b, groups, options = problem("tensorwise", (1, 1), (16, 80))
        with (
            grouped_blas.checking(A100),
            mock.patch("fp8dist.kernels.matmul.dense.is_accelerator", return_value=True),
            pytest.warns(UserWarning, match="a bfloat16 matmul's time"),
        ):
            out = kernels.grouped_mm(a, b, groups, torch.float32, **options)
        assert_grouped_product(out, a, b, (1, 1))


def test_the_loop_warns_once_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    a, b, groups, options = problem("1x128", (1, 1), (16, 16))
    with grouped_blas.checking(H100), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for emulate, count in [(True, 0), (False, 1), (False, 1)]:
            kernels.grouped_mm(a, b, groups, torch.float32, emulate=emulate, **options)
            assert len(caught) == count
    assert "many times as long" in str(caught[0].message)


@on_triton
@pytest.mark.parametrize(
    ("left", "right"), sampled([p for p in PAIRS if "128" in "".join(p)], ("1x128", "128x128"))
)
def test_dense_blockwise_without_a_native_kernel(device, left, right):
    e4m3, e5m2 = dtypes(device)
    for sizes, start in [((16, 256, 256), (0, 0, 0)), *PROBLEMS[4:7]]:
        a, b = operands((left, right), sizes, start, device, (e5m2, e4m3))
        bias = torch.randn(2 * sizes[1], device=device)[::2]
        with cublas.checking(L40._replace(dtypes=(e4m3, e5m2))) as calls, launches() as names:
            out = kernels.scaled_mm(a, b, torch.bfloat16, bias=bias)
        assert (calls, names[-1]) == ([], "matmul")
        assert_product(out, a, b, bias, accumulation=2**-8 if out.is_cuda else 2**-20)


def layer_and_batch(recipe, device, *, count=2, sizes=(128, 128), tokens=70, **form):
    layer = float8(Experts(count, *sizes, **form), recipe).to(device, torch.bfloat16)
    batch = routed(tokens, count, sizes[0])
    return layer, [x.to(device, torch.bfloat16 if x.is_floating_point() else None) for x in batch]


def results(layer, batch):
    return expert_step(layer, *batch) + [parameter.grad for parameter in layer.parameters()]


@on_triton
@pytest.mark.parametrize("recipe", sampled(recipe_names(), "rowwise"))
def test_triton_trains_experts_like_the_reference(device, recipe):
    layer, batch = layer_and_batch(recipe, device, sizes=(40, 24), transposed=True)
    found = {}
    for choice in ("triton", "reference"):
        with pytest.MonkeyPatch.context() as patch, launches() as names:
            patch.setenv("FP8DIST_BACKEND", choice)
            found[choice] = results(layer, batch)
        assert names.count("matmul") == (6 if choice == "triton" else 0)
    for actual, expected in zip(found["triton"], found["reference"], strict=True):
        # On a GPU, sums differ in their last bits, which can move a later cast by a step.
        assert relative_error(actual, expected) <= (0.03 if actual.is_cuda else 1e-3)


@pytest.mark.parametrize(
    ("recipe", "kinds"),
    [
        ("tensorwise", ["rowwise"] * 2),
        ("delayed", ["rowwise"] * 2),
        ("rowwise", ["rowwise"] * 6),
        ("rowwise_with_gw_hp", ["rowwise"] * 2 + ["rowwise", "bf16"] * 2),
        ("blockwise", []),
        ("mxfp8", ["mx"] * 6),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_which_matmuls_of_a_layer_are_native(recipe, kinds, device):
    layer, batch = layer_and_batch(recipe, device, transposed=device == "meta")
    with grouped_blas.checking() as calls:
        actual = results(layer, batch)
    assert calls == kinds
    if device == "cpu":
        for pair in zip(actual, results(layer, batch), strict=True):
            assert relative_error(*pair) < 0.01  # a sum that rounds otherwise moves a later cast


def test_a_graph_reaches_the_native_kernel():
    torch.compiler.reset()
    a, b, groups, options = problem("rowwise", (0, 0), (32, 48))
    multiply = torch.compile(kernels.grouped_mm, backend="eager", fullgraph=True)
    with grouped_blas.checking(H100) as kinds:
        assert_grouped_product(multiply(a, b, groups, torch.bfloat16, **options), a, b, (0, 0))
    assert kinds == ["rowwise"]


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_layer_gets_the_same_kernels(device):
    torch.compiler.reset()
    layer, batch = layer_and_batch("rowwise", device)
    backend_name = "aot_eager" if device == "cpu" else "inductor"
    with grouped_blas.checking() if device == "cpu" else contextlib.nullcontext(None) as calls:
        actual = results(torch.compile(layer, backend=backend_name, fullgraph=True), batch)
        assert calls in (None, ["rowwise"] * 6)
        for pair in zip(actual, results(layer, batch), strict=True):
            assert relative_error(*pair) <= (0 if device == "cpu" else 0.03)


def test_a_graph_holds_the_dense_triton_matmul_as_one_op():
    torch.compiler.reset()
    a, b = operands(("1x128", "128x128"))
    graphs = []
    multiply = torch.compile(
        kernels.scaled_mm, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    launchers = mock.Mock()
    launchers.multiply.return_value = torch.zeros(32, 256)
    with (
        cublas.checking(L40),
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(copy, "dense", copy.reference.dense),
        mock.patch.dict(sys.modules, {"fp8dist.kernels.matmul.launchers": launchers}),
    ):
        multiply(a, b, torch.float32)
    assert "fp8dist.blockwise_mm" in graphs[0].code
    launchers.multiply.assert_called_once()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", recipe_names())
def test_a_layer_never_waits_for_the_gpu(recipe):
    layer, batch = layer_and_batch(recipe, "cuda", count=8)
    results(layer, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(layer, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in found)
