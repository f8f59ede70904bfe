"""The ATen ops of Float8Tensor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Quantized
from fp8dist.kernels.grid import contiguous_strides
from fp8dist.scaling.spans import group_axis
from fp8dist.tensor import blocks, collectives
from fp8dist.tensor.float8_tensor import (
    OPS,
    Float8Tensor,
    high_precision,
    like,
    quantized,
    unsupported,
    unwrap,
    wrap,
)

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])


def implements(*ops: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPS.update(dict.fromkeys(ops, function))
        return function

    return register


def _map(x: Float8Tensor, function: Callable[[Tensor], Tensor]) -> Float8Tensor:
    return wrap(quantized(x).map(function), x.dtype)


# Views


@implements(aten.detach.default, aten.alias.default)
def _alias(op: Any, x: Float8Tensor) -> Tensor:
    return _map(x, op)


@implements(aten.view.default, *compat.RESHAPE_OPS)
def _view(op: Any, x: Float8Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    if tuple(shape) == tuple(x.shape):
        return _map(x, aten.alias.default)
    if x._packing is not None:
        shape = like(x).reshape(shape).shape  # which works out a -1
    return wrap(blocks.reshape(quantized(x), shape), x.dtype)


@implements(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(op: Any, x: Float8Tensor, *args: Any) -> Tensor:
    return _view(op, x, op(like(x), *args).shape)


@implements(aten.as_strided.default)
def _as_strided(op: Any, x: Float8Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    # FSDP does this to every gathered weight.
    contiguous = x._data.is_contiguous() and _is_contiguous(size, stride)
    if offset or tuple(size) != tuple(x.shape) or not (contiguous or tuple(stride) == x.stride()):
        raise unsupported(op, " with another shape or order")
    return _map(x, aten.alias.default)


def _is_contiguous(size: Sequence[int], stride: Sequence[int]) -> bool:
    steps = zip(size, stride, contiguous_strides(size), strict=True)
    return 0 in size or all(length == 1 or given == dense for length, given, dense in steps)


@implements(aten.permute.default)
def _permute(op: Any, x: Float8Tensor, dims: Sequence[int]) -> Tensor:
    return wrap(quantized(x).permute(dims), x.dtype) if x.ndim else _map(x, aten.alias.default)


@implements(aten.t.default, aten.transpose.int)
def _transpose(op: Any, x: Float8Tensor, a: int = 0, b: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return _permute(op, x, dims)


@implements(aten.expand.default)
def _expand(op: Any, x: Float8Tensor, shape: Sequence[int], **kwargs: Any) -> Tensor:
    blocks.refuse_two_levels(quantized(x), "expanded")
    q = blocks.reshape(quantized(x), [1] * (len(shape) - x.ndim) + list(x.shape))
    data = op(q.data, shape)
    grown = [old != new for old, new in zip(q.shape, data.shape, strict=True)]
    block = tuple(None if grown[dim] else extent for dim, extent in enumerate(q.block))
    offset = tuple(0 if grown[dim] else at for dim, at in enumerate(q.offset))
    return wrap(q._replace(data=data, block=block, offset=offset), x.dtype)


@implements(aten.slice.Tensor)
def _slice(
    op: Any, x: Float8Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step != 1:
        raise unsupported(op, " with a step")
    length = op(like(x), dim, start, end).shape[dim]
    start = x.shape[dim] - op(like(x), dim, start).shape[dim]
    return wrap(blocks.narrow(quantized(x), dim % x.ndim, start, length), x.dtype)


@implements(aten.select.int)
def _select(op: Any, x: Float8Tensor, dim: int, index: int) -> Tensor:
    op(like(x), dim, index)  # which checks the range
    return wrap(blocks.select(quantized(x), dim % x.ndim, index % x.shape[dim]), x.dtype)


@implements(aten.unbind.int)
def _unbind(op: Any, x: Float8Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(aten.select.int, x, dim, index) for index in range(x.shape[dim])]


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, x: Float8Tensor, split: Any, dim: int = 0) -> list[Tensor]:
    sizes = [piece.shape[dim] for piece in op(like(x), split, dim)]
    return [wrap(piece, x.dtype) for piece in blocks.split(quantized(x), sizes, dim % x.ndim)]


# Copies


@implements(aten.clone.default)
def _clone(op: Any, x: Float8Tensor, **kwargs: Any) -> Tensor:
    return _map(x, lambda part: op(part, **kwargs))


@implements(compat.TO_COPY_OP)
def _to_copy(op: Any, x: Float8Tensor, *, dtype: Any = None, **kwargs: Any) -> Tensor:
    if dtype is not None and not (dtype.is_floating_point and dtype.itemsize > 1):
        raise unsupported(op, f" to {dtype}")
    q = quantized(x)
    amax = None if q.amax is None else q.amax.to(kwargs.get("device") or q.amax.device)
    return wrap(q.map(lambda part: op(part, **kwargs))._replace(amax=amax), dtype or x.dtype)


@implements(aten.copy_.default)
def _copy(op: Any, to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(to, Float8Tensor):
        raise unsupported(op, " as the destination")
    return to.copy_(high_precision(unwrap(source), to.dtype), non_blocking)


@implements(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [piece for piece in map(unwrap, tensors) if isinstance(piece, Quantized)]
    if len(pieces) < len(tensors):
        raise unsupported(op, " with a high-precision tensor")
    return wrap(blocks.cat(pieces, dim % tensors[0].ndim), tensors[0].dtype)


@implements(aten.constant_pad_nd.default)
def _pad(op: Any, x: Float8Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    if value != 0 or any(widths[::2]) or any(width < 0 for width in widths):
        raise unsupported(op, " other than with zeros at the end")
    q = quantized(x)
    for index, after in enumerate(widths[1::2]):
        q = blocks.pad(q, x.ndim - 1 - index, after)
    return wrap(q, x.dtype)


@implements(aten.zeros_like.default, aten.ones_like.default, aten.empty_like.default)
@implements(aten.new_empty_strided.default)
def _new_plain(op: Any, x: Float8Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
    return op(like(x), *args, dtype=dtype or x.dtype, **kwargs)  # type: ignore[no-any-return]


@implements(aten.new_zeros.default, aten.new_empty.default)
def _new(op: Any, x: Float8Tensor, shape: Sequence[int], **kwargs: Any) -> Tensor:
    # DTensor makes empty shards this way, and they must take part in gathers as float8.
    if len(shape) == x.ndim and 0 in shape:
        empty = quantized(x)
        for dim in (dim for dim, size in enumerate(shape) if size == 0):
            empty = blocks.narrow(empty, dim, 0, 0)
        if tuple(empty.shape) == tuple(shape):
            return wrap(empty, x.dtype)
    return _new_plain(op, x, shape, **kwargs)


# Collectives


@implements(compat.ALL_GATHER_OP)
def _all_gather(op: Any, x: Float8Tensor, ranks: int, group: str) -> Tensor:
    q = unwrap(x)
    assert isinstance(q, Quantized)
    return wrap(collectives.stack_ranks(q, ranks, group), x.dtype)


@implements(compat.WAIT_OP, *compat.WRAP_ASYNC_OPS)
def _wait(op: Any, x: Float8Tensor) -> Tensor:
    return _map(x, op)


@implements(compat.ALL_TO_ALL_OP)
def _all_to_all(op: Any, x: Float8Tensor, gather_dim: int, shard_dim: int, group: str) -> Tensor:
    q = unwrap(x)
    assert isinstance(q, Quantized)
    axis = group_axis(group)
    return wrap(collectives.reshard(q, gather_dim % x.ndim, shard_dim % x.ndim, axis), x.dtype)


# Arithmetic


@implements(aten.mm.default)
def _mm(op: Any, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(f"Shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied.")
    left, right = unwrap(a), unwrap(b)
    if isinstance(left, Quantized) and isinstance(right, Quantized):
        same_grid = left.offset[1] == right.offset[0] or None in (left.block[1], right.block[0])
        return kernels.scaled_mm(left, right.t(), a.dtype, bias=bias, emulate=not same_grid)
    # As in backward, when the gradient has not been through `grad_to_float8`.
    out = high_precision(left, a.dtype) @ high_precision(right, a.dtype)
    return out if bias is None else out + bias


@implements(aten.addmm.default)
def _addmm(op: Any, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    bias = high_precision(unwrap(bias), a.dtype)
    if beta == 1 and alpha == 1 and bias.shape == b.shape[1:]:
        return _mm(op, a, b, bias)
    out = _mm(op, a, b) * alpha
    return out if beta == 0 else out + beta * bias  # type: ignore[no-any-return]


@implements(aten.bmm.default)
def _bmm(op: Any, a: Tensor, b: Tensor) -> Tensor:
    products = [_mm(op, left, right) for left, right in zip(a.unbind(), b.unbind(), strict=True)]
    return torch.stack(products) if products else a.new_zeros(0, a.shape[1], b.shape[2])


@implements(aten.sum.dim_IntList)
def _sum(op: Any, x: Float8Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The gradient of `addmm`'s bias.
    return op(high_precision(unwrap(x), x.dtype), *args, **kwargs)  # type: ignore[no-any-return]
