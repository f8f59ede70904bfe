"""Muon for the matrices of a sharded model's blocks, and AdamW for all else.

`torch.optim.Muon` takes neither stacks of experts nor other parameters beside its matrices.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist.convert import float8_kind
from fp8dist.names import is_in_block
from fp8dist.scaling.spans import spans_of

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2
"""Updates are scaled to about the size of AdamW's, so that one learning rate serves both."""


class Muon(torch.optim.Optimizer):
    """Orthogonalises the Nesterov momentum of each of `matrices`. `rest` takes its steps too."""

    def __init__(
        self,
        matrices: list[nn.Parameter],
        rest: torch.optim.Optimizer | None,
        *,
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 to below 1, not {momentum}")
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in matrices})
        self.rest = rest
        if rest is not None:  # the very same groups and states, for the schedule and checkpoints
            self.param_groups += rest.param_groups
            self.state.update(rest.state)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in (p for p in group["params"] if p.grad is not None):
            average = self.state[weight]["momentum_buffer"]
            average.lerp_(weight.grad, 1 - group["momentum"])
            update = _own_part(weight.grad.lerp(average, group["momentum"]).bfloat16())
            size = group["lr"] * _ADAMW_RMS * math.sqrt(max(weight.shape[-2:]))
            local = weight.to_local()
            local.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)
        if self.rest is not None:
            self.rest.step()


def block_matrices(model: nn.Module) -> list[nn.Parameter]:
    """The trained weights of the blocks' linear layers and experts."""
    return [
        parameter
        for name, layer in model.named_modules()
        if is_in_block(name) and float8_kind(layer)
        for key, parameter in layer.named_parameters(recurse=False)
        if parameter.requires_grad and "bias" not in key
    ]


def _own_part(direction: DTensor) -> Tensor:
    """This rank's shard of the orthogonalised matrices. Each rank works on all that it touches."""
    spans = spans_of(direction)
    if not any(span.axes for span in spans[-2:]):
        return _orthogonalised(direction.to_local())
    part = _orthogonalised(direction.full_tensor())
    for dim, span in enumerate(spans):
        part = part.narrow(dim, *span.bounds())
    return part


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Brings all singular values near 1, by a Newton-Schulz iteration."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    shape, (a, b, c) = x.shape, _COEFFICIENTS
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-7)).reshape(-1, *shape[-2:])
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(shape).mT if is_tall else x.view(shape)
