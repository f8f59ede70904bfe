"""What was converted, what was left and why, and where float8 cannot be used on the wire."""

from dataclasses import dataclass

from torch import Tensor, nn

from fp8dist import fusing
from fp8dist.config import casts_to_gather, recipe_name, travels_as_float8
from fp8dist.kernels.grid import ceil_div, count_blocks
from fp8dist.layers import readers
from fp8dist.layers.experts import experts_kind
from fp8dist.names import is_conv1d
from fp8dist.runtime import state_of, weights_of
from fp8dist.runtime.model import tied_weights
from fp8dist.scaling.spans import spans_of
from fp8dist.tensor.casts import is_float8
from fp8dist.text import layer_table
from fp8dist.weights import WeightState
from fp8dist.weights.frozen import frozen_shard

_EXPERTS_ARE_OFF = "experts=True converts it"


@dataclass(frozen=True)
class LayerReport:
    """One layer that multiplies by a weight matrix."""

    name: str
    parameters: int
    """The number of elements of its weight."""
    recipe: str | None
    """The name of its recipe, `custom`, or `high precision`. `None` if it is not converted."""
    notes: tuple[str, ...]
    """Why it was left, or what of it stays in high precision."""


@dataclass(frozen=True)
class ConversionReport:
    """Print it for a table in which layers that differ only by an index share a line."""

    layers: tuple[LayerReport, ...]
    float8_parameters: int
    total_parameters: int
    producers: tuple[tuple[str, str], ...] = ()
    """After `fuse=True`, the name of each part that it could fuse, and what became of it."""

    @property
    def float8_share(self) -> float:
        """The share of the model's parameters that are weights of float8 layers."""
        return self.float8_parameters / max(self.total_parameters, 1)

    def __str__(self) -> str:
        outcomes = {
            layer.name: "; ".join([layer.recipe or "not converted", *layer.notes])
            for layer in self.layers
        }
        converted = sum(layer.recipe is not None for layer in self.layers)
        in_nvfp4 = sum(
            bool({layer.recipe, *layer.notes} & {"nvfp4", "in nvfp4", "frozen in nvfp4"})
            for layer in self.layers
        )
        formats = (
            "float8" if not in_nvfp4 else "nvfp4" if in_nvfp4 == converted else "float8 or nvfp4"
        )
        summary = (
            f"{converted} of {len(self.layers)} layers are {formats}, "
            f"with {self.float8_share:.1%} of the {self.total_parameters:,} parameters."
        )
        if off := sum(layer.parameters for layer in self.layers if _EXPERTS_ARE_OFF in layer.notes):
            summary += f" experts=True would add {off / self.total_parameters:.1%}."
        text = f"{summary}\n{layer_table(outcomes)}".rstrip()
        if self.producers:
            text += f"\nFusing:\n{layer_table(dict(self.producers))}"
        return text


def conversion_report(module: nn.Module) -> ConversionReport:
    """Describes `module` as it is now, so it also reflects styles and sharding."""
    tied = tied_weights([module])
    inputs = {
        layer: f"its input is gathered in high precision, since {reason}"
        for parent in module.modules()
        if (state := state_of(parent)) and state.casts_its_inputs
        for layer, reason in readers.high_precision_inputs(parent).items()
    }
    layers, weights = [], {}
    for name, layer in module.named_modules():
        if (states := weights_of(layer)) and not _left_out(layer):
            counts = {id(w): _count(w) for w in (getattr(layer, key) for key in states)}
            weights.update(counts)
            cast = [w for w in states.values() if w.frozen_as is None]
            notes = [note for w in cast for note in _notes(w, w in tied)]
            notes += [note for key, w in states.items() for note in _frozen(w, getattr(layer, key))]
            if getattr(layer, "lora_scale", None) is not None and cast:
                notes.append("its adapters have its tokens sent and kept in high precision")
            elif _sends_high_precision(layer):
                notes.append("to train, it is sent its tokens and gradients in high precision")
            notes += [inputs[layer]] if layer in inputs and cast else []
            recipe = recipe_name(cast[0].config) if cast else "high precision"
            layers.append(LayerReport(name, sum(counts.values()), recipe, (*dict.fromkeys(notes),)))
        elif (reason := _left_out(layer) or _why_not_offered(layer)) is not None:
            stored = [p for key, p in layer.named_parameters(recurse=False) if "bias" not in key]
            own = [layer.weight] if isinstance(layer, nn.Linear) else stored
            matrices = sum(_count(p) for p in own if nn.parameter.is_lazy(p) or p.ndim > 1)
            layers.append(LayerReport(name, matrices, None, (reason,)))
    total = sum(_count(parameter) for parameter in module.parameters())
    producers = tuple(fusing.outcomes(module))
    return ConversionReport(tuple(layers), sum(weights.values()), total, producers)


def _count(parameter: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def _left_out(layer: nn.Module) -> str | None:
    return state.left_out if (state := state_of(layer)) else None


def _why_not_offered(layer: nn.Module) -> str | None:
    """Why no conversion has looked at a module, if it multiplies by a matrix."""
    if experts_kind(layer):
        return _EXPERTS_ARE_OFF
    if isinstance(layer, nn.Linear):
        return "it was not part of a conversion"
    if is_conv1d(layer):
        return "Conv1D is no nn.Linear; conv1d=True converts it"
    if isinstance(layer, nn.MultiheadAttention):
        return "nn.MultiheadAttention multiplies by its weights without an nn.Linear"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return None
    if any(nn.parameter.is_lazy(p) or p.ndim > 1 for p in layer.parameters(recurse=False)):
        return f"{type(layer).__name__} is no nn.Linear"
    return None


def _sends_high_precision(layer: nn.Module) -> bool:
    """Whether these are split experts whose second casts span tokens from several ranks."""
    state = state_of(layer)
    if state is None or state.expert_axis is None:
        return False
    trained = [w for key, w in state.weights.items() if getattr(layer, key).requires_grad]
    return any(casts_to_gather(weight.config, "input") == 2 for weight in trained)


def _frozen(state: WeightState, weight: Tensor) -> list[str]:
    if state.frozen_as is None:
        shard = frozen_shard(weight)
        return [] if shard is None else [f"frozen in {shard.format_name}"]
    if not is_float8(weight):
        return ["a plain weight has replaced its nvfp4 one, as load_state_dict(assign=True) does"]
    dim, extent = weight.ndim - 1 - state.transposed, state.frozen_as.block[1]
    span, notes = spans_of(weight)[dim], ["frozen in nvfp4"]
    width = weight.shape[dim]
    if span.splits(extent):
        notes.append(f"shards cut its blocks of {extent}, so it can exceed 0.29 of bf16's bytes")
    elif ceil_div(width, 2) + count_blocks(width, extent) > 0.29 * 2 * width:
        notes.append(f"its {width} inputs fill no whole blocks, so it exceeds 0.29 of bf16's bytes")
    return notes


def _notes(weight: WeightState, tied: bool) -> list[str]:
    config, forward = weight.config, weight.config._casts.weight
    is_variant = forward and forward.format.outer_block and recipe_name(config) != "nvfp4"
    notes = ["in nvfp4"] if is_variant else []
    if tied or weight.tied:
        notes.append("its weight is tied, so FSDP gathers it in high precision")
    elif not travels_as_float8(config, "weight"):
        notes.append("the recipe needs its weight in high precision, so FSDP gathers that")
    if config.dequantize_for_backward and travels_as_float8(config, "input"):
        notes.append("the recipe has its gradient gathered in high precision")
    elif config._casts.input_for_grad_weight is None:
        notes.append("the recipe keeps and gathers its input and gradient in high precision")
    elif not all(casts_to_gather(config, tensor) for tensor in ("input", "grad_output")):
        notes.append("the recipe has its input or gradient gathered in high precision")
    return notes
