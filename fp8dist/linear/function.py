"""The three matmuls of a linear layer, as one autograd function on local tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.config import Casts, Float8GemmConfig, Float8LinearConfig, travels_as_float8
from fp8dist.kernels import Quantized, Target
from fp8dist.linear import compiling
from fp8dist.linear.state import BackwardCasts, Cohort, SharedInput
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.scaling.dynamic import Job, Memo, Operand, cast_together
from fp8dist.scaling.spans import Cut, Span
from fp8dist.tensor import collectives
from fp8dist.tensor.casts import as_matrix, cast_local, is_float8
from fp8dist.tensor.float8_tensor import high_precision, unwrap


class Scatter(NamedTuple):
    """A reduce-scatter of the output along a token dim, and so a gather of its gradient."""

    dim: int
    cut: Cut


class Call(NamedTuple):
    """All that one call of a layer needs besides its tensors."""

    config: Float8LinearConfig
    casts: Casts
    dtype: torch.dtype
    """Of the output and of all three matmuls."""
    tokens: Span
    ins: Span
    outs: Span
    scatter: Scatter | None
    needs_dx: bool
    needs_dw: bool
    keep_weight: bool
    """Whether backward gets the weight's cast, or the weight to cast again."""
    histories: dict[str, AmaxHistory]
    cohort: Cohort
    weight_memo: Memo | None


class _Kept(NamedTuple):
    """An operand on its way to backward, and the casts that it still needs there, in order."""

    operand: Operand | None = None
    casts: tuple[Target, ...] = ()
    memo: Memo | None = None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: Call,
    shared: SharedInput | None,
    *,
    trains: bool,
) -> Tensor:
    """`x @ weight.T + bias`. `trains` says whether a call with no backward feeds the histories."""
    needs_db = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    if not (call.needs_dx or call.needs_dw or needs_db):
        operands, _, _, seen = _cast_operands(x, weight, call, shared)
        if trains:
            _record(call, input=seen[0], weight=seen[1])
        return _output(*operands, bias, x.shape, call)
    if not compat.may_be_checkpointed():
        return _Linear.apply(x, weight, bias, call, shared, None)  # type: ignore[no-any-return]
    # Recomputation stops once a region's last tensor is saved, and a function saves as it returns.
    # Returning before the matmul spares a region's last layer that matmul and its scatter.
    later: list[Callable[[], Tensor]] = []
    stand_in = _Linear.apply(x, weight, bias, call, shared, later)
    return _Finish.apply(stand_in, later[0])  # type: ignore[no-any-return]


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        shared: SharedInput | None,
        later: list[Callable[[], Tensor]] | None,
    ) -> Tensor:
        operands, kept_x, kept_w, seen = _cast_operands(x, weight, call, shared)
        x_tensors, ctx.x_layout = _pack(kept_x.operand)
        w_tensors, ctx.w_layout = _pack(kept_w.operand)
        ctx.save_for_backward(*x_tensors, *w_tensors, *seen)
        ctx.x_casts, ctx.w_casts, ctx.x_shape = kept_x.casts, kept_w.casts, x.shape
        ctx.call, ctx.x_shared = call, None
        if shared is not None and kept_x.casts:
            source = None if is_float8(x) else call.casts.input
            ctx.x_shared = shared.backward.setdefault(source, BackwardCasts())
            ctx.x_shared.readers += 1
        if later is None:
            return _output(*operands, bias, x.shape, call)
        later.append(functools.partial(_output, *operands, bias, x.shape, call))
        shape = [*x.shape[:-1], weight.shape[0]]
        if call.scatter is not None:
            dim, cut = call.scatter
            shape[dim] = Span(shape[dim], (cut,)).bounds()[1]
        return torch.empty_strided(shape, [0] * len(shape), dtype=call.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # At once, because `once_differentiable` can drop a second derivative in silence.
            raise RuntimeError(
                "Double backward (create_graph=True) through Float8Linear is not supported. Leave "
                "the layers that need it out of the conversion, with module_filter_fn."
            )
        x_data, x_scale, w_data, w_scale, x_seen, w_seen = ctx.saved_tensors
        x_memo = None if ctx.x_shared is None else ctx.x_shared.take()
        x = _Kept(_unpack(x_data, x_scale, ctx.x_layout), ctx.x_casts, x_memo)
        weight = _Kept(_unpack(w_data, w_scale, ctx.w_layout), ctx.w_casts)
        with _without_autocast(grad):
            g = unwrap(grad)
            db = _bias_gradient(g, ctx.call) if ctx.needs_input_grad[2] else None
            dx, dw = _backward(g, x, weight, ctx.x_shape, ctx.call)
        # Recorded here, so that evaluation leaves the histories alone.
        if ctx.call.histories:
            _record(ctx.call, input=x_seen, weight=w_seen)
        return dx, dw, db, None, None, None


def _cast_operands(
    x: Tensor, weight: Tensor, call: Call, shared: SharedInput | None
) -> tuple[tuple[Operand, Operand], _Kept, _Kept, tuple[Tensor | None, Tensor | None]]:
    """Forward's two operands, what backward gets of each, and their amaxes for the histories."""
    casts, config = call.casts, call.config
    x_in, w_in = as_matrix(unwrap(x)), unwrap(weight)
    x_now, x_later = _plan(x_in, casts.input, casts.input_for_grad_weight, config, keep=True)
    w_now, w_later = _plan(
        w_in, casts.weight, casts.weight_for_grad_input, config, keep=call.keep_weight
    )
    x_memo = None if shared is None else shared.forward
    xs, ws = cast_together(
        Job(x_in, x_now[: 1 + call.needs_dw], (call.tokens, call.ins), x_memo),
        Job(w_in, w_now[: 1 + call.needs_dx], (call.outs, call.ins), call.weight_memo),
    )
    kept_x = _Kept(xs[-1], x_later) if call.needs_dw else _Kept()
    kept_w = _Kept(ws[-1], w_later) if call.needs_dx else _Kept()
    seen = (_seen(*xs), _seen(*ws)) if call.histories else (None, None)
    return (xs[0], ws[0]), kept_x, kept_w, seen


def _output(x: Operand, w: Operand, bias: Tensor | None, shape: torch.Size, call: Call) -> Tensor:
    if bias is not None:
        bias = compat.wait(bias).to(call.dtype)
        if call.ins.cuts and call.scatter is None:
            # The ranks' outputs are summed later, and the sum must hold the bias once.
            bias = bias * all(cut.rank == 0 for cut in call.ins.cuts)
    fused_bias = bias
    if call.scatter is not None:
        x, fused_bias = compiling.show_flattening(x, shape), None
    with _without_autocast(w):
        y = _matmul(x, w, call.casts.input, call.config.gemm_config_output, call, fused_bias)
    if len(shape) != 2:
        y = compat.reshape_new(y, (*shape[:-1], y.shape[1]))
    if call.scatter is None:
        return y
    y = collectives.scatter_sum(y, *call.scatter)
    return y if bias is None else y + bias


def _plan(
    operand: Operand,
    first: Target | None,
    second: Target | None,
    config: Float8LinearConfig,
    *,
    keep: bool,
) -> tuple[tuple[Target | None, ...], tuple[Target, ...]]:
    """The casts to make now, of which backward gets the last, and those left to backward."""
    if isinstance(operand, Quantized):
        if first is None or second is None:
            return (None,), (() if second is None else (second,))
        fits = first.format == second.format and operand.block == second.format.block
        return (None,), (() if fits else (second,))
    if second is None:
        return (first, None), ()
    if first is not None and config.requantize_for_backward and first.format != second.format:
        return ((first,), (second,)) if keep else ((first, None), (first, second))
    return ((first, second), ()) if keep else ((first, None), (second,))


def _backward(
    g: Operand, x: _Kept, weight: _Kept, x_shape: torch.Size, call: Call
) -> tuple[Tensor | None, Tensor | None]:
    if not call.needs_dx and not call.needs_dw:
        return None, None
    config = call.config
    first, second = call.casts.grad_output, call.casts.grad_output_for_grad_weight
    if call.scatter is not None:
        g = _gather_gradient(g, x_shape[call.scatter.dim], call.scatter, call)
    g = as_matrix(g)
    # A gradient is never requantized where it is at hand: small rows would lose all precision.
    g_casts = (first, second)
    if isinstance(g, Quantized):
        _, later = _plan(g, first, second, config, keep=True)
        g_casts = (None, later[0] if later else None)
    g_targets = (g_casts[0] if call.needs_dx else None, g_casts[1] if call.needs_dw else None)
    jobs = [Job(g, g_targets, (call.tokens, call.outs))]
    if weight.operand is not None:
        w, spans = compiling.not_before(weight.operand, g), (call.outs, call.ins)
        if len(weight.casts) == 2:
            ((w,),) = cast_together(Job(w, weight.casts[:1], spans))
        jobs.append(Job(w, weight.casts[-1:] or (None,), spans, call.weight_memo))
    if x.operand is not None:
        jobs.append(Job(x.operand, x.casts or (None,), (call.tokens, call.ins), x.memo))
    results = cast_together(*jobs)
    (g_dx, g_dw), dx, dw = results[0], None, None
    if call.needs_dx:
        w = results[1][0]
        dx = _matmul(g_dx, w.t(), first, config.gemm_config_grad_input, call)
        dx = dx if len(x_shape) == 2 else compat.reshape_new(dx, x_shape)
    if call.needs_dw:
        x_dw = results[-1][0]
        dw = _matmul(g_dw.t(), x_dw.t(), second, config.gemm_config_grad_weight, call)
    if call.histories:
        w_seen = _seen(*results[1]) if call.needs_dx else None
        x_seen = _seen(*results[-1]) if call.needs_dw else None
        _record(call, input=x_seen, weight=w_seen, grad_output=_seen(g_dx, g_dw))
    return dx, dw


def _matmul(
    a: Operand,
    b: Operand,
    cast: Target | None,
    options: Float8GemmConfig,
    call: Call,
    bias: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias`, in high precision if the recipe has no `cast` for it."""
    if cast is None:
        a, b = high_precision(a, call.dtype), high_precision(b, call.dtype).t()
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    assert isinstance(a, Quantized) and isinstance(b, Quantized)  # noqa: PT018
    fast, emulate = options.use_fast_accum, call.config.emulate
    return kernels.scaled_mm(a, b, call.dtype, bias=bias, fast_accum=fast, emulate=emulate)


def _gather_gradient(g: Operand, size: int, scatter: Scatter, call: Call) -> Operand:
    as_float8 = travels_as_float8(call.config, "grad_output", both_casts=call.needs_dw)
    if as_float8 and isinstance(g, Tensor):
        assert call.casts.grad_output is not None
        tokens = Span(None, (*call.tokens.cuts, scatter.cut))
        g = cast_local(g, call.casts.grad_output, (tokens, call.outs))
    if isinstance(g, Quantized):
        return collectives.gather(g, scatter.dim, size, scatter.cut)
    return collectives.gather_tensor(g, scatter.dim, size, scatter.cut)


def _bias_gradient(g: Operand, call: Call) -> Tensor:
    matrix = as_matrix(g)
    db = (kernels.dequantize(matrix) if isinstance(matrix, Quantized) else matrix).sum(0)
    return db if call.scatter is None else compat.all_reduce(db, "sum", call.scatter.cut.group)


def _seen(*operands: Operand) -> Tensor | None:
    for operand in operands:
        if isinstance(operand, Quantized) and operand.amax is not None:
            return operand.amax
    return None


def _record(call: Call, **amaxes: Tensor | None) -> None:
    if not torch.compiler.is_compiling():
        call.cohort.ran = True
    for name, history in call.histories.items():
        if (amax := amaxes.get(name)) is not None:
            history.record(amax)


def _pack(operand: Operand | None) -> tuple[tuple[Tensor | None, Tensor | None], Any]:
    if isinstance(operand, Quantized):
        return (operand.data, operand.scale), (operand.block, operand.offset, operand.straddles)
    return (operand, None), None


def _unpack(data: Any, scale: Any, layout: Any) -> Operand | None:
    return data if layout is None else Quantized(data, scale, *layout)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of autocast on the tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _without_autocast(operand: Operand) -> contextlib.AbstractContextManager[Any]:
    tensor = operand.data if isinstance(operand, Quantized) else operand
    if autocast_dtype(tensor) is None:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
