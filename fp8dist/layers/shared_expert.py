"""Runs a mixture's shared expert while the tokens travel to the ranks of the other experts.

DeepSeek-V3 and Llama 4 compute `experts(x, ...)`, and then add `shared_experts(x)`. That term needs
no other rank. So it is computed during the dispatch, and handed over when the model asks for it.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist import compat

_NAMES = ("shared_experts", "shared_expert")


class _Call:
    """One call of a mixture, whose input is `x`."""

    def __init__(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self.forward, self.x, self.with_grad = forward, x, torch.is_grad_enabled()
        self.is_due = True
        self.result: tuple[object, Tensor] | None = None
        """With the `_identity` of its input."""


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def overlap(mixture: nn.Module) -> None:
    """Sets a mixture up, if it has a shared expert. Only for one that will not be compiled."""
    shared = next((m for name, m in mixture.named_children() if name in _NAMES), None)
    if shared is None or len(inspect.signature(shared.forward).parameters) != 1:
        return
    of_mixture, of_shared = mixture.forward, shared.forward

    @functools.wraps(of_mixture)
    def noting_the_input(*args: Any, **kwargs: Any) -> Any:
        x = next(iter([*args, *kwargs.values()]))
        is_plain = not compat.is_wrapper(x) and x.is_contiguous() and not x.is_inference()
        token = _call.set(_Call(of_shared, x) if is_plain else None)
        try:
            return of_mixture(*args, **kwargs)
        finally:
            _call.reset(token)

    @functools.wraps(of_shared)
    def handing_over(*args: Any, **kwargs: Any) -> Any:
        (x,) = [*args, *kwargs.values()]
        if (call := _call.get()) is not None:
            result, call.result, call.is_due = call.result, None, False
            if result is not None and not compat.is_wrapper(x) and result[0] == _identity(x):
                return result[1].reshape(*x.shape[:-1], result[1].shape[-1])
        return of_shared(*args, **kwargs)

    mixture.forward, shared.forward = noting_the_input, handing_over


def run_ahead() -> None:
    """For the experts to call once their tokens have left."""
    if not torch.compiler.is_compiling() and (call := _call.get()) is not None and call.is_due:
        call.is_due = False
        with torch.set_grad_enabled(call.with_grad):  # their autograd function has turned it off
            call.result = _identity(call.x), call.forward(call.x)


def _identity(x: Tensor) -> object:
    """Equal for views that have the same rows, with nothing written in between."""
    place = x.untyped_storage(), x.storage_offset(), x.numel(), x.shape[-1], x.is_contiguous()
    return *place, x.dtype, x.requires_grad, compat.version(x)
