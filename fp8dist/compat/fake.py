"""Fake tensors and fake ranks, for dry runs."""

import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import unset_fake_temporarily

real_tensors = unset_fake_temporarily
NEEDS_VALUES_ERRORS = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
)
"""What a fake tensor raises when code asks for its values."""


def init_fake_world(rank: int, size: int) -> None:
    """Makes this process one rank of a world whose collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the back end)
    from torch.distributed.tensor import _redistribute, debug

    # DTensor's caches would take an earlier world's meshes, with their groups, for this one's.
    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def fake_tensors() -> Any:
    """A context in which new tensors have no memory."""
    return torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def is_inferring_shapes() -> bool:
    """Whether DTensor is trying an op on tensors of the global size, to learn its output's."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame, _ in frames)
