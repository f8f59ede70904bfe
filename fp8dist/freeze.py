"""Stores the weights that do not train at one byte each."""

import warnings
from typing import TypeVar

from torch import nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import travels_as_float8
from fp8dist.layers import Float8Layer
from fp8dist.runtime import checks, weights_of
from fp8dist.runtime.model import tied_weights

M = TypeVar("M", bound=nn.Module)


def freeze_in_float8(model: M) -> M:
    """Replaces the frozen weights of float8 layers by their casts, in place, and returns `model`.

    Call it after the conversion and after `requires_grad` is set, as PEFT does, and before any
    sharding. The layers compute exactly what they did. Parameters keep their identity, and
    `state_dict()` holds their rounded values as plain tensors. A model on the meta device is cast
    as it is loaded.

    A weight keeps its master copy if it is tied, or if its recipe's backward needs it in high
    precision. `conversion_report` tells which weights are stored in float8.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, Float8Layer)]
    checks.check_not_sharded(layers, "freeze_in_float8")
    tied = tied_weights([model])
    chosen = [
        (layer, name, weight)
        for layer in layers
        for name, state in weights_of(layer).items()
        if (weight := compat.parameter(layer, name)) is not None
        and not (weight.requires_grad or state.tied or state in tied)
        and travels_as_float8(state.config, "weight")
    ]
    if any(isinstance(weight, DTensor) for _, _, weight in chosen):
        raise ValueError(
            "This model is sharded already. Move freeze_in_float8 before parallelize_module."
        )
    for layer, name, _ in chosen:
        layer._freeze(name)
    if not chosen:
        warnings.warn(
            "freeze_in_float8 found no weight to store. It takes those of float8 layers that have "
            "requires_grad=False, are not tied, and whose recipe's backward can do with their "
            "float8 bytes, as that of each named recipe can.",
            stacklevel=2,
        )
    return model
