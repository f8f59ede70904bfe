"""The values of a cast in a matmul's dtype. Its reference is `cast.reference.dequantize`.

Without four-bit tensor cores, NVFP4 is decoded for each matmul, so that has a kernel of its own.
"""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend
from fp8dist.kernels.cast.reference import dequantize
from fp8dist.kernels.packing import Packing
from fp8dist.kernels.quantized import Quantized


def decode(q: Quantized, dtype: torch.dtype) -> Tensor:
    """Computes in float32, and rounds once."""
    if q.packing is None or compat.is_exporting():
        return compat.as_dtype(dequantize(q), dtype)
    if not compat.is_intercepted(q.data):
        return _decode(q, dtype)
    block = [extent or 0 for extent in q.block]
    values: Tensor = _op(q.data, q.scale, q.outer, block, [*q.offset], [*q.packing], dtype)
    return values


def _decode(q: Quantized, dtype: torch.dtype) -> Tensor:
    assert q.packing is not None
    out = _empty(q.data, q.packing, dtype)
    if backend.uses_triton(q.data) and q.ndim in (2, 3) and out.numel() and dtype.itemsize <= 4:
        from fp8dist.kernels.decode.kernels import launch_decode

        if launch_decode(q, out):
            return out
    return out.copy_(dequantize(q))


def _empty(data: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    """In the order of the bytes, so that no matrix is transposed in memory."""
    shape = packing.shape_of_values(data.shape)
    if data.ndim < 2 or data.stride(-1) <= data.stride(-2):
        return data.new_empty(shape, dtype=dtype)
    return data.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT


# One op, or a compiler would keep a partly decoded weight from forward for backward.
@torch.library.custom_op("fp8dist::decode", mutates_args=())
def _op(
    data: Tensor,
    scale: Tensor,
    outer: Tensor | None,
    block: list[int],
    offset: list[int],
    packing: list[int],
    dtype: torch.dtype,
) -> Tensor:
    extents = tuple(extent or None for extent in block)
    q = Quantized(data, scale, extents, (*offset,), outer=outer, packing=Packing(*packing))
    return _decode(q, dtype)


_op.register_fake(lambda data, *rest: _empty(data, Packing(*rest[-2]), rest[-1]))
