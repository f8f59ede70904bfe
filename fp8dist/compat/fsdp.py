"""FSDP2's parameter groups and its gradient reduction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.utils.hooks import RemovableHandle

FSDP_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
"""The module that issues FSDP's gathers and reductions, on streams of their own."""
FsdpGradient = tuple[nn.Module, str, Tensor, int]
"""A module, the name of its parameter, the sharded parameter, and its padded shard's length."""


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module or to one around it."""
    return "_is_fsdp_managed_module" in module.__dict__


def fsdp_reshards_partly(module: Any) -> bool:
    """Whether the module was sharded with an integer `reshard_after_forward`."""
    sharded = hasattr(module, "_get_fsdp_state")
    return sharded and any(group._use_post_forward_mesh for group in fsdp_groups(module))


def fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard(module)` took. From 2.13 on, one for each mesh."""
    return _groups_of(module._get_fsdp_state())


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def gather_flat(vectors: Sequence[Tensor], layer: nn.Module, *, along: int) -> None:
    """Has FSDP take these results of `fsdp_pre_all_gather` as they are, and lay them end to end.

    They are equally long on all ranks, and their metadata has a `flat`. FSDP assumes one element
    for each of the shard's: it asserts that where it has padded the shard, and counts on it where
    it joins shards `along` a later dim.
    """
    for vector in vectors:
        vars(vector)["size"] = functools.partial(_AnyShape, vector.shape)
    if along == 0 or vars(layer).get("_fsdp_gathers_flat"):
        return
    vars(layer)["_fsdp_gathers_flat"] = True
    for reference in _composable_state._module_state_mapping.values():
        for group in _groups_of(state) if hasattr(state := reference(), "_state_ctx") else ():
            is_its = any(param._module_info.module is layer for param in group.fsdp_params)
            if is_its and "wait_for_unshard" not in vars(group):
                group.wait_for_unshard = functools.partial(_wait_for_flat, group)


class _AnyShape(tuple[int, ...]):
    def __ne__(self, other: object) -> bool:
        return False


def _wait_for_flat(group: Any) -> None:
    placements = [
        (param, param.fsdp_placement)
        for param in group.fsdp_params
        if hasattr(param, "_extensions_data")
        and getattr(param._extensions_data.all_gather_metadata, "flat", None)
    ]
    for param, _ in placements:
        param.fsdp_placement = Shard(0)
    try:
        type(group).wait_for_unshard(group)
    finally:
        for param, placement in placements:
            param.fsdp_placement = placement


def running_fsdp_roots() -> list[nn.Module]:
    """The outermost sharded modules that are in their forward now."""
    states = [reference() for reference in _composable_state._module_state_mapping.values()]
    return [
        state._modules[0]
        for state in dict.fromkeys(states)
        if getattr(getattr(state, "_state_ctx", None), "iter_forward_root", False) is state
        and len(state._modules) == 1
    ]


def around_fsdp_methods(
    module: Any, before: Callable[[nn.Module], None], after: Callable[[nn.Module], None]
) -> None:
    """Calls back around the methods of `register_fsdp_forward_method`, which run no hooks."""
    state = module._get_fsdp_state()
    pre_forward, post_forward = state._pre_forward, state._post_forward

    def begin(called: nn.Module, *args: Any) -> Any:
        if called is module:
            before(module)
        return pre_forward(called, *args)

    def end(called: nn.Module, *args: Any) -> Any:
        if called is module:
            after(module)
        return post_forward(called, *args)

    # FSDP's hooks hold the methods that were bound before, so only those other calls come here.
    state._pre_forward, state._post_forward = begin, end


def forward_hook_before_fsdp(module: Any, hook: Callable[..., Any]) -> RemovableHandle:
    """Registers a forward hook after those that the module had when it was sharded."""
    handle: RemovableHandle = module.register_forward_hook(hook)
    if hasattr(module, "_get_fsdp_state"):
        keys = list(module._forward_hooks)
        for key in keys[keys.index(module._get_fsdp_state()._post_forward_hook_handle.id) : -1]:
            module._forward_hooks.move_to_end(key)
    return handle


def fsdp_meshes(module: nn.Module) -> list[DeviceMesh]:
    return [group.mesh_info.mesh for group in fsdp_groups(module)]


def fsdp_gathered_dtypes(module: nn.Module) -> dict[nn.Module, torch.dtype | None]:
    """The `param_dtype` of each module whose parameters `fully_shard(module)` took."""
    params = (param for group in fsdp_groups(module) for param in group.fsdp_params)
    return {param._module_info.module: param.mp_policy.param_dtype for param in params}


def set_reduce_scatter(module: nn.Module, make: Callable[[], Any]) -> None:
    """`set_custom_reduce_scatter`, which also calls `expect` with the layout of each buffer.

    FSDP hands over a flat buffer, and by then has dropped the gradients that went into it.
    """

    def install(group: Any) -> None:
        reduce, post_backward = make(), group.post_backward

        def announce_then_reduce(*args: Any) -> None:
            reduce.expect([_describe(p) for p in group.fsdp_params if _has_gradient(p, group)])
            post_backward(*args)

        group._reduce_scatter_comm, group.post_backward = reduce, announce_then_reduce

    for group in fsdp_groups(module):
        install(group)


def _has_gradient(param: Any, group: Any) -> bool:
    if not hasattr(param, "_unsharded_param"):
        return False
    whole, sends_zeros = param.unsharded_param, getattr(group, "reduce_scatter_unused_params", None)
    return bool(
        param.unsharded_accumulated_grad is not None
        or whole.grad is not None
        or (sends_zeros and whole.requires_grad)
    )


def _describe(param: Any) -> FsdpGradient:
    info = param._module_info
    length = param.padded_sharded_param_size.numel()
    return info.module, info.param_name, param.sharded_param, length


def premul_factor(op: Any) -> float:
    """The multiplier of a `PREMUL_SUM`, which has no public name before 2.13."""
    return float(op.__getstate__()[1])
