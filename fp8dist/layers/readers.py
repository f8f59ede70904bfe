"""The layers that read one input, and the casts that others can make ahead for them."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import casts_to_gather
from fp8dist.kernels import Target
from fp8dist.kernels.producers import Wanted
from fp8dist.layers.linear import Float8Linear
from fp8dist.layers.operands import schedule
from fp8dist.layers.producers import Ahead
from fp8dist.runtime.model import ensure_state
from fp8dist.scaling.cache import KnownCasts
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
        if not casts_to_gather(layer.config, "input", both_casts=layer.weight.requires_grad):
            return "a recipe needs it so"
        casts.append(layer.config._casts.input)
    seconds = [target.format for target in second_casts(readers, trains=True)]
    is_alike = all(each == some[0] for some in (casts, seconds) for each in some)
    return None if is_alike else "its readers cast it differently"


def second_casts(readers: Sequence[nn.Linear], *, trains: bool) -> list[Target]:
    """Those for `dW` that must be gathered with the input, since its bytes cannot give them."""
    states = [_state(layer) for layer in readers if trains and layer.weight.requires_grad]
    seconds = [
        s.casts().input_for_grad_weight for s in states if casts_to_gather(s.config, "input") > 1
    ]
    return [target for target in seconds if target is not None]


def wanted_cast(readers: Sequence[nn.Linear]) -> Target:
    """The cast of an input for all of its readers, where `why_high_precision` has no objection."""
    targets = [t for t in [_state(layer).casts().input for layer in readers] if t is not None]
    probes = tuple([probe for target in targets for probe in target.probes])
    delayed = [target for target in targets if target.amax is not None]
    earlier = [target.earlier for target in targets if target.earlier is not None]
    if not delayed and len(earlier) > 1:
        joint = earlier[0]._replace(values=torch.cat([each.values for each in earlier]))
        return targets[0]._replace(earlier=joint, probes=probes)
    if len(delayed) < 2:
        return (delayed or targets)[0]._replace(probes=probes)
    # Histories of one input are mostly equal. Where they differ, the largest lets nothing clip.
    amaxes = [target.amax for target in delayed if target.amax is not None]
    return delayed[0]._replace(amax=torch.stack(amaxes).amax(0), probes=probes)


def made_ahead(x: DTensor, readers: list[nn.Linear]) -> KnownCasts | None:
    """What a producer has made of this rank's part of an input of these float8 layers."""
    assert isinstance(readers[0], Float8Linear)
    cache = readers[0]._float8.cast_cache()
    histories = [_state(layer).histories.get("input") for layer in readers]
    return None if cache is None else cache.take(compat.local_tensor(x), *histories)


def ahead_of_readers(readers: Sequence[Float8Linear]) -> Ahead:
    """For an input that these layers always read, and other code may too.

    Layers share the casts of one input, so the first reader's serve all that cast it alike.
    """
    if not readers or not isinstance(first := readers[0], Float8Linear):  # it was converted back
        return Ahead()
    ahead = _ahead(first, "weight", "input")
    if not is_delayed(first) or not _trains(first):
        return ahead
    alike = [r for r in readers if is_delayed(r) and r.config == first.config and _trains(r)]
    amax = wanted_cast(alike).amax
    targets = [t if t.amax is None else t._replace(amax=amax) for t in ahead.wanted.targets]
    histories = tuple([_state(layer).histories["input"] for layer in alike])
    return Ahead(Wanted(tuple(targets)), ahead.cache, histories)


def ahead_of_the_stream(neighbours: Sequence[Float8Linear]) -> Ahead:
    """For a gradient of the residual stream, which goes to whichever layer last added to that.

    This guesses that it has the recipe of these layers, and so suits amaxes but no casts.
    """
    if not neighbours or not isinstance(neighbours[0], Float8Linear):
        return Ahead()
    return _ahead(neighbours[0], "weight", "grad_output")._replace(histories=())


def ahead_of(layer: nn.Module, tensor: str) -> Ahead:
    """For an `input` or `grad_output` that goes to this module alone."""
    # A hook's write through `.data` would miss a cast that was made ahead.
    if not isinstance(layer, Float8Linear) or compat.runs_foreign_hooks(layer):
        return Ahead()
    # A style, an adapter or a bias's gradient needs the values.
    is_alone = type(layer).forward is Float8Linear.forward and "forward" not in vars(layer)
    is_alone = is_alone and not compat.runs_hooks(layer) and not compat.is_compiled(layer)
    is_alone = is_alone and (tensor == "input" or layer.bias is None)
    is_alone = is_alone and not isinstance(layer.weight, DTensor)
    return _ahead(layer, "weight", tensor, is_alone=is_alone, is_split=_is_row_parallel(layer))


def ahead_of_experts(experts: nn.Module, name: str, tensor: str) -> Ahead:
    """`ahead_of` for one weight of experts. A scale that spans tokens is left to them."""
    ahead = _ahead(experts, name, tensor, is_alone=True)
    spans_tokens = any(target.format.block[0] is None for target in ahead.wanted.targets)
    return ahead if ahead.wanted.float8_only and not spans_tokens else Ahead()


def _ahead(
    layer: nn.Module, name: str, tensor: str, *, is_alone: bool = False, is_split: bool = False
) -> Ahead:
    """The casts that the matmuls of one weight make of their `input` or `grad_output` on arrival.

    `is_alone` says that nothing else sees the tensor, so that it may arrive as float8.
    """
    state = ensure_state(layer)
    weight, cache = state.weights[name], state.cast_cache()
    planned = schedule(weight, weight.casts(), tensor).targets(saves=_trains(layer, name))
    targets = tuple([target for target in planned if target is not None])
    if [target for target in targets if target.format.outer_block]:
        return Ahead()  # such a cast needs the amax of the whole matrix before it can begin
    needs_values = len(targets) < len(planned) or bool(weight.probes)
    float8_only = is_alone and not needs_values and targets[0].format.block[0] in (1, None)
    is_offered = cache is not None and tensor == "grad_output"
    if float8_only and targets[0].format == targets[-1].format and not is_offered:
        targets = targets[:1]  # the layer transposes what arrives in float8
    elif cache is None:  # through which alone any further cast reaches the layer
        return Ahead()
    elif tensor == "input":  # it would be saved as it arrives, and its second cast be gone by then
        float8_only = False
    history = weight.histories.get(tensor)
    shares_tokens = weight.config.reduce_amax_over_data_parallel or state.model.context_parallel
    wanted = Wanted(targets, is_split, float8_only, bool(shares_tokens))
    return Ahead(wanted, cache, () if history is None else (history,))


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


def _trains(layer: nn.Module, weight: str = "weight") -> bool:
    return getattr(layer, weight).requires_grad and torch.is_grad_enabled()


def _is_row_parallel(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, DTensor) and layer.weight.placements[-1].is_shard(1)
