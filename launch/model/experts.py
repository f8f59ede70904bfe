"""Divides a mixture's experts among the ranks: by `parallel.ep`, and then by FSDP."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import compat
from fp8dist.convert import leave_out
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job, warn
from fp8dist.layers import shared_expert
from fp8dist.layers.experts import count_experts, expert_modules, stacked_parameters
from fp8dist.parallel_styles import Float8ExpertParallel
from fp8dist.runtime import state_of


def split_experts(job: Job, model: nn.Module, mesh: Mesh) -> None:
    """Applies `parallel.ep`. It comes before the tensor-parallel plan, which adapts to it."""
    modules, layout = expert_modules(model).values(), mesh.layout
    if mesh.ep is None:
        if modules and layout.tp > 1 and job.model.plan is None and dist.get_rank() == 0:
            warn(
                f"All {layout.tp} tensor-parallel ranks hold and compute the same experts. "
                f"Set parallel.ep to {layout.tp} or more to divide that work."
            )
        return
    if not modules:
        raise job.error("parallel.ep", "this model has no expert module. Remove the key.")
    if layout.tp > 1 and job.model.plan is not None:
        raise job.error(
            "model.plan",
            "cannot be combined with parallel.ep, which must know that each tensor-parallel rank "
            "routes its own tokens. Remove one of them.",
        )
    for name in () if job.train.compile else expert_modules(model):
        shared_expert.overlap(model.get_submodule(name.rpartition(".")[0]))
    style = Float8ExpertParallel(ranks_per_batch=layout.tp)
    for experts in modules:
        if (count := count_experts(experts)) % layout.ep:
            raise job.error(
                "parallel.ep",
                f"{layout.ep} does not divide a layer's {count} experts. Use a divisor of that, "
                "and FSDP will shard each rank's experts further.",
            )
        if state_of(experts) is None:
            leave_out(experts, "float8.recipe is none")
        try:
            parallelize_module(experts, mesh.ep, style, src_data_rank=None)
        except ValueError as error:
            raise job.error("parallel.ep", str(error)) from None


def shard_experts(
    block: nn.Module, mesh: Mesh, shard: Callable[..., Any], policy: MixedPrecisionPolicy
) -> None:
    """Gives the experts that `parallel.ep` has divided an FSDP group, of the ranks that match."""
    if mesh.expert_fsdp is not None:
        modules = expert_modules(block).values()
        for experts in (m for m in modules if not isinstance(m, FSDPModule)):
            shard(
                experts,
                mesh=mesh.expert_fsdp,
                mp_policy=replace(policy, cast_forward_inputs=False),  # float32 routing weights
                shard_placement_fn=placement_of_stacks(experts, mesh.layout.efsdp),
            )


def placement_of_stacks(module: nn.Module, shards: int) -> Callable[[nn.Parameter], Shard | None]:
    """FSDP pads dim 0 to a multiple of its ranks. With few experts, it splits each one instead."""
    stacks = {p for e in expert_modules(module).values() for p in stacked_parameters(e).values()}

    def placement(parameter: nn.Parameter) -> Shard | None:
        local = compat.local_tensor(parameter)
        if parameter in stacks and len(local) % shards and local.shape[1] % shards == 0:
            return Shard(1)
        return None

    return placement
