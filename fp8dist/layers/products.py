"""What a layer's forward and backward have in common: their requests for casts, and a matmul."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.config import Float8GemmConfig, travels_as_float8
from fp8dist.kernels import Operand, Quantized, Rows, Target
from fp8dist.layers.routing import Order
from fp8dist.layers.spec import MatmulSpec
from fp8dist.scaling import delayed
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.dynamic import CastRequest
from fp8dist.scaling.spans import Span, Spans
from fp8dist.tensor.float8_tensor import high_precision

Observed = list[tuple[str, Tensor | None]]
"""Amaxes for the histories, each with the name of its tensor."""


def product(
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


def of_tokens(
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


def weight_spans(spec: MatmulSpec) -> Spans:
    if spec.routing is None:
        return spec.outs, spec.ins
    return Span(), spec.outs, spec.ins  # no block crosses from one expert to the next


def to_experts(
    x: Operand, tensor: str, order: Order, spec: MatmulSpec
) -> Callable[[], Operand | Rows]:
    """Starts `x` or `g` towards the grouped rows. It travels in float8, if the recipe allows."""
    assert spec.routing is not None
    as_float8 = travels_as_float8(spec.weight.config, tensor, both_casts=spec.needs_dw)
    cast = getattr(spec.casts, tensor) if as_float8 else None
    return spec.routing.route.enter(x, order, cast, spec.tokens.axes)


def record(spec: MatmulSpec, observed: Observed) -> None:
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
