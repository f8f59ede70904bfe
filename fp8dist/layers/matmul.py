"""The three matmuls of any float8 layer, as one autograd function on local tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Operand, Quantized, Rows
from fp8dist.layers import compiling, gradients, pending, shared_expert
from fp8dist.layers.modes import Later, refuse_double_backward, saving_first, without_autocast
from fp8dist.layers.operands import (
    Saved,
    brought_along,
    observed_amax,
    schedule,
    warn_if_cast_otherwise,
)
from fp8dist.layers.products import Observed, of_tokens, product, record, to_experts, weight_spans
from fp8dist.layers.routing import Order
from fp8dist.layers.spec import MatmulSpec
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.spans import Span
from fp8dist.tensor import collectives
from fp8dist.tensor.blocks import as_matrix
from fp8dist.tensor.casts import is_float8
from fp8dist.tensor.float8_tensor import unwrap


class _ForwardCasts(NamedTuple):
    x: Operand
    weight: Operand
    saved_x: Saved
    saved_weight: Saved
    x_amax: Tensor | None
    weight_amax: Tensor | None
    """What delayed casts have seen, for the histories."""


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: MatmulSpec, known: KnownCasts | None
) -> Tensor:
    """`x @ weight.T + bias`. `known` holds the casts of `x` that others have made."""
    needs_db = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    if not (spec.needs_dx or spec.needs_dw or needs_db):
        casts = _cast_for_forward(x, weight, spec, known)
        if spec.trains and spec.weight.histories:
            record(spec, [("input", casts.x_amax), ("weight", casts.weight_amax)])
        return _output(casts.x, casts.weight, bias, x.shape, spec)
    return saving_first(_Matmul, x, weight, bias, spec, known)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        spec: MatmulSpec,
        known: KnownCasts | None,
        later: Later | None,
    ) -> Tensor:
        casts = _cast_for_forward(x, weight, spec, known)
        x_tensors, ctx.x_layout = casts.saved_x.split()
        w_tensors, ctx.w_layout = casts.saved_weight.split()
        ctx.save_for_backward(casts.x_amax, casts.weight_amax, *x_tensors, *w_tensors)
        ctx.spec, ctx.x_shape, ctx.x_parts, ctx.x_known = spec, x.shape, len(x_tensors), None
        if known is not None and casts.saved_x.later:
            source = None if is_float8(x) else spec.casts.input
            ctx.x_known = known.for_backward.setdefault(source, KnownCasts())
        if later is None:
            return _output(casts.x, casts.weight, bias, x.shape, spec)
        shape = [*x.shape[:-1], weight.shape[-2]]
        if spec.routing is not None:
            shape[0] = spec.routing.route.rows(spec.routing.outputs)
        if spec.scatter is not None:
            dim = spec.scatter.dim
            shape[dim] = Span(shape[dim], (spec.scatter.axis,)).bounds()[1]
        output = functools.partial(_output, casts.x, casts.weight, bias, x.shape, spec)
        return later(output, shape, spec.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(
            "Float8Linear",
            "Leave the layers that need it out of the conversion, with module_filter_fn.",
        )
        x_amax, w_amax, *parts = ctx.saved_tensors
        spec: MatmulSpec = ctx.spec
        wants_dx, wants_dw, wants_db = compat.wanted_gradients(ctx, 3)
        x = weight = None
        if wants_dw:
            x = ctx.x_layout.join(parts[: ctx.x_parts], ctx.x_known)
            if ctx.x_known is not None:  # which it never is in a graph, where `ctx` cannot change
                ctx.x_known = None  # so that the last layer to read them frees the casts
        if wants_dx:
            weight = ctx.w_layout.join(parts[ctx.x_parts :], spec.weight_casts)
        seen: Observed = [("input", x_amax), ("weight", w_amax)]
        with without_autocast(grad):
            g = unwrap(grad)
            db = gradients.of_bias(g, spec) if wants_db else None
            dx, dw = gradients.of_operands(g, x, weight, ctx.x_shape, spec, seen)
        if not torch.compiler.is_compiling() and not compat.graph_is_retained():
            # Autograd frees only saved tensors. A loss that is kept would hold casts and amaxes.
            ctx.spec = ctx.x_layout = ctx.w_layout = ctx.x_known = None
        if dx is not None and not torch.compiler.is_compiling() and _goes_to_a_sum(ctx):
            dx = pending.pending_sum(dx)
        return dx, dw, db, None, None, None


def _goes_to_a_sum(ctx: Any) -> bool:
    """Whether the input came from a fused norm that adds up its readers' gradients."""
    return getattr(ctx.next_functions[0][0], "takes_terms", False)


def _cast_for_forward(
    x: Tensor, weight: Tensor, spec: MatmulSpec, known: KnownCasts | None
) -> _ForwardCasts:
    casts = spec.casts
    x_in, w_in = as_matrix(unwrap(x)), unwrap(weight)
    routing = spec.routing
    if isinstance(x_in, Quantized) and routing is None:
        warn_if_cast_otherwise(x_in, casts.input, "input", spec.weight)
    if isinstance(w_in, Quantized) and spec.weight.frozen_as is None:
        warn_if_cast_otherwise(w_in, casts.weight, "weight", spec.weight)
    rows: Operand | Rows = x_in
    if routing is not None:
        arriving = to_experts(x_in, "input", routing.inputs, spec)
        if routing.route.exchange is not None and routing.inputs is Order.TOKENS:
            shared_expert.run_ahead()
        rows = arriving()
    x_plan = schedule(spec.weight, casts, "input", rows, grouped=routing is not None)
    w_plan = schedule(spec.weight, casts, "weight", w_in, saves_cast=spec.keeps_weight_cast)
    w_targets = w_plan.targets(saves=spec.needs_dx)
    xs, ws = cast_together(
        of_tokens(rows, x_plan.targets(saves=spec.needs_dw), spec.ins, spec, known),
        CastRequest(w_in, w_targets, weight_spans(spec), spec.weight_casts),
    )
    saved_x = Saved(xs[-1], x_plan.later) if spec.needs_dw else Saved()
    if saved_x.later and isinstance(x_in, Quantized) and x_in.outer is not None:
        saved_x = brought_along(x, saved_x, spec.weight)
    is_delayed = len(spec.weight.histories) > 0
    return _ForwardCasts(
        x=xs[0] if isinstance(x_in, Quantized) else compiling.written_once(xs[0]),
        weight=ws[0],
        saved_x=saved_x,
        saved_weight=Saved(ws[-1], w_plan.later) if spec.needs_dx else Saved(),
        x_amax=observed_amax(*xs) if is_delayed else None,
        weight_amax=observed_amax(*ws) if is_delayed else None,
    )


def _output(
    x: Operand, w: Operand, bias: Tensor | None, shape: torch.Size, spec: MatmulSpec
) -> Tensor:
    if bias is not None:
        bias = compat.wait(bias).to(spec.dtype)
        if spec.ins.axes and spec.scatter is None:
            # The ranks' outputs are summed later, and the sum must hold the bias once.
            bias = bias * all(axis.rank == 0 for axis in spec.ins.axes)
    fused_bias = bias
    if spec.scatter is not None:
        x, fused_bias = compiling.show_flattening(x, shape), None
    with without_autocast(w.data if isinstance(w, Quantized) else w):
        options = spec.weight.config.gemm_config_output
        y = product(x, w, (1, 1), spec.casts.input, options, spec, fused_bias)
    if spec.routing is not None:
        return spec.routing.route.leave(y, spec.routing.outputs)()
    if len(shape) != 2:
        y = compat.reshape_new(y, (*shape[:-1], y.shape[1]))
    if spec.scatter is None:
        return y
    y = collectives.start_scatter_sum(y, spec.scatter.dim, spec.scatter.axis)()
    return y if bias is None else y + bias
