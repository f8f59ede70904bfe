"""The cast to NVFP4 in plain PyTorch. Under the rule "e4m3", it gives torchao's bytes."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import noise
from fp8dist.kernels.cast.reference import amax
from fp8dist.kernels.grid import Block, block_offset, count_blocks, spread
from fp8dist.kernels.packing import E2M1_MAX, pack
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import NVFP4_BLOCK, Format, Quantized, Target

NEGATED = 0x7888
"""A bit for each of 16 tokens whose sign the rotation flips. These signs have a flat Hadamard
spectrum, so a feature that all tokens share is not piled up on one of them."""
_E4M3 = torch.finfo(torch.float8_e4m3fn)
_AT_ONCE = 1 << 22
"""A larger tensor is cast in parts, since the cast holds several float32 copies."""


def rotate(x: Tensor) -> Tensor:
    """Mixes each 16 rows of a matrix by an orthogonal one, which spreads an outlier among them.

    The rows are first padded to whole blocks. The result is bfloat16, as in NVIDIA's recipe.
    """
    x = pad(x.float(), 0, 0, -x.shape[0] % NVFP4_BLOCK)
    rows, columns = x.shape
    is_negated = (NEGATED >> torch.arange(NVFP4_BLOCK, device=x.device)[:, None]) & 1
    x = x.reshape(rows // NVFP4_BLOCK, NVFP4_BLOCK, columns) * (0.25 - 0.5 * is_negated.float())
    for step in (1, 2, 4, 8):  # not a matmul, whose order of sums differs between devices
        a, b = x.view(rows // (2 * step), 2, step, columns).unbind(1)
        x = torch.stack([a + b, a - b], 1)
    return x.view(rows, columns).bfloat16()


def outer_scale(amax: Tensor, format: Format) -> Tensor:
    """It gives the largest block about the largest e4m3 scale. NaN where amax is not finite."""
    amax = torch.where(amax < torch.inf, amax.clamp_min(1e-12), torch.nan)
    least = _divide(amax, (4 if format.rule == "four_over_six" else E2M1_MAX) * _E4M3.max)
    if format.rule == "e4m3":
        return least
    # Under a power of two, each value is exact in bf16, and under another one it stays the same.
    mantissa = torch.frexp(least).mantissa
    return torch.where(mantissa == 0.5, least, least / mantissa)  # or a second cast would double it


def block_scales(amax: Tensor, outer: Tensor, top: float = E2M1_MAX) -> Tensor:
    """The e4m3 scales that bring each block's amax to about `top`."""
    return (_divide(amax, top) / outer).clamp(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn)


def cast(x: Tensor, target: Target, start: tuple[int, ...]) -> Quantized:
    """`x` begins at `start` in the global tensor."""
    format, origin = target.format, (0,) * x.ndim
    assert format.outer_block is not None
    x, offset = rotate(x) if format.rotated else x, block_offset(start, format.block)
    own = amax(x, format.block, offset) if target.amax is None else target.amax
    largest = target.outer_amax
    largest = amax(own, format.outer_block, origin) if largest is None else largest
    return _cast(x, target, offset, own, largest)


def _cast(
    x: Tensor, target: Target, offset: tuple[int, ...], amax: Tensor, outer_amax: Tensor
) -> Quantized:
    format, block = target.format, target.format.block
    outer = outer_scale(outer_amax, format)
    dim = next((d for d, extent in enumerate(block) if extent == 1 and x.shape[d] > 1), None)
    is_large = compat.has_memory(x) and x.numel() > _AT_ONCE
    if is_large and dim not in (None, target.dim) and not format.stochastic:
        outers = outer_amax.chunk(2, dim) if outer_amax.shape[dim] > 1 else [outer_amax] * 2
        halves = zip(x.chunk(2, dim), amax.chunk(2, dim), outers, strict=True)
        a, b = (_cast(half, target, offset, *amaxes) for half, *amaxes in halves)
        data, scale = (torch.cat(pair, dim) for pair in zip(a[:2], b[:2], strict=True))
        return a._replace(data=data, scale=scale, outer=outer)
    x, of_blocks = x.float(), outer[:: block[0]]

    def rounded(top: float) -> tuple[Tensor, Tensor]:
        """The scales that bring each block's amax to `top`, and the values under them."""
        scale = block_scales(amax, of_blocks, top)
        scaled = x * spread(of_blocks.reciprocal() / scale.float(), x.shape, block, offset)
        scaled = scaled.nan_to_num_(0.0).clamp_(-E2M1_MAX, E2M1_MAX)  # only scales can show a NaN
        if not format.stochastic:
            return scale.float(), _nearest(scaled)
        keys = _keys(scale, outer_amax[:: block[0]], target.dim)
        return scale.float(), _round_by_noise(scaled, _noise(x.shape, target, offset, keys))

    def squared_error(scale: Tensor, values: Tensor) -> Tensor:
        error = values * spread(scale, x.shape, block, offset) - x / outer
        return _block_sums(error * error, block, offset)

    scale, values = rounded(E2M1_MAX)
    if format.rule == "four_over_six":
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


def _nearest(x: Tensor) -> Tensor:
    """The nearest e2m1 values, with ties to even."""
    size = x.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0)).to(x.dtype)
    return x.div_(step).round_().mul_(step)


def _round_by_noise(x: Tensor, noise: Tensor) -> Tensor:
    """The e2m1 values below or above, by 22 bits of noise, so that their mean is right."""
    size, bias = x.abs(), 126 << 23
    # The code below, and behind it 22 bits of the way to the next.
    fixed = torch.where(size < 1, (size * 2.0**23).round_().int(), size.view(torch.int32) - bias)
    codes = (fixed + noise) >> 22
    return torch.where(
        codes < 2, codes.float() / 2, ((codes << 22) + bias).view(x.dtype)
    ).copysign_(x)


def _keys(scale: Tensor, outer_amax: Tensor, dim: int) -> Tensor:
    """What gives each block other noise in each batch. It comes from the data, and so is no state.

    Of the amax it takes bfloat16's mantissa, which float32 sums in another order hardly ever
    change, and a loss scale that is a power of two never does.
    """
    mantissa = (outer_amax.view(torch.int32) >> 16) & 0x7F
    key = scale.view(torch.uint8).int() | mantissa << 8 | dim << 15
    return key * noise.as_int32(noise.KEY_STRIDE)


def _noise(shape: torch.Size, target: Target, offset: tuple[int, ...], keys: Tensor) -> Tensor:
    """22 bits for each element of a matrix, by its place in the global one.

    A block hashes a first value and a step. That leaves any two of its elements independent, which
    gives a sum the variance of fully independent noise, for a sixteenth of the hashing.
    """
    (rows, column), block, dim = target.position, target.format.block, target.dim
    assert block[1] is not None

    def count(length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=keys.device)

    rows = count(offset[0] + shape[0]) - offset[0] if rows is None else pad(rows, 0, offset[0], 0)
    columns = column - offset[1] + count(keys.shape[1]) * block[1]
    first = noise.mix((noise.mix(rows[:: block[0], None]) + columns) ^ keys)
    step = noise.mix(first ^ noise.as_int32(noise.KEY_STRIDE))
    places = ((count(shape[dim]) + offset[dim]) % NVFP4_BLOCK).unsqueeze(1 - dim)
    first, step = (spread(each, shape, block, offset) for each in (first, step))
    return ((first + places * step) >> 10) & 0x3FFFFF


def _block_sums(x: Tensor, block: Block, offset: tuple[int, ...]) -> Tensor:
    """Added in pairs, since `sum` has another order on each device and for each shape."""
    for dim, extent in enumerate(block):
        assert extent is not None
        count = count_blocks(x.shape[dim], extent, offset[dim])
        x = pad(x, dim, offset[dim], count * extent - offset[dim] - x.shape[dim])
        while x.shape[dim] > count:
            x = torch.add(*x.unflatten(dim, (-1, 2)).unbind(dim + 1))
    return x
