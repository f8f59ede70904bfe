"""A stand-in for the GPU's scaled matmul: its rules for operands, and how it reads their memory.

The rules are those of PyTorch's `ScaledBlas.cpp` and of cuBLAS, taking the strictest GPU for each.
"""

import contextlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F

from fp8dist import compat
from fp8dist.kernels import hardware

ANY_GPU = hardware.support(torch.device("meta"))
GFX950 = hardware.amd_support("gfx950", (7, 0))


def ceil_div(size, block):
    return -(-size // block)


def check_operands(a, b, scale_a, scale_b, bias, out_dtype, fast_accum, gpu=ANY_GPU):
    """Asserts that every GPU like `gpu` takes the call. Returns the kind of matmul."""
    (m, k), n = a.shape, b.shape[1]
    assert a.stride() == (k, 1)
    assert b.stride() == (1, k)
    assert k % 16 == n % 16 == 0
    assert a.dtype in hardware.E4M3_DTYPES or b.dtype in hardware.E4M3_DTYPES
    assert out_dtype in (torch.float32, torch.bfloat16, torch.float16)
    for x in (a, b, scale_a, scale_b, bias):
        assert x is None or x.storage_offset() * x.element_size() % 16 == 0
    if bias is not None:
        assert bias.dtype == out_dtype != torch.float32
        assert (bias.shape, bias.stride()) == ((n,), (1,))

    if scale_a.dtype == torch.float8_e8m0fnu:
        assert k % 32 == 0
        for scale, rows in ((scale_a, m), (scale_b, n)):
            assert scale.dtype == torch.float8_e8m0fnu
            assert scale.is_contiguous()
            assert scale.numel() == ceil_div(rows, 128) * 128 * ceil_div(k, 128) * 4
        if gpu.swizzles_mx:
            return "mx"
        assert m % 16 == k % 128 == 0
        assert out_dtype != torch.float32
        return "mx by rows"
    assert scale_a.dtype == scale_b.dtype == torch.float32
    if scale_a.numel() == scale_b.numel() == 1:
        return "tensorwise"
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        assert scale_a.stride(0) == scale_b.stride(1) == 1
        assert b.dtype in hardware.E4M3_DTYPES
        assert out_dtype in gpu.rowwise_outputs
        assert out_dtype == torch.bfloat16 or bias is not None  # or CUTLASS writes bfloat16 bits
        return "rowwise"
    blocks = ceil_div(k, 128)
    assert not fast_accum
    assert m % 4 == 0
    assert (scale_a.shape, scale_a.stride()) == ((m, blocks), (1, m))
    if scale_b.shape == (blocks, n):
        assert scale_b.is_contiguous()
        return "1x128"
    assert scale_b.shape == (blocks, ceil_div(n, 128))
    assert scale_b.t().is_contiguous()
    assert blocks % 4 == 0  # cuBLAS rounds the stride up
    return "128x128"


def multiply(kind, a, b, scale_a, scale_b, bias, out_dtype):
    k = torch.arange(a.shape[1])

    def values(data, scale, rows_per_scale=1):
        row = torch.arange(len(data))[:, None]
        if kind == "mx":
            tile = row // 128 * ceil_div(len(k), 128) + k // 128
            within = row % 32 * 16 + row % 128 // 32 * 4 + k // 32 % 4
            scale = scale.flatten().double()[tile * 512 + within]
        elif kind == "mx by rows":
            scale = scale.flatten().double()[row * (len(k) // 32) + k // 32]
        elif kind in ("1x128", "128x128"):
            scale = scale[row // rows_per_scale, k // 128]
        return data.double() * scale

    scale_b = scale_b if kind.startswith("mx") else scale_b.t()
    out = values(a, scale_a) @ values(b.t(), scale_b, 128 if kind == "128x128" else 1).t()
    return (out if bias is None else out + bias).to(out_dtype)


def check_four_bits(data, scales, levels, swizzles):
    """Of an operand whose last dim is K."""
    assert data.dtype == torch.float4_e2m1fn_x2
    assert data.is_contiguous()
    assert data.stride()[-2:] == (data.shape[-1], 1)
    assert data.shape[-1] % 16 == data.storage_offset() % 16 == 0
    assert levels == [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    assert swizzles == [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    blocks, outer = scales
    assert (blocks.dtype, outer.dtype, outer.ndim) == (torch.float8_e4m3fn, torch.float32, 1)
    assert blocks.is_contiguous()
    assert blocks.storage_offset() % 16 == 0
    *stack, rows, cols = data.shape
    tiles = ceil_div(rows, 128) * ceil_div(cols, 32)
    assert blocks.numel() == (stack[0] if stack else 1) * tiles * 512


def e2m1_values(data):
    """Of bytes that hold neighbours along the last dim, the earlier in their low half."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    pairs = data.view(torch.uint8).long()
    return torch.cat([sizes, -sizes])[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]


def nvfp4_values(data, blocks, outer):
    """A matrix of (rows, K), with its scales where cuBLAS's manual has them."""
    values, blocks = e2m1_values(data), blocks.flatten().double()
    row, block = torch.arange(len(values))[:, None], torch.arange(values.shape[1]) // 16
    tile = row // 128 * ceil_div(len(block), 64) + block // 4
    return values * blocks[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] * outer


@contextlib.contextmanager
def checking(gpu=ANY_GPU):
    """Checks each native matmul, and yields a list of their kinds and whether they fuse a bias.

    Meta tensors go on to PyTorch's own checks. CPU tensors are multiplied here. Both count
    as being on `gpu`.
    """
    calls, native, native_nvfp4 = [], compat.scaled_mm, F.scaled_mm

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, fast_accum):
        kind = check_operands(a, b, scale_a, scale_b, bias, out_dtype, fast_accum, gpu)
        calls.append((kind, bias is not None))
        if a.is_meta:
            return native(a, b, scale_a, scale_b, bias, out_dtype, fast_accum)
        return multiply(kind, a, b, scale_a, scale_b, bias, out_dtype)

    def nvfp4_mm(*arguments):
        a, b, scales_a, levels_a, scales_b, levels_b, swizzles_a, swizzles_b, bias, dtype = (
            arguments
        )
        check_four_bits(a, scales_a, levels_a, swizzles_a)
        check_four_bits(b.t(), scales_b, levels_b, swizzles_b)
        assert b.shape[1] % 16 == 0
        assert scales_a[1].shape == scales_b[1].shape == (1,)
        assert dtype in (torch.float32, torch.bfloat16, torch.float16)
        assert bias is None or (bias.dtype == dtype != torch.float32 and bias.stride() == (1,))
        calls.append(("nvfp4", bias is not None))
        if a.is_meta:
            return native_nvfp4(*arguments)
        out = nvfp4_values(a, *scales_a) @ nvfp4_values(b.t(), *scales_b).t()
        return (out if bias is None else out + bias).to(dtype)

    with (
        mock.patch.object(compat, "scaled_mm", scaled_mm),
        mock.patch.object(F, "scaled_mm", nvfp4_mm),
        mock.patch.object(hardware, "support", return_value=gpu),
    ):
        _forget_plans()
        yield calls
    _forget_plans()


def _forget_plans():
    """They depend on what the device supports."""
    for name in ("fp8dist.kernels.cast.plans", "fp8dist.kernels.cast.nvfp4.plans"):
        if plans := sys.modules.get(name):
            plans.quantize.cache_clear()
