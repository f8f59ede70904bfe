"""Float8 matrices that are born padded, so that a ragged shape costs the matmul no copy."""

import weakref

import torch
from torch import Tensor

ALIGNMENT = 16
"""The native matmul wants sizes, strides and addresses that are multiples of this."""

# Strides cannot tell zero padding from the rest of a larger matrix, so the buffers that have
# it are listed, each with the (outer, inner) sizes of its contents and of itself.
_PADDED: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[tuple[int, ...], tuple[int, ...]]]
_PADDED = weakref.WeakKeyDictionary()


def corner(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A matrix in the corner of a new, dense buffer, whose rest the caller must fill with zeros."""
    padded, strides = tuple(buffer.shape), buffer.stride()
    sizes = (shape, padded) if strides[1] == 1 else (shape[::-1], padded[::-1])
    _PADDED[buffer.untyped_storage()] = sizes
    return buffer.as_strided(shape, strides)


def view_padded(data: Tensor, rows: int, cols: int) -> Tensor | None:
    """`data` with zeros up to `rows` and `cols`, if memory holds just that, dense and aligned."""
    if data.stride() != (cols, 1) or data.storage_offset() % ALIGNMENT:
        return None
    if data.shape == (rows, cols):
        return data
    shape, padded = _PADDED.get(data.untyped_storage(), (None, (0, 0)))
    if (
        data.shape == shape
        and data.storage_offset() == 0
        and rows <= padded[0]
        and cols == padded[1]
    ):
        return data.as_strided((rows, cols), (cols, 1))
    return None
