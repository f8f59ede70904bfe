"""Where one of PyTorch's matmuls spills or hangs, another runs and gives the same values.

tests/cuda/test_matmuls.py checks these rules against the tiles that PyTorch really takes.
"""

import sys
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.kernels import backend, copy, hardware
from tests.helpers import sampled
from tests.kernels import cublas, grouped_blas
from tests.kernels.cases import E4M3, E5M2, matrix, target
from tests.kernels.test_grouped import (
    H100,
    L40,
    assert_grouped_product,
    problem,
    under_the_interpreter,
)
from tests.kernels.test_matmul import PROBLEMS, assert_product, operands
from tests.kernels.test_triton import launches

L40_THAT_HANGS = hardware.nvidia_support((8, 9), (12, 8), (2, 11))
ROWWISE = ("rowwise", "rowwise")
each_case = pytest.mark.parametrize(
    ("gpu", "fast_accum", "is_avoided"),
    [
        pytest.param(L40, False, True, id="spills"),
        pytest.param(L40, True, False, id="sound"),
        pytest.param(L40_THAT_HANGS, False, True, id="hangs"),
        pytest.param(L40_THAT_HANGS, True, True, id="hangs-fast"),
        pytest.param(H100, False, False, id="sm_90"),
    ],
)


def ready_operands():
    """As a layer's casts are, which take the short way to the native matmul."""
    return [kernels.quantize(matrix(rows, 48), [target("rowwise")])[0] for rows in (96, 32)]


@each_case
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_triton_takes_the_place_of_a_flawed_rowwise_matmul(gpu, fast_accum, is_avoided, compiled):
    torch.compiler.reset()
    a, b = ready_operands()
    multiply = torch.compile(
        kernels.scaled_mm, backend="eager", fullgraph=True, disable=not compiled
    )
    launchers = mock.Mock()
    launchers.multiply.return_value = torch.zeros(96, 32, dtype=torch.bfloat16)
    with (
        mock.patch.object(hardware, "support", return_value=gpu),
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(copy, "dense", copy.reference.dense),
        mock.patch.dict(sys.modules, {"fp8dist.kernels.matmul.launchers": launchers}),
        torch.profiler.profile() as profile,
    ):
        multiply(a, b, torch.bfloat16, fast_accum=fast_accum)
    assert launchers.multiply.called == is_avoided
    assert ("aten::_scaled_mm" in [event.name for event in profile.events()]) != is_avoided


@each_case
def test_without_triton_a_tensorwise_product_is_scaled_afterwards(gpu, fast_accum, is_avoided):
    for a, b in [ready_operands(), operands(ROWWISE, *PROBLEMS[4])]:
        bias = torch.randn(len(b.data))
        with cublas.checking(gpu) as calls:
            out = kernels.scaled_mm(a, b, torch.bfloat16, bias=bias, fast_accum=fast_accum)
        assert [kind for kind, _ in calls] == ["tensorwise" if is_avoided else "rowwise"]
        assert_product(out, a, b, bias)


@pytest.mark.parametrize(
    ("left", "right"),
    sampled([ROWWISE, ("rowwise", "tensorwise"), ("tensorwise", "rowwise")], ROWWISE),
)
def test_rowwise_values_by_triton(left, right):
    @under_the_interpreter
    def _():
        for index, dtype in [(1, torch.float16), (4, torch.bfloat16), (6, torch.float32)]:
            sizes, start = PROBLEMS[index]
            a, b = operands((left, right), sizes, start, types=(E4M3, E5M2))
            bias = torch.randn(sizes[1])
            with cublas.checking(L40) as calls, launches() as names:
                out = kernels.scaled_mm(a, b, dtype, bias=bias)
            assert (calls, names) == ([], ["matmul"])  # and so no padded copy
            assert_product(out, a, b, bias)


@pytest.mark.parametrize("granularity", ["1x128", "mx"])
def test_one_block_along_k_counts_as_rowwise(granularity):
    @under_the_interpreter
    def _():
        for sizes, start in [((5, 7, 30), (0, 0, 0)), PROBLEMS[7]]:
            a, b = operands((granularity,) * 2, sizes, start)
            with cublas.checking(L40) as calls, launches() as names:
                assert_product(kernels.scaled_mm(a, b, torch.bfloat16), a, b)
            assert (calls, names[-1]) == ([], "matmul")


@pytest.mark.parametrize(("of_a", "of_b"), sampled([(1, 1), (1, 0), (0, 0)], (1, 0)))
def test_triton_takes_the_place_of_the_grouped_tile_that_spills(of_a, of_b):
    @under_the_interpreter
    def _():
        a, b, groups, options = problem("rowwise", (of_a, of_b), (144, 144))
        for fast in (False, True):
            with grouped_blas.checking(H100) as kinds, launches() as names:
                out = kernels.grouped_mm(a, b, groups, torch.bfloat16, fast_accum=fast, **options)
            assert (kinds, "matmul" in names) == ((["rowwise"], False) if fast else ([], True))
            assert_grouped_product(out, a, b, options["dims"])


def test_without_triton_that_tile_runs_rather_than_the_loop():
    a, b, groups, options = problem("rowwise", (1, 1), (144, 144))
    with grouped_blas.checking(H100) as kinds:
        kernels.grouped_mm(a, b, groups, torch.bfloat16, **options)
    assert kinds == ["rowwise"]
