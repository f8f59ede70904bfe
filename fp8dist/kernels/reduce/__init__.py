"""The messages of the float8 gradient reduction.

A rank's gradients are a matrix with a row for each rank, in which the parts lie side by side. Its
message is a matrix of bytes with the same rows and parts. A float8 part is e4m3 values, then an
e8m0 scale for every 32 of them. Any other part keeps the gradients' dtype. Zeros pad each part, so
that all values and scales start at an aligned address. The bytes are the same on every device.
"""

import torch
from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.reduce import reference
from fp8dist.kernels.reduce.reference import Part


def encode(gradients: Tensor, parts: tuple[Part, ...]) -> Tensor:
    """The message for a contiguous matrix of gradients."""
    if not _uses_triton(gradients):
        return reference.encode(gradients, parts)
    from fp8dist.kernels.reduce.kernels import launch_encode

    return launch_encode(gradients, parts)


def decode_sum(message: Tensor, parts: tuple[Part, ...], factor: float, out: Tensor) -> None:
    """Adds up a message's rows in order and in float32, and writes `factor` times that to `out`."""
    if not _uses_triton(out):
        return reference.decode_sum(message, parts, factor, out)
    from fp8dist.kernels.reduce.kernels import launch_decode_sum

    return launch_decode_sum(message, parts, factor, out)


def _uses_triton(gradients: Tensor) -> bool:
    return gradients.dtype != torch.float64 and backend.uses_triton(gradients)
