"""A low-rank adapter beside a stack of experts, `y = W x + B A x` with each expert's own A and B.

The adapter works in high precision on the grouped rows, so a stack can stay frozen in float8.
"""

from typing import Any

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Groups
from fp8dist.kernels.quantized import data_of
from fp8dist.layers.modes import refuse_double_backward
from fp8dist.layers.routing import Order, Route

FACTORS = ("_lora_A", "_lora_B")
"""After a stack's name, those of its (experts, rank, in) and (experts, out, rank) parameters."""


def product(rows: Tensor, a: Tensor, b: Tensor, scale: float, groups: Groups) -> Tensor:
    """`scale * B A x` of grouped rows."""
    narrow = _Grouped.apply(rows, a.to(rows.dtype), groups) * scale
    return _Grouped.apply(narrow, b.to(rows.dtype), groups)  # type: ignore[no-any-return]


def moved(x: Tensor, route: Route, source: Order, target: Order) -> Tensor:
    """`x` as grouped rows, or grouped rows in another order, in high precision."""
    return x if source is target else _Move.apply(x, route, source, target)


def _move(x: Tensor, route: Route, source: Order, target: Order) -> Tensor:
    if source is Order.GROUPS:
        return route.leave(x, target)()
    return data_of(kernels.gathered(route.enter(x, source, None, ())()))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, source: Order, target: Order) -> Tensor:
        ctx.route, ctx.source, ctx.target = route, source, target
        return _move(x, route, source, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _move(grad, ctx.route, ctx.target, ctx.source), None, None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(rows, stack, *groups)
        return kernels.grouped_mm(rows, stack, groups, rows.dtype, dims=(1, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("the adapters of experts", "Leave the experts without them.")
        rows, stack, ends, owners = ctx.saved_tensors
        groups, (wants_rows, wants_stack) = Groups(ends, owners), compat.wanted_gradients(ctx, 2)
        of_rows = of_stack = None
        if wants_rows:
            of_rows = kernels.grouped_mm(grad, stack, groups, grad.dtype, dims=(1, 0))
        if wants_stack:
            of_stack = kernels.grouped_mm(grad, rows, groups, grad.dtype, dims=(0, 0))
        return of_rows, of_stack, None
