"""A job's LoRA adapters, which PEFT puts around the layers of a frozen base model."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist import freeze_in_float8, names
from fp8dist.convert import float8_kind, leave_out
from fp8dist.launch.job import Job, fingerprints
from fp8dist.launch.job.record import Record
from fp8dist.launch.job.seeds import derive_seed
from fp8dist.launch.model import lora_experts, modules
from fp8dist.layers.experts import expert_modules, routers_beside

ADAPTER = "default"
"""PEFT's name for the one adapter."""
_MARK = "_fp8dist_lora"
"""On a model that a job has adapted. One that a factory has adapted is saved and loaded whole."""


def add_adapters(job: Job, model: nn.Module) -> None:
    """Freezes a converted meta model, and gives its target layers adapters in high precision."""
    try:
        import peft
    except ImportError:
        raise job.error("lora.rank", "needs PEFT: pip install peft") from None
    settings, whole = job.lora, _trained_whole(job, model)
    targets, stacks = _targets(job, model, whole)
    assert settings.rank is not None
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=_alpha(job),  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        target_modules=list(targets),
        fan_in_fan_out=bool(targets) and all(map(names.is_conv1d, targets.values())),
    )
    model.requires_grad_(False)
    if targets:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model, ADAPTER)
    for experts in stacks:
        lora_experts.add(job, experts, settings.rank, scale(job))
    vars(model)[_MARK] = config
    if strays := adapted_layers(model).keys() ^ targets.keys():
        raise job.error(
            "lora.targets",
            f"PEFT takes these names for other layers than they are, such as {min(strays)}. "
            "Name fewer, such as those of attention.",
        )
    for wrapper in adapted_layers(model).values():
        for part in (wrapper.lora_A, wrapper.lora_B):
            leave_out(part[ADAPTER], "adapters stay in high precision")
    for parameter in whole:
        parameter.requires_grad_()
    # The format float8 is the recipe's own cast, of any width, whereas nvfp4 changes the model.
    is_cast = settings.freeze_in_float8 and job.float8.recipe != "none"
    if is_cast or settings.is_in_nvfp4():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the conversion report says what is frozen
            freeze_in_float8(model, format=settings.frozen_format)


def scale(job: Job) -> float:
    """What an adapter's output is multiplied by."""
    rank = job.lora.rank or 1
    return _alpha(job) / (math.sqrt(rank) if job.lora.rslora else rank)


def _alpha(job: Job) -> float:
    return job.lora.alpha or 2 * (job.lora.rank or 1)


def config_of(model: nn.Module) -> Any:
    """PEFT's config, if a job has given this model adapters."""
    return vars(model).get(_MARK)


def trains_whole(job: Job, name: str) -> bool:
    return any(_matches(name, pattern) for pattern in job.lora.train_also or ())


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """PEFT's wrappers, by the name of the layer that each stands in for."""
    named = () if config_of(model) is None else model.named_modules()
    return {name: module for name, module in named if hasattr(module, "lora_A")}


@contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """Shows the base model for a while, with the names that its checkpoint and its plan use."""
    bases = {name: wrapper.base_layer for name, wrapper in adapted_layers(model).items()}
    with modules.replaced(model, bases), lora_experts.hidden(model):
        yield


def factors(model: nn.Module) -> dict[str, lora_experts.Factors]:
    """A and B of each adapter, by the key of the weight that it adapts."""
    return lora_experts.factors(model) | {
        f"{name}.weight": (wrapper.lora_A[ADAPTER].weight, wrapper.lora_B[ADAPTER].weight)
        for name, wrapper in adapted_layers(model).items()
    }


def first_values(job: Job, key: str, down: Tensor, up: Tensor) -> lora_experts.Factors:
    """The whole first values of one of `factors`, drawn as PEFT does, alike in any layout."""
    seed = derive_seed(job.train.seed, "lora", key.removesuffix(".weight"))
    generator, bound = torch.Generator().manual_seed(seed), 1 / math.sqrt(down.shape[-1])
    return torch.empty(down.shape).uniform_(-bound, bound, generator=generator), torch.zeros(
        up.shape
    )


def state_to_save(model: nn.Module) -> dict[str, Any]:
    """`state_dict()`, without a frozen base that `model.name` holds."""
    if config_of(model) is None:
        return model.state_dict()
    return {
        key: tensor.detach()
        for key, tensor in model.state_dict(keep_vars=True).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


def check_has_base(job: Job) -> None:
    if job.lora.rank and not (job.model.name and job.model.pretrained):
        raise job.error("lora.rank", "LoRA adapts a pretrained model. Name one in model.name.")


def check_same_base(job: Job, stored: Record) -> None:
    """Refuses other weights than those that the run began on. Call it once they are at hand."""
    if not job.lora.rank:
        return
    now = fingerprints.digests(job) | fingerprints.base_digests(job, stored.sources)
    source = fingerprints.BASE if fingerprints.BASE in stored.sources else fingerprints.WEIGHTS
    if stored.sources.get(source) != now.get(source):
        raise job.error(
            "model.name",
            f"the weights of {job.model.name} are not those on which this run trained its "
            "adapters. Put those back, in that folder or in the hub's cache with HF_HUB_OFFLINE=1.",
        )


def _trained_whole(job: Job, model: nn.Module) -> set[nn.Parameter]:
    """The parameters of `lora.train_also`. They train in place, so a tied pair stays tied."""
    usable = modules.used_by_text(model)
    owners = {n: m for n, m in model.named_modules() if m in usable and [*m.parameters(False)]}
    kind = "module with parameters. The model has"
    chosen = _matching(job, "lora.train_also", owners, _matches, kind)
    return {parameter for name in chosen for parameter in owners[name].parameters(recurse=False)}


def _targets(
    job: Job, model: nn.Module, whole: set[nn.Parameter]
) -> tuple[dict[str, nn.Module], list[nn.Module]]:
    """The linear layers to adapt, by name, and the expert modules."""
    usable, stacks = modules.used_by_text(model), expert_modules(model)
    for name, experts in stacks.items():
        usable -= set(routers_beside(experts, model.get_submodule(name.rpartition(".")[0])))
    usable -= {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if float8_kind(layer) and layer in usable and names.is_in_block(name)
    }
    if not layers:
        raise job.error("lora.rank", "the blocks of this model have no linear layer to adapt.")

    def matches(name: str, pattern: str) -> bool:
        """Experts' adapters are large, so a pattern such as `mlp` leaves them out."""
        is_named = name.rpartition(".")[2] == pattern.rpartition(".")[2]
        return (is_named or name not in stacks) and _matches(name, pattern)

    kind = "linear layer or experts of the blocks. They have"
    chosen = _matching(job, "lora.targets", layers, matches, kind) or layers.keys() - stacks.keys()
    layers = {n: m for n, m in layers.items() if n in chosen and whole.isdisjoint(m.parameters())}
    if not layers:
        raise job.error("lora.train_also", "leaves no layer to adapt. Set lora.rank=null instead.")
    linears = {name: layer for name, layer in layers.items() if name not in stacks}
    return linears, [layer for name, layer in layers.items() if name in stacks]


def _matching(
    job: Job, key: str, known: Collection[str], matches: Callable[[str, str], bool], kind: str
) -> set[str]:
    """The names that the patterns of a key stand for. Each pattern must find some."""
    chosen: set[str] = set()
    for index, pattern in enumerate(job.flat()[key] or ()):
        if not (found := {name for name in known if matches(name, pattern)}):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in known))
            raise job.error(f"{key}.{index}", f"'{pattern}' matches no {kind} {endings}.")
        chosen |= found
    return chosen


def _matches(name: str, pattern: str) -> bool:
    return names.matches(name, pattern) or names.matches(name, f"*.{pattern}")
