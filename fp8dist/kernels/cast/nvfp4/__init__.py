"""The casts to four bits, which have two levels of scales, and may rotate and add noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.cast.nvfp4 import custom_ops, reference
from fp8dist.kernels.cast.reference import amax, dequantize
from fp8dist.kernels.copy import take_rows
from fp8dist.kernels.grid import Block
from fp8dist.kernels.quantized import Operand, Quantized, Target
from fp8dist.kernels.rows import Rows


def quantize(
    x: Operand | Rows, targets: Sequence[Target], start: tuple[int, ...]
) -> list[Quantized]:
    """`cast.quantize` for four-bit targets."""
    source = _in_high_precision(x)
    return (_quantize_op if _needs_an_op(source) else _quantize)(source, targets, start)


def amax_with_rotated(x: Operand | Rows, block: Block) -> Tensor:
    """The amax of each block of a matrix, stacked with that of the rotated matrix.

    A block spans whole rows: all of them, or a multiple of 16 that divides their number.
    """
    source = _in_high_precision(x)
    return (_amax_op if _needs_an_op(source) else _amax_with_rotated)(source, block)


def _quantize(
    x: Tensor | Rows, targets: Sequence[Target], start: tuple[int, ...]
) -> list[Quantized]:
    values = _in_memory(x)
    return [reference.cast(values, target, start) for target in targets]


def _amax_with_rotated(x: Tensor | Rows, block: Block) -> Tensor:
    values = _in_memory(x)
    return torch.stack([amax(each, block, (0, 0)) for each in (values, reference.rotate(values))])


_quantize_op = custom_ops.for_quantize(_quantize)
_amax_op = custom_ops.for_amax(_amax_with_rotated)


def _needs_an_op(x: Tensor | Rows) -> bool:
    return (
        compat.is_intercepted(x.source if isinstance(x, Rows) else x) and not compat.is_exporting()
    )


def _in_high_precision(x: Operand | Rows) -> Tensor | Rows:
    return dequantize(x) if isinstance(x, Quantized) else x


def _in_memory(x: Tensor | Rows) -> Tensor:
    return take_rows(*x) if isinstance(x, Rows) else x
