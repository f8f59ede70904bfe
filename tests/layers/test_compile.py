"""One graph, eager's numbers, few compiles and float8 memory, on one device."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from fp8dist import (
    CastConfig,
    Float8LinearConfig,
    ScalingType,
    convert_to_float8_training,
    sync_float8_amax_and_scale_history,
)
from tests.helpers import (
    ALL_FLOAT8,
    RECIPES,
    Recorder,
    SwiGLU,
    assert_identical,
    mlp,
    sampled,
    step,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("recipe", "wrap"),
    sampled(
        [*((recipe, Checkpointed) for recipe in RECIPES), ("tensorwise", nn.Sequential)],
        ("delayed", Checkpointed),
        ("rowwise_with_gw_hp", Checkpointed),
        ("tensorwise", nn.Sequential),
    ),
)
def test_aot_eager_equals_eager_bit_for_bit(recipe, wrap):
    eager = convert_to_float8_training(wrap(mlp(40, 136, 24)), config=recipe)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for index in range(3):
        x = torch.randn(2, 19, 40) * 2**index
        assert_identical(step(compiled, x), step(eager, x))
        sync_float8_amax_and_scale_history(eager)
        sync_float8_amax_and_scale_history(model)
        assert_identical(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("recipe", sampled(RECIPES, "delayed", "blockwise"))
def test_lengths_steps_and_identical_blocks_share_graphs(recipe):
    blocks = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    convert_to_float8_training(blocks, config=recipe)
    counter = CompileCounterWithBackend("aot_eager")
    model = nn.Sequential(*(torch.compile(b, backend=counter, fullgraph=True) for b in blocks))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for length in (8, 13, 32, 128, 200):
        step(model, torch.randn(2, length, 32))
    assert counter.frame_count <= 2
    for length in (8, 64, 9):
        optimizer.step()
        step(model, torch.randn(2, length, 32))
    assert counter.frame_count <= 2 + (recipe == "delayed")


@pytest.mark.parametrize("recipe", sampled([*RECIPES, "static"], "delayed", "blockwise", "static"))
def test_dynamic_shapes_from_the_start(recipe):
    static = Float8LinearConfig(cast_config_input=CastConfig(ScalingType.STATIC, static_scale=3.0))
    eager = convert_to_float8_training(
        mlp(136, 140), config=static if recipe == "static" else recipe
    )
    compiled = torch.compile(
        copy.deepcopy(eager), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for length in (19, 150):
        x = torch.randn(2, length, 136)
        assert_identical(step(compiled, x), step(eager, x))
        torch.optim.SGD(eager.parameters(), lr=0).step()


@pytest.mark.parametrize("recipe", ALL_FLOAT8)
def test_back_ends_get_standard_ops_and_backward_gets_float8(recipe):
    recorder, tokens = Recorder(), 512
    layer = convert_to_float8_training(nn.Linear(128, 64), config=recipe)
    step(torch.compile(layer, backend=recorder.backend, fullgraph=True), torch.randn(tokens, 128))
    forward, backward = recorder.graphs
    nodes = [*forward.graph.nodes, *backward.graph.nodes]
    ops = {node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)}
    assert len({op for op in ops if op.namespace not in ("aten", "prims")}) <= 1
    values = [node.meta.get("val") for node in nodes]
    assert all(type(v).__name__ == "FakeTensor" for v in values if isinstance(v, torch.Tensor))
    saved = [
        node.meta["val"]
        for node in backward.graph.find_nodes(op="placeholder")
        if "tangent" not in node.name and tokens in getattr(node.meta["val"], "shape", ())
    ]
    assert 1 <= sum(tensor.nbytes for tensor in saved) / (tokens * 128) <= 1.1


@pytest.mark.parametrize("recipe", sampled(RECIPES, "rowwise", "mxfp8"))
def test_inductor_equals_eager(recipe):
    # Without a bias, whose gradient Inductor sums in another order, only casts and matmuls remain.
    layer = convert_to_float8_training(nn.Linear(144, 136, bias=False), config=recipe)
    compiled, x = torch.compile(layer, fullgraph=True), torch.randn(3, 47, 144)
    expected = step(layer, x)
    assert_identical(step(compiled, x), expected)
    assert_identical(step(compiled, x), expected)


@pytest.mark.parametrize("recipe", sampled(["tensorwise", "rowwise", "mxfp8"], "tensorwise"))
def test_layers_that_read_one_input_keep_one_cast_of_it(recipe):
    recorder = Recorder()
    model = convert_to_float8_training(SwiGLU(64, 96, bias=False), config=recipe)
    step(torch.compile(model, backend=recorder.backend, fullgraph=True), torch.randn(512, 64))
    saved = [node.meta["val"] for node in recorder.graphs[1].graph.find_nodes(op="placeholder")]
    assert sum(x.element_size() == 1 and x.numel() == 512 * 64 for x in saved) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_inductor_equals_eager_where_it_pads_rows_as_on_a_gpu(recipe):
    layer = convert_to_float8_training(nn.Linear(1030, 40, bias=False), config=recipe)
    compiled = torch.compile(layer, fullgraph=True, options={"disable_padding_cpu": False})
    x = torch.randn(300, 1030) * torch.randn(1030).exp()
    assert_identical(step(compiled, x), step(layer, x))


def test_a_frozen_layer_with_no_backward_feeds_its_history_when_compiled():
    model = convert_to_float8_training(Checkpointed(mlp(8, 8, 8)), config="delayed")
    model.inner[0].requires_grad_(False)
    x = torch.randn(4, 8)
    torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert model.state_dict()["inner.0.input_amax_history"][0] == x.abs().max()


def frozen_beside_an_adapter(layer):
    return nn.Sequential(nn.LayerNorm(8), layer.requires_grad_(False))


@pytest.mark.parametrize("wrap", [nn.Sequential, Checkpointed, frozen_beside_an_adapter])
def test_another_optimizers_step_before_backward_leaves_histories_as_in_eager(wrap):
    def adversarial(prepare):
        torch.manual_seed(0)
        models = [convert_to_float8_training(wrap(nn.Linear(8, 8)), config="delayed") for _ in "gd"]
        generate, judge = prepare(models[0]), models[1]
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
        for index in range(3):
            fake = generate(torch.randn(4, 8) * 2**index)
            for x, optimizer in zip((fake.detach(), fake), optimizers[::-1], strict=True):
                optimizer.zero_grad()
                judge(x).sum().backward()
                optimizer.step()
        return [model.state_dict() for model in models]

    compiled = adversarial(lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))
    assert_identical(compiled, adversarial(lambda model: model))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_backward_through_an_exported_program_raises(is_frozen, strict):
    model = convert_to_float8_training(
        nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
    )
    model[1].requires_grad_(not is_frozen)
    x = torch.randn(4, 8)
    y = torch.export.export(model, (x,), strict=strict).module()(x)
    assert_identical(y, model(x))
    with pytest.raises(RuntimeError, match="derivative for aten::floor_divide"):
        y.sum().backward()


def test_exported_programs_run_without_the_library(tmp_path):
    x = torch.randn(2, 5, 32)
    for recipe in RECIPES:
        plain = SwiGLU() if recipe == "rowwise" else mlp(32, 64)  # each layer takes a second
        model = convert_to_float8_training(plain, config=recipe)
        step(model, x)
        sync_float8_amax_and_scale_history(model)
        length = ({1: torch.export.Dim("length", min=2, max=4096)},)
        program = torch.export.export(model.eval(), (x,), dynamic_shapes=length)
        torch.export.save(program, tmp_path / f"{recipe}.pt2")
        longer = torch.randn(2, 9, 32)
        torch.save((longer, model(longer).detach()), tmp_path / f"{recipe}.pt")
    script = """
import pathlib, sys, torch
paths = list(pathlib.Path().glob("*.pt2"))
for path in paths:
    x, expected = torch.load(path.with_suffix(".pt"))
    assert torch.equal(torch.export.load(path).module()(x), expected), path
assert len(paths) == 7 and "fp8dist" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
