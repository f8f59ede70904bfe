"""Weights that are frozen in float8, against the same model with its master weights."""

import copy
import io

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import (
    conversion_report,
    convert_from_float8_training,
    convert_to_float8_training,
    export_model,
    freeze_in_float8,
    to_float8,
)
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from fp8dist.weights.frozen import frozen_shard
from tests import ranks
from tests.architectures import stored, tiny
from tests.experts import Experts
from tests.helpers import (
    EIGHT_BITS,
    RECIPES,
    SwiGLU,
    Wire,
    converted,
    mlp,
    sampled,
    tensor_parallel,
)


def pair(recipe, model=None):
    """A frozen model with its master weights, and one without."""
    torch.manual_seed(0)
    model = (model or SwiGLU)().requires_grad_(False)
    return converted(model, recipe), freeze_in_float8(converted(model, recipe))


def step(model, x, *args):
    x = x.clone().requires_grad_()
    y = model(x, *args)
    y.square().sum().backward()
    return y, x.grad


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def whole_state(model):
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def held_bytes(model):
    shards = [shard for p in model.parameters() if (shard := frozen_shard(p)) is not None]
    tensors = [t for shard in shards for t in (shard._data, shard._scale, shard.table.scale)]
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_device_computes_what_it_did(recipe):
    master, frozen = pair(recipe, lambda: SwiGLU(40, 136))
    x = torch.randn(3, 5, 40)
    expected = step(master, x)
    torch.save(frozen, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (frozen, copy.deepcopy(frozen), unpickled):
        assert all(frozen_shard(model.get_submodule(n).weight) is not None for n in ("up", "down"))
        assert_equal(step(model, x), expected)
    with torch.inference_mode():
        assert_equal(frozen(x), expected[0])


def test_it_stays_an_ordinary_model():
    plain = mlp(32, 48, 32)
    model = converted(plain, "blockwise")
    first = model[0].weight.requires_grad_(False)
    freeze_in_float8(freeze_in_float8(model))
    assert model[0].weight is first
    assert [layer.notes for layer in conversion_report(model).layers] == [("frozen in float8",), ()]
    state = model.state_dict()
    assert {type(value) for value in state.values()} == {torch.Tensor}
    torch.testing.assert_close(state["0.weight"], plain[0].weight, rtol=2**-4, atol=1e-4)
    assert_equal(first * 1, state["0.weight"])
    assert_equal(first.view(-1) * 1, state["0.weight"].view(-1))
    with pytest.raises(RuntimeError, match="frozen in float8"):
        first.mul_(2)
    with pytest.raises(RuntimeError, match="frozen in float8"):
        first[:2] = 0
    other, x = mlp(32, 48, 32), torch.randn(4, 32)
    other[0].weight.data *= 9
    model.load_state_dict(other.state_dict())
    assert_equal(model(x), converted(other, "blockwise")(x))
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert first._data.dtype == torch.float8_e4m3fn
    convert_from_float8_training(model)
    assert model[0].weight is first
    assert type(first) is nn.Parameter


@pytest.mark.parametrize("recipe", sampled(RECIPES, "rowwise", "mxfp8"))
@pytest.mark.parametrize("is_frozen", [True, False])
def test_assigning_to_data_takes_the_new_values(recipe, is_frozen):
    plain, other = (mlp(40, 24).requires_grad_(False) for _ in range(2))
    other[0].bias, x = plain[0].bias, torch.randn(4, 40)
    model = converted(plain, recipe, reuse_weight_cast=True)
    weight = (freeze_in_float8(model) if is_frozen else model)[0].weight
    before, earlier = step(model, x), weight.data
    weight.data = other[0].weight.data
    assert_equal(step(model, x), step(converted(other, recipe), x))
    weight.data = earlier
    assert_equal(step(model, x), before)
    if is_frozen:
        weight.data.copy_(other[0].weight)
        assert_equal(step(model, x), step(converted(other, recipe), x))
        weight.data = weight.data.bfloat16()
        assert (weight.dtype, weight._data.itemsize) == (torch.bfloat16, 1)
        with pytest.raises(RuntimeError, match="another shape"):
            weight.data = torch.zeros(3, 40)


def test_no_assignment_to_data_is_ignored():
    with pytest.raises(NotImplementedError, match=r"\.data"):
        to_float8(torch.ones(4)).data = torch.zeros(4)


def test_a_pissa_adapter_takes_its_part_out_of_a_frozen_weight():
    def adapted(prepare):
        torch.manual_seed(0)
        model = freeze_in_float8(converted(mlp(32, 48).requires_grad_(False), "rowwise"))
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights="pissa")
        return peft.get_peft_model(prepare(model), config)

    def rounded_but_not_frozen(model):
        return converted(convert_from_float8_training(model), "rowwise")

    x = torch.randn(4, 32)
    assert_equal(adapted(lambda model: model)(x), adapted(rounded_but_not_frozen)(x))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_that_the_frozen_weight_would_round_away_raises(safe_merge):
    config = peft.LoraConfig(target_modules=["0"], use_dora=True)
    model = freeze_in_float8(peft.get_peft_model(converted(mlp(32, 48), "rowwise"), config))
    nn.init.normal_(model.base_model.model[0].lora_B["default"].weight, std=1e-3)
    with pytest.raises(RuntimeError, match=r"would round \d+% of this change away"):
        model.merge_and_unload(safe_merge=safe_merge)


@pytest.mark.parametrize("has_run_backward", [False, True])
def test_a_loss_that_is_held_is_no_obstacle(has_run_backward):
    model = converted(mlp(8, 8, 8), "rowwise", force_recompute_fp8_weight_in_bwd=True)
    x, weight = torch.randn(4, 8, requires_grad=True), model[0].weight
    held = [model(x), weight[0]]
    if has_run_backward:
        held[0].sum().backward()
    held.append(freeze_in_float8(model.requires_grad_(False))(x))
    assert model[0].weight is weight
    assert frozen_shard(weight) is not None
    assert_equal(held[-1], held[0])
    assert_equal(model.double().float()(x), held[0])
    held += [model(x), weight.t()]
    assert type(convert_from_float8_training(model)[0].weight) is nn.Parameter


@pytest.mark.parametrize("is_frozen", [True, False])
@ranks.on_ranks(2)
def test_a_sharded_model_changes_its_dtype_after_a_forward(is_frozen):
    plain, x = SwiGLU().requires_grad_(not is_frozen), torch.randn(2, 4, 32)
    models = [converted(plain, "rowwise", reuse_weight_cast=True) for _ in range(2)]
    for model in models:
        tensor_parallel(freeze_in_float8(model) if is_frozen else model, ranks.mesh())
    models[0](x)
    assert_equal(*(model.bfloat16()(x.bfloat16()) for model in models))


@ranks.on_ranks(2)
def test_calls_on_a_shard_can_be_chained():
    model = fully_shard_float8(converted(mlp(8, 8), "rowwise"), mesh=ranks.mesh())
    with torch.no_grad():
        shard = model[0].weight.to_local()
    twice = shard.to(torch.float64).to(torch.float32)  # pytest keeps the parts of an `assert`
    cut = shard.new_zeros(4, 4).narrow(0, 0, 2).narrow(1, 0, 3).to(torch.float64)
    assert_equal([twice, cut], [shard, torch.zeros(2, 3, dtype=torch.float64)])


@pytest.mark.exhaustive
def test_compiled():
    master, frozen = pair("rowwise")
    x, compiled = torch.randn(4, 32), torch.compile(frozen, backend="aot_eager", fullgraph=True)
    assert_equal(step(compiled, x), step(master, x))


def test_what_cannot_be_frozen_says_so():
    with pytest.warns(UserWarning, match="found no weight"):
        freeze_in_float8(converted(mlp(8, 8), "rowwise"))
    frozen_base = mlp(8, 8, 8).requires_grad_(False)
    with pytest.warns(UserWarning, match="found no weight"):
        freeze_in_float8(converted(frozen_base, "rowwise", requantize_for_backward=False))
    frozen_base[2].weight = frozen_base[0].weight
    with pytest.warns(UserWarning, match="found no weight"):
        freeze_in_float8(converted(frozen_base, "rowwise"))


def test_peft_warns_if_it_came_first_and_exports(tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    with pytest.warns(UserWarning, match="14 layers of PEFT adapters"):
        convert_to_float8_training(peft.get_peft_model(tiny("llama"), copy.deepcopy(config)))
    model = freeze_in_float8(peft.get_peft_model(converted(tiny("llama"), "rowwise"), config))
    export_model(model, tmp_path / "out")
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    merged = layer.base_layer.weight + layer.get_delta_weight("default")
    assert_equal(stored(tmp_path / "out")["model.layers.0.mlp.up_proj.weight"], merged.bfloat16())


LAYOUTS = [(recipe, *layout) for recipe in RECIPES for layout in ((4, 1), (2, 2), (1, 4))]


@pytest.mark.parametrize(
    "sizes",
    [pytest.param((64, 256), marks=pytest.mark.exhaustive), (5, 138)],
    ids=["even", "ragged"],
)
@pytest.mark.parametrize(
    ("recipe", "dp", "tp"),
    sampled(LAYOUTS, ("tensorwise", 4, 1), ("blockwise", 2, 2), ("mxfp8", 2, 2)),
)
@ranks.on_ranks(4)
def test_sharded_as_it_is_or_loaded_into_shards(recipe, dp, tp, sizes):
    def shard(model):
        mesh = ranks.mesh(dp=dp, tp=tp)
        if tp > 1:
            tensor_parallel(model, mesh["tp"])
        return fully_shard_float8(model, mesh=mesh["dp"], reshard_after_forward=True)

    if tp > 1:  # the activations between the styles are plain tensors, split evenly
        sizes = (sizes[0], sizes[1] // tp * tp)
    master, frozen = pair(recipe, lambda: SwiGLU(*sizes))
    rounded = frozen.state_dict()
    with torch.device("meta"):
        _, loaded = pair(recipe, lambda: SwiGLU(*sizes))
    master, frozen, loaded = map(shard, (master, frozen, loaded))
    loaded.to_empty(device="cpu").load_state_dict(master.state_dict())
    x = torch.randn(2, 4, sizes[0])
    expected = step(master, x)
    for model in (frozen, loaded, frozen):
        with Wire() as wire:
            assert_equal(step(model, x), expected)
        assert tp > 1 or not wire.of("all_reduce")
        assert_equal(whole_state(model), rounded)


@pytest.mark.parametrize("recipe", sampled(EIGHT_BITS, "rowwise", "mxfp8"))
@ranks.on_ranks(2)
def test_half_of_bf16_in_memory_and_on_the_wire(recipe):
    _, model = pair(recipe, lambda: SwiGLU(256, 512, bias=False))
    fully_shard(model, mesh=ranks.mesh(dp=2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with Wire() as wire, torch.no_grad():
        model(torch.randn(4, 256))
    model.reshard()
    in_bf16 = 2 * 3 * 256 * 512 / 2
    assert [call.kind for call in wire.calls] == ["all_gather"]
    assert 0.5 <= wire.calls[0][2] / in_bf16 <= 0.53
    assert 0.5 <= held_bytes(model) / in_bf16 <= 0.53


@ranks.on_ranks(2)
def test_a_style_takes_the_first_ranks_scales_with_its_bytes():
    master, frozen = pair("rowwise")
    if dist.get_rank() == 1:
        frozen.up.weight.copy_(100 * torch.randn(64, 32))
    master, frozen = (tensor_parallel(model, ranks.mesh()) for model in (master, frozen))
    x = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
    assert_equal(step(frozen, x), step(master, x))
    with pytest.raises(ValueError, match="before parallelize_module"):
        freeze_in_float8(master)
    with pytest.raises(ValueError, match="before fully_shard"):
        freeze_in_float8(fully_shard(converted(mlp(8, 8), "rowwise"), mesh=ranks.mesh()))


EXPERT_CASES = [(recipe, transposed) for recipe in RECIPES for transposed in (False, True)]


@pytest.mark.parametrize(
    ("recipe", "transposed"), sampled(EXPERT_CASES, ("rowwise", True), ("blockwise", False))
)
@ranks.on_ranks(4)
def test_experts(recipe, transposed):
    mesh, results = ranks.mesh(dp=2, ep=2), []
    for prepare in (lambda model: model, freeze_in_float8):
        torch.manual_seed(0)
        model = Experts(count=6 if transposed else 4, transposed=transposed).requires_grad_(False)
        prepare(convert_to_float8_training(model, config=recipe, experts=True))
        inputs = torch.randn(9, 40), torch.randint(4, (9, 2)), torch.rand(9, 2)
        alone = step(copy.deepcopy(model), *inputs)
        parallelize_module(model, mesh["ep"], Float8ExpertParallel())
        results.append((alone, step(fully_shard_float8(model, mesh=mesh["dp"]), *inputs)))
    model.reshard()
    assert frozen_shard(model.down_proj) is not None
    assert_equal(*results)
