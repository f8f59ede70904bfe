"""Which keys each query sees. It takes the place of a mask, at a number for each token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.launch.distributed.upload import upload


@dataclass(frozen=True)
class Reach:
    """A query sees the keys of its document up to its own, and of those the last `window`."""

    bounds: Tensor
    """Where each document starts, with all sequences end to end, and where the last one ends."""
    longest: Tensor
    """The longest document's length, on the host. As a number, it would be compiled in."""
    window: int | None
    first: Tensor
    """For (sequences, length) queries, the first key that each sees in its sequence."""

    @classmethod
    def of(
        cls, documents: Sequence[int], length: int, window: int | None, device: torch.device
    ) -> "Reach":
        """For documents of these lengths, which fill sequences of `length` one after the other."""
        bounds = np.cumsum([0, *documents])
        first = np.repeat(bounds[:-1], documents).reshape(-1, length) % length
        if window is not None:
            first = np.maximum(first, np.arange(length) - window + 1)
        return cls(
            bounds=compat.of_any_length(upload(bounds, device, torch.int32)),
            longest=torch.tensor(max(documents), device="cpu"),
            window=window,
            first=upload(first, device, torch.int32),
        )

    @classmethod
    def of_whole_sequences(cls, count: int, length: int, device: torch.device) -> "Reach":
        """`of` for one document in each sequence and no window, in ops that can be compiled."""
        bounds = torch.arange(count + 1, dtype=torch.int32, device=device) * length
        longest = torch.full((), length, dtype=torch.int64, device="cpu")
        return cls(bounds, longest, None, bounds.new_zeros(count, length))

    def mask(self) -> Tensor:
        """The same, as booleans of (sequences, 1, queries, keys)."""
        keys = torch.arange(self.first.shape[1], device=self.first.device)
        return (self.first[:, None, :, None] <= keys) & (keys <= keys[:, None])
