"""The cross-entropy of a local matrix of logits, which never exists in float32.

One pass finds two numbers for each token. From those, and from other ranks' if they hold the rest
of the vocabulary, a second pass turns the logits into their gradient.
"""

import torch
from torch import Tensor

from fp8dist.kernels import backend, hardware
from fp8dist.kernels.loss import reference
from fp8dist.kernels.loss.reference import Squash


def statistics(logits: Tensor, targets: Tensor, squash: Squash) -> Tensor:
    """Each row's log-sum-exp, above its target's logit. That is -inf if the row lacks it."""
    if _uses_triton(logits):
        from fp8dist.kernels.loss.kernels import launch_statistics

        return launch_statistics(logits, targets, squash)
    return reference.statistics(logits, targets, squash)


def gradient(
    logits: Tensor,
    targets: Tensor,
    totals: Tensor,
    factors: Tensor,
    squash: Squash,
    *,
    in_place: bool = False,
) -> Tensor:
    """Of the rows' losses times their `factors`. `totals` are their whole log-sum-exps."""
    out = logits if in_place else logits.new_empty(logits.shape)
    if _uses_triton(logits):
        from fp8dist.kernels.loss.kernels import launch_gradient

        return launch_gradient(logits, targets, totals, factors, squash, out)
    return out.copy_(reference.gradient(logits, targets, totals, factors, squash))


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Adds `a @ b` to a float32 `total`, or begins one. NVIDIA's matmul does the adding itself."""
    widens = a.is_cuda and torch.float32 in hardware.support(a.device).bf16_outputs
    if widens and a.dtype.itemsize == 2:
        if total is None:
            return torch.mm(a, b, torch.float32)
        return torch.addmm(total, a, b, torch.float32, out=total)
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)


def _uses_triton(logits: Tensor) -> bool:
    return backend.uses_triton(logits) and logits.numel() > 0
