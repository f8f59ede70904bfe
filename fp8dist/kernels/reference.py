"""The casts in plain PyTorch. They define the bytes that every other back end must give."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist.kernels.quantized import Block, Format, Quantized, Target, count_blocks

_MIN_AMAX = 1e-12
_EXPONENT = 0x7F800000
_MANTISSA = 0x007FFFFF


def amax(x: Tensor | Quantized, block: Block, offset: tuple[int, ...]) -> Tensor:
    """The largest magnitude in each block, as float32. NaN wins, and an empty block gives 0."""
    if isinstance(x, Quantized):
        x = dequantize(x)
    grid = [count_blocks(*args) for args in zip(x.shape, block, offset, strict=True)]
    if x.numel() == 0:
        return x.new_zeros(grid, dtype=torch.float32)
    x, dims = x.abs(), []
    for dim, extent in enumerate(block):
        if extent is None:
            dims.append(dim)
        elif extent > 1:
            after = grid[dim] * extent - offset[dim] - x.shape[dim]
            x = pad(x, dim, offset[dim], after).unflatten(dim, (grid[dim], extent)).amax(dim + 1)
    return (x.amax(dims, keepdim=True) if dims else x).float()


def scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The multiplier to apply before the cast, and the scale that undoes it.

    Both are NaN where amax is not finite, so that the whole block shows it.
    """
    top = torch.finfo(format.dtype).max
    if format.rule == "e8m0":
        # ceil(log2(amax / top)) on the bits, since log2 rounds near a power of two.
        bits = (amax / torch.full_like(amax, top)).view(torch.int32)
        exponent = torch.where(amax.isfinite(), (bits + _MANTISSA) >> 23, 0xFF).to(torch.uint8)
        return float_scale(exponent).reciprocal(), exponent
    # Tensor by tensor: `top / amax` would multiply by a reciprocal and be an ulp off.
    multiplier = torch.full_like(amax, top * 2.0**-format.margin) / amax.clamp(min=_MIN_AMAX)
    if format.rule == "power_of_2":
        multiplier = (multiplier.view(torch.int32) & _EXPONENT).view(torch.float32)
    multiplier = torch.where(amax < torch.inf, multiplier, torch.nan)
    return multiplier, multiplier.reciprocal()


def quantize(
    x: Tensor | Quantized, targets: Sequence[Target], offset: tuple[int, ...]
) -> list[Quantized]:
    """Casts `x` once for each target. `offset` is where `x` starts in the global tensor."""
    if isinstance(x, Quantized):
        x = dequantize(x)
    results: list[Quantized] = []
    for index, target in enumerate(targets):
        repeated = index > 0 and target.format == targets[index - 1].format
        results.append(results[-1] if repeated else _cast(x, target, offset))
    return results


def _cast(x: Tensor, target: Target, start: tuple[int, ...]) -> Quantized:
    format, block = target.format, target.format.block
    offset = block_offset(start, block)
    if format.static_scale is not None:
        multiplier = x.new_full([1] * x.ndim, format.static_scale, dtype=torch.float32)
        scale = multiplier.reciprocal()
    else:
        found = amax(x, block, offset) if target.amax is None else target.amax
        multiplier, scale = scales(found, format)
    top = torch.finfo(format.dtype).max
    scaled = (x.float() * spread(multiplier, x.shape, block, offset)).clamp_(-top, top)
    if format.static_scale is not None or format.observe:
        # This scale has not seen x, so the clamp would hide an inf.
        scaled = torch.where(x.isfinite(), scaled, torch.nan)
    seen = amax(x, (None,) * x.ndim, (0,) * x.ndim) if format.observe else None
    return Quantized(scaled.to(format.dtype), scale, block, offset, False, seen)


def dequantize(q: Quantized) -> Tensor:
    """The values of `q` in float32."""
    return q.data.float() * spread(float_scale(q.scale), q.data.shape, q.block, q.offset)


def float_scale(scale: Tensor) -> Tensor:
    """A stored scale as float32."""
    if scale.dtype != torch.uint8:
        return scale
    # Byte 0 is 2**-127, which float32 holds only as a subnormal.
    power = (scale.to(torch.int32) << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(scale == 0xFF, torch.nan, power)


def spread(grid: Tensor, shape: Sequence[int], block: Block, offset: tuple[int, ...]) -> Tensor:
    """Repeats one value per block so that the result broadcasts to `shape`."""
    for dim, extent in enumerate(block):
        if extent is not None and extent > 1:
            grid = grid.repeat_interleave(extent, dim).narrow(dim, offset[dim], shape[dim])
    return grid


def block_offset(start: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """How far into its first block a shard lies that begins at `start`."""
    return tuple(
        0 if extent is None else at % extent for at, extent in zip(start, block, strict=True)
    )


def pad(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    """Pads one dim. Float8 is padded as bytes, which every device can do."""
    if before == 0 and after == 0:
        return x
    widths = [0, 0] * (x.ndim - 1 - dim) + [before, after]
    if x.is_floating_point() and x.element_size() == 1:
        return F.pad(x.view(torch.uint8), widths).view(x.dtype)
    return F.pad(x, widths, value=value)
