"""What travels under the recipe `nvfp4`. test_equals_one_device.py compares all of its bytes."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import parallelize_module
from transformers.pytorch_utils import Conv1D

from fp8dist import conversion_report, convert_to_float8_training, freeze_in_float8
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8ExpertParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
    fully_shard_float8,
)
from tests import ranks
from tests.experts import Experts, expert_step, float8, routed
from tests.helpers import (
    SwiGLU,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    full,
    matmuls,
    mlp,
    relative_error,
    sampled,
    step,
    tensor_parallel,
)
from tests.ranks import on_ranks


def gathered(wire):
    assert {call.dtype for call in wire.of("all_gather")} == {torch.uint8}
    return [call.bytes for call in wire.of("all_gather")]


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(2, 3)  # 3 cut the tiles
def test_fsdp_gathers_a_quarter_of_bf16s_bytes_after_one_all_reduce(frozen):
    plain = mlp(256, 512, 256, bias=False).requires_grad_(not frozen)
    single, model = converted(plain, "nvfp4"), converted(plain, "nvfp4")
    model = freeze_in_float8(model) if frozen else model
    fully_shard_float8(model, mesh=ranks.mesh(), reshard_after_forward=True)
    x, size = torch.randn(4, 256), dist.get_world_size()
    in_bf16 = sum(2 * -(-len(p) // size) * p.shape[1] for p in plain.parameters())
    with Wire() as wire, matmuls() as seen:
        model(x.requires_grad_()).sum().backward()
    assert [0.25 <= sent / in_bf16 <= 0.252 for sent in gathered(wire)] == [True, True]
    assert len(wire.of("all_reduce")) == (not frozen)
    assert [b.block for _, b in seen].count((16, 16)) == 4  # which the native matmul needs
    for pair in zip(step(model, x), step(single, x), strict=True):
        assert_same_but_for_summation(*pair)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(2)
def test_a_transposed_weight_whose_shards_end_inside_a_byte(dim, frozen):
    def build():
        torch.manual_seed(0)
        layer = Conv1D(42, 38).requires_grad_(not frozen)
        return convert_to_float8_training(layer, config="nvfp4", conv1d=True)

    model, x = freeze_in_float8(build()) if frozen else build(), torch.randn(5, 38)
    fully_shard_float8(model, mesh=ranks.mesh(), shard_placement_fn=lambda p: Shard(dim % p.ndim))
    for _ in range(2):
        for pair in zip(step(model, x), step(build(), x), strict=True):
            assert_same_but_for_summation(*pair)


@pytest.mark.parametrize("trains", [True, False])
@on_ranks(2)
def test_sequence_parallelism_gathers_each_copy_in_four_and_a_half_bits(trains):
    block = converted(SwiGLU(256, 512, bias=False).requires_grad_(trains), "nvfp4")
    model, x = tensor_parallel(block, ranks.mesh()), torch.randn(3, 32, 256)
    with warnings.catch_warnings(), Wire() as wire:
        warnings.simplefilter("error", UserWarning)
        model(x.requires_grad_()).sum().backward()
    assert gathered(wire) == [x.numel() * 9 // 16] * (4 if trains else 2)
    assert len(wire.of("all_reduce")) <= 5
    with torch.no_grad(), Wire() as wire:
        model(x[:, :5])
    assert gathered(wire) == [x[:, :5].numel() * 9 // 16]
    assert not [note for layer in conversion_report(model).layers for note in layer.notes]


def both_ways(reader, shape, dim):
    """The gradients of `reader` under a gather of `dim` of its input, and those on one device."""
    mesh, x = ranks.mesh(), torch.randn(shape)
    single, model = converted(reader, "nvfp4"), converted(reader, "nvfp4")
    parallelize_module(model.layer, mesh, Float8ColwiseParallel(output_layouts=Replicate()))
    prepare = PrepareFloat8ModuleInput(input_layouts=Shard(dim), desired_input_layouts=Replicate())
    parallelize_module(model, mesh, prepare)
    with Wire() as wire:
        _, dx, *others = step(model, distribute_tensor(x, mesh, [Shard(dim)], src_data_rank=None))
    return [full(dx), *others], step(single, x)[1:], wire


class Reader(nn.Module):
    def __init__(self, before=lambda x: x):
        super().__init__()
        self.before, self.layer = before, nn.Linear(64, 48)

    def forward(self, x):
        return self.layer(self.before(x))


@pytest.mark.parametrize(
    ("shape", "dim"), [((32, 64), 0), ((8, 4, 64), 0), ((3, 4, 8, 64), 1), ((3, 7, 64), 2)]
)
@on_ranks(2)
def test_both_casts_are_gathered_along_any_dim_and_survive_views(shape, dim):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        actual, expected, wire = both_ways(Reader(lambda x: x.view(-1, 64).clone()), shape, dim)
    assert [call.dtype for call in wire.of("all_gather")].count(torch.uint8) == 2
    for pair in zip(actual, expected, strict=True):
        assert_same_but_for_summation(*pair)


@on_ranks(2)
def test_shards_that_cut_blocks_of_tokens_travel_in_high_precision():
    with pytest.warns(UserWarning, match="pad the sequence to a multiple of 32"):
        actual, expected, _ = both_ways(Reader(), (2, 24, 64), 1)
    for pair in zip(actual, expected, strict=True):
        assert_same_but_for_summation(*pair)


@pytest.mark.filterwarnings("ignore:Tensor parallelism cuts")
@on_ranks(4)
def test_replicas_share_their_amaxes_when_only_one_has_whole_blocks():
    mesh, plain = ranks.mesh(shard=2, tp=2), SwiGLU(bias=False)
    plain.gate.requires_grad_(False)  # which, left to itself, would not ask for the rotated amax
    model = converted(plain, "nvfp4", reduce_amax_over_data_parallel=True)
    fully_shard_float8(tensor_parallel(model, mesh["tp"]), mesh=mesh["shard"])
    own, batches = mesh["shard"].get_local_rank(), torch.randn(1, 54, 32).split([32, 22], 1)
    half = mesh["tp"].get_local_rank()
    y = step(model, batches[own].chunk(2, 1)[half])[0]
    expected = converted(plain, "nvfp4")(torch.cat(batches, 1)).split([32, 22], 1)
    assert_same_but_for_summation(y, expected[own].chunk(2, 1)[half].detach())


@on_ranks(2)
def test_reordered_tokens_do_not_meet_the_second_cast_of_others():
    with pytest.warns(UserWarning, match="rounds them twice"):
        actual, expected, _ = both_ways(Reader(lambda x: x[:, 3:]), (1, 32, 64), 1)
    assert relative_error(actual[1], expected[1]) < 0.25


@pytest.mark.parametrize("trains", [True, False])
@on_ranks(2)
def test_the_gradients_noise_is_one_devices_on_any_shards(trains):
    plain, mesh = nn.Linear(40, 24).requires_grad_(trains), ranks.mesh()
    style = Float8RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    single, model = converted(plain, "nvfp4"), converted(plain, "nvfp4")
    parallelize_module(model, mesh, style)
    x, g = torch.randn(3, 32 if trains else 7, 40), torch.randn(3, 32 if trains else 7, 24)
    shards = [distribute_tensor(t, mesh, [Shard(dim)]) for t, dim in ((x, 2), (g, 1))]
    with Wire() as wire:
        y = model(shards[0].requires_grad_())
        y.backward(shards[1])
    assert len(gathered(wire)) == 1 + trains
    assert_same_but_for_summation(full(shards[0].grad), step(single, x, g)[1])


@pytest.mark.parametrize("how", ["context", "replicated"])
@on_ranks(2)
def test_regrouped_tokens_keep_the_output_and_draw_other_noise(how):
    plain, mesh, rank = nn.Linear(64, 48, bias=False), ranks.mesh(), dist.get_rank()
    x, g = torch.randn(2, 40, 64), torch.randn(2, 40, 48)
    x[1, -1, 0] = 30  # on one rank, and in the outer scale of both
    expected, exact = step(converted(plain, "nvfp4"), x, g), step(plain, x, g)
    shards = [distribute_tensor(each, mesh, [Shard(1)]) for each in (x, g)]
    if how == "replicated":
        actual = [*map(full, step(distribute_module(converted(plain, "nvfp4"), mesh), *shards))]
    else:
        convert_to_float8_training(plain, config="nvfp4", context_parallel_group=dist.group.WORLD)
        y, dx, dw = step(plain, x.chunk(2, 1)[rank], g.chunk(2, 1)[rank])
        actual = [full(DTensor.from_local(each, mesh, [Shard(1)])) for each in (y, dx)]
        actual.append(full(DTensor.from_local(dw, mesh, [Partial()])))
    assert_same_but_for_summation(actual[0], expected[0])
    for ours, one_devices, true in zip(actual[1:], expected[1:], exact[1:], strict=True):
        assert relative_error(ours, true) == pytest.approx(relative_error(one_devices, true), 0.15)


@on_ranks(2)
def test_experts_that_train_get_their_tokens_in_high_precision_and_others_in_four_bits():
    x, choices, weights, grad = routed(64, 4, 256, seed=dist.get_rank())
    plain, sent, results = Experts(4, 256, 128), [], []
    for trains in (True, False):
        model = float8(plain.requires_grad_(trains), "nvfp4")
        parallelize_module(model, ranks.mesh(), Float8ExpertParallel())
        with Wire() as wire:
            results.append(expert_step(model, x, choices, weights, grad))
        sent.append([call.bytes / (128 * 256) for call in wire.of("all_to_all")[1:]])
        (notes,) = [" ".join(layer.notes) for layer in conversion_report(model).layers]
        assert ("tokens and gradients in high precision" in notes) == trains
    assert sent[0][0] == 4
    assert sum(sent[1][:3]) <= 0.58
    assert_identical(results[0][0], results[1][0])
    assert relative_error(results[1][1], results[0][1]) < 0.3  # by noise of its own


class Gated(SwiGLU):
    def forward(self, x):
        return self.down(self.up(x).relu())


@pytest.mark.parametrize("backend", sampled(["aot_eager", "inductor"], "aot_eager"))
@on_ranks(2)
def test_both_casts_pass_through_checkpointing_and_one_graph(backend):
    torch._dynamo.reset()
    plain, mesh = Gated(bias=False), ranks.mesh()
    eager, block = (tensor_parallel(converted(plain, "nvfp4"), mesh) for _ in range(2))
    compiled = checkpoint_wrapper(nn.Sequential(block))
    compiled = torch.compile(compiled, backend=backend, fullgraph=True)
    torch.manual_seed(dist.get_rank())
    for length in (16, 32, 48) if backend == "inductor" else (16,):
        x = torch.randn(2, length, 32)
        assert_identical(step(compiled, x), step(eager, x))
