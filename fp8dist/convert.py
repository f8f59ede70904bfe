"""Turns a model's linear layers into float8 layers, and back."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8dist import fusing
from fp8dist.config import SECOND_CASTS, Float8LinearConfig, Recipe, ScalingType, load_recipe
from fp8dist.layers import Float8Conv1D, Float8Layer, Float8Linear
from fp8dist.layers.base import HISTORY_SUFFIX, convert_layer, restore_layer
from fp8dist.layers.experts import experts_kind, routers_beside, stacked_parameters
from fp8dist.layers.fused import Fused
from fp8dist.names import is_conv1d, last_blocks, matches
from fp8dist.runtime import checks, hooks, weights_of
from fp8dist.runtime.model import ensure_state, remove_state, weights_under
from fp8dist.scaling.spans import group_axis
from fp8dist.text import suggest

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


def convert_to_float8_training(
    module: M,
    *,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
    config: Recipe | None = None,
    data_parallel_group: dist.ProcessGroup | None = None,
    conv1d: bool = False,
    experts: bool = False,
    context_parallel_group: dist.ProcessGroup | None = None,
    fuse: bool = False,
) -> M:
    """Converts the linear layers of `module` in place, and returns it.

    Layers and parameters keep their identity, hooks and attributes. `conversion_report` tells
    which layers were left as they are, and why.

    Args:
        module_filter_fn: gets each linear layer and its name, and says whether to convert it.
        config: a recipe name, the path of a recipe file or a `Float8LinearConfig`. The default
            is `tensorwise`, and layers that are float8 already then keep their recipe.
        data_parallel_group: under DDP, the ranks that share amaxes. FSDP's are known without it.
        conv1d: also convert transformers' `Conv1D`, the linear layer of GPT-2. The filter then
            sees those too.
        experts: also convert the modules that hold a mixture's experts as stacked weights, which
            the filter then sees too. Their routers stay in high precision.
        context_parallel_group: the ranks that hold other parts of the same sequences. Amaxes
            that span all tokens then span these ranks.
        fuse: have the RMSNorms and gated activations beside float8 layers make those layers' casts
            themselves, and keep float8 for their own backward. That halves a block's activations.
            The rotary embedding and a transformers model's loss become kernels too.
    """
    recipe = load_recipe(Float8LinearConfig() if config is None else config)
    kinds = {
        name: float8_kind(layer, conv1d=conv1d, experts=experts)
        for name, layer in module.named_modules()
    }
    layers = {name: module.get_submodule(name) for name, kind in kinds.items() if kind}
    _check_patterns(recipe, list(layers))
    unused = {m.out_proj for m in module.modules() if _never_calls_its_projection(m)}
    routers = _routers(module) if experts else set()
    changes: dict[str, Float8LinearConfig] = {}
    reasons: dict[str, str] = {}
    for name, decision in recipes_for(list(layers), recipe).items():
        layer = layers[name]
        if isinstance(layer, Float8Layer) and isinstance(decision, str):
            raise ValueError(
                f"The recipe leaves '{name}' out, but it is float8 already. "
                "Call convert_from_float8_training first."
            )
        if layer in unused:
            decision = "nn.MultiheadAttention reads its weight and never calls it"
        elif layer in routers:
            decision = "it is a router, whose rounding would change the choice of experts"
        elif module_filter_fn is not None and not module_filter_fn(layer, name):
            decision = "module_filter_fn left it out"
        else:
            decision = obstacle(layer) or decision
        if isinstance(decision, str):
            reasons[name] = decision
        elif not isinstance(layer, Float8Layer) or not (config is None or _has(layer, decision)):
            changes[name] = decision
            if experts_kind(layer):
                _check_recipe_of_experts(name, decision)
    checks.check_not_sharded([layers[name] for name in changes], "convert_to_float8_training")
    if fuse:
        checks.check_not_sharded(module.modules(), "convert_to_float8_training")
    _warn_of_adapters(module, list(changes))

    for name, decision in changes.items():
        convert_layer(layers[name], kinds[name], decision)  # type: ignore[arg-type]
    for name, reason in reasons.items():
        leave_out(layers[name], reason)
    for group in (data_parallel_group, context_parallel_group):
        if group is not None:
            checks.compare_recipes([weights_of(layer).values() for layer in layers.values()], group)
    if not any(weights_under(module.modules())):
        why = "; ".join(sorted(set(reasons.values()))) or "the module has no nn.Linear"
        warnings.warn(
            f"No layer was converted to float8: {why}. "
            "fp8dist.conversion_report(module) has the details.",
            stacklevel=2,
        )
        return module
    if fuse:
        fusing.fuse_producers(module)
    model = hooks.attach(module)
    checks.compare_new_recipes(model.weights())  # where parallel styles came first
    if data_parallel_group is not None:
        model.data_parallel = group_axis(data_parallel_group.group_name)
    if context_parallel_group is not None:
        model.context_parallel = group_axis(context_parallel_group.group_name)
    for encoder in module.modules():
        if isinstance(encoder, nn.TransformerEncoder) and encoder.use_nested_tensor:
            # In evaluation it would hand its layers a nested tensor.
            encoder.use_nested_tensor, ensure_state(encoder).used_nested_tensors = False, True
    return module


def convert_from_float8_training(module: M) -> M:
    """Turns the float8 layers of `module` back into what they were, in place, and returns it."""
    layers = [layer for layer in module.modules() if isinstance(layer, Float8Layer)]
    changed = [*layers, *(m for m in module.modules() if isinstance(m, Fused))]
    checks.check_not_sharded(changed, "convert_from_float8_training")
    if any(weight.mesh is not None for weight in weights_under(layers)):
        raise ValueError(
            "Call convert_from_float8_training before parallelize_module, or load the "
            "state_dict() into a plain model."
        )
    if any(parametrize.is_parametrized(m) for m in changed):
        raise ValueError("Remove parametrizations before calling convert_from_float8_training.")
    for layer in layers:
        restore_layer(layer)
    for submodule in module.modules():
        hooks.detach(submodule)
        fusing.unfuse(submodule)
        if (state := remove_state(submodule)) and state.used_nested_tensors:
            submodule.use_nested_tensor = True  # type: ignore[assignment]
    return module


def strip_float8_state(state_dict: Mapping[str, T]) -> dict[str, T]:
    """A copy of `state_dict` without delayed scaling's histories, for an unconverted model."""
    endings = tuple(f"{tensor}{HISTORY_SUFFIX}" for tensor in SECOND_CASTS)
    return {key: value for key, value in state_dict.items() if not key.endswith(endings)}


def leave_out(layer: nn.Module, reason: str) -> None:
    """Notes why a layer stays in high precision, for the report and the parallel styles."""
    if not isinstance(layer, Float8Layer):
        ensure_state(layer).left_out = reason


def float8_kind(
    module: nn.Module, *, conv1d: bool = True, experts: bool = True
) -> type[Float8Layer] | None:
    """The float8 class for a layer, converted or not. Any other module has none."""
    if isinstance(module, nn.Linear):
        return Float8Linear
    if conv1d and is_conv1d(module):
        return Float8Conv1D
    return experts_kind(module) if experts else None


def _routers(module: nn.Module) -> set[nn.Linear]:
    return {
        router
        for parent in module.modules()
        for child in parent.children()
        if experts_kind(child)
        for router in routers_beside(child, parent)
    }


def _has(layer: Float8Layer, config: Float8LinearConfig) -> bool:
    return all(weight.config == config for weight in weights_of(layer).values())


def _never_calls_its_projection(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def obstacle(layer: nn.Module) -> str | None:
    """Why a float8 class cannot take this layer's place, if it cannot."""
    if not isinstance(layer, Float8Layer) and _has_its_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if parametrize.is_parametrized(layer):
        return "it is parametrized"
    weight = stacked_parameters(layer).get("down_proj") if experts_kind(layer) else layer.weight
    if not isinstance(weight, Tensor) or (experts_kind(layer) and weight.ndim != 3):
        return "its down_proj is no parameter with a matrix for each expert"
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run the model once before converting it"
    if not weight.dtype.is_floating_point or weight.dtype.itemsize == 1:
        return f"its weight is {weight.dtype}"
    return None


def _has_its_own_forward(layer: nn.Module) -> bool:
    """Whether a subclass has replaced the `forward` that our class stands in for."""
    author, *others = [kind for kind in type(layer).__mro__ if "forward" in vars(kind)]
    if experts_kind(layer):  # transformers' interface wraps it, and a user's module opts in
        return len(others) > 1 and not hasattr(author.forward, "__wrapped__")  # type: ignore[attr-defined]
    return author is not nn.Linear and author.__name__ != "Conv1D"


def _check_recipe_of_experts(name: str, config: Float8LinearConfig) -> None:
    casts = (config.cast_config_weight, config.cast_config_weight_for_grad_input)
    if any(cast and cast.scaling_type is ScalingType.DELAYED for cast in casts):
        raise ValueError(
            f"The recipe of '{name}' scales weights by their history, which experts cannot. Make "
            "its cast_config_weight dynamic, as the recipe 'delayed' does."
        )


def recipes_for(
    names: Sequence[str], recipe: Float8LinearConfig
) -> dict[str, Float8LinearConfig | str]:
    """The recipe of each of a model's layers, or why `recipe` leaves it out."""
    last = last_blocks(names, recipe.high_precision_tail)
    return {name: _recipe_for(name, recipe, name in last) for name in names}


def _recipe_for(name: str, recipe: Float8LinearConfig, is_last: bool) -> Float8LinearConfig | str:
    for pattern, own in recipe.layers:
        if matches(name, pattern):
            if own is None:
                return f"the recipe's pattern '{pattern}' leaves it out"
            gather = own.enable_fsdp_float8_all_gather or recipe.enable_fsdp_float8_all_gather
            emulate = own.emulate or recipe.emulate
            return replace(own, enable_fsdp_float8_all_gather=gather, emulate=emulate)
    if is_last:
        return (
            "the recipe's high_precision_tail leaves out the last "
            f"{recipe.high_precision_tail:.0%} of the blocks, and layers outside blocks"
        )
    return replace(recipe, layers=()) if recipe.layers else recipe


def _warn_of_adapters(module: nn.Module, converted: list[str]) -> None:
    adapters = tuple(
        f"{name}.{part}.".lstrip(".")
        for name, wrapper in module.named_modules()
        for part in getattr(type(wrapper), "adapter_layer_names", ())  # as PEFT's layers have
    )
    if found := [name for name in converted if name.startswith(adapters)]:
        warnings.warn(
            f"{len(found)} layers of PEFT adapters, such as '{found[0]}', are now float8, which "
            "makes them slower and less exact. Convert the model before PEFT wraps it, or leave "
            "them out with module_filter_fn.",
            stacklevel=3,
        )


def _check_patterns(recipe: Float8LinearConfig, names: list[str]) -> None:
    tail = recipe.high_precision_tail
    if tail and len(names) > 1 and not last_blocks(names, tail):
        warnings.warn(
            "The recipe keeps the last blocks in high precision, but this module has no list of "
            "several blocks, so it keeps none. Convert the whole model at once, or choose the "
            "layers yourself and set high_precision_tail to 0.",
            stacklevel=3,
        )
    for pattern, _ in recipe.layers:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, names) if len(names) > 0 else "The module has none."
            # A warning, since a pipeline stage has only some of the model's layers.
            warnings.warn(
                f"The recipe's pattern '{pattern}' matches no linear layer. Patterns match whole "
                f"names, so '*.{pattern}' matches an ending. {hint[:200]}",
                stacklevel=3,
            )
