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

    The share is rounded up, but never takes a list's first block. Unless most of the layers are in
    blocks, the model is taken to have none, and there are no such layers.
    """
    places = {name: _places(unwrapped(name)) for name in names if share}
    alike: dict[tuple[str, str], set[int]] = {}
    for owner, index, rest in itertools.chain(*places.values()):
        alike.setdefault((owner, rest), set()).add(index)
    # Blocks have layers of the same names. The parts of a `Sequential(stem, body, head)` do not.
    blocks: dict[str, set[int]] = {}
    for (owner, _), indices in alike.items():
        blocks.setdefault(owner, set()).update(indices if len(indices) > 1 else ())
    is_last = {}
    for name, found in places.items():
        for owner, index, _ in reversed(found):  # the outermost list decides
            if index in (indices := blocks[owner]):
                later = sum(other > index for other in indices)
                is_last[name] = later < min(round(share * len(indices), 6), len(indices) - 1)
    if 2 * len(is_last) <= len(names):
        return set()
    return {name for name in names if is_last.get(name, True)}


def _places(name: str) -> list[tuple[str, int, str]]:
    """The name around each number that ends a module's, as in `layers.3.` or `block3.`."""
    found = [
        (name[: at.start()], int(at[1]), name[at.end() :]) for at in re.finditer(r"(\d+)\.", name)
    ]
    return [place for place in found if "expert" not in place[0].rstrip(".").rpartition(".")[2]]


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
