"""Puts torchao's float8 layers into a job, in place of ours."""

import dataclasses

import torch

from fp8dist.launch.model import modules


def with_torchao(model: torch.nn.Module, recipe: str) -> torch.nn.Module:
    """Converts the layers that a job would: not the head, and no adapter."""
    from torchao import float8

    head, config = modules.head(model), float8.Float8LinearConfig.from_recipe_name(recipe)
    return float8.convert_to_float8_training(
        model,
        config=dataclasses.replace(config, emulate=not torch.cuda.is_available()),
        module_filter_fn=lambda layer, name: layer is not head and "lora_" not in name,
    )
