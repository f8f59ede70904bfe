"""A stand-in for the GPU's grouped matmuls: their rules for operands, and how they read memory.

The rules are those of PyTorch's `GroupedBlas.cpp`. Rows past the last group come back as NaN.
"""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F

from fp8dist import compat
from tests.kernels import cublas
from tests.kernels.cublas import ceil_div


def check_operands(a, b, ends):
    assert (ends.dtype, ends.stride()) == (torch.int32, (1,))
    assert len(ends) < 1024
    for x in (a, b):
        *outer, inner = sorted(x.stride(), reverse=True)
        assert inner == 1
        assert all(n * x.element_size() % 16 == 0 for n in (*outer, x.storage_offset()))


def check_scaled_operands(a, b, scale_a, scale_b, ends):
    """Returns the kind of matmul."""
    (m, k), n, count = a.shape, b.shape[-1], len(ends)
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a.stride(1) == b.stride(-2) == 1
    assert k % 16 == n % 16 == 0
    assert scale_a.is_contiguous()
    assert scale_b.is_contiguous()
    if scale_a.dtype == scale_b.dtype == torch.float32:
        shapes = ((m,), (count, n)) if b.ndim == 3 else ((count * m,), (count * n,))
        assert (scale_a.shape, scale_b.shape) == shapes
        return "rowwise"
    assert scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu
    down, across, blocks = ceil_div(m, 128) * 128, ceil_div(n, 128) * 128, ceil_div(k, 128) * 4
    assert scale_a.shape == (down, blocks)
    assert scale_b.shape == ((count, across * blocks) if b.ndim == 3 else (across, blocks))
    return "mx"


def multiply(kind, a, b, scale_a, scale_b, ends):
    (m, k), n = a.shape, b.shape[-1]
    shape = (m, n) if b.ndim == 3 else (len(ends), m, n)
    out = torch.full(shape, torch.nan, dtype=torch.bfloat16)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        assert end > start
        assert (end - start) % 32 == 0
        if b.ndim == 3:
            x, y, result = a[start:end], b[group], out[start:end]
        else:
            x, y, result = a[:, start:end], b[start:end], out[group]
        if kind == "bf16":
            result.copy_(x.double() @ y.double())
            continue
        if kind == "rowwise" and b.ndim == 3:
            scales = scale_a[start:end, None], scale_b[group, None]
        elif kind == "rowwise":
            scales = scale_a.view(-1, m, 1)[group], scale_b.view(-1, 1, n)[group]
        elif b.ndim == 3:
            scales = scale_a.flatten()[start * k // 32 :], scale_b[group]
        else:
            scales = (scale.flatten()[len(scale) * start // 32 :] for scale in (scale_a, scale_b))
        result.copy_(cublas.multiply(kind, x, y, *scales, None, out.dtype))
    return out


def multiply_nvfp4(a, b, scales_a, scales_b, ends):
    """With each group's addresses as MSLK's `set_grouped_gemm_args_kernel` finds them."""
    (m, k), n, (x_scale, x_outer), (y_scale, y_outer) = a.shape, b.shape[-1], scales_a, scales_b
    shape = (m, n) if b.ndim == 3 else (len(ends), m, n)
    out = torch.full(shape, torch.nan, dtype=torch.bfloat16)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            x, y, result = a[start:end], b[group].t(), out[start:end]
            firsts = start * ceil_div(k, 32) * 4, group * y_scale.shape[1]
        else:
            x, y, result = a[:, start // 2 : end // 2], b[start // 2 : end // 2].t(), out[group]
            firsts = (ceil_div(rows, 128) * 128 * start // 16 for rows in (m, n))
        x_first, y_first = firsts
        x = cublas.nvfp4_values(x, x_scale.flatten()[x_first:], x_outer[group])
        result.copy_(x @ cublas.nvfp4_values(y, y_scale.flatten()[y_first:], y_outer[group]).t())
    return out


@contextlib.contextmanager
def checking(gpu=cublas.ANY_GPU):
    """`cublas.checking` for the grouped matmuls. Yields a list of their kinds."""
    kinds, native_scaled, native_plain = [], compat.scaled_grouped_mm, compat.grouped_mm

    def scaled(a, b, scale_a, scale_b, ends, fast_accum):
        check_operands(a, b, ends)
        kinds.append(check_scaled_operands(a, b, scale_a, scale_b, ends))
        if a.is_meta:
            return native_scaled(a, b, scale_a, scale_b, ends, fast_accum)
        return multiply(kinds[-1], a, b, scale_a, scale_b, ends)

    def nvfp4(a, b, scales_a, levels_a, scales_b, levels_b, swizzles_a, swizzles_b, offs):
        check_operands(a, b, offs)
        cublas.check_four_bits(a, scales_a, levels_a, swizzles_a)
        cublas.check_four_bits(b.mT, scales_b, levels_b, swizzles_b)
        assert scales_a[1].shape == scales_b[1].shape == offs.shape
        assert scales_a[0].ndim == scales_b[0].ndim == 2
        assert b.shape[-1] % 16 == 0
        kinds.append("nvfp4")
        return multiply_nvfp4(a, b, scales_a, scales_b, offs)

    def plain(a, b, ends):
        check_operands(a, b, ends)
        assert a.dtype == b.dtype == torch.bfloat16
        kinds.append("bf16")
        return native_plain(a, b, ends) if a.is_meta else multiply("bf16", a, b, None, None, ends)

    with (
        cublas.checking(gpu),
        mock.patch.object(compat, "scaled_grouped_mm", scaled),
        mock.patch.object(compat, "grouped_mm", plain),
        mock.patch.object(F, "scaled_grouped_mm", nvfp4),
    ):
        yield kinds
