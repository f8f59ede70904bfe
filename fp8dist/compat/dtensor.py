"""The inside of a DTensor."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard

from fp8dist.compat.compiler import BEFORE_2_13


def is_strided_shard(placement: Placement) -> bool:
    """Whether this is FSDP's split of a dim that tensor parallelism has split before."""
    return isinstance(placement, _StridedShard)


def local_tensor(tensor: Tensor) -> Tensor:
    """The very object that a DTensor wraps, outside autograd. Any other tensor passes through."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def with_contiguous_local(tensor: DTensor) -> DTensor:
    """On 2.11, an uneven gather leaves a strided local tensor, which `nn.Linear` cannot view."""
    if torch.compiler.is_compiling() or tensor._local_tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)  # type: ignore[return-value]


@contextlib.contextmanager
def mending_uneven_gathers(layer: nn.Module) -> Iterator[None]:
    """For a layer that gets a style in the block: `with_contiguous_local` after its gathers."""

    def on_gradient(layer: nn.Module, args: Any, output: Tensor) -> None:
        is_eager = isinstance(output, DTensor) and not torch.compiler.is_compiling()
        if is_eager and output.requires_grad:
            output.register_hook(with_contiguous_local)

    if BEFORE_2_13:
        layer.register_forward_hook(on_gradient)  # not with `prepend`, which Dynamo misreads
    yield
    if BEFORE_2_13:
        layer.register_forward_pre_hook(lambda _, args: with_contiguous_local(args[0]))


def wrap_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """`DTensor.from_local` for a contiguous tensor whose shards may be uneven."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    if not shape:
        return DTensor.from_local(local, mesh, placements)
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )
