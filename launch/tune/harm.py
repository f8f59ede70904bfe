"""Runs a converted model with any choice of its layers in float8, and measures the harm."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.model.attention import logits_of
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import evaluating
from fp8dist.layers import Float8Layer
from fp8dist.names import class_before
from fp8dist.runtime import weights_of


class Gap(NamedTuple):
    """How far a model with float8 layers is from the one without, in nats for each target."""

    kl: float
    loss: float
    """The rise of the loss. It scatters around the KL divergence, which is far less noisy."""
    loss_error: float
    """The standard error of `loss`, with the targets taken as independent."""
    baseline: float
    """The loss in high precision."""

    def percent(self, nats: float) -> float:
        return 100 * nats / self.baseline


class HarmMeter:
    """Takes over the float8 layers of `model` for good. Make it before FSDP shards the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model.requires_grad_(False).eval()
        self.layers = {name: m for name, m in model.named_modules() if isinstance(m, Float8Layer)}
        self._in_float8: Collection[str] = ()
        self._harms: dict[str, Tensor] = {}
        """While ranking, a leaf for each layer, whose gradient is that layer's harm."""
        for name, layer in self.layers.items():
            for weight in weights_of(layer).values():
                weight.wants_float8_gather = False  # the plain forward needs the exact weight
            plain = class_before(type(layer), Float8Layer)
            forwards = layer.forward, functools.partial(plain.forward, layer)
            layer.forward = functools.partial(self._forward, name, *forwards)

    def harms(self, batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Predicts the KL divergence that each layer alone would cause, from one backward.

        If float8 changes a layer's output by `Δy`, that is half the mean of `(g · Δy)²` over the
        tokens, where `g` is the gradient of a loss whose labels the model itself has drawn.
        """
        device = batches[0].inputs.device
        total = torch.zeros(len(self.layers), device=device, requires_grad=True)
        for batch in batches:
            self._harms = dict(zip(self.layers, total.unbind(), strict=True))
            logits = _logits_at_targets(self.model, batch)
            labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
            # Harm is quadratic in the gradient.
            (F.cross_entropy(logits, labels, reduction="sum") * math.sqrt(batch.weight)).backward()
        self._harms = {}
        assert total.grad is not None
        return dict(zip(self.layers, _mean_over_ranks(total.grad).tolist(), strict=True))

    def gaps(self, batches: Iterable[MicroBatch], choices: Sequence[Collection[str]]) -> list[Gap]:
        """Measures the model for each choice of the layers that stay in high precision."""
        sums = []
        with evaluating(self.model):
            for batch in batches:
                exact = self._log_probabilities(batch, self.layers)
                rows = [_compare(batch, exact, self._log_probabilities(batch, c)) for c in choices]
                sums.append(torch.stack(rows) * batch.weight)
        means = _mean_over_ranks(torch.stack(sums).sum(0)).tolist()
        return [Gap(kl, loss, math.sqrt(variance), base) for kl, loss, variance, base in means]

    def _log_probabilities(self, batch: MicroBatch, left_out: Collection[str]) -> Tensor:
        self._in_float8 = self.layers.keys() - set(left_out)
        return _logits_at_targets(self.model, batch).log_softmax(-1)

    def _forward(
        self,
        name: str,
        in_float8: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not self._harms:
            return (in_float8 if name in self._in_float8 else plain)(*args, **kwargs)
        output = plain(*args, **kwargs)
        with torch.no_grad():
            change = in_float8(*args, **kwargs) - output
        return _Harm.apply(output, change, self._harms[name])  # type: ignore[no-any-return]


class _Harm(torch.autograd.Function):
    """Passes `output` through, and hands the harm of `change` to `total` as its gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, change: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(change)
        return output.clone()  # the model may write to it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        (change,) = ctx.saved_tensors
        return grad, None, (grad.float() * change).sum(-1).square().sum() / 2


def _logits_at_targets(model: nn.Module, batch: MicroBatch) -> Tensor:
    return logits_of(model, batch)[batch.targets != IGNORE].float()


def _compare(batch: MicroBatch, exact: Tensor, rounded: Tensor) -> Tensor:
    """The sums over the targets behind a `Gap`, from two tables of log-probabilities."""
    targets = batch.targets[batch.targets != IGNORE]
    before, after = (F.nll_loss(table, targets, reduction="none") for table in (exact, rounded))
    kl = F.kl_div(rounded, exact, reduction="sum", log_target=True)
    # The variance of a mean has the number of targets twice, and `weight` holds it once.
    variance = (after - before).square().sum() * batch.weight / dist.get_world_size()
    return torch.stack([kl, (after - before).sum(), variance, before.sum()])


def _mean_over_ranks(figures: Tensor) -> Tensor:
    dist.all_reduce(figures)
    return figures / dist.get_world_size()
