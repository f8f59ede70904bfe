"""Padding. Float8 matrices are born padded, so that a ragged shape costs the matmul no copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat

ALIGNMENT = 16
"""The native matmul wants sizes, strides and addresses that are multiples of this."""


def pad(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    """Pads one dim. Float8 is padded as bytes, which every device can do."""
    if compat.known_true(before == 0) and compat.known_true(after == 0):
        return x
    widths = [0, 0] * (x.ndim - 1 - dim) + [before, after]
    # Padding by a symbolic amount that turns out to be 0 keeps the strides of its input, whatever
    # the graph has assumed.
    x = x.contiguous()
    if x.is_floating_point() and x.element_size() == 1:
        return F.pad(x.view(torch.uint8), widths).view(x.dtype)
    return F.pad(x, widths, value=value)


def corner(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A matrix in the corner of a new, dense buffer, whose rest the caller must fill with zeros."""
    padded, strides = tuple(buffer.shape), buffer.stride()
    # Strides cannot tell zeros from the rest of a larger matrix, so the memory itself is given
    # the (outer, inner) sizes of its contents and of their padding.
    sizes = (shape, padded) if strides[1] == 1 else (shape[::-1], padded[::-1])
    vars(buffer.untyped_storage())["_float8_padding"] = sizes
    return buffer.as_strided(shape, strides)


def view_padded(data: Tensor, rows: int, cols: int) -> Tensor | None:
    """`data` with zeros up to `rows` and `cols`, if memory holds just that, dense and aligned."""
    if data.stride() != (cols, 1) or data.storage_offset() % ALIGNMENT:
        return None
    if data.shape == (rows, cols):
        return data
    shape, padded = vars(data.untyped_storage()).get("_float8_padding", (None, (0, 0)))
    if (
        data.shape == shape
        and data.storage_offset() == 0
        and rows <= padded[0]
        and cols == padded[1]
    ):
        return data.as_strided((rows, cols), (cols, 1))
    return None
