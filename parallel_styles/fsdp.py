"""FSDP2 with a float8 all-gather."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import fully_shard

from fp8dist import _torch
from fp8dist.linear import Float8Linear, rounds
from fp8dist.linear.agreement import check_same_recipes

M = TypeVar("M", nn.Module, list[nn.Module])


def fully_shard_float8(module: M, **kwargs: Any) -> M:
    """PyTorch's `fully_shard`, with its arguments, that gathers float8 layers' weights in float8.

    All weight scales are agreed in one all-reduce as each forward of the outermost module begins.
    """
    roots = [module] if isinstance(module, nn.Module) else list(module)
    linears = [m for root in roots for m in root.modules() if isinstance(m, nn.Linear)]
    linears = [layer for layer in linears if not _torch.is_fsdp_managed(layer)]
    if kwargs.get("mesh") is not None and linears:
        check_same_recipes(linears, kwargs["mesh"])
    ignored = kwargs.get("ignored_params") or ()
    layers = [m for m in linears if isinstance(m, Float8Linear) and m.weight not in ignored]
    if layers and not isinstance(kwargs.get("reshard_after_forward"), bool | None):
        raise ValueError(
            "FSDP cannot combine a float8 gather with an integer reshard_after_forward. "
            "Pass True or False."
        )
    tied = rounds.tied_layers(roots)
    for layer in layers:
        layer._float8.wants_float8_gather, layer._float8.tied = True, layer in tied
    fully_shard(module, **kwargs)
    for root in roots:
        if any(isinstance(layer, Float8Linear) for layer in root.modules()):
            rounds.add_fsdp_hooks(root)
    return module
