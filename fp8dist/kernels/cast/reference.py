"""The float8 casts in plain PyTorch. They define the bytes that every other back end must give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.grid import Block, block_offset, count_blocks, grid_shape, spread
from fp8dist.kernels.hardware import DTYPES
from fp8dist.kernels.packing import unpack
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target

_EXPONENT = 0x7F800000
# In a graph, no float NaN equals another, so equal casts that hold one would never be merged.
_NAN_BITS = 0x7FC00000
with compat.plain_tensors():
    _NUMERATORS = {
        value: torch.tensor(value, dtype=torch.float32, device="cpu")
        for top in {torch.finfo(dtype).max for dtype in DTYPES}
        for value in (top, top / 2)
    }

# A CPU decodes float8 one value at a time, with branches. Looking up two bytes at once is several
# times faster, once a tensor is large enough to pay for the extra ops.
_LOOKUP_FROM = 4096
with compat.plain_tensors():
    _PAIRS = torch.arange(1 << 16, device="cpu").to(torch.uint16)
    _DECODED = {dtype: _PAIRS.view(dtype).float().view(torch.int64) for dtype in DTYPES}


def amax(x: Operand, block: Block, offset: tuple[int, ...]) -> Tensor:
    """The largest magnitude in each block, as float32. NaN wins, and an empty block gives 0."""
    if isinstance(x, Quantized):
        x = dequantize(x)
    if x.numel() == 0:
        return x.new_zeros(grid_shape(x.shape, block, offset), dtype=torch.float32)
    x, dims = x.abs(), []
    for dim, extent in enumerate(block):
        if extent is None:
            dims.append(dim)
        elif extent > 1:
            count = count_blocks(x.shape[dim], extent, offset[dim])
            x = pad(x, dim, offset[dim], count * extent - offset[dim] - x.shape[dim])
            x = torch.unflatten(x, dim, (count, extent)).amax(dim + 1)
    return (x.amax(dims, True) if dims else x).float()


def scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The multiplier to apply before the cast, and the scale that undoes it.

    Both are NaN where amax is not finite, so that the whole block shows it.
    """
    # No float is read from outside: under `dynamic=True`, Dynamo would make it symbolic, and fail.
    least, top = 1e-12, torch.finfo(format.dtype).max * 2.0**-format.margin
    if format.rule == "free":
        multiplier = _divide(top, _inf_to_nan(amax.clamp_min(least)))
        return multiplier, _divide(1.0, multiplier)
    if format.rule == "power_of_2" and not compat.is_tracing():
        # The same values as below in half the ops, by one that few compilers know. Dividing by
        # the mantissa leaves the next power of two, and NaN for an amax of inf.
        half = _divide(top / 2, amax.clamp_min(least))
        multiplier = half.div_(torch.frexp(half).mantissa)
        return multiplier, multiplier.reciprocal()
    finite = amax < torch.inf
    if format.rule == "e8m0":
        exponent = ((amax.view(torch.int32) + format.exponent_addend()) >> 23).clamp(0, 254)
        # Not a reciprocal: the least scale is subnormal, and may be flushed to zero.
        up, down = (
            torch.where(finite, e, 0xFF).to(torch.uint8) for e in (254 - exponent, exponent)
        )
        return float_scale(up), down
    bits = amax.clamp_min(least).view(torch.int32) + format.exponent_addend()
    scale = torch.where(finite, bits & _EXPONENT, _NAN_BITS).view(torch.float32)
    return _divide(1.0, scale), scale


def _inf_to_nan(amax: Tensor) -> Tensor:
    if compat.is_tracing():
        return torch.where(amax < torch.inf, amax.view(torch.int32), _NAN_BITS).view(torch.float32)
    return amax.nan_to_num_(nan=torch.nan, posinf=torch.nan)


def _divide(numerator: float, x: Tensor) -> Tensor:
    """The correctly rounded quotient. `numerator / x` multiplies by a reciprocal, an ulp off."""
    if x.is_cuda and compat.is_tracing():  # Inductor's float32 division is approximate there
        return torch.div(numerator, x.double()).float()
    if numerator == 1:
        return x.reciprocal()
    # Wrapping a number in a tensor takes as long as a small division.
    ready = not torch.compiler.is_compiling() and type(x) is Tensor and numerator in _NUMERATORS
    return torch.div(_NUMERATORS[numerator] if ready else numerator, x)


def quantize(x: Operand, targets: Sequence[Target], offset: tuple[int, ...]) -> list[Quantized]:
    """Casts `x` once for each target. `offset` is where `x` starts in the global tensor."""
    if isinstance(x, Quantized):
        x = dequantize(x)
    results: list[Quantized] = []
    for index, target in enumerate(targets):
        last = targets[index - 1]
        repeated = index > 0 and target.format == last.format and target.amax is last.amax
        results.append(results[-1] if repeated else _cast(x, target, offset))
    return results


def _cast(x: Tensor, target: Target, start: tuple[int, ...]) -> Quantized:
    format, block = target.format, target.format.block
    offset = block_offset(start, block)
    if format.static_scale is not None:
        multiplier = x.new_full(
            grid_shape(x.shape, block, offset), format.static_scale, dtype=torch.float32
        )
        scale = multiplier.reciprocal()
    else:
        found = target.amax
        if found is None:
            found = amax(_with_spare_block(x, block) if target.dim == 0 else x, block, offset)
        multiplier, scale = map(stored, scales(found, format))
    scaled = x.float() * spread(multiplier, x.shape, block, offset)
    if format.static_scale is not None or target.amax is not None:
        # A block's own amax keeps it in range, to within an ulp that the cast rounds away.
        top = torch.finfo(format.dtype).max
        scaled = scaled.clamp_(-top, top)
    if format.static_scale is not None or format.observe:
        # This scale has not seen x, so the clamp would hide an inf.
        scaled = torch.where(x.isfinite(), scaled, torch.nan)
    seen = amax(x, (None,) * x.ndim, (0,) * x.ndim) if format.observe else None
    return Quantized(scaled.to(dtype=format.dtype), scale, block, offset, False, seen)


def stored(small: Tensor) -> Tensor:
    """The same values of a new tensor, which Inductor must write to memory before they are read.

    Else it repeats a scale's arithmetic for every element. That also makes the cast so long that
    Inductor splits it, and writes a float32 copy of the whole matrix between the halves.
    """
    if not torch.compiler.is_compiling() or compat.is_exporting():
        return small
    # Flat, because Inductor may pad the rows of a matrix that forward hands to backward.
    return small.reshape(-1).as_strided((small.numel(),), (1,)).view(small.shape)


def _with_spare_block(x: Tensor, block: Block) -> Tensor:
    """Adds a block of zeros where a graph cannot tell whether its tokens fill more than one.

    PyTorch compiles anew when a size stops being 1, as the number of blocks would.
    """
    extent = block[0]
    if extent is None or extent == 1:
        return x
    decided = compat.known_true(x.shape[0] <= extent) or compat.known_true(x.shape[0] > extent)
    return x if decided else pad(x, 0, 0, extent)


def dequantize(q: Quantized) -> Tensor:
    """The values of `q` in float32."""
    scale = spread(float_scale(q.scale), q.shape, q.block, q.offset)
    data = q.data if q.packing is None else unpack(q.data, q.packing)
    if compat.known_true(data.numel() >= _LOOKUP_FROM) and data.is_cpu and compat.has_memory(data):
        values = _look_up(data).mul_(scale)
    else:
        values = data.float() * scale
    return values if q.outer is None else values.mul_(q.outer)


def _look_up(data: Tensor) -> Tensor:
    if data.ndim == 2 and not data.is_contiguous() and data.t().is_contiguous():
        return _look_up(data.t()).t()
    if not data.is_contiguous() or data.numel() % 2 or data.storage_offset() % 2:
        return data.float()
    pairs = data.view(-1).view(torch.uint16).int()
    return _DECODED[data.dtype].index_select(0, pairs).view(torch.float32).view(data.shape)


def float_scale(scale: Tensor) -> Tensor:
    """A stored scale as float32."""
    if scale.dtype != torch.uint8:
        return scale.float() if scale.dtype == torch.float8_e4m3fn else scale
    # Byte 0 is 2**-127, which float32 holds only as a subnormal.
    bits = (scale.to(torch.int32) << 23).clamp(min=1 << 22)
    return torch.where(scale == 0xFF, _NAN_BITS, bits).view(torch.float32)
