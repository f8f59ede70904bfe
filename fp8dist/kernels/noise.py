"""The integer hash behind stochastic rounding. Noise from a position needs no state."""

from torch import Tensor

MIXERS = (0x7FEB352D, 0x846CA68B)
"""The odd multipliers of the hash known as lowbias32."""
KEY_STRIDE = 0x9E3779B9
"""Spreads small keys over all 32 bits."""


def mix(x: Tensor) -> Tensor:
    """Each bit of the int32 result depends on every bit of `x`. All arithmetic wraps round."""
    x = (x ^ high_half(x)) * as_int32(MIXERS[0])
    x = (x ^ ((x >> 15) & 0x1FFFF)) * as_int32(MIXERS[1])
    return x ^ high_half(x)


def high_half(x: Tensor) -> Tensor:
    return (x >> 16) & 0xFFFF


def as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
