"""Plans and launches the Triton matmul. Importing this module imports Triton.

Both operands are turned so that K is their last dim, and have no offset along it.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fp8dist.kernels import hardware
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.matmul import kernels
from fp8dist.kernels.quantized import Quantized
from fp8dist.kernels.rows import TILE, Groups
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair, Source, describe, grid, matrix
from fp8dist.kernels.tiles.launch import Launch, Varying

_STEP_BYTES = 128
"""Of each row, in a step along K. Triton's usual stages then fit every GPU's shared memory."""
_WARPS = 8


class Settings(NamedTuple):
    """How a GPU is given the work. `python -m gpu_check settings` times the plausible ones."""

    tile: tuple[int, int] = (TILE, TILE)
    """Its rows divide `TILE`, so that they have one owner."""
    warps: int = 8
    stages: int | None = None
    """How many steps of the operands and scales are in flight. By default Triton chooses."""
    tma: bool = False
    halves: bool = False
    """Whether a tile's halves take turns in the registers of a partial product, if there is one."""
    programs: int | None = None
    """For each SM, in a persistent grid. By default each tile has a program."""


POINTERS = Settings()
"""For a GPU without TMA, and for operands that TMA cannot read."""
HOPPER = Settings(warps=4, stages=3, tma=True, halves=True, programs=2)
"""Triton waits for a product before it scales it. Two programs of this size fit an SM, so that one
can use the tensor cores while the other scales or writes."""
BLACKWELL = Settings(stages=3, tma=True, programs=2)


def default_settings(support: hardware.Support) -> Settings:
    if not support.has_tma:
        return POINTERS
    return BLACKWELL if support.sums_in_float32 else HOPPER


def multiply(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    out_dtype: torch.dtype,
    groups: Groups | None = None,
    *,
    bias: Tensor | None = None,
    blocks: tuple[Tensor, Tensor] | None = None,
    fast_accum: bool = False,
    scales_span_groups: bool = False,
) -> Tensor:
    """`a @ b.mT + bias`. `groups` lie along the rows of `a` if `b` is a stack, else along K.

    With `blocks`, those and the operands' data come from `copy.repack`, under the outer scales.
    """
    if isinstance(b, Quantized) and b.block[-2] == 1 and b.scale.stride(-2) != 1:
        # A thread needs 32 of these for a step. Unless they are neighbours, their addresses spill.
        b = b._replace(scale=b.scale.mT.contiguous().mT)
    (x, x_scale, _, left), (y, y_scale, _, right) = describe(a), describe(b)
    owners, ends, count, shape = None, None, 1, [x.shape[0], y.shape[-2]]
    if groups is not None and y.ndim == 3:
        owners, count = groups.owners.contiguous(), len(groups.ends)
    elif groups is not None:
        ends, count = groups.ends.contiguous(), len(groups.ends)
        shape.insert(0, count)
    out = x.new_empty(shape, dtype=out_dtype)
    support = hardware.support(x.device)
    settings = default_settings(support)
    size = x.element_size()
    if settings.tma and not (
        x.data_ptr() % 16 == y.data_ptr() % 16 == 0
        and _suits_tma(x.shape, x.stride(), size)
        and _suits_tma(y.shape, y.stride(), size)
    ):
        settings = POINTERS
    step = _STEP_BYTES // size  # in four bits half as many bytes, since no step may span groups
    if blocks is not None:
        settings = settings._replace(tile=(128, 128), halves=False)  # as scales are swizzled
    fast_accum |= support.sums_in_float32  # where it loses nothing
    fast_accum |= size > 1  # which is how wider dtypes are always summed
    flags = fast_accum, scales_span_groups, blocks is not None
    launch = _plan(left, right, out.shape, count, step, *flags, settings, x.device)
    launch(x, x_scale, y, y_scale, out, bias, owners, ends, *blocks or (None, None))
    return out


def clear_unowned(out: Tensor, groups: Groups) -> None:
    """Fills the rows past the last group with zeros, and reads no others."""
    _clearing(out.shape, out.stride(), len(groups.ends))(out, groups.owners.contiguous())


@functools.lru_cache(MAX_PLANS)
def _suits_tma(shape: Pair, strides: Pair, itemsize: int) -> bool:
    """Whether the rows lie one after the other, and begin and end at multiples of 16 bytes."""
    gaps = [strides[i - 1] - shape[i] * strides[i] for i in range(1, len(shape))]
    if strides[-1] != 1 or min(gaps) < 0:
        return False
    # Some drivers for Blackwell describe a tensor wrongly if it has gaps and is under 128 KiB.
    is_safe = not any(gaps) or math.prod(shape) * itemsize >= 128 * 1024
    return is_safe and all(n * itemsize % 16 == 0 for n in (shape[-1], *gaps))


@functools.lru_cache(MAX_PLANS)
def _plan(
    a: Source,
    b: Source,
    shape: tuple[int, ...],
    count: int,
    step: int,
    fast_accum: bool,
    scales_span_groups: bool,
    four_bits: bool,
    settings: Settings,
    device: torch.device,
) -> Launch:
    rows, cols = settings.tile
    left, right = _operand(a, rows, scales_span_groups), _operand(b, cols, scales_span_groups)
    scales_steps = bool(left.SCALES_STEPS or right.SCALES_STEPS)
    step = math.gcd(step, *(x.scale.COLS.value for x in (left, right) if x.SCALES_STEPS))
    programs = tiles = math.prod(shape[:-2]) * ceil_div(shape[-2], rows) * ceil_div(shape[-1], cols)
    if settings.programs:
        programs = min(tiles, settings.programs * hardware.processors(device))
    halves = settings.halves and (scales_steps or not fast_accum)
    rows //= 2 if halves else 1
    # Dense rowwise operands are not padded to whole steps. One build serves all counts of tokens.
    is_rowwise = len(shape) == len(b[0]) == 2 and not scales_steps
    width = step // 2 if four_bits else step
    how = kernels.Method(
        ROWS=tl.constexpr(rows),
        COLS=tl.constexpr(cols),
        HALVES=tl.constexpr(halves),
        STEP=tl.constexpr(step),
        PACKING=tl.constexpr(step // width),
        RAGGED=tl.constexpr(is_rowwise or a[0][1] % width != 0),
        FAST_ACCUM=tl.constexpr(fast_accum),
        TMA=tl.constexpr(settings.tma),
        PERSISTENT=tl.constexpr(bool(settings.programs)),
        STAGES=tl.constexpr(settings.stages),
    )
    out = matrix(shape[-2:], (shape[-1], 1))
    fixed = left, right, out, Varying(count), Varying(tiles), how
    # A stack keeps its third dim, so that a box past an expert's last row gets zeros.
    boxes = {0: [rows, width], 2: [1, cols, width][-len(b[0]) :]} if settings.tma else None
    return Launch(
        kernels.matmul, programs, *fixed, warps=settings.warps, stages=settings.stages, boxes=boxes
    )


@functools.lru_cache(MAX_PLANS)
def _clearing(shape: Pair, strides: Pair, count: int) -> Launch:
    programs = ceil_div(shape[0], TILE) * ceil_div(shape[1], TILE)
    out = matrix(shape, strides)
    return Launch(kernels.clear_unowned, programs, out, Varying(count), warps=_WARPS)


def _operand(source: Source, tile: int, scales_span_groups: bool) -> kernels.Operand:
    shape, strides, scales = source
    scale_strides, block, offset = ((0, 0), (None, None), (0, 0)) if scales is None else scales[:3]
    (rows, along_k), shift, is_stack = block[-2:], offset[-2], len(shape) == 3
    scale = grid(scale_strides[-2:], block[-2:])
    if rows == 1 and scale_strides[-2] == 1:
        scale = scale._replace(row_stride=1)
    return kernels.Operand(
        data=matrix(shape[-2:], strides[-2:]),
        scale=scale,
        shift=Varying(shift),
        data_step=strides[0] if is_stack else 0,
        scale_step=Varying(scale_strides[0] if is_stack else 0),
        ONE_SCALE=tl.constexpr(rows is None or (rows % tile == 0 and shift == 0)),
        SCALES_STEPS=tl.constexpr(along_k is not None and not scales_span_groups),
    )
