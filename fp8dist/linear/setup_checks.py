"""Mistakes in a distributed set-up that would otherwise hang, or train nothing."""

import functools
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fp8dist import compat
from fp8dist.linear.state import state_of

_checked: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def all_agree(value: object, ranks: DeviceMesh | dist.ProcessGroup) -> bool:
    """Whether `value` has the same repr on all ranks. All of them get the same answer."""
    digest = zlib.crc32(repr(value).encode())
    groups = ranks.get_all_groups() if isinstance(ranks, DeviceMesh) else [ranks]
    extremes = [digest, -digest]
    for group in groups:
        if group.size() > 1 and dist.get_backend(group) != "fake":
            with compat.real_tensors():
                tensor = torch.tensor(extremes, device=compat.group_device(group))
                dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
                extremes = tensor.tolist()
    return extremes == [digest, -digest]


def check_same_recipes(layers: Iterable[nn.Module], ranks: DeviceMesh | dist.ProcessGroup) -> None:
    """Raises on every rank if any two differ in the recipe of one of these layers."""
    if not all_agree([state and state.config for state in map(state_of, layers)], ranks):
        raise ValueError(
            "The ranks were given different float8 recipes, or converted different layers. Pass "
            "the same config and module_filter_fn to convert_to_float8_training on every rank."
        )


def check_not_sharded(modules: Iterable[nn.Module], step: str) -> None:
    if any(compat.is_fsdp_managed(module) for module in modules):
        raise ValueError(f"FSDP has sharded this module already. Move {step} before fully_shard.")


def retire(weight: Tensor) -> None:
    """Notes that sharding has replaced a parameter, so that no optimizer steps it in vain."""
    weight.__dict__["_float8_retired"] = True
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


@compat.never_compiled
def _check_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer in _checked:
        return
    for group in optimizer.param_groups:
        if any("_float8_retired" in vars(p) and p.grad is None for p in group["params"]):
            raise ValueError(
                "This optimizer holds parameters that sharding has since replaced, so it would "
                "train nothing. Move the optimizer after parallelize_module and fully_shard."
            )
    _checked.add(optimizer)
