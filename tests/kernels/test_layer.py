"""What each recipe's layer asks of the kernels."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fp8dist import convert_to_float8_training, sync_float8_amax_and_scale_history
from fp8dist.config import recipe_names
from fp8dist.kernels.matmul import direct, native
from tests.helpers import EIGHT_BITS
from tests.kernels import cublas, interpreter
from tests.kernels.cases import assert_same
from tests.kernels.interpreter import on_triton

each_recipe = pytest.mark.parametrize("recipe", recipe_names())
pytestmark = pytest.mark.filterwarnings("ignore:.*will not be faster")


def make(recipe, tokens, ins, outs, **options):
    layer = convert_to_float8_training(
        nn.Sequential(nn.Linear(ins, outs, **options)), config=recipe
    )
    x = torch.randn(tokens, ins, requires_grad=True, **options)
    return layer, x, torch.randn(tokens, outs, **options)


def step(layer, x, grad):
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(5, 30, 50), (1, 1, 1), (131, 576, 200)], ids=str)
def test_every_matmul_is_native_and_has_legal_operands(recipe, dtype, sizes):
    with cublas.checking() as calls:
        step(*make(recipe, *sizes, device="meta", dtype=dtype))
    assert len(calls) == (2 if recipe == "rowwise_with_gw_hp" else 3)


@pytest.mark.parametrize(
    ("recipe", "kinds"),
    [
        ("tensorwise", ["tensorwise"] * 3),
        ("delayed", ["tensorwise"] * 3),
        ("rowwise", ["rowwise"] * 3),
        ("rowwise_with_gw_hp", ["rowwise"] * 2),
        ("blockwise", ["128x128", "128x128", "1x128"]),
        ("mxfp8", ["mx"] * 3),
        ("nvfp4", ["nvfp4"] * 3),
    ],
)
def test_each_recipe_gets_its_own_kernel_with_the_bias_fused(recipe, kinds):
    with cublas.checking() as calls:
        step(*make(recipe, 256, 512, 1024, device="meta", dtype=torch.bfloat16))
    assert calls == [(kind, index == 0) for index, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(r, marks=[pytest.mark.exhaustive] * (r == "blockwise")) for r in EIGHT_BITS],
)
def test_aligned_casts_reach_the_matmul_as_they_are(recipe):
    """Four-bit ones have only one way there, which `test_nvfp4_casts.py` follows."""
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    interpreter.run(both_ways_to_the_matmul, recipe=recipe)


def both_ways_to_the_matmul(recipe):
    sizes = (256, 512, 512) if recipe == "blockwise" else (64, 64, 96)
    layer, x, grad = make(recipe, *sizes, dtype=torch.bfloat16)
    with cublas.checking() as calls:
        with mock.patch.object(native, "scaled_mm", wraps=native.scaled_mm) as long_way:
            results = step(layer, x, grad)
        short_calls = calls[:]
        with mock.patch.object(direct, "scaled_mm", return_value=None):
            expected = step(layer, x, grad)
    assert not long_way.called
    assert calls == short_calls * 2
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@on_triton
@each_recipe
def test_triton_trains_like_the_reference(device, recipe):
    layer, x, grad = make(recipe, 40, 140, 50, device=device)
    results = {}
    for backend in ("triton", "reference"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FP8DIST_BACKEND", backend)
            model = copy.deepcopy(layer)
            step(model, x, grad)
            sync_float8_amax_and_scale_history(model)
            results[backend] = step(model, 2 * x, grad)
    # The bytes are equal, but their strides are not, and those can change the order of a sum.
    torch.testing.assert_close(results["triton"], results["reference"])


@pytest.mark.gpu
@each_recipe
def test_a_cuda_graph_captures_the_step(recipe):
    layer, x, grad = make(recipe, 250, 512, 384, device="cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            step(layer, x, grad)
            sync_float8_amax_and_scale_history(layer)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer, x, grad)
    with torch.no_grad():
        x *= 3
        graph.replay()
        x /= 2  # a replay that kept the last one's amax would show
    graph.replay()
    for actual, expected in zip(captured, step(layer, x, grad), strict=True):
        assert_same(actual, expected)


@each_recipe
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_inductor_takes_every_recipe_with_a_dynamic_token_count(device, recipe):
    torch.compiler.reset()
    layer, x, grad = make(recipe, 250, 512, 512, device=device, dtype=torch.bfloat16)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    compiled = torch.compile(layer, fullgraph=True)
    for actual, expected in zip(step(compiled, x, grad), step(layer, x, grad), strict=True):
        # Inductor may pick another matmul kernel, which sums in another order.
        assert (actual - expected).float().norm() <= 2**-8 * expected.float().norm()


@each_recipe
def test_no_pass_over_memory_is_wasted(recipe):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from benchmarks import kernels as traffic

    launches = traffic.measure(recipe, 4096, 1024, 2048)
    _, least = traffic.least(recipe, 4096, 1024, 2048)
    assert least <= sum(size for _, size in launches) <= 1.2 * least
    # A ragged token count is padded as it is cast, not by another copy.
    assert "copy" not in dict(traffic.measure(recipe, 4093, 1024, 2048))


@each_recipe
def test_a_block_needs_few_launches_of_pytorchs(recipe):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from benchmarks import kernels as traffic

    added = traffic.measure_block(recipe)
    others = sum(count for name, count in added.items() if name.startswith("aten."))
    assert others == (7 if recipe == "rowwise_with_gw_hp" else 0)
