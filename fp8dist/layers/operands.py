"""When each of a tensor's two casts is made, and what is saved in between."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.config import DTYPE_NAMES, SECOND_CASTS, Casts
from fp8dist.kernels import Block, Operand, Quantized, Rows, Target
from fp8dist.kernels.quantized import from_parts
from fp8dist.kernels.rows import TILE
from fp8dist.scaling.cache import KnownCasts
from fp8dist.tensor.cast_twice import second_cast
from fp8dist.weights import WeightState


class Schedule(NamedTuple):
    """The casts of one tensor. `None` stands for the tensor as it arrived."""

    first: Target | None
    """The operand of the first matmul."""
    saved: Target | None
    """What is kept for the second."""
    later: tuple[Target, ...] = ()
    """The casts that lead from what is kept to the operand of the second matmul, in order."""

    def targets(self, *, saves: bool) -> tuple[Target | None, ...]:
        """The casts to make at once. The last is the one to save."""
        return (self.first, self.saved) if saves and self.saved is not self.first else (self.first,)


def schedule(
    weight: WeightState,
    casts: Casts,
    tensor: str,
    operand: Operand | Rows | None = None,
    *,
    saves_cast: bool = True,
    grouped: bool = False,
) -> Schedule:
    """Which casts a layer wants of its `input`, `weight` or `grad_output`, and when.

    `operand` is that tensor, and may be left out if it will arrive in high precision. Without
    `saves_cast`, it is saved itself, and cast again later. `grouped` says that its rows are the
    tokens of several experts.
    """
    first, second = getattr(casts, tensor), getattr(casts, SECOND_CASTS[tensor])
    if second is None:
        first = None if isinstance(operand, Quantized) else first
        if first is None or not weight.config.dequantize_for_backward:
            return Schedule(first, None)
        second = first  # which the matmul dequantizes, since it has no cast of its own
    if isinstance(operand, Quantized):
        fits = first is not None and first.format == second.format
        # A scale that spans an expert's tokens is repeated for each tile of them.
        block = (second.format.block[0] or TILE, second.format.block[1]) if grouped else None
        fits = fits and operand.block == (block or second.format.block)
        return Schedule(None, None, later=() if fits else (second,))
    # A gradient is never requantized where it is at hand: small rows would lose all precision.
    requantizes = weight.config.requantize_for_backward and tensor != "grad_output"
    if first is not None and requantizes and first.format != second.format:
        if saves_cast:
            return Schedule(first, saved=first, later=(second,))
        return Schedule(first, saved=None, later=(first, second))
    return Schedule(first, saved=second) if saves_cast else Schedule(first, None, later=(second,))


class Saved(NamedTuple):
    """An operand on its way to backward."""

    operand: Operand | None = None
    later: tuple[Target, ...] = ()
    known: KnownCasts | None = None

    def split(self) -> tuple[tuple[Tensor | None, ...], "SavedLayout"]:
        """The tensors for autograd to save, and the rest."""
        q = self.operand
        if isinstance(q, Quantized):
            return q.parts, SavedLayout(self.later, q.grid)
        return (q,), SavedLayout(self.later, None)


class SavedLayout(NamedTuple):
    """A `Saved` without its tensors. `grid` is `None` for high precision."""

    later: tuple[Target, ...]
    grid: tuple[Any, ...] | None

    def join(self, parts: Sequence[Tensor], known: KnownCasts | None) -> Saved:
        operand = parts[0] if self.grid is None else from_parts(parts, self.grid)
        return Saved(operand, self.later, known)


def observed_amax(*operands: Operand) -> Tensor | None:
    """The amax that a delayed cast among these has seen."""
    for operand in operands:
        if isinstance(operand, Quantized) and operand.amax is not None:
            return operand.amax
    return None


def warn_if_cast_otherwise(q: Quantized, target: Target | None, name: str, of: WeightState) -> None:
    """A tensor that arrives in float8 is used as it is, whatever the recipe says."""
    if target is not None and _could_come_from(q, target):
        return
    if not torch.compiler.is_compiling() and not of.is_first_warning(name):
        return
    wanted = "high precision"
    if target is not None:
        wanted = _describe(target.format.dtype, target.format.block, target.format.rule == "e8m0")
    _warn(name, _describe(q.dtype, q.block, q.scale.dtype == torch.uint8), wanted)


def brought_along(x: Tensor, saved: Saved, of: WeightState) -> Saved:
    """For an input in four bits: the second cast that it has brought, or else `saved`."""
    if (second := second_cast(x, saved.later[-1])) is not None:
        return Saved(second)
    if torch.compiler.is_compiling() or of.is_first_warning("second cast"):
        _warn_twice()
    return saved


@compat.constant_result
def _warn_twice() -> bool:
    warnings.warn(
        "A layer's input arrives in NVFP4 without the cast that its weight's gradient needs, so "
        "that is made from the four-bit values, and rounds them twice. If the module slices or "
        "reorders the input, prepare it with PyTorch's PrepareModuleInput.",
        stacklevel=2,
    )
    return True


def _could_come_from(q: Quantized, target: Target) -> bool:
    format = target.format
    if q.dtype != format.dtype or (q.scale.dtype == torch.uint8) != (format.rule == "e8m0"):
        return False
    if q.block == format.block:
        return True
    for size, given, wanted in zip(q.shape, q.block, format.block, strict=True):
        # A gather splits a block that straddles shards into smaller ones with its scale.
        is_refined = given is not None and wanted is not None and wanted % given == 0
        if given != wanted and not is_refined and not compat.known_true(size <= 1):
            return False
    return True


@compat.constant_result
def _describe(dtype: torch.dtype, block: Block, e8m0: bool) -> str:
    names = {(None, None): "one scale for the tensor", (1, None): "a scale for each row"}
    extents = "×".join(str(extent or "all") for extent in block)
    scales = names.get(block, f"{'e8m0 ' if e8m0 else ''}scales for blocks of {extents}")  # type: ignore[arg-type]
    return f"{DTYPE_NAMES[dtype]} with {scales}"


@compat.constant_result  # so that it warns while compiling, without a graph break
def _warn(name: str, given: str, wanted: str) -> bool:
    warnings.warn(
        f"A float8 layer's {name} arrives as {given}, but its recipe asks for {wanted}. It is used "
        "as it is, and what its cast has lost stays lost. Pass it in high precision, or give that "
        "cast the recipe's CastConfig.",
        stacklevel=2,
    )
    return True
