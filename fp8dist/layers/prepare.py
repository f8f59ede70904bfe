"""From a layer's state to the description of one call of its matmul."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import Casts
from fp8dist.layers.layout import Local
from fp8dist.layers.modes import autocast_dtype
from fp8dist.layers.spec import MatmulSpec, Routing
from fp8dist.runtime import ModuleState, checks, patches
from fp8dist.scaling.spans import Span
from fp8dist.tensor.casts import is_float8
from fp8dist.weights import WeightState, amax


def spec(
    layer: nn.Module,
    state: ModuleState,
    weight: WeightState,
    parameter: Tensor,
    local: Local,
    dtype: torch.dtype,
    routing: Routing | None = None,
) -> MatmulSpec:
    """Describes this call of the matmul by `parameter`, of which `local` holds this rank's part."""
    config, grad, compiling = weight.config, torch.is_grad_enabled(), torch.compiler.is_compiling()
    if not compiling and not weight.recipe_is_checked:
        checks.compare_new_recipes([weight])
    trains = grad and not compat.is_exporting()
    if weight.histories and not compiling:
        patches.watch_pipelines()
        for history in weight.histories.values():
            history.move(local.x.device)
    elif weight.histories and trains:
        for flag in ("ran_backward", "is_compiled"):  # a compiled backward runs no Python
            compat.set_even_in_checkpoint(state.model, flag, True)
    forward = state.current_forward()
    keeps_state = len(weight.histories) > 0 or config.reuse_weight_cast
    if keeps_state and compat.is_capturing() and forward is None:
        state.model.capture([weight])
    tokens = local.tokens
    if config.reduce_amax_over_data_parallel or state.model.context_parallel is not None:
        tokens += state.model.batch_axes(
            weight,
            local.experts.axes + local.outs.axes + local.ins.axes + tokens,
            dispatched=bool(local.experts.axes),
        )
    casts, under_fsdp = weight.casts(), compat.is_fsdp_managed(layer)
    table = None if forward is None or under_fsdp else forward.amaxes_of(weight, parameter)
    if table is not None:
        casts = _with_weight_amax(casts, table.mT if weight.transposed else table, local)
    # A cast of a weight that FSDP has gathered would outlive the reshard.
    keeps_weight_cast = not config.force_recompute_fp8_weight_in_bwd and not under_fsdp
    reuses = config.reuse_weight_cast and keeps_weight_cast and not compiling
    # A graph would keep a cast for good, and its replays may change the weight unseen.
    reuses = reuses and not state.model.is_captured
    return MatmulSpec(
        model=state.model,
        weight=weight,
        casts=casts,
        dtype=dtype,
        tokens=Span(None, tokens),
        ins=local.ins,
        outs=local.outs,
        scatter=local.scatter,
        routing=routing,
        needs_dx=grad and local.x.requires_grad,
        needs_dw=grad and local.weight.requires_grad,
        trains=trains and layer.training,
        keeps_weight_cast=keeps_weight_cast,
        weight_casts=weight.cached_casts(parameter) if reuses else None,
        cache=None if forward is None else forward.casts,
        joint=local.joint,
    )


def for_export(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Export drops a custom backward, and autograd through the casts would give nonsense.

    Returns the operands detached, and a zero to subtract from the output. It comes from a standard
    op that has no derivative, so a backward raises where it would pass no gradient.
    """
    if not torch.compiler.is_dynamo_compiling():
        patches.watch_pipelines()
    sources = [t for t in (x, weight, bias) if t is not None and t.requires_grad]
    zero = None
    if sources and torch.is_grad_enabled():
        local = [t.to_local() if isinstance(t, DTensor) else t for t in sources]
        zero = torch.floor_divide(torch.stack([_no_element(t) for t in local]).sum(), 1)
    return x.detach(), weight.detach(), None if bias is None else bias.detach(), zero


def _no_element(tensor: Tensor) -> Tensor:
    """The sum of none of its elements, which is 0 even if they are not finite."""
    none = tensor[..., :0]
    return (none.dequantize() if is_float8(none) else none).sum().float()


def output_dtype(input: Tensor, weight: Tensor) -> torch.dtype:
    """As for `nn.Linear`: that of autocast, else that of both operands."""
    autocast = autocast_dtype(input)
    dtypes = (input.dtype, weight.dtype)
    if autocast is not None and torch.float64 not in dtypes and input.dtype.is_floating_point:
        return autocast
    if input.dtype != weight.dtype or not input.dtype.is_floating_point:
        raise RuntimeError(
            f"The input and the weight must have the same floating-point dtype, but are {dtypes}. "
            "Convert one of them, or use autocast."
        )
    return input.dtype


def _with_weight_amax(casts: Casts, table: Tensor, local: Local) -> Casts:
    first, second = casts.weight, casts.weight_for_grad_input
    assert first is not None
    first = amax.with_amaxes(first, table, (local.outs, local.ins))
    if second is not None and second.format == first.format:
        second = second._replace(amax=first.amax, outer_amax=first.outer_amax)
    return casts._replace(weight=first, weight_for_grad_input=second)
