"""Functional collectives, on process groups given by name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor

from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.compat.tensors import tree_leaves

_c10d = torch.ops._c10d_functional
AsyncCollectiveTensor = funcol.AsyncCollectiveTensor
LAZY_COLLECTIVES = funcol.__name__
"""The module whose collectives return such a tensor."""
ALL_GATHER_OP = _c10d.all_gather_into_tensor.default
WAIT_OP = _c10d.wait_tensor.default
ALL_TO_ALL_OP = torch.ops._dtensor.shard_dim_alltoall.default
FROM_ONE_RANK_OPS = (torch.ops.c10d.scatter_.default, torch.ops.c10d.broadcast_.default)
# From 2.13 on, this op puts the AsyncCollectiveTensor inside other subclasses, not around them.
WRAP_ASYNC_OPS = (
    [_c10d._wrap_tensor_autograd.default] if hasattr(_c10d, "_wrap_tensor_autograd") else []
)


def wait(tensor: Tensor) -> Tensor:
    """The result of a collective that may still be in flight. Other tensors pass through."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


@functools.cache
def finish_cpu_gathers_at_once() -> torch.library.Library:
    """Two gathers that end together corrupt gloo's heap: its threads write a name without a lock.

    Only the op itself can keep them apart in a compiled graph too. The cache keeps this installed.
    """

    def gather(tensor: Tensor, ranks: int, group: Any) -> Any:
        own_kernel = torch._C.DispatchKey.CompositeExplicitAutograd
        return WAIT_OP(ALL_GATHER_OP._op_dk(own_kernel, tensor, ranks, group))

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", gather, "CPU")
    return library


def broadcast_like(op: Any, args: Sequence[Any], tensor: Tensor) -> None:
    """Broadcasts in the group and from the rank of a call of one of `FROM_ONE_RANK_OPS`."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    group = dist.ProcessGroup.unbox(given["process_group"])
    dist.broadcast(tensor, group=group, group_src=given["root_rank"])


def finish(started: Tensor) -> Tensor:
    """Waits for what a `start_` function has returned. Nothing may read it before."""
    return _c10d.wait_tensor(started)  # type: ignore[no-any-return]


def start_all_reduce(tensor: Tensor, op: str, group: str) -> Tensor:
    return _c10d.all_reduce(tensor, op, group)  # type: ignore[no-any-return]


def all_reduce(tensor: Tensor, op: str, group: str) -> Tensor:
    return finish(start_all_reduce(tensor, op, group))


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return finish(_c10d.all_gather_into_tensor(tensor, ranks, group))


def start_all_gathers(tensors: list[Tensor], ranks: int, group: str) -> list[Tensor]:
    """Gathers several tensors of one dtype in one call, each into memory of its own."""
    # gloo joins only the tensors of a CPU.
    if len(tensors) == 1 or (tensors[0].is_cuda and dist.get_backend(group_named(group)) == "gloo"):
        *first, last = tensors
        done = [all_gather(tensor, ranks, group) for tensor in first]
        return [*done, _c10d.all_gather_into_tensor(last, ranks, group)]
    return _c10d.all_gather_into_tensor_coalesced(tensors, ranks, group)  # type: ignore[no-any-return]


def start_all_to_all(
    rows: Tensor, sends: Sequence[int], receives: Sequence[int], group: str
) -> Tensor:
    return _c10d.all_to_all_single(rows, list(receives), list(sends), group)  # type: ignore[no-any-return]


def differentiable_all_to_all(rows: Tensor, group: Any) -> Tensor:
    """Trades equal parts of dim 0. The group goes by name, since Dynamo cannot look it up."""
    return wait(funcol.all_to_all_single_autograd(rows, None, None, group))


def start_reduce_scatter(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _c10d.reduce_scatter_tensor(tensor.contiguous(), "sum", ranks, group)  # type: ignore[no-any-return]


def finish_reduce_scatter(started: Tensor) -> Tensor:
    shard = finish(started)
    # The wait returns its argument, which on 2.11 has the effect that `as_dtype` describes.
    return shard.clone() if BEFORE_2_13 and torch.compiler.is_compiling() else shard


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def count_in_store(key: str, amount: int) -> int:
    """Adds to a counter that all ranks share, and waits for none of them."""
    return dist.distributed_c10d._get_default_store().add(key, amount)


def group_device(group: dist.ProcessGroup) -> str:
    """A device type whose tensors the group can send."""
    return dist.distributed_c10d._get_object_coll_device(group)


def group_of_ranks(ranks: Sequence[int], backend: str) -> str | None:
    """The name of the oldest process group that has exactly these ranks, if there is one."""
    for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
        if members.keys() == set(ranks) and dist.get_backend(group) == backend:
            return group.group_name
    return None


def collective(op: Any, args: Sequence[Any]) -> tuple[str, list[Tensor], dist.ProcessGroup] | None:
    """The kind, the inputs and the group of an op that communicates, else `None`."""
    if op.namespace not in ("c10d", "_c10d_functional", "_dtensor"):
        return None
    name = op.__name__.replace("_", "")
    kinds = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast", "send")
    kind = next((kind for kind in kinds if kind.replace("_", "") in name), None)
    if kind is None:
        return None
    if op.namespace == "c10d":  # these take their outputs first, unless they work in place
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        inputs = args[kind not in ("all_reduce", "broadcast", "send")]
        return kind, tree_leaves(inputs), dist.ProcessGroup.unbox(boxed)
    group = group_named(args[-1]) if isinstance(args[-1], str) else args[-1]
    return kind, tree_leaves(args[0]), group
