"""The cross-entropy in plain PyTorch, which defines its result."""

from typing import NamedTuple

import torch
from torch import Tensor


class Squash(NamedTuple):
    """What a model does to its head's output: `scale * x`, or `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None


def statistics(logits: Tensor, targets: Tensor, squash: Squash) -> Tensor:
    z, _ = _squashed(logits, squash)
    picked = z.where(_is_target(logits, targets), 0.0).sum(1)
    is_here = (targets >= 0) & (targets < logits.shape[1])
    return torch.stack([z.logsumexp(1), picked.where(is_here, -torch.inf)])


def gradient(
    logits: Tensor, targets: Tensor, totals: Tensor, factors: Tensor, squash: Squash
) -> Tensor:
    z, slope = _squashed(logits, squash)
    shares = (z - totals[:, None]).exp_()
    return shares.sub_(_is_target(logits, targets).float()).mul_(factors[:, None] * slope)


def _squashed(logits: Tensor, squash: Squash) -> tuple[Tensor, Tensor | float]:
    """The logits that the softmax gets, and their derivative."""
    z = logits.float() * squash.scale
    if squash.cap is None:
        return z, squash.scale
    z = z.tanh_()
    return z * squash.cap, (1 - z * z) * (squash.cap * squash.scale)


def _is_target(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
