"""One backward for the layers that read a gathered input, such as q, k and v under TP.

Alone, each would all-reduce its amaxes, multiply twice, and only then would the sum of their `dx`
be scattered. Together they take one all-reduce, compute every `dx`, and compute every `dW` while
that sum travels.

The layers return pending gradients. Of the nodes that are ready, autograd runs the one that forward
made last. So the nodes that read a `dW` are made before the gather, and run after its scatter.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils.weak import WeakTensorKeyDictionary

from fp8dist import compat
from fp8dist.kernels import Operand
from fp8dist.layers import pending
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.spans import mesh_axis
from fp8dist.tensor.collectives import start_scatter_sum

Casts = list[list[Operand]]


class Joint:
    """What the layers have put off."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[CastRequest], Callable[[Casts], None]]] = []
        self.weight_gradients: list[weakref.ref[pending.Pending]] = []

    def add(self, requests: Sequence[CastRequest], receive: Callable[[Casts], None]) -> None:
        self._waiting.append((requests, receive))

    def cast(self) -> None:
        """Makes all casts that have been added."""
        waiting, self._waiting = self._waiting, []
        made = iter(cast_together(*[request for requests, _ in waiting for request in requests]))
        for requests, receive in waiting:
            receive([next(made) for _ in requests])

    def scatter(self, dim: int, grads: tuple[Tensor | None]) -> tuple[Tensor | None]:
        """Gives the gather its gradient in shards, and computes each `dW` meanwhile."""
        (grad,) = grads
        if (
            not isinstance(grad, DTensor)
            or grad.placements != (Partial(),)
            or torch.is_grad_enabled()
        ):
            return grads
        mesh = grad.device_mesh
        shard = start_scatter_sum(compat.wait(grad.to_local()), dim, mesh_axis(mesh, 0))
        while self.weight_gradients:
            pending.value_of(self.weight_gradients.pop(0)())
        return (compat.wrap_local(shard(), mesh, [Shard(dim)], grad.shape),)


class Share(NamedTuple):
    """The local tensors of one layer. Their gradients may be pending."""

    x: Tensor
    weight: Tensor
    joint: Joint


_shares = WeakTensorKeyDictionary()
"""For a gathered input, and then for the `id` of a weight: it, both their versions, and a share."""


def gather_for(layers: Sequence[nn.Linear], x: DTensor, gather: Callable[[], DTensor]) -> DTensor:
    """Returns `gather()`, the whole of `x`, ready for a joint backward of these float8 layers."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and x.requires_grad):
        return gather()  # a compiler orders the collectives itself
    mesh, (placement,) = x.device_mesh, x.placements
    weights: list[Any] = [compat.parameter(layer, "weight") for layer in layers]
    weights = [weight for weight in weights if _is_colwise(weight, mesh)]
    if not weights or mesh.size() == 1:
        return gather()
    local = [pending.Settled.apply(weight.to_local()) for weight in weights]
    whole, joint = gather(), Joint()
    if whole is x:  # its shares would keep a leaf alive
        return whole
    if isinstance(placement, Shard):
        whole.grad_fn.register_prehook(functools.partial(joint.scatter, placement.dim))  # type: ignore[union-attr]
    inputs = _Fan.apply(whole.to_local(grad_placements=[Partial()]), len(weights))
    _shares[whole] = {
        id(weight): (weight, _versions(whole, weight), Share(inputs[at], local[at], joint))
        for at, weight in enumerate(weights)
    }
    return whole


def share_of(x: Tensor, weight: Tensor) -> Share | None:
    """What `gather_for` has prepared for just these tensors, unless either has been written."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    _, versions, share = _shares.get(x, {}).get(id(weight), (None, None, None))
    return share if share is not None and versions == _versions(x, weight) else None


def _is_colwise(weight: Tensor | None, mesh: object) -> bool:
    is_there = isinstance(weight, DTensor) and weight.device_mesh == mesh
    return is_there and weight.placements == (Shard(0),)  # type: ignore[union-attr]


def _versions(x: Tensor, weight: Any) -> tuple[int, int]:
    return compat.version(x), compat.version(weight)


class _Fan(torch.autograd.Function):
    """Gives each reader an alias, so that autograd adds up no gradient before all are pending."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, readers: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.view_as(x) for _ in range(readers))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        given = [grad for grad in reversed(grads) if grad is not None]  # in autograd's order
        return functools.reduce(torch.add, map(pending.value_of, given)) if given else None, None
