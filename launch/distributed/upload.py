"""Copies from the host for which the host does not wait."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers or an array, as a tensor. Unpinned, a copy waits for all of the GPU's work so far."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
