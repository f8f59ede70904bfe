# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The hash of `kernels.noise` within a Triton kernel. Importing this module imports Triton."""

import triton
import triton.language as tl

from fp8dist.kernels.noise import MIXERS

_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, MIXERS)


@triton.jit
def mix(x):
    """`noise.mix` of uint32 values."""
    x = (x ^ (x >> 16)) * _FIRST_MIXER
    x = (x ^ (x >> 15)) * _SECOND_MIXER
    return x ^ (x >> 16)
