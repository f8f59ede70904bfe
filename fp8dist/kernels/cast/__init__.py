"""The casts, and the amaxes that give their scales."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.cast import nvfp4, reference
from fp8dist.kernels.copy import gathered
from fp8dist.kernels.grid import Block
from fp8dist.kernels.packing import E2M1
from fp8dist.kernels.quantized import Operand, Quantized, Target
from fp8dist.kernels.rows import Rows
from fp8dist.kernels.tiles import tiling


def amax(x: Operand | Rows, block: Block, offset: tuple[int, ...]) -> Tensor:
    """The float32 amax of each block of a matrix that starts `offset` into its first block."""
    if backend.uses_triton(_memory(x)):
        found: Tensor | None = _launchers().launch_amax(x, block, offset)
        if found is not None:
            return found
    return reference.amax(gathered(x), block, offset)


def amax_many(requests: Sequence[tuple[Tensor, Block, tuple[int, ...]]]) -> list[Tensor]:
    """`amax` of many matrices on one device, in one launch for each dtype and block shape."""
    groups: dict[tuple[torch.dtype, Block], list[int]] = {}
    found: dict[int, Tensor] = {}
    for index, (x, block, offset) in enumerate(requests):
        is_matrix = backend.uses_triton(x) and x.ndim == 2 and x.numel() > 0
        if is_matrix and x.stride(1) == 1 and tiling.shift([(block, offset)]):
            groups.setdefault((x.dtype, block), []).append(index)
        else:
            found[index] = amax(x, block, offset)
    for (_, block), indices in groups.items():
        matrices = [(requests[index][0], requests[index][2]) for index in indices]
        found.update(zip(indices, _launchers().launch_amax_many(matrices, block), strict=True))
    return [found[index] for index in range(len(requests))]


def quantize(
    x: Operand | Rows, targets: Sequence[Target], start: tuple[int, ...] = (0, 0)
) -> list[Quantized]:
    """Casts a matrix or stack, which begins at `start` in the global one, once for each target."""
    if targets and E2M1 in (targets[0].format.dtype, targets[-1].format.dtype):
        if targets[0].format.dtype == targets[-1].format.dtype:
            return nvfp4.quantize(x, targets, start)
        return quantize(x, targets[:1], start) + quantize(x, targets[1:], start)
    if backend.uses_triton(_memory(x)):
        if len(targets) > 2:
            return quantize(x, targets[:2], start) + quantize(x, targets[2:], start)
        casts: list[Quantized] | None = _launchers().launch_quantize(x, targets, start)
        if casts is not None:
            return casts
    return reference.quantize(gathered(x), targets, start)


def record(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """For each (largest, amax) in float32, raises `largest` to a finite `amax`."""
    if (
        pairs
        and backend.uses_triton(pairs[0][0])
        and all(type(a) is Tensor and a.numel() == 1 for _, a in pairs)
    ):
        _launchers().launch_record(pairs)
        return
    for largest, amax in pairs:
        finite = amax.reshape(largest.shape).nan_to_num(nan=0.0, posinf=0.0)
        largest.copy_(torch.maximum(largest, finite))


@functools.cache  # an import statement in each cast would add 3% to a layer's host time
def _launchers() -> Any:
    from fp8dist.kernels.cast import launchers

    return launchers


def _memory(x: Operand | Rows) -> Tensor:
    if isinstance(x, Quantized):
        return x.data
    return x.source if isinstance(x, Rows) else x
