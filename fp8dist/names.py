"""The names of a model's layers and parameters, as users know them."""

from fnmatch import fnmatchcase

from torch import nn

from fp8dist import compat


def unwrapped(name: str) -> str:
    """The name without the parts that checkpointing and compilation add."""
    return ".".join(part for part in name.split(".") if part not in compat.WRAPPER_NAMES)


def matches(name: str, pattern: str) -> bool:
    """A pattern names a layer, or a module around it."""
    return fnmatchcase(unwrapped(name), pattern) or fnmatchcase(unwrapped(name), f"{pattern}.*")


def linears(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def output_head(model: nn.Module) -> str | None:
    """The linear layer that a transformers model calls its output head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return next((name for name, layer in linears(model).items() if layer is head), None)


def tied_parameters(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several, in the model's order."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [group for group in names.values() if len(group) > 1]
