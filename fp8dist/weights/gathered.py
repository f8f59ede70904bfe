"""The tensor that stands in a layer for a weight that FSDP has gathered in float8."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Quantized
from fp8dist.tensor.float8_tensor import OPS, Float8Tensor, high_precision, parts, unwrap
from fp8dist.weights.state import WeightState

aten = torch.ops.aten
_READ_ONLY_THE_SHAPE = (
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_zeros.default,
)


class GatheredWeight(Float8Tensor):
    """A Float8Tensor that any op may read, since models treat a weight as an ordinary tensor.

    Views stay in float8. Every other op gets the dequantized values, and the first one warns.
    Autograd works above this level, so gradients reach the weight as they would a plain one.
    """

    _state: WeightState | None = None
    """Unknown in a graph. Were it part of the tensor there, each layer would be compiled anew."""

    @staticmethod
    def of(q: Quantized, dtype: torch.dtype, state: WeightState | None) -> "GatheredWeight":
        weight = GatheredWeight(q.data, q.scale, q.block, q.offset, q.straddles, q.amax, dtype)
        assert isinstance(weight, GatheredWeight)
        weight._state = state
        return weight

    def update(self, *, scale: Tensor | None, amax: Tensor | None) -> None:
        """Writes through `.data`, because autograd has saved both and expects them unchanged."""
        if scale is not None:
            self._scale.data.copy_(scale)
        if self._amax is not None and amax is not None:
            self._amax.data.copy_(amax)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *layout: Any) -> "GatheredWeight":
        tensor = Float8Tensor.__tensor_unflatten__(inner, *layout)
        return GatheredWeight.of(parts(tensor), tensor.dtype, None)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not cls._can_meet(types):
            return NotImplemented
        kwargs = kwargs or {}
        if op in _READ_ONLY_THE_SHAPE:
            return op(args[0]._data, *args[1:], **{**kwargs, "dtype": _dtype(args[0], kwargs)})
        if op.is_view and op in OPS:
            with contextlib.suppress(RuntimeError):  # a view that would break blocks up is a read
                return compat.tree_map(args[0]._same_weight, OPS[op](op, *args, **kwargs))
        for written in compat.written_tensors(op, args, kwargs):
            if isinstance(written, GatheredWeight):
                raise RuntimeError(
                    f"{op} would change a copy of {written._describe()}, which FSDP has gathered "
                    "in float8 and will discard. Call reshard() on its FSDP module first."
                )
        args, kwargs = compat.tree_map(_values, (args, kwargs))
        return op(*args, **kwargs)

    def _same_weight(self, view: Float8Tensor) -> "GatheredWeight":
        return GatheredWeight.of(parts(view), view.dtype, self._state)

    def _describe(self) -> str:
        name = self._state.name if self._state else ""
        return f"the weight of '{name}'" if name else f"a weight of shape {tuple(self.shape)}"

    def _warn(self) -> None:
        given = self._state.warnings if self._state else set()
        if "read" not in given:
            given.add("read")
            warnings.warn(
                f"Code outside the layer reads {self._describe()}, which FSDP has gathered in "
                "float8, so it gets rounded values. To keep them exact, leave the layer out with "
                "module_filter_fn (float8.skip in a job). Between steps, call reshard() first.",
                stacklevel=2,
            )


def _dtype(weight: Tensor, kwargs: dict[str, Any]) -> torch.dtype:
    return kwargs.get("dtype") or weight.dtype


def _values(argument: Any) -> Any:
    if isinstance(argument, GatheredWeight):
        argument._warn()
    if isinstance(argument, Float8Tensor):
        return high_precision(unwrap(argument), argument.dtype)
    return argument
