"""Checks that an export holds the tensors that its own config asks for, before it is written."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8dist.export import hub_keys
from fp8dist.export.config import model_class, without_quantization
from fp8dist.export.unwrap import PlainModel
from fp8dist.names import tied_parameters


def model_to_load(plain: PlainModel) -> Any:
    """The meta model that a loader will build from the export's config."""
    config = without_quantization(plain.root.config)
    # A user's subclass may take further arguments, which no loader could give it.
    kind = next(kind for kind in model_class(plain.root).__mro__ if _takes_one_argument(kind))
    with torch.device("meta"):
        model = kind(config)
        ties = [set(group) for group in tied_parameters(model)]
        if not all(any(tie <= set(own) for own in plain.ties) for tie in ties):
            # Sharding or an adapter has untied the head, and a loader must not tie it again.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            model = kind(config)
    return model


def check_tensors(model: Any, stored: Mapping[str, Tensor]) -> None:
    """Loads the meta tensors `stored` as transformers would, and raises unless they fit `model`."""
    expected = model.state_dict()
    loaded: dict[str, Tensor] = {}
    for conversion in hub_keys.from_hub(model, stored):
        loaded |= conversion.apply(stored.__getitem__)
    tied = {key for tie in tied_parameters(model) if loaded.keys() & tie for key in tie}
    faults = [f"{key} is missing" for key in expected if key not in loaded and key not in tied]
    for key, tensor in loaded.items():
        if key not in expected:
            faults.append(f"{key} has no place in it")
        elif tensor.shape != expected[key].shape:
            faults.append(f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"The export would not load as the {type(model).__name__} that its config describes: "
            f"{'; '.join(faults[:3])}{more}. Make model.config match the layers that you changed, "
            "or save the state_dict() instead."
        )


def _takes_one_argument(kind: type) -> bool:
    try:
        inspect.signature(kind).bind("config")
    except TypeError:
        return False
    return True
