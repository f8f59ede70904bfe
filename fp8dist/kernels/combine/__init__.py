"""Each token's weighted sum of its experts' outputs, wherever their rows lie.

`index` and `weights` have a row for each token, and a column for each of its choices. `index`
names each row of `rows` once, and is -1 for a choice that has none.
"""

import torch
from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.combine import reference


def combine(rows: Tensor, index: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes in float32 or wider, and rounds once."""
    if _uses_triton(rows, weights):
        from fp8dist.kernels.combine.kernels import launch_combine

        return launch_combine(rows, index, weights, dtype)
    return reference.combine(rows, index, weights, dtype)


def combine_backward(
    grad: Tensor, rows: Tensor, index: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and of `weights`."""
    if _uses_triton(rows, weights):
        from fp8dist.kernels.combine.kernels import launch_combine_backward

        return launch_combine_backward(grad, rows, index, weights)
    return reference.combine_backward(grad, rows, index, weights)


def _uses_triton(rows: Tensor, weights: Tensor) -> bool:
    is_narrow = torch.float64 not in (rows.dtype, weights.dtype)
    return backend.uses_triton(rows) and is_narrow and rows.numel() > 0
