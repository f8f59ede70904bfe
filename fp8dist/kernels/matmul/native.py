"""Brings two operands into a form that `aten._scaled_mm` takes on every GPU that has it.

A scale can always be repeated over smaller blocks, so each pair of operands goes to the coarsest
kind of native matmul that can express both.
"""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import copy, hardware
from fp8dist.kernels.cast.reference import float_scale
from fp8dist.kernels.grid import ceil_div, round_up, spread
from fp8dist.kernels.hardware import E4M3_DTYPES, Kind
from fp8dist.kernels.padding import ALIGNMENT, pad
from fp8dist.kernels.quantized import Quantized

_K_EXTENT = {"blockwise": 128, "mx": 32}
_HALF = (torch.bfloat16, torch.float16)


def kind_of(a: Quantized, b: Quantized) -> Kind | None:
    """The coarsest arrangement of scales that fits `a` and `b`, if there is one."""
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
    (m, k), n, device = a.shape, b.shape[0], a.data.device
    blocked = kind in _K_EXTENT
    padded_m, padded_n, blocks, before = m, round_up(n, ALIGNMENT), 1, 0
    if blocked:
        # K is padded to whole blocks at both ends, since a shard can start inside one.
        blocks = max(a.scale.shape[1], b.scale.shape[1])
        if kind == "mx" and not _swizzles(device):
            blocks = round_up(blocks, 4)  # AMD's kernel takes K in multiples of 128
        before = (a if a.scale.shape[1] != 1 else b).offset[1]
        padded_m, padded_k = round_up(m, ALIGNMENT), blocks * _K_EXTENT[kind]
    else:
        # If one block covers K, its cast has padded it to the block's end already.
        padded_k = round_up(k, a.block[1] if a.block[1] in (32, 128) else ALIGNMENT)
    data_a = copy.dense(a.data, padded_m, padded_k, before)
    data_b = copy.dense(b.data, padded_n, padded_k, before)

    # The rowwise kernel takes only an e4m3 `b`, writes few dtypes, and may have a flaw. Other cases
    # multiply bare bytes and scale a float32 product, since rounding it first would lose bits.
    scale_after = kind == "rowwise" and not (
        b.data.dtype in E4M3_DTYPES and _rowwise_serves(out_dtype, device, fast_accum)
    )
    if scale_after:
        scale_a = scale_b = a.data.new_ones((1, 1), dtype=torch.float32)
    else:
        scale_a, scale_b = _scales(a, b, kind, padded_m, padded_n, blocks)
    direct = out_dtype in _HALF and not scale_after  # float32 output takes no bias
    fused = None
    if direct and bias is not None:
        fused = aligned(pad(bias, 0, 0, padded_n - n).contiguous())
    elif direct and kind == "rowwise" and out_dtype == torch.float16:
        # Without a bias, PyTorch's CUTLASS kernel writes bfloat16 bits into a float16 result.
        fused = a.data.new_zeros(padded_n, dtype=out_dtype)
    out = compat.scaled_mm(
        data_a,
        data_b.t(),
        aligned(scale_a),
        aligned(scale_b),
        fused,
        out_dtype if direct else torch.float32,
        fast_accum and not blocked,
    )

    if not (compat.known_true(padded_m == m) and compat.known_true(padded_n == n)):
        out = out.narrow(0, 0, m).narrow(1, 0, n).clone(memory_format=torch.contiguous_format)
    if direct:
        return out
    if scale_after:
        out = out * (float_scale(_per_row(a)) * float_scale(_per_row(b)).t())
    return compat.as_dtype(out if bias is None else out + bias, out_dtype)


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


def swizzle(scale: Tensor) -> Tensor:
    """Lays e8m0 scales out for Blackwell, in tiles of 128 rows by 4 blocks.

    Within a tile, the scale of row `r` and block `c` is byte `16 * (r % 32) + 4 * (r // 32) + c`.
    """
    rows, blocks = scale.shape
    scale = pad(scale, 0, 0, round_up(rows, 128) - rows)
    scale = pad(scale, 1, 0, round_up(blocks, 4) - blocks)
    tiles = scale.reshape(ceil_div(rows, 128), 4, 32, ceil_div(blocks, 4), 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


def aligned(x: Tensor) -> Tensor:
    """`x` at an address that cuBLAS takes. A slice of a table of scales may not have one."""
    if compat.is_tracing() or x.storage_offset() * x.element_size() % ALIGNMENT == 0:
        return x
    return x.clone()
