"""Copies that pick rows out of a matrix, or give it the strides and padding that a matmul wants."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend, padding
from fp8dist.kernels.copy import reference
from fp8dist.kernels.quantized import Operand, Quantized
from fp8dist.kernels.rows import Rows


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Row `i` is row `index[i]` of `source`, or zeros where that is -1.

    An index with two dims names several rows for each, which are added up in float32.
    """
    needs_grad = source.requires_grad and torch.is_grad_enabled()
    if backend.uses_triton(source) and source.numel() and index.numel() and not needs_grad:
        from fp8dist.kernels.copy.kernels import launch_take_rows

        return launch_take_rows(source, index)
    return reference.take_rows(source, index)


def gathered(x: Operand | Rows) -> Operand:
    """`x` in memory, for what cannot read `Rows` in place."""
    return take_rows(x.source, x.index_of_rows) if isinstance(x, Rows) else x


def dense(data: Tensor, rows: int, cols: int, before: int = 0) -> Tensor:
    """A row-major, aligned matrix of zeros that holds `data` from column `before` on."""
    if compat.is_tracing():
        return reference.dense(data, rows, cols, before)
    if before == 0 and (view := padding.view_padded(data, rows, cols)) is not None:
        return view
    if backend.uses_triton(data):
        from fp8dist.kernels.copy.kernels import launch_copy

        return launch_copy(data, rows, cols, before)
    copy = reference.dense(data, rows, cols, before)
    return copy.clone(memory_format=torch.contiguous_format) if copy is data else copy


def row_major(data: Tensor) -> Tensor:
    """A float8 matrix or stack whose last dim is contiguous. It is copied if it has to be."""
    if data.stride(-1) == 1:
        return data
    if backend.uses_triton(data) and data.numel():
        from fp8dist.kernels.copy.kernels import launch_copy

        return launch_copy(data, data.shape[-2], data.shape[-1], 0)
    return data.contiguous()


def repack(q: Quantized, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """The bytes and block scales of a four-bit matrix or stack, as Blackwell's matmuls read them.

    The values are packed along the last dim, whose blocks are 16 long. They start at its offset,
    among zeros that fill `rows` by `cols`, a multiple of 32. Each row has scales of its own, which
    are swizzled matrix by matrix. What the cast has written so is not copied.
    """
    data = scales = None
    if q.packing == (q.ndim - 1, 0) and q.offset[-1] == 0 and not compat.is_tracing():
        data, scales = _as_it_is(q.data, rows, cols // 2), q.swizzled_scale()
    if data is not None and scales is not None:
        return data, scales
    if backend.uses_triton(q.data):
        from fp8dist.kernels.copy.kernels import launch_repack

        return launch_repack(q, rows, cols, data)
    return reference.packed(q, rows, cols) if data is None else data, reference.swizzled(q, cols)


def _as_it_is(data: Tensor, rows: int, cols: int) -> Tensor | None:
    if data.ndim == 2:
        return padding.view_padded(data, rows, cols)
    fits = data.shape[1:] == (rows, cols) and data.stride() == (rows * cols, cols, 1)
    return data if fits and data.storage_offset() % padding.ALIGNMENT == 0 else None
