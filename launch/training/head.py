"""How the loss gets the logits of a chunk of tokens, whatever kind of head a model has."""

import functools
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fp8dist.kernels.loss import Squash
from fp8dist.launch.training.logits import DeferredLogits, Step
from fp8dist.scaling.spans import Span, mesh_axis


class Head(NamedTuple):
    """The logits of any rows of `source` are `squash` of what the `steps` make of them."""

    source: Tensor
    steps: tuple[Step, ...] = ()
    squash: Squash = Squash()
    parameters: tuple[Tensor, ...] = ()
    """Those whose gradients autograd finds through the steps."""
    weight: Tensor | None = None
    """This rank's part, if the head is a plain linear layer. The loss finds its gradient itself."""
    vocabulary: Span = Span()
    """That part's place among all rows of the weight."""

    def logits_of(self, rows: Tensor) -> tuple[Tensor, Span]:
        """This rank's part of them, and its place in the vocabulary."""
        logits = functools.reduce(lambda x, step: step(x), self.steps, rows)
        if not isinstance(logits, DTensor):
            return logits, self.vocabulary
        if logits.placements == (Shard(1),):
            return logits.to_local(), _span(logits, 1)
        return logits.full_tensor(), Span()


def head_of(logits: Tensor) -> Head:
    """For what a model has returned."""
    if not isinstance(logits, DeferredLogits) or logits.computed is not None:
        logits = logits.whole() if isinstance(logits, DeferredLogits) else logits
        return Head(logits.full_tensor() if isinstance(logits, DTensor) else logits)
    if logits.squash is None:
        steps = (*logits.head, *logits.after_head)
        return Head(logits.source, steps, parameters=logits.parameters)
    head = Head(logits.source, logits.head, logits.squash, logits.parameters)
    return _unwrapped(head, *logits.linear) if logits.linear else head


def _unwrapped(head: Head, weight: Tensor, bias: Tensor | None) -> Head:
    """A plain linear head on this rank's own tensors, if it is whole or split by its outputs."""
    source, vocabulary = head.source, Span()
    tensors = [x for x in (source, weight, bias) if x is not None]
    layouts = [x.placements if isinstance(x, DTensor) else None for x in tensors]
    if layouts == [(Replicate(),), (Shard(0),), (Shard(0),)][: len(tensors)]:
        assert isinstance(source, DTensor) and isinstance(weight, DTensor)  # noqa: PT018
        source, vocabulary = source.to_local(grad_placements=[Partial()]), _span(weight, 0)
        weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None
    elif any(layouts):
        return head
    linear = functools.partial(F.linear, weight=weight.detach(), bias=bias)
    return Head(source, (linear,), head.squash, () if bias is None else (bias,), weight, vocabulary)


def _span(x: DTensor, dim: int) -> Span:
    return Span(x.shape[dim], (mesh_axis(x.device_mesh, 0),))
