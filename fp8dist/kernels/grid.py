"""The arithmetic of blocks. It works on a graph's symbolic sizes too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist import compat

Block = tuple[int | None, ...]
"""The extent of one scale along each dim. `None` is the whole dim, however long."""


def ceil_div(size: int, parts: int) -> int:
    return (size + parts - 1) // parts


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides[: len(shape)])


def count_blocks(size: int, extent: int | None, offset: int = 0) -> int:
    """The number of scales along a dim that starts `offset` into its first block."""
    return 1 if extent is None else ceil_div(offset + size, extent)


def grid_shape(
    shape: Sequence[int], block: Sequence[int | None], offset: Sequence[int]
) -> list[int]:
    """The number of scales along each dim."""
    return [count_blocks(*args) for args in zip(shape, block, offset, strict=True)]


def block_offset(start: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """How far into its first block a shard lies that begins at `start`."""
    if start == (0, 0):
        return start
    return tuple([at % extent if extent else 0 for at, extent in zip(start, block, strict=True)])


def first_blocks(start: Sequence[int], block: Block) -> list[int]:
    """The index in the global grid of the block that holds element `start`."""
    return [0 if extent is None else at // extent for at, extent in zip(start, block, strict=True)]


def spread(grid: Tensor, shape: Sequence[int], block: Block, offset: tuple[int, ...]) -> Tensor:
    """Repeats one value per block so that the result broadcasts to `shape`."""
    for dim, extent in enumerate(block):
        if extent is None or extent == 1:
            continue
        if grid.is_cpu and compat.is_tracing():
            # Inductor's CPU code splits a loop by any floor division in an index, and then fails
            # or skips a ragged end in silence. It does not look into a truncating division.
            at = torch.arange(offset[dim], offset[dim] + shape[dim], device=grid.device)
            grid = grid.index_select(dim, at.div(extent, rounding_mode="trunc"))
        else:
            grid = grid.repeat_interleave(extent, dim).narrow(dim, offset[dim], shape[dim])
    return grid
