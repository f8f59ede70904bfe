# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The copies in one launch each. Importing this module imports Triton."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, matrix, stacked
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Matrix, element_pointers, indexed_pointers, tile_corner
from fp8dist.kernels.tiles.tiling import SQUARE, Tile


def launch_copy(data: Tensor, rows: int, cols: int, before: int) -> Tensor:
    """`reference.dense`, which reads and writes whole lines of memory."""
    out = data.new_empty((*data.shape[:-2], rows, cols))
    launch = _plan_copy(data.shape, data.stride(), rows, cols, before)
    # As bytes, since a GPU can move float8 dtypes that Triton does not know on it.
    launch(data.view(torch.uint8), out.view(torch.uint8))
    return out


def launch_take_rows(source: Tensor, index: Tensor) -> Tensor:
    """`reference.take_rows`, for a result that has elements."""
    out = source.new_empty((index.shape[0], source.shape[1]))
    launch = _plan_take_rows(out.shape, source.stride(), index.numel() // index.shape[0])
    if source.element_size() == 1:
        launch(source.view(torch.uint8), index.contiguous(), out.view(torch.uint8))
    else:
        launch(source, index.contiguous(), out)
    return out


@functools.lru_cache(MAX_PLANS)
def _plan_copy(shape: Pair, strides: Pair, rows: int, cols: int, before: int) -> Launch:
    programs, stack = SQUARE.programs(rows, cols, (0, 0)), None
    if len(shape) == 3:
        programs, stack = stacked((shape, strides, None), programs, [(rows * cols,)])
    x, out = matrix(shape[-2:], strides[-2:]), matrix((rows, cols), (cols, 1))
    return Launch(copy, programs, x, out, before, stack, *SQUARE, warps=SQUARE.warps)


@functools.lru_cache(MAX_PLANS)
def _plan_take_rows(shape: Pair, strides: Pair, terms: int) -> Launch:
    """For a result of `shape`, from a source with `strides`."""
    width = min(1 << (shape[1] - 1).bit_length(), 512)
    tile = Tile(2048 // width, width)
    x, out = (Matrix(Varying(shape[0]), shape[1], *steps) for steps in (strides, (shape[1], 1)))
    programs = tile.programs(shape[0], shape[1], (0, 0))
    return Launch(take_rows, programs, x, out, terms, *tile, warps=4)


@triton.jit
def copy(source, target, x, out, before, stack, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Copies bytes to other strides, `before` columns to the right, with zeros around them."""
    program = tl.program_id(0)
    if stack is not None:
        matrix, program = (program // stack.programs).to(tl.int64), program % stack.programs
        source += matrix * stack.source[0]
        target += matrix * stack.outputs[0][0]
    top, left = tile_corner(program, out.cols, (0, 0), ROWS, COLS)
    reads, present = element_pointers(source, x, top, left - before, ROWS, COLS)
    writes, inside = element_pointers(target, out, top, left, ROWS, COLS)
    tl.store(writes, tl.load(reads, present, other=0), inside)


@triton.jit
def take_rows(
    source, index, target, x, out, TERMS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """Each row of `target` is the sum of the `TERMS` rows of `source` that `index` names for it."""
    top, left = tile_corner(tl.program_id(0), out.cols, (0, 0), ROWS, COLS)
    reads, present = indexed_pointers(source, index, TERMS, x, top, left, ROWS, COLS)
    values = tl.load(reads, present, other=0)
    if TERMS > 1:
        if values.dtype != tl.float64:
            values = values.to(tl.float32)
        for term in tl.static_range(1, TERMS):
            reads, present = indexed_pointers(source, index + term, TERMS, x, top, left, ROWS, COLS)
            values += tl.load(reads, present, other=0).to(values.dtype)
    writes, inside = element_pointers(target, out, top, left, ROWS, COLS)
    tl.store(writes, values, inside)
