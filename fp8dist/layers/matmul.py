"""The three matmuls of any float8 layer, as one autograd function on local tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.config import Float8GemmConfig, travels_as_float8
from fp8dist.kernels import Operand, Quantized, Rows, Target
from fp8dist.layers import compiling, pending
from fp8dist.layers.modes import Later, refuse_double_backward, saving_first, without_autocast
from fp8dist.layers.operands import Saved, observed_amax, schedule, warn_if_cast_otherwise
from fp8dist.layers.routing import Order
from fp8dist.layers.spec import MatmulSpec, Scatter
from fp8dist.scaling import delayed
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.spans import Span, Spans
from fp8dist.tensor import blocks, collectives
from fp8dist.tensor.casts import as_matrix, cast_local, is_float8
from fp8dist.tensor.float8_tensor import high_precision, unwrap

_Observed = list[tuple[str, Tensor | None]]
"""Amaxes for the histories, each with the name of its tensor."""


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
            _record(spec, [("input", casts.x_amax), ("weight", casts.weight_amax)])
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
        with without_autocast(grad):
            g = unwrap(grad)
            db = _bias_gradient(g, spec) if wants_db else None
            dx, dw, seen = _gradients(g, x, weight, ctx.x_shape, spec)
        # Recorded here, so that evaluation leaves the histories alone.
        if spec.weight.histories:
            _record(spec, [("input", x_amax), ("weight", w_amax), *seen])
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
    if isinstance(w_in, Quantized):
        warn_if_cast_otherwise(w_in, casts.weight, "weight", spec.weight)
    rows = x_in if routing is None else _to_experts(x_in, "input", routing.inputs, spec)
    x_plan = schedule(spec.weight, casts, "input", rows, grouped=routing is not None)
    w_plan = schedule(spec.weight, casts, "weight", w_in, saves_cast=spec.keeps_weight_cast)
    w_targets = w_plan.targets(saves=spec.needs_dx)
    xs, ws = cast_together(
        _of_tokens(rows, x_plan.targets(saves=spec.needs_dw), spec.ins, spec, known),
        CastRequest(w_in, w_targets, _weight_spans(spec), spec.weight_casts),
    )
    is_delayed = len(spec.weight.histories) > 0
    return _ForwardCasts(
        x=xs[0] if isinstance(x_in, Quantized) else compiling.written_once(xs[0]),
        weight=ws[0],
        saved_x=Saved(xs[-1], x_plan.later) if spec.needs_dw else Saved(),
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
        y = _product(x, w, (1, 1), spec.casts.input, options, spec, fused_bias)
    if spec.routing is not None:
        return spec.routing.route.leave(y, spec.routing.outputs)
    if len(shape) != 2:
        y = compat.reshape_new(y, (*shape[:-1], y.shape[1]))
    if spec.scatter is None:
        return y
    y = collectives.scatter_sum(y, spec.scatter.dim, spec.scatter.axis)
    return y if bias is None else y + bias


def _gradients(
    g: Operand, x: Saved | None, weight: Saved | None, x_shape: torch.Size, spec: MatmulSpec
) -> tuple[Tensor | None, Tensor | None, _Observed]:
    """`dx` if given the weight, `dW` if given `x`, and what their delayed casts have seen."""
    if x is None and weight is None:
        return None, None, []
    config = spec.weight.config
    first, second = spec.casts.grad_output, spec.casts.grad_output_for_grad_weight
    routing = spec.routing
    if isinstance(g, Quantized) and routing is None:
        warn_if_cast_otherwise(blocks.to_matrix(g), first, "gradient", spec.weight)
    if spec.scatter is not None:
        g = _gather_gradient(g, x_shape[spec.scatter.dim], spec.scatter, spec)
    g = as_matrix(g)
    rows = g if routing is None else _to_experts(g, "grad_output", routing.outputs, spec)
    plan = schedule(spec.weight, spec.casts, "grad_output", rows, grouped=routing is not None)
    for_dw = plan.later[0] if plan.later else plan.saved
    g_targets = (None if weight is None else plan.first, None if x is None else for_dw)
    history = spec.weight.histories.get("grad_output")
    # A pass for `dx` alone that needs no cast must leave the one for `dW`, which could otherwise
    # only be derived from the float8 gradient.
    takes = g_targets[0] is not None or x is not None
    known = spec.cache.take(rows, history) if spec.cache is not None and takes else None
    if x is not None and known is not None and second is not None and second[:2] in known.casts:
        g_targets = g_targets[0], second  # also where a transpose of the first would do
    requests = [_of_tokens(rows, g_targets, spec.outs, spec, known)]
    if weight is not None:
        assert weight.operand is not None
        w, spans = compiling.not_before(weight.operand, g), _weight_spans(spec)
        if len(weight.later) == 2:
            ((w,),) = cast_together(CastRequest(w, weight.later[:1], spans))
        requests.append(CastRequest(w, weight.later[-1:] or (None,), spans, weight.known))
    if x is not None:
        assert x.operand is not None
        requests.append(_of_tokens(x.operand, x.later or (None,), spec.ins, spec, x.known))
    results = cast_together(*requests)
    (g_dx, g_dw), dx, dw = results[0], None, None
    if weight is not None:
        dx = _product(g_dx, results[1][0], (1, 0), first, config.gemm_config_grad_input, spec)
        dx = dx if routing is None else routing.route.leave(dx, routing.inputs)
        dx = dx if len(x_shape) == 2 else compat.reshape_new(dx, x_shape)
    if x is not None:
        dw = _product(g_dw, results[-1][0], (0, 0), second, config.gemm_config_grad_weight, spec)
    if not spec.weight.histories:
        return dx, dw, []
    names = ["grad_output"] + ["weight"] * (weight is not None) + ["input"] * (x is not None)
    return dx, dw, [(name, observed_amax(*results[at])) for at, name in enumerate(names)]


def _product(
    a: Operand,
    b: Operand,
    dims: tuple[int, int],
    cast: Target | None,
    options: Float8GemmConfig,
    spec: MatmulSpec,
    bias: Tensor | None = None,
) -> Tensor:
    """Contracts these `dims` of `a` and `b`, in high precision if the recipe has no `cast`."""
    fast, emulate = options.use_fast_accum, spec.weight.config.emulate
    if cast is None:
        a, b = high_precision(a, spec.dtype), high_precision(b, spec.dtype)
    if spec.routing is not None:
        spans = dims == (0, 0) and kernels.all_span_rows(cast, spec.casts.input_for_grad_weight)
        groups = spec.routing.route.groups
        leaves_as = spec.routing.outputs if dims == (1, 1) else spec.routing.inputs
        return kernels.grouped_mm(
            a,
            b,
            groups,
            spec.dtype,
            dims=dims,
            fast_accum=fast,
            emulate=emulate,
            scales_span_groups=spans,
            clears=leaves_as is Order.GROUPS,  # any other order picks the rows that it needs
        )
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        a, b = a if dims[0] == 1 else a.t(), b if dims[1] == 0 else b.t()
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    assert isinstance(a, Quantized) and isinstance(b, Quantized)  # noqa: PT018
    return kernels.scaled_mm(
        a, b, spec.dtype, dims=dims, bias=bias, fast_accum=fast, emulate=emulate
    )


def _of_tokens(
    rows: Operand | Rows,
    targets: tuple[Target | None, ...],
    features: Span,
    spec: MatmulSpec,
    known: KnownCasts | None = None,
) -> CastRequest:
    """The request for casts of `x` or `g`."""
    if spec.routing is None:
        return CastRequest(rows, targets, (spec.tokens, features), known)
    groups = spec.routing.route.token_groups(spec.tokens.axes)
    return CastRequest(rows, targets, known=known, groups=groups)


def _weight_spans(spec: MatmulSpec) -> Spans:
    if spec.routing is None:
        return spec.outs, spec.ins
    return Span(), spec.outs, spec.ins  # no block crosses from one expert to the next


def _to_experts(x: Operand, tensor: str, order: Order, spec: MatmulSpec) -> Operand | Rows:
    """`x` or `g` as grouped rows. Between ranks it travels in float8, if the recipe allows."""
    assert spec.routing is not None
    as_float8 = travels_as_float8(spec.weight.config, tensor, both_casts=spec.needs_dw)
    cast = getattr(spec.casts, tensor) if as_float8 else None
    return spec.routing.route.enter(x, order, cast, spec.tokens.axes)


def _gather_gradient(g: Operand, size: int, scatter: Scatter, spec: MatmulSpec) -> Operand:
    as_float8 = travels_as_float8(spec.weight.config, "grad_output", both_casts=spec.needs_dw)
    if as_float8 and isinstance(g, Tensor):
        assert spec.casts.grad_output is not None
        tokens = Span(None, (*spec.tokens.axes, scatter.axis))
        g = cast_local(g, spec.casts.grad_output, (tokens, spec.outs))
    if isinstance(g, Quantized):
        return collectives.gather(g, scatter.dim, size, scatter.axis)
    return collectives.gather_tensor(g, scatter.dim, size, scatter.axis)


def _bias_gradient(g: Operand, spec: MatmulSpec) -> Tensor:
    matrix = as_matrix(g)
    db = (kernels.dequantize(matrix) if isinstance(matrix, Quantized) else matrix).sum(0)
    return db if spec.scatter is None else compat.all_reduce(db, "sum", spec.scatter.axis.group)


def _record(spec: MatmulSpec, observed: _Observed) -> None:
    if not torch.compiler.is_compiling():
        spec.model.ran_backward = True
    histories = spec.weight.histories
    delayed.record(
        [
            (histories[name], amax)
            for name, amax in observed
            if name in histories and amax is not None
        ]
    )
