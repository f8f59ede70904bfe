"""The casts that have been made of a tensor, so that nobody makes them again.

A dynamic cast that is found here is the one that its reader would have made, so a producer that
guesses its readers wrongly only wastes work. Readers of a delayed cast share the largest of their
scales.
"""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Block, Format, Operand, Quantized, Rows, Target
from fp8dist.kernels.quantized import data_of


@dataclass
class KnownCasts:
    """What has been made of one matrix. `cast_together` looks here first, and adds its own."""

    casts: dict[tuple[Format, int], Quantized] = field(default_factory=dict)
    """By format and dim."""
    amaxes: dict[Block, Tensor] = field(default_factory=dict)
    """This rank's, of blocks whose extents are 1 or a whole dim, and so the same at any offset."""
    histories: Container[object] = ()
    """The amax histories whose readers may use the delayed casts."""
    is_local: bool = False
    """Whether the casts were made with no thought of other ranks, which may share their blocks."""
    for_backward: dict[Target | None, "KnownCasts"] = field(default_factory=dict)
    """What backward makes of each saved cast. The layers that saved it keep this alive."""

    def clear(self, *_: object) -> None:
        self.casts, self.amaxes, self.for_backward = {}, {}, {}


class _Entry(NamedTuple):
    known: KnownCasts
    conditions: tuple[object, ...]
    """All that must be unchanged for the casts to serve."""
    owner: "weakref.ref[object] | None" = None
    """The tensor, memory or DTensor through which the casts were reached. It must be alive."""


class CastCache:
    """Finds the `KnownCasts` of a tensor, until a write to it that autograd sees.

    It holds those of the tensor that was read last, as q, k and v read one input in a row, and
    those that a producer has made ahead, until they are read or their tensor's memory is freed.
    """

    def __init__(self) -> None:
        self._last: _Entry | None = None
        self._ahead: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry]
        self._ahead = weakref.WeakKeyDictionary()

    def of(
        self, x: Tensor, local: Tensor, layout: object, owner: object, history: object = None
    ) -> KnownCasts | None:
        """For a reader of `x`, which has `local` on this rank, and may have a `history` of it.

        The next reader gets the same casts if it has an equal `layout` and the very same `owner`.
        """
        if x.is_inference():
            return None  # it has no version counter, so a write would go unseen
        conditions = (
            layout,
            compat.version(x),
            # Selective checkpointing replays ops by count, so reuse must not cross into its mode.
            id(compat.current_dispatch_mode()),
            torch.is_inference_mode_enabled(),  # whose casts cannot be saved for backward
            compat.raw_stream(x.get_device()) if x.is_cuda else None,
        )
        last = self._last
        if last is None or last.owner() is not owner or last.conditions != conditions:  # type: ignore[misc]
            known = self.take(local) or KnownCasts()
            last = self._last = _Entry(known, conditions, weakref.ref(owner, known.clear))
        return last.known if history is None or history in last.known.histories else None

    def forget_last(self) -> None:
        self._last = None

    def offer(self, x: Tensor, known: KnownCasts) -> None:
        """Keeps what was made ahead of a new tensor, whose dims but the last are its rows."""
        if (known.casts or known.amaxes) and not x.is_inference():
            # An alias with a counter of its own, such as `x.data`, starts at 0 and must not match.
            torch.autograd.graph.increment_version(x)
            self._ahead[x.untyped_storage()] = _Entry(known, _as_matrix(x))

    def note_wrapper(self, x: Tensor, wrapper: Tensor) -> None:
        """Says that the model sees `x` as a DTensor, which counts the writes to it by itself."""
        if (entry := self._ahead.get(x.untyped_storage())) is not None:
            conditions = (*entry.conditions, compat.version(wrapper))
            self._ahead[x.untyped_storage()] = _Entry(entry.known, conditions, weakref.ref(wrapper))

    def take(self, matrix: Operand | Rows, *histories: object) -> KnownCasts | None:
        """What was made ahead of this matrix, or of another view of it. It is handed out once.

        `histories` are those that its readers have of it, and `None` for a reader that has none.
        """
        if not self._ahead or isinstance(matrix, Rows):
            return None
        x = data_of(matrix)
        entry = self._ahead.pop(x.untyped_storage(), None)
        if entry is None or x.is_inference():
            return None
        conditions = _as_matrix(x)
        if entry.owner is not None:
            wrapper = entry.owner()
            conditions += (compat.version(wrapper) if isinstance(wrapper, Tensor) else None,)
        serves = all(each is None or each in entry.known.histories for each in histories)
        return entry.known if serves and entry.conditions == conditions else None


def _as_matrix(x: Tensor) -> tuple[object, ...]:
    """Equal for views of one storage that are the same matrix with the same values."""
    strides = x.is_contiguous() or x.stride()[-2:]
    return x.numel(), x.shape[-1:], strides, x.storage_offset(), x.dtype, compat.version(x)
