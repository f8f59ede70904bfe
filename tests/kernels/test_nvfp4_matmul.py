"""The matmuls of four-bit operands: what each kernel is handed, and the values of every path."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fp8dist import Float8Linear, kernels
from fp8dist.kernels import Groups, Target, copy, hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.decode import decode
from fp8dist.kernels.matmul import dense
from fp8dist.kernels.packing import pack, unpack
from fp8dist.kernels.quantized import NVFP4
from fp8dist.kernels.rows import TILE
from tests.helpers import relative_error, sampled
from tests.kernels import cublas, grouped_blas
from tests.kernels.cases import assert_same, dtypes, matrix, target
from tests.kernels.interpreter import on_triton
from tests.kernels.test_grouped import (
    A100,
    OWNERS,
    assert_grouped_product,
    each_dims,
    layer_and_batch,
    results,
)
from tests.kernels.test_matmul import (  # noqa: F401
    OUT_DTYPES,
    PROBLEMS,
    assert_product,
    bf16_matmuls,
)
from tests.kernels.test_triton import launches

pytestmark = pytest.mark.filterwarnings("ignore:.*will not be faster")
RTX_5090 = hardware.nvidia_support((12, 0), (13, 0), (2, 14))
B200 = RTX_5090._replace(grouped_kinds=("nvfp4",))
FORMS = ["along K", "across K", "unpacked"]


def in_form(q, form):
    """The same values. The spare half of a byte is set, as it may be."""
    values = unpack(q.data, q.packing)
    if form == "unpacked":
        return q._replace(data=values, packing=None, swizzled=None)
    dim = q.ndim - 1 - FORMS.index(form)
    data, packing = pack(values.movedim(dim, -1), q.ndim - 1)
    data[..., -1] |= 0x70 * packing.spare
    return q._replace(data=data.movedim(-1, dim), packing=packing._replace(dim=dim), swizzled=None)


def cast(x, block=(1, 16), start=(0, 0), form="along K"):
    block, start = (1,) * (x.ndim - 2) + block, (0,) * (x.ndim - 2) + start
    (q,) = kernels.quantize(x, [Target(NVFP4._replace(block=block), x.ndim - 1)], start)
    return in_form(q, form)


def operands(sizes, start=(0, 0, 0), form="along K", device="cpu"):
    """`b` has square blocks, and `form`."""
    (m, n, k), (i, j, at) = sizes, start
    a = cast(matrix(m, k, device=device), start=(i, at))
    return a, cast(matrix(n, k, device=device) / 64, (16, 16), (j, at), form)


@pytest.mark.parametrize("form", FORMS)
def test_values(form):
    # Aligned sizes into bfloat16, as the first case has them, go the short way.
    cases = zip(PROBLEMS, itertools.cycle(OUT_DTYPES))
    for ((sizes, start), out_dtype), with_bias in itertools.product(cases, [False, True]):
        a, b = operands(sizes, start, form)
        bias = torch.randn(sizes[1] * 2 + 1)[1::2].to(out_dtype) if with_bias else None
        with cublas.checking() as calls:
            out = kernels.scaled_mm(a, b, out_dtype, bias=bias, fast_accum=True)
            turned = kernels.scaled_mm(b.t(), a.t(), out_dtype, dims=(0, 0))
            kernels.scaled_mm(*(q.map(lambda x: x.to("meta")) for q in (a, b)), out_dtype)
        assert calls == [("nvfp4", with_bias and out_dtype.itemsize == 2), *[("nvfp4", False)] * 2]
        assert out.dtype == out_dtype
        assert_product(out, a, b, bias)
        assert_product(turned, b, a)
        assert_product(kernels.scaled_mm(a, b, out_dtype, bias=bias), a, b, bias)


def test_pytorch_is_handed_torchaos_bytes_and_scales():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x, w = matrix(200, 96), matrix(144, 96)
    with cublas.checking(), mock.patch.object(F, "scaled_mm", wraps=F.scaled_mm) as call:
        out = kernels.scaled_mm(cast(x), cast(w, form="across K"), torch.float32)
    a, b, scales_a, _, scales_b, *_ = call.call_args.args
    values = []
    for source, data, (blocks, outer) in [(x, a, scales_a), (w, b.t(), scales_b)]:
        scale = nvfp4.per_tensor_amax_to_scale(source.abs().max())
        theirs = nvfp4.NVFP4Tensor.to_nvfp4(source, per_tensor_scale=scale, is_swizzled_scales=True)
        assert torch.equal(data.view(torch.uint8), theirs.qdata.view(torch.uint8))
        assert_same(blocks, theirs.scale.flatten())
        assert outer == theirs.per_tensor_scale
        values.append(theirs.dequantize(torch.float32))
    assert relative_error(out, values[0] @ values[1].t()) < 1e-6


@on_triton
@pytest.mark.parametrize("form", FORMS)
def test_triton_repacks_like_the_reference_in_one_launch(device, form):
    cases = [((130, 160), (16, 16), (0, 0)), ((131, 141), (1, 16), (0, 7))]
    cases += [((33, 20), (16, 16), (5, 14)), ((2, 19, 64), (16, 16), (0, 0))]
    for shape, block, start in cases:
        q = cast(matrix(math.prod(shape[:-1]), shape[-1]).view(shape), block, start, form)
        rows, cols = shape[-2] + 6 * any(start), -(-(start[1] + shape[-1]) // 32) * 32
        moved = q.map(lambda part: part.to(device))
        with launches() as names:
            data, scales = copy.repack(moved, rows, cols)
        assert names == ["repack"]
        assert (data is moved.data or data._base is moved.data) == (
            form == "along K" and not any(start)
        )
        assert torch.equal(data.cpu(), copy.reference.packed(q, rows, cols))
        assert_same(scales, copy.reference.swizzled(q, cols))


@on_triton
@pytest.mark.parametrize("tokens", [64, 40])
def test_what_the_triton_casts_write_is_read_in_place_and_in_its_direction(device, tokens):
    x, w, g = (matrix(*shape, device=device) for shape in [(tokens, 96), (160, 96), (tokens, 160)])
    along_tokens = Target(NVFP4._replace(block=(16, 1), rotated=True), 0)
    with interpreting_as(RTX_5090, device):
        (x, x_for_dw), (g, g_for_dw) = (
            kernels.quantize(each, [Target(NVFP4), along_tokens]) for each in (x, g)
        )
        (w,) = kernels.quantize(w, [Target(NVFP4._replace(block=(16, 16)))])
        for a, b, dims in [(x, w, (1, 1)), (g, w, (1, 0)), (g_for_dw, x_for_dw, (0, 0))]:
            with launches() as names:
                out = kernels.scaled_mm(a, b, torch.bfloat16, dims=dims)
            assert out.is_cuda or names == ["repack"] * (dims == (1, 0))
            a, b = (q if dim else q.t() for q, dim in zip((a, b), dims, strict=True))
            assert_product(out, a, b, accumulation=2**-8 if out.is_cuda else 2**-20)


@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_without_the_kernel_multiplies_exactly_in_bf16(form, bf16_matmuls):  # noqa: F811
    for (sizes, start), out_dtype in zip(PROBLEMS, itertools.cycle(OUT_DTYPES)):
        a, b = operands(sizes, start, form)
        bias = torch.randn(sizes[1]).to(out_dtype)
        assert_product(kernels.scaled_mm(a, b, out_dtype, bias=bias), a, b, bias)
    assert set(bf16_matmuls) == {(torch.bfloat16, torch.bfloat16)}
    assert dense._warn_once.called


@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise", "mx"])
def test_four_bits_by_float8_are_emulated(granularity, bf16_matmuls, monkeypatch):  # noqa: F811
    a, (b,) = cast(matrix(32, 64)), kernels.quantize(matrix(48, 64), [target(granularity)])
    monkeypatch.setattr(hardware, "support", lambda _: RTX_5090)
    for left, right in [(a, b), (b, a)]:
        assert_product(kernels.scaled_mm(left, right, torch.bfloat16), left, right)
    assert bf16_matmuls == [(torch.bfloat16, torch.bfloat16)] * 2


def test_blocks_that_do_not_line_up_are_emulated(bf16_matmuls, monkeypatch):  # noqa: F811
    a, b = operands((5, 7, 40))
    halved = a._replace(scale=a.scale.repeat_interleave(2, 1)[:, :5], block=(1, 8))
    by_row = a._replace(outer=a.outer * torch.arange(5.0)[:, None])
    monkeypatch.setattr(hardware, "support", lambda _: RTX_5090)
    for left in (halved, by_row, cast(matrix(5, 40), start=(0, 3))):
        assert_product(kernels.scaled_mm(left, b, torch.float32), left, b)
    assert len(bf16_matmuls) == 3


@pytest.mark.parametrize("value", [math.inf, math.nan, 0.0])
def test_inf_nan_and_zeros_reach_the_output(value):
    x = torch.zeros(5, 40)
    x[4, 39] = value
    with cublas.checking():
        out = kernels.scaled_mm(cast(x), cast(matrix(7, 40)), torch.bfloat16)
    assert (out == 0 if value == 0 else out[4].isnan()).all()


def test_empty_dims():
    for m, n, k in [(0, 7, 40), (5, 0, 40), (5, 7, 0)]:
        a, b = (kernels.quantize(matrix(rows, k), [Target(NVFP4)])[0] for rows in (m, n))
        with cublas.checking():
            out = kernels.scaled_mm(a, b, torch.bfloat16, bias=torch.ones(n))
        assert torch.equal(out, torch.ones(m, n, dtype=torch.bfloat16))


@pytest.mark.parametrize("compiles", sampled([False, True], False))
def test_a_layer_has_three_native_matmuls_with_the_values_of_the_emulation(compiles):
    torch.compiler.reset()
    layer, x, grad = Float8Linear(72, 40, config="nvfp4"), matrix(37, 72), matrix(37, 40)

    def step(module):
        y = module(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)

    expected = step(layer)
    with cublas.checking() as calls:
        actual = step(torch.compile(layer, backend="aot_eager") if compiles else layer)
    assert [kind for kind, _ in calls] == ["nvfp4"] * 3
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < 1e-6


def problem(dims, sizes, device="cpu", form="along K"):
    """Each group has its own outer scale, which its rows of padding lack, as after a dispatch."""
    (n, k), owners = sizes, torch.tensor(OWNERS)
    groups = Groups(torch.tensor([TILE, 3 * TILE], dtype=torch.int32).to(device), owners.to(device))

    def tokens(width, dim):
        x = matrix(len(OWNERS) * TILE, width) * 64 ** owners.repeat_interleave(TILE)[:, None]
        x[112:TILE] = x[2 * TILE + 16 : 3 * TILE] = 0
        x[3 * TILE :] = torch.nan  # which must reach no result
        amax = reference.amax(x, (TILE, None), (0, 0))
        amax[1:3] = amax[1:3].amax()
        format = NVFP4._replace(block=(1, 16) if dim else (16, 1))
        (q,) = kernels.quantize(
            x, [Target(format, dim, outer_amax=amax.repeat_interleave(TILE, 0))]
        )
        return q._replace(outer=q.outer * x.any(1, keepdim=True), swizzled=None)

    if dims == (0, 0):
        a, b = tokens(n, 0), tokens(k, 0)
    else:
        weights = matrix(2 * n, k).view(2, n, k) * torch.tensor([1, 0.01])[:, None, None]
        a, b = tokens(k, 1), cast(weights, (16, 16), form=form)
        b = b if dims[1] else b.t()
    return *(q.map(lambda part: part.to(device)) for q in (a, b)), groups


@each_dims
@pytest.mark.parametrize("form", sampled(FORMS, "across K"))
def test_the_loop_and_the_native_grouped_kernel(dims, form):
    a, b, groups = problem(dims, (160, 256), form=form)
    with grouped_blas.checking() as kinds:
        for emulate in (False, True):
            out = kernels.grouped_mm(a, b, groups, torch.bfloat16, dims=dims, emulate=emulate)
            assert_grouped_product(out, a, b, dims)
    assert kinds == ["nvfp4"]


def beside_the_loop():
    """Checks each matmul alone: in four bits, a sum that rounds otherwise moves later casts far."""
    grouped_mm = kernels.grouped_mm

    def checked(*arguments, **options):
        out = grouped_mm(*arguments, **options | {"clears": True})
        assert relative_error(out, grouped_mm(*arguments, **options | {"emulate": True})) < 1e-3
        return out

    return mock.patch.object(kernels, "grouped_mm", side_effect=checked)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_matmul_of_an_expert_layer_is_native_and_gives_the_loops_values(transposed):
    with grouped_blas.checking() as kinds, beside_the_loop():
        results(*layer_and_batch("nvfp4", "cpu", count=5, tokens=300, transposed=transposed))
    assert kinds == ["nvfp4"] * 6
    results(*layer_and_batch("nvfp4", "meta", transposed=transposed))


@contextlib.contextmanager
def interpreting_as(gpu, device):
    """The interpreter lacks `dot_scaled` for e4m3 scales. A real GPU stays what it is."""
    if device != "cpu":
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def values(data, scales):
        scales = torch.from_numpy(scales.data.copy()).view(torch.float8_e4m3fn).double()
        return cublas.e2m1_values(torch.from_numpy(data.copy())) * scales.repeat_interleave(16, 1)

    def dot_scaled(_, a, a_scales, a_format, b, b_scales, b_format, fast, a_packs, b_packs, total):
        assert (a_format.name, b_format.name, a_packs, b_packs) == ("E2M1", "E2M1", True, True)
        product = values(a.data, a_scales) @ values(b.data.T, b_scales).t()
        return TensorHandle(product.float().numpy() + total.data, total.dtype.scalar)

    with (
        cublas.checking(gpu),
        mock.patch.object(InterpreterBuilder, "create_dot_scaled", dot_scaled, create=True),
    ):
        yield


@on_triton
@each_dims
@pytest.mark.parametrize("gpu", sampled(["TMA", "pointers", "bfloat16"], "TMA", "bfloat16"))
def test_triton(device, gpu, dims):
    support = A100 if gpu == "bfloat16" else RTX_5090._replace(has_tma=gpu == "TMA")
    sizes = {(1, 1): (130, 256), (1, 0): (40, 151), (0, 0): (130, 20)}[dims]
    a, b, groups = problem(dims, sizes, device, "along K" if dims[1] else "across K")
    with interpreting_as(support, device), launches() as names:
        out = kernels.grouped_mm(a, b, groups, torch.float32, dims=dims)
        first = "repack" if hardware.support(out.device).triton_takes_nvfp4 else "decode"
    assert names == [first, first, "matmul"]
    assert_grouped_product(out, a, b, dims)


@on_triton
@pytest.mark.parametrize("dims", [(1, 1), (0, 0)], ids=str)
def test_triton_multiplies_four_bits_by_float8(device, dims):
    a, b, groups = problem(dims, (24, 40), device)
    (a,) = kernels.quantize(kernels.dequantize(a), [target("mx", dims[0], dtypes(device)[0])])
    with interpreting_as(RTX_5090, device):
        out = kernels.grouped_mm(a, b, groups, torch.float32, dims=dims)
    assert_grouped_product(out, a, b, dims)


@on_triton
def test_triton_decodes_tokens_under_their_experts_outer_scales(device):
    for dims in [(1, 1), (0, 0)]:
        q, _, _ = problem(dims, (24, 40), device)
        for each in (q, q.t()):
            with launches() as names:
                assert_same(decode(each, torch.float32), reference.dequantize(each))
            assert names == ["decode"]


@pytest.mark.exhaustive
@on_triton
@pytest.mark.parametrize("gpu", [B200, RTX_5090], ids=["B200", "RTX 5090"])
def test_an_expert_layer_gives_its_triton_casts_to_each_kernel(device, gpu):
    checking = grouped_blas.checking(gpu) if device == "cpu" else contextlib.nullcontext()
    with interpreting_as(gpu, device), checking, beside_the_loop() as calls:
        results(*layer_and_batch("nvfp4", device))
    assert calls.call_count == 6


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_values_on_a_gpu(form, out_dtype):
    for sizes, start in [*PROBLEMS, ((1023, 1040, 2080), (0, 0, 0))]:
        a, b = operands(sizes, start, form, "cuda")
        bias = torch.randn(sizes[1], device="cuda")
        assert_product(kernels.scaled_mm(a, b, out_dtype, bias=bias), a, b, bias, 2**-8)


@pytest.mark.gpu
@each_dims
@pytest.mark.parametrize("sizes", [(1280, 1152), (1296, 1184)], ids=str)
def test_grouped_values_on_a_gpu(dims, sizes):
    a, b, groups = problem(dims, sizes, "cuda", "along K" if dims[1] else "across K")
    assert_grouped_product(kernels.grouped_mm(a, b, groups, torch.bfloat16, dims=dims), a, b, dims)
