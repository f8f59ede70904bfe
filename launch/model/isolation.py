"""Finds out whether a model keeps packed documents apart, since one that does not never says so."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8dist.launch.job import Job
from fp8dist.launch.model import attention, families, hub, weights
from fp8dist.launch.model.attention import logits_of
from fp8dist.launch.model.build import constructor
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import evaluating
from fp8dist.layers.experts import expert_modules

_LENGTH = 16
_ROUNDING = 1e-3
_RANK = 32
# Llama 4 counts tokens up to these, and the probe's documents are shorter than their real values.
_SPANS = ("floor_scale", "attention_chunk_size")


def separates(job: Job) -> bool | None:
    """Whether a packed document's logits are those that it has alone. `None` if that is unknown.

    It asks a stand-in of the model on the CPU, with weights of an ordinary size. A new model's own
    can be so small that a leak looks like rounding, and grows only in training.
    """
    if job.model.factory is None:
        config = hub.load_config(job)
        is_own = not job.model.trust_remote_code and "attn_implementation" not in job.model.config
        if is_own and config.model_type in families.FAMILIES:
            return True
    construct = constructor(job)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            model = _stand_in(job, weights.skeleton(construct, torch.device("cpu")))
            first, second = torch.arange(16, 16 + _LENGTH).chunk(2)
            rows = torch.stack([torch.cat([first, second]), torch.cat([second, first])])
            with _CheapWeights():
                alone, packed = (logits_of(model, _packed(row[None])).float() for row in rows)
        except Exception:  # its kernels may need a GPU
            return None
    difference = (packed.roll(_LENGTH // 2, 1) - alone).abs().mean()
    return bool(difference <= _ROUNDING * alone.std()) if difference.isfinite() else None


def refusal(job: Job) -> Exception:
    chosen = job.model.config.get("attn_implementation")
    culprit = f"this model with the attn_implementation {chosen}" if chosen else "this model"
    return job.error(
        "data.packing",
        f"packed documents would see each other, because {culprit} does not separate them by "
        f"position_ids. {'Leave that unset, or set' if chosen else 'Set'} data.packing=single "
        "to give each a sequence of its own. A run that began packed has to start again.",
    )


def check_isolation(job: Job, model: nn.Module, top_token: int, device: torch.device) -> None:
    """Tests the kernels of the device: the second of two documents must not notice the first.

    The change is a swap between two sequences, so float8's scales stay as they were.
    """
    half = min(_LENGTH, job.data.sequence_length) // 2
    if not half:
        return
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(top_token + 1, (2, 2 * half), generator=generator).to(device)
    inputs[1, half:] = inputs[0, half:]
    with evaluating(model), torch.compiler.set_stance("force_eager"):
        before, after = (
            logits_of(model, _packed(rows, job.parallel.cp)).float()
            for rows in (inputs, inputs.flip(0))
        )
    changed, kept = (after - before).abs().chunk(2, dim=1)
    if kept.mean() > _ROUNDING * changed.mean():
        raise refusal(job)


def _packed(rows: Tensor, stretches: int = 1) -> MicroBatch:
    """Two documents in each row. Under context parallelism, each rank has such a stretch."""
    count, half = len(rows), rows.shape[1] // 2
    positions = torch.arange(half, device=rows.device).repeat(count, 2)
    return MicroBatch(rows, rows, positions, 0.0, (0,), (half,) * 2 * count * stretches)


def _stand_in(job: Job, model: nn.Module) -> nn.Module:
    """Gives a model random weights that take no memory: each row is the last one, shifted."""
    attention.replace_attention(job, model)
    for holder in (hub.text_config(model), *model.modules()):
        for name in _SPANS:
            if (getattr(holder, name, None) or math.inf) <= job.data.sequence_length:
                setattr(holder, name, 3)
    for experts in expert_modules(model).values():  # they take each token alone
        experts.forward = lambda hidden, *_, **__: hidden
    torch.manual_seed(0)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            values = torch.randn(sum(weight.shape) + 1) / math.sqrt(math.prod(weight.shape[1:]))
            values = values if weight.ndim > 1 else 1 + values.tanh() / 2
            shifted = values.as_strided(weight.shape, (1,) * weight.ndim)
            setattr(module, name, nn.Parameter(shifted, requires_grad=False))
    return model.eval()


class _CheapWeights(TorchFunctionMode):
    """Reads only a few rows and columns of a large weight, so that any model runs in seconds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding:
            return args[1][args[0]]
        if func is F.linear and args[1].ndim == 2 and min(args[1].shape) > _RANK:
            x, weight, *rest = args
            gain = math.sqrt(weight.shape[1] / _RANK)
            args = (F.linear(x, weight[:_RANK]) * gain, weight[:, :_RANK], *rest)
        return func(*args, **kwargs or {})
