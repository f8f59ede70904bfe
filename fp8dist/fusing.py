"""The part of a conversion that fuses norms, gated activations, rotary embeddings and the loss."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fp8dist.layers import Float8Layer, Float8Linear, dataflow, fused, recognize
from fp8dist.layers.experts import Float8Experts
from fp8dist.layers.fused import AttentionForm, Form, Fused, FusedNorm, GateForm, NormForm
from fp8dist.layers.loss import FusedLoss
from fp8dist.runtime import state_of
from fp8dist.runtime.model import ensure_state, weights_under


def fuse_producers(root: nn.Module) -> None:
    """Fuses what stands beside float8 layers and computes what a kernel does. Notes why not."""
    for parent in root.modules():
        if isinstance(parent, Float8Experts) and parent.has_gate:
            ensure_state(parent).fusion = recognize.experts_form(parent)
        elif recognize.is_gated_mlp(parent):
            in_float8 = _has_float8_layers(parent)
            _apply(parent, recognize.gate_form(parent) if in_float8 else "it has no float8 layer")
        _fuse_norms_of(parent)
        if recognize.rotary_functions(parent) and _has_float8_layers(parent):
            _fuse_rotation_of(parent)
        if getattr(_loss_function(parent), "__name__", None) == "ForCausalLMLoss":
            parent.loss_function = FusedLoss(_loss_function(parent))  # type: ignore[assignment]


def unfuse(module: nn.Module) -> None:
    """Gives a fused module the class that it had."""
    if isinstance(module, Fused):
        module.__class__ = fused.plain_class(module)  # type: ignore[assignment]
    if isinstance(loss := _loss_function(module), FusedLoss):
        module.loss_function = loss.own  # type: ignore[assignment]


def outcomes(root: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each candidate of `fuse=True`, and what became of it."""
    for name, module in root.named_modules():
        if note := _describe(module):
            yield name, note
        if isinstance(_loss_function(module), FusedLoss):
            yield f"{name}.loss_function".lstrip("."), "fused: needs no float32 logits"


def _describe(module: nn.Module) -> str | None:
    form = state.fusion if (state := state_of(module)) else None
    if isinstance(form, AttentionForm):
        return f"fused: {' and '.join([*form.norms, 'the rotary embedding'])}"
    if isinstance(form, NormForm):
        if not form.keeps_float8:
            return "fused: keeps its input as it is"
        if form.readers:
            return "fused: keeps float8, and casts for the layers that read it"
        return "fused: keeps float8; no float8 linear layer was seen to read it"
    if isinstance(form, GateForm) and fused.is_intact(module, form):
        return f"fused: {form.activation} of the gate, times up"
    if isinstance(form, GateForm):
        return "not fused: its activation has a hook, or was replaced"
    return None if form is None else f"not fused: {form}"


def _fuse_norms_of(parent: nn.Module) -> None:
    norms = [child for child in parent.children() if recognize.is_norm(child)]
    if not norms:
        return
    is_in_block = _has_float8_layers(parent)
    is_wanted = is_in_block or any(weights_under(parent.modules()))
    flows = dataflow.flows_of_children(parent) if is_in_block else {}
    for norm in norms:
        form = recognize.norm_form(norm) if is_wanted else "no float8 layer stands beside it"
        if isinstance(form, NormForm):
            flow = flows.get(norm, dataflow.Flow())
            layers = [layer for layer in flow.readers if isinstance(layer, Float8Linear)]
            inside = (module for module in parent.modules() if module not in (parent, *layers))
            between = [module for module in inside if not set(layers).isdisjoint(module.modules())]
            form = form._replace(readers=tuple(layers), between=tuple(between))
            # The last norm of a model stands beside the list of its blocks. Every gradient
            # passes through it, and float8 would save next to nothing there.
            form = form._replace(has_residual=flow.has_residual, keeps_float8=is_in_block)
        _apply(norm, form)


def _fuse_rotation_of(attention: nn.Module) -> None:
    form = recognize.attention_form(attention)
    if isinstance(form, AttentionForm):
        names = dataflow.rotated_children(attention, form.function)
        norms = [name for name in names if isinstance(getattr(attention, name), FusedNorm)]
        form = form._replace(norms=tuple(norms))
    _apply(attention, form)


def _loss_function(module: nn.Module) -> Any:
    """That of a transformers model. One without a `loss_type` would warn if it were asked.

    A wrapper such as PEFT's hands out its model's attributes, and has no loss of its own.
    """
    return getattr(module, "loss_function", None) if vars(module).get("loss_type") else None


def _apply(module: nn.Module, form: Form | str) -> None:
    if isinstance(form, str):
        unfuse(module)
        ensure_state(module).fusion = form
    else:
        fused.fuse(module, form)


def _has_float8_layers(module: nn.Module) -> bool:
    """Not counting those of a stack of blocks."""
    return isinstance(module, Float8Layer) or any(
        _has_float8_layers(child)
        for child in module.children()
        if not isinstance(child, nn.ModuleList | nn.ModuleDict)
    )
