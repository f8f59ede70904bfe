"""The casts to four bits, which have two levels of scales, and may rotate and add noise."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend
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
    x: Tensor | Rows, targets: Sequence[Target], start: tuple[int, ...], in_op: bool = False
) -> list[Quantized]:
    if backend.uses_triton(_memory(x)):
        if len(targets) > 2:
            return _quantize(x, targets[:2], start, in_op) + _quantize(x, targets[2:], start, in_op)
        casts: list[Quantized] | None = _launchers().launch_quantize(x, targets, start, in_op)
        if casts is not None:
            return casts
    values = _in_memory(x)
    return [reference.cast(values, target, start) for target in targets]


def _amax_with_rotated(x: Tensor | Rows, block: Block, in_op: bool = False) -> Tensor:
    if backend.uses_triton(_memory(x)):
        found: Tensor | None = _launchers().launch_amax_with_rotated(x, block[0], in_op)
        if found is not None:
            return found
    values = _in_memory(x)
    return torch.stack([amax(each, block, (0, 0)) for each in (values, reference.rotate(values))])


_quantize_op = custom_ops.for_quantize(functools.partial(_quantize, in_op=True))
_amax_op = custom_ops.for_amax(functools.partial(_amax_with_rotated, in_op=True))


@functools.cache
def _launchers() -> Any:
    from fp8dist.kernels.cast.nvfp4 import launchers

    return launchers


def _needs_an_op(x: Tensor | Rows) -> bool:
    return compat.is_intercepted(_memory(x)) and not compat.is_exporting()


def _memory(x: Tensor | Rows) -> Tensor:
    return x.source if isinstance(x, Rows) else x


def _in_high_precision(x: Operand | Rows) -> Tensor | Rows:
    return dequantize(x) if isinstance(x, Quantized) else x


def _in_memory(x: Tensor | Rows) -> Tensor:
    return take_rows(*x) if isinstance(x, Rows) else x
