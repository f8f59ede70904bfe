"""A layer's backward, in which each collective starts early and runs beside other work.

| what travels                                     | beside                          |
|--------------------------------------------------|---------------------------------|
| the gradient, to be gathered or to its experts   | the casts of `W` and `x`        |
| amaxes                                           | the casts that do not need them |
| `dx`, to be scattered or back to its tokens      | the matmul for `dW`             |
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.config import casts_to_gather
from fp8dist.kernels import Operand, Quantized, Rows
from fp8dist.layers import compiling, pending
from fp8dist.layers.joint import Casts, Joint
from fp8dist.layers.modes import without_autocast
from fp8dist.layers.operands import Saved, observed_amax, schedule, warn_if_cast_otherwise
from fp8dist.layers.products import Observed, of_tokens, product, record, to_experts, weight_spans
from fp8dist.layers.routing import Order
from fp8dist.layers.spec import MatmulSpec, Scatter
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.spans import Span
from fp8dist.tensor import blocks, collectives
from fp8dist.tensor.blocks import as_matrix
from fp8dist.tensor.cast_and_gather import start_cast_and_gather

_Arriving = Callable[[], Sequence[Operand | Rows]]
"""Waits for the gradient as a matrix, and for its second cast if that travels too."""


def of_operands(
    g: Operand,
    x: Saved | None,
    weight: Saved | None,
    x_shape: torch.Size,
    spec: MatmulSpec,
    seen: Observed,
) -> tuple[Tensor | None, Tensor | None]:
    """`dx` if given the weight, and `dW` if given `x`. `seen` are forward's amaxes."""
    if x is None and weight is None:
        _record(seen, [], spec, has_weight=False)
        return None, None
    requests = _requests(g, x, weight, x_shape, spec)
    if spec.joint is not None and weight is not None:
        return _pending(spec.joint, requests, x_shape, spec, seen)
    casts = cast_together(*requests)
    (g_dx, g_dw), dx, dw = casts[0], None, None
    if weight is not None:
        dx = _start_dx(g_dx, casts[1][0], x_shape, spec)
    if x is not None:
        dw = _dw(g_dw, casts[-1][0], spec)
    _record(seen, casts, spec, has_weight=weight is not None)
    return None if dx is None else dx(), dw


def of_bias(g: Operand, spec: MatmulSpec) -> Tensor:
    matrix = as_matrix(g)
    db = (kernels.dequantize(matrix) if isinstance(matrix, Quantized) else matrix).sum(0)
    return db if spec.scatter is None else compat.all_reduce(db, "sum", spec.scatter.axis.group)


def _requests(
    g: Operand, x: Saved | None, weight: Saved | None, x_shape: torch.Size, spec: MatmulSpec
) -> list[CastRequest]:
    """For the gradient's two casts, then for that of the weight and that of `x`, if given."""
    routing, second = spec.routing, spec.casts.grad_output_for_grad_weight
    if isinstance(g, Quantized) and routing is None:
        warn_if_cast_otherwise(blocks.to_matrix(g), spec.casts.grad_output, "gradient", spec.weight)
    arriving, travels = _start_moving(g, x_shape, spec)
    others = _of_saved(x, weight, g, spec)
    # If ranks share the tokens' amaxes, casting these apart would take a second all-reduce.
    if travels and not spec.tokens.axes:
        others = [CastRequest(cast, (None,)) for (cast,) in cast_together(*others)]
    rows, *brought = arriving()
    if brought and second is not None:  # both casts have been made, and shown to the monitor
        made = KnownCasts({second[:2]: cast for cast in brought if isinstance(cast, Quantized)})
        return [CastRequest(rows, (None, second._replace(probes=())), known=made), *others]
    plan = schedule(spec.weight, spec.casts, "grad_output", rows, grouped=routing is not None)
    for_dw = plan.later[0] if plan.later else plan.saved
    targets = (None if weight is None else plan.first, None if x is None else for_dw)
    history = spec.weight.histories.get("grad_output")
    # A pass for `dx` alone that needs no cast must leave the one for `dW`, which could otherwise
    # only be derived from the float8 gradient.
    takes = targets[0] is not None or x is not None
    known = spec.cache.take(rows, history) if spec.cache is not None and takes else None
    if x is not None and known is not None and second is not None and second[:2] in known.casts:
        targets = targets[0], second  # also where a transpose of the first would do
    return [of_tokens(rows, targets, spec.outs, spec, known), *others]


def _of_saved(
    x: Saved | None, weight: Saved | None, g: Operand, spec: MatmulSpec
) -> list[CastRequest]:
    requests = []
    if weight is not None:
        assert weight.operand is not None
        w, spans = compiling.not_before(weight.operand, g), weight_spans(spec)
        if len(weight.later) == 2:
            ((w,),) = cast_together(CastRequest(w, weight.later[:1], spans))
        requests.append(CastRequest(w, weight.later[-1:] or (None,), spans, weight.known))
    if x is not None:
        assert x.operand is not None
        requests.append(of_tokens(x.operand, x.later or (None,), spec.ins, spec, x.known))
    return requests


def _start_moving(g: Operand, x_shape: torch.Size, spec: MatmulSpec) -> tuple[_Arriving, bool]:
    """Starts the gradient towards its matmuls. Also returns whether it crosses between ranks."""
    routing, scatter = spec.routing, spec.scatter
    if scatter is not None:
        return _start_gather(g, x_shape[scatter.dim], scatter, spec), True
    if routing is None:
        return lambda: [as_matrix(g)], False
    rows = to_experts(as_matrix(g), "grad_output", routing.outputs, spec)
    travels = routing.route.exchange is not None and routing.outputs is not Order.GROUPS
    return lambda: [rows()], travels


def _start_gather(g: Operand, size: int, scatter: Scatter, spec: MatmulSpec) -> _Arriving:
    dim, axis = scatter
    if isinstance(g, Quantized):
        in_float8 = collectives.start_gather(g, dim, size, axis)
        return lambda: [as_matrix(in_float8())]
    count = casts_to_gather(spec.weight.config, "grad_output", both_casts=spec.needs_dw)
    if count == 0:
        plain = collectives.start_gather_tensor(g, dim, size, axis)
        return lambda: [as_matrix(plain())]
    both: Any = spec.casts.grad_output, spec.casts.grad_output_for_grad_weight
    spans = Span(None, (*spec.tokens.axes, axis)), spec.outs
    casts = start_cast_and_gather(g, both[:count], spans, dim, Span(size, (axis,)))
    return lambda: [as_matrix(cast) for cast in casts()]


def _start_dx(g: Operand, w: Operand, shape: torch.Size, spec: MatmulSpec) -> Callable[[], Tensor]:
    options = spec.weight.config.gemm_config_grad_input
    dx = product(g, w, (1, 0), spec.casts.grad_output, options, spec)
    if spec.routing is not None:
        return spec.routing.route.leave(dx, spec.routing.inputs)
    return lambda: dx if len(shape) == 2 else compat.reshape_new(dx, shape)


def _dw(g: Operand, x: Operand, spec: MatmulSpec) -> Tensor:
    options = spec.weight.config.gemm_config_grad_weight
    return product(g, x, (0, 0), spec.casts.grad_output_for_grad_weight, options, spec)


def _record(seen: Observed, casts: Casts, spec: MatmulSpec, *, has_weight: bool) -> None:
    """In backward, so that evaluation leaves the histories alone."""
    if spec.weight.histories:
        names = ["grad_output", "weight", "input"] if has_weight else ["grad_output", "input"]
        record(spec, seen + [(names[at], observed_amax(*made)) for at, made in enumerate(casts)])


def _pending(
    joint: Joint,
    requests: list[CastRequest],
    x_shape: torch.Size,
    spec: MatmulSpec,
    seen: Observed,
) -> tuple[Tensor, Tensor | None]:
    """`of_operands` for a layer whose backward waits for that of others."""
    matmuls: dict[str, Callable[[], Tensor]] = {}  # each holds its operands until it has run
    w = requests[1].source
    assert not isinstance(w, Rows)
    has_dw, like = len(requests) == 3, torch.empty((), device=w.device)

    def receive(casts: Casts) -> None:
        (g_dx, g_dw), (weight,) = casts[:2]
        _record(seen, casts, spec, has_weight=True)
        matmuls["dx"] = lambda: _start_dx(g_dx, weight, x_shape, spec)()
        if has_dw:
            matmuls["dW"] = functools.partial(_dw, g_dw, casts[2][0], spec)

    def compute(name: str) -> Tensor:
        with without_autocast(like):
            joint.cast()
            return matmuls.pop(name)()

    def deferred(name: str, shape: torch.Size) -> pending.Pending:
        return pending.deferred(like.expand(shape), spec.dtype, functools.partial(compute, name))

    joint.add(requests, receive)
    dx, dw = deferred("dx", x_shape), None
    if has_dw:
        joint.weight_gradients.append(weakref.ref(dw := deferred("dW", w.shape)))
    return dx, dw
