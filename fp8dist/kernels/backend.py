"""Sends each cast to the Triton kernels or to the PyTorch reference."""

from collections.abc import Sequence

from torch import Tensor

from fp8dist.kernels import reference
from fp8dist.kernels.quantized import Block, Quantized, Target


def amax(x: Tensor | Quantized, block: Block, offset: tuple[int, ...]) -> Tensor:
    """The float32 amax of each block of a matrix that starts `offset` into its first block."""
    return reference.amax(x, block, offset)


def amax_many(requests: Sequence[tuple[Tensor, Block, tuple[int, ...]]]) -> list[Tensor]:
    """`amax` of many matrices on one device."""
    return [reference.amax(*request) for request in requests]


def quantize(
    x: Tensor | Quantized, targets: Sequence[Target], start: tuple[int, ...] = (0, 0)
) -> list[Quantized]:
    """Casts a matrix, which begins at `start` in the global one, once for each target."""
    return reference.quantize(x, targets, start)
