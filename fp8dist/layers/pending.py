"""Gradients that wait to be added up, so that a norm's backward kernel can do the adding.

Autograd adds the gradients of a tensor that has several readers, each in a pass of its own. These
stand in for such gradients, and take that one op upon themselves. Any other use computes them as
they always were, and the kernel rounds after each addition too. So no result changes by a bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.producers import MAX_TERMS


class Pending(Tensor):
    """A gradient that is computed when it is first used."""

    compute: Callable[[], Tensor]
    plus: Callable[[Tensor], Tensor] | None
    """Gives its sum with another gradient."""
    terms: tuple[Tensor, ...] = ()
    """If it is a sum, what to add up from left to right."""
    computed: Tensor | None = None
    stream: torch.Stream | None

    def __new__(cls, like: Tensor, dtype: torch.dtype) -> Any:
        pending = compat.wrapper_subclass(cls, like, dtype)
        pending.stream = torch.accelerator.current_stream(like.device) if like.is_cuda else None
        return pending

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute() if self.is_on_its_stream() else self._from_its_stream()
        return self.computed

    def is_on_its_stream(self) -> bool:
        """Autograd keeps a gradient safe on its way to another stream, but not what this holds."""
        stream = self.stream
        return stream is None or stream == torch.accelerator.current_stream(stream.device)

    def _from_its_stream(self) -> Tensor:
        assert self.stream is not None
        reader = torch.accelerator.current_stream(self.stream.device)
        with self.stream:
            value = self.compute()
        reader.wait_stream(self.stream)
        value.record_stream(reader)
        return value

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = compat.tree_map(value_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Only autograd's own ops come here, since Python's have met `__torch_function__`."""
        with torch.overrides.enable_reentrant_dispatch():  # so that it computes as in a backward
            is_sum = op is torch.ops.aten.add.Tensor and not kwargs
            for one, other in (args, args[::-1]) if is_sum else ():
                if _waits(one) and one.plus is not None and _is_plain_and_like(other, one):
                    return one.plus(value_of(other))
            args, kwargs = compat.tree_map(value_of, (args, kwargs or {}))
        return op(*args, **kwargs)


def deferred(
    like: Tensor,
    dtype: torch.dtype,
    compute: Callable[[], Tensor],
    plus: Callable[[Tensor], Tensor] | None = None,
) -> Pending:
    """A gradient with the shape of `like`."""
    pending: Pending = Pending(like, dtype)
    pending.compute, pending.plus = compute, plus
    return pending


def pending_sum(*terms: Tensor) -> Pending:
    """The sum of gradients that are alike, to which autograd may add more."""

    def total() -> Tensor:
        return sum(terms[1:], terms[0])

    def plus(term: Tensor) -> Tensor:
        return pending_sum(*terms, term) if len(terms) < MAX_TERMS else pending_sum(total(), term)

    pending = deferred(terms[0], terms[0].dtype, total, plus)
    pending.terms = terms
    return pending


def terms_of(grad: Tensor) -> tuple[Tensor, ...]:
    """Ordinary tensors that add up to `grad`, from left to right."""
    return (_waits(grad) and grad.terms) or (value_of(grad),)  # type: ignore[attr-defined]


def value_of(x: Any) -> Any:
    return x.value() if isinstance(x, Pending) else x


class Settled(torch.autograd.Function):
    """Passes a tensor on, and computes its gradient if that is pending."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return value_of(grad)  # type: ignore[no-any-return]


def _waits(x: object) -> bool:
    return isinstance(x, Pending) and x.computed is None and x.is_on_its_stream()


def _is_plain_and_like(other: Any, pending: Pending) -> bool:
    other = value_of(other)
    if not isinstance(other, Tensor) or compat.is_wrapper(other) or other.layout != torch.strided:
        return False
    with compat.without_torch_function():
        return other.shape == pending.shape and other.dtype == pending.dtype
