"""A recipe's `high_precision_tail`, whose place the tuned choice of layers takes."""

import glob
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from fp8dist.config import Float8LinearConfig
from fp8dist.launch.job import Job
from fp8dist.launch.model.build import Constructor, build_model, recipe
from fp8dist.layers import Float8Layer
from fp8dist.names import is_in_block, last_blocks, linears


class Opened(NamedTuple):
    """A job's recipe, extended to the last blocks."""

    config: Float8LinearConfig
    model: nn.Module
    tail: list[str]
    """The layers that only this recipe converts."""


def open_tail(job: Job, construct: Constructor) -> Opened:
    """Layers outside the blocks, such as the head, stay out by name."""
    config, model = recipe(job), build_model(job, construct)
    assert config is not None
    left = last_blocks([*linears(model)], config.high_precision_tail)
    layers = dict(config.layers)
    for name in sorted(name for name in left if not is_in_block(name)):
        layers.setdefault(glob.escape(name), None)
    opened = replace(config, high_precision_tail=0, layers=(*layers.items(),))
    if opened == config:
        return Opened(config, model, [])
    before, model = _converted(model), build_model(job, construct, opened)
    return Opened(opened, model, [name for name in _converted(model) if name not in before])


def _converted(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, Float8Layer)]
