"""Checks at set-up that all ranks have the same recipe. Else their collectives would not match."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8dist import _torch
from fp8dist.linear.state import state_of


def check_same_recipes(layers: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Raises on every rank of `mesh` if any two differ in the recipe of one of these layers."""
    states = map(state_of, layers)
    digest = zlib.crc32(repr([state and state.config for state in states]).encode())
    with _torch.real_tensors():
        extremes = torch.tensor([digest, -digest], device=mesh.device_type)
        for axis in range(mesh.ndim):
            if mesh.size(axis) > 1 and dist.get_backend(mesh.get_group(axis)) != "fake":
                dist.all_reduce(extremes, dist.ReduceOp.MAX, mesh.get_group(axis))
        same = extremes.tolist() == [digest, -digest]
    if not same:
        raise ValueError(
            "The ranks were given different float8 recipes, or converted different layers. Pass "
            "the same config and module_filter_fn to convert_to_float8_training on every rank."
        )
