"""What happens at an optimizer step: histories advance, and kept weight casts expire."""

import gc
import itertools
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8dist import compat
from fp8dist.linear.setup_checks import all_agree
from fp8dist.linear.state import Cohort, LayerState, state_of
from fp8dist.scaling import delayed
from fp8dist.scaling.spans import joint_groups

# In order of creation, which all ranks share.
_watched: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_serial = itertools.count()
_met: "weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]]" = weakref.WeakKeyDictionary()
_foreign: "weakref.WeakKeyDictionary[torch.optim.Optimizer, MutableMapping[Cohort, bool]]"
_foreign = weakref.WeakKeyDictionary()


def watch(layer: nn.Module) -> None:
    """Has every `torch.optim` step look after the layer, if the layer needs that."""
    if (state := state_of(layer)) and (state.histories or state.config.reuse_weight_cast):
        serial = next(_serial)
        if serial == 0:
            register_optimizer_step_post_hook(_after_step)
        _watched[serial] = layer


def sync_float8_amax_and_scale_history(
    model: nn.Module, *, group: dist.ProcessGroup | None = None
) -> None:
    """Ends a step: delayed scales advance, and weight casts that were kept for reuse expire.

    Any `torch.optim` step does this by itself, so only a loop without one needs the call. `group`
    names data-parallel ranks that no mesh shows, as under DDP; call this before the optimizer's
    step then.
    """
    _end_step(_states(model.modules()), () if group is None else (group.group_name,))


def precompute_float8_dynamic_scale_for_fsdp(module: nn.Module) -> None:
    """Does nothing, and is here for ported scripts: each forward agrees on the weights' scales."""


@compat.never_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    due = {serial for serial, layer in _watched.items() if _is_due_with_peers(state_of(layer))}
    if not due <= _met.setdefault(optimizer, set()):
        # A discarded model lingers until the garbage collector runs, which differs between ranks.
        # It must be gone on all of them, or only some would join its all-reduce.
        gc.collect()
        _met[optimizer] |= due
    states = _states(_watched.values())
    # After another model's step, the backward of a compiled forward may be still to come.
    expecting = dict.fromkeys(state.cohort for state in states if state.cohort.expects_backward)
    waiting = [cohort for cohort in expecting if _is_foreign(optimizer, cohort, states)]
    _end_step(states, ())
    for cohort in waiting:
        cohort.expects_backward = True


def _states(modules: Iterable[nn.Module]) -> dict[LayerState, nn.Module]:
    return {state: module for module in modules if (state := state_of(module))}


def _is_foreign(
    optimizer: torch.optim.Optimizer, cohort: Cohort, layers: dict[LayerState, nn.Module]
) -> bool:
    """Whether the cohort has trainable parameters, and `optimizer` holds none on any rank."""
    known = _foreign.setdefault(optimizer, weakref.WeakKeyDictionary())
    if cohort not in known:
        own = {state: layer for state, layer in layers.items() if state.cohort is cohort}
        trained = {p for layer in own.values() for p in layer.parameters() if p.requires_grad}
        held = (p for group in optimizer.param_groups for p in group["params"])
        foreign = bool(trained) and trained.isdisjoint(held)
        if dist.is_initialized():  # a sharded optimizer holds other parameters on each rank
            for mesh in dict.fromkeys(state.mesh for state in own if state.mesh is not None):
                foreign &= all_agree(foreign, mesh)
            if cohort.data_parallel is not None:
                foreign &= all_agree(foreign, compat.group_named(cohort.data_parallel.group))
        known[cohort] = foreign
    return known[cohort]


def _is_due(state: LayerState) -> bool:
    return bool(state.histories) and (state.cohort.ran or state.cohort.expects_backward)


def _is_due_with_peers(state: LayerState | None) -> bool:
    return bool(state and _is_due(state) and (state.mesh_cuts or state.cohort.data_parallel))


def _end_step(states: Iterable[LayerState], extra_groups: tuple[str, ...]) -> None:
    batches: dict[tuple[Any, ...], list[delayed.AmaxHistory]] = {}
    cohorts = []
    for state in states:
        state.kept_weight = None
        if _is_due(state):
            cohorts.append(state.cohort)
            for history in state.histories.values():
                key = (state.mesh, state.mesh_cuts, state.cohort.data_parallel, history.amax.device)
                batches.setdefault(key, []).append(history)
    for (mesh, cuts, data_parallel, _), histories in batches.items():
        if (cuts or data_parallel) and not dist.is_initialized():
            continue  # its job has ended
        groups = joint_groups(mesh, [cut.group for cut in cuts]) if cuts else ()
        given = (data_parallel.group,) if data_parallel else ()
        with torch.no_grad():
            delayed.advance(histories, list(dict.fromkeys(groups + given + extra_groups)))
    for cohort in cohorts:
        cohort.ran = cohort.expects_backward = False
