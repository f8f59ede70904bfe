"""Ordinary habits under FSDP, with and without the float8 gather."""

import io
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from fp8dist import convert_to_float8_training, strip_float8_state
from fp8dist.kernels.cast import reference
from fp8dist.parallel_styles import Float8ColwiseParallel, fully_shard_float8
from fp8dist.runtime import forward, hooks, state_of
from fp8dist.runtime.model import weights_under
from fp8dist.weights import fsdp
from fp8dist.weights.gathered import GatheredWeight
from tests import ranks
from tests.helpers import (
    RECIPES,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    full,
    mlp,
    step,
)
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.sample,
]
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
every_gather = pytest.mark.parametrize("gather", ["float8", "flag", "high_precision"])


def convert(plain, recipe, gather):
    return converted(plain, recipe, enable_fsdp_float8_all_gather=gather == "flag")


def shard(model, gather, **options):
    """Shards the first layer on its own, and leaves the others to the root."""
    function = fully_shard_float8 if gather == "float8" else fully_shard
    for module in (model[0], model):
        function(module, mesh=ranks.mesh(), **options)
    return model


def pair(recipe, gather, plain=None, **options):
    """A sharded model with 33 rows on 2 ranks, and its twin on one device."""
    plain = plain or mlp(16, 33, 8, bias=False)
    return shard(convert(plain, recipe, gather), gather, **options), converted(plain, recipe)


def gathered_dtypes(model, x):
    with Wire() as wire:
        model(x).sum().backward()
    return {call.dtype for call in wire.of("all_gather")}


@every_recipe
@every_gather
@on_ranks(2)
def test_optimizers_clipping_and_accumulation(recipe, gather):
    for options in ({"fused": True}, {"foreach": True}):
        model, single = pair(recipe, gather)
        optimizers = [torch.optim.AdamW(m.parameters(), 0.1, **options) for m in (model, single)]
        for sync in (True, False):
            for last, x in enumerate(torch.randn(2, 4, 16)):
                model.set_requires_gradient_sync(sync or bool(last))
                outputs = model(x), single(x)
                assert_identical(*outputs)
                torch.autograd.backward([y.square().sum() for y in outputs])
            for twin, optimizer in zip((model, single), optimizers, strict=True):
                nn.utils.clip_grad_value_(twin.parameters(), 0.5, foreach=False)
                assert nn.utils.clip_grad_norm_(twin.parameters(), 1e6) > 0
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
                    assert_same_but_for_summation(full(ours), theirs)
                    theirs.copy_(full(ours))


@every_recipe
@every_gather
@on_ranks(2)
def test_modes_and_policies(recipe, gather):
    x = torch.randn(4, 16)
    model, single = pair(recipe, gather, offload_policy=CPUOffloadPolicy(pin_memory=False))
    expected = step(single, x)
    assert_identical(step(model, x), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_identical(model(x), expected[0])
        model.reshard()
    assert_identical(step(model, x), expected)

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, single = pair(recipe, gather, mp_policy=policy)
    if gather == "high_precision":  # FSDP rounds the weight before the layer sees it
        single.bfloat16().float()
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(single, x.bfloat16())
    actual = step(model, x.bfloat16())
    assert_identical(actual, expected)


@pytest.mark.sample(together=1)
@every_recipe
@every_gather
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing(recipe, gather, reentrant):
    model, single = pair(recipe, gather)
    model.forward = lambda x: checkpoint(
        model[2],
        model[1](checkpoint(model[0], x, use_reentrant=reentrant)),
        use_reentrant=reentrant,
    )
    for _ in range(2):
        x = torch.randn(4, 16)
        assert_identical(step(model, x), step(single, x))
        torch.optim.SGD([*single.parameters()], lr=0).step()


@every_recipe
@every_gather
@on_ranks(2)
def test_a_rank_without_tokens_and_a_nan_on_one_rank(recipe, gather):
    model, single = pair(recipe, gather)
    x = torch.randn(4, 16)
    grads = step(model, x[: 4 * dist.get_rank()])[2:]
    assert_identical(grads, [grad / 2 for grad in step(single, x)[2:]])

    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 4)
    for poison in (torch.nan, torch.inf, 1.0):
        before = [full(parameter).clone() for parameter in model.parameters()]
        x[0, 0] = poison if dist.get_rank() == 1 else 0
        optimizer.zero_grad()
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        after = [full(parameter) for parameter in model.parameters()]
        assert all(parameter.isfinite().all() for parameter in after)
        assert torch.equal(after[0], before[0]) == (poison != 1.0)


@every_recipe
@pytest.mark.parametrize("gather", ["float8", "flag"])
@on_ranks(2)
def test_every_way_in_sees_the_current_weights(recipe, gather):
    model, single = pair(recipe, gather, reshard_after_forward=True)
    x = torch.randn(4, 16)
    step(model, x)

    def after_unshard(twin):
        if twin is model:
            model.unshard()
            model[0].unshard()
        return twin(x)

    for call in (lambda twin: twin[0](x), after_unshard, lambda twin: twin(x)):
        for twin in (model, single):
            for parameter in twin.parameters():
                parameter.data.mul_(4)
        assert_identical(call(model), call(single))


@pytest.mark.sample(together=1)
@every_recipe
@pytest.mark.parametrize("gather", ["float8", "flag"])
@pytest.mark.parametrize("how", ["copy", "to_empty", "assign", "broadcast"])
@on_ranks(2)
def test_loading_leaves_the_gather_in_float8(recipe, gather, how):
    model, single = pair(recipe, gather)
    x = torch.randn(4, 16)
    step(model, x)
    weights = {key: 4 * value for key, value in strip_float8_state(model.state_dict()).items()}
    whole = {key: full(value) for key, value in weights.items()}
    single.load_state_dict(whole)
    if how != "copy":
        with torch.device("meta"):
            plain = mlp(16, 33, 8, bias=False)
        model = shard(convert(plain, recipe, gather), gather)
    if how == "to_empty":
        model.to_empty(device="cpu")
    if how == "broadcast":
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, whole if dist.get_rank() == 0 else {}, options=options)
    else:
        model.load_state_dict(weights, assign=how == "assign")
    assert_identical(step(model, x), step(single, x))
    assert gathered_dtypes(model, x) == {torch.uint8}


@every_recipe
@on_ranks(2)
def test_saved_state_is_plain(recipe):
    model, _ = pair(recipe, "float8")
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, torch.randn(4, 16))
    optimizer.step()
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert {type(tensor) for tensor in whole.values()} == {torch.Tensor}
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), list(model.parameters())], file)
    assert b"fp8dist" not in file.getvalue()


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_a_checkpoint_resumes_at_another_world_size(recipe):
    def train(folder, resume):
        model, _ = pair(recipe, "float8")
        optimizer, generator = torch.optim.SGD(model.parameters(), lr=0.1), torch.Generator()
        if resume:
            state = get_model_state_dict(model)
            dcp.load(state, checkpoint_id=folder)
            set_model_state_dict(model, state)
        else:
            step(model, torch.randn(4, 16) * (1 + dist.get_rank()))
            optimizer.step()
            dcp.save(get_model_state_dict(model), checkpoint_id=folder)
        return step(model, 5 * torch.randn(4, 16, generator=generator.manual_seed(1)))[:2]

    with tempfile.TemporaryDirectory() as folder:
        unbroken = ranks.run(2, train, folder, False)
        assert_identical(ranks.run(3, train, folder, True), unbroken[:1] * 3)


@pytest.mark.sample(together=1)
@every_recipe
@every_gather
@pytest.mark.parametrize("tied_late", [False, True])
@pytest.mark.parametrize("head_first", [False, True])
@on_ranks(2)
def test_a_tied_head(recipe, gather, tied_late, head_first):
    class Model(nn.Module):
        def forward(self, tokens):
            return self.head(self.body(self.embed(tokens)))

    parts = {"embed": nn.Embedding(33, 16), "body": nn.Linear(16, 16), "head": nn.Linear(16, 33)}
    plain = Model()
    for name in reversed(parts) if head_first else parts:
        plain.add_module(name, parts[name])
    if not tied_late:
        plain.head.weight = plain.embed.weight
    model, single = convert(plain, recipe, gather), converted(plain, recipe)
    for twin in (model, single):
        twin.head.weight = twin.embed.weight
    (fully_shard_float8 if gather == "float8" else fully_shard)(model, mesh=ranks.mesh())
    for _ in range(2):
        tokens = torch.randint(33, (2, 5))
        for twin in (model, single):
            twin(tokens).square().sum().backward()
        assert model.head.weight is model.embed.weight
        assert_same_but_for_summation(full(model.head.weight.grad), single.head.weight.grad)


@every_recipe
@every_gather
@on_ranks(2)
def test_nothing_saved_for_backward_pins_a_gathered_weight(recipe, gather):
    model, _ = pair(recipe, gather, mlp(256, 256, 256), reshard_after_forward=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = model(torch.randn(2, 256, requires_grad=True))
    assert 0 < sum(tensor.untyped_storage().nbytes() for tensor in saved) < 256 * 256 / 4
    y.sum().backward()


@on_ranks(2)
def test_mistakes_are_refused_on_every_rank():
    with pytest.raises(ValueError, match="Move convert_to_float8_training before fully_shard"):
        convert_to_float8_training(shard(mlp(4, 4, 4), "float8"))
    model = shard(converted(mlp(4, 4, 4), "rowwise"), "float8")
    with pytest.raises(ValueError, match="Move parallelize_module before fully_shard"):
        parallelize_module(model[2], ranks.mesh(), Float8ColwiseParallel())
    with pytest.raises(ValueError, match="Move the sharding of inner modules before"):
        fully_shard_float8(model[2], mesh=ranks.mesh())
    for gather in ("float8", "flag", "high_precision"):
        model = convert(mlp(4, 4, 4), "rowwise", gather)
        optimizer = torch.optim.SGD(model.parameters())
        step(shard(model, gather), torch.randn(2, 4))
        with pytest.raises(ValueError, match="Move the optimizer after"):
            optimizer.step()
    options = {"config": RECIPES[dist.get_rank()], "data_parallel_group": dist.group.WORLD}
    with pytest.raises(ValueError, match="different float8 recipes"):
        convert_to_float8_training(mlp(4, 4), **options)
    with pytest.raises(ValueError, match="reshard_after_forward"):
        pair("rowwise", "float8", reshard_after_forward=2)
    with pytest.raises(ValueError, match="different float8 recipes"):
        pair(RECIPES[dist.get_rank()], "float8")
    for gather in ("flag", "high_precision"):  # FSDP only assigns the weights, which is local
        model, _ = pair(RECIPES[dist.get_rank()], gather)
        with pytest.raises(ValueError, match="different float8 recipes"):
            model(torch.randn(2, 16))
    with pytest.raises(ValueError, match="different float8 recipes"):
        shard(converted(mlp(4, 4, 4), "rowwise") if dist.get_rank() else mlp(4, 4, 4), "float8")


@on_ranks(4)
def test_an_integer_reshard_after_forward_is_refused_with_the_flag_too():
    with pytest.raises(ValueError, match="reshard_after_forward"):
        pair("rowwise", "flag", reshard_after_forward=2)[0](torch.randn(2, 16))


@on_ranks(2)
def test_a_compiled_root_and_a_compiled_optimizer():
    torch._dynamo.reset()
    (model, single), x = pair("tensorwise", "flag", mlp(16, 33, bias=False)), torch.randn(4, 16)
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    update = torch.compile(optimizer.step, backend="aot_eager")
    for _ in range(3):
        assert_identical(step(compiled, x), step(single, x))
        update()
        torch.optim.SGD(single.parameters(), lr=0.5).step()


@pytest.mark.parametrize("gather", ["float8", "flag"])
@on_ranks(2)
def test_a_custom_forward_method_sees_the_current_weights(gather):
    (model, single), x = pair("tensorwise", gather), torch.randn(4, 16)
    model.encode = model.forward
    dist.fsdp.register_fsdp_forward_method(model, "encode")
    for _ in range(3):
        y = model.encode(x)
        assert_identical(y, single(x))
        y.sum().backward()
        for parameter in (*model.parameters(), *single.parameters()):
            parameter.data.mul_(4)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@on_ranks(2)
def test_one_forward_works_out_all_gathered_scales_at_once_and_copies_each_once(recipe):
    def calls(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    model, one = pair(recipe, "float8", mlp(16, 32, 8, bias=False), reshard_after_forward=True)
    x = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        with (
            calls(reference, "scales") as scales,
            calls(reference, "_cast") as casts,
            calls(GatheredWeight, "update") as updates,
        ):
            (y := model(x)).sum().backward()
        assert_identical(y, one(x))
        with torch.no_grad():
            for weight in (*model.parameters(), *one.parameters()):
                weight.mul_(3)
    assert scales.call_count - casts.call_count == 1
    assert updates.call_count == 2


def shard_casts(model, work):
    """How many each weight takes."""
    with mock.patch.object(fsdp, "before_gather", wraps=fsdp.before_gather) as casts:
        work()
    return casts.call_count / len(list(weights_under(model.modules())))


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8", "delayed"])
@on_ranks(2)
def test_a_small_shard_is_cast_once_for_a_forward_or_for_a_held_step(recipe):
    model, one = pair(recipe, "float8", mlp(32, 64, 32, bias=False), reshard_after_forward=True)
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))

    def micro_batch():
        (y := model(x)).sum().backward()
        assert_identical(y, one(x))

    def step():
        with hooks.one_forward(model):
            micro_batch(), micro_batch()

    for work in (micro_batch, step, step, micro_batch):
        assert shard_casts(model, work) == 1
        assert not state_of(model).forward._shards
        for weight in (*model.parameters(), *one.parameters()):
            weight.data.mul_(3)  # which nothing can see
    with mock.patch.object(forward, "KEPT_SHARD", 32 * 32 - 1):
        assert shard_casts(model, step) == 4


@on_ranks(2)
def test_a_shards_cast_is_not_kept_past_a_write_or_against_the_recipe():
    model, one = pair("mxfp8", "float8", mlp(32, 64, 32, bias=False), reshard_after_forward=True)
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    with hooks.one_forward(model), torch.no_grad():
        for _ in range(2):
            assert_identical(model(x), one(x))
            for weight in (*model.parameters(), *one.parameters()):
                weight.mul_(3)
    model = converted(mlp(32, 64, 32), "rowwise", force_recompute_fp8_weight_in_bwd=True)
    fully_shard_float8(model, mesh=ranks.mesh(), reshard_after_forward=True)
    assert shard_casts(model, lambda: model(x).sum().backward()) == 2
