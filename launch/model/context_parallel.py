"""Context parallelism: each rank holds one stretch of every sequence.

Only attention needs the other stretches. Around it, an all-to-all trades a stretch of all heads for
the whole sequence of some heads (DeepSpeed-Ulysses). So all ranks have the same causal work, and
the kernel and what it sees are those of a single device.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8dist import compat
from fp8dist.launch.attention.kernels import repeat_heads
from fp8dist.launch.job import Job
from fp8dist.launch.model import attention
from fp8dist.launch.model.families import decoder_of
from fp8dist.runtime import state_of
from fp8dist.scaling.spans import MeshAxis, mesh_axis

_KEY = "parallel.cp"
_IMPLEMENTATION = f"{attention.NAME}_across_ranks"


def split_sequences(job: Job, model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes a model take this rank's stretch of each sequence, and of its `position_ids`."""
    decoder, axis = decoder_of(job, model, _KEY), mesh_axis(mesh, 0)
    check(job, decoder.config)
    attend = functools.partial(_attention, axis)
    mask = functools.partial(attention.mask, stretches=axis.ranks)
    attention.install(decoder.config, _IMPLEMENTATION, attend, mask)
    decoder.register_forward_pre_hook(functools.partial(_place, axis), with_kwargs=True)
    if (state := state_of(model)) is not None:
        state.model.context_parallel = axis


def check(job: Job, config: Any) -> None:
    """Raises if the attention that a config describes cannot be split as the job asks."""
    cp, tp, heads = job.parallel.cp, job.parallel.tp, config.num_attention_heads
    if heads % (cp * tp):
        raise job.error(
            _KEY, f"parallel.cp × parallel.tp is {cp * tp}, and must divide the {heads} heads."
        )
    if (chosen := config._attn_implementation) not in ("sdpa", attention.NAME, _IMPLEMENTATION):
        raise job.error(
            _KEY, f"needs the job's own attention, not {chosen}. Leave attn_implementation unset."
        )
    looks_ahead = getattr(config, "use_bidirectional_attention", False)
    if looks_ahead or not getattr(config, "is_causal", True):
        raise job.error(_KEY, "needs causal attention, and this model's is bidirectional.")
    rope = config.rope_parameters
    for settings in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (kind := settings["rope_type"]) in ("dynamic", "longrope"):
            raise job.error(
                _KEY,
                f"the rope type '{kind}' picks its frequencies by the last position, which "
                "differs between the ranks. Use parallel.tp instead.",
            )


def _place(
    axis: MeshAxis, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gives the decoder its stretch's true positions, unless packed documents have their own."""
    if kwargs.get("position_ids") is not None:
        return args, kwargs
    tokens = args[0] if args else kwargs["input_ids"]
    positions = torch.arange(length := tokens.shape[1], device=tokens.device) + axis.rank * length
    return args, kwargs | {"position_ids": positions[None]}


def _attention(
    axis: MeshAxis,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Any,
    *,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (sequences, heads, stretch, width), and returns (sequences, stretch, heads, width)."""
    # Ranks that share a key-value head each get a copy of it.
    copies = axis.ranks // math.gcd(key.shape[1], axis.ranks)
    key, value = repeat_heads(key, copies), repeat_heads(value, copies)
    query, key, value = (_trade(x, axis, split=1, join=2) for x in (query, key, value))
    sinks = None if s_aux is None else s_aux.chunk(axis.ranks)[axis.rank]
    output, _ = attention.attend(module, query, key, value, seen, s_aux=sinks, **options)
    return _trade(output, axis, split=1, join=2), None


def _trade(x: Tensor, axis: MeshAxis, *, split: int, join: int) -> Tensor:
    """Sends each rank its part of the dim `split`, and joins what arrives along the dim `join`."""
    parts = x.unflatten(split, (axis.ranks, -1)).movedim(split, 0)
    arrived = compat.differentiable_all_to_all(parts.contiguous(), axis.group)
    return arrived.movedim(0, join).flatten(join, join + 1)
