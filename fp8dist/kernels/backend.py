"""Sends each cast to the Triton kernels or to the PyTorch reference.

Triton serves eager calls on a GPU. Graphs get the reference, whose plain ops a compiler can fuse
with their neighbours. `FP8DIST_BACKEND=triton` or `reference` overrides the choice in eager mode.
"""

import functools
import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware, layout, reference, tiling
from fp8dist.kernels.grid import Block, block_offset
from fp8dist.kernels.quantized import Quantized, Target


def amax(x: Tensor | Quantized, block: Block, offset: tuple[int, ...]) -> Tensor:
    """The float32 amax of each block of a matrix that starts `offset` into its first block."""
    if _triton_reads(x) and (shift := tiling.shift(x, [(block, offset)])) is not None:
        from fp8dist.kernels import launchers

        return launchers.amax(x, [block], shift)[0]
    return reference.amax(x, block, offset)


def amax_many(requests: Sequence[tuple[Tensor, Block, tuple[int, ...]]]) -> list[Tensor]:
    """`amax` of many matrices on one device, in one launch for each dtype and block shape."""
    groups: dict[tuple[torch.dtype, Block], list[int]] = {}
    found: dict[int, Tensor] = {}
    for index, (x, block, offset) in enumerate(requests):
        if _triton_reads(x) and x.stride(1) == 1 and tiling.shift(x, [(block, offset)]):
            groups.setdefault((x.dtype, block), []).append(index)
        else:
            found[index] = amax(x, block, offset)
    for (_, block), indices in groups.items():
        from fp8dist.kernels import launchers

        matrices = [(requests[index][0], requests[index][2]) for index in indices]
        found.update(zip(indices, launchers.amax_many(matrices, block), strict=True))
    return [found[index] for index in range(len(requests))]


def quantize(
    x: Tensor | Quantized, targets: Sequence[Target], start: tuple[int, ...] = (0, 0)
) -> list[Quantized]:
    """Casts a matrix, which begins at `start` in the global one, once for each target."""
    if _triton_reads(x, targets):
        grids = [(t.format.block, block_offset(start, t.format.block)) for t in targets]
        if (shift := tiling.shift(x, grids)) is not None:
            from fp8dist.kernels import launchers

            return launchers.quantize(x, targets, shift)
    return reference.quantize(x, targets, start)


def dense(data: Tensor, rows: int, cols: int, before: int = 0) -> Tensor:
    """A row-major, aligned matrix of zeros that holds `data` from column `before` on."""
    if compat.is_tracing():
        return reference.dense(data, rows, cols, before)
    if before == 0 and (view := layout.view_padded(data, rows, cols)) is not None:
        return view
    if uses_triton(data):
        from fp8dist.kernels import launchers

        return launchers.dense(data, rows, cols, before)
    copy = reference.dense(data, rows, cols, before)
    return copy.clone(memory_format=torch.contiguous_format) if copy is data else copy


def uses_triton(x: Tensor, dtypes: Iterable[torch.dtype] = ()) -> bool:
    """Whether kernels that read `x` and convert to or from these float8 `dtypes` are Triton's."""
    if torch.compiler.is_compiling():
        return False
    choice = os.environ.get("FP8DIST_BACKEND")
    if choice not in (None, "", "triton", "reference"):
        raise ValueError(f"FP8DIST_BACKEND is {choice!r}. Set it to 'triton' or 'reference'.")
    if choice:
        return choice == "triton" and compat.has_memory(x)
    return (
        x.is_cuda
        and compat.has_memory(x)
        and all(dtype in hardware.support(x.device).dtypes for dtype in dtypes)
        and _triton_is_installed()
    )


def _triton_reads(x: Tensor | Quantized, targets: Sequence[Target] = ()) -> bool:
    data = x.data if isinstance(x, Quantized) else x
    return uses_triton(data, _dtypes(x, targets)) and data.ndim == 2 and data.numel() > 0


def _dtypes(x: Tensor | Quantized, targets: Sequence[Target]) -> Iterator[torch.dtype]:
    """The float8 dtypes of a cast, found only if a GPU asks."""
    if isinstance(x, Quantized):
        yield x.data.dtype
    yield from (target.format.dtype for target in targets)


@functools.cache
def _triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
