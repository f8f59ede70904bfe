"""Runs a model's own code on made-up values, to compare it with a kernel's formula.

That happens on the CPU, and neither the caller's modes nor the random number generators notice.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8dist import compat

T = TypeVar("T")


def tried(check: Callable[..., T], *args: Any) -> T | str:
    """The result of `check`, or why it has none."""
    try:
        with _on_its_own():
            return check(*args)
    except Exception as error:  # whatever a forward raises, it is not the one that we look for
        return f"its forward could not be tried on the CPU ({type(error).__name__})"


def values(*shape: int) -> Tensor:
    """Two sets of rows of many magnitudes, to bring out an eps or a clamp, whose mean is not 0."""
    magnitudes = torch.logspace(-4, 4, 9, dtype=torch.float32).view(-1, *[1] * len(shape))
    noise = torch.randn(2, 9, *shape, dtype=torch.float32) + 0.5
    return (noise * magnitudes).requires_grad_()


def agrees(got: Tensor, wanted: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether two results are equal, and so are their gradients."""
    if got.dtype != wanted.dtype or not is_close(got, wanted, 1e-5):
        return False
    grad = torch.randn_like(wanted)
    grads = [torch.autograd.grad(y, inputs, grad, retain_graph=True) for y in (got, wanted)]
    return all(is_close(a, b, 1e-3) for a, b in zip(*grads, strict=True))


def is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    bound = tolerance * wanted.abs().amax(-1, keepdim=True)
    return got.shape == wanted.shape and bool(((got - wanted).abs() <= bound).all())


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    with (
        compat.plain_tensors(),
        torch.device("cpu"),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # no checkpoint's
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)  # so that all ranks decide alike
        yield
