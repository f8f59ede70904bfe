"""Measures how much of its adapters a merged model loses to the rounding of its weights."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.export.shards import Shard
from fp8dist.kernels import Operand
from fp8dist.tensor.float8_tensor import high_precision
from fp8dist.weights.rounding import MOST_LOST


def kept_share(base: Shard, merged: Shard, stored_base: Operand, stored: Operand) -> Tensor:
    """How much of the change to a whole tensor is stored, along its own direction. NaN if none."""
    change = merged.values.float() - base.values
    kept = high_precision(stored, torch.float32) - high_precision(stored_base, torch.float32)
    sums = torch.stack([kept.mul_(change).sum(), change.square_().sum()])
    for group in (group for span in merged.spans for group in span.groups()):
        sums = compat.all_reduce(sums, "sum", group)
    return sums[0] / sums[1]


def check_merge(shares: list[Tensor], format: str) -> float | None:
    """The mean share that the changed tensors lose, if there are any. Raises if it is large."""
    lost = 1 - torch.tensor([share.item() for share in shares]).nanmean()
    if lost > MOST_LOST:
        raise ValueError(
            f"Merging into {format} weights would round {lost:.0%} of the adapters' change away. "
            "Use the format float32, or serve the adapter beside its base model: for a run, that "
            "is --format adapter, and in Python the base is what `model.disable_adapter()` shows."
        )
    return None if lost.isnan() else max(lost.item(), 0)
