"""The differentiable casts, for plain tensors and DTensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fp8dist import compat
from fp8dist.config import CastConfig, ScalingType, cast_format
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.packing import E2M1
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.spans import UNSPLIT, MeshAxis, Span, Spans, matrix_spans, mesh_axis, spans_of
from fp8dist.tensor import blocks
from fp8dist.tensor.cast_and_gather import cast_local, start_cast_and_gather
from fp8dist.tensor.cast_twice import wrap_both
from fp8dist.tensor.float8_tensor import Float8Tensor, wrap

with compat.plain_tensors():
    _ONE = torch.ones((), device="cpu")
    _ANY_FLOAT8_TENSOR = wrap(Quantized(_ONE.to(torch.float8_e4m3fn), _ONE, (), ()), torch.float32)


def to_float8(tensor: Tensor, cast: CastConfig = CastConfig()) -> Tensor:  # noqa: B008
    """Casts to a `Float8Tensor`, or to a `DTensor(Float8Tensor)` with one device's scales.

    Blocks run along the last dim. The gradient passes straight through, and so does a tensor that
    is float8 already.
    """
    target = _target(tensor, cast, "e4m3")
    if target is None or is_float8(tensor):
        return tensor
    return _Cast.apply(summed(tensor), (target,), (), None, None)  # type: ignore[no-any-return]


def grad_to_float8(tensor: Tensor, cast: CastConfig = CastConfig()) -> Tensor:  # noqa: B008
    """Returns `tensor`, and casts its gradient as `to_float8` would. The default dtype is e5m2."""
    target = _target(tensor, cast, "e5m2")
    if torch.compiler.is_dynamo_compiling() and not compat.is_exporting():
        # A graph can return a subclass as a gradient only if its forward takes or returns one.
        _ANY_FLOAT8_TENSOR.detach()
    return tensor if target is None else _CastGradient.apply(tensor, target)


def cast_and_redistribute(
    tensor: DTensor,
    targets: tuple[Target, ...],
    batch_axes: tuple[MeshAxis, ...],
    placement: Placement,
    known: KnownCasts | None,
) -> DTensor:
    """Casts a DTensor on a 1-D mesh, before a gather and after any other move.

    Only a gather takes a second target.
    """
    (current,) = tensor.placements
    if isinstance(current, Shard) and placement.is_replicate():
        return _Cast.apply(tensor, targets, batch_axes, current.dim, known)  # type: ignore[no-any-return]
    if current != placement:
        tensor, known = tensor.redistribute(placements=(placement,)), None
    if placement.is_partial():
        return tensor
    return _Cast.apply(tensor, targets, batch_axes, None, known)  # type: ignore[no-any-return]


def is_float8(tensor: Tensor) -> bool:
    """Whether there is a Float8Tensor inside any wrappers."""
    tensor = compat.local_tensor(tensor)
    if isinstance(tensor, compat.AsyncCollectiveTensor):
        tensor = tensor.elem
    return isinstance(tensor, Float8Tensor)


def summed(tensor: Tensor) -> Tensor:
    """Reduces a partial DTensor: the cast of a sum is not the sum of the casts."""
    if not isinstance(tensor, DTensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    return tensor.redistribute(placements=_without_partial(tensor.placements))


def _without_partial(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def _target(tensor: Tensor, cast: CastConfig, dtype: str) -> Target | None:
    if cast.scaling_type is ScalingType.DISABLED:
        return None
    if cast.scaling_type is ScalingType.DELAYED:
        raise ValueError(
            "Delayed scaling needs the amax history of a Float8Linear. "
            "Give this cast the scaling_type DYNAMIC or STATIC."
        )
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        raise TypeError(f"Expected a floating-point tensor of 16 bits or more, not {tensor.dtype}.")
    format = cast_format(cast, 1, dtype)
    if format.dtype == E2M1:
        raise ValueError(
            "Only layers cast to NVFP4, since few ops can take values that share a byte. Convert "
            "the layer with the recipe 'nvfp4', or give this cast a float8 granularity."
        )
    if tensor.ndim != 2 and format.block[0] not in (1, None):
        raise ValueError(
            f"{cast.scaling_granularity.name} tiles a matrix, but the tensor has the shape "
            f"{tuple(tensor.shape)}. Flatten it to two dims first."
        )
    return Target(format)


def _cast(
    tensor: Tensor,
    targets: tuple[Target, ...],
    batch_axes: tuple[MeshAxis, ...] = (),
    gather_dim: int | None = None,
    known: KnownCasts | None = None,
) -> Tensor:
    format = targets[0].format
    if not isinstance(tensor, DTensor):
        return wrap(cast_local(compat.wait(tensor), targets, UNSPLIT)[0], tensor.dtype)
    mesh, placements = tensor.device_mesh, tensor.placements
    rows, columns = matrix_spans(mesh, placements, tensor.shape)
    if batch_axes and (format.outer_block or format.block)[0] is None:
        rows = Span(None, rows.axes + batch_axes)
    local, spans = compat.wait(tensor.to_local()), (rows, columns)
    if gather_dim is not None and mesh.size() > 1:
        whole = Span(tensor.shape[gather_dim], (mesh_axis(mesh, 0),))
        q, *second = start_cast_and_gather(local, targets, spans, gather_dim, whole, known)()
    else:
        q, *second = cast_local(local, targets[:1], spans, known)
    if mesh.ndim > 1:
        q = _with_blocks_inside_shards(q, spans_of(tensor))
    result = wrap(q, tensor.dtype)
    if second:
        result = wrap_both(q, second[0], targets[1].format.rotated, tensor.dtype)
    placements = placements if gather_dim is None else (Replicate(),)
    return compat.wrap_local(result, mesh, placements, tensor.shape)


def _with_blocks_inside_shards(q: Quantized, spans: Spans) -> Quantized:
    """Refines blocks along a dim that several axes split, as each gather would have to.

    A gather sees only its own axis, so ranks would refine differently, and send unequal scales.
    """
    for dim, span in enumerate(spans):
        extent = q.block[dim]
        if extent is not None and len(span.axes) > 1 and span.splits(extent):
            q = blocks.refine(q, dim, math.gcd(extent, *map(int, span.chunks())))
    return q


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        targets: tuple[Target, ...],
        axes: tuple[MeshAxis, ...],
        gather_dim: int | None,
        known: KnownCasts | None,
    ) -> Tensor:
        ctx.gather_dim = gather_dim
        return _cast(tensor, targets, axes, gather_dim, known)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if ctx.gather_dim is not None:
            grad = grad.redistribute(placements=(Shard(ctx.gather_dim),), async_op=True)
        return grad, None, None, None, None


class _CastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Target) -> Tensor:
        ctx.target = target
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (grad if is_float8(grad) else _cast(summed(grad), (ctx.target,))), None


def dequantize_dtensor(tensor: DTensor) -> Tensor:
    """The values of a `DTensor(Float8Tensor)` in high precision, in the same layout."""
    if not is_float8(tensor):
        return Tensor.dequantize(tensor)
    local = Float8Tensor.dequantize(tensor.to_local())  # type: ignore[arg-type]
    return compat.wrap_local(local, tensor.device_mesh, tensor.placements, tensor.shape)
