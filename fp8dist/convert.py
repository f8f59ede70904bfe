"""Turns a model's linear layers into float8 layers, and back."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize

from fp8dist.config import Float8LinearConfig, Recipe, load_recipe
from fp8dist.linear import rounds
from fp8dist.linear.layer import HISTORY_KEYS, Float8Linear, adopt, plain_class
from fp8dist.linear.setup_checks import check_not_sharded, check_same_recipes
from fp8dist.linear.state import Cohort, tied_states
from fp8dist.names import linears, matches
from fp8dist.scaling.spans import group_cut
from fp8dist.text import suggest

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

LEFT_OUT = "_float8_left_out"
"""The attribute that says why a conversion passed a layer over."""
_WAS_NESTED = "_float8_was_nested"


def convert_to_float8_training(
    module: M,
    *,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
    config: Recipe | None = None,
    data_parallel_group: dist.ProcessGroup | None = None,
) -> M:
    """Converts the linear layers of `module` in place, and returns it.

    Layers and parameters keep their identity, hooks and attributes. `conversion_report` tells
    which layers were left as they are, and why.

    Args:
        module_filter_fn: gets each linear layer and its name, and says whether to convert it.
        config: a recipe name, the path of a recipe file or a `Float8LinearConfig`. The default
            is `tensorwise`, and layers that are float8 already then keep their recipe.
        data_parallel_group: under DDP, the ranks that share amaxes. FSDP's are known without it.
    """
    recipe = load_recipe(Float8LinearConfig() if config is None else config)
    layers = linears(module)
    _check_patterns(recipe, list(layers))
    unused = {m.out_proj for m in module.modules() if _never_calls_its_projection(m)}
    decisions: dict[nn.Linear, Float8LinearConfig | str] = {}
    for name, layer in layers.items():
        if layer in unused:
            decisions[layer] = "nn.MultiheadAttention reads its weight and never calls it"
        elif module_filter_fn is not None and not module_filter_fn(layer, name):
            decisions[layer] = "module_filter_fn left it out"
        else:
            decisions[layer] = _obstacle(layer) or _recipe_for(name, recipe)
    changes = {
        layer: decision
        for layer, decision in decisions.items()
        if not isinstance(decision, str)
        and not (isinstance(layer, Float8Linear) and (config is None or layer.config == decision))
    }
    check_not_sharded(list(changes), "convert_to_float8_training")
    for name, layer in layers.items():
        if isinstance(layer, Float8Linear) and isinstance(_recipe_for(name, recipe), str):
            raise ValueError(
                f"The recipe leaves '{name}' out, but it is float8 already. "
                "Call convert_from_float8_training first."
            )

    cohort = Cohort()
    for layer, decision in decisions.items():
        if layer in changes:
            adopt(layer, changes[layer], cohort).__dict__.pop(LEFT_OUT, None)
        elif not isinstance(layer, Float8Linear):
            setattr(layer, LEFT_OUT, decision)
    cohort.unite(module)
    if data_parallel_group is not None:
        check_same_recipes(layers.values(), data_parallel_group)
        cohort.data_parallel = group_cut(data_parallel_group.group_name)
    for state in tied_states([module]):
        state.tied = True
    if not any(isinstance(layer, Float8Linear) for layer in layers.values()):
        reasons = "; ".join(sorted({str(reason) for reason in decisions.values()}))
        warnings.warn(
            f"No layer was converted to float8: {reasons or 'the module has no nn.Linear'}. "
            "fp8dist.conversion_report(module) has the details.",
            stacklevel=2,
        )
        return module
    # Any hook also turns off the encoder layer's fused inference path, which skips its linears.
    for root in module.modules():
        if root is module or isinstance(root, nn.TransformerEncoderLayer):
            rounds.add_hooks(root)
        if isinstance(root, nn.TransformerEncoder) and root.use_nested_tensor:
            # In evaluation it would hand its layers a nested tensor.
            root.use_nested_tensor, vars(root)[_WAS_NESTED] = False, True
    return module


def convert_from_float8_training(module: M) -> M:
    """Turns the float8 layers of `module` back into what they were, in place, and returns it."""
    layers = [layer for layer in module.modules() if isinstance(layer, Float8Linear)]
    check_not_sharded(layers, "convert_from_float8_training")
    if any(layer._float8.mesh is not None for layer in layers):
        raise ValueError(
            "Call convert_from_float8_training before parallelize_module, or load the "
            "state_dict() into a plain model."
        )
    if any(parametrize.is_parametrized(layer) for layer in layers):
        raise ValueError("Remove parametrizations before calling convert_from_float8_training.")
    for layer in layers:
        plain = plain_class(type(layer))
        del layer._float8
        layer.__class__ = nn.Linear if issubclass(plain, Float8Linear) else plain  # type: ignore[assignment]
    for submodule in module.modules():
        submodule.__dict__.pop(LEFT_OUT, None)
        if submodule.__dict__.pop(_WAS_NESTED, False):
            submodule.use_nested_tensor = True  # type: ignore[assignment]
        rounds.remove_hooks(submodule)
    return module


def strip_float8_state(state_dict: Mapping[str, T]) -> dict[str, T]:
    """A copy of `state_dict` without delayed scaling's histories, for an unconverted model."""
    return {k: v for k, v in state_dict.items() if k.rpartition(".")[2] not in HISTORY_KEYS}


def _never_calls_its_projection(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer).forward is not nn.Linear.forward and not isinstance(layer, Float8Linear):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if parametrize.is_parametrized(layer):
        return "it is parametrized"
    if nn.parameter.is_lazy(layer.weight):
        return "it is lazy; run the model once before converting it"
    if not layer.weight.dtype.is_floating_point or layer.weight.dtype.itemsize == 1:
        return f"its weight is {layer.weight.dtype}"
    return None


def _recipe_for(name: str, recipe: Float8LinearConfig) -> Float8LinearConfig | str:
    for pattern, own in recipe.layers:
        if matches(name, pattern):
            if own is None:
                return f"the recipe's pattern '{pattern}' leaves it out"
            gather = own.enable_fsdp_float8_all_gather or recipe.enable_fsdp_float8_all_gather
            emulate = own.emulate or recipe.emulate
            return replace(own, enable_fsdp_float8_all_gather=gather, emulate=emulate)
    return replace(recipe, layers=()) if recipe.layers else recipe


def _check_patterns(recipe: Float8LinearConfig, names: list[str]) -> None:
    for pattern, _ in recipe.layers:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, names) if len(names) > 0 else "The module has none."
            # A warning, since a pipeline stage has only some of the model's layers.
            warnings.warn(
                f"The recipe's pattern '{pattern}' matches no linear layer. Patterns match whole "
                f"names, so '*.{pattern}' matches an ending. {hint[:200]}",
                stacklevel=3,
            )
