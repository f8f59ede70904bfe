"""Spreads a model over the mesh: tensor parallel, activation checkpointing, compile, FSDP."""

import functools
import math
import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from torch.utils.checkpoint import checkpoint

from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.model import lora
from fp8dist.launch.model.context_parallel import split_sequences
from fp8dist.launch.model.experts import placement_of_stacks, shard_experts, split_experts
from fp8dist.launch.model.lora_parallel import with_adapters
from fp8dist.launch.model.modules import blocks, sizes
from fp8dist.launch.model.user_code import load_function
from fp8dist.names import tied_parameters
from fp8dist.parallel_styles import fully_shard_float8, transformers_plan

SPLIT_BY_TP = ("num_key_value_heads", "num_attention_heads", "intermediate_size")
"""The sizes in a model's config that `parallel.tp` must divide."""


def split_layers(job: Job, model: nn.Module, mesh: Mesh) -> None:
    """Applies context, expert and tensor parallelism to a meta model, before `shard_blocks`."""
    split_experts(job, model, mesh)
    if mesh.cp is not None:
        split_sequences(job, model, mesh.cp)
    if mesh.layout.tp > 1:
        _tensor_parallel(job, model, mesh.tp)


def shard_blocks(job: Job, model: nn.Module, mesh: Mesh, roots: Sequence[nn.Module]) -> None:
    """Applies activation checkpointing, compile and FSDP. `roots` are the model, or its stages.

    Afterwards every parameter is a DTensor, on one rank too.
    """
    policy = MixedPrecisionPolicy(compute_dtype(job, mesh.device_type), _reduce_dtype(job))
    shard = functools.partial(
        fully_shard_float8,
        mesh=mesh.fsdp,
        mp_policy=policy,
        float8_reduce=job.float8.reduce,
        reshard_after_forward=False if job.parallel.syncs_once() else None,
    )
    for block in blocks(model):
        # Wrapping `forward` leaves the parameters' names alone, and FSDP's hooks outside.
        # Checkpointing goes around the compiled block: traced, it allows no side effects, and
        # those in transformers' layers would quietly send the whole block back to eager mode.
        if job.train.compile:
            block.forward = torch.compile(block.forward)
        checkpoint_if_asked(job, block)
        shard_experts(block, mesh, shard, policy)
        shard(block, shard_placement_fn=placement_of_stacks(block, mesh.layout.fsdp))
    # The root's group takes the embedding and the head, so a tied pair stays one parameter.
    for root in roots:
        shard_experts(root, mesh, shard, policy)
        shard(root)
    # The logits may be a view. FSDP warns against changing them in place, which we never do.
    warnings.filterwarnings("ignore", rf".*\({type(model).__name__}\) returned a view")


def checkpoint_if_asked(job: Job, block: nn.Module) -> None:
    if job.train.activation_checkpointing:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def compute_dtype(job: Job, device_type: str) -> torch.dtype:
    """The dtype of activations. Master weights are float32 regardless."""
    if job.train.dtype == "auto":
        return torch.float32 if device_type == "cpu" else torch.bfloat16
    return torch.bfloat16 if job.train.dtype == "bfloat16" else torch.float32


def _reduce_dtype(job: Job) -> torch.dtype:
    if job.parallel.reduce_dtype == "float32":
        return torch.float32
    if job.float8.reduce:
        raise job.error(
            "parallel.reduce_dtype", "float8.reduce already sends gradients in float8. Choose one."
        )
    return torch.bfloat16


def _tensor_parallel(job: Job, model: nn.Module, mesh: DeviceMesh) -> None:
    tp = mesh.size()
    for key in SPLIT_BY_TP if job.model.plan is None else ():
        counts = sizes(model, key)
        if count := next((count for count in counts if count % tp), None):
            allowed = [str(n) for n in range(1, 17) if math.gcd(*counts) % n == 0]
            raise job.error(
                "parallel.tp",
                f"{tp} ranks cannot split the model's {key} of {count} evenly. "
                f"Use a divisor of it ({', '.join(allowed)}), and parallel.dp_shard for the rest.",
            )
    shared = tied_parameters(model)
    with lora.set_aside(model):
        plan = _plan(job, model)
    parallelize_module(model, mesh, with_adapters(model, plan), src_data_rank=None)
    for module in model.modules():
        if job.train.compile and isinstance(module, nn.Embedding):
            # Waits for its collective, or the first block would need a graph of its own.
            module.register_forward_hook(lambda _, inputs, output: output.clone())
    for names in shared:
        first, *others = (model.get_parameter(name) for name in names)
        if any(_layout(other) != _layout(first) for other in others):
            raise job.error("model.plan", f"{' and '.join(names)} are tied, so shard them alike.")
        for name in names[1:]:  # PyTorch's styles give each layer a parameter of its own
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, first)


def _plan(job: Job, model: nn.Module) -> dict[str, ParallelStyle]:
    if job.model.plan is not None:
        plan = load_function(job, "model.plan", job.model.plan)(model)
        if not (isinstance(plan, dict) and plan):
            raise job.error("model.plan", "must return a dict of module names and styles.")
        return plan
    try:
        return transformers_plan(model, sequence_parallel=job.parallel.sequence_parallel)
    except ValueError as error:
        raise job.error("parallel.tp", f"{error} A job takes its own plan in model.plan.") from None


def _layout(parameter: torch.Tensor) -> object:
    return parameter.placements if isinstance(parameter, DTensor) else None
