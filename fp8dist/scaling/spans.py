"""Where a rank's shard lies in a global tensor, one dim at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from fp8dist import compat
from fp8dist.kernels.grid import ceil_div


class MeshAxis(NamedTuple):
    """A mesh axis that splits a dim as `torch.chunk` does."""

    group: str
    ranks: int
    rank: int

    def is_among(self, groups: Sequence[str]) -> bool:
        """Whether one of `groups` has the ranks of this axis.

        Names cannot tell: equal meshes have groups of their own, and a DTensor may keep either's.
        """
        return self.group in groups or any([_same_ranks(self.group, g) for g in groups])  # noqa: C419


@compat.constant_result
def _same_ranks(a: str, b: str) -> bool:
    first, second = (dist.get_process_group_ranks(compat.group_named(name)) for name in (a, b))
    return first == second


class Span(NamedTuple):
    """One dim of a tensor and the axes that split it, in order.

    A `size` of `None` means that ranks hold separate batches of tokens. Each batch then has its
    own grid of blocks, and only a block that covers the whole dim is shared.
    """

    size: int | None = None
    axes: tuple[MeshAxis, ...] = ()

    def groups(self) -> tuple[str, ...]:
        return tuple(axis.group for axis in self.axes)

    def bounds(self) -> tuple[int, int]:
        """The start and length of this rank's shard. An empty shard starts at 0."""
        assert self.size is not None
        start, length = 0, self.size
        for axis in self.axes:
            chunk = ceil_div(length, axis.ranks)
            start += axis.rank * chunk
            length = max(0, min(chunk, length - axis.rank * chunk))
        return (start if length > 0 else 0), length

    def splits(self, extent: int | None) -> bool:
        """Whether any block of this extent lies on more than one rank. All ranks agree on it."""
        if not self.axes or extent == 1:
            return False
        if extent is None or self.size is None:
            return extent is None
        return any([chunk % extent != 0 for chunk in self.chunks()])  # noqa: C419

    def chunks(self) -> list[int]:
        """The lengths into which any axis cuts this dim, or a part of it, on any rank."""
        assert self.size is not None
        lengths, found = [self.size], []
        for axis in self.axes:
            cuts = [(length, ceil_div(length, axis.ranks)) for length in lengths if length > 0]
            found += [chunk for _, chunk in cuts]
            lengths = [part for length, chunk in cuts for part in (chunk, length % chunk)]
        return found

    def start(self, extent: int | None) -> int:
        """The start of this rank's shard, as far as it matters to blocks of this extent."""
        return 0 if extent is None or not self.splits(extent) else self.bounds()[0]

    def without(self, group: str) -> "Span":
        """This dim after a gather over `group`."""
        return Span(self.size, tuple(axis for axis in self.axes if not axis.is_among([group])))


Spans = tuple[Span, ...]
"""One for each dim of a tensor."""
UNSPLIT: Spans = (Span(), Span())


def mesh_axis(mesh: DeviceMesh, mesh_dim: int) -> MeshAxis:
    return MeshAxis(
        mesh.get_group(mesh_dim).group_name, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    )


def group_axis(group: str) -> MeshAxis:
    found = compat.group_named(group)
    return MeshAxis(group, found.size(), found.rank())


def tensor_spans(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Spans:
    """Each dim of a DTensor."""
    axes: list[list[MeshAxis]] = [[] for _ in shape]
    # FSDP's strided split comes first on the mesh, but it is applied last.
    for strided in (False, True):
        for mesh_dim, placement in enumerate(placements):
            is_strided = compat.is_strided_shard(placement)
            splits = (is_strided or isinstance(placement, Shard)) and mesh.size(mesh_dim) > 1
            if splits and is_strided == strided:
                axes[placement.dim].append(mesh_axis(mesh, mesh_dim))  # type: ignore[attr-defined]
    return tuple([Span(size, tuple(found)) for size, found in zip(shape, axes, strict=True)])


def spans_of(tensor: Tensor) -> Spans:
    """Each dim of any tensor."""
    if isinstance(tensor, DTensor):
        return tensor_spans(tensor.device_mesh, tensor.placements, tensor.shape)
    return tuple(Span(size) for size in tensor.shape)


def matrix_spans(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Spans:
    """The rows and columns of a DTensor, once all dims but the last are flattened into rows."""
    spans = tensor_spans(mesh, placements, shape) or (Span(1),)
    if len(spans) == 2:
        return spans
    return Span(None, tuple([axis for span in spans[:-1] for axis in span.axes])), spans[-1]


def joint_groups(mesh: DeviceMesh, groups: Sequence[str]) -> tuple[str, ...]:
    """The fewest existing groups that reduce over these axes of `mesh`, or over more of it.

    No group is created: that is a collective of all ranks, which other pipeline stages would miss.
    """
    if len(groups) < 2:
        return tuple(groups)
    axes = [mesh_axis(mesh, mesh_dim) for mesh_dim in range(mesh.ndim)]
    backend = dist.get_backend(mesh.get_group(0))
    with compat.real_tensors():
        own = mesh.mesh[tuple(slice(None) if axis.is_among(groups) else axis.rank for axis in axes)]
        candidates = [own.flatten().tolist()]
        if own.numel() < math.prod(mesh.shape):
            candidates.append(mesh.mesh.flatten().tolist())
    for ranks in candidates:
        if (name := compat.group_of_ranks(ranks, backend)) is not None:
            return (name,)
    return tuple(groups)
