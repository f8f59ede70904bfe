"""Gives a sharded meta model its memory and its first values. No rank holds the whole model."""

import warnings
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from fp8dist.launch.job import Job
from fp8dist.launch.job.seeds import seed_everything
from fp8dist.launch.model import frozen, lora
from fp8dist.launch.model.build import Constructor
from fp8dist.launch.model.modules import is_elsewhere
from fp8dist.launch.model.stored import (
    GrownTensor,
    Region,
    StoredTensor,
    for_model,
    open_checkpoint,
)
from fp8dist.launch.model.trained_adapter import TrainedAdapter
from fp8dist.weights.frozen import frozen_shard

# A new model is built in windows of this many parameters, or larger ones if there would be more
# than _MAX_WINDOWS. Changing either changes every job's initial weights.
_WINDOW = 1 << 25
_MAX_WINDOWS = 128


def allocate(job: Job, model: nn.Module, construct: Constructor, device: torch.device) -> None:
    """Allocates this rank's shards, and computes the buffers, which a file may not hold."""
    model.to_empty(device=device)
    seed_everything(job.train.seed, "buffers")
    computed = skeleton(construct, device)
    for name, buffer in computed.named_buffers():
        if not is_elsewhere(model, name):
            _copy_shard(model.get_buffer(name), buffer)
    for name, module in computed.named_modules():
        if is_elsewhere(model, name):
            continue
        unregistered = {k: v for k, v in vars(module).items() if isinstance(v, Tensor)}
        vars(model.get_submodule(name)).update(unregistered)


def skeleton(construct: Constructor, device: torch.device) -> nn.Module:
    """The model with its buffers on `device`, and no memory for its parameters."""
    return _construct_window(construct, range(0), device)[0]


def initialize(job: Job, model: nn.Module, construct: Constructor, device: torch.device) -> None:
    """Fills the parameters as the model's own constructor would, the same in every layout."""
    with torch.device("meta"):
        whole = construct() if job.parallel.pp > 1 else model
    size = max(_WINDOW, sum(p.numel() for p in whole.parameters()) // _MAX_WINDOWS)
    start, total, unfilled = 0, 1, dict(model.named_parameters())
    while start < total:
        seed_everything(job.train.seed, "weights", start)
        part, total = _construct_window(construct, range(start, start + size), device)
        for name, parameter in part.named_parameters():
            if not parameter.is_meta and not is_elsewhere(model, name):
                _copy_shard(model.get_parameter(name), parameter)
                unfilled.pop(name, None)
        start += size
        del part
    if unfilled:
        raise job.error(
            "model",
            f"its constructor gave {next(iter(unfilled))} no value. It must create the same "
            "parameters each time, and not compute one from another.",
        )


def load_pretrained(job: Job, model: nn.Module, construct: Constructor) -> list[str]:
    """Reads this rank's part of each tensor of `model.name`, and returns the checkpoint's keys."""
    with torch.device("meta"):
        unsharded = construct()
    files = open_checkpoint(job)
    stored, state = for_model(job, unsharded, files), unsharded.state_dict()
    adapter = job.model.adapter and TrainedAdapter(job, files)
    for key, changed in adapter.weights(model).items() if adapter else ():
        has_grown = changed.shape < (shape := tuple(state[key].shape))
        stored[key] = GrownTensor(changed, shape[0]) if has_grown else changed
    for key, factors in lora.factors(model).items():
        values = lora.first_values(job, key, *factors)
        if adapter:
            adapter.begin(model, key, *values)
        for factor, value in zip(factors, values, strict=True):
            _copy_shard(factor, value)
    with lora.set_aside(model):
        sources: dict[Tensor, list[tuple[str, StoredTensor]]] = {}
        for name, tensor in (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(),
        ):
            # Old files hold rounded copies of buffers that the model now computes.
            if name in stored and name in state:
                sources.setdefault(tensor, []).append((name, stored.pop(name)))
        if missing := [name for name, tensor in model.named_parameters() if tensor not in sources]:
            raise job.error(
                "model.name",
                f"its weights lack {missing[0]} ({len(missing)} of the model's parameters in all). "
                "The files are incomplete, or belong to another architecture.",
            )
        for tensor, found in sources.items():
            _load(job, tensor, found)
    unused = [name for name in stored if not is_elsewhere(model, name)]
    if unused and torch.distributed.get_rank() == 0:
        warnings.warn(
            f"The model has no use for {len(unused)} tensors of {job.model.name!r}, such as "
            f"{unused[0]!r}, so they do not train.",
            stacklevel=1,
        )
    return list(files)


def _load(job: Job, tensor: Tensor, sources: list[tuple[str, StoredTensor]]) -> None:
    for index, (name, source) in enumerate(sources):
        if tensor.shape != source.shape:
            raise job.error(
                "model.config",
                f"{name} is {list(source.shape)} in the files but {list(tensor.shape)} in the "
                "model. Leave its size alone, or set model.pretrained=false.",
            )
        local, region = _shard(tensor)
        if (shard := frozen_shard(tensor)) is not None:
            frozen.load(shard, region, source)
        elif index == 0:
            _copy_shard(tensor, source)
        elif local.numel() and not torch.equal(local, source[region].to(local)):
            raise job.error(
                "model.name",
                f"{name} is tied to {sources[0][0]}, but the files hold different values for "
                "them. Set model.config.tie_word_embeddings=false.",
            )


def _construct_window(
    construct: Constructor, window: range, device: torch.device
) -> tuple[nn.Module, int]:
    """Runs the constructor with only some parameters real, and returns how many it created.

    Parameters are laid end to end in the order of their creation. Those that do not start inside
    `window` move to the meta device at once, where initialising them costs nothing.
    """
    total = 0
    seen = WeakIdKeyDictionary()  # weak, or it would keep all that moves to meta alive

    def register(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        nonlocal total
        if parameter not in seen:  # a tied parameter comes by again
            start, total, kept = total, total + parameter.numel(), parameter
            if start not in window:
                kept = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            seen[parameter] = seen[kept] = kept
        return cast(nn.Parameter, seen[parameter])

    hook = register_module_parameter_registration_hook(register)  # type: ignore[arg-type]
    with hook, torch.device(device):
        return construct(), total


def _shard(tensor: Tensor) -> tuple[Tensor, Region]:
    """This rank's part of a tensor, and where it lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()  # as torch.distributed.checkpoint places it
    region = (slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return tensor.to_local().detach(), tuple(region)


@torch.no_grad()
def _copy_shard(target: Tensor, whole: Tensor | StoredTensor) -> None:
    local, region = _shard(target)
    if local.numel():
        local.copy_(whole[region])
