"""Autocast, checkpointing and double backward, the modes that our autograd functions must mind."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat

Later = Callable[[Callable[[], Tensor], Sequence[int], torch.dtype, torch.device], Tensor]
"""Takes what computes a result, with its shape, dtype and device, and returns a stand-in."""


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


def saving_first(function: Any, *args: Any) -> Tensor:
    """Applies an autograd function whose last argument is a `Later`, or `None` to compute at once.

    Recomputation stops once a region's last tensor is saved, and a function saves as it returns.
    Returning a stand-in first spares the region's last function its work, such as a matmul.
    """
    if not compat.may_be_checkpointed():
        return function.apply(*args, None)  # type: ignore[no-any-return]
    noted: list[Callable[[], Tensor]] = []

    def later(compute: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        noted.append(compute)
        return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)

    return _Finish.apply(function.apply(*args, later), noted[0])  # type: ignore[no-any-return]


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def refuse_double_backward(through: str, advice: str) -> None:
    """Raises at once, because `once_differentiable` can drop a second derivative in silence."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            f"Double backward (create_graph=True) through {through} is not supported. {advice}"
        )
