"""How the Triton kernels cut a matrix into tiles. No finite block ever crosses a tile's edge."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8dist.kernels.grid import Block, count_blocks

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


def shift(grids: Sequence[tuple[Block, tuple[int, ...]]]) -> tuple[int, int] | None:
    """How far before a matrix the first tile starts, so that tiles align with the blocks of each
    (block, offset) in `grids`. `None` if no tiling does.
    """
    found = [0, 0]
    for dim in (0, 1):
        finite = [(extent, offset[dim]) for block, offset in grids if (extent := block[dim])]
        _, found[dim] = max(finite, default=(1, 0))
        if any(MAX_EXTENT % extent or found[dim] % extent != at for extent, at in finite):
            return None
    return found[0], found[1]


def choose(blocks: Sequence[Block], cols: int, *, by_rows: bool) -> Tile:
    """The tile for a matrix with these blocks. `by_rows` says that its casts are row-major and
    that one of them needs an amax.
    """
    # Whole rows save a pass for amax, but would write a transpose a few bytes at a time.
    if by_rows and cols <= MAX_ROW and all(block == (1, None) for block in blocks):
        return whole_rows(cols)
    return around(blocks)


def whole_rows(cols: int) -> Tile:
    width = max(1 << (cols - 1).bit_length(), MAX_EXTENT)
    return Tile(max(4096 // width, 1), width)


def around(blocks: Sequence[Block]) -> Tile:
    """The smaller of two tiles that holds all finite ones among these blocks."""
    return SQUARE if any(block[0] == MAX_EXTENT for block in blocks) else Tile(64, MAX_EXTENT)


def holds_blocks(tile: Tile, block: Block, cols: int, shift: tuple[int, ...]) -> bool:
    """Whether each block lies within one tile, so that the cast finds its amax on the way.

    A few rows would fit a tile too, but then the number of tokens would choose the kernel.
    """
    return block[0] is not None and (block[1] is not None or shift[1] + cols <= tile.cols)
