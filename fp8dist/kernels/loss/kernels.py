# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The cross-entropy in two launches. Importing this module imports Triton."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.loss.reference import Squash
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, matrix
from fp8dist.kernels.tiles.launch import Launch
from fp8dist.kernels.tiles.ops import element_pointers, tile_corner
from fp8dist.kernels.tiles.tiling import Tile, whole_rows

_STRETCH = 4096
"""The most logits of a row that a program holds at once."""
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def launch_statistics(logits: Tensor, targets: Tensor, squash: Squash) -> Tensor:
    """`reference.statistics`."""
    out = logits.new_empty((2, len(logits)), dtype=torch.float32)
    _plan_statistics(logits.shape, logits.stride(), squash)(logits, targets.contiguous(), out)
    return out


def launch_gradient(
    logits: Tensor, targets: Tensor, totals: Tensor, factors: Tensor, squash: Squash, out: Tensor
) -> Tensor:
    """`reference.gradient` into `out`, which may be `logits`."""
    launch = _plan_gradient(logits.shape, logits.stride(), out.stride(), squash)
    launch(logits, targets.contiguous(), totals.contiguous(), factors.contiguous(), out)
    return out


@functools.lru_cache(MAX_PLANS)
def _plan_statistics(shape: Pair, strides: Pair, squash: Squash) -> Launch:
    tile, x = _tile(shape), matrix(shape, strides)
    programs = tile.programs(shape[0], 1, (0, 0))
    return Launch(loss_statistics, programs, x, *_floats(squash), *tile, warps=8)


@functools.lru_cache(MAX_PLANS)
def _plan_gradient(shape: Pair, strides: Pair, out_strides: Pair, squash: Squash) -> Launch:
    tile, x, out = _tile(shape), matrix(shape, strides), matrix(shape, out_strides)
    programs = tile.programs(shape[0], shape[1], (0, 0))
    return Launch(loss_gradient, programs, x, out, *_floats(squash), *tile, warps=8)


def _tile(shape: Pair) -> Tile:
    return whole_rows(min(shape[1], _STRETCH))


def _floats(squash: Squash) -> tuple[float, float | None]:
    return float(squash.scale), None if squash.cap is None else float(squash.cap)


@triton.jit
def loss_statistics(logits, targets, out, x, scale, cap, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Each program walks along its rows. Threads keep sums of their own, and meet at the end."""
    top = tl.program_id(0).to(tl.int64) * ROWS
    # A finite start, so that a stretch of -inf adds 0 and not NaN.
    largest = tl.full((ROWS, COLS // 8, 1), _LOWEST, tl.float32)
    sums = tl.zeros((ROWS, COLS // 8, 1), tl.float32)
    for left in range(0, x.cols, COLS):
        pointers, inside = element_pointers(logits, x, top, left, ROWS, COLS)
        z, _ = _squashed(tl.load(pointers, inside, other=0.0), scale, cap)
        z = tl.reshape(tl.where(inside, z, -float("inf")), (ROWS, COLS // 8, 8))
        raised = tl.maximum(largest, tl.max(z, 2, keep_dims=True))  # a NaN shows in the sum
        sums = sums * tl.exp(largest - raised) + tl.sum(tl.exp(z - raised), 2, keep_dims=True)
        largest = raised
    overall = tl.max(largest, 1, keep_dims=True)
    total = overall + tl.log(tl.sum(sums * tl.exp(largest - overall), 1, keep_dims=True))

    rows = top + tl.arange(0, ROWS)
    target = tl.load(targets + rows, rows < x.rows, other=-1)
    is_here = (target >= 0) & (target < x.cols)
    picked = tl.load(logits + rows * x.row_stride + target * x.col_stride, is_here, other=0.0)
    picked, _ = _squashed(picked, scale, cap)
    tl.store(out + rows, tl.reshape(total, (ROWS,)), rows < x.rows)
    tl.store(out + x.rows + rows, tl.where(is_here, picked, -float("inf")), rows < x.rows)


@triton.jit
def loss_gradient(
    logits,
    targets,
    totals,
    factors,
    grad,
    x,
    out,
    scale,
    cap,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    top, left = tile_corner(tl.program_id(0), x.cols, (0, 0), ROWS, COLS)
    rows = (top + tl.arange(0, ROWS))[:, None]
    pointers, inside = element_pointers(logits, x, top, left, ROWS, COLS)
    z, slope = _squashed(tl.load(pointers, inside, other=0.0), scale, cap)
    shares = tl.exp(z - tl.load(totals + rows, rows < x.rows, other=0.0))
    target = tl.load(targets + rows, rows < x.rows, other=-1)
    shares -= (tl.arange(0, COLS)[None, :] == target - left).to(tl.float32)
    shares *= tl.load(factors + rows, rows < x.rows, other=0.0) * slope
    pointers, _ = element_pointers(grad, out, top, left, ROWS, COLS)
    tl.store(pointers, shares.to(grad.dtype.element_ty), inside)


@triton.jit
def _squashed(logits, scale, cap):
    z = logits.to(tl.float32) * scale
    if cap is None:
        slope = scale
    else:
        z = 2 * tl.sigmoid(2 * z) - 1  # tanh
        z, slope = z * cap, (1 - z * z) * (cap * scale)
    return z, slope
