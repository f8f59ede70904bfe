"""Has FSDP gather a plain shard as float8, through its all-gather extension."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.runtime import checks, hooks
from fp8dist.runtime.model import (
    state_of,
    weights_of,
)
from fp8dist.tensor.casts import is_float8
from fp8dist.weights import fsdp


def gather_in_float8(weight: Tensor, name: str) -> None:
    """Makes FSDP gather this sharded parameter, which its layer calls `name`, as float8."""
    if isinstance(weight, DTensor) and not is_float8(weight):
        _extend(compat.local_tensor(weight), name)


def _extend(shard: Tensor, name: str) -> Tensor:
    """Gives one tensor the two methods that FSDP's all-gather extension looks for.

    A subclass would show in optimizers, checkpoints and the compiler. This way the shard stays a
    plain tensor, and nothing that is derived from it carries a trace.
    """
    if "fsdp_pre_all_gather" in vars(shard):
        return shard
    # A cycle would hold the memory until the collector runs. But in `shard.to(a).to(b)`, the
    # second method outlives its tensor.
    reference, alias = weakref.ref(shard), shard.detach()

    def this() -> Tensor:
        return alias if (alive := reference()) is None else alive

    def extending(method: str) -> Callable[..., Tensor]:
        def call(*args: Any, **kwargs: Any) -> Tensor:
            result: Tensor = getattr(Tensor, method)(this(), *args, **kwargs)
            # FSDP's calls record no graph, which the alias would cut.
            return _extend(result, name) if result.grad_fn is None else result

        return call

    before: Any = functools.partial(_before_gather, this, name)
    before.__signature__ = inspect.signature(before)  # FSDP asks for it at every gather
    vars(shard).update(
        # FSDP pads, pins and moves the shard with these, and then looks for the extension.
        {method: extending(method) for method in ("new_zeros", "narrow", "pin_memory", "to")},
        fsdp_pre_all_gather=before,
        fsdp_post_all_gather=fsdp.after_gather,
        __reduce_ex__=lambda protocol: this().detach().__reduce_ex__(protocol),
        __deepcopy__=lambda memo: this().detach().clone(),
    )
    return shard


def _before_gather(
    this: Callable[[], Tensor],
    name: str,
    mesh: DeviceMesh,
    outer_size: torch.Size,
    outer_stride: tuple[int, ...],
    module: nn.Module,
    mp_policy: Any,
) -> fsdp.Message:
    state, weight = state_of(module), weights_of(module).get(name)
    if state is not None and weight is not None:
        if (forward := state.current_forward()) is None:
            _begin_at_fsdp_root(module)
            forward = state.current_forward()
        parameter = getattr(module, name)
        if forward is not None and (kept := forward.take_shard(weight, parameter)):
            return kept
        if weight.gathers_float8():  # unless it was tied after its conversion
            checks.compare_new_recipes([weight])
            table = scales = None
            if forward is not None:
                forward.wait_for_amaxes()
                table = forward.amaxes_of(weight, parameter)
                scales = None if table is None else forward.weight_scales[weight]
            cast = fsdp.cast_for_gather(weight, parameter, this().detach(), table, scales)
            spans = weight.spans(parameter)
            message = fsdp.before_gather(weight, cast, spans, mesh, outer_size, module)
            if forward is not None:
                forward.keep_shard(weight, parameter, message)
            return message
    shard = this().detach()
    shard = shard.to(mp_policy.param_dtype or shard.dtype)
    return fsdp.Message((fsdp.pad_shard(shard, mesh, outer_size),), None)


def _begin_at_fsdp_root(layer: nn.Module) -> None:
    """PyTorch's own `fully_shard` tells us of no root, so its first gather has to ask FSDP."""
    for root in compat.running_fsdp_roots():
        state = state_of(root)
        if (state and state.begins_before_fsdp) or layer not in set(root.modules()):
            continue
        if any(compat.fsdp_reshards_partly(module) for module in root.modules()):
            raise ValueError(checks.NO_PARTIAL_RESHARD)
        hooks.attach_before_fsdp(root)
        hooks.begin_unless_nested(root)
