"""FSDP2 with a float8 all-gather and, if asked for, a float8 gradient reduction."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import fully_shard

from fp8dist import compat
from fp8dist.linear import Float8Linear, rounds
from fp8dist.linear.setup_checks import all_agree, check_not_sharded, check_same_recipes
from fp8dist.linear.state import Cohort, tied_states
from fp8dist.parallel_styles.reduction import reduce_in_float8

M = TypeVar("M", nn.Module, list[nn.Module])


def fully_shard_float8(module: M, *, float8_reduce: bool = False, **kwargs: Any) -> M:
    """PyTorch's `fully_shard`, with its arguments, that gathers float8 layers' weights in float8.

    All weight scales are agreed in one all-reduce as each forward of the outermost module begins.

    Args:
        float8_reduce: also send gradients in float8, other than those of norms and biases. Like
            FSDP's arguments, it applies to the parameters that this call shards.
    """
    roots = [module] if isinstance(module, nn.Module) else list(module)
    check_not_sharded(roots, "the sharding of inner modules")
    linears = [m for root in roots for m in root.modules() if isinstance(m, nn.Linear)]
    linears = [layer for layer in linears if not compat.is_fsdp_managed(layer)]
    if kwargs.get("mesh") is not None and linears:
        check_same_recipes(linears, kwargs["mesh"])
    ignored = kwargs.get("ignored_params") or ()
    layers = [m for m in linears if isinstance(m, Float8Linear) and m.weight not in ignored]
    if layers and not isinstance(kwargs.get("reshard_after_forward"), bool | None):
        raise ValueError(rounds.NO_PARTIAL_RESHARD)
    tied = tied_states(roots)
    for layer in layers:
        layer._float8.wants_float8_gather, layer._float8.tied = True, layer._float8 in tied
    fully_shard(module, **kwargs)
    if not all(all_agree(bool(float8_reduce), mesh) for mesh in compat.fsdp_meshes(roots[0])):
        raise ValueError("float8_reduce is on for some ranks only. Pass the same on all.")
    if float8_reduce:
        reduce_in_float8(roots[0])  # the modules of a list share their groups
    for root in roots:
        if any(isinstance(layer, Float8Linear) for layer in root.modules()):
            rounds.add_fsdp_hooks(root)
            Cohort().unite(root)
    return module
