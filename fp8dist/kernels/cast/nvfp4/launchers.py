"""Allocates for the four-bit kernels and launches them. Importing this module imports Triton.

This runs for every cast of every step. Whatever follows from shapes alone belongs in `plans`.
Within a custom op, nothing is made but its results: no swizzled scales, and no spare zeros.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist.kernels import padding
from fp8dist.kernels.cast.nvfp4 import plans
from fp8dist.kernels.quantized import Quantized, Swizzled, Target
from fp8dist.kernels.rows import Rows
from fp8dist.kernels.tiles import zeros
from fp8dist.kernels.tiles.arguments import Pair, describe

_NO_OUTPUT = (None,) * 7


def launch_quantize(
    x: Tensor | Rows, targets: Sequence[Target], start: Pair, in_op: bool
) -> list[Quantized] | None:
    """One launch for up to two targets, after one for the outer amaxes that they do not bring.

    `None` if the kernels cannot make these casts.
    """
    data, _, index, source = describe(x)
    device = data.device
    plan = plans.quantize(source, _requests(targets), start, device, not in_op)
    if plan is None:
        return None
    found = None
    if plan.amax is not None:
        others = (index,) if isinstance(plan.amax, plans.AmaxPlan) else (None, index)
        found = zeros.launch_with(plan.amax.launch, plan.amax.length, data, *others, keep=not in_op)
    casts: list[Quantized] = []
    tensors: list[Tensor | None] = []
    for cast, target in zip(plan.casts, targets, strict=True):
        casts.append(q := _allocate(cast, device))
        outer_amax, rows = target.outer_amax, target.position.rows
        tensors += q.data, q.scale, q.outer, q.swizzled and q.swizzled.tiles, target.amax
        tensors.append(found if outer_amax is None else outer_amax)
        tensors.append(None if rows is None else rows.contiguous())
    plan.launch(data, index, *tensors, *(_NO_OUTPUT if len(casts) == 1 else ()))
    return casts


def launch_amax_with_rotated(x: Tensor | Rows, run: int | None, in_op: bool) -> Tensor | None:
    """Of each `run` of rows, or `None` if the kernel cannot find them."""
    data, _, index, source = describe(x)
    plan = plans.amax_with_rotated(source, run)
    if plan is None:
        return None
    found = zeros.launch_with(plan.launch, plan.length, data, index, keep=not in_op)
    return found.as_strided((2, plan.runs, 1), (plan.runs, 1, 1))


def _allocate(cast: plans.CastPlan, device: torch.device) -> Quantized:
    data = torch.empty_strided(*cast.padded, dtype=torch.uint8, device=device)
    if cast.bytes != cast.padded[0]:
        data = padding.corner(data, cast.bytes)
    scale = torch.empty_strided(*cast.scale, dtype=torch.float8_e4m3fn, device=device)
    outer = torch.empty(cast.outer, dtype=torch.float32, device=device)
    swizzled = None
    if cast.swizzled_size:
        tiles = torch.empty(cast.swizzled_size, dtype=torch.float8_e4m3fn, device=device)
        swizzled = Swizzled(scale, tiles, cast.packing.dim - len(cast.block) + 2)
    return Quantized(
        data, scale, cast.block, cast.offset, False, None, outer, cast.packing, swizzled
    )


def _requests(targets: Sequence[Target]) -> tuple[plans.Request, ...]:
    requests: tuple[plans.Request, ...] = ()
    for format, dim, amax, _, _, outer_amax, (rows, column) in targets:
        own = None if amax is None else (amax.shape, amax.stride())
        outer = None if outer_amax is None else (outer_amax.shape, outer_amax.stride())
        requests += ((format, dim, own, outer, None if rows is None else rows.shape[0], column),)
    return requests
