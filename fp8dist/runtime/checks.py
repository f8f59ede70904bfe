"""Mistakes in a distributed set-up that would otherwise hang, or train nothing."""

import functools
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fp8dist import compat
from fp8dist.weights import WeightState

Ranks = DeviceMesh | dist.ProcessGroup

NO_PARTIAL_RESHARD = (
    "FSDP cannot combine a float8 gather with an integer reshard_after_forward. Pass True or False."
)
_REPLACED = "_float8_replaced"
_checked_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def all_agree(value: object, ranks: Ranks) -> bool:
    """Whether `value` has the same repr on all ranks. All of them get the same answer."""
    digest = zlib.crc32(repr(value).encode())
    groups = ranks.get_all_groups() if isinstance(ranks, DeviceMesh) else [ranks]
    extremes = [digest, -digest]
    for group in groups:
        if group.size() > 1 and dist.get_backend(group) != "fake":
            compat.refuse_capture(
                "A sharded model's first forward compares the ranks' recipes on the host",
                "Run one forward and backward before the capture.",
            )
            # Selective checkpointing would expect these ops again when it recomputes.
            with compat.plain_tensors():
                tensor = torch.tensor(extremes, device=compat.group_device(group))
                dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
                extremes = tensor.tolist()
    return extremes == [digest, -digest]


def compare_recipes(layers: Sequence[Iterable[WeightState]], ranks: Ranks) -> None:
    """Raises on every rank if any two differ in the recipes of these layers' weights."""
    if not all_agree([[weight.config for weight in layer] for layer in layers], ranks):
        raise ValueError(
            "The ranks were given different float8 recipes, or converted different layers. Pass "
            "the same config and module_filter_fn to convert_to_float8_training on every rank."
        )


def compare_new_recipes(weights: Iterable[WeightState]) -> None:
    """`compare_recipes` for the weights that were sharded since, once for each mesh."""
    meshes: dict[DeviceMesh, list[WeightState]] = {}
    for weight in weights:
        if not weight.recipe_is_checked and weight.mesh is not None:
            meshes.setdefault(weight.mesh, []).append(weight)
    for mesh, unchecked in meshes.items():
        compare_recipes([unchecked], mesh)
        for weight in unchecked:
            weight.recipe_is_checked = True


def check_not_sharded(modules: Iterable[nn.Module], step: str) -> None:
    if any(compat.is_fsdp_managed(module) for module in modules):
        raise ValueError(f"FSDP has sharded this module already. Move {step} before fully_shard.")


def refuse_to_train(parameter: Tensor) -> None:
    """Notes that sharding has replaced a parameter, so that no optimizer steps it in vain."""
    vars(parameter)[_REPLACED] = True
    _check_optimizers()


@functools.cache
def _check_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@compat.never_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _checked_optimizers:
        return
    for group in optimizer.param_groups:
        if any(_REPLACED in vars(p) and p.grad is None for p in group["params"]):
            raise ValueError(
                "This optimizer holds parameters that sharding has since replaced, so it would "
                "train nothing. Move the optimizer after parallelize_module and fully_shard."
            )
    _checked_optimizers.add(optimizer)
