"""The experts of a mixture, whose weights are stacks of matrices."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from fp8dist import compat
from fp8dist.config import HIGH_PRECISION
from fp8dist.kernels.combine import combine, combine_backward
from fp8dist.kernels.rows import TILE
from fp8dist.layers import fused, low_rank, matmul, prepare
from fp8dist.layers.base import Float8Layer, convert_layer, expose_histories
from fp8dist.layers.layout import Local
from fp8dist.layers.modes import Later, refuse_double_backward, saving_first
from fp8dist.layers.routing import Order, Route, find_route
from fp8dist.layers.spec import Routing
from fp8dist.runtime.model import ensure_state
from fp8dist.scaling.spans import Span
from fp8dist.tensor.casts import is_float8

STACKED_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class Float8Experts(Float8Layer):
    """A module with transformers' experts interface, whose matmuls are grouped float8 matmuls.

    Each expert gives what a `Float8Linear` gives on that expert's tokens.
    """

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    down_proj: nn.Parameter
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]
    lora_scale: float | None = None
    """Set if each stack has an adapter, in the parameters that `low_rank.FACTORS` names."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes (tokens, width), and each token's (tokens, k) experts and their weights."""
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        shape = x.shape[0], top_k_index.shape[-1]
        choices, weights = top_k_index.reshape(shape), top_k_weights.reshape(shape)
        count = self.down_proj.shape[0]
        choices = torch.where(choices < 0, count, choices)  # -1 also marks a dropped choice
        has_norm = getattr(self, "has_post_expert_norm", False)
        order = Order.CHOICES if self.has_bias or has_norm else Order.MESSAGE
        y, rows = self._run_experts(x, choices, order)
        if order is Order.CHOICES:
            # Here, and not at the experts, so that no gradient of theirs has been through a cast.
            experts, weights = choices.reshape(-1).clamp_max(count - 1), weights * (choices < count)
            if self.has_bias:
                y = y + self._local("down_proj_bias", whole=True).to(y.dtype)[experts]
            if has_norm:
                y = self._apply_post_expert_norm(y, experts)
        result = (*hidden_states.shape[:-1], y.shape[1])
        return saving_first(_Combine, y, rows.view(shape), weights, result, x.dtype)

    def extra_repr(self) -> str:
        return f"{self.down_proj.shape[0]} experts, {self._describe_recipe()}"

    def _stored_weights(self) -> dict[str, bool]:
        first = "gate_up_proj" if self.has_gate else "up_proj"
        return {first: self.is_transposed, "down_proj": self.is_transposed}

    def _run_experts(self, x: Tensor, choices: Tensor, order: Order) -> tuple[Tensor, Tensor]:
        """The outputs of the chosen experts in `order`, and the row of each choice."""
        if self._float8.expert_axis is not None and torch.compiler.is_compiling():
            return _run_experts_eagerly(self, x, choices, order)  # the sizes of its messages vary
        x = x.dequantize() if is_float8(x) else x
        first, second = self._float8.weights
        route = find_route(choices, self.down_proj.shape[0], self._float8.expert_axis)
        hidden = self._multiply(first, x, route, Order.TOKENS, Order.GROUPS)
        if self.has_bias:
            bias = F.pad(self._local(f"{first}_bias").to(hidden.dtype), (0, 0, 0, 1))
            by_tile = bias[route.groups.owners, None]  # with zeros past the last group
            hidden = (hidden.unflatten(0, (-1, TILE)) + by_tile).flatten(0, 1)
        y = self._multiply(second, self._activate(hidden), route, Order.GROUPS, order)
        return y, route.rows_of_choices(order)

    def _activate(self, hidden: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(hidden)
        gated = fused.gate_of_experts(self, hidden)
        return self._apply_gate(hidden) if gated is None else gated

    def _multiply(
        self, name: str, x: Tensor, route: Route, inputs: Order, outputs: Order
    ) -> Tensor:
        if self.lora_scale is None:
            return self._by_stack(name, x, route, inputs, outputs)
        rows = low_rank.moved(x, route, inputs, Order.GROUPS)  # once, for both readers
        y = self._by_stack(name, rows, route, Order.GROUPS, Order.GROUPS)
        a, b = [self._local(name + factor) for factor in low_rank.FACTORS]
        y = y + low_rank.product(rows.to(y.dtype), a, b, self.lora_scale, route.groups)
        return low_rank.moved(y, route, Order.GROUPS, outputs)

    def _by_stack(
        self, name: str, x: Tensor, route: Route, inputs: Order, outputs: Order
    ) -> Tensor:
        state, weight = self._float8.weights[name], self._local(name)
        weight = weight.mT if state.transposed else weight
        zero = None
        if compat.is_exporting():
            x, weight, _, zero = prepare.for_export(x, weight, None)
        if x.shape[1] != weight.shape[2]:
            raise RuntimeError(
                f"{name} takes rows that are {weight.shape[2]} wide, not {x.shape[1]}."
            )
        axis = self._float8.expert_axis
        local = Local(x, weight, None, experts=Span(route.total, () if axis is None else (axis,)))
        dtype, routing = prepare.output_dtype(x, weight), Routing(route, inputs, outputs)
        spec = prepare.spec(self, self._float8, state, getattr(self, name), local, dtype, routing)
        y = matmul.matmul(x, weight, None, spec, None)
        return y if zero is None else y - zero

    def _local(self, name: str, *, whole: bool = False) -> Tensor:
        """This rank's experts of a stacked parameter, or with `whole` all of them."""
        parameter: Tensor = getattr(self, name)
        if not isinstance(parameter, DTensor):
            return parameter
        factor = self._float8.expert_gradient_factor
        if factor is None:
            raise TypeError(
                f"{name} of a float8 expert module is a DTensor. Split experts with "
                "Float8ExpertParallel, and under FSDP call them through the sharded module."
            )
        local = (
            parameter.full_tensor(grad_placements=[Partial()]) if whole else parameter.to_local()
        )
        return local if factor == 1 else _ScaleGradient.apply(local, factor)


_run_experts_eagerly = compat.never_compiled(Float8Experts._run_experts)
expose_histories(Float8Experts, *STACKED_WEIGHTS)


class Float8Llama4Experts(Float8Experts):
    """Llama 4's experts. Each gets a row for every token, which is zero unless it was chosen."""

    has_gate, has_bias, is_transposed = True, False, True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.down_proj.shape[0]
        experts = torch.arange(count, device=x.device).repeat_interleave(x.shape[0] // count)
        # A row of zeros gives zeros and no gradient, so it is neither sent nor multiplied.
        choices = torch.where((x != 0).any(1), experts, count)[:, None]
        return self._run_experts(x, choices, Order.CHOICES)[0]

    def _apply_gate(self, hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, dim=-1)
        return up * self.act_fn(gate)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        rows: Tensor,
        weights: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        later: Later | None,
    ) -> Tensor:
        ctx.save_for_backward(y if ctx.needs_input_grad[2] else None, rows, weights)
        ctx.shape, ctx.dtype = y.shape, y.dtype

        def result() -> Tensor:
            # No view: a model may add to it in place, which would drop FSDP's hook.
            return compat.reshape_new(combine(y, rows, weights, dtype), shape)

        return result() if later is None else later(result, shape, dtype, y.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("float8 experts", "Convert the model without experts=True.")
        y, rows, weights = ctx.saved_tensors
        if y is None:  # only the weights' gradient reads it
            y = grad.new_zeros((), dtype=ctx.dtype).expand(ctx.shape)
        grads = combine_backward(grad.reshape(rows.shape[0], y.shape[1]), y, rows, weights)
        return grads[0], None, grads[1], None, None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.mul_(ctx.factor), None  # in place, since the layer has just made it


def experts_kind(module: nn.Module) -> type[Float8Experts] | None:
    """The float8 class that would serve `module`, if it holds experts of a form that we know."""
    if any(base.__name__ == "Llama4TextExperts" for base in type(module).__mro__):
        return Float8Llama4Experts
    declares = all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))
    return Float8Experts if declares and hasattr(module, "down_proj") else None


def run_in_high_precision(experts: nn.Module) -> None:
    """Gives experts that a conversion left out our forward, with no casts."""
    kind, state = experts_kind(experts), ensure_state(experts)
    assert kind is not None
    reason = state.left_out
    convert_layer(experts, kind, HIGH_PRECISION)
    state.left_out = reason


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By name, whether they are converted or not."""
    return {name: module for name, module in model.named_modules() if experts_kind(module)}


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The weights, biases and adapters of an expert module, with one entry for each expert."""
    endings = ("", "_bias", *low_rank.FACTORS)
    names = [name + ending for name in STACKED_WEIGHTS for ending in endings]
    return {name: p for name in names if (p := compat.parameter(module, name)) is not None}


def count_experts(module: nn.Module) -> int:
    return len(stacked_parameters(module).get("down_proj", ()))


def routers_beside(experts: nn.Module, parent: nn.Module) -> list[nn.Linear]:
    """The linear layers of `parent` that choose among `experts`, or weigh a shared expert."""
    count = count_experts(experts)
    return [
        layer
        for name, layer in parent.named_modules()
        if isinstance(layer, nn.Linear)
        and ("router" in name or name.partition(".")[0].endswith("gate"))
        and ("router" in name or layer.out_features in (1, count))
    ]
