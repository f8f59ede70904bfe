# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""MXFP8 within a Triton kernel whose tile has a row for each block. Importing this imports Triton.

Gradients on the wire and AdamW's moments have this format on every device, so the conversions also
work without float8 hardware.
"""

import triton
import triton.language as tl

from fp8dist.kernels.quantized import MX_BLOCK, MXFP8
from fp8dist.kernels.tiles.ops import E8M0, float_scale, magnitude_bits, scales_of, to_float8

BLOCK = tl.constexpr(MX_BLOCK)
_ADDEND = tl.constexpr(MXFP8.exponent_addend())


@triton.jit
def row_scales(values):
    """For each row of a float32 tile, the multiplier and the e8m0 scale that undoes it."""
    amax = tl.max(magnitude_bits(values), 1).to(tl.float32, bitcast=True)
    return scales_of(amax, _ADDEND, E8M0)


@triton.jit
def decode(codes, scales, CONVERTS: tl.constexpr):
    """The values of a tile of codes, with an e8m0 scale for each row."""
    scales = float_scale(scales)
    return _from_e4m3(codes, CONVERTS) * scales[:, None]


@triton.jit
def to_e4m3(values, CONVERTS: tl.constexpr):
    """The e4m3fn codes of values that are in its range or NaN, rounded to nearest even."""
    if CONVERTS:
        codes = to_float8(values, tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.abs(values)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Rounds away 20 bits of the mantissa, and changes the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # From 2**14 on, float32 has the spacing of e4m3's subnormals, so the sum does the rounding.
        subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        codes = tl.where(magnitude < 2.0**-6, subnormal, normal)
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(values == values, codes | sign, 0x7F).to(tl.uint8)
    return codes


@triton.jit
def _from_e4m3(codes, CONVERTS: tl.constexpr):
    """Their values. A NaN may come out as a number, since its block's scale is NaN too."""
    if CONVERTS:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # The same fields in a float16, whose exponent's bias is higher by 8.
        wide = codes.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 2.0**8
    return values
