# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Decodes NVFP4 in one pass. Importing this module imports Triton.

It converts by moving bits into a float16, so it needs no float8 or float4 instruction.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8dist.kernels.grid import Block, ceil_div
from fp8dist.kernels.quantized import Quantized
from fp8dist.kernels.tiles.arguments import MAX_PLANS, Pair
from fp8dist.kernels.tiles.launch import Launch, Varying
from fp8dist.kernels.tiles.ops import Matrix, element_pointers, tile_corner

_ROWS, _COLS = 32, 256


def launch_decode(q: Quantized, out: Tensor) -> bool:
    """Writes `reference.dequantize` of a matrix or stack, unless this returns false."""
    if out.stride(-1) != 1:
        q, out = q.t(), out.mT
    assert q.packing is not None
    outer = (0,) * q.ndim if q.outer is None else q.outer.expand(out.shape).stride()
    strides = q.data.stride(), q.scale.stride(), outer
    launch = _plan(out.shape, *strides, q.block, q.offset, q.packing.dim - q.ndim)
    if launch is not None:
        launch(q.data, q.scale.view(torch.uint8), q.outer, out)
    return launch is not None


@functools.lru_cache(MAX_PLANS)
def _plan(
    shape: Pair, data: Pair, scale: Pair, outer: Pair, block: Block, offset: Pair, packed: int
) -> Launch | None:
    """`data`, `scale` and `outer` are strides. `packed` counts from the last dim."""
    if len(shape) == 2:
        shape, data, scale, block = (1, *shape), (0, *data), (0, *scale), (1, *block)
        outer = (0, *outer)
    count, rows, cols = shape
    if block[0] != 1 or packed < -2 or any(n is None or n & (n - 1) or n > _ROWS for n in block):
        return None
    # Runs of values that share a scale wherever a tile lies. A shard can start inside a block.
    extents = [n or 1 for n in block[1:]]
    runs = [math.gcd(n, at) for n, at in zip(extents, offset[-2:], strict=True)]
    halved = (ceil_div(rows, 2), cols) if packed == -2 else (rows, ceil_div(cols, 2))
    programs = ceil_div(rows, _ROWS) * ceil_div(cols, _COLS)
    return Launch(
        decode,
        count * programs,
        Varying(programs),
        (data[0], Varying(scale[0]), Varying(outer[0]), rows * cols),
        Matrix(*halved, *data[1:]),
        Matrix(rows, cols, cols, 1),
        scale[1:],
        tuple(map(Varying, offset[-2:])),
        outer[1] * (rows > 1),
        outer[2] * (cols > 1),
        *extents,
        *runs,
        packed == -1,
        _ROWS,
        _COLS,
        warps=8,
    )


# fmt: off
@triton.jit
def decode(
    data, scales, outers, out, programs, steps, packed, x, scale_strides, offset,
    OUTER_DOWN: tl.constexpr, OUTER_ACROSS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    RUN_ROWS: tl.constexpr, RUN_COLS: tl.constexpr,
    PACKS_COLS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):
    """`packed` describes `data`, and `x` describes `out`. `steps` lead to the next matrix."""
    matrix = tl.program_id(0).to(tl.int64) // programs
    top, left = tile_corner(tl.program_id(0) % programs, x.cols, (0, 0), ROWS, COLS)
    data += matrix * steps[0]
    if PACKS_COLS:
        half = tl.multiple_of(left // 2, COLS // 2)
        reads, present = element_pointers(data, packed, top, half, ROWS, COLS // 2)
    else:
        reads, present = element_pointers(data, packed, top // 2, left, ROWS // 2, COLS)
    pairs = tl.load(reads, present, other=0).to(tl.uint16)
    values = tl.join(_e2m1(pairs), _e2m1(pairs >> 4))
    if not PACKS_COLS:
        values = tl.permute(values, (0, 2, 1))

    down = top + tl.arange(0, ROWS // RUN_ROWS)[:, None] * RUN_ROWS
    across = left + tl.arange(0, COLS // RUN_COLS)[None, :] * RUN_COLS
    scales += matrix * steps[1] + (down + offset[0]) // BLOCK_ROWS * scale_strides[0]
    scales += (across + offset[1]) // BLOCK_COLS * scale_strides[1]
    scale = _e4m3(tl.load(scales, (down < x.rows) & (across < x.cols), other=0).to(tl.uint16))

    runs = tl.reshape(values, (ROWS // RUN_ROWS, RUN_ROWS, COLS // RUN_COLS, RUN_COLS))
    result = tl.reshape(runs.to(tl.float32) * (scale * 16384.0)[:, None, :, None], (ROWS, COLS))
    if outers is not None:  # among an expert's tokens, each has its own
        outers += matrix * steps[2]
        if OUTER_DOWN != 0:
            outers += tl.minimum(top + tl.arange(0, ROWS), x.rows - 1)[:, None] * OUTER_DOWN
        if OUTER_ACROSS != 0:
            outers += tl.minimum(left + tl.arange(0, COLS), x.cols - 1)[None, :] * OUTER_ACROSS
        result *= tl.load(outers)
    writes, inside = element_pointers(out + matrix * steps[3], x, top, left, ROWS, COLS)
    tl.store(writes, result.to(out.dtype.element_ty), inside)
# fmt: on


@triton.jit
def _e2m1(bits):
    """The value of the low four bits, over 2**14."""
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _e4m3(bits):
    size = bits & 0x7F
    value = (size << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(size == 0x7F, float("nan"), value.to(tl.float32) * 256.0)
