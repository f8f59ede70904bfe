"""Builds a job's model on the meta device, and converts it to float8."""

import copy
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8dist import convert_to_float8_training, names
from fp8dist.config import HIGH_PRECISION, Float8LinearConfig, load_recipe
from fp8dist.convert import float8_kind, leave_out
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub, lora, modules, vocabulary
from fp8dist.launch.model.attention import replace_attention
from fp8dist.launch.model.user_code import load_function
from fp8dist.layers import Float8Layer
from fp8dist.layers.experts import expert_modules, experts_kind

Constructor = Callable[[], nn.Module]
"""Builds and initialises the unconverted model on the default device."""


def constructor(job: Job) -> Constructor:
    """The user's factory or the transformers architecture, bound to its settings."""
    if job.model.factory is None:
        return functools.partial(hub.causal_lm, job, vocabulary.grown(job, hub.load_config(job)))
    factory = load_function(job, "model.factory", job.model.factory)
    try:
        inspect.signature(factory).bind(**job.model.config)
    except TypeError as error:
        raise job.error("model.config", f"does not fit model.factory: {error}.") from None
    return lambda: _with_own_configs(factory(**job.model.config))


def _with_own_configs(model: nn.Module) -> nn.Module:
    """A factory may give one config to all its models, and a job or a trial changes it."""
    copies: dict[int, Any] = {}
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            vars(module)["config"] = copy.deepcopy(config, copies)
    return model


def recipe(job: Job) -> Float8LinearConfig | None:
    """The job's float8 config, or `None` for high precision."""
    try:
        return None if job.float8.recipe == "none" else load_recipe(job.float8.recipe)
    except ValueError as error:
        raise job.error("float8.recipe", str(error)) from None


def rounding_to_nvfp4(job: Job) -> tuple[object, ...] | None:
    """All that decides how the job's forward rounds weights to four bits, if it does."""
    config, chosen = recipe(job) or HIGH_PRECISION, (job.float8.skip, job.float8.experts)
    if job.lora.is_in_nvfp4():
        return *chosen, config.high_precision_tail
    recipes = {"": config} | dict(config.layers)
    casts = {name: own and own._casts.weight for name, own in recipes.items()}
    if any(cast and cast.format.outer_block for cast in casts.values()):
        return *chosen, config.high_precision_tail, casts
    return None


def build_model(
    job: Job, construct: Constructor, config: Float8LinearConfig | None = None
) -> nn.Module:
    """The converted model, with no memory behind it. `config` replaces the job's recipe."""
    try:
        with torch.device("meta"):
            model = construct()
    except RuntimeError as error:
        calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if "from_pretrained" not in calls:
            raise
        raise job.error(
            "model.factory",
            "calls from_pretrained, but a job builds its model without memory and then loads "
            "each rank's slices. Set model.name instead. To change the model first, save it with "
            "save_pretrained and name that folder.",
        ) from None
    if not isinstance(model, nn.Module):
        raise job.error("model.factory", f"returned {type(model).__name__}, not an nn.Module.")
    replace_attention(job, model)
    if (config := config or recipe(job)) is not None:
        _convert(job, model, config, fuse=job.float8.fuse)
    elif job.lora.is_in_nvfp4():  # only our layers can decode it
        _convert(job, model, HIGH_PRECISION, fuse=False)
    if job.lora.rank:
        lora.add_adapters(job, model)
    return model


def check_fit(job: Job, model: nn.Module, top_token: int) -> None:
    """Refuses data that the model would fail on, which a GPU reports only as an assertion."""
    vocabulary.check_tokens(job, model, top_token)
    positions = getattr(hub.text_config(model), "max_position_embeddings", None)
    if positions is not None and job.data.sequence_length > positions:
        raise job.error(
            "data.sequence_length",
            f"{job.data.sequence_length} exceeds the model's {positions} positions. "
            "Lower it, or raise model.config.max_position_embeddings.",
        )


def _convert(job: Job, model: nn.Module, config: Float8LinearConfig, *, fuse: bool) -> None:
    conv1d = job.rules.converts_conv1d
    layers = [name for name, layer in model.named_modules() if float8_kind(layer, conv1d=conv1d)]
    skipped = dict.fromkeys(_skipped_layers(job, model, layers), "float8.skip leaves it out")
    used = modules.used_by_text(model)
    unused = [name for name, layer in names.linears(model).items() if layer not in used]
    skipped |= dict.fromkeys(unused, "no text passes through it")
    if not job.float8.experts:
        skipped |= dict.fromkeys(expert_modules(model), "float8.experts is off")
    try:
        convert_to_float8_training(
            model,
            config=config,
            module_filter_fn=lambda _, name: name not in skipped,
            conv1d=conv1d,
            experts=job.float8.experts,
            fuse=fuse,
        )
    except ValueError as error:
        raise job.error("float8.recipe", str(error)) from None
    for name, reason in skipped.items():
        leave_out(model.get_submodule(name), reason)
    if not any(isinstance(layer, Float8Layer) for layer in model.modules()):
        raise job.error(
            "float8", "no layer of this model is left to convert. Set float8.recipe=none."
        )


def _skipped_layers(job: Job, model: nn.Module, linears: list[str]) -> set[str]:
    if job.float8.skip is None:
        head = names.output_head(model)  # in other models than transformers', it comes last
        dense = [name for name in linears if not experts_kind(model.get_submodule(name))]
        return set(dense[-1:]) if head is None else {head}
    skipped = set()
    for index, pattern in enumerate(job.float8.skip):
        matched = {name for name in linears if names.matches(name, pattern)}
        if not matched:
            examples = ", ".join(dict.fromkeys(linears[:1] + linears[-1:]))
            raise job.error(
                f"float8.skip.{index}",
                f"'{pattern}' matches no linear layer. Match whole names, such as {examples}.",
            )
        skipped |= matched
    return skipped
