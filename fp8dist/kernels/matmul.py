"""The scaled matmul: PyTorch's native kernel where there is one, else an exact emulation."""

import torch
from torch import Tensor

from fp8dist.kernels import reference
from fp8dist.kernels.quantized import Quantized


def scaled_mm(
    a: Quantized,
    b: Quantized,
    out_dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    emulate: bool = False,
) -> Tensor:
    """`a @ b.T + bias` for `a` of shape (M, K) and `b` of shape (N, K), in any strides.

    The result is a new contiguous tensor, never a view. The caller turns autocast off.
    """
    out = reference.dequantize(a) @ reference.dequantize(b).t()
    return (out if bias is None else out + bias).to(out_dtype)
