"""The serving formats: which layers each can hold, and under what keys and config."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.convert import float8_kind
from fp8dist.export.fused import first_of_fused
from fp8dist.export.hub_keys import Conversion
from fp8dist.export.rotary import is_reordered
from fp8dist.export.shards import Shard
from fp8dist.export.unwrap import PlainModel
from fp8dist.kernels import Block, Format, Quantized
from fp8dist.kernels.grid import grid_shape
from fp8dist.kernels.quantized import FOUR_OVER_SIX, NVFP4_BLOCK
from fp8dist.layers.experts import STACKED_WEIGHTS, Float8Llama4Experts, experts_kind
from fp8dist.names import output_head
from fp8dist.runtime import weights_of
from fp8dist.text import printable, suggest
from fp8dist.weights.frozen import frozen_shard

_TILE = 128
_PER_CHANNEL: Block = (1, None)
_PER_TENSOR: Block = (None, None)
_BLOCKS: dict[str, list[Block]] = {
    "bf16": [],
    "float32": [],
    "fp8": [(_TILE, _TILE)],
    "compressed-tensors": [_PER_CHANNEL, _PER_TENSOR],
    "nvfp4": [FOUR_OVER_SIX.block, (NVFP4_BLOCK, NVFP4_BLOCK)],
}
"""The granularities that each format holds. The first serves layers that trained with another."""


@dataclass
class ExportReport:
    """What became of each linear layer, and of each module of experts."""

    format: str
    as_trained: list[str] = field(default_factory=list)
    """Stored with the bytes and scales that training uses."""
    cast_afresh: list[str] = field(default_factory=list)
    """Cast from the master weight, since training used another granularity, or an adapter."""
    ragged: list[str] = field(default_factory=list)
    """Left in bf16, since they end in a part of a block."""
    high_precision: list[str] = field(default_factory=list)
    """Left in bf16 like the rest of the model."""
    stacked: list[str] = field(default_factory=list)
    """Experts left in bf16, since the family's checkpoints hold no matrix for each of them."""
    fused: list[str] = field(default_factory=list)
    """Left in bf16, since servers join them with a layer that is."""
    carried: list[str] = field(default_factory=list)
    """The keys of the tensors that training did not use, which are stored as they came."""
    adapter_lost: float | None = None
    """The share of the merged adapters' change that rounding took away."""

    def __str__(self) -> str:
        kind, kept, tile = "float8", "bytes and scales", _TILE
        if self.format == "nvfp4":
            kind, kept, tile = "nvfp4", "values", NVFP4_BLOCK
        groups = {
            f"in {kind}, with training's {kept}": self.as_trained,
            f"in {kind}, cast afresh: training used other scales, or an adapter": self.cast_afresh,
            f"left in bf16: a side is no multiple of {tile}": self.ragged,
            "left in bf16: transformers would not apply scales to stacked experts": self.stacked,
            "left in bf16: servers join them with a layer that is": self.fused,
            "in float32" if self.format == "float32" else "in bf16": self.high_precision,
        }
        lines = [
            f"  {len(layers)} {what} ({printable(layers[0])}{', ...' * (len(layers) > 1)})"
            for what, layers in groups.items()
            if layers
        ]
        if self.carried:
            example = printable(self.carried[0])
            lines.append(f"Carried over {len(self.carried)} unused tensors, such as {example}.")
        if self.adapter_lost is not None:
            lines.append(f"Rounding took {self.adapter_lost:.1%} of the adapters' change away.")
        return "\n".join([f"Linear layers exported as {self.format}:", *lines])


@dataclass
class ServingPlan:
    """How to store one model."""

    casts: dict[str, Format]
    """By the name of each float8 layer."""
    report: ExportReport
    left_out: list[str]
    """The modules that a loader must not expect in float8, under each name that it may use."""
    float32: set[str]
    """The keys that are not rounded to bf16, such as a router's balancing bias."""
    transposed: set[str]
    """The layers whose matrices are stored as (in, out)."""
    rounded_first: dict[str, torch.dtype]
    """The weights that forward casts from what FSDP has gathered, and that dtype."""
    gathered_outside: list[str]
    """Those of which that dtype is unknown, since their FSDP module lies outside the model."""
    not_as_trained: list[str]
    """The float8 layers whose stored values are not those of forward."""

    def cast_of(self, key: str) -> Format | None:
        """The cast of a tensor of the model, with its blocks in the order of the tensor's dims."""
        layer, _, kind = key.rpartition(".")
        if kind not in ("weight", *STACKED_WEIGHTS) or (format := self.casts.get(layer)) is None:
            return None
        block = format.block[::-1] if layer in self.transposed else format.block
        return format._replace(block=block if kind == "weight" else (1, *block))

    def as_forward_casts(self, key: str, shard: Shard) -> Shard:
        """The values of a weight from which forward makes its cast."""
        dtype = self.rounded_first.get(key)
        return shard if dtype is None else shard._replace(local=shard.values.to(dtype))

    def dtype_of(self, key: str, tensor: Tensor) -> torch.dtype:
        """What a tensor without a cast is stored as."""
        if not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if key in self.float32 else torch.bfloat16

    def scales(self, key: str, cast: Quantized) -> Tensor:
        """The scales of a whole tensor, as the format stores them."""
        if self.report.format == "fp8":
            return cast.scale
        # One scale is repeated for each row. A server that joins q, k and v would otherwise
        # round them again, to the largest of their scales.
        shape = list(cast.shape)
        shape[-2 if key.rpartition(".")[0] in self.transposed else -1] = 1
        return cast.scale.expand(shape)

    def with_scales(self, key: str, matrix: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """What is stored for one float8 matrix of the hub."""
        suffix = "_scale_inv" if self.report.format == "fp8" else "_scale"
        # As it takes a stack apart, an older transformers drops every dim of size 1.
        grid = grid_shape(matrix.shape, _BLOCKS[self.report.format][0], (0, 0))
        return {key: matrix, key + suffix: scales.reshape(grid)}

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The entry of config.json that tells a loader about the format."""
        if self.report.format == "fp8":
            return {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "fmt": "e4m3",
                "weight_block_size": [_TILE, _TILE],
                "modules_to_not_convert": self.left_out,  # read by transformers
                "ignored_layers": self.left_out,  # read by inference servers
            }
        # A server applies the target `Linear` to each matrix of each expert.
        experts = [_all_inside(name) for name in self.left_out if name.endswith(".experts")]
        float8 = {"type": "float", "num_bits": 8, "symmetric": True}
        group: dict[str, Any] = {
            "targets": ["Linear"],
            "weights": {**float8, "strategy": "channel", "dynamic": False},
            "input_activations": {**float8, "strategy": "token", "dynamic": True},
        }
        if is_nvfp4 := self.report.format == "nvfp4":
            blocks = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": False}
            group = {"targets": ["Linear"], "weights": float8 | blocks, "input_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized" if is_nvfp4 else "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": self.left_out + experts,
        }


def plan_serving(
    plain: PlainModel, target: Any, conversions: list[Conversion], format: str
) -> ServingPlan:
    """Decides from shapes and recipes alone, so a meta model will do.

    `target` is the model that transformers will load the export into, if there is one.
    """
    if (format := format.lower()) not in _BLOCKS:
        raise ValueError(f"Unknown format '{format}'. {suggest(format, _BLOCKS)}")
    linears = {name: layer for name, layer in plain.layers.items() if float8_kind(layer)}
    head = None if target is None else output_head(target)
    trained = {name: cast for name, layer in linears.items() if (cast := _weight_cast(layer))}
    wanted = set(trained)
    if format == "nvfp4":  # layers that a four-bit run has kept in float8 could not bear four bits
        wanted = {name for name, cast in trained.items() if cast.outer_block} or wanted
    loadable = _loadable(plain, target, conversions, format)
    blocks, casts, report = _BLOCKS[format], {}, ExportReport(format)
    for name, layer in linears.items():
        is_wanted = name in wanted if trained else name != head
        if blocks and is_wanted and name not in loadable and experts_kind(layer):
            report.stacked.append(name)
        elif not (blocks and is_wanted and name in loadable):
            report.high_precision.append(name)
        elif format == "fp8" and any(side % _TILE for side in loadable[name]):
            # transformers infers the block size from the scales, and would misread this layer.
            report.ragged.append(name)
        elif format == "nvfp4" and plain.shapes[f"{name}.weight"].shape[1] % NVFP4_BLOCK:
            report.ragged.append(name)
    in_bf16 = {*report.stacked, *report.high_precision, *report.ragged}
    sets_in_bf16 = set(map(first_of_fused, in_bf16))
    for name in (name for name in linears if name not in in_bf16):
        is_changed = name in plain.merged or is_reordered(getattr(target, "config", None), name)
        if first_of_fused(name) in sets_in_bf16:
            report.fused.append(name)
        elif (cast := trained.get(name)) and _fits(cast, blocks) and not is_changed:
            casts[name] = cast
            report.as_trained.append(name)
        else:
            afresh = Format(torch.float8_e4m3fn, blocks[0])
            casts[name] = FOUR_OVER_SIX if format == "nvfp4" else afresh
            report.cast_afresh.append(name)
    if blocks and not casts:
        raise ValueError(
            f"No layer of this model can be stored as {format}. "
            + (
                f"That needs sides that are multiples of {blocks[0][1]}; compressed-tensors takes "
                "any."
                if report.ragged
                else f"Servers join {report.fused[0]} with a layer in bf16. Export it as bf16."
                if report.fused
                else "Loaders take float8 for an nn.Linear only, and it has none besides its head "
                "and tied layers. Export it as bf16."
            )
        )
    names = _module_names(conversions)
    left_out = [alias for name in _left_out(plain, casts) for alias in names.get(name, [name])]
    strict = getattr(target, "_keep_in_fp32_modules_strict", None) or ()
    patterns = ["*"] if format == "float32" else [f"*{part}*" for part in strict]
    float32 = {key for key in plain.shapes if any(fnmatchcase(key, p) for p in patterns)}
    transposed = {name for name in casts if _is_transposed(linears[name])}
    gathered = _gathered_before_the_cast(plain, report.as_trained)
    rounded = {key: dtype for key, at in gathered.items() if (dtype := plain.gathered_as.get(at))}
    outside = [key for key, layer in gathered.items() if layer not in plain.gathered_as]
    others = sorted(trained.keys() - report.as_trained)
    return ServingPlan(casts, report, left_out, float32, transposed, rounded, outside, others)


def _loadable(
    plain: PlainModel, target: Any, conversions: list[Conversion], format: str
) -> dict[str, set[int]]:
    """The layers whose scales a loader would find and apply, with the sides of their matrices."""
    sides = {
        name: set(plain.shapes[f"{name}.weight"].shape)
        for name in _loadable_linears(plain, target, conversions, format)
    }
    stacks: dict[str, list[Tensor]] = {}
    for each in conversions:
        name, _, kind = next(iter(each.sources)).rpartition(".")
        if (
            name.endswith(".experts")
            and kind in STACKED_WEIGHTS
            and experts_kind(plain.layers[name])
        ):
            stacks.setdefault(name, []).extend(each.apply(plain.shapes.__getitem__).values())
    for name, stored in stacks.items():
        if format == "nvfp4":
            if stored[0].ndim == 2 and experts_kind(plain.layers[name]) is not Float8Llama4Experts:
                raise ValueError(
                    f"transformers could not load {name} from an nvfp4 export: it drops the global "
                    "scales of experts, and finds none in bf16. Use compressed-tensors."
                )
            continue
        # transformers folds a scale into an expert's matrix as it stacks them, and only then.
        if all(tensor.ndim == 2 for tensor in stored) and not getattr(
            plain.layers[name], "has_bias", False
        ):
            sides[name] = {side for tensor in stored for side in tensor.shape}
    return sides


def _loadable_linears(
    plain: PlainModel, target: Any, conversions: list[Conversion], format: str
) -> set[str]:
    tied = {key for group in plain.ties for key in group}
    # A scale's key must be renamed along with its weight's, and neither be rearranged.
    layers = {
        each.name.removesuffix(".weight")
        for each in conversions
        if each.converter is None
        and each.name not in tied
        and each.rename(f"{each.name}_scale") == f"{each.rename(each.name)}_scale"
    }
    modules = plain.layers if target is None else dict(target.named_modules())
    if format != "fp8" or target is None:
        return {name for name in layers if isinstance(modules.get(name), nn.Linear)}
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = list(getattr(target, "_keep_in_fp32_modules", None) or ())
    return {
        n for n in layers if type(modules.get(n)) is nn.Linear and should_convert_module(n, kept)
    }


def _left_out(plain: PlainModel, casts: dict[str, Format]) -> list[str]:
    """The modules with matrices in bf16: routers too, which a loader also converts."""
    owners = {key.rpartition(".")[0] for key, tensor in plain.shapes.items() if tensor.ndim > 1}
    # To list a module is to list all that it contains.
    for name in casts:
        owners -= {name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)}
    return [
        name
        for name, layer in plain.layers.items()
        if name and name in owners and not isinstance(layer, nn.Embedding)
    ]


def _module_names(conversions: list[Conversion]) -> dict[str, list[str]]:
    """transformers looks a module up by its own name, and a server by the hub's."""
    names: dict[str, list[str]] = {}
    for conversion in conversions:
        for key in conversion.sources:
            own, hub = key.rpartition(".")[0], conversion.rename(key).rpartition(".")[0]
            names[own] = list(dict.fromkeys([*names.get(own, [own]), hub]))
    return names


def _weight_cast(layer: nn.Module) -> Format | None:
    state = next(iter(weights_of(layer).values()), None)
    if state is not None and state.frozen_as is not None:
        return state.frozen_as
    cast = state.config._casts.weight if state else None
    return cast.format if cast else None


def _is_transposed(layer: nn.Module) -> bool:
    return getattr(layer, "is_transposed", getattr(experts_kind(layer), "is_transposed", False))


def _gathered_before_the_cast(plain: PlainModel, layers: list[str]) -> dict[str, nn.Module]:
    """The weights that FSDP gathers in high precision, each with its layer."""
    return {
        f"{name}.{kind}": plain.layers[name]
        for name in layers
        for kind, state in weights_of(plain.layers[name]).items()
        if compat.is_fsdp_managed(plain.layers[name])
        and not state.gathers_float8()
        and frozen_shard(getattr(plain.layers[name], kind)) is None
    }


def _all_inside(module: str) -> str:
    return rf"re:{re.escape(module)}\..*"


def _fits(cast: Format, blocks: list[Block]) -> bool:
    if cast.outer_block is not None and cast.rule != "e4m3":  # fused layers need a power of two
        return cast.block in blocks
    # A scale from an amax history is no function of the weight.
    return cast.dtype == torch.float8_e4m3fn and cast.block in blocks and not cast.observe
