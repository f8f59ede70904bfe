# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""`reference.run_pass` in one launch. Importing this module imports Triton.

A row of a program's tile is one block. The codes are made with integer ops, so the kernel needs no
float8 hardware.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.adamw.reference import Coefficients, Moments, ShardBounds
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.mx import BLOCK, decode, row_scales
from fp8dist.kernels.tiles.noise import mix
from fp8dist.kernels.tiles.ops import power_of_2

_BLOCKS_IN_TILE = tl.constexpr(64)
_WARPS = 4


class _Layout(NamedTuple):
    all_rows: int
    """Of all local matrices."""
    rows: int
    columns: int
    offset: int
    blocks: int
    first_block: int
    scales_in_row: int
    first_matrix: int
    first_row: int
    first_column: int
    global_rows: int
    global_columns: int


def launch_pass(
    weight: Tensor,
    grad: Tensor,
    moments: Moments,
    shard: ShardBounds,
    c: Coefficients,
    agreed: Tensor | None,
    *,
    measure: bool,
) -> None:
    launch = _launch(shard, moments.exp_avg_scales.shape[-1], measure)
    stream = torch.cuda.current_stream(weight.device) if weight.is_cuda else None
    launch(weight, grad.contiguous(), *moments, agreed, _on_device(c, weight.device, stream))


@functools.lru_cache(maxsize=16)
def _on_device(c: Coefficients, device: torch.device, stream: object) -> Tensor:
    """One copy serves all parameters of a group, on the stream that made it."""
    floats = torch.tensor(c[:-1], dtype=torch.float32, device="cpu")
    key = torch.tensor([c.key], dtype=torch.int32, device="cpu")
    return torch.cat([floats, key.view(torch.float32)]).to(device, non_blocking=True)


@functools.lru_cache(maxsize=1024)
def _launch(shard: ShardBounds, scales_in_row: int, measure: bool) -> Launch:
    matrices, rows, columns = shard.shape
    blocks = shard.blocks.stop - shard.blocks.start
    layout = _Layout(
        all_rows=Varying(matrices * rows),
        rows=Varying(rows),
        columns=columns,
        offset=shard.offset,
        blocks=Varying(blocks),
        first_block=Varying(shard.blocks.start),
        scales_in_row=Varying(scales_in_row),
        first_matrix=Varying(shard.start[0]),
        first_row=Varying(shard.start[1]),
        first_column=Varying(shard.start[2]),
        global_rows=Varying(shard.global_shape[1]),
        global_columns=Varying(shard.global_shape[2]),
    )
    programs = ceil_div(matrices * rows * blocks, _BLOCKS_IN_TILE.value)
    # A fused multiply-add would round otherwise than the reference.
    return Launch(adamw_step, programs, layout, measure, warps=_WARPS, fuses_multiply_add=False)


@triton.jit
def adamw_step(
    weight, grad, mean_codes, mean_scales, root_codes, root_scales, agreed, coefficients,
    layout, MEASURE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * _BLOCKS_IN_TILE + tl.arange(0, _BLOCKS_IN_TILE)
    row, block = index // layout.blocks, index % layout.blocks
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :] - layout.offset
    present = row < layout.all_rows
    inside = present[:, None] & (column >= 0) & (column < layout.columns)
    at = row.to(tl.int64)[:, None] * layout.columns + column
    scale_at = row.to(tl.int64) * layout.scales_in_row + layout.first_block + block
    c = _load_coefficients(coefficients)

    g = tl.load(grad + at, inside, other=0.0).to(tl.float32)
    mean = _load_moment(mean_codes + at, inside, mean_scales + scale_at, present)
    root = _load_moment(root_codes + at, inside, root_scales + scale_at, present)
    mean = mean * c.beta1 + g * c.rest1
    root = tl.sqrt_rn(root * root * c.beta2 + g * g * c.rest2)

    if agreed is not None:
        agreed_mean = agreed + scale_at
        agreed_root = agreed_mean + layout.all_rows.to(tl.int64) * layout.scales_in_row
    if agreed is None or MEASURE:
        mean_scale, root_scale = row_scales(mean)[1], row_scales(root)[1]
    else:
        mean_scale = tl.load(agreed_mean, present, other=0)
        root_scale = tl.load(agreed_root, present, other=0)
    if MEASURE:
        tl.store(agreed_mean, mean_scale, present)
        tl.store(agreed_root, root_scale, present)
    else:
        change = tl.div_rn(mean * c.step_size, root * c.root_correction + c.eps)
        tl.store(weight + at, tl.load(weight + at, inside, other=0.0) * c.decay - change, inside)

        noise = _noise(row, column, layout, c.key)
        new_root = tl.maximum(_round(root, root_scale, noise >> 16), (root > 0).to(tl.int32))
        tl.store(mean_codes + at, _round(mean, mean_scale, noise & 0xFFFF).to(tl.uint8), inside)
        tl.store(root_codes + at, new_root.to(tl.uint8), inside)
        if agreed is None:
            tl.store(mean_scales + scale_at, mean_scale, present)
            tl.store(root_scales + scale_at, root_scale, present)


@triton.jit
def _load_coefficients(table):
    return Coefficients(
        beta1=tl.load(table),
        rest1=tl.load(table + 1),
        beta2=tl.load(table + 2),
        rest2=tl.load(table + 3),
        root_correction=tl.load(table + 4),
        eps=tl.load(table + 5),
        step_size=tl.load(table + 6),
        decay=tl.load(table + 7),
        key=tl.load(table.to(tl.pointer_type(tl.int32)) + 8),
    )


@triton.jit
def _load_moment(codes, inside, scales, present):
    scale = tl.load(scales, present, other=0)
    return decode(tl.load(codes, inside, other=0), scale, False)


@triton.jit
def _round(values, scale, noise):
    """`reference._round` of the scaled values."""
    exponent, noise = scale.to(tl.int32)[:, None], noise.to(tl.int32)
    magnitude = tl.abs(values) * power_of_2(254 - exponent)
    normal = ((magnitude.to(tl.int32, bitcast=True) + (noise << 4)) >> 20) - (120 << 3)
    subnormal = ((tl.minimum(magnitude, 1.0) * 2.0**25).to(tl.int32) + noise) >> 16
    sign = ((values < 0) & (magnitude > 0)).to(tl.int32) << 7
    codes = tl.where(magnitude < 2.0**-6, subnormal, normal) | sign
    return tl.where(exponent == 0xFF, 0x7F, codes)


@triton.jit
def _noise(row, column, layout, key):
    matrix = row // layout.rows + layout.first_matrix
    global_row = matrix * layout.global_rows + row % layout.rows + layout.first_row
    index = global_row[:, None] * layout.global_columns + column + layout.first_column
    return mix((index ^ key).to(tl.uint32, bitcast=True))
