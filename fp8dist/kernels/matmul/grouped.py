"""The grouped matmul: one matmul for each group of rows, in one call.

It goes to PyTorch's kernel where it has a sound one, else to Triton's, else to a loop that defines
its values. Below `grouped_mm`, both operands are turned so that K is their last dim. If `b` is a
stack, the groups lie along the rows of `a`, and otherwise along K.
"""

import warnings

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend, copy, hardware
from fp8dist.kernels.hardware import GroupedKind
from fp8dist.kernels.matmul import dense, emulation, native, native_grouped
from fp8dist.kernels.matmul.custom_ops import as_one_op
from fp8dist.kernels.quantized import Operand, Quantized, data_of
from fp8dist.kernels.rows import TILE, Groups

_LEAST_STEP = 32
"""The shortest run along K that tensor cores multiply in float8."""


def grouped_mm(
    a: Operand,
    b: Operand,
    groups: Groups,
    out_dtype: torch.dtype,
    *,
    dims: tuple[int, int],
    fast_accum: bool = False,
    emulate: bool = False,
    scales_span_groups: bool = False,
    clears: bool = True,
) -> Tensor:
    """Multiplies group by group. Both operands are quantized, or both have `out_dtype`.

    `dims` names the dim of each matrix that is contracted:

    | dims   | a      | b         | result                                    |
    |--------|--------|-----------|-------------------------------------------|
    | (1, 1) | (M, K) | (E, N, K) | (M, N), with zeros past the last group    |
    | (1, 0) | (M, K) | (E, K, N) | the same                                  |
    | (0, 0) | (M, N) | (M, K)    | (E, N, K)                                 |

    Along M, a block of scales is at most `TILE` long. `scales_span_groups` says that, for
    (0, 0), all tiles of a group have equal scales. Without `clears`, the rows past the last group
    may hold anything.
    """
    a, b = a if dims[0] == 1 else _turned(a), b if dims[1] == 1 else _turned(b)
    x = data_of(a)
    flags = fast_accum, emulate, scales_span_groups, clears
    if not compat.is_intercepted(x):
        return _multiply(a, b, out_dtype, groups.ends, groups.owners, *flags)
    if compat.is_tracing() and not emulate and dense.is_accelerator(x.device):
        a, b = _row_major(a), _row_major(b)  # here a compiler can fuse the copy with the cast
    return _grouped_op(a, b, out_dtype, groups.ends, groups.owners, flags=flags)


def _multiply(
    a: Operand,
    b: Operand,
    out_dtype: torch.dtype,
    ends: Tensor,
    owners: Tensor,
    fast_accum: bool,
    emulate: bool,
    scales_span_groups: bool,
    clears: bool,
) -> Tensor:
    x, y, groups = data_of(a), data_of(b), Groups(ends, owners)
    shape = _result_shape(a, b, ends)
    if a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"Groups cannot contract {a.shape[-1]} columns with {b.shape[-1]}.")
    if x.numel() == 0 or y.numel() == 0:
        return x.new_zeros(shape, dtype=out_dtype)
    if any(isinstance(q, Quantized) and any(q.offset) for q in (a, b)):
        raise ValueError("An operand of a grouped matmul cannot start inside a block of scales.")
    if not emulate:
        if kind := native_kind(a, b, len(groups.ends), out_dtype, fast_accum, scales_span_groups):
            out = native_grouped.grouped_mm(_row_major(a), _row_major(b), groups, kind, fast_accum)
            if clears and out.ndim == 2:
                native_grouped.clear_unowned(out, groups)
            return out
        if suits_triton(a, b, out_dtype, scales_span_groups):
            return _by_triton(a, b, groups, out_dtype, fast_accum, scales_span_groups)
        _warn_once(x.device, _LOOPS)
    out = x.new_zeros(shape, dtype=out_dtype)
    if not x.is_meta:
        compat.refuse_capture("This grouped matmul waits for the experts' sizes", "Run it eagerly.")
        with torch.autocast(x.device.type, enabled=False):
            _loop(a, b, groups.ends.tolist(), out)
    return out


def native_kind(
    a: Operand,
    b: Operand,
    count: int,
    out_dtype: torch.dtype,
    fast_accum: bool,
    scales_span_groups: bool,
) -> GroupedKind | None:
    """Which of PyTorch's kernels to use, if any. One that spills is preferred to the loop."""
    kind = native_grouped.kind_of(a, b, count, out_dtype, scales_span_groups)
    spills = kind is not None and native_grouped.spills(a, b, count, kind, fast_accum)
    return None if spills and suits_triton(a, b, out_dtype, scales_span_groups) else kind


def suits_triton(a: Operand, b: Operand, out_dtype: torch.dtype, scales_span_groups: bool) -> bool:
    """Whether the Triton matmul can run on these operands, if they are turned."""
    device = data_of(a).device
    if not backend.uses_triton(data_of(a)):
        return False
    has_cores = device.type != "cuda" or bool(hardware.support(device).bf16_outputs)
    extents = [] if scales_span_groups else _extents_along_k(a, b)
    return has_cores and out_dtype != torch.float64 and all(n % _LEAST_STEP == 0 for n in extents)


def is_decoded(a: Operand, b: Operand) -> bool:
    """Whether the Triton matmul gets these quantized operands in bfloat16."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    support = hardware.support(a.device)
    if a.outer is not None or b.outer is not None:
        return not (support.triton_takes_nvfp4 and native.are_nvfp4(a, b))
    return dense.is_accelerator(a.device) and not support.multiplies("tensorwise", a.dtype, b.dtype)


def _by_triton(
    a: Operand,
    b: Operand,
    groups: Groups,
    out_dtype: torch.dtype,
    fast_accum: bool,
    scales_span_groups: bool,
) -> Tensor:
    from fp8dist.kernels.matmul.launchers import multiply

    a, b, device, blocks = _row_major(a), _row_major(b), a.device, None
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        extents = _extents_along_k(a, b)
        if is_decoded(a, b):
            _warn_once(device, _IN_BF16)
            a, b = _in_bfloat16(a), _in_bfloat16(b)
        elif a.outer is not None:
            (x, of_a), (y, of_b) = (native.repacked(q, q.shape[-2]) for q in (a, b))
            a, b, blocks = _under_outer_scales(a, x), _under_outer_scales(b, y), (of_a, of_b)
        elif not scales_span_groups and min(extents, default=128) < 128:
            _warn_once(device, _SHORT_STEPS)
        scales_span_groups |= not extents  # as outer scales do
    return multiply(
        a,
        b,
        out_dtype,
        groups,
        blocks=blocks,
        fast_accum=fast_accum,
        scales_span_groups=scales_span_groups,
    )


def _in_bfloat16(q: Quantized) -> Quantized:
    """The same values, exactly."""
    return q._replace(data=q.data.bfloat16()) if q.outer is None else _under_outer_scales(q)


def _under_outer_scales(q: Quantized, data: Tensor | None = None) -> Quantized:
    q = emulation.under_outer_scales(q, data)
    if q.block[-1] is None:
        return q
    # Along K, a tile's first token stands for it. That is no padding, unless all are.
    return q._replace(scale=q.scale[:, ::TILE], block=(None, TILE))


def _loop(a: Operand, b: Operand, ends: list[int], out: Tensor) -> None:
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if out.ndim == 3:
            x, y = (_turned(_rows(_turned(operand), start, end)) for operand in (a, b))
            out[group] = _product(x, y, out.dtype)
        else:
            out[start:end] = _product(_rows(a, start, end), _matrix(b, group), out.dtype)


_LOOPS = (
    "loops over the experts, with several launches for each, waits for the device to learn their "
    "sizes, and multiplies cast operands in float32: expect it to take many times as long. The "
    "fast way needs Triton, bfloat16 tensor cores, and blocks that are multiples of 32 long"
)
_IN_BF16 = "takes a bfloat16 matmul's time, plus the time to cast and decode its operands"
_SHORT_STEPS = "scales its sums after every short block, outside the tensor cores"


def _warn_once(device: torch.device, cost: str) -> None:
    if dense.is_accelerator(device) and backend.is_first_warning(device, cost):
        warnings.warn(
            f"On {device}, this recipe's grouped matmul will not be faster than 16-bit training. "
            f"It {cost}. `fp8dist doctor` lists the recipes that are native here.",
            stacklevel=2,
        )


def _result_shape(a: Operand, b: Operand, ends: Tensor, *_: Tensor) -> tuple[int, ...]:
    return (a.shape[0], b.shape[1]) if b.ndim == 3 else (ends.shape[0], a.shape[0], b.shape[0])


_grouped_op = as_one_op("grouped_mm", _multiply, _result_shape)


def _turned(x: Operand) -> Operand:
    return x.t() if isinstance(x, Quantized) else x.mT


def _row_major(x: Operand) -> Operand:
    """Tensor cores read float8 only along K, and wider dtypes either way. Not for four bits."""
    if isinstance(x, Tensor) or x.outer is not None:
        return x
    return x._replace(data=copy.row_major(x.data))


def _extents_along_k(a: Operand, b: Operand) -> list[int]:
    """Of the blocks whose scales the Triton matmul applies outside the tensor cores."""
    float8 = [q for q in (a, b) if isinstance(q, Quantized) and q.outer is None]
    return [n for q in float8 if (n := q.block[-1])]


def _product(a: Operand, b: Operand, out_dtype: torch.dtype) -> Tensor:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return emulation.scaled_mm(a, b, out_dtype, None, in_bf16=False)
    assert isinstance(a, Tensor) and isinstance(b, Tensor)  # noqa: PT018
    return a @ b.t()


def _rows(x: Operand, start: int, end: int) -> Operand:
    if isinstance(x, Tensor):
        return x[start:end]
    extent = x.block[0]
    assert extent is not None
    in_a_byte = 2 if x.packing is not None and x.packing.dim == 0 else 1
    return x._replace(
        data=x.data[start // in_a_byte : end // in_a_byte],
        scale=x.scale[start // extent : end // extent],
        outer=None if x.outer is None else x.outer[start:end],
    )


def _matrix(stack: Operand, index: int) -> Operand:
    if isinstance(stack, Tensor):
        return stack[index]
    packing = stack.packing and stack.packing._replace(dim=stack.packing.dim - 1)
    return stack.map(lambda part: part[index], stack.block[1:], stack.offset[1:], False, packing)
