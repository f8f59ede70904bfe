"""Translates between a model's own tensors and those of its checkpoints on the hub.

transformers renames, stacks and joins tensors as it loads them, and undoes that as it saves. Its
own functions want a whole model at once, so this file applies the same rules to a few tensors at
a time. All use of its conversion machinery is here.

transformers finds the rules by the class of each module, which FSDP replaces. So these functions
take an unsharded model, usually on the meta device.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


def is_transformers_model(model: nn.Module) -> bool:
    return hasattr(model, "can_generate")  # without the seconds that importing it takes


@dataclass
class Conversion:
    """Some tensors that turn into others together. Most are one tensor that keeps its values."""

    model: nn.Module
    name: str
    """The key of the first result."""
    sources: dict[str, str | None] = field(default_factory=dict)
    """The keys to read, in order, each with the pattern of `converter` that it matches."""
    converter: Any = None
    """The rule that rearranges the values, if there is one."""
    rename: Callable[[str], str] = str
    """Gives each result its final key."""

    def apply(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.rename(self.name): read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)  # it collects the tensors that it is given
        for key, pattern in self.sources.items():
            converter.add_tensor(self.name, key, pattern, read(key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {self.rename(k): v[0] if isinstance(v, list) else v for k, v in results.items()}

    def by_expert(self) -> list["Conversion"]:
        """If the result is a stack of experts, a conversion for each index of its first dim."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        match getattr(self.converter, "operations", None):
            case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1 | 2)]:
                stacks: dict[str | None, list[str]] = {}
                for key, pattern in self.sources.items():
                    stacks.setdefault(pattern, []).append(key)
                experts = zip(*stacks.values(), strict=True)
                sources = (dict(zip(keys, stacks, strict=True)) for keys in experts)
                return [Conversion(self.model, self.name, s, self.converter) for s in sources]
        return []


class _Unstacked(Conversion):
    """Takes a stack of Llama 4's experts apart, into the weights of linear layers."""

    def apply(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        ((key, stack),) = super().apply(read).items()
        experts, _, kind = key.rpartition(".")
        names = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        return {
            f"{experts}.{index}.{name}.weight": part.T.clone()
            for index, matrix in enumerate(stack)
            for name, part in zip(names, matrix.chunk(len(names), dim=1), strict=True)
        }


def for_compressed_tensors(conversion: Conversion) -> Conversion:
    """For that format transformers builds Llama 4's experts from linear layers, float8 or not."""
    is_llama4 = getattr(conversion.model.config, "model_type", None) in ("llama4", "llama4_text")
    is_stack = conversion.name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
    return _Unstacked(**vars(conversion)) if is_llama4 and is_stack else conversion


def unchanged(model: nn.Module, keys: Iterable[str]) -> list[Conversion]:
    """The conversions of a model that has no rules."""
    return [Conversion(model, key, {key: None}) for key in keys]


def from_hub(model: Any, keys: Iterable[str]) -> list[Conversion]:
    """What `from_pretrained` makes of a checkpoint with these keys.

    Like it, this notes on the model which rules applied, so that `to_hub` undoes just those.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import rename_source_key

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = _by_kind(rules)

    def target(key: str) -> tuple[str, str | None]:
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        return (key, None) if name not in state and key in state else (name, pattern)

    conversions = _group(model, keys, converters, target, rename=str)
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return conversions


def to_hub(model: Any, keys: Iterable[str], loaded: nn.Module) -> list[Conversion]:
    """What `save_pretrained` makes of these keys, undoing the rules that `loaded` was read with."""
    from transformers.core_model_loading import rename_source_key

    rules = [rule.reverse_transform() for rule in reversed(_used(model, loaded))]
    renamings, converters = _by_kind(rules)
    # Loading renames a key and then converts it, so saving goes the other way round.
    return _group(
        model,
        keys,
        converters,
        target=lambda key: rename_source_key(key, [], converters),
        rename=lambda key: rename_source_key(key, renamings, [])[0],
    )


def _used(model: Any, loaded: nn.Module) -> list[Any]:
    """The architecture's rules that `loaded` was read with: not a quantizer's or a user's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    rules = get_model_conversion_mapping(model, add_legacy=False)
    if (used := getattr(loaded, "_weight_conversions", None)) is None:
        # A new model. Only a checkpoint can tell whether its keys have an optional prefix.
        return [rule for rule in rules if not isinstance(rule, PrefixChange)]
    patterns = {(rule.scope_prefix, pattern) for rule in used for pattern in rule.source_patterns}
    return [rule for rule in rules if (rule.scope_prefix, rule.source_patterns[0]) in patterns]


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    """The rules that only rename, and those that rearrange values."""
    from transformers.core_model_loading import WeightConverter

    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [rule for rule in rules if rule not in converters], converters


def _group(
    model: nn.Module,
    keys: Iterable[str],
    converters: list[Any],
    target: Callable[[str], tuple[str, str | None]],
    rename: Callable[[str], str],
) -> list[Conversion]:
    from transformers.core_model_loading import dot_natural_key

    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    groups: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = target(key)
        if name not in groups:
            groups[name] = Conversion(model, name, {}, by_pattern.get(pattern), rename)
        groups[name].sources[key] = pattern
    return list(groups.values())
