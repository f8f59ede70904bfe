"""FSDP2 with a float8 all-gather and, if asked for, a float8 gradient reduction."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import fully_shard

from fp8dist import compat
from fp8dist.parallel_styles.reduction import reduce_in_float8
from fp8dist.runtime import checks, hooks, weights_of
from fp8dist.runtime.model import tied_weights, weights_under

M = TypeVar("M", nn.Module, list[nn.Module])


def fully_shard_float8(module: M, *, float8_reduce: bool = False, **kwargs: Any) -> M:
    """PyTorch's `fully_shard`, with its arguments, that gathers float8 layers' weights in float8.

    All weight scales are agreed in one all-reduce as each forward of the outermost module begins.

    Args:
        float8_reduce: also send gradients in float8, other than those of norms and biases. Like
            FSDP's arguments, it applies to the parameters that this call shards.
    """
    roots = [module] if isinstance(module, nn.Module) else list(module)
    checks.check_not_sharded(roots, "the sharding of inner modules")
    modules = [m for root in roots for m in root.modules() if not compat.is_fsdp_managed(m)]
    if kwargs.get("mesh") is not None:
        checks.compare_recipes([weights_of(m).values() for m in modules], kwargs["mesh"])
    ignored = kwargs.get("ignored_params") or ()
    weights = [
        weight
        for layer in modules
        for name, weight in weights_of(layer).items()
        if getattr(layer, name) not in ignored
    ]
    if weights and not isinstance(kwargs.get("reshard_after_forward"), bool | None):
        raise ValueError(checks.NO_PARTIAL_RESHARD)
    tied = tied_weights(roots)
    for weight in weights:
        weight.request_float8_gather(tied=weight in tied)
    fully_shard(module, **kwargs)
    checks.compare_new_recipes(weights)
    for mesh in compat.fsdp_meshes(roots[0]):
        if not checks.all_agree(bool(float8_reduce), mesh):
            raise ValueError("float8_reduce is on for some ranks only. Pass the same on all.")
    if float8_reduce:
        reduce_in_float8(roots[0])  # the modules of a list share their groups
    for root in roots:
        if any(weights_under(root.modules())):
            hooks.attach_before_fsdp(root)
    return module
