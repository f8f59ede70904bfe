"""The scaled matmul without float8 tensor cores: in float32, or on those for bfloat16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.decode import decode
from fp8dist.kernels.grid import spread
from fp8dist.kernels.matmul.custom_ops import as_one_op
from fp8dist.kernels.quantized import Quantized


def scaled_mm(
    a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None, *, in_bf16: bool
) -> Tensor:
    """`a @ b.T + bias`. `in_bf16` needs a device for which `can_use_bf16` holds."""
    if compat.is_exporting():
        return _in_float32(a, b, out_dtype, bias)
    if compat.is_tracing():
        return (_bfloat16_op if in_bf16 else _float32_op)(a, b, out_dtype, bias)
    return (_in_bfloat16 if in_bf16 else _in_float32)(a, b, out_dtype, bias)


@compat.constant_result
def can_use_bf16(out_dtype: torch.dtype, device: torch.device) -> bool:
    """Whether bfloat16 tensor cores can give `out_dtype` without rounding to fewer bits first."""
    outputs = hardware.support(device).bf16_outputs
    return out_dtype in outputs or torch.float32 in outputs


def under_outer_scales(q: Quantized, data: Tensor | None = None) -> Quantized:
    """Four-bit `q` with only its outer scales, over `data` that accounts for the others.

    By default that is each value times its block's scale, which is exact in bfloat16.
    """
    assert q.outer is not None
    data = decode(q._replace(outer=None), torch.bfloat16) if data is None else data
    block = tuple([None if size == 1 else 1 for size in q.outer.shape])
    return Quantized(data, q.outer, block, (0,) * q.ndim)


def _in_float32(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    x, y = reference.dequantize(a), reference.dequantize(b)
    if not compat.is_exporting() and _rounds_float32(x):
        x, y = x.double(), y.double()
    out = F.linear(x, y, None if bias is None else bias.to(x.dtype))
    return compat.as_dtype(out, out_dtype)


def _rounds_float32(x: Tensor) -> bool:
    """Whether the user lets float32 matmuls round their operands, to TF32 or bfloat16."""
    library = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return (x.is_cuda or x.is_cpu) and library.matmul.fp32_precision in ("tf32", "bf16")


def _in_bfloat16(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    """Every float8 value is a bfloat16 value, and stays one when scaled by a power of two."""
    writes_float32 = torch.float32 in hardware.support(a.data.device).bf16_outputs
    a, b = (q if q.outer is None else under_outer_scales(q) for q in (a, b))
    # A scale that spans K can wait until after the sum, which is exact whatever its value.
    waits = [writes_float32 and q.scale.shape[1] == 1 for q in (a, b)]
    x = a.data.bfloat16() if waits[0] else _decode(a)
    y = b.data.bfloat16() if waits[1] else _decode(b)
    if out_dtype == torch.bfloat16 and not any(waits):
        return F.linear(x, y, bias)
    product = torch.mm(x, y.t(), out_dtype=torch.float32)
    # The last pass over the product scales it, adds the bias and rounds.
    scale = _row_scales(b).t() if waits[1] else product.new_ones(1)
    if waits[0] and a.block[0] is None:
        scale = scale * _row_scales(a)
    elif waits[0]:
        product.mul_(_row_scales(a))
    out = torch.empty_like(product, dtype=out_dtype)
    if bias is None:
        return torch.mul(product, scale, out=out)
    return torch.addcmul(bias, product, scale, out=out)


def _row_scales(q: Quantized) -> Tensor:
    scale = reference.float_scale(q.scale)
    return spread(scale, q.shape, (q.block[0], None), q.offset)


def _decode(q: Quantized) -> Tensor:
    """The values of `q` in bfloat16. Under a scale that is no power of two, they are rounded."""
    values, scale = q.data.bfloat16(), reference.float_scale(q.scale)
    (rows, cols), (down, across) = values.shape, scale.shape
    height, width = q.block[0] or rows, q.block[1] or cols
    if (down * height, across * width) != (rows, cols):
        return values.mul_(spread(scale, values.shape, q.block, q.offset))
    # Whole blocks need no copy of the scales that is as large as the matrix.
    values.view(down, height, across, width).mul_(scale[:, None, :, None])
    return values


# In a graph the emulation is one op. Written inline, it would tempt the partitioner to keep the
# decoded operands for backward instead of their bytes.
_float32_op = as_one_op("emulated_mm", _in_float32)
_bfloat16_op = as_one_op("emulated_bf16_mm", _in_bfloat16)
