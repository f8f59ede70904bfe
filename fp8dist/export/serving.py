"""The float8 serving formats: which layers each can hold, and under what keys and config."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist import names
from fp8dist.kernels import Block, Format, Target, quantize
from fp8dist.kernels.reference import float_scale
from fp8dist.linear import Float8Linear
from fp8dist.text import suggest

_TILE = 128
_PER_CHANNEL: Block = (1, None)
_PER_TENSOR: Block = (None, None)
_BLOCKS: dict[str, list[Block]] = {
    "bf16": [],
    "fp8": [(_TILE, _TILE)],
    "compressed-tensors": [_PER_CHANNEL, _PER_TENSOR],
}
"""The granularities that each format holds. The first serves layers that trained with another."""


@dataclass
class ExportReport:
    """What became of each linear layer."""

    format: str
    as_trained: list[str] = field(default_factory=list)
    """Stored with the bytes and scales that training uses."""
    cast_afresh: list[str] = field(default_factory=list)
    """Cast from the master weight, since training did not use the format's granularity."""
    ragged: list[str] = field(default_factory=list)
    """Left in bf16, since they end in a part of a block."""
    high_precision: list[str] = field(default_factory=list)
    """Left in bf16 like the rest of the model."""

    def __str__(self) -> str:
        groups = {
            "in float8, with training's bytes and scales": self.as_trained,
            "in float8, cast afresh: training used no such scales": self.cast_afresh,
            f"left in bf16: a side is no multiple of {_TILE}": self.ragged,
            "in bf16": self.high_precision,
        }
        lines = [
            f"  {len(layers)} {what} ({layers[0]}{', ...' * (len(layers) > 1)})"
            for what, layers in groups.items()
            if layers
        ]
        return "\n".join([f"Linear layers exported as {self.format}:", *lines])


@dataclass
class ServingPlan:
    """How to store one model."""

    casts: dict[str, Format]
    """By the name of each float8 layer."""
    report: ExportReport

    def encode(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """The tensors to store for one `state_dict()` entry."""
        layer, _, kind = key.rpartition(".")
        if kind != "weight" or layer not in self.casts:
            return {key: tensor.bfloat16() if tensor.is_floating_point() else tensor}
        (cast,) = quantize(tensor, [Target(self.casts[layer])])
        scale = float_scale(cast.scale)
        if self.report.format == "fp8":
            return {key: cast.data, f"{key}_scale_inv": scale}
        return {key: cast.data, f"{key}_scale": scale[0] if cast.block == _PER_TENSOR else scale}

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The entry of config.json that tells a loader about the format."""
        left = self.report.ragged + self.report.high_precision
        if self.report.format == "fp8":
            return {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "fmt": "e4m3",
                "weight_block_size": [_TILE, _TILE],
                "modules_to_not_convert": left,  # read by transformers
                "ignored_layers": left,  # read by inference servers
            }
        layers: dict[Block, list[str]] = {}
        for name, cast in self.casts.items():
            layers.setdefault(cast.block, []).append(name)
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{index}": _config_group(block, group if len(layers) > 1 else ["Linear"])
                for index, (block, group) in enumerate(layers.items())
            },
            "ignore": left,
        }


def plan_serving(model: nn.Module, format: str) -> ServingPlan:
    """Decides from shapes and recipes alone, so a meta model will do."""
    if (format := format.lower()) not in _BLOCKS:
        raise ValueError(f"Unknown format '{format}'. {suggest(format, _BLOCKS)}")
    linears, head = names.linears(model), names.output_head(model)
    trained = {name: cast for name, layer in linears.items() if (cast := _weight_cast(layer))}
    tied = {
        name.removesuffix(".weight") for group in names.tied_parameters(model) for name in group
    }
    blocks, casts, report = _BLOCKS[format], {}, ExportReport(format)
    for name, layer in linears.items():
        is_wanted = name in trained if trained else name != head
        if not (blocks and is_wanted) or name in tied:
            report.high_precision.append(name)
        elif format == "fp8" and (layer.in_features % _TILE or layer.out_features % _TILE):
            # transformers infers the block size from the scales, and would misread this layer.
            report.ragged.append(name)
        elif (cast := trained.get(name)) and _fits(cast, blocks):
            casts[name] = cast
            report.as_trained.append(name)
        else:
            casts[name] = Format(torch.float8_e4m3fn, blocks[0])
            report.cast_afresh.append(name)
    if blocks and not casts:
        raise ValueError(
            f"No layer of this model can be stored as {format}. "
            + (
                f"That needs sides that are multiples of {_TILE}; compressed-tensors takes any."
                if report.ragged
                else "It has no nn.Linear besides its head and tied layers. Export it as bf16."
            )
        )
    return ServingPlan(casts, report)


def _weight_cast(layer: nn.Linear) -> Format | None:
    cast = layer.config._casts.weight if isinstance(layer, Float8Linear) else None
    return cast.format if cast else None


def _fits(cast: Format, blocks: list[Block]) -> bool:
    # A scale from an amax history is no function of the weight.
    return cast.dtype == torch.float8_e4m3fn and cast.block in blocks and not cast.observe


def _config_group(block: Block, targets: list[str]) -> dict[str, Any]:
    float8 = {"type": "float", "num_bits": 8, "symmetric": True}
    weights, inputs = ("tensor", "tensor") if block == _PER_TENSOR else ("channel", "token")
    return {
        "targets": targets,
        "weights": {**float8, "strategy": weights, "dynamic": False},
        "input_activations": {**float8, "strategy": inputs, "dynamic": True},
    }
