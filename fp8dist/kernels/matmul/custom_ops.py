"""Hides a matmul of `Quantized` operands from a compiler, as one custom op."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist.kernels.quantized import Quantized

Matmul = Callable[[Quantized, Quantized, torch.dtype, Tensor | None], Tensor]
"""Takes `a`, `b`, the result's dtype and a bias, and gives `a @ b.T + bias`."""


def as_one_op(name: str, multiply: Matmul) -> Matmul:
    """`multiply`, by way of the op `fp8dist::name`."""

    @torch.library.custom_op(f"fp8dist::{name}", mutates_args=())
    def op(
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        a_grid: list[int],
        b_scale: Tensor,
        b_grid: list[int],
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        # A back end may run the graph under the autocast that the traced code had turned off.
        with torch.autocast(a.device.type, enabled=False):
            left, right = unflatten(a, a_scale, a_grid), unflatten(b, b_scale, b_grid)
            return multiply(left, right, out_dtype, bias)

    op.register_fake(lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[0]), dtype=rest[-1]))

    def call(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
        out: Tensor = op(a.data, b.data, a.scale, grid_of(a), b.scale, grid_of(b), bias, out_dtype)
        return out

    return call


def grid_of(q: Quantized) -> list[int]:
    """The block and the offset of `q`, in a form that an op takes."""
    return [extent or 0 for extent in q.block] + list(q.offset)


def unflatten(data: Tensor, scale: Tensor, grid: list[int]) -> Quantized:
    block = tuple(extent or None for extent in grid[: data.ndim])
    return Quantized(data, scale, block, tuple(grid[data.ndim :]))
