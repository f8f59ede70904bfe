"""Experts across ranks: one device's results, with one byte for each element on the wire."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from fp8dist import (
    CastConfig,
    Float8LinearConfig,
    ScalingType,
    conversion_report,
    convert_to_float8_training,
)
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from tests import ranks
from tests.experts import Experts, expert_step, float8, routed
from tests.helpers import (
    ALL_FLOAT8,
    RECIPES,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    full,
    relative_error,
    sampled,
)
from tests.ranks import on_ranks

# The sizes of the mesh, and the options of the module.
LAYOUTS = {
    "ep": ((1, 1, 2), {"bias": True, "transposed": True}),
    "ep_uneven": ((1, 1, 4), {"count": 5, "bias": True}),  # the last rank has no expert
    "fsdp": ((1, 2, 1), {"transposed": True}),
    "fsdp_uneven": ((1, 3, 1), {}),
    "fsdp_within_experts": ((1, 2, 1), {"count": 3}),
    "fsdp_ep": ((1, 2, 2), {"bias": True}),
    "hsdp_ep": ((2, 1, 2), {}),
}


def distribute(module, name):
    replicas, shards, ep = LAYOUTS[name][0]
    mesh = ranks.mesh(replicate=replicas, shard=shards, ep=ep)
    if ep > 1:
        parallelize_module(module, mesh["ep"], Float8ExpertParallel())
    if replicas * shards > 1:
        options = {"shard_placement_fn": lambda _: Shard(1)} if "within" in name else {}
        over = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
        fully_shard_float8(module, mesh=over, reshard_after_forward=True, **options)
    return module


def equals_one_device(name, recipe):
    """The ranks of one `ep` group equal a device that takes their tokens as one batch."""
    (_, _, ep), options = LAYOUTS[name]
    plain, world = Experts(**options), dist.get_world_size()
    count, single, model = len(plain.down_proj), float8(plain, recipe), float8(plain, recipe)
    distribute(model, name)
    for step in range(3):
        sizes = [0 if (rank, step) == (1, 1) else 60 + 7 * rank for rank in range(world)]
        batches = [routed(size, count, seed=10 * step + rank) for rank, size in enumerate(sizes)]
        if step == 2:
            batches = [(x, choices * 0, weights, grad) for x, choices, weights, grad in batches]
        wanted, gradients = [], []
        for first in range(0, world, ep):
            joined = map(torch.cat, zip(*batches[first : first + ep], strict=True))
            results = [
                part.split(sizes[first : first + ep]) for part in expert_step(single, *joined)
            ]
            wanted += zip(*results, strict=True)
            gradients.append([parameter.grad / world for parameter in single.parameters()])
        actual = expert_step(model, *batches[dist.get_rank()])
        for pair in zip(actual, wanted[dist.get_rank()], strict=True):
            assert_same_but_for_summation(*pair)
        for (key, parameter), *parts in zip(model.named_parameters(), *gradients, strict=True):
            if key == "down_proj" and ep > 1 and recipe in ("rowwise", "blockwise", "mxfp8"):
                # Requantized after its dispatch, which changes only values that underflow.
                assert relative_error(full(parameter.grad), sum(parts)) < 1e-3
            else:
                assert_same_but_for_summation(full(parameter.grad), sum(parts))
        torch.optim.SGD(model.parameters(), lr=0).step()
    for key, history in single.state_dict().items():
        if key.endswith("history"):
            torch.testing.assert_close(model.state_dict()[key], history, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "recipe"),
    sampled(
        [(name, recipe) for name in LAYOUTS for recipe in RECIPES],
        ("ep", "rowwise"),
        ("ep", "mxfp8"),
        *zip([*list(LAYOUTS)[1:], "fsdp_ep"], RECIPES, strict=True),
    ),
)
def test_experts_equal_one_device(name, recipe):
    replicas, shards, ep = LAYOUTS[name][0]
    ranks.run(replicas * shards * ep, equals_one_device, name, recipe)


@on_ranks(3)
def test_static_scales_on_uneven_shards_of_experts():
    static = CastConfig(ScalingType.STATIC, static_scale=64)
    equals_one_device("fsdp_uneven", Float8LinearConfig(cast_config_weight=static))


def traffic(recipe):
    """The collectives of a step with 2 × 2 ranks in bf16, with the experts left out for `None`."""
    module = Experts(4, 256, 128).bfloat16()
    if recipe is None:
        with pytest.warns(UserWarning, match="No layer was converted"):
            convert_to_float8_training(module, experts=True, module_filter_fn=lambda *_: False)
    module = distribute(module if recipe is None else float8(module, recipe), "fsdp_ep")
    x, choices, weights, grad = routed(64, 4, 256, seed=dist.get_rank())
    with Wire() as wire:
        expert_step(module, x.bfloat16(), choices, weights.bfloat16(), grad.bfloat16())
    assert (conversion_report(module).float8_share == 0) == (recipe is None)
    return wire


@on_ranks(4)
def test_tokens_gradients_and_weights_travel_as_one_byte():
    plain = traffic(None)
    for recipe in ALL_FLOAT8:
        wire = traffic(recipe)
        (counts, *ours), (_, *theirs) = wire.of("all_to_all"), plain.of("all_to_all")
        # Tokens and their gradients each travel as data, and then scales.
        sent = [
            sum(call.bytes for call in ours[a:b]) for a, b in ((0, 2), (2, 3), (3, 5), (5, None))
        ]
        ratios = [a / b.bytes for a, b in zip(sent, theirs, strict=True)]
        assert counts.bytes == 4 * 8
        assert max(ratios[0], ratios[2]) <= 0.53
        assert ratios[1::2] == [1, 1]
        gathered = [sum(call.bytes for call in w.of("all_gather")) for w in (wire, plain)]
        assert gathered[0] <= 0.53 * gathered[1]


@on_ranks(2)
def test_checkpointing_compiling_and_the_float8_reduction():
    torch._dynamo.reset()
    plain, batch = Experts(), routed(40, seed=dist.get_rank())
    model, *others = (distribute(float8(plain, "rowwise"), "ep") for _ in range(3))
    forward = others[0].forward
    others[0].forward = lambda *args: checkpoint(forward, *args, use_reentrant=False)
    others[1].compile(backend="eager")
    for other in others:
        assert_identical(expert_step(other, *batch), expert_step(model, *batch))
        assert_identical(other.down_proj.grad, model.down_proj.grad)

    exact, rounded = (
        fully_shard_float8(float8(plain, "rowwise"), mesh=ranks.mesh(), float8_reduce=on)
        for on in (False, True)
    )
    expert_step(exact, *batch)
    expert_step(rounded, *batch)
    assert 0 < relative_error(full(rounded.down_proj.grad), full(exact.down_proj.grad)) < 0.04


@on_ranks(2)
def test_a_model_may_add_to_the_result_in_place():
    plain, (x, choices, weights, _) = Experts(), routed(40)
    single, model = float8(plain, "rowwise"), float8(plain, "rowwise")
    fully_shard_float8(model, mesh=ranks.mesh(), reshard_after_forward=True)
    for each in (single, model):
        each(x, choices, weights).add_(1).square().sum().backward()
    assert_same_but_for_summation(full(model.down_proj.grad), single.down_proj.grad)


@on_ranks(2)
def test_ranks_that_share_a_batch_add_their_gradients_up():
    single, batch = float8(Experts(), "tensorwise"), routed(40)
    style = Float8ExpertParallel(ranks_per_batch=2)
    model = parallelize_module(copy.deepcopy(single), ranks.mesh(), style)
    expert_step(single, *batch)
    expert_step(model, *(part.chunk(2)[dist.get_rank()] for part in batch))
    assert_same_but_for_summation(full(model.down_proj.grad), single.down_proj.grad)


@on_ranks(2)
def test_mistakes_are_refused_on_every_rank():
    with_norm = float8(Experts(), "rowwise")
    with_norm.norm = nn.RMSNorm(40)

    class Doubled(Experts):
        def forward(self, *batch):
            return 2 * super().forward(*batch)

    with pytest.warns(UserWarning, match="No layer was converted"):
        doubled = float8(Doubled(), "rowwise")
    for module, message in (
        (doubled, "Doubled has its own forward"),
        (nn.Linear(4, 4), "is for expert modules"),
        (Experts(), "experts=True before"),
        (with_norm, "'norm.weight'"),
        (float8(Experts(), RECIPES[dist.get_rank()]), "different float8 recipes"),
    ):
        with pytest.raises(ValueError, match=message):
            parallelize_module(module, ranks.mesh(), Float8ExpertParallel())
