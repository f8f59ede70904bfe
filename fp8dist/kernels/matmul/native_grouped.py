"""Brings the operands of a grouped matmul into the forms that PyTorch's kernels take.

Both are turned so that K is their last dim. If `b` is a stack, the groups lie along the rows of
`a`, and otherwise along K.
"""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend, copy, hardware
from fp8dist.kernels.cast.reference import float_scale
from fp8dist.kernels.copy.reference import swizzle
from fp8dist.kernels.grid import ceil_div, spread
from fp8dist.kernels.hardware import E4M3_DTYPES, GroupedKind
from fp8dist.kernels.matmul import native, two_levels
from fp8dist.kernels.padding import ALIGNMENT, pad
from fp8dist.kernels.quantized import Operand, Quantized, data_of
from fp8dist.kernels.rows import TILE, Groups

_MAX_GROUPS = 1023


def kind_of(
    a: Operand,
    b: Operand,
    count: int,
    out_dtype: torch.dtype,
    scales_span_groups: bool,
) -> GroupedKind | None:
    """The native kernel of this device that takes the operands and `count` groups, if any."""
    x, y = data_of(a), data_of(b)
    support = hardware.support(x.device)
    is_aligned = all(size % ALIGNMENT == 0 for size in (*a.shape, b.shape[-2]))
    if out_dtype != torch.bfloat16 or count > _MAX_GROUPS or not is_aligned:
        return None
    kind: GroupedKind | None = None
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        kind = "bf16" if _has_aligned_lines(x) and _has_aligned_lines(y) else None
    elif a.outer is not None or b.outer is not None:
        kind = "nvfp4" if native.are_nvfp4(a, b) else None
    elif x.dtype == y.dtype and x.dtype in E4M3_DTYPES and x.dtype in support.dtypes:
        if scales_span_groups or a.block[-1] is b.block[-1] is None:
            kind = "rowwise"
        elif all(q.block[-2:] == (1, 32) and q.scale.dtype == torch.uint8 for q in (a, b)):
            kind = "mx"
    if kind in ("mx", "nvfp4") and (a.shape[1] % 128 or b.shape[-2] % 32):
        return None
    return kind if kind in support.grouped_kinds else None


def spills(a: Operand, b: Operand, count: int, kind: GroupedKind, fast_accum: bool) -> bool:
    """Whether PyTorch would take its 128×256×64 tile, and hold more sums than it has registers.

    It chooses from the sizes of an average group, as `ScaledGroupMM.cu` has it.
    """
    x, y = data_of(a), data_of(b)
    if fast_accum or kind != "rowwise" or "grouped spills" not in hardware.support(x.device).flaws:
        return False
    (m, k), n = x.shape, y.shape[-2]
    m, k = (m // count, k) if y.ndim == 3 else (m, k // count)
    is_small, is_large = min(m, n) <= 128, sorted((m, n, k))[1] >= 2048
    return not (is_small or is_large)


def grouped_mm(
    a: Operand,
    b: Operand,
    groups: Groups,
    kind: GroupedKind,
    fast_accum: bool,
) -> Tensor:
    """`a @ b.mT` in bfloat16, group by group."""
    along_k = b.ndim == 2
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        if kind == "nvfp4":
            (x, scales_a), (y, scales_b) = (_in_four_bits(q, groups, along_k) for q in (a, b))
            return two_levels.grouped_mm(x, y.mT, scales_a, scales_b, groups.ends)
        scales = _mx_scales if kind == "mx" else _row_scales
        scale_a, scale_b = scales(a, groups, along_k), scales(b, groups, along_k)
        x, y, fast_accum = _dense(a.data), _dense(b.data), fast_accum and kind == "rowwise"
        return compat.scaled_grouped_mm(x, y.mT, scale_a, scale_b, groups.ends, fast_accum)
    return compat.grouped_mm(data_of(a), data_of(b).mT, groups.ends)


def clear_unowned(out: Tensor, groups: Groups) -> None:
    """The kernels leave the rows past the last group as they find them, which may be NaN."""
    if backend.uses_triton(out):
        from fp8dist.kernels.matmul import launchers

        launchers.clear_unowned(out, groups)
    else:
        unowned = groups.owners >= len(groups.ends)
        out.unflatten(0, (-1, TILE)).masked_fill_(unowned[:, None, None], 0)


def _has_aligned_lines(x: Tensor) -> bool:
    """Whether rows or columns are contiguous, and each starts where the kernel can load it."""
    *others, inner = x.stride() if x.stride(-1) == 1 else x.mT.stride()
    starts = (n * x.element_size() % ALIGNMENT == 0 for n in (*others, x.storage_offset()))
    return inner == 1 and all(others) and all(starts)


def _dense(data: Tensor) -> Tensor:
    if data.is_contiguous() and data.storage_offset() % ALIGNMENT == 0:
        return data
    return data.clone(memory_format=torch.contiguous_format)


def _row_scales(q: Quantized, groups: Groups, along_k: bool) -> Tensor:
    """A scale for each row: of the matrix, of each in the stack, or of each group along K."""
    rows, scale = q.shape[-2], q.scale
    if along_k:
        assert q.block[1] is not None
        scale = scale.t().index_select(0, (groups.ends - 1) // q.block[1])
    else:
        scale = scale.squeeze(-1)
    shape, block = (*scale.shape[:-1], rows), (*[1] * (scale.ndim - 1), q.block[-2])
    scale = spread(float_scale(scale), shape, block, (0,) * len(shape)).expand(shape).contiguous()
    return native.aligned(scale.view(-1) if along_k else scale)


def _mx_scales(q: Quantized, groups: Groups, along_k: bool) -> Tensor:
    swizzled = q.swizzled_scale()
    if q.ndim == 3:
        swizzled = swizzle(pad(q.scale, 1, 0, -q.scale.shape[1] % 128).flatten(0, 1))
    elif swizzled is None:
        swizzled = swizzle(q.scale[:, : q.shape[1] // 32])
    return _for_each_group(swizzled, q, groups, along_k)


def _in_four_bits(q: Quantized, groups: Groups, along_k: bool) -> tuple[Tensor, list[Tensor]]:
    """The bytes, and both levels of scales."""
    assert q.outer is not None
    (data, swizzled), outer = copy.repack(q, *q.shape[-2:]), q.outer.reshape(-1)
    if q.ndim == 2 and len(outer) > 1:  # a tile's first row is no padding, unless all are
        outer = outer.index_select(0, groups.ends - TILE)
    return data, [_for_each_group(swizzled, q, groups, along_k), outer.expand(len(groups.ends))]


def _for_each_group(swizzled: Tensor, q: Quantized, groups: Groups, along_k: bool) -> Tensor:
    """Each group's scales, swizzled as a matrix of their own, one group after the other."""
    down = ceil_div(q.shape[-2], 128)
    if along_k:
        swizzled = _group_by_group(swizzled, groups, down)
    return swizzled.view(q.shape[0] if q.ndim == 3 else down * 128, -1)


def _group_by_group(swizzled: Tensor, groups: Groups, down: int) -> Tensor:
    """Reorders the tiles of swizzled scales, each of which covers 128 rows and one `TILE` of K."""
    across, device = len(groups.owners), swizzled.device
    # The tiles past the last group count as one more.
    bounds = pad(pad(groups.ends // TILE, 0, 1, 0), 0, 0, 1, value=across).long()
    start, end = bounds[groups.owners], bounds[groups.owners + 1]
    row, col = torch.arange(down, device=device)[:, None], torch.arange(across, device=device)
    places = start * down + row * (end - start) + col - start
    tiles = swizzled.view(torch.uint8).view(down * across, -1)
    return torch.empty_like(tiles).index_copy_(0, places.view(-1), tiles).view(swizzled.dtype)
