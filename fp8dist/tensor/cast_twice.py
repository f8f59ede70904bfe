"""A layer's gathered input in four bits, with the cast that its backward needs beside it."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.packing import E2M1, Packing
from fp8dist.kernels.quantized import NVFP4_BLOCK
from fp8dist.tensor.float8_tensor import Float8Tensor, quantized

aten = torch.ops.aten
_PARTS = ("_second_data", "_second_scale", "_second_outer")
_KEEP_THE_ROWS = (
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
    aten.view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    *compat.RESHAPE_OPS,
    compat.TO_COPY_OP,
)


class CastTwice(Float8Tensor):
    """Its values are those of the first cast. The second has blocks along its flattened tokens.

    An op that changes which tokens there are, or their order, gives a plain Float8Tensor.
    """

    _rotated: bool

    def __new__(cls, rotated: bool, *args: Any) -> "CastTwice":
        return super().__new__(cls, *args[len(_PARTS) :])  # type: ignore[return-value]

    def __init__(self, rotated: bool, *args: Any) -> None:
        self._second_data, self._second_scale, self._second_outer, *first = args
        self._rotated = rotated
        self._hold(first[1:])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names, layout = super().__tensor_flatten__()
        return [*names, *_PARTS], (self._rotated, *layout)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], layout: tuple[Any, ...], *_: Any
    ) -> "CastTwice":
        first = Float8Tensor.__tensor_unflatten__(inner, layout[1:])
        parts = [inner[name] for name in _PARTS]
        return cls(layout[0], *parts, first.dtype, *quantized(first).fields)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op not in _KEEP_THE_ROWS or result is NotImplemented:
            return result
        parts = [getattr(args[0], name).to(result.device) for name in _PARTS]
        return cls(args[0]._rotated, *parts, result.dtype, *quantized(result).fields)


def wrap_both(first: Quantized, second: Quantized, rotated: bool, dtype: torch.dtype) -> CastTwice:
    return CastTwice(rotated, *second.parts, dtype, *first.fields)


def second_cast(x: Tensor, wanted: Target) -> Quantized | None:
    """The one that a local tensor has brought along, if it can serve as `wanted`."""
    if not isinstance(x, CastTwice):
        return None
    if wanted.format.dtype != E2M1 or wanted.format.rotated != x._rotated:
        return None
    data, scale, outer = x._second_data, x._second_scale, x._second_outer
    packing = Packing(0, 0 if x._rotated else math.prod(x.shape[:-1]) % 2)
    return Quantized(data, scale, (NVFP4_BLOCK, 1), (0, 0), outer=outer, packing=packing)
