"""Rows that are sorted into groups, as tokens are by expert."""

from typing import NamedTuple

import torch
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


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Row `i` is row `index[i]` of `source`, or zeros where that is -1.

    An index with two dims names several rows for each, which are added up in float32.
    """
    if source.shape[0] == 0:
        return source.new_zeros(index.shape[0], source.shape[1])
    raw = source.view(torch.uint8) if source.element_size() == 1 else source
    taken = raw[index.clamp_min(0)].masked_fill_((index < 0)[..., None], 0)
    if index.ndim == 2:
        return taken.sum(1)
    return taken.view(source.dtype) if source.element_size() == 1 else taken


def gathered(rows: Rows) -> Tensor:
    return take_rows(rows.source, rows.index_of_rows)
