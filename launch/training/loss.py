"""The loss of one micro-batch, whose logits exist only a chunk of tokens at a time.

Each chunk runs the head, the cross-entropy and their backward, and leaves only its gradients. So
nothing is computed twice. Under tensor parallelism a rank has only its part of the vocabulary.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.kernels import loss as kernels
from fp8dist.kernels.grid import round_up
from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.model import attention
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.training.head import Head, head_of
from fp8dist.launch.training.logits import deferring_logits
from fp8dist.scaling.spans import Span

CHUNK_TOKENS = 2048
"""Each chunk adds to the head's whole gradient, so smaller ones cost time. A multiple of 128, so
that a float8 head's blocks stay as they are."""
_SKIPPED_TOKENS = 128
"""Tokens are skipped so many at a time, which keeps the matmuls' shapes few and aligned."""


def loss_of(model: nn.Module, batch: MicroBatch, *, is_kept: bool = False) -> Tensor:
    """The summed cross-entropy times the batch's weight.

    The loss is part of the forward, so the head's weight is gathered, and FSDP's backward begins
    where it should. `is_kept` says that the graph may outlast other micro-batches, and so should
    not hold the head's gradient in float32.
    """

    def to_loss(module: nn.Module, args: Any, output: Any) -> Tensor:
        return _loss(head_of(getattr(output, "logits", output)), batch, is_kept)

    with deferring_logits(model), compat.forward_hook_before_fsdp(model, to_loss):
        loss: Tensor = attention.call(model, batch)
    return loss


def _loss(head: Head, batch: MicroBatch, is_kept: bool) -> Tensor:
    source, targets = head.source.flatten(0, -2), batch.targets.flatten()
    if head.weight is None and not head.parameters and len(targets) > CHUNK_TOKENS:
        warnings.warn(
            "This job holds the logits of a whole micro-batch, since its head cannot run in "
            "chunks. See 'The loss' in docs/memory.md for the causes, or lower "
            "train.micro_batch_size if memory runs out.",
            stacklevel=1,
        )
    if head.weight is not None and batch.target_count is not None:
        source, targets = _without_others(source, targets, batch.target_count)
    is_target, chunks = targets != IGNORE, source.split(CHUNK_TOKENS)
    factors = is_target.float() * batch.weight
    sums = _Sums(head, source)
    parts = zip(chunks, targets.split(CHUNK_TOKENS), factors.split(CHUNK_TOKENS), strict=True)
    losses = torch.cat([sums.add_chunk(*part) for part in parts])
    loss = losses.where(is_target, 0.0).sum() * batch.weight
    inputs, grads = sums.of_parameters(rounded=is_kept)
    inputs += chunks if sums.of_rows else ()
    return _WithGradients.apply(loss, grads + sums.of_rows, *inputs)  # type: ignore[no-any-return]


def _without_others(source: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` tokens that have a target, and a few more. It does not wait for the device."""
    kept = round_up(max(count, 1), _SKIPPED_TOKENS)
    if kept >= len(targets):
        return source, targets
    order = (targets == IGNORE).argsort(stable=True)[:kept]
    return source.index_select(0, order), targets[order]


class _Sums:
    """The gradients that the chunks have left so far."""

    def __init__(self, head: Head, source: Tensor) -> None:
        def is_wanted(x: Tensor | None) -> bool:
            return x is not None and x.requires_grad and torch.is_grad_enabled()

        self.head, self.trained = head, [p for p in head.parameters if is_wanted(p)]
        self.wants_rows, self.wants_weight = is_wanted(source), is_wanted(head.weight)
        self.of_rows: list[Tensor] = []
        self.of_trained: list[Tensor] = []
        self.of_weight: Tensor | None = None

    def add_chunk(self, chunk: Tensor, targets: Tensor, factors: Tensor) -> Tensor:
        """Returns the loss of each token."""
        head, rows = self.head, chunk.detach().requires_grad_(self.wants_rows)
        logits, vocabulary = head.logits_of(rows)
        values = logits.detach()
        targets = targets - vocabulary.bounds()[0] if vocabulary.axes else targets
        totals, picked = _over_ranks(kernels.statistics(values, targets, head.squash), vocabulary)
        inputs = [*self.trained, rows] if self.wants_rows else self.trained
        if inputs or self.wants_weight:
            # A plain linear layer's backward does not read its output.
            in_place = head.weight is not None
            grad = kernels.gradient(
                values, targets, totals, factors, head.squash, in_place=in_place
            )
            if self.wants_weight:
                self.of_weight = kernels.add_product(self.of_weight, grad.t(), chunk.detach())
            self._add(list(torch.autograd.grad(logits, inputs, grad)) if inputs else [])
        return totals - picked

    def of_parameters(self, *, rounded: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Those that train, and their gradients."""
        grads = [total.to(p.dtype) for total, p in zip(self.of_trained, self.trained, strict=True)]
        if self.head.weight is None or self.of_weight is None:
            return [*self.trained], grads
        of_weight = self.of_weight.to(self.head.weight.dtype) if rounded else self.of_weight
        return [*self.trained, self.head.weight], [*grads, of_weight]

    def _add(self, grads: list[Tensor]) -> None:
        if self.wants_rows:
            self.of_rows.append(grads.pop())
        if self.of_trained:
            pairs = zip(self.of_trained, grads, strict=True)
            grads = [total.float().add_(grad) for total, grad in pairs]
        self.of_trained = grads


def _over_ranks(statistics: Tensor, vocabulary: Span) -> tuple[Tensor, Tensor]:
    """From `kernels.statistics` of this rank's part of the vocabulary to those of the whole."""
    for axis in vocabulary.axes:
        each = compat.all_gather(statistics[None], axis.ranks, axis.group)
        statistics = torch.stack([each[:, 0].logsumexp(0), each[:, 1].amax(0)])
    return statistics[0], statistics[1]


class _WithGradients(torch.autograd.Function):
    """Joins a loss to the graph of its inputs, whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.dtypes = [x.dtype for x in inputs]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return None, None, *(_times(known, grad, dtype) for known, dtype in pairs)


def _times(known: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies and rounds in one pass."""
    if known.dtype == dtype:
        return known * factor
    return torch.mul(known, factor, out=torch.empty_like(known, dtype=dtype))
