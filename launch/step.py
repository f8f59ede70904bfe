"""One step of training: gradients, clipping, and AdamW on its schedule."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from fp8dist.launch.data.batches import MicroBatch
from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.job import Job
from fp8dist.launch.seeds import seed_everything


def build_optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """AdamW, without weight decay for norms and biases, and with its state already in place."""
    settings = job.optimizer
    groups = [
        {"params": chosen, "weight_decay": settings.weight_decay * is_matrix}
        for parameters in _by_mesh(p for p in model.parameters() if p.requires_grad)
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


def compute_gradients(
    job: Job, model: nn.Module, batches: Sequence[MicroBatch]
) -> tuple[Tensor, Tensor]:
    """Accumulates and clips gradients, without waiting for the device.

    Returns this rank's loss, whose average over ranks is the global batch's mean, and the global
    gradient norm before clipping.
    """
    assert isinstance(model, FSDPModule)
    model.zero_grad()
    losses = []
    for batch in batches:
        model.set_requires_all_reduce(batch is batches[-1])  # replicas meet once a step
        loss = _loss(model, batch)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum(), _clip(model, job.optimizer.max_grad_norm)


def update(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()


def evaluate(model: nn.Module, batches: Iterable[MicroBatch]) -> Tensor:
    """This rank's loss, whose average over ranks is the mean over all targets of `batches`."""
    with evaluating(model):
        return torch.stack([_loss(model, batch) for batch in batches]).sum()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For forwards that leave the model as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    for module, training in modes.items():
        module.training = training
        # Without a backward, FSDP keeps the root's parameters gathered.
        if isinstance(module, FSDPModule):
            module.reshard()


def logits_of(model: nn.Module, batch: MicroBatch) -> Tensor:
    seed_everything(*batch.seed)
    is_transformers = hasattr(model, "generation_config")
    # transformers separates packed documents by their positions only if it has neither a
    # key-value cache nor an attention mask.
    options: dict[str, object] = {"use_cache": False} if is_transformers else {}
    if batch.is_packed and (
        is_transformers or "position_ids" in signature(model.forward).parameters
    ):
        options["position_ids"] = batch.positions
    output = model(batch.inputs, **options)
    logits: Tensor = getattr(output, "logits", output)
    return logits.full_tensor() if isinstance(logits, DTensor) else logits


def _loss(model: nn.Module, batch: MicroBatch) -> Tensor:
    logits, targets = logits_of(model, batch).flatten(0, 1).float(), batch.targets.flatten()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum") * batch.weight


def _clip(model: nn.Module, max_norm: float | None) -> Tensor:
    # `clip_grad_norm_` cannot mix meshes, and would take a collective for each mesh axis.
    parameters = [p for p in model.parameters() if p.grad is not None]
    shards: dict[int, list[Tensor]] = {}
    for grad in (p.grad for p in parameters):
        assert isinstance(grad, DTensor)
        axes = zip(grad.device_mesh.shape, grad.placements, strict=True)
        pieces = math.prod(size for size, placement in axes if not placement.is_replicate())
        shards.setdefault(dist.get_world_size() // pieces, []).append(grad.to_local())
    squares = [get_total_norm(local).square() / copies for copies, local in shards.items()]
    dist.all_reduce(total := torch.stack(squares).sum())
    if max_norm is not None:
        for group in _by_mesh(parameters):
            clip_grads_with_norm_(group, max_norm, total.sqrt())
    return total.sqrt()


def _by_mesh(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Fused ops take one mesh at a time, and layers outside the plan lack the `tp` axis."""
    groups: dict[object, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())
