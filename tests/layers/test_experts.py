"""Expert modules on one device: each expert equals a Float8Linear on its own tokens."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8dist import (
    CastConfig,
    Float8LinearConfig,
    ScalingType,
    conversion_report,
    convert_from_float8_training,
    convert_to_float8_training,
    strip_float8_state,
    sync_float8_amax_and_scale_history,
)
from tests.architectures import EXPERTS, TEXT, tiny
from tests.experts import Experts, Linears, expert_step, float8, routed
from tests.helpers import (
    ALL_FLOAT8,
    RECIPES,
    assert_identical,
    assert_same_but_for_summation,
    relative_error,
    sampled,
    saved_for_backward,
)

FORMS = {
    "plain": {},
    "transposed_with_bias": {"transposed": True, "bias": True},
    "no_gate": {"gate": False},
}
OFF = CastConfig(ScalingType.DISABLED)


def compare(experts, linears, *batch):
    actual, expected = expert_step(experts, *batch), expert_step(linears, *batch)
    actual += [getattr(experts, name).grad for name in linears.gradients()]
    for pair in zip(actual, [*expected, *linears.gradients().values()], strict=True):
        assert_same_but_for_summation(*pair)


@pytest.mark.sample
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("form", FORMS)
def test_each_expert_equals_a_float8_linear_on_its_tokens(recipe, form):
    plain = Experts(**FORMS[form])
    experts, linears = (float8(m, recipe, amax_margin=1) for m in (plain, Linears(plain)))
    for step, tokens in enumerate((150, 150, 0, 1, 300, 40)):
        x, choices, weights, grad = routed(tokens, seed=step)
        if step == 0:  # so that this expert's history begins a step later
            choices = torch.where(choices == 0, 4, choices)
        if tokens == 300:
            choices, weights = torch.full((tokens, 1), 2), weights[:, :1]
        compare(experts, linears, x * (1 + step), choices, weights, grad)
        torch.optim.SGD(experts.parameters(), lr=0).step()


@pytest.mark.parametrize(
    "changes",
    [
        {"requantize_for_backward": False},
        {"force_recompute_fp8_weight_in_bwd": True},
        {"reuse_weight_cast": True},
        {
            "requantize_for_backward": False,
            "cast_config_input": CastConfig(ScalingType.STATIC, static_scale=64),
            "cast_config_input_for_grad_weight": CastConfig(ScalingType.DELAYED),
        },
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_options_and_mixed_recipes(changes):
    plain = Experts(transposed=True)
    experts, linears = (float8(m, "rowwise", **changes) for m in (plain, Linears(plain)))
    for step in range(2):
        compare(experts, linears, *routed(70, seed=step))
        torch.optim.SGD(experts.parameters(), lr=0).step()


def test_a_negative_choice_is_skipped():
    experts, (x, choices, weights, grad) = float8(Experts(bias=True), "rowwise"), routed(20)
    negative, beyond = (torch.where(choices == 2, none, choices) for none in (-1, 4))
    assert_identical(*(expert_step(experts, x, c, weights, grad) for c in (negative, beyond)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_stays_with_its_experts(recipe):
    experts, (x, choices, weights, grad) = float8(Experts(), recipe), routed(50, k=1)
    x[0, 0] = torch.nan
    y, *_ = expert_step(experts, x, choices, weights, grad)
    assert y[0].isnan().all()
    assert y[choices[:, 0] != choices[0, 0]].isfinite().all()


@pytest.mark.parametrize("recipe", ALL_FLOAT8)
def test_backward_keeps_the_matmuls_inputs_as_float8(recipe):
    plain, (x, choices, weights, _) = Experts(2, 256, 128), routed(4096, 2, 256, k=1)
    plain._apply_gate = lambda hidden: hidden[:, :128]
    experts = float8(plain, recipe, force_recompute_fp8_weight_in_bwd=True)
    with saved_for_backward() as saved:
        experts(x, choices, weights)
    for parameter in experts.parameters():
        saved.pop(parameter.data_ptr(), None)
    assert 1 <= sum(saved.values()) / (4096 * (256 + 128)) <= 1.15


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_the_ops_do_not_grow_with_the_experts_and_read_no_value(recipe):
    counts = []
    for count in (4, 64):
        experts = float8(Experts(count), recipe).to("meta")  # where reading a value raises
        batch = [tensor.to("meta") for tensor in routed(100, count)]
        with torch.profiler.profile() as profile:
            expert_step(experts, *batch)
        counts.append(len(profile.events()))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_checkpointing_autocast_copies_and_loading(recipe):
    experts, batch = float8(Experts(bias=True), recipe), routed(30)
    expert_step(experts, *batch)
    sync_float8_amax_and_scale_history(experts)
    expected = expert_step(experts, *batch)
    loaded, recomputing = float8(Experts(bias=True), recipe), copy.deepcopy(experts)
    loaded.load_state_dict(experts.state_dict())
    forward = recomputing.forward
    recomputing.forward = lambda *args: checkpoint(forward, *args, use_reentrant=False)
    for twin in (loaded, recomputing, pickle.loads(pickle.dumps(experts))):
        assert_identical(expert_step(twin, *batch), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(expert_step(experts, *batch)[0], expected[0]) < 0.05
    Experts(bias=True).load_state_dict(strip_float8_state(experts.state_dict()))
    assert type(convert_from_float8_training(experts)) is Experts


@pytest.mark.parametrize("recipe", sampled(RECIPES, "delayed"))
def test_it_compiles_as_one_graph(recipe):
    torch._dynamo.reset()
    experts = float8(Experts(bias=True), recipe)
    compiled = torch.compile(copy.deepcopy(experts), backend="aot_eager", fullgraph=True)
    for step in range(2):
        batch = routed(70, seed=step)
        torch.testing.assert_close(expert_step(compiled, *batch), expert_step(experts, *batch))
        for ours, theirs in zip(compiled.parameters(), experts.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        torch.optim.SGD(compiled.parameters(), lr=0).step()


def family(name):
    if name == "llama4_text":
        config = transformers.Llama4TextConfig(**TEXT | EXPERTS, intermediate_size_mlp=48)
        return transformers.Llama4ForCausalLM(config)
    return tiny(name)


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "llama4_text"]
)
def test_transformers_families(name):
    plain, tokens = family(name), torch.randint(256, (2, 24))

    def results(model):
        loss = model(tokens, labels=tokens).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    exact = float8(plain, Float8LinearConfig(OFF, None, OFF, None, OFF))
    torch.testing.assert_close(results(exact), results(plain))
    model = float8(plain, "rowwise")
    assert 0 < relative_error(results(model)[0], results(plain)[0]) < 0.02
    left = [layer.name for layer in conversion_report(model).layers if layer.recipe is None]
    assert [name.rpartition(".")[2] in ("gate", "router") for name in left] == [True]
    assert "experts=True would add" in str(conversion_report(convert_to_float8_training(plain)))


def test_the_filter_sees_experts_and_routers_are_left():
    block, seen = nn.ModuleDict({"gate": nn.Linear(40, 4), "experts": Experts()}), []
    convert_to_float8_training(
        block, experts=True, module_filter_fn=lambda _, name: not seen.append(name)
    )
    assert seen == ["experts"]
    assert "router" in conversion_report(block).layers[0].notes[0]
    delayed = Float8LinearConfig(cast_config_weight=CastConfig(ScalingType.DELAYED))
    with pytest.raises(ValueError, match="Make its cast_config_weight dynamic"):
        float8(Experts(), delayed)
