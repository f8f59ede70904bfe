"""Brings two operands into a form that PyTorch's scaled matmul takes on every GPU that has it.

A scale can always be repeated over smaller blocks, so each pair of operands goes to the coarsest
kind of native matmul that can express both.
"""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import copy, hardware
from fp8dist.kernels.cast.reference import float_scale
from fp8dist.kernels.copy.reference import swizzle
from fp8dist.kernels.grid import round_up, spread
from fp8dist.kernels.hardware import E4M3_DTYPES, Kind
from fp8dist.kernels.matmul import two_levels
from fp8dist.kernels.padding import ALIGNMENT, pad
from fp8dist.kernels.quantized import NVFP4_BLOCK, Quantized

_K_EXTENT = {"blockwise": 128, "mx": 32}
_HALF = (torch.bfloat16, torch.float16)


def kind_of(a: Quantized, b: Quantized) -> Kind | None:
    """The coarsest arrangement of scales that fits `a` and `b`, if there is one."""
    if a.outer is not None or b.outer is not None:
        has_one_outer = all([q.outer is not None and q.outer.numel() == 1 for q in (a, b)])  # noqa: C419
        return "nvfp4" if has_one_outer and are_nvfp4(a, b) else None
    if a.scale.shape[1] == 1 and b.scale.shape[1] == 1:
        return "tensorwise" if a.block[0] is None and b.block[0] is None else "rowwise"
    split = _split_along_k(a, b)
    if split[0].offset[1] != split[-1].offset[1]:
        return None
    extents = split[0].block[1], split[-1].block[1]
    if extents == (128, 128):
        return "blockwise"
    if extents == (32, 32) and a.scale.dtype == b.scale.dtype == torch.uint8:
        return "mx"
    return None


def are_nvfp4(a: Quantized, b: Quantized) -> bool:
    """Whether both have four bits, and the same blocks of 16 along their last dim."""
    have_outer = a.outer is not None and b.outer is not None
    return have_outer and a.block[-1] == b.block[-1] == NVFP4_BLOCK and a.offset[-1] == b.offset[-1]


def repacked(q: Quantized, rows: int) -> tuple[Tensor, Tensor]:
    """`copy.repack`, with the least padding along K that aligns the rows."""
    return copy.repack(q, rows, round_up(q.offset[-1] + q.shape[-1], 2 * ALIGNMENT))


def _split_along_k(a: Quantized, b: Quantized) -> list[Quantized]:
    # A finite block may cover all of K. PyTorch then sees rowwise scales, whose rules apply.
    return [q for q in (a, b) if q.scale.shape[1] != 1]


def scaled_mm(
    a: Quantized,
    b: Quantized,
    kind: Kind,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
) -> Tensor:
    """`a @ b.T + bias` by one native matmul. No dim is empty, and `bias` has `out_dtype`."""
    m, n = a.shape[0], b.shape[0]
    padded_n = round_up(n, ALIGNMENT)
    # The rowwise kernel takes only an e4m3 `b`, writes few dtypes, and may have a flaw. Other cases
    # multiply bare bytes and scale a float32 product, since rounding it first would lose bits.
    scale_after = kind == "rowwise" and not (
        b.data.dtype in E4M3_DTYPES and _rowwise_serves(out_dtype, a.data.device, fast_accum)
    )
    direct = out_dtype in _HALF and not scale_after  # float32 output takes no bias
    fused = None
    if direct and bias is not None:
        fused = aligned(pad(bias, 0, 0, padded_n - n).contiguous())
    elif direct and kind == "rowwise" and out_dtype == torch.float16:
        # Without a bias, PyTorch's CUTLASS kernel writes bfloat16 bits into a float16 result.
        fused = a.data.new_zeros(padded_n, dtype=out_dtype)
    dtype = out_dtype if direct else torch.float32
    if kind == "nvfp4":
        (x, scales_a), (y, scales_b) = _in_four_bits(a, m), _in_four_bits(b, padded_n)
        out = two_levels.scaled_mm(x, y.t(), scales_a, scales_b, fused, dtype)
    else:
        x, y, scale_a, scale_b = _in_float8(a, b, kind, padded_n, scale_after)
        fast_accum = fast_accum and kind not in _K_EXTENT
        out = compat.scaled_mm(x, y.t(), scale_a, scale_b, fused, dtype, fast_accum)

    if not (compat.known_true(x.shape[0] == m) and compat.known_true(padded_n == n)):
        out = out.narrow(0, 0, m).narrow(1, 0, n).clone(memory_format=torch.contiguous_format)
    if direct:
        return out
    if scale_after:
        out = out * (float_scale(_per_row(a)) * float_scale(_per_row(b)).t())
    return compat.as_dtype(out if bias is None else out + bias, out_dtype)


def _in_four_bits(q: Quantized, rows: int) -> tuple[Tensor, list[Tensor]]:
    """The padded bytes, and both levels of scales."""
    assert q.outer is not None
    data, scale = repacked(q, rows)
    return data, [scale, q.outer.view(1)]


def _in_float8(
    a: Quantized, b: Quantized, kind: Kind, n: int, scale_after: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The padded data of `a`, that of `b` with `n` rows, and their scales."""
    (m, k), blocks, before = a.shape, 1, 0
    if kind in _K_EXTENT:
        # K is padded to whole blocks at both ends, since a shard can start inside one.
        blocks = max(a.scale.shape[1], b.scale.shape[1])
        if kind == "mx" and not _swizzles(a.data.device):
            blocks = round_up(blocks, 4)  # AMD's kernel takes K in multiples of 128
        before = (a if a.scale.shape[1] != 1 else b).offset[1]
        m, k = round_up(m, ALIGNMENT), blocks * _K_EXTENT[kind]
    else:
        # If one block covers K, its cast has padded it to the block's end already.
        k = round_up(k, a.block[1] if a.block[1] in (32, 128) else ALIGNMENT)
    x, y = copy.dense(a.data, m, k, before), copy.dense(b.data, n, k, before)
    if scale_after:
        scale_a = scale_b = a.data.new_ones((1, 1), dtype=torch.float32)
    else:
        scale_a, scale_b = _scales(a, b, kind, m, n, blocks)
    return x, y, aligned(scale_a), aligned(scale_b)


@compat.constant_result
def _rowwise_serves(dtype: torch.dtype, device: torch.device, fast_accum: bool) -> bool:
    support = hardware.support(device)
    return dtype in support.rowwise_outputs and not support.avoids("rowwise", fast_accum)


@compat.constant_result
def _swizzles(device: torch.device) -> bool:
    return hardware.support(device).swizzles_mx


def _scales(
    a: Quantized, b: Quantized, kind: Kind, m: int, n: int, blocks: int
) -> tuple[Tensor, Tensor]:
    """The scales as the kernel reads them, for `m` and `n` padded rows and `blocks` along K."""
    if kind == "tensorwise":
        return float_scale(a.scale), float_scale(b.scale)
    if kind == "mx":
        return _mx_scales(a, blocks), _mx_scales(b, blocks)

    scale_a = _column_major(a, m, blocks)
    # cuBLAS reads 128×128 scales with a stride rounded up to 4, which this op cannot describe.
    square = kind == "blockwise" and b.block == (128, 128) and b.offset[0] == 0
    if square and b.scale.shape[1] == blocks and blocks % 4 == 0:
        return scale_a, float_scale(b.scale).contiguous().t()
    return scale_a, _column_major(b, n, blocks).t()


def _column_major(q: Quantized, rows: int, blocks: int) -> Tensor:
    """Float scales as a dense, column-major matrix of (padded rows, blocks along K)."""
    scale = q.scale
    if q.block[0] == 1 and not compat.is_tracing():
        dense = scale.stride(0) == 1 and (blocks == 1 or scale.stride(1) == rows)
        if dense and scale.shape == (rows, blocks):  # as the Triton kernels write them
            return float_scale(scale)
    scale = float_scale(_per_row(q, blocks)).t()
    scale = pad(scale, 1, 0, rows - q.shape[0], value=1).contiguous()
    if not compat.known_true(scale.stride(1) == 1):  # even one row's stride is checked
        scale = scale.clone(memory_format=torch.contiguous_format)
    return scale.t()


def _mx_scales(q: Quantized, blocks: int) -> Tensor:
    ready = q.swizzled_scale()
    if ready is not None and q.block == (1, 32) and q.scale.shape[1] == blocks:
        return ready
    scale = _per_row(q, blocks)
    if _swizzles(scale.device):
        return swizzle(scale)
    # AMD's kernel reads them row by row, but PyTorch expects as many as after a swizzle.
    rows = scale.shape[0]
    return pad(scale, 0, 0, round_up(rows, 128) - rows).contiguous().view(torch.float8_e8m0fnu)


def _per_row(q: Quantized, blocks: int = 1) -> Tensor:
    """The scales of `q`, with a row for each row of its data and a column for each block."""
    scale = spread(q.scale, q.shape, (q.block[0], None), q.offset)
    if scale.shape[1] != 1:
        scale = pad(scale, 1, 0, blocks - scale.shape[1])
    return scale.expand(q.shape[0], blocks)


def aligned(x: Tensor) -> Tensor:
    """`x` at an address that cuBLAS takes. A slice of a table of scales may not have one."""
    if compat.is_tracing() or x.storage_offset() * x.element_size() % ALIGNMENT == 0:
        return x
    return x.clone()
