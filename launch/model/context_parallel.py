"""Context parallelism: each rank holds one stretch of every sequence.

Only attention needs the other stretches. Around it, an all-to-all trades a stretch of all heads for
the whole sequence of some heads (DeepSpeed-Ulysses). So all ranks have the same causal work, and
the kernel and what it sees are those of a single device.

Nothing in a model says whether its tokens meet only in attention, so a trial finds that out.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from fp8dist import compat
from fp8dist.launch.attention.kernels import repeat_heads
from fp8dist.launch.job import Job
from fp8dist.launch.model import attention, hub
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.stand_in import Unfit, agree, trial
from fp8dist.runtime import state_of
from fp8dist.scaling.spans import MeshAxis, mesh_axis

_KEY = "parallel.cp"
_IMPLEMENTATION = f"{attention.NAME}_across_ranks"
_STRETCH = 11
"""The tokens of a rank in the trial. No other size in a model is likely to equal it."""


def split_sequences(job: Job, model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes a model take this rank's stretch of each sequence, and of its `position_ids`."""
    check(job, model)
    axis = mesh_axis(mesh, 0)
    attend = functools.partial(_attention, axis)
    mask = functools.partial(attention.mask, stretches=axis.ranks)
    attention.install(hub.text_config(model), _IMPLEMENTATION, attend, mask)
    for entry in (model, *model.children()):  # a pipeline calls the decoder by itself
        if hasattr(entry, "_supports_attention_backend"):
            entry.register_forward_pre_hook(functools.partial(_place, axis), with_kwargs=True)
    if (state := state_of(model)) is not None:
        state.model.context_parallel = axis


def check(job: Job, model: nn.Module) -> None:
    """Raises if the model's attention cannot be split as the job asks."""
    ranks = job.parallel.cp * job.parallel.tp
    for heads in _heads(job, model):
        if heads % ranks:
            raise job.error(
                _KEY, f"parallel.cp × parallel.tp is {ranks}, and must divide the {heads} heads."
            )


@trial(_KEY)
def _heads(job: Job, model: Any) -> set[int]:
    """How many the layers have. The trial stacks two ranks' stretches as further sequences."""
    _check_config(config := hub.text_config(model), "attn_implementation" in job.model.config)
    heads: set[int] = set()

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        given = {name for name, option in options.items() if isinstance(option, Tensor)}
        if isinstance(attention_mask, Tensor) or given - {"position_ids", "s_aux"}:
            raise Unfit("its attention takes a mask or scores of its own")
        heads.add(query.shape[1])
        query, key, value = (torch.cat([x[0::2], x[1::2]], dim=2) for x in (query, key, value))
        output, _ = attention.attend(module, query, key, value, attention_mask, **options)
        return output.unflatten(1, (2, -1)).flatten(0, 1), None

    def mask(*, batch_size: int, **request: Any) -> Any:
        return attention.mask(stretches=2, batch_size=batch_size // 2, **request)

    tokens = torch.arange(16, 16 + 4 * _STRETCH).view(2, -1)
    whole = attention.logits_of(model, MicroBatch(tokens, tokens, tokens, 0.0, (0,)))
    attention.install(config, f"{_IMPLEMENTATION}_on_trial", attend, mask)
    tokens, positions = tokens.view(4, -1), torch.arange(2 * _STRETCH).repeat(2).view(4, -1)
    batch = MicroBatch(tokens, tokens, positions, 0.0, (0,), (2 * _STRETCH,) * 2)
    with _CountingFrom(max(job.data.sequence_length - _STRETCH, 0)):
        split = attention.logits_of(model, batch)
    if not agree(split.reshape(whole.shape), whole):
        raise Unfit("its tokens meet outside attention, or it counts them without position_ids")
    return heads


class _CountingFrom(TorchFunctionMode):
    """Shifts a model's own count of a stretch's tokens, whose effect may begin only late."""

    def __init__(self, start: int) -> None:
        self.start = start

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result + self.start if func is torch.arange and len(result) == _STRETCH else result


def _check_config(config: Any, is_chosen: bool) -> None:
    """For what a short trial would not show."""
    if (chosen := config._attn_implementation) not in ("sdpa", attention.NAME):
        advice = ". Leave attn_implementation unset" if is_chosen else ""
        raise Unfit(f"that needs the job's own attention, not {chosen}{advice}")
    looks_ahead = getattr(config, "use_bidirectional_attention", None)
    if looks_ahead not in (None, False, "vision") or not getattr(config, "is_causal", True):
        raise Unfit("its attention is bidirectional")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope] if "rope_type" in rope else rope.values():
        kind = isinstance(settings, dict) and settings.get("rope_type")
        if kind in ("dynamic", "longrope"):
            raise Unfit(
                f"the rope type '{kind}' picks its frequencies by the last position, which "
                "differs between the ranks"
            )


def _place(
    axis: MeshAxis, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gives a model its stretch's true positions, unless packed documents have their own."""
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
    attention_mask: Any,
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
    output, _ = attention.attend(module, query, key, value, attention_mask, s_aux=sinks, **options)
    return _trade(output, axis, split=1, join=2), None


def _trade(x: Tensor, axis: MeshAxis, *, split: int, join: int) -> Tensor:
    """Sends each rank its part of the dim `split`, and joins what arrives along the dim `join`."""
    parts = x.unflatten(split, (axis.ranks, -1)).movedim(split, 0)
    arrived = compat.differentiable_all_to_all(parts.contiguous(), axis.group)
    return arrived.movedim(0, join).flatten(join, join + 1)
