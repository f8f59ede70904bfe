"""Which keys each query sees. It takes the place of a mask, at a number for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.grid import ceil_div
from fp8dist.launch.distributed.upload import upload


class Documents(NamedTuple):
    """Where the documents of a micro-batch lie, with all of its sequences end to end."""

    bounds: Tensor
    """Where each starts, and where the last one ends. Any may be empty."""
    longest: int
    """None has more tokens."""
    tokens: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Documents":
        return cls(
            upload(np.cumsum([0, *lengths]), device, torch.int32), max(lengths), sum(lengths)
        )

    @classmethod
    def whole(cls, sequences: int, length: int, device: torch.device) -> "Documents":
        """One in each sequence."""
        bounds = torch.arange(sequences + 1, dtype=torch.int32, device=device) * length
        return cls(bounds, length, sequences * length)

    @classmethod
    def room_for(cls, count: int, sequences: int, length: int, device: torch.device) -> "Documents":
        """To `refill` with up to `count`. A CUDA graph needs one shape and address for them all."""
        bounds = torch.empty(count + 1, dtype=torch.int32, device=device)
        return cls(bounds, length, sequences * length)

    def refill(self, lengths: Sequence[int]) -> None:
        empty = [0] * (len(self.bounds) - 1 - len(lengths))
        self.bounds.copy_(self.of([*lengths, *empty], self.bounds.device).bounds)

    def starts(self) -> Tensor:
        """For each token, where its document starts."""
        return self.bounds[torch.searchsorted(self.bounds, self._places(), right=True) - 1]

    def in_chunks(self, size: int) -> "Documents":
        """Cuts each after every `size` tokens."""
        places, count = self._places(), len(self.bounds) - 1
        most = min(count * ceil_div(self.longest, size), count + self.tokens // size, self.tokens)
        cuts = places.where((places - self.starts()) % size == 0, self.tokens)
        bounds = F.pad(cuts.sort().values[:most], (0, 1), value=self.tokens)
        return Documents(bounds, min(self.longest, size), self.tokens)

    def _places(self) -> Tensor:
        return torch.arange(self.tokens, dtype=torch.int32, device=self.bounds.device)


@dataclass(frozen=True)
class Reach:
    """A query sees the keys of its document up to its own, and of those the last `window`."""

    bounds: Tensor
    """Those of the `Documents`."""
    longest: Tensor
    """Theirs too, on the host. As a number, it would be compiled in."""
    window: int | None
    first: Tensor
    """For (sequences, length) queries, the first key that each sees in its sequence."""

    @classmethod
    def of(cls, documents: Documents, length: int, window: int | None) -> "Reach":
        """For documents that fill sequences of `length` one after the other."""
        first = documents.starts().view(-1, length) % length
        if window is not None:
            places = torch.arange(length, dtype=torch.int32, device=first.device)
            first = first.maximum(places - (window - 1))
        longest = torch.tensor(documents.longest, device="cpu")
        return cls(compat.of_any_length(documents.bounds), longest, window, first)

    @classmethod
    def of_whole_sequences(cls, count: int, length: int, device: torch.device) -> "Reach":
        """`of` for one document in each sequence and no window, in ops that can be compiled."""
        bounds = Documents.whole(count, length, device).bounds
        longest = torch.full((), length, dtype=torch.int64, device="cpu")
        return cls(bounds, longest, None, bounds.new_zeros(count, length))

    def mask(self) -> Tensor:
        """The same, as booleans of (sequences, 1, queries, keys)."""
        keys = torch.arange(self.first.shape[1], device=self.first.device)
        return (self.first[:, None, :, None] <= keys) & (keys <= keys[:, None])
