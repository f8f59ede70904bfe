"""The weighted sum in plain PyTorch, which defines its result."""

import torch
from torch import Tensor

from fp8dist.kernels.copy.reference import take_rows


def combine(rows: Tensor, index: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    return (_by_choice(rows, index) * _wide(weights)[..., None]).sum(1).to(dtype)


def combine_backward(
    grad: Tensor, rows: Tensor, index: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    grad = _wide(grad)[:, None]
    by_choice = (grad * _wide(weights)[..., None]).flatten(0, 1).to(rows.dtype)
    # The spare entry at the end takes the choices that have no row.
    choices = torch.arange(index.numel(), device=index.device)
    of_row = index.new_zeros(rows.shape[0] + 1).index_put((index.flatten(),), choices)
    return by_choice[of_row[:-1]], (grad * _by_choice(rows, index)).sum(2).to(weights.dtype)


def _by_choice(rows: Tensor, index: Tensor) -> Tensor:
    return _wide(take_rows(rows, index.flatten())).view(*index.shape, rows.shape[1])


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
