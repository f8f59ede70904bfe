"""From sizes and strides to the arguments that describe a tensor to a kernel.

A plan holds those, so that a launch has only its tensors left to look at.
"""

import torch
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.grid import Block
from fp8dist.kernels.quantized import Operand, Quantized
from fp8dist.kernels.rows import Rows
from fp8dist.kernels.tiles.launch import Varying
from fp8dist.kernels.tiles.ops import Grid, Matrix, Stack

MAX_PLANS = 1024
"""Of each kind. A model needs a few dozen for each token count, and the least recent ones go."""

Pair = tuple[int, ...]
"""One number for the rows and one for the columns, after one for the matrices of a stack."""

# The keys of the caches are plain tuples, which are several times faster to make than named ones.
Scales = tuple[Pair, Block, Pair, torch.dtype]
"""The strides, block and offset of the scales of a float8 source, and the dtype of its data."""
Source = tuple[Pair, Pair, Scales | None]
"""The shape and strides of a matrix to read, and its scales if it is float8."""


def describe(
    x: Operand | Rows,
) -> tuple[Tensor, Tensor | None, Tensor | None, Source]:
    """The data, its scales, the index of its rows, and what a plan needs to know of them."""
    if not isinstance(x, tuple):
        return x, None, None, (x.shape, x.stride(), None)
    if isinstance(x, Quantized):
        scales = x.scale.stride(), x.block, x.offset, x.data.dtype
        return x.data, x.scale, None, (x.shape, x.data.stride(), scales)
    data, index = x
    return data, None, index.contiguous(), ((len(index), data.shape[1]), data.stride(), None)


def matrix(shape: Pair, strides: Pair) -> Matrix:
    """Only the size of a contiguous dim bears on vector accesses. Tokens are the other one."""
    rows, cols = (
        n if stride == 1 else Varying(n) for n, stride in zip(shape, strides, strict=True)
    )
    return Matrix(rows, cols, *strides)


def grid(strides: Pair, block: Block, start: int = 0) -> Grid:
    return Grid(Varying(start), Varying(strides[0]), Varying(strides[1]), *extents(block))


def extents(block: Block) -> tuple[tl.constexpr, tl.constexpr]:
    return tl.constexpr(block[0] or 0), tl.constexpr(block[1] or 0)


def stacked(source: Source, programs: int, outputs: list[tuple[int, ...]]) -> tuple[int, Stack]:
    """The number of programs for all matrices, given that for one, and the kernel's argument."""
    shape, strides, scales = source
    steps = strides[0], Varying(0 if scales is None else scales[0][0])
    return shape[0] * programs, Stack(Varying(programs), steps, tuple(outputs))
