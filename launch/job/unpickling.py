"""Reads a checkpoint without running code from it. PyTorch's own classes unpickle anything."""

import collections
import io
import pickle
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from fp8dist.launch.job.errors import JobError
from fp8dist.text import one_line

_IN_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, one in vars(torch).items() if type(one) is torch.dtype)),
}
# Beside what `torch.load` takes as weights, an optimizer's state may hold these.
_IN_A_STATE: list[Any] = [
    collections.deque,
    *(np.ndarray, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], np.dtype),
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
]


class Reader(dcp.FileSystemReader):
    """Reads the index of a checkpoint once, and only the classes that an index is made of."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        try:
            self.metadata: dcp.Metadata = _Index(io.BytesIO(path.read_bytes())).load()
            if not isinstance(self.metadata, dcp.Metadata):
                raise pickle.UnpicklingError(f"it holds a {type(self.metadata).__name__}")
        except Exception as error:  # a malformed pickle can raise anything
            raise JobError(
                f"{path} is no index of a checkpoint ({one_line(error)}). Nothing in it was run. "
                "Use another checkpoint, or get this one again from its source."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata


class Planner(dcp.DefaultLoadPlanner):
    """Loads the values that are no tensors as `torch.load` does with `weights_only`."""

    def __init__(self, classes: Iterable[type] = ()) -> None:
        super().__init__()
        self.classes = [*classes]

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        torch.save(load(value, read_item.dest_index.fqn, self.classes), checked := io.BytesIO())
        super().load_bytes(read_item, io.BytesIO(checked.getvalue()))


def load(file: io.BytesIO | Path, name: str, classes: Iterable[type] = ()) -> Any:
    """`classes` are those of the job's own code that the value may hold."""
    try:
        with torch.serialization.safe_globals([*_IN_A_STATE, *classes]):
            return torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        raise JobError(
            f"{name} is an object whose loading could run code. A state may hold tensors, arrays, "
            "numbers, text, containers of them, and objects of the optimizer's own classes."
        ) from None


def classes_of(optimizer: torch.optim.Optimizer) -> set[type]:
    """Those that its module defines, and those that its state holds, such as GaLore's projector."""
    module = type(optimizer).__module__
    defined = (one for one in vars(sys.modules[module]).values() if isinstance(one, type))
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    held = (type(v) for state in states for v in state.values() if not isinstance(v, torch.Tensor))
    own = {kind for kind in held if kind.__module__ != "builtins"}
    return own | {kind for kind in defined if kind.__module__ == module}


class _Index(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # moved in Python 3.13
            return Path
        if name not in _IN_AN_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return super().find_class(module, name)
