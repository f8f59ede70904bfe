"""torch.compile under the parallel layouts, and nested subclasses at the edges of a graph."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.fx_passes import micro_pipeline_tp, post_grad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fp8dist import (
    CastConfig,
    Float8Tensor,
    ScalingGranularity,
    convert_to_float8_training,
    grad_to_float8,
    to_float8,
)
from fp8dist.parallel_styles import fully_shard_float8
from fp8dist.scaling import delayed
from tests import ranks
from tests.helpers import (
    RECIPES,
    SwiGLU,
    assert_identical,
    converted,
    full,
    mlp,
    sampled,
    tensor_parallel,
)
from tests.helpers import step as step_once
from tests.ranks import on_ranks

ROWWISE = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)


class Gated(SwiGLU):
    """Without SiLU, whose compiled backward rounds differently from the eager kernel."""

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


class Ungated(SwiGLU):
    """Each layer that runs costs every rank seconds of tracing."""

    def forward(self, x):
        return self.down(self.up(x).relu())


def build(plain, recipe, shard, tp, backend=None):
    model, mesh = converted(plain, recipe), ranks.mesh(shard=shard, tp=tp)
    for index, block in enumerate(model):
        if tp > 1:
            tensor_parallel(block, mesh["tp"])
            block = nn.Sequential(block)  # the hooks of the compiled module itself get own graphs
        if shard > 1:
            block = checkpoint_wrapper(block)
        if backend is not None:
            block = torch.compile(block, backend=backend, fullgraph=True)
        model[index] = fully_shard_float8(block, mesh=mesh["shard"]) if shard > 1 else block
    return fully_shard_float8(model, mesh=mesh["shard"]) if shard > 1 else model


def equals_eager(recipe, shard, tp):
    torch._dynamo.reset()
    plain = nn.Sequential(*(Gated() if tp > 1 else mlp(32, 32) for _ in range(2)))
    counter = CompileCounterWithBackend("aot_eager")
    eager, compiled = build(plain, recipe, shard, tp), build(plain, recipe, shard, tp, counter)
    optimizer = torch.optim.SGD([*eager.parameters(), *compiled.parameters()], lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        x = torch.randn(2, 5, 32)
        assert_identical(step_once(compiled, x), step_once(eager, x))
        optimizer.step()
    assert counter.frame_count == 1 + (recipe == "delayed")


@pytest.mark.parametrize(
    ("recipe", "shard", "tp"),
    sampled(
        [(recipe, *layout) for recipe in RECIPES for layout in ((1, 2), (2, 1), (2, 2))],
        ("delayed", 2, 1),
    ),
)
def test_blocks_compile_as_one_graph_and_equal_eager(recipe, shard, tp):
    ranks.run(shard * tp, equals_eager, recipe, shard, tp)


@on_ranks(2)
def test_five_sequence_lengths_cost_two_compiles():
    torch._dynamo.reset()
    plain, counter = nn.Sequential(Ungated()), CompileCounterWithBackend("aot_eager")
    eager, compiled = build(plain, "rowwise", 1, 2), build(plain, "rowwise", 1, 2, counter)
    for length in (3, 4, 8, 11, 32):
        x = torch.randn(2, length, 32)
        assert_identical(step_once(compiled, x), step_once(eager, x))
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("recipe", "gather", "backend"),
    [
        ("rowwise", "float8", "inductor"),
        pytest.param("mxfp8", "float8", "aot_eager", marks=pytest.mark.exhaustive),
        ("tensorwise", "high_precision", "aot_eager"),
    ],
)
@on_ranks(2)
def test_no_copy_of_a_gathered_weight_outlives_the_reshard(recipe, gather, backend):
    torch._dynamo.reset()
    layer = converted(nn.Linear(256, 256, bias=False), recipe)
    block = torch.compile(layer, backend=backend, fullgraph=True)
    shard = fully_shard_float8 if gather == "float8" else dist.fsdp.fully_shard
    shard(block, mesh=ranks.mesh(), reshard_after_forward=True)
    y = block(torch.randn(2, 256, requires_grad=True))
    saved = [*y.grad_fn.saved_tensors, *y.grad_fn._tensors_no_vc_check]
    assert 0 < sum(tensor.untyped_storage().nbytes() for tensor in saved) < 256 * 256 / 4
    y.sum().backward()


@on_ranks(2)
def test_ranks_update_histories_together_if_only_one_holds_the_weight():
    torch._dynamo.reset()
    model = nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 8, bias=False))
    convert_to_float8_training(model, config="delayed", data_parallel_group=dist.group.WORLD)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    compiled(torch.arange(4)).sum().backward()
    with mock.patch.object(delayed, "advance") as advance:  # a lone all-reduce would hang
        optimizer.step()
    assert advance.call_count == 2  # for this optimizer, and for the one inside it


def sharded(tensor, placement):
    return distribute_tensor(tensor, ranks.mesh(), [placement], src_data_rank=None)


def both_ways(function, make_inputs, finish=lambda y: y):
    """Runs `function` eagerly and compiled, with `finish` outside the graph, and compares."""
    torch._dynamo.reset()
    results = []
    for candidate in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((6, 16), (8, 16))]
        y = candidate(*make_inputs(*leaves))
        out = full(finish(y))
        out.backward(torch.randn(out.shape))
        inner = y.to_local() if isinstance(y, DTensor) else y
        results.append((isinstance(inner, Float8Tensor), out, *(leaf.grad for leaf in leaves)))
    assert_identical(*results)
    return results[0][0]


def split(tensor, dim):
    whole = DTensor.from_local(tensor, ranks.mesh(), [Replicate()])
    return whole.redistribute(placements=[Shard(dim)])


@pytest.mark.sample
@pytest.mark.parametrize("nested", [False, True], ids=["Float8Tensor", "DTensor"])
@pytest.mark.parametrize("role", ["inside", "input", "output", "gradient_in", "gradient_out"])
@on_ranks(2)
def test_subclasses_cross_graph_boundaries(role, nested):
    def place(x, w):
        return (split(x, 1), split(w, 1)) if nested else (x * 1, w * 1)

    def product(x, w):
        return F.linear(to_float8(x, ROWWISE), to_float8(w, ROWWISE))

    if role == "inside":
        both_ways(lambda x, w: grad_to_float8(product(x, w)), place)
    elif role == "input":
        both_ways(F.linear, lambda x, w: [to_float8(t, ROWWISE) for t in place(x, w)])
    elif role == "output":
        assert both_ways(
            lambda x, w: to_float8(x * w[:6], ROWWISE), place, lambda y: y.dequantize()
        )
    elif role == "gradient_in":
        both_ways(product, place, lambda y: grad_to_float8(y, ROWWISE))
    else:

        def through_matmul(x, w):
            return product(*place(x, w)), x

        both_ways(lambda y, x: grad_to_float8(y) * 2, through_matmul)


@pytest.mark.parametrize("batch", [1, 2])
@on_ranks(2)
def test_a_gather_in_flight_enters_a_graph_beside_a_shallower_operand(batch):
    def gathered(x, w):
        x = to_float8(split(x.view(batch, -1, 16)[:, :2], 1), ROWWISE)
        return x.redistribute(placements=[Replicate()], async_op=True), to_float8(w, ROWWISE)

    both_ways(lambda x, w: F.linear(x.to_local(), w), gathered)


@on_ranks(2)
def test_a_gather_is_built_inside_a_graph():
    def function(x, w):
        x = to_float8(x, ROWWISE).redistribute(placements=[Replicate()])
        return F.linear(x, to_float8(w, ROWWISE))

    both_ways(function, lambda x, w: (split(x, 0), split(w, 0)))


@pytest.mark.parametrize(
    ("recipe", "batch"), sampled([("tensorwise", 2), ("rowwise", 1)], ("rowwise", 1))
)
@on_ranks(2)
def test_inductors_async_tensor_parallel_pass_finds_gather_and_matmul(recipe, batch):
    # On the meta device the graph is the one that a GPU gets.
    torch._dynamo.reset()
    block = tensor_parallel(
        converted(Gated(bias=False).to("meta", torch.bfloat16), recipe), ranks.mesh()
    )
    x = torch.empty(batch, 16, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)
    found = []
    if dist.get_rank():  # the graph never runs, so no rank waits for another
        return

    def inspect(graph):
        for gather in micro_pipeline_tp.find_all_gather_patterns(graph):
            if gather.shard_node.meta["val"].dtype == torch.float8_e4m3fn:
                found.extend(micro_pipeline_tp._find_consumer_matmuls(gather.res_node))
        for scatter in micro_pipeline_tp.find_reduce_scatter_patterns(graph):
            found.append(micro_pipeline_tp._find_producer_matmul(scatter.input_node))
        raise InterruptedError("code for the meta device cannot be generated")

    options = {"_micro_pipeline_tp": True, "fx_graph_cache": False}
    options["joint_graph_constant_folding"] = False  # it would drop all that is on the meta device
    with (
        mock.patch.object(post_grad, "micro_pipeline_tp_pass", inspect),
        pytest.raises(Exception, match="cannot be generated"),
    ):
        torch.compile(nn.Sequential(block), fullgraph=True, options=options)(x)
    assert [type(matmul) for matmul in found] == [micro_pipeline_tp._ScaledMatmul] * 3
