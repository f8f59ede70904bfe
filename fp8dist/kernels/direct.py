"""The short way to the native matmul, for eager operands that are just as it wants them.

That is how the Triton kernels write them, unless a size is ragged. Finding it out from their layout
once is several times faster on the host than `native`, which takes any operands and gives the same.
"""

import functools

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware
from fp8dist.kernels.grid import Block
from fp8dist.kernels.hardware import E4M3_DTYPES, Kind, Support
from fp8dist.kernels.layout import ALIGNMENT
from fp8dist.kernels.quantized import Quantized

_Layout = tuple[
    tuple[int, ...], tuple[int, ...], torch.dtype, tuple[int, ...], torch.dtype, Block, bool
]
"""The shape, strides and dtype of the data, the strides and dtype of the scales, the block, and
whether the tensors and the blocks all start at 0."""

_KINDS: dict[tuple[Block, Block], Kind] = {
    ((None, None), (None, None)): "tensorwise",
    ((1, None), (1, None)): "rowwise",
    ((1, 128), (1, 128)): "blockwise",
    ((1, 128), (128, 128)): "blockwise",
    ((1, 32), (1, 32)): "mx",
}


def scaled_mm(
    a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None, fast_accum: bool
) -> Tensor | None:
    """`a @ b.T + bias` in bfloat16, or `None` if the operands need any work first."""
    support = hardware.support(a.data.device)
    if out_dtype != torch.bfloat16 or not support.kinds:
        return None
    kind = _kind(_layout(a), _layout(b), support)
    if kind is None or (bias is not None and (bias.storage_offset() or bias.stride() != (1,))):
        return None
    scale_a: Tensor | None = a.scale
    scale_b: Tensor | None = b.scale
    if kind == "mx":
        scale_a, scale_b = a.swizzled_scale(), b.swizzled_scale()
    elif kind != "tensorwise":
        scale_b = b.scale.t()
    if scale_a is None or scale_b is None:
        return None
    fast_accum = fast_accum and kind in ("tensorwise", "rowwise")
    return compat.scaled_mm(a.data, b.data.t(), scale_a, scale_b, bias, out_dtype, fast_accum)


def _layout(q: Quantized) -> _Layout:
    data, scale = q.data, q.scale
    at_zero = q.offset == (0, 0) and not (data.storage_offset() or scale.storage_offset())
    return data.shape, data.stride(), data.dtype, scale.stride(), scale.dtype, q.block, at_zero


@functools.lru_cache(1024)
def _kind(a: _Layout, b: _Layout, support: Support) -> Kind | None:
    ((m, k), _, a_dtype, _, _, a_block, _), ((n, k_of_b), _, b_dtype, _, _, b_block, _) = a, b
    kind = _KINDS.get((a_block, b_block))
    if kind is None or not support.multiplies(kind, a_dtype, b_dtype):
        return None
    fits = k == k_of_b and n % ALIGNMENT == 0 and _is_ready(a, kind) and _is_ready(b, kind)
    if kind == "rowwise":
        fits &= b_dtype in E4M3_DTYPES
    elif kind != "tensorwise":
        fits &= m % ALIGNMENT == 0
    return kind if fits else None


def _is_ready(layout: _Layout, kind: Kind) -> bool:
    (rows, k), strides, _, scale_strides, scale_dtype, block, at_zero = layout
    extent = block[1] or ALIGNMENT
    if not at_zero or 0 in (rows, k) or k % extent or strides != (k, 1):
        return False
    blocks = k // extent
    if kind == "mx":
        return blocks > 1  # PyTorch takes one block along K for rowwise scales
    if scale_dtype != torch.float32:
        return False
    if kind == "blockwise" and block[0] == 128:
        return blocks % 4 == 0 and scale_strides == (blocks, 1)
    if kind == "blockwise":
        return blocks > 1 and scale_strides == (1, rows)
    return kind == "tensorwise" or scale_strides[0] == 1
