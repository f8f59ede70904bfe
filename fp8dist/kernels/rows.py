"""Rows that are sorted into groups, as tokens are by expert."""

from typing import NamedTuple

from torch import Tensor

TILE = 128
"""Each group is padded with rows of zeros to a multiple of this, and to at least this.

No finite block of scales and no tile of a matmul then crosses from one group into the next.
"""


class Groups(NamedTuple):
    """Where the groups lie among the rows of a matrix. The host knows only their number.

    The matrix is as long as the groups could be, so its last tiles may belong to none.
    """

    ends: Tensor
    """The row after each group's last, as int32."""
    owners: Tensor
    """The group of each tile of rows, as int64. Past the last group it is their number."""


class Rows(NamedTuple):
    """A matrix that is not made yet: `take_rows(source, index)`. A cast reads it in place."""

    source: Tensor
    index_of_rows: Tensor
