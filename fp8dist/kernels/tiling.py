"""How the Triton kernels cut a matrix into tiles. No finite block ever crosses a tile's edge."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8dist.kernels.grid import Block, count_blocks
from fp8dist.kernels.quantized import Quantized, Target, needs_amax

MAX_EXTENT = 128
"""The longest finite block. Every power of two up to it divides a tile."""
MAX_ROW = 16384
"""The longest row that one program holds in registers."""


class Tile(NamedTuple):
    rows: int
    cols: int

    @property
    def warps(self) -> int:
        """A thread holds 64 values: fewer cost more shuffles, and more would spill."""
        return self.rows * self.cols // (32 * 64)

    def programs(self, rows: int, cols: int, shift: tuple[int, ...]) -> int:
        return count_blocks(rows, self.rows, shift[0]) * count_blocks(cols, self.cols, shift[1])


SQUARE = Tile(MAX_EXTENT, MAX_EXTENT)


def shift(
    x: Tensor | Quantized, grids: Sequence[tuple[Block, tuple[int, ...]]]
) -> tuple[int, int] | None:
    """How far before `x` the first tile starts, so that tiles align with the blocks of `x` and
    of each (block, offset) in `grids`. `None` if no tiling does.
    """
    if isinstance(x, Quantized):
        grids = [*grids, (x.block, x.offset)]
    found = [0, 0]
    for dim in (0, 1):
        finite = [(extent, offset[dim]) for block, offset in grids if (extent := block[dim])]
        _, found[dim] = max(finite, default=(1, 0))
        if any(MAX_EXTENT % extent or found[dim] % extent != at for extent, at in finite):
            return None
    return found[0], found[1]


def choose(x: Tensor | Quantized, targets: Sequence[Target], cols: int) -> Tile:
    """The tile for casting `x` into matrices that are up to `cols` wide."""
    blocks = [target.format.block for target in targets]
    if isinstance(x, Quantized):
        blocks.append(x.block)
    # Whole rows save a pass for amax, but would write a transpose a few bytes at a time.
    by_rows = all(block == (1, None) for block in blocks) and all(t.dim == 1 for t in targets)
    if by_rows and cols <= MAX_ROW and any(needs_amax(target) for target in targets):
        width = max(1 << (cols - 1).bit_length(), MAX_EXTENT)
        return Tile(max(4096 // width, 1), width)
    return SQUARE if any(block[0] == MAX_EXTENT for block in blocks) else Tile(64, MAX_EXTENT)


def holds_blocks(tile: Tile, block: Block, rows: int, cols: int, shift: tuple[int, ...]) -> bool:
    """Whether each block lies within one tile, so that the cast finds its amax on the way."""
    return (block[0] is not None or shift[0] + rows <= tile.rows) and (
        block[1] is not None or shift[1] + cols <= tile.cols
    )
