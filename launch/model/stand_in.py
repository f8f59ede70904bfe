"""A job's model on the CPU with weights that take no memory, to find out what the model does.

They have an ordinary size. A new model's own can be so small that a fault looks like rounding, and
grows only in training.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8dist.launch.job import Job, JobError
from fp8dist.launch.model import attention, hub, weights
from fp8dist.launch.model.build import Constructor, constructor
from fp8dist.launch.model.refusals import cause_of
from fp8dist.layers.experts import expert_modules

T = TypeVar("T")
ROUNDING = 1e-3
_RANK = 32
_LARGE = 1 << 24
# Llama 4 counts tokens up to these, and a trial's sequences are shorter than their real values.
_SPANS = ("floor_scale", "attention_chunk_size")


class Unfit(Exception):
    """Says what a model does that a layout cannot split."""


@contextlib.contextmanager
def standing_in(job: Job, construct: Constructor) -> Iterator[Any]:
    """The model, which runs in seconds whatever its size. The random state is left as it was."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with _LargeOnMeta():
            skeleton = weights.skeleton(construct, torch.device("cpu"))
        model = _with_random_weights(job, skeleton)
        with _CheapWeights():
            yield model


def agree(ours: Tensor, expected: Tensor) -> bool:
    return bool((ours - expected).abs().mean() <= ROUNDING * expected.std())


def trial(key: str) -> Callable[[Callable[[Job, Any], T]], Callable[[Job, Any], T]]:
    """Runs a function on the stand-in of a job's model, once. A failure is an error about `key`."""

    def decorate(function: Callable[[Job, Any], T]) -> Callable[[Job, Any], T]:
        known: dict[object, T | str] = {}  # a search asks for each of its layouts

        @functools.wraps(function)
        def attempt(job: Job, model: Any) -> T:
            found: T | str = "it is not a transformers model"
            if hasattr(model, "_supports_attention_backend"):
                settings = job.model.model_dump_json(), job.data.sequence_length
                if (case := (model.config.to_json_string(), *settings)) not in known:
                    known[case] = _outcome(job, function)
                found = known[case]
            if isinstance(found, str):
                raise job.error(
                    key,
                    f"cannot split a {type(model).__name__}: {found}. "
                    "Use parallel.tp or parallel.dp_shard instead.",
                )
            return found

        return attempt

    return decorate


def _outcome(job: Job, function: Callable[[Job, Any], T]) -> T | str:
    try:
        with standing_in(job, constructor(job)) as model:
            return function(job, model)
    except (Unfit, JobError) as error:
        return str(error).rstrip(".")
    except Exception as error:  # what cannot be tried might train wrongly
        return f"a trial of that on the CPU failed ({cause_of(error)})"


def _with_random_weights(job: Job, model: nn.Module) -> nn.Module:
    """Each row of a weight is the last one, shifted."""
    attention.replace_attention(job, model)
    for holder in (hub.text_config(model), *model.modules()):
        for name in _SPANS:
            if (getattr(holder, name, None) or math.inf) <= job.data.sequence_length:
                setattr(holder, name, 3)
    for experts in expert_modules(model).values():  # they take each token alone
        experts.forward = lambda hidden, *_, **__: hidden
    torch.manual_seed(0)
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            values = torch.randn(sum(weight.shape) + 1) / math.sqrt(math.prod(weight.shape[1:]))
            values = values if weight.ndim > 1 else 1 + values.tanh() / 2
            shifted = values.as_strided(weight.shape, (1,) * weight.ndim)
            setattr(module, name, made.setdefault(weight, nn.Parameter(shifted, False)))
    return model.eval()


class _LargeOnMeta(TorchFunctionMode):
    """A stack of experts may not fit the host, even until it becomes a parameter."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.empty, torch.zeros):
            meta = func(*args, **(kwargs or {}) | {"device": "meta"})
            if meta.numel() > _LARGE:
                return meta
        return func(*args, **kwargs or {})


class _CheapWeights(TorchFunctionMode):
    """Reads only a few rows and columns of a large weight."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding:
            return args[1][args[0] % len(args[1])]  # a vocabulary may lack a trial's tokens
        if func is F.linear and args[1].ndim == 2 and min(args[1].shape) > _RANK:
            x, weight, *rest = args
            gain = math.sqrt(weight.shape[1] / _RANK)
            args = (F.linear(x, weight[:_RANK]) * gain, weight[:, :_RANK], *rest)
        return func(*args, **kwargs or {})
