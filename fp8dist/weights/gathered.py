"""The tensor that stands in a layer for a weight that FSDP has gathered in float8."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fp8dist.kernels import Quantized
from fp8dist.tensor.float8_tensor import Float8Tensor, like, quantized
from fp8dist.weights.readable import ReadableWeight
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


class GatheredWeight(ReadableWeight):
    """The first read of its values warns, since they are rounded."""

    _amax: Tensor | None
    _state: WeightState | None = None
    """Unknown in a graph. Were it part of the tensor there, each layer would be compiled anew."""
    source_of_scales: object = None
    """That of its last gather. Backward's gather has the same, and need not copy them again."""

    @staticmethod
    def of(q: Quantized, dtype: torch.dtype, state: WeightState | None) -> "GatheredWeight":
        weight = GatheredWeight(dtype, *q.fields)
        weight._state = state
        return weight

    def update(self, scale: Tensor | None, amax: Tensor | None, outer: Tensor | None) -> None:
        """Writes through `.data`, because autograd has saved these and expects them unchanged."""
        if self._outer is not None and outer is not None:
            self._outer.data.copy_(outer)
        if scale is not None:
            self._scale.data.copy_(scale)
        if self._amax is not None and amax is not None:
            self._amax.data.copy_(amax)

    @classmethod
    def _without_reading(cls, op: Any, args: Any, kwargs: Any) -> Any:
        if op in _READ_ONLY_THE_SHAPE:
            dtype = kwargs.get("dtype") or args[0].dtype
            return op(like(args[0]), *args[1:], **{**kwargs, "dtype": dtype})
        return super()._without_reading(op, args, kwargs)

    def _derive(self, result: Float8Tensor, op: Any) -> "GatheredWeight":
        return GatheredWeight.of(quantized(result), result.dtype, self._state)

    def _cannot_change(self, how: object) -> RuntimeError:
        return RuntimeError(
            f"{how} would change a copy of {self._describe()}, which FSDP has gathered in "
            f"{self.format_name} and will discard. Call reshard() on its FSDP module first."
        )

    def _read(self) -> Tensor:
        state = self._state
        # The shards of a weight that is frozen in four bits hold no more than this.
        is_rounded = self._outer is None or (state is not None and state.frozen_as is None)
        if is_rounded and (state is None or state.is_first_warning("read")):
            warnings.warn(
                f"Code outside the layer reads {self._describe()}, which FSDP has gathered in "
                f"{self.format_name}, so it gets rounded values. To keep them exact, leave the "
                "layer out with module_filter_fn (float8.skip in a job). Between steps, call "
                "reshard() first.",
                stacklevel=2,
            )
        return super()._read()

    def _describe(self) -> str:
        name = self._state.name if self._state else ""
        return f"the weight of '{name}'" if name else f"a weight of shape {tuple(self.shape)}"
