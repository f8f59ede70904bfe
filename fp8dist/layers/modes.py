"""Autocast and double backward, the modes that our autograd functions must mind."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of autocast on the tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if autocast_dtype(tensor) is None:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def refuse_double_backward(through: str, advice: str) -> None:
    """Raises at once, because `once_differentiable` can drop a second derivative in silence."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            f"Double backward (create_graph=True) through {through} is not supported. {advice}"
        )
