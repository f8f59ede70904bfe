"""Where a rank's shard lies in a global tensor, one dim at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard

from fp8dist import compat
from fp8dist.kernels.grid import ceil_div


class Cut(NamedTuple):
    """A mesh axis that splits a dim as `torch.chunk` does."""

    group: str
    ranks: int
    rank: int

    def is_among(self, groups: Sequence[str]) -> bool:
        """Whether one of `groups` has the ranks of this axis.

        Names cannot tell: equal meshes have groups of their own, and a DTensor may keep either's.
        """
        return any([_same_ranks(self.group, group) for group in groups])  # noqa: C419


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
    cuts: tuple[Cut, ...] = ()

    def groups(self) -> tuple[str, ...]:
        return tuple(cut.group for cut in self.cuts)

    def bounds(self) -> tuple[int, int]:
        """The start and length of this rank's shard. An empty shard starts at 0."""
        assert self.size is not None
        start, length = 0, self.size
        for cut in self.cuts:
            chunk = ceil_div(length, cut.ranks)
            start += cut.rank * chunk
            length = max(0, min(chunk, length - cut.rank * chunk))
        return (start if length > 0 else 0), length

    def splits(self, extent: int | None) -> bool:
        """Whether any block of this extent lies on more than one rank. All ranks agree on it."""
        if not self.cuts or extent == 1:
            return False
        if extent is None or self.size is None:
            return extent is None
        lengths = [self.size]
        for cut in self.cuts:
            chunks = [(length, ceil_div(length, cut.ranks)) for length in lengths if length > 0]
            if any(chunk % extent != 0 for _, chunk in chunks):
                return True
            lengths = [part for length, chunk in chunks for part in (chunk, length % chunk)]
        return False

    def start(self, extent: int | None) -> int:
        """The start of this rank's shard, as far as it matters to blocks of this extent."""
        return 0 if extent is None or not self.splits(extent) else self.bounds()[0]

    def without(self, group: str) -> "Span":
        """This dim after a gather over `group`."""
        return Span(self.size, tuple(cut for cut in self.cuts if not cut.is_among([group])))


Spans = tuple[Span, ...]
"""One for each dim of a tensor."""
UNSPLIT: Spans = (Span(), Span())


def axis_cut(mesh: DeviceMesh, axis: int) -> Cut:
    return Cut(mesh.get_group(axis).group_name, mesh.size(axis), mesh.get_local_rank(axis))


def group_cut(group: str) -> Cut:
    found = compat.group_named(group)
    return Cut(group, found.size(), found.rank())


def tensor_spans(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Spans:
    """Each dim of a DTensor."""
    cuts: list[list[Cut]] = [[] for _ in shape]
    # FSDP's strided split comes first on the mesh, but it is applied last.
    for strided in (False, True):
        for axis, placement in enumerate(placements):
            is_strided = compat.is_strided_shard(placement)
            splits = (is_strided or isinstance(placement, Shard)) and mesh.size(axis) > 1
            if splits and is_strided == strided:
                cuts[placement.dim].append(axis_cut(mesh, axis))  # type: ignore[attr-defined]
    return tuple([Span(size, tuple(found)) for size, found in zip(shape, cuts, strict=True)])


def matrix_spans(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Spans:
    """The rows and columns of a DTensor, once all dims but the last are flattened into rows."""
    spans = tensor_spans(mesh, placements, shape) or (Span(1),)
    if len(spans) == 2:
        return spans
    return Span(None, tuple([cut for span in spans[:-1] for cut in span.cuts])), spans[-1]


def joint_groups(mesh: DeviceMesh, groups: Sequence[str]) -> tuple[str, ...]:
    """The fewest existing groups that reduce over these axes of `mesh`, or over more of it.

    No group is created: that is a collective of all ranks, which other pipeline stages would miss.
    """
    if len(groups) < 2:
        return tuple(groups)
    cuts = [axis_cut(mesh, axis) for axis in range(mesh.ndim)]
    backend = dist.get_backend(mesh.get_group(0))
    with compat.real_tensors():
        own = mesh.mesh[tuple(slice(None) if cut.is_among(groups) else cut.rank for cut in cuts)]
        candidates = [own.flatten().tolist()]
        if own.numel() < math.prod(mesh.shape):
            candidates.append(mesh.mesh.flatten().tolist())
    for ranks in candidates:
        if (name := compat.group_of_ranks(ranks, backend)) is not None:
            return (name,)
    return tuple(groups)
