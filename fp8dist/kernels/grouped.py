"""The grouped matmul: one matmul for each group of rows, in one call."""

import torch
from torch import Tensor

from fp8dist.kernels import emulation
from fp8dist.kernels.groups import Groups
from fp8dist.kernels.quantized import Quantized


def grouped_mm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    groups: Groups,
    out_dtype: torch.dtype,
    *,
    dims: tuple[int, int],
    fast_accum: bool = False,
    emulate: bool = False,
    scales_span_groups: bool = False,
) -> Tensor:
    """Multiplies group by group. Both operands are float8, or both have `out_dtype`.

    `dims` names the dim of each matrix that is contracted:

    | dims   | a      | b         | result                                    |
    |--------|--------|-----------|-------------------------------------------|
    | (1, 1) | (M, K) | (E, N, K) | (M, N), with zeros past the last group    |
    | (1, 0) | (M, K) | (E, K, N) | the same                                  |
    | (0, 0) | (M, N) | (M, K)    | (E, N, K)                                 |

    Along M, a block of scales is at most `TILE` long. `scales_span_groups` says that, for
    (0, 0), all tiles of a group have equal scales.
    """
    out: Tensor = _grouped_mm(*_flatten(a), *_flatten(b), groups.ends, list(dims), out_dtype)
    return out


@torch.library.custom_op("fp8dist::grouped_mm", mutates_args=())
def _grouped_mm(
    a: Tensor,
    a_scale: Tensor | None,
    a_block: list[int],
    b: Tensor,
    b_scale: Tensor | None,
    b_block: list[int],
    ends: Tensor,
    dims: list[int],
    out_dtype: torch.dtype,
) -> Tensor:
    left, right = _unflatten(a, a_scale, a_block), _unflatten(b, b_scale, b_block)
    out, start = a.new_zeros(_result_shape(a, b, ends, dims), dtype=out_dtype), 0
    with torch.autocast(a.device.type, enabled=False):
        for group, end in enumerate(ends.tolist()):
            rows = _rows(left, start, end)
            if dims[0] == 0:
                out[group] = _product(rows.t(), _rows(right, start, end).t(), out_dtype)
            else:
                matrix = _matrix(right, group)
                out[start:end] = _product(rows, matrix if dims[1] else matrix.t(), out_dtype)
            start = end
    return out


@_grouped_mm.register_fake
def _(
    a: Tensor,
    a_scale: Tensor | None,
    a_block: list[int],
    b: Tensor,
    b_scale: Tensor | None,
    b_block: list[int],
    ends: Tensor,
    dims: list[int],
    out_dtype: torch.dtype,
) -> Tensor:
    return a.new_empty(_result_shape(a, b, ends, dims), dtype=out_dtype)


def _result_shape(a: Tensor, b: Tensor, ends: Tensor, dims: list[int]) -> tuple[int, ...]:
    if dims[0] == 0:
        return ends.shape[0], a.shape[1], b.shape[1]
    return a.shape[0], b.shape[2 - dims[1]]


def _product(a: Quantized | Tensor, b: Quantized | Tensor, out_dtype: torch.dtype) -> Tensor:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return emulation.scaled_mm(a, b, out_dtype, None, in_bf16=False)
    assert isinstance(a, Tensor) and isinstance(b, Tensor)  # noqa: PT018
    return a @ b.t()


def _rows(x: Quantized | Tensor, start: int, end: int) -> Quantized | Tensor:
    if isinstance(x, Tensor):
        return x[start:end]
    extent = x.block[0]
    assert extent is not None
    return x._replace(data=x.data[start:end], scale=x.scale[start // extent : end // extent])


def _matrix(stack: Quantized | Tensor, index: int) -> Quantized | Tensor:
    if isinstance(stack, Tensor):
        return stack[index]
    return Quantized(stack.data[index], stack.scale[index], stack.block[1:], stack.offset[1:])


def _flatten(x: Quantized | Tensor) -> tuple[Tensor, Tensor | None, list[int]]:
    if isinstance(x, Tensor):
        return x, None, [0] * x.ndim
    return x.data, x.scale, [extent or 0 for extent in x.block]


def _unflatten(data: Tensor, scale: Tensor | None, block: list[int]) -> Quantized | Tensor:
    if scale is None:
        return data
    return Quantized(data, scale, tuple(extent or None for extent in block), (0,) * data.ndim)
