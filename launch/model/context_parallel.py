"""Context parallelism: each rank holds one stretch of every sequence.

Only attention needs the other stretches. Around it, an all-to-all trades a stretch of all heads for
the whole sequence of some heads (DeepSpeed-Ulysses). So all ranks have the same causal work, and
the kernel and the masks are those of a single device.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8dist import compat
from fp8dist.launch.job import Job
from fp8dist.launch.model.families import decoder_of
from fp8dist.runtime import state_of
from fp8dist.scaling.spans import MeshAxis, mesh_axis
from fp8dist.tensor import collectives

_KEY = "parallel.cp"
_IMPLEMENTATION = "sdpa_across_ranks"


def split_sequences(job: Job, model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes a model take this rank's stretch of each sequence, and of its `position_ids`."""
    decoder, axis = decoder_of(job, model, _KEY), mesh_axis(mesh, 0)
    check(job, decoder.config)
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, functools.partial(_attention, axis))
    AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
    decoder.config._attn_implementation = _IMPLEMENTATION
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
    if config._attn_implementation != "sdpa":
        raise job.error(_KEY, f"needs sdpa attention, not {config._attn_implementation}.")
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
    """Gives the decoder its stretch's true positions, and the masks of the whole sequence."""
    from transformers.masking_utils import create_masks_for_generate

    tokens = args[0] if args else kwargs["input_ids"]
    (sequences, length), whole = tokens.shape, None
    if (positions := kwargs.get("position_ids")) is None:
        positions = torch.arange(length, device=tokens.device)[None] + axis.rank * length
    else:  # they tell where packed documents begin
        whole = compat.all_gather(positions.t().contiguous(), axis.ranks, axis.group).t()
    # Where the whole sequence needs no mask, the decoder finds that its stretch needs none either.
    like = torch.empty(sequences, length * axis.ranks, 0, device=tokens.device)
    masks = create_masks_for_generate(decoder.config, like, None, None, position_ids=whole)
    return args, kwargs | {"position_ids": positions, "attention_mask": masks}


def _attention(
    axis: MeshAxis,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (sequences, heads, stretch, width), and returns (sequences, stretch, heads, width)."""
    # Ranks that share a key-value head each get a copy of it.
    copies = axis.ranks // math.gcd(key.shape[1], axis.ranks)
    key, value = _repeat_heads(key, copies), _repeat_heads(value, copies)
    query, key, value = (_trade(x, axis, split=1, join=2) for x in (query, key, value))
    if attention_mask is not None:  # no fast kernel takes both a mask and grouped heads
        group = query.shape[1] // key.shape[1]
        key, value = _repeat_heads(key, group), _repeat_heads(value, group)
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        is_causal=attention_mask is None,
        scale=scaling,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return _trade(output.transpose(1, 2), axis, split=1, join=2), None


def _repeat_heads(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else x.repeat_interleave(times, dim=1)


def _trade(x: Tensor, axis: MeshAxis, *, split: int, join: int) -> Tensor:
    """Sends each rank its part of the dim `split`, and joins what arrives along the dim `join`."""
    parts = x.unflatten(split, (axis.ranks, -1)).movedim(split, 0)
    arrived: Tensor = _AllToAll.apply(parts, axis)
    return arrived.movedim(0, join).flatten(join, join + 1)


class _AllToAll(torch.autograd.Function):
    """Swaps the first dim with the ranks, which is its own backward."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, axis: MeshAxis) -> Tensor:
        ctx.axis = axis
        return collectives.swap([parts], axis.group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.swap([grad], ctx.axis.group)[0], None
