"""Float8 gradient reduction on real groups, against sums that are worked out without it."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import convert_to_float8_training
from fp8dist.parallel_styles import Float8ColwiseParallel, Float8RowwiseParallel, fully_shard_float8
from tests import ranks
from tests.helpers import ALL_FLOAT8, SwiGLU, Wire, assert_identical, full, relative_error, sampled
from tests.ranks import on_ranks

# Uneven shards, empty shards, ragged blocks, and neighbours that are 24 orders of magnitude apart.
SHAPES = {"large": (7, 45), "tiny": (5, 9), "gain": (13,), "short": (2, 70), "conv": (12, 4, 3)}
SIZES = {"large": 1e4, "tiny": 1e-20}


class Given(nn.Module):
    """Each parameter's gradient is the tensor that forward gets under its name."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, gradients):
        return sum((self.get_parameter(name) * g).sum() for name, g in gradients.items())


def sharded(model=None, mesh=None, **options):
    mesh = mesh or ranks.mesh()
    return fully_shard_float8(model or Given(), mesh=mesh, float8_reduce=True, **options)


def gradients(rank, step=0, names=SHAPES):
    generator = torch.Generator().manual_seed(100 * step + rank)
    every = {n: torch.randn(s, generator=generator) * SIZES.get(n, 1) for n, s in SHAPES.items()}
    return {name: every[name] for name in names}


def rounded(gradient, shards, dim=0):
    """What float8 leaves of a gradient: e4m3, scaled by a power of two for each 32 of a shard."""
    if gradient.ndim < 2:
        return gradient.double()
    pieces = []
    for shard in gradient.double().chunk(shards, dim):
        blocks = F.pad(shard.flatten(), (0, -shard.numel() % 32)).view(-1, 32)
        scale = (blocks.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
        values = (blocks / scale).to(torch.float8_e4m3fn).double() * scale
        pieces.append(values.flatten()[: shard.numel()].view(shard.shape))
    return torch.cat(pieces, dim)


def assert_sums(model, contributions, divisor, *, shards=None, dim=0):
    """Every gradient is the sum of `contributions`, each rounded once."""
    for name, parameter in model.named_parameters():
        terms = [rounded(c[name], shards or size(), dim) for c in contributions if name in c]
        if not terms:
            assert parameter.grad is None
            continue
        expected = sum(terms) / divisor
        tolerance = 1e-6 * expected.abs().max()
        torch.testing.assert_close(full(parameter.grad).double(), expected, rtol=0, atol=tolerance)


def size():
    return dist.get_world_size()


def everyones(**options):
    return [gradients(rank, **options) for rank in range(size())]


def backward(model, **options):
    model(gradients(dist.get_rank(), **options)).backward()


@on_ranks(2, 3, 4)
def test_each_value_is_rounded_once_and_no_block_mixes_parameters():
    model = sharded()
    with Wire() as wire:
        backward(model)
    assert_sums(model, everyones(), size())
    assert [(call.kind, call.dtype) for call in wire.calls if call.kind != "all_gather"] == [
        ("all_to_all", torch.uint8)
    ]


@on_ranks(2)
def test_off_by_default():
    with Wire() as wire:
        backward(fully_shard_float8(Given(), mesh=ranks.mesh()))
    assert (len(wire.of("reduce_scatter")), wire.of("all_to_all")) == (1, [])


@pytest.mark.parametrize(("divisor", "by_sum"), [(1, False), (7, False), (3, False), (7, True)])
@on_ranks(3)
def test_sum_average_and_premultiplied_sum(divisor, by_sum):
    model = sharded()
    model.set_gradient_divide_factor(divisor)
    model.set_force_sum_reduction_for_comms(by_sum)
    backward(model)
    assert_sums(model, everyones(), divisor)


@on_ranks(3)
def test_frozen_and_unused_parameters_leave_the_others_in_place():
    model = Given()
    model.large.requires_grad_(False)
    sharded(model)
    for step, used in enumerate([["gain", "conv"], ["tiny", "short"], ["gain"]]):
        model.zero_grad()
        backward(model, step=step, names=["large", *used])
        assert_sums(model, everyones(step=step, names=used), size())


@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="new in PyTorch 2.13"
)
@on_ranks(3)
def test_parameters_that_only_some_ranks_use():
    model = sharded()
    model.set_reduce_scatter_unused_params(True)
    used = [["large", "gain"], ["tiny", "conv"], ["short", "gain"]]
    backward(model, names=used[dist.get_rank()])
    assert_sums(model, [gradients(rank, names=used[rank]) for rank in range(3)], 3)


@on_ranks(3)
def test_accumulation_rounds_whatever_is_sent():
    model = sharded()
    for step in (0, 1):
        backward(model, step=step)
    assert_sums(model, everyones(step=0) + everyones(step=1), size())

    model.zero_grad()
    model.set_requires_gradient_sync(False)
    backward(model, step=0)
    model.set_requires_gradient_sync(True)
    backward(model, step=1, names=["tiny"])
    pairs = zip(everyones(step=0), everyones(step=1), strict=True)
    assert_sums(model, [a | {"tiny": a["tiny"] + b["tiny"]} for a, b in pairs], size())


@pytest.mark.parametrize("divisor", [None, 5])
@on_ranks(4)
def test_hsdp_with_accumulation(divisor):
    model = sharded(mesh=ranks.mesh(replicate=2, shard=2))
    if divisor:
        model.set_gradient_divide_factor(divisor)
    for step in (0, 1):
        model.set_requires_all_reduce(step == 1)
        backward(model, step=step)
    assert_sums(model, everyones(step=0) + everyones(step=1), divisor or 4, shards=2)


@on_ranks(2)
def test_shards_of_columns():
    model = Given({"short": SHAPES["short"], "conv": SHAPES["conv"]})
    sharded(model, shard_placement_fn=lambda _: Shard(1))
    backward(model, names=["short", "conv"])
    assert_sums(model, everyones(), 2, dim=1)


@on_ranks(4)
def test_a_bf16_reduce_dtype_still_sums_in_float32():
    model = sharded(mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    # In bfloat16, 256 + 1 is 256.
    term = [256.0, 1.0, 1.0, -256.0][dist.get_rank()]
    model({name: torch.full(shape, term) for name, shape in SHAPES.items()}).backward()
    for parameter in model.parameters():
        assert_identical(full(parameter.grad), torch.full(parameter.shape, 0.5))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@on_ranks(3)
def test_a_non_finite_value_on_one_rank_reaches_the_result(bad):
    model, ours = sharded(), gradients(dist.get_rank())
    if dist.get_rank() == 1:
        ours["large"][-1, -1] = ours["gain"][0] = bad
    model(ours).backward()
    finite = {name: full(p.grad).isfinite() for name, p in model.named_parameters()}
    assert not finite.pop("large")[-1, -1]
    assert finite.pop("gain").tolist() == [False] + [True] * 12
    assert all(others.all() for others in finite.values())


@on_ranks(2)
def test_norms_and_biases_of_any_shape_keep_their_precision():
    def reduced(float8_reduce):
        torch.manual_seed(0)
        model = Given({"position_bias": (4, 16), "scale": (1, 1, 16)})
        model.norm, model.linear = nn.LayerNorm((4, 16)), nn.Linear(16, 16)
        fully_shard_float8(model, mesh=ranks.mesh(), float8_reduce=float8_reduce)
        torch.manual_seed(dist.get_rank())
        model({name: torch.randn(p.shape) for name, p in model.named_parameters()}).backward()
        return {name: full(p.grad) for name, p in model.named_parameters()}

    ours, exact = reduced(True), reduced(False)
    assert [name for name in exact if not torch.equal(ours[name], exact[name])] == ["linear.weight"]


@on_ranks(4)
def test_float8_layers_under_fsdp_with_tensor_parallelism():
    mesh = ranks.mesh(dp=2, tp=2)
    original = convert_to_float8_training(SwiGLU(32, 72), config="rowwise")
    x = torch.randn(2, 24, 32)[mesh["dp"].get_local_rank()]

    def local_gradients(shard):
        model = copy.deepcopy(original)
        plan = {name: Float8ColwiseParallel() for name in ("gate", "up")}
        parallelize_module(model, mesh["tp"], plan | {"down": Float8RowwiseParallel()})
        shard(model)
        model(x).square().sum().backward()
        return [p.grad.to_local() for p in model.parameters()]

    ours = local_gradients(functools.partial(sharded, mesh=mesh["dp"]))
    for actual, unreduced in zip(ours, local_gradients(lambda _: None), strict=True):
        total = rounded(unreduced, 2)
        dist.all_reduce(total, group=mesh["dp"].get_group())
        expected = (total / 2).chunk(2)[mesh["dp"].get_local_rank()]
        assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("recipe", sampled(ALL_FLOAT8, "rowwise", "mxfp8"))
@on_ranks(2)
def test_bytes_for_each_weight_and_step(recipe):
    def bytes_per_weight(float8_reduce):
        block = SwiGLU(256, 256, bias=False)
        model = convert_to_float8_training(nn.Sequential(block), config=recipe)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (block, model):
            fully_shard_float8(
                module, mesh=ranks.mesh(), mp_policy=policy, float8_reduce=float8_reduce
            )
        with Wire() as wire:
            model(torch.randn(4, 256, requires_grad=True)).sum().backward()
        # On the scale of whole tensors, of which each of the two ranks sends half.
        times = {"all_gather": 2, "all_reduce": 2, "reduce_scatter": 1, "all_to_all": 1}
        return sum(call.bytes * times[call.kind] for call in wire.calls) / (3 * 256 * 256)

    assert 6 <= bytes_per_weight(False) <= 6.07
    assert 3 <= bytes_per_weight(True) <= 3.15


@on_ranks(2)
def test_ranks_that_disagree_are_all_refused():
    with pytest.raises(ValueError, match="float8_reduce is on for some ranks only"):
        fully_shard_float8(Given(), mesh=ranks.mesh(), float8_reduce=dist.get_rank() == 0)
