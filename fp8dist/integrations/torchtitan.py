"""Float8 for the models of torchtitan 0.3."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torchtitan.models.common.attention import GQAttention
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.models.common.moe import GroupedExperts

from fp8dist.config import Float8LinearConfig, Recipe, load_recipe
from fp8dist.convert import convert_to_float8_training, leave_out, recipes_for
from fp8dist.layers import Float8Experts, Float8Linear
from fp8dist.layers.base import convert_layer
from fp8dist.layers.routing import Order, find_route
from fp8dist.names import linears
from fp8dist.parallel_styles import Float8RowwiseParallel, PrepareFloat8ModuleInput

__all__ = ["with_float8"]


def with_float8(
    model_spec: Any,
    config: Recipe = "rowwise",
    *,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Any:
    """A copy of a `ModelSpec` whose model trains in float8, and gathers its weights so.

    The linear layers and the experts of the blocks are converted. The head and the routers stay in
    high precision. Under sequence parallelism, activations are gathered in float8 too.

    Args:
        module_filter_fn: gets each of those modules and its name, and says whether to convert it.
    """
    recipe = dataclasses.replace(load_recipe(config), enable_fsdp_float8_all_gather=True)

    def is_wanted(module: nn.Module, name: str) -> bool:
        in_block = name.startswith("layers.") and "router" not in name.split(".")
        return in_block and (module_filter_fn is None or module_filter_fn(module, name))

    def parallelize(model: nn.Module, *, parallel_dims: Any, parallelism: Any, **rest: Any) -> Any:
        if parallelism.spmd_backend != "partial_dtensor":
            raise ValueError(
                "Float8 layers learn from DTensors how their weights are split. Set "
                "parallelism.spmd_backend to 'partial_dtensor'."
            )
        modules = dict(model.named_modules())
        experts = [name for name, m in modules.items() if type(m).forward is GroupedExperts.forward]
        # A pipeline hands over one stage at a time, so this stands in for the other blocks.
        names = [*linears(model), *experts]
        within = {name.split(".", 2)[2] for name in names if name.startswith("layers.")}
        others = [f"layers.{at}.{n}" for at in range(len(model_spec.model.layers)) for n in within]
        recipes = recipes_for([*dict.fromkeys(names + others)], recipe)
        for name in experts:
            own = recipes[name]
            if isinstance(own, Float8LinearConfig) and is_wanted(modules[name], name):
                _convert_experts(modules[name], own, parallel_dims)
        left_out = {name: why for name in names if isinstance(why := recipes[name], str)}
        convert_to_float8_training(
            model,
            config=dataclasses.replace(recipe, high_precision_tail=0),
            module_filter_fn=lambda module, name: name not in left_out and is_wanted(module, name),
        )
        for name, why in left_out.items():
            leave_out(modules[name], why)
        if parallel_dims.tp_enabled and parallelism.enable_sequence_parallel:
            for block in model.get_submodule("layers").children():
                _gather_in_float8(block, parallel_dims.get_mesh("tp"))
        options = {"parallel_dims": parallel_dims, "parallelism": parallelism, **rest}
        return model_spec.parallelize_fn(model, **options)

    return dataclasses.replace(model_spec, parallelize_fn=parallelize)


def _gather_in_float8(block: nn.Module, mesh: DeviceMesh) -> None:
    """Puts our styles where torchtitan's own sharding would gather in high precision."""
    branch: Any
    for branch in block.children():
        if type(branch) is GQAttention:
            reader, last = branch.qkv_linear, branch.wo
        elif type(branch) is FeedForward:
            reader, last = branch, branch.w2
        else:
            continue
        if all(isinstance(m, Float8Linear) for m in branch.modules() if isinstance(m, nn.Linear)):
            branch._sharding_config = last._sharding_config = None
            gather = PrepareFloat8ModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate()
            )
            scatter = Float8RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
            parallelize_module(last, mesh, scatter)
            parallelize_module(reader, mesh, gather)


def _convert_experts(module: nn.Module, config: Float8LinearConfig, parallel_dims: Any) -> None:
    advice = "or leave the modules named inner_experts out with module_filter_fn."
    if parallel_dims.tp_enabled and not parallel_dims.ep_enabled:
        raise ValueError(
            "Tensor parallelism would split each float8 expert. Set "
            f"parallelism.expert_parallel_degree, {advice}"
        )
    if any(cast is not None and cast.format.observe for cast in config._casts):
        raise ValueError(
            f"torchtitan's experts cannot use delayed scaling. Choose a dynamic recipe, {advice}"
        )
    convert_layer(module, _Float8GroupedExperts, config)


class _Float8GroupedExperts(Float8Experts):
    """Gets the rows that torchtitan's dispatcher has sent to this rank, sorted by expert."""

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:  # type: ignore[override]
        positions = torch.arange(rows.shape[0], device=rows.device)
        experts = torch.searchsorted(counts.cumsum(0), positions, right=True)
        route = find_route(experts[:, None], counts.shape[0], None)
        gate = self._multiply("w1_EFD", rows, route, Order.CHOICES, Order.GROUPS)
        up = self._multiply("w3_EFD", rows, route, Order.CHOICES, Order.GROUPS)
        return self._multiply("w2_EDF", F.silu(gate) * up, route, Order.GROUPS, Order.CHOICES)

    def extra_repr(self) -> str:
        return self._describe_recipe()

    def _stored_weights(self) -> dict[str, bool]:
        return dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), False)

    def _local(self, name: str, *, whole: bool = False) -> Tensor:
        weight: Tensor = getattr(self, name)
        return weight.to_local() if isinstance(weight, DTensor) else weight
