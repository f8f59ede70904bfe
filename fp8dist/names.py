"""A model's layers, parameters and classes, under the names that users know."""

import itertools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fp8dist import compat


def unwrapped(name: str) -> str:
    """The name without the parts that checkpointing and compilation add."""
    return ".".join(part for part in name.split(".") if part not in compat.WRAPPER_NAMES)


def matches(name: str, pattern: str) -> bool:
    """A pattern names a layer, or a module around it."""
    return fnmatchcase(unwrapped(name), pattern) or fnmatchcase(unwrapped(name), f"{pattern}.*")


def is_in_block(name: str) -> bool:
    """Whether the name is of something inside a member of a list, such as `layers.3.mlp`."""
    return re.search(r"(^|\.)\d+\.", name) is not None


def last_blocks(names: Sequence[str], share: float) -> set[str]:
    """Those of these layers that are in the last `share` of a list of blocks, or in no block.

    The share is rounded up, but never takes a list's first block. A model that has no list of
    several blocks has no such layers.
    """
    places = {name: _places(unwrapped(name)) for name in names}
    lists: dict[str, set[int]] = {}
    for owner, index in itertools.chain(*places.values()):
        lists.setdefault(owner, set()).add(index)
    lists = {owner: indices for owner, indices in lists.items() if len(indices) > 1}

    def is_last(name: str) -> bool:
        for owner, index in places[name]:
            if indices := lists.get(owner):
                later = sum(other > index for other in indices)
                return later < min(round(share * len(indices), 6), len(indices) - 1)
        return True

    return set(filter(is_last, names)) if share and lists else set()


def _places(name: str) -> list[tuple[str, int]]:
    """Each list that holds a module around this one, from the outermost, with the index there."""
    found = [(name[: at.start()], int(at[1])) for at in re.finditer(r"(?<![^.])(\d+)\.", name)]
    return [(owner, index) for owner, index in found if not owner.endswith("experts.")]


def class_before(kind: type, added: type) -> Any:
    """The class of a module as it was before `added`, or a subclass of it, became a base."""
    return next(base for base in kind.__mro__ if not issubclass(base, added))


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`, which is told by name so as not to import it."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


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
