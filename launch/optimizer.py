"""A job's optimizer and its learning-rate schedule."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from fp8dist.launch.balance import balance_of
from fp8dist.launch.job import Job
from fp8dist.optim import Float8AdamW, initial_state


def build_optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """AdamW, without weight decay for norms and biases, and with its state already in place."""
    settings = job.optimizer
    if settings.state_dtype == "float8":
        return _with_float8_state(job, model)
    groups = [
        {"params": chosen, "weight_decay": settings.weight_decay * is_matrix}
        for parameters in by_mesh(p for p in model.parameters() if p.requires_grad)
        for is_matrix in (True, False)
        if (chosen := [p for p in parameters if (p.ndim > 1) == is_matrix])
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
    # AdamW creates state in a parameter's first step, but a checkpoint needs it to load into.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return optimizer


def _with_float8_state(job: Job, model: nn.Module) -> Float8AdamW:
    """Routers keep float32 moments: they are small, and their noise would move whole tokens."""
    settings, balance = job.optimizer, balance_of(model)
    routers = {p for r in (balance.routers if balance else ()) for p in r.module.parameters()}
    kinds: dict[tuple[float, str], list[nn.Parameter]] = {}
    for p in (p for p in model.parameters() if p.requires_grad):
        kind = (settings.weight_decay * (p.ndim > 1), "float32" if p in routers else "float8")
        kinds.setdefault(kind, []).append(p)
    groups = [
        {"params": parameters, "weight_decay": decay, "state_dtype": dtype}
        for (decay, dtype), parameters in kinds.items()
    ]
    optimizer = Float8AdamW(groups, settings.lr, settings.betas, settings.eps)
    for (_, dtype), parameters in kinds.items():
        optimizer.state.update({p: initial_state(p, dtype) for p in parameters})
    return optimizer


def learning_rate(job: Job, step: int) -> float:
    """A linear warm-up, then a decay to `min_lr_ratio` of the peak. Steps count from 1."""
    settings = job.optimizer
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    end = settings.decay_until or job.train.steps
    done = min(1.0, (step - settings.warmup_steps) / max(1, end - settings.warmup_steps))
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    floor = settings.min_lr_ratio
    return settings.lr * (floor + (1 - floor) * left[settings.decay])


def update(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()


def by_mesh(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Fused ops take one mesh at a time, and layers outside the plan lack the `tp` axis."""
    groups: dict[object, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())
