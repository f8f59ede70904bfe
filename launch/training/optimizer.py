"""A job's optimizer."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fp8dist.launch.job import Job, JobError
from fp8dist.launch.model.user_code import load_function
from fp8dist.launch.training.balance import routers_of
from fp8dist.launch.training.muon import Muon, block_matrices
from fp8dist.optim import Float8AdamW, initial_state


def build_optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """The job's optimizer, without weight decay for norms and biases."""
    settings, trained = job.optimizer, [p for p in model.parameters() if p.requires_grad]
    if settings.state_dtype == "float8":
        return _with_float8_state(job, model, trained)
    if settings.name == "adamw":
        return _adamw(job, model, trained)
    try:
        return (_users_own if settings.is_users() else _muon)(job, model, trained)
    except JobError:
        raise
    except (TypeError, ValueError) as error:
        key = "optimizer.options" if settings.options else "optimizer.name"
        raise job.error(key, f"cannot build {settings.name}: {error}") from None


def create_state(optimizer: torch.optim.Optimizer) -> None:
    """Has a user's optimizer make its state by a step, so that a checkpoint can load into it."""
    if not optimizer.state:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.zeros_like(parameter)
        update(optimizer, 0.0)
        optimizer.zero_grad()


def _matrices(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that decay. Experts' biases, and some norms, have two dims as well."""
    return {
        parameter
        for module in model.modules()
        if not re.search(r"Norm(Gated|\dd)?$", type(module).__name__)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in name.split("_")
    }


def _groups(job: Job, model: nn.Module, trained: list[nn.Parameter]) -> list[dict[str, Any]]:
    matrices = _matrices(model)
    return [
        {"params": chosen, "weight_decay": job.optimizer.weight_decay * is_matrix}
        for parameters in by_mesh(trained)
        for is_matrix in (True, False)
        if (chosen := [p for p in parameters if (p in matrices) == is_matrix])
    ]


def _muon(job: Job, model: nn.Module, trained: list[nn.Parameter]) -> Muon:
    settings, matrices = job.optimizer, dict.fromkeys(block_matrices(model))
    if not matrices:
        raise job.error("optimizer.name", "muon found no linear layer in a list of blocks.")
    others = [p for p in trained if p not in matrices]
    rest = _adamw(job, model, others) if others else None
    return Muon(
        [*matrices], rest, lr=settings.lr, weight_decay=settings.weight_decay, **settings.options
    )


def _users_own(job: Job, model: nn.Module, trained: list[nn.Parameter]) -> torch.optim.Optimizer:
    """It gets `lr`, and `betas` and `eps` if the job sets them."""
    settings, kind = job.optimizer, load_function(job, "optimizer.name", job.optimizer.name)
    given = {k: getattr(settings, k) for k in ("betas", "eps") if k in settings.model_fields_set}
    optimizer = kind(_groups(job, model, trained), lr=settings.lr, **given, **settings.options)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise job.error("optimizer.name", f"gave a {type(optimizer).__name__}, not an optimizer.")
    return optimizer


def _adamw(job: Job, model: nn.Module, trained: list[nn.Parameter]) -> torch.optim.AdamW:
    settings, groups = job.optimizer, _groups(job, model, trained)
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


def _with_float8_state(job: Job, model: nn.Module, trained: list[nn.Parameter]) -> Float8AdamW:
    """Routers keep float32 moments: they are small, and their noise would move whole tokens."""
    settings = job.optimizer
    routers = {p for router in routers_of(model) for p in router.module.parameters()}
    groups: list[dict[str, Any]] = [
        group | {"state_dtype": dtype}
        for dtype, chosen in (("float8", {*trained} - routers), ("float32", routers))
        for group in _groups(job, model, [p for p in trained if p in chosen])
    ]
    optimizer = Float8AdamW(groups, settings.lr, settings.betas, settings.eps)
    for group in groups:
        optimizer.state.update({p: initial_state(p, group["state_dtype"]) for p in group["params"]})
    return optimizer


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
