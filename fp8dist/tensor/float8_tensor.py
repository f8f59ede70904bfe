"""The tensor subclass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.config import DTYPE_NAMES
from fp8dist.kernels import Operand, Quantized
from fp8dist.kernels.packing import Packing

OPS: dict[object, Callable[..., Any]] = {}
"""The ATen ops that a Float8Tensor supports. Each takes the op, then its arguments."""

# A Float8Tensor has `Quantized.fields` as its attributes.
_FIELDS = tuple(f"_{name}" for name in Quantized._fields if name != "swizzled")


class Float8Tensor(Tensor):
    """Float8 bytes and their scales, standing in for a high-precision tensor.

    `dtype` is the precision that it stands for: that of `dequantize()`, of its matmuls and of its
    gradient. Views, copies, gathers and matmuls work. Other ops raise, so that nothing leaves
    float8 unnoticed. Make one with `to_float8`.
    """

    _data: Tensor
    _scale: Tensor
    _outer: Tensor | None = None  # which earlier pickles lack
    _packing: Packing | None = None

    __torch_function__ = compat.no_torch_function

    def __new__(cls, dtype: torch.dtype, data: Tensor, *others: Any) -> "Float8Tensor":
        is_packed = others[-1] is not None
        return compat.wrapper_subclass(cls, Quantized(data, *others) if is_packed else data, dtype)

    def __init__(self, dtype: torch.dtype, *fields: Any) -> None:
        self._hold(fields)

    def _hold(self, fields: Sequence[Any]) -> None:
        for at, name in enumerate(_FIELDS):
            setattr(self, name, fields[at])

    def dequantize(self) -> Tensor:
        """The values in high precision. The gradient passes straight through."""
        return _Dequantize.apply(self)  # type: ignore[no-any-return]

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        self._replace_data(new)  # PyTorch's own would leave the bytes as they are

    def _replace_data(self, new: Tensor) -> None:
        raise unsupported("an assignment to .data")

    def __repr__(self) -> str:  # type: ignore[override]
        name = "e2m1" if self._packing else DTYPE_NAMES[self._data.dtype]
        return (
            f"Float8Tensor({name}, shape={tuple(self.shape)}, "
            f"block={quantized(self).block}, dtype={self.dtype})"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _FIELDS if isinstance(getattr(self, name), Tensor)]
        others = [None if name in names else getattr(self, name) for name in _FIELDS]
        return names, (self.dtype, *others)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], layout: tuple[Any, ...], *_: Any
    ) -> "Float8Tensor":
        dtype, *others = layout
        return cls(dtype, *[inner.get(name, others[at]) for at, name in enumerate(_FIELDS)])

    # The compiler assumes that a gradient has the type of its tensor. Ours are high precision.

    def __coerce_tangent_metadata__(self) -> Tensor:
        return compat.as_plain_tangent(torch.empty_like(like(self), dtype=self.dtype))

    def __coerce_same_metadata_as_tangent__(self, layout: Any, kind: Any = None) -> Tensor | None:
        return high_precision(unwrap(self), self.dtype) if kind is Tensor else None

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        # Inside a DTensor, the compiler takes the coerced tangent only if this gave a new object.
        result = super().contiguous(memory_format=memory_format)
        return result.view_as(result) if isinstance(self._data, compat.TRACING_TENSORS) else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not cls._can_meet(types):
            return NotImplemented
        if op in OPS:
            return OPS[op](op, *args, **(kwargs or {}))
        # Under inference mode, composite ops such as `linear` arrive whole.
        if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        raise unsupported(op)

    @classmethod
    def _can_meet(cls, types: tuple[type, ...]) -> bool:
        """Whether to handle an op on these types, or leave it to one of them."""
        known = (compat.AsyncCollectiveTensor, *compat.TRACING_TENSORS)
        return all(issubclass(cls, kind) or issubclass(kind, known) for kind in types)


def unsupported(op: object, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"Float8Tensor does not support {op}{detail}. Call dequantize() on it first. If a "
        "module's input is read by more than its linear layers, prepare it with PyTorch's "
        "PrepareModuleInput, not with PrepareFloat8ModuleInput."
    )


def wrap(q: Quantized, dtype: torch.dtype) -> Float8Tensor:
    return Float8Tensor(dtype, *q.fields)


def quantized(tensor: Float8Tensor) -> Quantized:
    """What a Float8Tensor holds, whether or not its collective has finished."""
    return Quantized(*[getattr(tensor, name) for name in _FIELDS])


def like(tensor: Float8Tensor) -> Tensor:
    """A plain tensor of its shape and device, for ops that read no values."""
    data = tensor._data
    return data if tensor._packing is None else data.new_empty(()).expand(tensor.shape)


def unwrap(tensor: Tensor) -> Operand:
    """A local tensor as the kernels take it, once every collective that writes it has finished.

    Kernels read raw memory, so nothing would wait for them implicitly.
    """
    tensor = compat.wait(tensor)
    return quantized(tensor).map(compat.wait) if isinstance(tensor, Float8Tensor) else tensor


def high_precision(operand: Operand, dtype: torch.dtype) -> Tensor:
    if isinstance(operand, Quantized):
        return kernels.decode(operand, dtype)
    return compat.as_dtype(operand, dtype)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return high_precision(unwrap(tensor), tensor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
