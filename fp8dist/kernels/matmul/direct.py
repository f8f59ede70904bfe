"""The short way to the native matmul, for eager operands that are just as it wants them.

That is how the Triton kernels write them, unless a size is ragged. Finding it out from their layout
once is several times faster on the host than `native`, which takes any operands and gives the same.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import copy, hardware
from fp8dist.kernels.grid import Block
from fp8dist.kernels.hardware import E4M3_DTYPES, Kind, Support
from fp8dist.kernels.matmul import two_levels
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import NVFP4_BLOCK, Quantized


class _Layout(NamedTuple):
    """All about an operand but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    scale_strides: tuple[int, ...]
    scale_dtype: torch.dtype
    block: Block
    starts_at_zero: bool
    """In the memory of its data and of its scales, and in its first block."""

    def t(self) -> "_Layout":
        pairs = ("shape", "strides", "scale_strides", "block")
        return self._replace(**{name: getattr(self, name)[::-1] for name in pairs})


_KINDS: dict[tuple[Block, Block], Kind] = {
    ((None, None), (None, None)): "tensorwise",
    ((1, None), (1, None)): "rowwise",
    ((1, None), (None, None)): "rowwise",
    ((1, 128), (1, 128)): "blockwise",
    ((1, 128), (128, 128)): "blockwise",
    ((1, 32), (1, 32)): "mx",
}


def scaled_mm(
    a: Quantized,
    b: Quantized,
    dims: tuple[int, int],
    out_dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
) -> Tensor | None:
    """`dense.scaled_mm` into bfloat16, or `None` if it takes any other kernel or work."""
    support = hardware.support(a.data.device)
    if out_dtype != torch.bfloat16 or not support.kinds:
        return None
    if bias is not None and (bias.storage_offset() or bias.stride() != (1,)):
        return None
    if a.outer is not None or b.outer is not None:
        return _in_four_bits(a, b, dims, bias) if "nvfp4" in support.kinds else None
    kind = _kind(_layout(a), _layout(b), dims, fast_accum, support)
    if kind is None:
        return None
    # The kernel contracts dim 1 of its first operand with dim 0 of its second.
    turns_a, turns_b = dims[0] == 0, dims[1] == 1
    x, y = a.data.t() if turns_a else a.data, b.data.t() if turns_b else b.data
    scale_a: Tensor | None = a.scale
    scale_b: Tensor | None = b.scale
    if kind == "mx":
        scale_a, scale_b = a.swizzled_scale(), b.swizzled_scale()
    elif kind != "tensorwise":
        scale_a = a.scale.t() if turns_a else a.scale
        if b.block == (None, None):
            scale_b = b.scale.expand(1, y.shape[1]).contiguous()
        elif turns_b:
            scale_b = b.scale.t()
    if scale_a is None or scale_b is None:
        return None
    fast_accum = fast_accum and kind in ("tensorwise", "rowwise")
    return compat.scaled_mm(x, y, scale_a, scale_b, bias, out_dtype, fast_accum)


def _in_four_bits(
    a: Quantized, b: Quantized, dims: tuple[int, int], bias: Tensor | None
) -> Tensor | None:
    """A gathered weight is never as the matmul wants it, so this still repacks."""
    if a.outer is None or b.outer is None or a.outer.numel() != 1 or b.outer.numel() != 1:
        return None
    sizes = _four_bit_sizes((a.data.shape, *a.grid), (b.data.shape, *b.grid), dims)
    if sizes is None:
        return None
    m, n, k = sizes
    x, scale_a = copy.repack(a if dims[0] == 1 else a.t(), m, k)
    y, scale_b = copy.repack(b if dims[1] == 1 else b.t(), n, k)
    scales_a, scales_b = [scale_a, a.outer.view(1)], [scale_b, b.outer.view(1)]
    return two_levels.scaled_mm(x, y.t(), scales_a, scales_b, bias, torch.bfloat16)


@functools.lru_cache(1024)
def _four_bit_sizes(
    left: tuple[Any, ...], right: tuple[Any, ...], dims: tuple[int, int]
) -> tuple[int, int, int] | None:
    """M, N and K, if no operand needs padding."""
    sizes = []
    for (shape, block, offset, _, packing), dim in zip((left, right), dims, strict=True):
        if packing is None or block[dim] != NVFP4_BLOCK or offset[dim]:
            return None
        sizes.append(packing.shape_of_values(shape)[:: 1 if dim == 1 else -1])
    (m, k), (n, k_of_b) = sizes
    fits = k == k_of_b and 0 not in (m, n, k) and n % ALIGNMENT == k % (2 * ALIGNMENT) == 0
    return (m, n, k) if fits else None


def _layout(q: Quantized) -> tuple[Any, ...]:
    """The fields of a `_Layout`, which would take longer to make than to look up."""
    data, scale = q.data, q.scale
    at_zero = q.offset == (0, 0) and not (data.storage_offset() or scale.storage_offset())
    return data.shape, data.stride(), data.dtype, scale.stride(), scale.dtype, q.block, at_zero


@functools.lru_cache(1024)
def _kind(
    left: tuple[Any, ...],
    right: tuple[Any, ...],
    dims: tuple[int, int],
    fast_accum: bool,
    support: Support,
) -> Kind | None:
    a = _Layout(*left) if dims[0] == 1 else _Layout(*left).t()
    b = _Layout(*right) if dims[1] == 1 else _Layout(*right).t()
    kind = _KINDS.get((a.block, b.block))
    is_native = support.multiplies(kind, a.dtype, b.dtype) and not support.avoids(kind, fast_accum)
    if kind is None or not is_native:
        return None
    (m, k), (n, k_of_b) = a.shape, b.shape
    fits = k == k_of_b and n % ALIGNMENT == 0 and _is_ready(a, kind) and _is_ready(b, kind)
    if kind == "rowwise":
        fits &= b.dtype in E4M3_DTYPES
    elif kind != "tensorwise":
        fits &= m % ALIGNMENT == 0
    return kind if fits else None


def _is_ready(q: _Layout, kind: Kind) -> bool:
    (rows, k), extent = q.shape, q.block[1] or ALIGNMENT
    if not q.starts_at_zero or 0 in (rows, k) or k % extent or q.strides != (k, 1):
        return False
    blocks = k // extent
    if kind == "mx":
        return blocks > 1  # PyTorch takes one block along K for rowwise scales
    if q.scale_dtype != torch.float32:
        return False
    if kind == "blockwise" and q.block[0] == 128:
        return blocks % 4 == 0 and q.scale_strides == (blocks, 1)
    if kind == "blockwise":
        return blocks > 1 and q.scale_strides == (1, rows)
    return kind == "tensorwise" or q.scale_strides[0] == 1
