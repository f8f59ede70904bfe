"""The all-to-all, and gathers and scatters that copy nothing, on real groups."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, placement_types

from fp8dist import CastConfig, ScalingGranularity, compat, to_float8
from fp8dist.scaling.spans import mesh_axis
from fp8dist.tensor import collectives
from fp8dist.tensor.float8_tensor import quantized, wrap
from tests import ranks
from tests.helpers import GRANULARITIES, Wire, assert_identical, sampled
from tests.ranks import on_ranks

CASTS = [CastConfig(scaling_granularity=granularity) for granularity in GRANULARITIES]
ROWWISE = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)


def as_on_a_gpu():
    """On a CPU mesh, DTensor itself replaces every all-to-all with a gather."""

    def all_to_all(local, gather_dim, shard_dim, mesh, axis):
        return compat.ALL_TO_ALL_OP(local, gather_dim, shard_dim, mesh.get_group(axis).group_name)

    return mock.patch.object(placement_types, "shard_dim_alltoall", all_to_all)


def spread(tensor, dim):
    return distribute_tensor(tensor, ranks.mesh(), [Shard(dim)], src_data_rank=None)


@pytest.mark.parametrize("cast", sampled(CASTS, *CASTS[::2]), ids=CastConfig.short_str)
@on_ranks(2, 3)
def test_a_change_of_the_sharded_dim_is_one_all_to_all(cast):
    shapes = [(1, 300), (2, 5), (200, 290), (768, 768)]
    if cast.scaling_granularity is not ScalingGranularity.BLOCKWISE_2D:
        shapes.append((2, 7, 200))
    for shape in shapes:
        x = torch.randn(shape) * torch.randn(shape[-1]).exp() * torch.randn(*shape[:-1], 1).exp()
        for source, target in itertools.permutations(range(x.ndim), 2):
            cast_x = to_float8(spread(x, source), cast)
            with as_on_a_gpu(), Wire() as wire:
                moved = cast_x.redistribute(placements=[Shard(target)])
            assert_identical(moved.full_tensor().dequantize(), to_float8(x, cast).dequantize())
            ((kind, dtype, sent),) = wire.calls
            assert (kind, dtype) == ("all_to_all", torch.uint8)
            if shape == (768, 768):
                assert 0.5 <= sent / (2 * cast_x.to_local().numel()) <= 0.5 * 33 / 32


@on_ranks(2)
def test_an_all_to_all_of_a_float8_tensor_compiles():
    def move(x):
        return to_float8(x, ROWWISE).redistribute(placements=[Shard(1)]).dequantize()

    torch._dynamo.reset()
    x = spread(torch.randn(6, 8), 0)
    with as_on_a_gpu():
        compiled = torch.compile(move, backend="aot_eager", fullgraph=True)
        assert_identical(compiled(x).to_local(), move(x).to_local())


def rows_between(source, target, count):
    """Float8 rows of an odd width, with a scale and an id for each."""
    generator = torch.Generator().manual_seed(10 * source + target)
    data = torch.randn(count, 7, generator=generator).to(torch.float8_e4m3fn)
    return data, torch.rand(count, 1, generator=generator), torch.arange(count) + 100 * source


def dispatch(tensors, counts):
    sends, receives = counts.tolist()
    return collectives.start_all_to_all(tensors, sends, receives, dist.group.WORLD.group_name)()


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@on_ranks(3)
def test_rows_travel_with_their_scales_in_uneven_and_empty_splits(backend):
    torch._dynamo.reset()
    send = dispatch if backend is None else torch.compile(dispatch, backend=backend, fullgraph=True)
    rank = dist.get_rank()

    def joined(messages):
        return [torch.cat(tensors) for tensors in zip(*messages, strict=True)]

    # From each rank to each. In the second, rank 1 sends nothing and rank 2 gets nothing.
    for table in ([[2, 0, 3], [1, 4, 0], [0, 2, 3]], [[4, 1, 0], [0, 0, 0], [5, 0, 0]]):
        counts = torch.tensor([table[rank], [row[rank] for row in table]])
        ours = joined(rows_between(rank, other, table[rank][other]) for other in range(3))
        wanted = joined(rows_between(other, rank, table[other][rank]) for other in range(3))
        for actual, expected in zip(send(ours, counts), wanted, strict=True):
            assert actual.dtype == expected.dtype
            assert_identical(actual.float(), expected.float())
        if backend is None:
            with Wire() as wire:
                send(ours, counts)
            assert wire.calls == [("all_to_all", torch.uint8, sum(table[rank]) * (7 + 4 + 8))]


class Buffers(Wire):
    """Notes the memory that collectives read and write."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before, result = len(self.calls), super().__torch_dispatch__(op, types, args, kwargs)
        if len(self.calls) > before:
            self.tensors += compat.tree_leaves([args[0], result])
        return result

    def hold(self, tensor):
        return tensor.data_ptr() in [buffer.data_ptr() for buffer in self.tensors]


@pytest.mark.parametrize("cast", CASTS[:2], ids=CastConfig.short_str)
@on_ranks(2)
def test_a_single_sequence_is_gathered_and_scattered_in_place(cast):
    axis = mesh_axis(ranks.mesh(), 0)
    for shape, dim in [((6, 8), 0), ((1, 6, 8), 1), ((1, 7, 8), 1)]:
        x = torch.randn(shape)
        shard = quantized(to_float8(spread(x, dim), cast).to_local())
        with Buffers() as buffers:
            whole = collectives.gather(shard, dim, shape[dim], axis)
            summed = collectives.start_scatter_sum(x, dim, axis)()
        assert_identical(wrap(whole, x.dtype).dequantize(), to_float8(x, cast).dequantize())
        assert_identical(summed, 2 * x.chunk(2, dim)[axis.rank])
        assert len(buffers.of("all_gather")) == 1
        assert buffers.hold(whole.data)
        if shape[dim] % 2 == 0:  # else they are padded first
            assert buffers.hold(shard.data)
            assert buffers.hold(x)
