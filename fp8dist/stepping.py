"""The calls that a training loop may make around its optimizer's step. Most loops need neither."""

import torch.distributed as dist
from torch import nn

from fp8dist.runtime import hooks, state_of, step
from fp8dist.runtime.model import weights_under


def sync_float8_amax_and_scale_history(
    model: nn.Module, *, group: dist.ProcessGroup | None = None
) -> None:
    """Ends a step: delayed scales advance, and weight casts that were kept for reuse expire.

    Any `torch.optim` step does this by itself, so only a loop without one needs the call. `group`
    names data-parallel ranks that no mesh shows, as under DDP; call this before the optimizer's
    step then.
    """
    states = filter(None, map(state_of, model.modules()))
    owners = dict.fromkeys(state.model for state in states)
    step.end_by_hand(owners, set(weights_under(model.modules())), group)


def precompute_float8_dynamic_scale_for_fsdp(module: nn.Module) -> None:
    """For ported scripts. It computes nothing, since each forward agrees on the weights' scales.

    If the layers were built directly, and not converted, it tells them that `module` is their root.
    """
    if not hooks.is_attached(module) and any(weights_under(module.modules())):
        hooks.attach(module)
