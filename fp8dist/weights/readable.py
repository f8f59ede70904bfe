"""What the weights that a layer holds in float8 have in common."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.tensor.float8_tensor import OPS, Float8Tensor, high_precision, unwrap


class ReadableWeight(Float8Tensor):
    """A Float8Tensor that any op may read, since models treat a weight as an ordinary tensor.

    Views stay in float8, every other op gets the dequantized values, and a write is refused.
    Autograd works above this level, so gradients reach the weight as they would a plain one.
    """

    @property
    def format_name(self) -> str:
        return "float8" if self._outer is None and self._packing is None else "nvfp4"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not cls._can_meet(types):
            return NotImplemented
        kwargs = kwargs or {}
        if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares the version counter of its base, and an inference tensor has none.
            with torch.inference_mode(False), torch.no_grad():
                return cls.__torch_dispatch__(op, types, args, kwargs)
        if (result := cls._without_reading(op, args, kwargs)) is not NotImplemented:
            return result
        # Under inference mode, composite ops arrive whole, and some of them are views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for written in compat.written_tensors(op, args, kwargs):
            if isinstance(written, ReadableWeight):
                raise written._cannot_change(op)
        args, kwargs = compat.tree_map(values_of, (args, kwargs))
        return op(*args, **kwargs)

    @classmethod
    def _without_reading(cls, op: Any, args: Any, kwargs: Any) -> Any:
        """The result of an op that needs no values, or `NotImplemented`."""
        return args[0]._in_float8(op, args, kwargs) if op.is_view and op in OPS else NotImplemented

    def _in_float8(self, op: Any, args: Any, kwargs: Any) -> Any:
        with contextlib.suppress(RuntimeError):  # what would break blocks up is a read
            results = OPS[op](op, *args, **kwargs)
            return compat.tree_map(lambda result: self._derive(result, op), results)
        return NotImplemented

    def _derive(self, result: Float8Tensor, op: Any) -> "ReadableWeight":
        """What `op` has made of this weight's bytes, as a weight of the same kind."""
        raise NotImplementedError

    def _cannot_change(self, how: object) -> RuntimeError:
        raise NotImplementedError

    def _replace_data(self, new: Tensor) -> None:
        raise self._cannot_change("Assigning to .data")

    def _read(self) -> Tensor:
        return high_precision(unwrap(self), self.dtype)


def values_of(argument: Any) -> Any:
    """An op's argument in high precision."""
    if isinstance(argument, ReadableWeight):
        return argument._read()
    if isinstance(argument, Float8Tensor):
        return high_precision(unwrap(argument), argument.dtype)
    return argument
