"""The copies in plain PyTorch."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.grid import ceil_div, round_up, spread
from fp8dist.kernels.packing import pack, unpack
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import Quantized


def dense(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """A row-major matrix of zeros that holds `data` from column `before` on. It may be `data`."""
    data = pad(pad(data, 0, 0, rows - data.shape[0]), 1, before, cols - before - data.shape[1])
    # `contiguous` would leave any stride on a dim of size 1, and the matmul checks both.
    if compat.known_true(data.stride(0) == cols) and compat.known_true(data.stride(1) == 1):
        return data
    return data.clone(memory_format=torch.contiguous_format)


def packed(q: Quantized, rows: int, cols: int) -> Tensor:
    """The bytes that `copy.repack` returns."""
    values = q.data if q.packing is None else unpack(q.data, q.packing)
    last, before = q.ndim - 1, q.offset[-1]
    values = pad(values, last - 1, 0, rows - q.shape[-2])
    return pack(pad(values, last, before, cols - before - q.shape[-1]), last)[0]


def swizzled(q: Quantized, cols: int) -> Tensor:
    """The scales that `copy.repack` returns."""
    last, scale = q.ndim - 1, q.scale.view(torch.uint8)
    scale = spread(scale, q.shape, (*q.block[:-1], None), q.offset)
    scale = pad(scale, last - 1, 0, round_up(q.shape[-2], 128) - q.shape[-2])
    scale = pad(scale, last, 0, cols // 16 - scale.shape[-1])
    return swizzle(scale.flatten(0, -2)).view(q.scale.dtype)


def swizzle(scale: Tensor) -> Tensor:
    """Lays the bytes of scales out for Blackwell, in tiles of 128 rows by 4 blocks, as e8m0.

    Within a tile, the scale of row `r` and block `c` is byte `16 * (r % 32) + 4 * (r // 32) + c`.
    """
    rows, blocks = scale.shape
    scale = pad(scale, 0, 0, round_up(rows, 128) - rows)
    scale = pad(scale, 1, 0, round_up(blocks, 4) - blocks)
    tiles = scale.reshape(ceil_div(rows, 128), 4, 32, ceil_div(blocks, 4), 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    if source.shape[0] == 0:
        return source.new_zeros(index.shape[0], source.shape[1])
    raw = source.view(torch.uint8) if source.element_size() == 1 else source
    # Not in place: on 2.11, a compiled function that ends in such an op gets zero gradients.
    taken = raw[index.clamp_min(0)].masked_fill((index < 0)[..., None], 0)
    if index.ndim == 2:
        return taken.sum(1)
    return taken.view(source.dtype) if source.element_size() == 1 else taken
