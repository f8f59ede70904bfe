"""Hides a matmul of float8 operands from a compiler, as one custom op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist.kernels.packing import Packing
from fp8dist.kernels.quantized import Operand, Quantized, from_parts


def as_one_op(
    name: str,
    multiply: Callable[..., Tensor],
    shape: Callable[..., Sequence[int]] = lambda a, b, bias: (a.shape[0], b.shape[0]),
) -> Callable[..., Tensor]:
    """`multiply(a, b, out_dtype, *tensors, *flags)`, by way of the op `fp8dist::name`.

    `shape(a, b, *tensors)` is that of the result.
    """

    @torch.library.custom_op(f"fp8dist::{name}", mutates_args=())
    def op(
        a: Tensor,
        b: Tensor,
        a_scales: list[Tensor],
        a_grid: list[int],
        b_scales: list[Tensor],
        b_grid: list[int],
        out_dtype: torch.dtype,
        tensors: list[Tensor | None],
        flags: list[bool],
    ) -> Tensor:
        # A back end may run the graph under the autocast that the traced code had turned off.
        with torch.autocast(a.device.type, enabled=False):
            left, right = _join(a, a_scales, a_grid), _join(b, b_scales, b_grid)
            return multiply(left, right, out_dtype, *tensors, *flags)

    @op.register_fake
    def _(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        left, right = _join(a, *rest[:2]), _join(b, *rest[2:4])
        return a.new_empty(shape(left, right, *rest[-2]), dtype=rest[-3])

    def call(
        a: Operand,
        b: Operand,
        out_dtype: torch.dtype,
        *tensors: Tensor | None,
        flags: Sequence[bool] = (),
    ) -> Tensor:
        (x, *left), (y, *right) = _split(a), _split(b)
        out: Tensor = op(x, y, *left, *right, out_dtype, [*tensors], [*flags])
        return out

    return call


def _split(x: Operand) -> tuple[Tensor, list[Tensor], list[int]]:
    """The data, the other parts, and the block, offset and packing, in forms that an op takes."""
    if not isinstance(x, Quantized):
        return x, [], []
    data, *scales = x.parts
    return data, scales, [extent or 0 for extent in x.block] + [*x.offset, *(x.packing or ())]


def _join(data: Tensor, scales: list[Tensor], grid: list[int]) -> Operand:
    if not scales:
        return data
    block, offset, packing = (grid[at * data.ndim :] for at in range(3))
    extents = tuple(extent or None for extent in block[: data.ndim])
    layout = extents, (*offset[: data.ndim],), False, Packing(*packing) if packing else None
    return from_parts([data, *scales], layout)
