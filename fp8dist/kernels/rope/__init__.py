"""The rotary embedding of a local matrix that has a row for each head of each token."""

import torch
from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.rope import reference
from fp8dist.kernels.rope.reference import Rotation

MAX_WIDTH = 1024
"""Of a head. A program holds whole heads, and trades their columns among its threads."""


def rotate(x: Tensor, rotation: Rotation, dtype: torch.dtype, *, backward: bool = False) -> Tensor:
    """Computes in float32 and rounds once. With `backward`, `x` is the result's gradient."""
    if backend.uses_triton(x) and x.numel() > 0:
        from fp8dist.kernels.rope.kernels import launch_rotate

        return launch_rotate(x, rotation, dtype, backward)
    return reference.rotate(x, rotation, dtype, backward)
