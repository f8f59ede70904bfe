"""Hides the four-bit casts from a compiler, which would reorder their sums and round otherwise."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fp8dist.kernels.grid import Block, block_offset, grid_shape
from fp8dist.kernels.packing import E2M1, Packing
from fp8dist.kernels.quantized import Format, Position, Quantized, ScaleRule, Target
from fp8dist.kernels.rows import Rows

Quantize = Callable[[Tensor | Rows, Sequence[Target], tuple[int, ...]], list[Quantized]]
Amax = Callable[[Tensor | Rows, Block], Tensor]
_RULES = get_args(ScaleRule)


def for_quantize(quantize: Quantize) -> Quantize:
    """The same function, by way of the op `fp8dist::cast_nvfp4`."""

    @torch.library.custom_op("fp8dist::cast_nvfp4", mutates_args=())
    def op(
        x: Tensor,
        index: Tensor | None,
        tensors: list[Tensor | None],
        numbers: list[int],
        start: list[int],
    ) -> list[Tensor]:
        targets = _join(tensors, numbers)
        casts = quantize(x if index is None else Rows(x, index), targets, (*start,))
        shape, meta = _shape(x, index), torch.device("meta")
        wanted = [part for t in targets for part in _empty(shape, t, start, meta)]
        parts = [part for cast in casts for part in cast.parts]
        return [_laid_out(part, like) for part, like in zip(parts, wanted, strict=True)]

    @op.register_fake
    def _(x: Tensor, index: Tensor | None, tensors: Any, numbers: Any, start: Any) -> list[Tensor]:
        shape, targets = _shape(x, index), _join(tensors, numbers)
        return [part for t in targets for part in _empty(shape, t, start, x.device)]

    def call(
        x: Tensor | Rows, targets: Sequence[Target], start: tuple[int, ...]
    ) -> list[Quantized]:
        source, index = x if isinstance(x, Rows) else (x, None)
        parts, casts = op(source.detach(), index, *_split(targets), [*start]), []
        for at, (format, dim, *_) in enumerate(targets):
            data, scale, outer = parts[3 * at : 3 * at + 3]
            packing = Packing(dim, format.shape_of_cast(_shape(source, index))[dim] % 2)
            offset = block_offset(start, format.block)
            casts.append(Quantized(data, scale, format.block, offset, outer=outer, packing=packing))
        return casts

    return call


def for_amax(amax: Amax) -> Amax:
    """The same function, by way of the op `fp8dist::amax_with_rotated`."""

    @torch.library.custom_op("fp8dist::amax_with_rotated", mutates_args=())
    def op(x: Tensor, index: Tensor | None, rows: int | None) -> Tensor:
        return amax(x if index is None else Rows(x, index), (rows, None)).contiguous()

    @op.register_fake
    def _(x: Tensor, index: Tensor | None, rows: int | None) -> Tensor:
        grid = grid_shape(_shape(x, index), (rows, None), (0, 0))
        return x.new_empty((2, *grid), dtype=torch.float32)

    def call(x: Tensor | Rows, block: Block) -> Tensor:
        source, index = x if isinstance(x, Rows) else (x, None)
        found: Tensor = op(source.detach(), index, block[0])
        return found

    return call


def _split(targets: Sequence[Target]) -> tuple[list[Tensor | None], list[int]]:
    """Three tensors for each, and equally many numbers."""
    tensors: list[Tensor | None] = []
    numbers: list[int] = []
    for target in targets:
        format, (rows, column) = target.format, target.position
        tensors += [target.amax, target.outer_amax, rows]
        numbers += [_RULES.index(format.rule), int(format.rotated), int(format.stochastic)]
        numbers += [target.dim, column, *[extent or 0 for extent in format.block]]
    return tensors, numbers


def _join(tensors: list[Tensor | None], numbers: list[int]) -> list[Target]:
    count, targets = len(tensors) // 3, []
    length = len(numbers) // count
    for at in range(count):
        amax, outer_amax, rows = tensors[3 * at : 3 * at + 3]
        rule, rotated, stochastic, dim, column, *block = numbers[length * at : length * (at + 1)]
        format = Format(
            E2M1, (*block,), _RULES[rule], rotated=rotated > 0, stochastic=stochastic > 0
        )
        position = Position(rows, column)
        targets.append(Target(format, dim, amax, outer_amax=outer_amax, position=position))
    return targets


def _shape(x: Tensor, index: Tensor | None) -> Sequence[int]:
    return x.shape if index is None else (index.shape[0], x.shape[1])


def _empty(
    source: Sequence[int], target: Target, start: Sequence[int], device: torch.device
) -> list[Tensor]:
    """The parts of a cast. Its bytes and block scales are contiguous along the packed dim."""
    format, dim = target.format, target.dim
    assert format.outer_block is not None
    shape = format.shape_of_cast(source)
    order = [*(other for other in range(len(shape)) if other != dim), dim]
    grid = grid_shape(shape, format.block, block_offset((*start,), format.block))
    outer = grid_shape(shape, format.outer_block, (0,) * len(shape))
    data = Packing(dim).shape_of_bytes(shape)
    given = target.outer_amax
    return [
        torch.empty_permuted(data, order, dtype=torch.uint8, device=device),
        torch.empty_permuted(grid, order, dtype=torch.float8_e4m3fn, device=device),
        torch.empty(outer if given is None else given.shape, dtype=torch.float32, device=device),
    ]


def _laid_out(part: Tensor, like: Tensor) -> Tensor:
    """An op's results must have the strides that it has declared, and memory of their own."""
    if part.stride() == like.stride() and part.storage_offset() == 0:
        return part
    return torch.empty_like(like, device=part.device).copy_(part)
