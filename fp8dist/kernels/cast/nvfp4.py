"""The cast to NVFP4 in plain PyTorch. Under the rule "e4m3", it gives torchao's bytes."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.grid import Block, count_blocks, spread
from fp8dist.kernels.packing import E2M1_MAX, pack
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import Format, Quantized, Target

_E4M3 = torch.finfo(torch.float8_e4m3fn)
_AT_ONCE = 1 << 22
"""A larger tensor is cast in parts, since the cast holds several float32 copies."""


def outer_scale(amax: Tensor, format: Format) -> Tensor:
    """It gives the largest block about the largest e4m3 scale. NaN where amax is not finite."""
    amax = torch.where(amax < torch.inf, amax.clamp_min(1e-12), torch.nan)
    if format.rule != "four_over_six":
        return _divide(amax, E2M1_MAX * _E4M3.max)
    # Under a power of two, each value is exact in bf16, and under another one it stays the same.
    least = _divide(amax, 4 * _E4M3.max)
    mantissa = torch.frexp(least).mantissa
    return torch.where(mantissa == 0.5, least, least / mantissa)  # or a second cast would double it


def cast(
    x: Tensor, target: Target, offset: tuple[int, ...], amax: Tensor, outer_amax: Tensor
) -> Quantized:
    """`amax` is that of each block, and `outer_amax` that of each matrix."""
    block = target.format.block
    dim = next((d for d, extent in enumerate(block) if extent == 1 and x.shape[d] > 1), None)
    if dim is not None and compat.has_memory(x) and x.numel() > _AT_ONCE:
        outers = outer_amax.chunk(2, dim) if outer_amax.shape[dim] > 1 else [outer_amax] * 2
        halves = zip(x.chunk(2, dim), amax.chunk(2, dim), outers, strict=True)
        a, b = (cast(half, target, offset, *amaxes) for half, *amaxes in halves)
        data, scale = (torch.cat(pair, dim) for pair in zip(a[:2], b[:2], strict=True))
        return a._replace(data=data, scale=scale, outer=outer_scale(outer_amax, target.format))
    x, outer = x.float(), outer_scale(outer_amax, target.format)

    def rounded(top: float) -> tuple[Tensor, Tensor]:
        """The scales that bring each block's amax to `top`, and the values under them."""
        scale = (_divide(amax, top) / outer).clamp(_E4M3.tiny, _E4M3.max)
        scale = scale.to(torch.float8_e4m3fn).float()
        return scale, _to_e2m1(x * spread(outer.reciprocal() / scale, x.shape, block, offset))

    def squared_error(scale: Tensor, values: Tensor) -> Tensor:
        error = values * spread(scale, x.shape, block, offset) - x / outer
        return _block_sums(error * error, block, offset)

    scale, values = rounded(E2M1_MAX)
    if target.format.rule == "four_over_six":
        # e2m1 has nothing between 4 and 6, so a block with values there may be better off below.
        other_scale, other_values = rounded(4.0)
        is_better = squared_error(other_scale, other_values) < squared_error(scale, values)
        scale = torch.where(is_better, other_scale, scale)
        values = torch.where(spread(is_better, x.shape, block, offset), other_values, values)
    data, packing = pack(values.to(torch.float8_e4m3fn), target.dim)
    return Quantized(
        data, scale.to(torch.float8_e4m3fn), block, offset, outer=outer, packing=packing
    )


def _divide(x: Tensor, by: float) -> Tensor:
    """A GPU would multiply by the reciprocal of a number, which can be an ulp off."""
    return x / x.new_full((), by)


def _to_e2m1(x: Tensor) -> Tensor:
    """To the nearest, with ties to even. e2m1 has no NaN, so only the scales show one."""
    x = x.nan_to_num_(0.0).clamp_(-E2M1_MAX, E2M1_MAX)
    size = x.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0)).to(x.dtype)
    return x.div_(step).round_().mul_(step)


def _block_sums(x: Tensor, block: Block, offset: tuple[int, ...]) -> Tensor:
    """Added in pairs, since `sum` has another order on each device and for each shape."""
    for dim, extent in enumerate(block):
        assert extent is not None
        count = count_blocks(x.shape[dim], extent, offset[dim])
        x = pad(x, dim, offset[dim], count * extent - offset[dim] - x.shape[dim])
        while x.shape[dim] > count:
            x = torch.add(*x.unflatten(dim, (-1, 2)).unbind(dim + 1))
    return x
