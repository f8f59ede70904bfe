"""Replays equal eager mode: of a real CUDA graph on a GPU, and of recorded ops on the CPU."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from fp8dist import (
    CastConfig,
    Float8AdamW,
    Float8Linear,
    ScalingType,
    convert_to_float8_training,
    freeze_in_float8,
    monitor_numerics,
    strip_float8_state,
    sync_float8_amax_and_scale_history,
)
from fp8dist.config import load_recipe
from tests.experts import Experts
from tests.fusable import Block
from tests.graphs import CudaGraph, Graph, Twins
from tests.helpers import RECIPES, assert_identical, converted, mlp, sampled

pytestmark = pytest.mark.filterwarnings("ignore:A CUDA graph is capturing delayed scaling")

DELAYED = CastConfig(ScalingType.DELAYED)
ALL_DELAYED = {"cast_config_weight": DELAYED, "cast_config_weight_for_grad_input": DELAYED}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot capture
            yield "cuda"


def twins(device, recipe="delayed", *, model=Block, fuse=False, **changes):
    config = dataclasses.replace(load_recipe(recipe), **changes)
    return Twins(
        lambda: convert_to_float8_training(model().to(device), config=config, fuse=fuse),
        torch.randn(16, 64, device=device),
    )


def captured(pair, steps=1):
    pair.warm_up(steps)
    pair.capture(lambda: pair.run(0))
    return pair


@pytest.mark.parametrize("recipe", sampled(RECIPES, "rowwise"))
def test_every_recipe(device, recipe):
    captured(twins(device, recipe, fuse=True)).compare(3)


def test_weights_in_nvfp4(device):
    def build():
        model = convert_to_float8_training(mlp(64, 48, 64).to(device), config="rowwise")
        model[2].weight.requires_grad_(False)
        return freeze_in_float8(model, format="nvfp4")

    captured(Twins(build, torch.randn(16, 64, device=device))).compare(3)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"amax_history_len": 2},
        {"fuse": True, "amax_margin": 2},
        {"amax_compute_algo": "most_recent", **ALL_DELAYED},
    ],
)
def test_delayed_scales_advance(device, steps_before, options):
    pair = captured(twins(device, **options), steps_before)
    pair.compare(4)
    pair.start /= 10  # and they fall again
    pair.compare(3)


def test_a_capture_before_the_first_step_says_that_it_is_slower():
    with pytest.warns(UserWarning, match="every replay finds amaxes"):
        captured(twins("cpu"), steps=0)


def test_a_layer_outside_any_model(device):
    pair = Twins(
        lambda: Float8Linear(64, 64, device=device, config="delayed"),
        torch.randn(16, 64, device=device),
    )
    captured(pair).compare(3)


def test_a_loop_that_ends_its_steps_by_hand(device):
    pair = captured(twins(device))
    pair.update = lambda index: sync_float8_amax_and_scale_history(pair.models[index])
    pair.compare(3)


def test_a_step_without_a_replay_changes_nothing(device):
    pair = captured(twins(device))
    pair.compare(1)
    pair.update(0)
    pair.compare(2)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_the_optimizer_in_the_same_graph(device, steps_before):
    pair = twins(device)
    pair.warm_up(steps_before)
    pair.capture(lambda: (pair.run(0), pair.update(0))[0])
    pair.compare(3, pair.replay)


@pytest.mark.parametrize("options", [{}, {"recipe": "rowwise", "reuse_weight_cast": True}])
def test_the_optimizer_alone_in_a_graph(device, options):
    pair = twins(device, **options)
    pair.warm_up(1)
    for index in range(2):
        pair.update(index)
    pair.capture(lambda: pair.update(0))
    pair.compare(3, lambda: (pair.run(0), pair.replay())[0])


def test_a_captured_step_keeps_the_histories_that_it_writes():
    pair, other = twins("cpu"), Float8Linear(4, 4, config="delayed")
    values = weakref.ref(other.input_amax_history)
    pair.warm_up(1)
    pair.capture(pair.optimizers[0].step)
    del other, pair
    gc.collect()
    assert values() is not None


def test_a_model_that_is_compiled_whole():
    """None of the library's Python runs even in the capture."""
    pair = twins("cpu", model=lambda: mlp(64, 16))
    pair.models[0].compile(backend="aot_eager", fullgraph=True)
    captured(pair, steps=0)
    pair.compare(3)


def test_a_compiled_block_is_captured_in_its_second_step_without_a_recompile():
    """As torchtitan does it."""
    pair = twins("cpu", model=lambda: nn.Sequential(mlp(64, 16)))
    pair.models[0][0].compile(backend="aot_eager", fullgraph=True)
    for index in range(2):
        pair.run(index)
        pair.update(index)
    with torch.compiler.set_stance("fail_on_recompile"):
        pair.capture(lambda: pair.run(0))
    pair.compare(3)


def load(model, state):
    model.load_state_dict(state)


def copy_into(model, state):
    for key, tensor in model.state_dict().items():
        tensor.copy_(state[key])


def write_unseen(model, state):
    for key, tensor in model.state_dict().items():
        tensor.data.copy_(state[key])


@pytest.mark.parametrize("write", [load, copy_into, write_unseen])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_checkpoint_is_loaded_around_the_capture(device, write, when):
    donor, pair = twins(device), twins(device)
    donor.x *= 20
    donor.warm_up(2)
    pair.warm_up(1)
    for index in range(2):
        pair.update(index)
    if when == "after":
        pair.capture(lambda: pair.run(0))
    for model in pair.models:
        write(model, donor.models[0].state_dict())
    if when == "before":
        pair.capture(lambda: pair.run(0))
    pair.compare(2)


def test_a_load_that_empties_the_histories_warns_and_keeps_the_scales_for_a_step(device):
    pair = captured(twins(device))
    pair.compare(1)
    expected, model = pair.run(1), pair.models[0]
    with pytest.warns(UserWarning, match="emptied amax histories"):
        model.load_state_dict(strip_float8_state(model.state_dict()))
    pair.update(0)
    assert_identical(pair.replay(), expected)
    pair.update(0)
    assert model.q.input_amax_history.count_nonzero() == 1


def test_a_graph_from_before_the_first_step_follows_such_a_load(device):
    pair = captured(twins(device), steps=0)
    pair.compare(2)
    for model in pair.models:
        model.load_state_dict(strip_float8_state(model.state_dict()))
    pair.compare(2)


def test_no_eager_weight_cast_enters_a_graph(device):
    captured(twins(device, "rowwise", reuse_weight_cast=True)).compare(3)


def test_no_weight_cast_leaves_a_graph(device):
    pair = twins(device, "rowwise", reuse_weight_cast=True)
    pair.warm_up(0)
    for index in range(2):
        pair.update(index)
    pair.capture(lambda: pair.run(0))
    assert_identical(pair.run(0), pair.run(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.filterwarnings("error:A load has emptied")
def test_a_copy_is_in_no_graph(clone):
    model = clone(captured(twins("cpu")).models[0])
    model.load_state_dict(strip_float8_state(model.state_dict()))
    assert not model.q._float8.model.is_captured


class GraphsItsLayer(nn.Module):
    """Captures in the middle of its forward, as a module that graphs itself on first use does."""

    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k = nn.RMSNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.graph = None

    def forward(self, x):
        self.normed = self.norm(x)
        if self.graph is None:
            return self.q(self.normed) + self.k(self.normed)
        self.q(self.normed)
        with self.graph.capture():
            return self.k(self.normed)


@pytest.mark.parametrize(("recipe", "fuse"), [("rowwise", False), ("tensorwise", True)])
@torch.no_grad()
def test_no_cast_or_amax_of_an_input_enters_a_graph(device, recipe, fuse):
    model = convert_to_float8_training(GraphsItsLayer().to(device), config=recipe, fuse=fuse)
    x = torch.randn(16, 64, device=device)
    model(x)
    model.graph = Graph() if device == "cpu" else CudaGraph()
    y = model(x)
    model.normed.mul_(7)
    model.graph.replay()
    assert_identical(y, model.k(model.normed))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts(width=64, hidden=128)

    def forward(self, x):
        weights, choices = x[:, :4].topk(2)
        return self.experts(x, choices, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_experts(recipe):
    """On a CPU their matmul reads the groups' sizes."""

    def build():
        model = Mixture().to("cuda", torch.bfloat16)
        return convert_to_float8_training(model, config=recipe, experts=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        captured(Twins(build, torch.randn(64, 64, device="cuda").bfloat16())).compare(3)


@pytest.mark.gpu
def test_make_graphed_callables():
    pair = twins("cuda")
    pair.models[0] = nn.Sequential(pair.models[0])
    pair.models[1] = nn.Sequential(pair.models[1])
    torch.cuda.make_graphed_callables(pair.models[0], (pair.x * 100,))
    pair.keeps_gradients = False
    pair.compare(3, lambda: (pair.run(0), pair.update(0))[0])


@pytest.mark.gpu
def test_reduce_overhead():
    pair = twins("cuda", model=lambda: mlp(64, 64))
    pair.models[0].compile(mode="reduce-overhead")
    pair.models[1].compile()
    pair.keeps_gradients = False
    pair.compare(5, lambda: (pair.run(0).clone(), pair.update(0))[0])


def test_the_warm_up_of_make_graphed_callables_leaves_no_amax(monkeypatch):
    layer = Float8Linear(4, 4, config="delayed")

    def run(amax):
        layer(torch.full((2, 4), amax)).sum().backward()

    run(3.0)
    monkeypatch.setattr("fp8dist.compat.graphs._make_graphed_callables", run)
    torch.cuda.make_graphed_callables(1e30)
    sync_float8_amax_and_scale_history(layer)
    assert layer.input_amax_history[0] == 3


def test_float8_adamw_is_refused():
    model = mlp(64, 64)
    model(torch.randn(2, 64)).sum().backward()
    optimizer = Float8AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="on the host, so a CUDA graph"), Graph().capture():
        optimizer.step()
    assert not optimizer.state


def test_the_monitor_refuses_a_capture_and_notices_a_replay():
    pair = captured(twins("cpu", "rowwise"))
    with (
        pytest.raises(ValueError, match="Nor can it see a replay"),
        monitor_numerics(pair.models[0]),
    ):
        pair.replay()
    with pytest.raises(RuntimeError, match="tallies in Python"), monitor_numerics(pair.models[0]):
        pair.capture(lambda: pair.run(0))


def test_a_history_cannot_move_in_a_graph():
    layer = converted(nn.Linear(4, 4, device="meta"), "delayed")
    with pytest.raises(RuntimeError, match="Run a forward first"), Graph().capture():
        layer.to_empty(device="cpu")
