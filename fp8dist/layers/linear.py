"""The layers that multiply by one matrix."""

from typing import Any

from torch import Tensor, nn

from fp8dist import compat
from fp8dist.config import Float8LinearConfig, Recipe, load_recipe
from fp8dist.layers import layout, matmul, prepare
from fp8dist.layers.base import Float8Layer, convert_layer, expose_histories
from fp8dist.runtime import ModuleState


class Float8Linear(Float8Layer, nn.Linear):
    """An `nn.Linear` whose three matmuls run in float8. Its parameters stay in high precision."""

    _replaces_forward = False

    def __init__(self, *args: Any, config: Recipe | None = None, **kwargs: Any) -> None:
        """Takes the arguments of `nn.Linear`, and a recipe."""
        super().__init__(*args, **kwargs)
        self._set_recipe(load_recipe(config or Float8LinearConfig()))

    @classmethod
    def from_float(cls, mod: nn.Linear, config: Recipe | None = None) -> "Float8Linear":
        """A new layer with the very parameters of `mod`, which is left as it is."""
        has_bias = mod.bias is not None
        layer = nn.Linear(mod.in_features, mod.out_features, has_bias, device="meta")
        layer.weight, layer.bias = mod.weight, mod.bias
        convert_layer(layer, Float8Linear, load_recipe(config or Float8LinearConfig()))
        return layer.train(mod.training)  # type: ignore[return-value]

    @property
    def config(self) -> Float8LinearConfig:
        """The layer's recipe. To change it, convert the layer again."""
        return self._float8.weights["weight"].config

    def forward(self, input: Tensor) -> Tensor:
        return _linear(self, self._float8, input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_recipe()}"

    def _stored_weights(self) -> dict[str, bool]:
        return {"weight": False}


class Float8Conv1D(Float8Layer):
    """transformers' `Conv1D`, as in GPT-2: a linear layer whose weight is stored as (in, out)."""

    weight: nn.Parameter
    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return _linear(self, self._float8, x, self.weight, self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._describe_recipe()})"

    def _stored_weights(self) -> dict[str, bool]:
        return {"weight": True}

    config = Float8Linear.config


expose_histories(Float8Linear, "weight")
expose_histories(Float8Conv1D, "weight")


def _linear(
    layer: Float8Layer, state: ModuleState, input: Tensor, parameter: Tensor, bias: Tensor | None
) -> Tensor:
    weight_state = state.weights["weight"]
    weight = parameter.t() if weight_state.transposed else parameter
    zero = None
    if compat.is_exporting():
        input, weight, bias, zero = prepare.for_export(input, weight, bias)
    dtype = prepare.output_dtype(input, weight)
    local = layout.to_local(input, weight, bias, state.scatter_dim)
    if local.x.ndim == 0 or local.x.shape[-1] != local.weight.shape[1]:
        raise RuntimeError(
            f"An input of shape {tuple(input.shape)} cannot be multiplied by a weight of "
            f"shape {tuple(weight.shape)}: its last dim must be {weight.shape[1]}."
        )
    spec = prepare.spec(layer, state, weight_state, parameter, local, dtype)
    known = None
    if spec.cache is not None:
        axes, history = (spec.tokens.axes, spec.ins.axes), weight_state.histories.get("input")
        known = spec.cache.of(input, local.x, axes, input, history)
    y = matmul.matmul(local.x, local.weight, local.bias, spec, known)
    return layout.from_local(y if zero is None else y - zero, local, input, weight)
