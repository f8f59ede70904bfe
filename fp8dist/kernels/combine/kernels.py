# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The weighted sum and its gradients in one launch each. Importing this module imports Triton."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Matrix, element_pointers, indexed_pointers, tile_corner
from fp8dist.kernels.tiles.tiling import whole_rows

_STRETCH = 2048
"""The most columns that a program holds at once."""


def launch_combine(rows: Tensor, index: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """`reference.combine`."""
    out = rows.new_empty((len(index), rows.shape[1]), dtype=dtype)
    launch = _plan(out.shape, rows.stride(), index.shape[1], backward=False)
    launch(rows, index.contiguous(), weights.contiguous(), out)
    return out


def launch_combine_backward(
    grad: Tensor, rows: Tensor, index: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """`reference.combine_backward`."""
    grads = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
    launch = _plan(grad.shape, rows.stride(), index.shape[1], backward=True)
    launch(rows, index.contiguous(), weights.contiguous(), grad.contiguous(), *grads)
    return grads


@functools.lru_cache(MAX_PLANS)
def _plan(shape: Pair, strides: Pair, choices: int, *, backward: bool) -> Launch:
    """For a result of `shape`, from rows with `strides`."""
    tile = whole_rows(min(shape[1], _STRETCH))
    y, x = (Matrix(Varying(shape[0]), shape[1], *steps) for steps in (strides, (shape[1], 1)))
    programs = tile.programs(shape[0], 1 if backward else shape[1], (0, 0))
    kernel = combine_backward if backward else combine
    return Launch(kernel, programs, y, x, choices, *tile, warps=8)


@triton.jit
def combine(
    rows, index, weights, out, y, x, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """`x` describes `out`, and `y` is the same with the strides of `rows`."""
    top, left = tile_corner(tl.program_id(0), x.cols, (0, 0), ROWS, COLS)
    tokens, total = top + tl.arange(0, ROWS), tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.static_range(CHOICES):
        reads, present = indexed_pointers(rows, index + choice, CHOICES, y, top, left, ROWS, COLS)
        weight = tl.load(weights + tokens * CHOICES + choice, tokens < x.rows, other=0.0)
        total += tl.load(reads, present, other=0.0).to(tl.float32) * weight.to(tl.float32)[:, None]
    writes, inside = element_pointers(out, x, top, left, ROWS, COLS)
    tl.store(writes, total.to(out.dtype.element_ty), inside)


# fmt: off
@triton.jit
def combine_backward(
    rows, index, weights, grad, rows_grad, weights_grad,
    y, x, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """Each program has whole tokens, whose gradient it finds in the cache for later choices."""
    top = tl.program_id(0).to(tl.int64) * ROWS
    tokens = top + tl.arange(0, ROWS)
    for choice in range(CHOICES):
        at, own = tokens * CHOICES + choice, index + choice
        weight = tl.load(weights + at, tokens < x.rows, other=0.0).to(tl.float32)[:, None]
        products = tl.zeros((ROWS, COLS), tl.float32)
        for left in range(0, x.cols, COLS):
            pointers, inside = element_pointers(grad, x, top, left, ROWS, COLS)
            tile = tl.load(pointers, inside, other=0.0).to(tl.float32)
            reads, present = indexed_pointers(rows, own, CHOICES, y, top, left, ROWS, COLS)
            products += tile * tl.load(reads, present, other=0.0).to(tl.float32)
            writes, _ = indexed_pointers(rows_grad, own, CHOICES, x, top, left, ROWS, COLS)
            tl.store(writes, (tile * weight).to(rows_grad.dtype.element_ty), present)
        total = tl.sum(products, 1).to(weights_grad.dtype.element_ty)
        tl.store(weights_grad + at, total, tokens < x.rows)
# fmt: on
