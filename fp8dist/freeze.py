"""Stores the weights that do not train at one byte each, or at four and a half bits."""

import warnings
from typing import Literal, TypeVar

from torch import nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import travels_as_float8
from fp8dist.layers import Float8Layer
from fp8dist.runtime import checks, weights_of
from fp8dist.runtime.model import tied_weights
from fp8dist.weights.frozen import FORMATS, frozen_shard

M = TypeVar("M", bound=nn.Module)


def freeze_in_float8(model: M, *, format: Literal["float8", "nvfp4"] = "float8") -> M:
    """Replaces the frozen weights of float8 layers by their casts, in place, and returns `model`.

    Call it after the conversion and after `requires_grad` is set, as PEFT does, and before any
    sharding. Parameters keep their identity, and `state_dict()` holds their rounded values as plain
    tensors. A model on the meta device is cast as it is loaded.

    A weight keeps its master copy if it is tied, or for float8 if its recipe's backward needs it in
    high precision. `conversion_report` tells which weights are stored as their casts.

    Args:
        format: `float8` stores each recipe's own cast, so the layers compute exactly what they did.
            `nvfp4` takes 0.28 of bf16's bytes. Its layers drop their recipe: they decode the weight
            for each matmul, and multiply in high precision.
    """
    if format not in FORMATS:
        raise ValueError(f"format must be {' or '.join(map(repr, FORMATS))}, not {format!r}.")
    layers = [layer for layer in model.modules() if isinstance(layer, Float8Layer)]
    checks.check_not_sharded(layers, "freeze_in_float8")
    tied = tied_weights([model])
    chosen = [
        (layer, name, weight)
        for layer in layers
        for name, state in weights_of(layer).items()
        if (weight := compat.parameter(layer, name)) is not None
        and not (weight.requires_grad or state.tied or state in tied or layer._float8.left_out)
        and (format != "float8" or state.frozen_as or travels_as_float8(state.config, "weight"))
    ]
    if any(isinstance(weight, DTensor) for _, _, weight in chosen):
        raise ValueError(
            "This model is sharded already. Move freeze_in_float8 before parallelize_module."
        )
    for layer, name, weight in chosen:
        shard = frozen_shard(weight)
        if shard is not None and weights_of(layer)[name].frozen_as != FORMATS[format]:
            raise ValueError(
                f"This model has weights that are frozen in {shard.format_name} already, and "
                f"format={format!r} would round them a second time, to other blocks. Load the "
                "model again, and freeze it once."
            )
    for layer, name, _ in chosen:
        layer._freeze(name, FORMATS[format])
    if not chosen:
        warnings.warn(
            "freeze_in_float8 found no weight to store. It takes those of float8 layers that have "
            "requires_grad=False and are not tied. For the format float8, the recipe's backward "
            "must also do with their bytes, as that of each named recipe does.",
            stacklevel=2,
        )
    return model
