"""The rotary embedding in plain PyTorch, which defines its result."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Turns each pair of columns `(a, b)` into `(a cos - b sin, b cos + a sin)`."""

    cos: Tensor
    sin: Tensor
    """Contiguous, with a row for each position, and a column for each that turns. Later columns
    stay as they are. If the tokens outnumber the positions, they start over."""
    heads: int
    """The number of consecutive rows that belong to one token."""
    neighbours: bool
    """Whether a column pairs with the next one, or with the one in the second half."""


def rotate(x: Tensor, rotation: Rotation, dtype: torch.dtype, backward: bool) -> Tensor:
    positions, width = rotation.cos.shape
    heads = x.float().unflatten(0, (len(x) // (positions * rotation.heads), positions, -1))
    turning, rest = heads.split([width, x.shape[1] - width], dim=-1)
    cos, sin = rotation.cos.float()[:, None], rotation.sin.float()[:, None]
    if backward:
        turned = turning * cos - _quarter_turn(turning * sin, rotation.neighbours)
    else:
        turned = turning * cos + _quarter_turn(turning, rotation.neighbours) * sin
    return torch.cat([turned, rest], dim=-1).view(x.shape).to(dtype)


def _quarter_turn(x: Tensor, neighbours: bool) -> Tensor:
    if neighbours:
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)
