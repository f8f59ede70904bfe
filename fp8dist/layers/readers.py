"""The layers that read one input, and the one cast that would serve them all."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fp8dist.config import travels_as_float8
from fp8dist.kernels import Target
from fp8dist.layers.linear import Float8Linear
from fp8dist.scaling.spans import MeshAxis
from fp8dist.weights import WeightState


def readers_in(module: nn.Module, width: int) -> list[nn.Linear]:
    """The layers of `module` that may read an input of this width."""
    layers = [m for m in module.modules() if isinstance(m, nn.Linear) and m.in_features == width]
    return [layer for layer in layers if not _is_row_parallel(layer)] or layers


def why_high_precision(readers: list[nn.Linear]) -> str | None:
    """Why no single float8 cast can stand in for the input of these layers, if none can."""
    casts = []
    for layer in readers:
        if not isinstance(layer, Float8Linear):
            return "a high-precision layer reads it too"
        if not travels_as_float8(layer.config, "input", both_casts=layer.weight.requires_grad):
            return "a recipe needs it so"
        casts.append(layer.config._casts.input)
    return None if all(cast == casts[0] for cast in casts) else "its readers cast it differently"


def wanted_cast(readers: list[nn.Linear]) -> Target:
    """The cast of an input for all of its readers, where `why_high_precision` has no objection."""
    targets = [t for t in [_state(layer).casts().input for layer in readers] if t is not None]
    probes = tuple([probe for target in targets for probe in target.probes])
    delayed = [target for target in targets if target.amax is not None]
    if len(delayed) < 2:
        return (delayed or targets)[0]._replace(probes=probes)
    # Histories of one input are equal. If a layer reads another input after all, nothing clips.
    amaxes = [target.amax for target in delayed if target.amax is not None]
    return delayed[0]._replace(amax=torch.stack(amaxes).amax(0), probes=probes)


def batch_axes(reader: nn.Linear, tensor_parallel: MeshAxis) -> tuple[MeshAxis, ...]:
    """The data-parallel axes over which the amax of the layer's input is reduced."""
    assert isinstance(reader, Float8Linear)
    return reader._float8.model.batch_axes(_state(reader), (tensor_parallel,))


def is_delayed(reader: nn.Linear) -> bool:
    """Whether the cast of the layer's input depends on the layer's own history."""
    first = reader.config._casts.input if isinstance(reader, Float8Linear) else None
    return first is not None and first.format.observe


def high_precision_inputs(module: nn.Module) -> dict[nn.Module, str]:
    """The float8 layers of `module` whose input cannot be cast ahead of them, and why."""
    reasons = {
        layer: why_high_precision(readers_in(module, layer.in_features))
        for layer in module.modules()
        if isinstance(layer, Float8Linear) and not _is_row_parallel(layer)
    }
    return {layer: reason for layer, reason in reasons.items() if reason is not None}


def _state(layer: nn.Linear) -> WeightState:
    assert isinstance(layer, Float8Linear)
    return layer._float8.weights["weight"]


def _is_row_parallel(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, DTensor) and layer.weight.placements[-1].is_shard(1)
