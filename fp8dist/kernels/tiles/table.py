"""Tables of integers that tell a kernel where its many tensors lie."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8dist import compat


def device_table(entries: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """An int64 matrix for a kernel to read, with a column for each entry."""
    table = _table(entries, device)
    if not compat.is_capturing():
        if table.on_device is None:
            table.on_device = table.on_host.to(device)
        return table.on_device
    if table.on_device is not None:
        compat.keep_for_graphs(table.on_device)  # the cache may drop it
        return table.on_device
    # Each replay repeats this upload. Until the first, the copy is empty and can serve nobody else.
    pinned = table.on_host.pin_memory()
    compat.keep_for_graphs(pinned)
    return pinned.to(device, non_blocking=True)


@dataclass
class _Table:
    on_host: Tensor
    on_device: Tensor | None = None


@functools.lru_cache(maxsize=256)
def _table(entries: tuple[tuple[int, ...], ...], device: torch.device) -> _Table:
    """Weights stay where they are, so only the first step waits for the copy to the device."""
    return _Table(torch.tensor(list(zip(*entries, strict=True)), dtype=torch.int64, device="cpu"))
