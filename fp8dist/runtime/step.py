"""The end of a step: kept casts of weights expire, and delayed scaling's histories advance.

Casts expire after any optimizer's step. A model's histories advance if the model may have run, and
the optimizer holds one of its parameters. If no optimizer holds any, as when the model is frozen or
trained through master copies, each one counts. Advancing twice changes nothing.
"""

import functools
import gc
from collections.abc import Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8dist import compat
from fp8dist.runtime import checks
from fp8dist.runtime.model import ModelState, weights_under
from fp8dist.scaling import delayed
from fp8dist.scaling.spans import joint_groups
from fp8dist.weights import WeightState


def watch(root: nn.Module) -> None:
    """`watch_optimizers`, if a layer under `root` keeps anything from one forward to the next."""
    if any(w.histories or w.config.reuse_weight_cast for w in weights_under(root.modules())):
        watch_optimizers()


@functools.cache
def watch_optimizers() -> None:
    """Has the step of every `torch.optim` optimizer end the models' steps."""
    register_optimizer_step_post_hook(_after_step)


def end_by_hand(
    models: Iterable[ModelState], weights: Container[WeightState], group: dist.ProcessGroup | None
) -> None:
    """Ends the step of these `weights`. `group` names further ranks that share their histories."""
    due = []
    for model in models:
        model.expire_casts()
        if _may_have_run(model, None):
            due += [(model, weight) for weight in model.weights() if weight in weights]
            model.ran_backward &= any(weight not in weights for weight in model.weights())
    _advance(due, group)


@compat.never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    # Meeting an optimizer is a collective, and a discarded model or optimizer that is part of a
    # cycle lingers for longer on some ranks. Only the collector can tell it from one in use.
    if any(_meets(model, optimizer) and not _holds(optimizer, model) for model in ModelState.live):
        gc.collect()
    due = []
    for model in list(ModelState.live):
        model.expire_casts()
        if _meets(model, optimizer):
            _introduce(model, optimizer)
        holds = model.optimizers.get(optimizer, True)
        if (holds or not model.has_optimizer) and _may_have_run(model, optimizer):
            due += [(model, weight) for weight in model.weights()]
            # After another model's step, the backward of a compiled forward may be still to come.
            model.ran_backward = model.is_compiled and not holds
    _advance(due)


def _may_have_run(model: ModelState, optimizer: Optimizer | None) -> bool:
    """Whether amaxes may be pending, in any of the model's layers: ranks can run different ones."""
    if model.ran_backward or model.is_captured:
        return any(weight.histories for weight in model.weights())
    # A compiled model may have been captured unseen. Most are not, so this spares other optimizers.
    return model.is_compiled and (
        optimizer is None or model.optimizers.get(optimizer, False) or _holds(optimizer, model)
    )


def _meets(model: ModelState, optimizer: Optimizer) -> bool:
    """Whether to ask the other ranks about this optimizer now. No capture can wait for them."""
    is_new = optimizer not in model.optimizers
    return is_new and _may_have_run(model, optimizer) and not compat.is_capturing()


def _introduce(model: ModelState, optimizer: Optimizer) -> None:
    """Finds out whether this optimizer, and whether any, holds a parameter on some rank."""
    holds = _holds(optimizer, model)
    # No hook tells of an optimizer before its first step.
    others = () if holds else (o for o in gc.get_objects() if issubclass(type(o), Optimizer))
    any_holds = holds or any("param_groups" in vars(o) and _holds(o, model) for o in others)
    if dist.is_initialized():  # a sharded optimizer holds other parameters on each rank
        peers: list[checks.Ranks] = [w.mesh for w in model.weights() if w.mesh is not None]
        peers += [compat.group_named(axis.group) for axis in model.named_axes()]
        for ranks in dict.fromkeys(peers):
            if not checks.all_agree((holds, any_holds), ranks):
                holds = any_holds = True
    model.optimizers[optimizer], model.has_optimizer = holds, any_holds


def _holds(optimizer: Optimizer, model: ModelState) -> bool:
    own = {parameter for member in model.members for parameter in member.parameters()}
    return not own.isdisjoint(p for group in optimizer.param_groups for p in group["params"])


@torch.no_grad()
def _advance(
    due: Iterable[tuple[ModelState, WeightState]], group: dist.ProcessGroup | None = None
) -> None:
    """The histories that the same ranks share, of any number of models, take one all-reduce."""
    batches: dict[tuple[Any, ...], list[delayed.AmaxHistory]] = {}
    for model, weight in due:
        for history in weight.histories.values():
            history.notice_writes()
            peers = weight.mesh, weight.mesh_axes, model.named_axes(), history.values.device
            batches.setdefault(peers, []).append(history)
    for (mesh, axes, named, _), histories in batches.items():
        if (axes or named) and not dist.is_initialized():
            continue  # its job has ended
        groups = [axis.group for axis in axes]
        if mesh is not None:
            groups = list(joint_groups(mesh, groups))
        groups += [axis.group for axis in named]
        if group is not None:
            groups.append(group.group_name)
        delayed.advance(histories, list(dict.fromkeys(groups)))
