"""What a model keeps between calls, and the modes that it is called in."""

import copy
import gc
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8dist import (
    CastConfig,
    ScalingGranularity,
    conversion_report,
    convert_from_float8_training,
    convert_to_float8_training,
    grad_to_float8,
    sync_float8_amax_and_scale_history,
    to_float8,
)
from tests.helpers import (
    ALL_FLOAT8,
    RECIPES,
    SwiGLU,
    assert_identical,
    converted,
    live_float8_bytes,
    matmuls,
    mlp,
    relative_error,
    step,
)


@pytest.mark.parametrize("recipe", [*ALL_FLOAT8, "nvfp4"])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_split_backward_costs_no_extra_matmul(recipe, is_leaf):
    layer, grad = converted(nn.Linear(8, 8), recipe), torch.randn(4, 8)
    x = torch.randn(4, 8, requires_grad=True)
    _, *expected = step(layer, x, grad)
    x = x if is_leaf else x * 1
    y = layer(x)
    for wanted, source, cost in zip(expected, (x, *layer.parameters()), (1, 1, 0), strict=True):
        with matmuls() as seen:
            assert_identical(torch.autograd.grad(y, source, grad, retain_graph=True)[0], wanted)
        assert len(seen) == cost
    with matmuls() as seen:
        y.backward(grad, inputs=[layer.weight])
    assert len(seen) == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_casts_from_inference_mode_never_reach_training(recipe):
    class Peeking(SwiGLU):
        def forward(self, x):
            with torch.inference_mode():
                self.up(x)
            return super().forward(x)

    plain, x = Peeking(), torch.randn(4, 32)
    model = converted(plain, recipe, reuse_weight_cast=True)
    with torch.inference_mode():
        model(x)
    assert_identical(step(model, x), step(converted(plain, recipe), x))


@pytest.mark.parametrize("reuse", [False, True])
def test_a_kept_loss_holds_no_cast(reuse):
    model, losses = converted(SwiGLU(), "rowwise", reuse_weight_cast=reuse), []
    optimizer, before = torch.optim.SGD(model.parameters()), live_float8_bytes()
    for inputs in (None, [model.up.weight]):
        losses.append(model(torch.randn(4, 32, requires_grad=True)).sum())
        losses[-1].backward(inputs=inputs)
        optimizer.step()
        if inputs:  # the layers that this backward never reached hold their saved tensors
            del losses[-1]
        assert live_float8_bytes() == before


def test_the_first_use_may_be_in_any_mode():
    script = """
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

def train():
    import fp8dist
    for recipe in fp8dist.Float8LinearRecipeName:
        layer = fp8dist.Float8Linear(64, 64, config=recipe)
        y = layer(torch.ones(64, 64))
        if y.requires_grad:
            fp8dist.grad_to_float8(y).sum().backward()
            torch.optim.SGD(layer.parameters()).step()
    return y

with FakeTensorMode():
    with torch.inference_mode():
        train()
    train()
assert train().isfinite().all()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("has_trained", [False, True])
def test_copying_into_the_state_dict_equals_loading_it(has_trained):
    source, x = converted(mlp(8, 8, 8), "delayed"), torch.randn(4, 8)
    copied = copy.deepcopy(source)
    targets = copied.state_dict()
    for model, factor in ((source, 100), (copied, 0.01))[: 1 + has_trained]:
        step(model, factor * x)
        sync_float8_amax_and_scale_history(model)
    for key, value in source.state_dict().items():
        targets[key].copy_(value)
    if has_trained:  # an empty history decides which graph is built
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: copied(x), backend="eager", fullgraph=True)
        assert_identical(compiled(50 * x), source(50 * x))
    assert_identical(step(copy.deepcopy(copied), 50 * x), step(source, 50 * x))
    assert_identical(step(copied, 50 * x), step(source, 50 * x))


def test_a_shallow_copy_keeps_the_order_in_which_ranks_reduce_histories():
    model = converted(mlp(8, 8, 8), "delayed")
    before = model._float8.model.weights()
    copy.copy(model[0])
    assert model._float8.model.weights() == before


def test_a_write_that_autograd_misses_is_seen_right_after_state_dict():
    models, x = [converted(mlp(8, 8, 8), "delayed") for _ in range(2)], torch.randn(4, 8)
    for model, factor in zip(models, (100, 0.01), strict=True):
        step(model, factor * x)
        sync_float8_amax_and_scale_history(model)
    for key, value in models[1].state_dict().items():
        value.data.copy_(models[0].state_dict()[key])  # as a broadcast writes
    assert_identical(*(step(model, 50 * x) for model in models))


def test_a_tensor_that_was_cast_otherwise_is_used_and_warned_of_once():
    plain, x = nn.Linear(64, 8), torch.randn(4, 64)
    layer = converted(plain, "mxfp8")
    with pytest.warns(UserWarning, match="input.*one scale for the tensor.*e8m0.*1×32") as given:
        outputs = [layer(to_float8(x)) for _ in range(2)]
    assert len(given) == 1
    assert relative_error(outputs[0], plain(x)) < 0.1
    with pytest.warns(UserWarning, match="gradient arrives as e5m2"):
        grad_to_float8(layer(x)).sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer, mx = converted(plain, "mxfp8"), CastConfig(scaling_granularity=ScalingGranularity.MX)
        assert_identical(layer(to_float8(x, mx)), layer(x))


def test_a_step_of_the_models_own_optimizer_never_runs_the_collector():
    model = converted(mlp(4, 4), "delayed")
    step(model, torch.randn(2, 4))
    gc.collect()  # the models of other tests
    with mock.patch.object(gc, "collect") as collect:
        torch.optim.SGD(model.parameters()).step()
    assert not collect.called


def test_ending_the_step_of_one_part_leaves_the_other_due():
    model = converted(mlp(4, 4, 4), "delayed")
    step(model, torch.ones(2, 4))
    for part, expected in ((model[0], [1, 0]), (model[2], [1, 1])):
        sync_float8_amax_and_scale_history(part)
        assert [layer.input_amax_history.count_nonzero() for layer in model[::2]] == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_conv1d_equals_a_linear_layer_with_the_transposed_weight(recipe):
    conv, linear = nn.Sequential(Conv1D(140, 150)), nn.Linear(150, 140)
    conv[0].load_state_dict({"weight": linear.weight.t(), "bias": linear.bias})
    assert "conv1d=True" in str(conversion_report(conv))
    convert_to_float8_training(conv, config=recipe, conv1d=True)
    conv, linear = copy.deepcopy(conv), converted(linear, recipe)
    for _ in range(2):
        x = torch.randn(2, 5, 150)
        y, dx, dw, db = step(conv, x)
        torch.testing.assert_close([y, dx, dw.t(), db], step(linear, x))
        torch.optim.SGD(conv.parameters(), lr=0).step()
    assert conversion_report(conv).layers[0].recipe == recipe
    assert type(convert_from_float8_training(conv)[0]) is Conv1D


def test_a_parametrized_copy_keeps_its_histories_moving():
    layer = converted(nn.Linear(4, 4), "delayed")
    twin = copy.deepcopy(nn.utils.parametrizations.weight_norm(layer))
    step(twin, torch.ones(2, 4))
    torch.optim.SGD(twin.parameters()).step()
    assert (twin.input_amax_history[0], layer.input_amax_history[0]) == (1, 0)
