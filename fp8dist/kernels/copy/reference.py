"""The copies in plain PyTorch."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.padding import pad


def dense(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """A row-major matrix of zeros that holds `data` from column `before` on. It may be `data`."""
    data = pad(pad(data, 0, 0, rows - data.shape[0]), 1, before, cols - before - data.shape[1])
    # `contiguous` would leave any stride on a dim of size 1, and the matmul checks both.
    if compat.known_true(data.stride(0) == cols) and compat.known_true(data.stride(1) == 1):
        return data
    return data.clone(memory_format=torch.contiguous_format)


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    if source.shape[0] == 0:
        return source.new_zeros(index.shape[0], source.shape[1])
    raw = source.view(torch.uint8) if source.element_size() == 1 else source
    # Not in place: on 2.11, a compiled function that ends in such an op gets zero gradients.
    taken = raw[index.clamp_min(0)].masked_fill((index < 0)[..., None], 0)
    if index.ndim == 2:
        return taken.sum(1)
    return taken.view(source.dtype) if source.element_size() == 1 else taken
