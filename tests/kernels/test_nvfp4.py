"""The cast to NVFP4, its packed bytes, and the kernel that decodes them."""

import itertools
import re
from unittest import mock

import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from fp8dist import kernels
from fp8dist.diagnostics.compare import moved_to, sample_matrix
from fp8dist.kernels import Target, packing
from fp8dist.kernels.cast import reference
from fp8dist.kernels.cast.nvfp4 import reference as nvfp4
from fp8dist.kernels.quantized import FOUR_OVER_SIX, NVFP4
from fp8dist.tensor import blocks
from fp8dist.weights.frozen import stored_as
from tests.helpers import assert_identical, relative_error, sampled
from tests.kernels.interpreter import on_triton

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def cast(x, format=NVFP4, transposed=False, start=None):
    target = stored_as(format, x.ndim, transposed=transposed)
    return kernels.quantize(x, [target], start or (0,) * x.ndim)[0]


def raw(q):
    return [part.view(torch.uint8) for part in q.parts[:2]] + [q.outer]


def test_every_byte_holds_two_values_with_the_earlier_in_its_low_half():
    data = torch.arange(256, dtype=torch.uint8)
    table = torch.tensor(VALUES + [-v for v in VALUES])
    values = packing.unpack(data, packing.Packing(0))
    assert_identical(values.float(), torch.cartesian_prod(table, table).flip(1).flatten())
    assert_identical(packing.pack(values, 0)[0], data)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bytes_are_torchaos(dtype):
    x = sample_matrix(128, 256).to(dtype)
    x[0], x[1, :16] = 0, -0.0
    x[2, :16] = x.abs().max() * torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) / 6
    outer = per_tensor_amax_to_scale(x.abs().max())
    scale, data = nvfp4_quantize(x, 16, outer)
    assert_identical(raw(cast(x)), [data, scale.view(torch.uint8), outer.view(1, 1)])


@pytest.mark.parametrize("format", [NVFP4, FOUR_OVER_SIX])
def test_any_shape_is_cast_as_if_it_were_padded_transposed_or_alone(format):
    stack = sample_matrix(3 * 21, 37).view(3, 21, 37)
    q = cast(stack, format)
    assert (q.shape, q.data.shape, q.scale.shape) == ((3, 21, 37), (3, 21, 19), (3, 21, 3))
    assert_identical(raw(cast(stack.mT.contiguous(), format, transposed=True).t()), raw(q))
    with mock.patch.object(nvfp4, "_AT_ONCE", 100):
        assert_identical(raw(cast(stack, format)), raw(q))
    for at, matrix in enumerate(stack):
        padded = kernels.dequantize(cast(torch.nn.functional.pad(matrix, (0, 11)), format))
        assert_identical(kernels.dequantize(blocks.select(q, 0, at)), padded[:, :37])
    for shape in [(0, 5), (5, 0), (0, 4, 4), (1, 1)]:
        assert_identical(kernels.dequantize(cast(torch.zeros(shape), format)), torch.zeros(shape))


@pytest.mark.parametrize("format", [NVFP4, FOUR_OVER_SIX])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_all_of_its_matrix_and_in_no_other(format, poison):
    stack = torch.randn(2, 4, 40)
    stack[1, 2, 3] = poison
    values = kernels.dequantize(cast(stack, format))
    assert values[1].isnan().all()
    assert_identical(values[0], kernels.dequantize(cast(stack[0], format)))


@pytest.mark.parametrize("size", [1e-9, 1, 1e37])
def test_four_over_six_is_better_and_worse_in_no_block(size):
    x = torch.randn(64, 256) * size
    q = cast(x, FOUR_OVER_SIX)
    (to_six,) = kernels.quantize(x, [Target(NVFP4, outer_amax=q.outer * 2688)])
    plain, better = (kernels.dequantize(each).double() for each in (to_six, q))
    errors = [((y - x) / size).square().view(-1, 16).sum(1) for y in (plain, better)]
    assert (errors[1] <= errors[0] * 1.0001).all()
    assert errors[1].sum() < 0.9 * errors[0].sum()
    assert relative_error(plain / size, x / size) < 0.1


def test_four_over_six_is_exact_in_bf16_and_keeps_its_own_values():
    values = kernels.dequantize(cast(torch.randn(64, 256) * torch.rand(64, 1), FOUR_OVER_SIX))
    assert_identical(values.bfloat16().float(), values)
    for amax in (None, 5 * values.abs().amax((0, 1), True)):
        (again,) = kernels.quantize(values, [Target(FOUR_OVER_SIX, outer_amax=amax)])
        assert_identical(kernels.dequantize(again), values)


def test_square_tiles_make_a_matrix_and_its_transpose_the_same_numbers():
    x, tiles = sample_matrix(40, 50), NVFP4._replace(block=(16, 16))
    along, across = kernels.quantize(x, [Target(tiles, 1), Target(tiles, 0)])
    assert (along.packing.dim, across.packing.dim) == (1, 0)
    assert_identical(kernels.dequantize(along), kernels.dequantize(across))


@pytest.mark.parametrize("transposed", [False, True])
def test_cuts_and_padding_keep_the_values_inside_bytes_and_blocks(transposed):
    q = cast(sample_matrix(3 * 35, 35).view(3, 35, 35), transposed=transposed)
    values = kernels.dequantize(q)
    for dim, start, length in itertools.product(range(3), (0, 1, 2, 17), (0, 1, 2, 17)):
        if start + length <= q.shape[dim]:
            part = blocks.narrow(q, dim, start, length)
            assert_identical(kernels.dequantize(part), values.narrow(dim, start, length))
            padded = kernels.dequantize(blocks.pad(part, dim, 3)).split([length, 3], dim)
            assert_identical(padded[0], values.narrow(dim, start, length))
            assert not padded[1].any()


@on_triton
def test_the_kernel_gives_the_references_bits(device):
    from fp8dist.kernels.decode import kernels as triton_kernels

    matrix = cast(sample_matrix(37, 301))
    every_scale = torch.arange(37 * 19).view(37, 19).to(torch.uint8).view(torch.float8_e4m3fn)
    stack = sample_matrix(3 * 35, 21).view(3, 35, 21)
    cases = [
        (matrix._replace(scale=every_scale), torch.float32),
        (matrix.t(), torch.bfloat16),
        (blocks.narrow(matrix, 1, 6, 281), torch.float16),
        (blocks.refine(blocks.narrow(matrix, 1, 4, 40), 1, 4), torch.bfloat16),
        (cast(stack), torch.bfloat16),
        (cast(stack, transposed=True, start=(0, 7, 0)), torch.bfloat16),
        (cast(stack, transposed=True).t(), torch.float32),
        (cast(stack[0], NVFP4._replace(block=(16, 16)), start=(3, 8)), torch.float32),
    ]
    with mock.patch.object(triton_kernels, "_plan", wraps=triton_kernels._plan) as plan:
        for q, dtype in cases:
            decoded = kernels.decode(moved_to(q, device), dtype)
            assert_identical(decoded.cpu(), reference.dequantize(q).to(dtype))
    assert all(triton_kernels._plan(*call.args) for call in plan.call_args_list)
    assert plan.call_count == len(cases)
    assert_identical(raw(moved_to(cast(stack.to(device)), "cpu")), raw(cast(stack)))


@pytest.mark.parametrize(
    "gpu", sampled(["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"], "sm_80")
)
def test_it_builds_and_moves_vectors_without_spills(gpu):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    weights = [
        cast(torch.empty(14336, 4096, device="meta")),
        cast(torch.empty(8, 2880, 5760, device="meta"), transposed=True).t(),
    ]
    with builds.building_for(gpu) as built:
        for q in weights:
            kernels.decode(q, torch.bfloat16)
    assert [kernel.name for kernel in built] == ["decode", "decode"]
    for kernel in built if gpu.startswith("sm") else ():
        used = builds.resources(kernel)
        assert (used["STACK"], used["REG"] <= 64) == (0, True), used
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
        assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
