"""The loss of one micro-batch, whose logits exist only a chunk of tokens at a time.

Each chunk runs the head, the cross-entropy and their backward, and leaves only its gradients. So
nothing is computed twice. Under tensor parallelism a rank has only its part of the vocabulary.
"""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from fp8dist import compat
from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.model import attention
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.training.logits import DeferredLogits, Step, deferring_logits

CHUNK_TOKENS = 2048
"""Each chunk adds to the head's whole gradient, so smaller ones cost time. A multiple of 128, so
that a float8 head's blocks stay as they are."""


def loss_of(model: nn.Module, batch: MicroBatch) -> Tensor:
    """The summed cross-entropy times the batch's weight.

    The loss is part of the forward, so the head's weight is gathered, and FSDP's backward begins
    where it should.
    """

    def to_loss(module: nn.Module, args: Any, output: Any) -> Tensor:
        return _loss(getattr(output, "logits", output), batch.targets.flatten(), batch.weight)

    with deferring_logits(model), compat.forward_hook_before_fsdp(model, to_loss):
        loss: Tensor = attention.call(model, batch)
    return loss


def _loss(logits: Tensor, targets: Tensor, weight: float) -> Tensor:
    if isinstance(logits, DeferredLogits) and logits.computed is None:
        source, steps, parameters = logits.source, logits.steps, logits.parameters
    else:
        source = logits.whole() if isinstance(logits, DeferredLogits) else logits
        source = source.full_tensor() if isinstance(source, DTensor) else source
        steps, parameters = (), ()
    if not parameters and len(targets) > CHUNK_TOKENS:
        warnings.warn(
            "This job holds the logits of a whole micro-batch, since its head cannot run in "
            "chunks. See 'The loss' in docs/memory.md for the causes, or lower "
            "train.micro_batch_size if memory runs out.",
            stacklevel=1,
        )
    chunks = source.flatten(0, -2).split(CHUNK_TOKENS)
    wants_grad = torch.is_grad_enabled()
    trained = [p for p in parameters if p.requires_grad and wants_grad]
    losses, chunk_grads = [], []
    sums: list[Tensor] = []
    for chunk, chunk_targets in zip(chunks, targets.split(CHUNK_TOKENS), strict=True):
        rows = chunk.detach().requires_grad_(chunk.requires_grad and wants_grad)
        loss, grads = _one_chunk(rows, steps, chunk_targets, weight, trained)
        losses.append(loss)
        if rows.requires_grad:
            chunk_grads.append(grads.pop())
        sums = _accumulate(sums, grads)
    sums = [total.to(p.dtype) for total, p in zip(sums, trained, strict=True)]
    inputs = [*trained, *(chunks if chunk_grads else ())]
    return _WithGradients.apply(torch.stack(losses).sum(), sums + chunk_grads, *inputs)  # type: ignore[no-any-return]


def _one_chunk(
    rows: Tensor, steps: Sequence[Step], targets: Tensor, weight: float, trained: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Its loss, and the gradients of `trained` and then of `rows`, if they need one."""
    logits = functools.reduce(lambda x, step: step(x), steps, rows)
    if isinstance(logits, DTensor) and not all(p.is_shard(1) for p in logits.placements):
        logits = logits.full_tensor()
    with loss_parallel() if isinstance(logits, DTensor) else contextlib.nullcontext():
        loss = F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")
        del logits
        loss = (loss.to_local() if isinstance(loss, DTensor) else loss) * weight
        inputs = [*trained, rows] if rows.requires_grad else trained
        return loss.detach(), list(torch.autograd.grad(loss, inputs)) if inputs else []


def _accumulate(sums: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """Adds in float32, and empties `grads`, which are as large as the head."""
    if sums:
        sums = [total.float().add_(grad) for total, grad in zip(sums, grads, strict=True)]
    else:
        sums = grads.copy()
    grads.clear()
    return sums


class _WithGradients(torch.autograd.Function):
    """Joins a loss to the graph of its inputs, whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(known * grad for known in ctx.saved_tensors)
