"""The kernels under torch.compile, torch.export and fake tensors, and the choice of back end."""

import functools
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode

from fp8dist import kernels
from fp8dist.kernels import Quantized, backend
from fp8dist.kernels.cast import reference
from tests.kernels.cases import GRANULARITIES, assert_same, assert_same_cast, matrix, target

each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, targets):
        (x1, x0), (w1, w0) = kernels.quantize(x, targets), kernels.quantize(weight, targets)
        ctx.save_for_backward(x0.data, x0.scale, w0.data, w0.scale)
        ctx.targets = targets
        return kernels.scaled_mm(x1, w1, x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, x_scale, w, w_scale = ctx.saved_tensors
        g1, g0 = kernels.quantize(grad, ctx.targets)
        x0, w0 = (Quantized(*q, g0.block, (0, 0)) for q in ((x, x_scale), (w, w_scale)))
        dx = kernels.scaled_mm(g1, w0.t(), grad.dtype)
        return dx, kernels.scaled_mm(g0.t(), x0.t(), grad.dtype), None


def linear(granularity):
    targets = target(granularity, 1), target(granularity, 0)
    return lambda x, weight: Linear.apply(x, weight, targets)


def step(function, x, weight):
    out = function(x.requires_grad_(), weight.requires_grad_())
    return out, *torch.autograd.grad(out, (x, weight), out.detach())


def compile_recording(function, **options):
    """Returns the compiled function, and lists that receive its forward and backward graphs."""
    forward, backward = [], []

    def recorder(graphs):
        return lambda graph, _: graphs.append(graph) or graph

    torch.compiler.reset()
    recording = aot_autograd(
        fw_compiler=recorder(forward),
        bw_compiler=recorder(backward),
        partition_fn=min_cut_rematerialization_partition,
    )
    return torch.compile(function, backend=recording, fullgraph=True, **options), forward, backward


def ops(graphs):
    return [str(node.target) for graph in graphs for node in graph.graph.nodes]


@pytest.mark.filterwarnings("ignore:.*make_boxed_func")
@pytest.mark.parametrize(
    ("granularity", "device"),
    [("mx", "cpu"), pytest.param("1x128", "meta", marks=pytest.mark.exhaustive), ("mx", "meta")],
)
def test_one_graph_serves_all_token_counts(granularity, device):
    compiled, forward, backward = compile_recording(linear(granularity))
    weight = matrix(144, 160, torch.bfloat16, device)
    swizzled = (granularity, device) == ("mx", "meta")  # one tile of scales is a graph of its own
    for tokens in (200 if swizzled else 24, 131, 256, 144, 1024):
        x = matrix(tokens, 160, torch.bfloat16, device)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        results = step(compiled, x, weight)
        if device == "cpu":
            for result, expected in zip(results, step(linear(granularity), x, weight), strict=True):
                assert_same(result, expected)
    assert len(forward) == 1
    matmul = "fp8dist.emulated_mm.default" if device == "cpu" else "aten._scaled_mm.default"
    assert (ops(forward).count(matmul), ops(backward).count(matmul)) == (1, 2)
    inputs = backward[0].graph.find_nodes(op="placeholder")
    assert [bool(node.users) for node in inputs if node.name.startswith("tangents")] == [True]
    saved = [node.meta["val"] for node in inputs]
    floats = [x for x in saved if isinstance(x, torch.Tensor) and x.dtype == torch.float32]
    assert not any(x.ndim == 2 and x.shape[1] == 160 and x.shape[0] == 144 for x in floats)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_gives_the_bytes_of_eager(device):
    targets = [target(granularity) for granularity in ("tensorwise", "rowwise", "mx")]
    x = matrix(40, 72, torch.bfloat16, device)
    x[0], x[1], x[2, 0] = 0, 1.75, 896
    compiled = torch.compile(lambda x: kernels.quantize(x, targets), fullgraph=True)
    for actual, expected in zip(compiled(x), kernels.quantize(x.cpu(), targets), strict=True):
        assert_same_cast(actual, expected)


@pytest.mark.parametrize("granularity", ["tensorwise", "mx"])
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_only_standard_ops(granularity, strict):
    cast = target(granularity)

    class Product(torch.nn.Module):
        def forward(self, x, y):
            (a,), (b,) = kernels.quantize(x, [cast]), kernels.quantize(y, [cast])
            return kernels.scaled_mm(a, b, x.dtype)

    inputs = matrix(70, 100), matrix(60, 100)
    program = torch.export.export(Product(), inputs, strict=strict)
    assert not any("fp8dist" in op for op in ops([program]))
    assert_same(program.module()(*inputs), Product()(*inputs))


@each_granularity
def test_fake_tensors_never_reach_triton(granularity, monkeypatch):
    monkeypatch.setenv("FP8DIST_BACKEND", "triton")
    real = matrix(70, 100)
    assert backend.uses_triton(real)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert not backend.uses_triton(real)
        results = step(linear(granularity), torch.empty(130, 100), torch.empty(60, 100))
    assert [result.shape for result in results] == [(130, 60), (130, 100), (60, 100)]


def test_the_back_end_can_be_forced(monkeypatch):
    x = torch.ones(1, 1)
    for choice, expected in [("", False), ("reference", False), ("triton", True)]:
        monkeypatch.setenv("FP8DIST_BACKEND", choice)
        assert backend.uses_triton(x) == expected
    monkeypatch.setenv("FP8DIST_BACKEND", "cuda")
    with pytest.raises(ValueError, match="'triton' or 'reference'"):
        backend.uses_triton(x)


@pytest.mark.parametrize("missing", ["compiler", "headers"])
def test_without_a_launcher_casts_warn_once_and_use_the_reference(missing, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton", reason="Triton exists only for Linux")
    monkeypatch.delenv("FP8DIST_BACKEND", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    if missing == "headers":
        monkeypatch.setenv("CC", sys.executable)
        driver = mock.Mock()
        driver.get_current_target.side_effect = subprocess.CalledProcessError(1, "gcc")
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(backend, "triton_works", functools.cache(backend.triton_works.__wrapped__))
    x, targets = matrix(4, 40), [target("rowwise")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (q,) = kernels.quantize(x, targets)
            assert_same_cast(q, reference.quantize(x, targets, (0, 0))[0])
    (warning,) = caught
    assert ("no C compiler" in str(warning.message)) == (missing == "compiler")
    assert "Install gcc" in str(warning.message)


def test_importing_loads_neither_triton_nor_dynamo():
    code = "import sys, fp8dist.kernels; print({'triton', 'torch._dynamo'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
