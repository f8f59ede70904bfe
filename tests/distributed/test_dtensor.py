"""DTensor(Float8Tensor): casts, matmuls, redistribution and waits."""

import itertools
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fp8dist import (
    CastConfig,
    Float8Tensor,
    ScalingGranularity,
    compat,
    convert_to_float8_training,
    grad_to_float8,
    kernels,
    to_float8,
)
from fp8dist.tensor.float8_tensor import quantized, wrap
from tests import ranks
from tests.helpers import (
    GRANULARITIES,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    sampled,
)
from tests.ranks import on_ranks

CASTS = [CastConfig(scaling_granularity=granularity) for granularity in GRANULARITIES]


def spread(tensor, *placements, mesh=None):
    return distribute_tensor(tensor, mesh or ranks.mesh(), placements, src_data_rank=None)


def with_outlier(*shape):
    x = torch.randn(shape)
    x.view(-1)[-1] = 300
    return x


@pytest.mark.parametrize("cast", sampled(CASTS, *CASTS[1:4]), ids=CastConfig.short_str)
@on_ranks(2, 3)
def test_redistribute_moves_the_bytes_of_one_device(cast):
    shapes = [(1, 300), (2, 5), (200, 290), (256, 384)]
    if cast.scaling_granularity is not ScalingGranularity.BLOCKWISE_2D:
        shapes += [(1, 6, 200), (1, 7, 40), (2, 7, 200), (3, 1, 64)]
    for shape in shapes:
        x = with_outlier(*shape)
        expected = to_float8(x, cast).dequantize()
        placements = [Replicate(), *map(Shard, range(x.ndim))]
        for source, target in itertools.permutations(placements, 2):
            cast_x = to_float8(spread(x, source), cast)
            assert isinstance(cast_x.to_local(), Float8Tensor)
            with Wire() as wire:
                moved = cast_x.redistribute(placements=[target], async_op=shape[0] == 1)
            assert_identical(moved.dequantize().full_tensor(), expected)
            assert_identical(moved.full_tensor().dequantize(), expected)
            assert source.is_replicate() or wire.of("all_gather")[-1].dtype == torch.uint8


@pytest.mark.parametrize("cast", CASTS, ids=CastConfig.short_str)
@on_ranks(4)
def test_two_mesh_axes(cast):
    x, mesh = with_outlier(261, 300), ranks.mesh(a=2, b=2)
    expected = to_float8(x, cast).dequantize()
    for placements in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2):
        cast_x = to_float8(spread(x, *placements, mesh=mesh), cast)
        assert_identical(cast_x.full_tensor().dequantize(), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cast", CASTS, ids=CastConfig.short_str)
@on_ranks(6)
def test_a_dim_that_two_axes_split_may_have_uneven_and_empty_shards(cast):
    meshes = ranks.mesh(a=2, b=3), ranks.mesh(a=3, b=2)
    for mesh, size, dim in itertools.product(meshes, (1, 7, 9, 10, 35, 160), (0, 1)):
        x = with_outlier(40, size).transpose(dim, 1).contiguous()
        cast_x = to_float8(spread(x, Shard(dim), Shard(dim), mesh=mesh), cast)
        assert_identical(cast_x.full_tensor().dequantize(), to_float8(x, cast).dequantize())


@pytest.mark.parametrize("cast", CASTS, ids=CastConfig.short_str)
@pytest.mark.parametrize(
    "sizes", [(1, 13), pytest.param((1, 3, 13, 262), marks=pytest.mark.exhaustive)]
)
@on_ranks(4)
def test_any_redistribute_over_two_axes_can_be_gathered(cast, sizes):
    mesh = ranks.mesh(a=2, b=2)
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    sources = layouts if len(sizes) > 2 else layouts[:1]
    for size, source, target in itertools.product(sizes, sources, layouts):
        x = with_outlier(size, size)
        moved = to_float8(spread(x, *source, mesh=mesh), cast).redistribute(placements=target)
        assert_identical(moved.full_tensor().dequantize(), to_float8(x, cast).dequantize())


@on_ranks(4)
def test_a_graph_stops_where_the_ranks_would_send_unequal_scales():
    def gathered(x):
        return x.redistribute(placements=[Replicate()] * 2).dequantize().to_local()

    torch.compiler.reset()
    mesh, cast = ranks.mesh(a=2, b=2), CASTS[2]
    compiled = torch.compile(gathered, backend="aot_eager", fullgraph=True, dynamic=False)
    even, uneven = (
        to_float8(
            spread(torch.randn(4, size), Replicate(), Replicate(), mesh=mesh), cast
        ).redistribute(placements=[Shard(1)] * 2)
        for size in (8, 13)
    )
    assert_identical(compiled(even), gathered(even))
    with pytest.raises(RuntimeError, match="blocks differ"):
        compiled(uneven)


@on_ranks(2)
def test_no_gather_on_the_cpu_is_left_in_flight():
    time.sleep(0.1 * dist.get_rank())
    own = torch.full((1,), 12345.0 + dist.get_rank())
    assert compat.ALL_GATHER_OP(own, 2, dist.group.WORLD.group_name).tolist() == [12345, 12346]


@on_ranks(2)
def test_amax_is_reduced_only_where_a_block_is_split():
    x = torch.randn(256, 256)
    for cast, dim in itertools.product(CASTS, (0, 1)):
        with Wire() as wire:
            to_float8(spread(x, Shard(dim)), cast)
        split = cast is CASTS[0] or (cast is CASTS[1] and dim == 1)
        assert len(wire.calls) == split


@on_ranks(2)
def test_a_partial_tensor_is_summed_first():
    x = torch.randn(4, 8)
    partial = DTensor.from_local(x, ranks.mesh(), [Partial()])
    assert_identical(to_float8(partial).to_local().dequantize(), to_float8(2 * x).dequantize())


@on_ranks(2)
def test_shards_that_were_cast_apart_do_not_pass_for_one_block():
    local = to_float8(torch.full((4, 8), 1.0 + dist.get_rank()))
    for dim in (0, 1):
        with pytest.raises(RuntimeError, match="different scales"):
            DTensor.from_local(local, ranks.mesh(), [Shard(dim)]).full_tensor()


PRODUCTS = {
    "mm": ((6, 24), lambda x, w, b: torch.mm(x, w.t())),
    "addmm": ((6, 24), lambda x, w, b: torch.addmm(b, x, w.t())),
    "matmul": ((2, 6, 24), lambda x, w, b: torch.matmul(x, w.t())),
    "linear": ((2, 6, 24), F.linear),
}


@pytest.mark.parametrize("cast", CASTS[:2], ids=CastConfig.short_str)
@pytest.mark.parametrize("name", PRODUCTS)
@on_ranks(2)
def test_products_equal_one_device(name, cast):
    shape, product = PRODUCTS[name]
    tensors = [with_outlier(*shape), with_outlier(12, 24), torch.randn(12)]
    grad = with_outlier(*shape[:-1], 12)

    def run(x, w, b, place):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, w, b)]
        y = product(to_float8(leaves[0], cast), to_float8(leaves[1], cast), leaves[2])
        seen = []
        y.register_hook(seen.append)
        grad_to_float8(y, cast).backward(place(grad, y))
        return seen[0], [y, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    def like_output(tensor, y):
        return spread(tensor, Replicate() if y.placements[0].is_partial() else y.placements[0])

    _, expected = run(*tensors, lambda tensor, y: tensor)
    whole, last = Replicate(), Shard(len(shape) - 1)
    for layout in [
        (whole, whole, whole),
        (whole, Shard(0), Shard(0)),
        (last, Shard(1), whole),
        (Shard(0), whole, whole),
        (Shard(0), Shard(0), Shard(0)),
        (last, whole, whole),
        (whole, Shard(1), whole),
    ]:
        seen, actual = run(*map(spread, tensors, layout), like_output)
        assert isinstance(seen.to_local(), Float8Tensor)
        for got, wanted in zip(actual, expected, strict=True):
            assert_same_but_for_summation(got.full_tensor(), wanted)


def in_flight(tensor):
    """`tensor`, as the result of an all-reduce to which rank 0 itself adds nothing."""
    part = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    part = part * (dist.get_rank() == 1)
    pending = torch.ops._c10d_functional.all_reduce(part, "sum", dist.group.WORLD.group_name)
    return pending.view(tensor.dtype)


def pending_parts(x, outside):
    q = quantized(x)
    q = q._replace(data=in_flight(q.data), scale=in_flight(q.scale))
    if outside:
        return AsyncCollectiveTensor(wrap(q, x.dtype))
    data, scale = AsyncCollectiveTensor(q.data), AsyncCollectiveTensor(q.scale)
    return wrap(q._replace(data=data, scale=scale), x.dtype)


@pytest.mark.parametrize("outside", [False, True], ids=["inside", "outside"])
@pytest.mark.parametrize("where", ["left", "right", "layer"])
@on_ranks(2)
def test_collectives_in_flight_are_waited_on_before_the_matmul(where, outside):
    layer = convert_to_float8_training(nn.Linear(16, 16, bias=False))
    x, w = to_float8(torch.randn(8, 16)), to_float8(layer.weight.detach())
    expected, real = torch.mm(x, w.t()), kernels.scaled_mm
    store = dist.distributed_c10d._get_default_store()
    key = f"go/{where}/{outside}"

    def raw_kernel(a, b, *args, **kwargs):
        assert all(type(part) is torch.Tensor for part in (*a[:2], *b[:2]))
        return real(a, b, *args, **kwargs)

    # Rank 1 joins the collectives only well after rank 0 has entered the matmul.
    if dist.get_rank() == 1:
        store.wait([key])
    late = pending_parts(w.t().contiguous() if where == "right" else x, outside)
    if dist.get_rank() == 0:
        inner = late.elem._scale if outside else late._scale.elem
        assert inner.item() == 0, "the collective must still be in flight"
        threading.Timer(0.3, store.set, (key, "1")).start()
    with mock.patch.object(kernels, "scaled_mm", raw_kernel), torch.no_grad():
        products = {"left": lambda: late @ w.t(), "right": lambda: x @ late}
        actual = products.get(where, lambda: layer(late))()
    assert_same_but_for_summation(actual, expected)
