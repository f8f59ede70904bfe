"""Casts and amaxes that the kernel which wrote a matrix has made of it on the way.

`quantize` and `amax` look here first. What they find is what they would have computed, so a
producer that guesses its readers wrongly wastes some work, and changes no result. Each entry serves
once, and none outlives the matrix's memory or a write to it that autograd sees.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import cast as backend
from fp8dist.kernels.grid import Block, block_offset
from fp8dist.kernels.quantized import Operand, Quantized, Target, needs_amax
from fp8dist.kernels.rows import Rows


class _Premade(NamedTuple):
    casts: list[tuple[Target, Quantized]]
    amaxes: dict[Block, Tensor]
    """Of blocks whose extents are 1 or a whole dim, and so the same at any offset."""
    identity: tuple[object, ...]
    wrapper: "tuple[weakref.ref[Tensor], int] | None" = None
    """A DTensor around the matrix, which counts the writes to it by itself, and its version."""


_BY_STORAGE: weakref.WeakKeyDictionary[torch.UntypedStorage, _Premade] = weakref.WeakKeyDictionary()


def offer(x: Tensor, casts: list[tuple[Target, Quantized]], amaxes: dict[Block, Tensor]) -> None:
    """Keeps these for a new tensor `x`, whose dims but the last are the matrix's rows."""
    if (casts or amaxes) and not x.is_inference():  # which has no version counter
        # An alias with a counter of its own, such as `x.data`, starts at 0 and must not match.
        torch.autograd.graph.increment_version(x)
        _BY_STORAGE[x.untyped_storage()] = _Premade(casts, amaxes, _identity(x))


def note_wrapper(x: Tensor, wrapper: Tensor) -> None:
    """Says that the model sees `x` through `wrapper`, and may write to it that way."""
    if (found := _find(x)) is not None:
        seen = weakref.ref(wrapper), compat.version(wrapper)
        _BY_STORAGE[x.untyped_storage()] = found._replace(wrapper=seen)


def amax(x: Operand | Rows, block: Block, offset: tuple[int, ...]) -> Tensor:
    """`backend.amax`, unless it is known."""
    if (found := _find(x)) is not None and block in found.amaxes:
        return found.amaxes.pop(block)
    return backend.amax(x, block, offset)


def quantize(
    x: Operand | Rows, targets: Sequence[Target], start: tuple[int, ...] = (0, 0)
) -> list[Quantized]:
    """`backend.quantize`, less the casts and the passes for amax that are done already."""
    if (found := _find(x)) is None:
        return backend.quantize(x, targets, start)
    taken = [_take(found.casts, target, start) for target in targets]
    missing = [
        target._replace(amax=found.amaxes.get(target.format.block))
        if needs_amax(target)
        else target
        for target, cast in zip(targets, taken, strict=True)
        if cast is None
    ]
    made = iter(backend.quantize(x, missing, start) if missing else ())
    return [cast or next(made) for cast in taken]


def _take(
    casts: list[tuple[Target, Quantized]], target: Target, start: tuple[int, ...]
) -> Quantized | None:
    for at, (made, cast) in enumerate(casts):
        is_alike = made.format == target.format and made.dim == target.dim
        if is_alike and made.amax is target.amax and block_offset(start, cast.block) == (0, 0):
            del casts[at]
            return cast
    return None


def _find(source: Operand | Rows) -> _Premade | None:
    if torch.compiler.is_compiling() or not _BY_STORAGE or isinstance(source, Rows):
        return None
    x = source.data if isinstance(source, Quantized) else source
    found = None if x.is_inference() else _BY_STORAGE.get(x.untyped_storage())
    if found is None or found.identity != _identity(x):
        return None
    if found.wrapper is not None:
        reference, version = found.wrapper
        if (wrapper := reference()) is None or compat.version(wrapper) != version:
            return None
    return found


def _identity(x: Tensor) -> tuple[object, ...]:
    """Equal for views of one storage that are the same matrix with the same values."""
    layout = x.is_contiguous() or x.stride()[-2:]
    # A replay changes values and no version, so no cast may enter or leave a CUDA graph.
    contents = compat.version(x), compat.is_capturing()
    return x.numel(), x.shape[-1:], layout, x.storage_offset(), x.dtype, contents
