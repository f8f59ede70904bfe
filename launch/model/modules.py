"""Finds the parts of any language model, and stands other modules in for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fp8dist.launch.model import hub


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers: the members of the outermost module lists that have submodules."""
    for child in module.children():
        if (
            isinstance(module, nn.ModuleList | nn.Sequential)
            and any(True for _ in child.children())
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        ):
            yield child
        else:
            yield from blocks(child)


def head(model: nn.Module) -> Any:
    """transformers knows a model's output head, and in other models it is the last linear layer."""
    linears = (m for m in reversed([*model.modules()]) if isinstance(m, nn.Linear))
    known = getattr(model, "get_output_embeddings", lambda: None)()
    return next(linears, None) if known is None else known


def used_by_text(model: Any) -> set[nn.Module]:
    """All modules but those of vision and audio towers, which a job never runs."""
    parts = [model.get_decoder(), head(model)] if hub.is_multimodal(model) else [model]
    return {module for part in parts for module in part.modules()}


def layer_configs(model: nn.Module) -> list[Any]:
    """The config of each block. Gemma 4's differ, and its own raises if asked for such a size."""
    config = hub.text_config(model)
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * (getattr(config, "num_hidden_layers", None) or 1)


def sizes(model: nn.Module, key: str) -> list[int]:
    """A size in the model's config, for each block that has it."""
    found = [getattr(config, key, None) for config in layer_configs(model)]
    if isinstance(found[0], list | tuple):  # as Gemma 3n gives its MLPs' widths
        found = list(found[0])
    return [size for size in found if isinstance(size, int)]


def experts_per_token(model: nn.Module) -> int | None:
    """How many experts a router chooses, under any of the names that configs have for it."""
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
    return next((max(found) for key in keys if (found := sizes(model, key))), None)


@contextmanager
def replaced(model: nn.Module, stand_ins: dict[str, nn.Module]) -> Iterator[None]:
    """Puts other modules under these names for a while."""
    originals = {name: model.get_submodule(name) for name in stand_ins}
    try:
        for name, module in stand_ins.items():
            model.set_submodule(name, module)
        yield
    finally:
        for name, module in originals.items():
            model.set_submodule(name, module)


class Elsewhere(nn.Module):
    """Stands for a layer of another pipeline stage. It returns `output`, or else its input.

    With `results`, that is the first of so many.
    """

    def __init__(self, output: Tensor | None = None, results: int | None = None) -> None:
        super().__init__()
        self.output, self.results = output, results

    def forward(self, hidden_states: Tensor | None = None, *_: Any, **__: Any) -> Any:
        output = hidden_states if self.output is None else self.output
        return output if self.results is None else (output, *[None] * (self.results - 1))


def is_elsewhere(model: nn.Module, name: str) -> bool:
    """Whether the module or tensor of this name belongs to another rank's stage."""
    module: Any = model
    for part in name.split("."):
        if isinstance(module := getattr(module, part, None), Elsewhere):
            return True
    return False


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """For training passes that do not count, and must not move a norm's running mean."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, before in buffers:
        buffer.copy_(before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For forwards that leave the model as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    for module, training in modes.items():
        module.training = training
        # Without a backward, FSDP keeps the root's parameters gathered.
        if isinstance(module, FSDPModule):
            module.reshard()
