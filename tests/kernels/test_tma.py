"""The Triton matmul gives the same values by TMA, in halves and on a persistent grid."""

import contextlib
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.config import named_recipe
from fp8dist.diagnostics import kernel_checks
from fp8dist.kernels import Groups, backend, hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.rows import TILE
from tests.helpers import sampled
from tests.kernels.cases import E4M3, E5M2, GRANULARITIES, matrix, target
from tests.kernels.interpreter import on_triton
from tests.kernels.test_grouped import H100, assert_grouped_product, problem, under_the_interpreter
from tests.kernels.test_matmul import assert_product

pytestmark = pytest.mark.filterwarnings("ignore:.*will not be faster")
DIMS = [(1, 1), (1, 0), (0, 0)]


@contextlib.contextmanager
def with_tma(device, settings=None):
    """Yields each matmul's launch. A CPU acts as an H100 of one SM, so programs take many tiles."""
    from fp8dist.kernels.matmul import launchers

    if device == "cuda" and not hardware.support(torch.device(device)).has_tma:
        pytest.skip("This GPU has no TMA.")
    launches, plan = [], launchers._plan.__wrapped__

    def noting(*arguments):
        launches.append(plan(*arguments))
        return launches[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launchers, "_plan", noting))
        stack.enter_context(mock.patch.object(hardware, "processors", return_value=1))
        support = H100 if device == "cpu" else hardware.support(torch.device(device))
        support = support._replace(grouped_kinds=())
        stack.enter_context(mock.patch.object(hardware, "support", return_value=support))
        if settings:
            stack.enter_context(
                mock.patch.object(launchers, "default_settings", return_value=settings)
            )
        yield launches


@on_triton
@pytest.mark.parametrize(
    ("granularity", "dims"),
    sampled(
        [(each, dims) for each in GRANULARITIES for dims in DIMS] + [(None, (1, 1))],
        ("128x128", (1, 1)),
        ("1x128", (0, 0)),
        ("tensorwise", (1, 0)),
        ("rowwise", (0, 0)),
    ),
)
def test_groups_with_ragged_edges(device, granularity, dims):
    sizes = (48, 80) if granularity == "mx" else (144, 208)
    a, b, groups, options = problem(granularity, dims, sizes, device, (E5M2, E4M3))
    with with_tma(device) as launches:
        out = kernels.grouped_mm(a, b, groups, torch.bfloat16, **options)
    assert [(bool(launch.boxes), launch.programs) for launch in launches] == [(True, 2)]
    assert_grouped_product(out, a, b, dims)


def blockwise(x, block, device):
    cast = target(block, x.ndim - 1)
    (q,) = reference.quantize(
        x, [cast if x.ndim == 2 else target(block).for_stack()], (0,) * x.ndim
    )
    return q.map(lambda part: part.to(device))


@on_triton
@pytest.mark.parametrize("along_k", [False, True], ids=["along rows", "along K"])
def test_no_group_reads_another(device, along_k):
    """Of four groups, the second is empty, and the third is all NaN, as is a tile of no group."""
    owners, n, k = torch.tensor([0, 2, 3, 4]), 80, 48
    ends = torch.tensor([1, 1, 2, 3], dtype=torch.int32) * TILE
    x, y = matrix(4 * TILE, k), matrix(4 * TILE, n) if along_k else matrix(4 * n, k).view(4, n, k)
    is_bad = (owners.repeat_interleave(TILE) == 2) | (owners.repeat_interleave(TILE) == 4)
    x[is_bad] = y[is_bad if along_k else slice(1, 3)] = torch.nan
    if along_k:
        a, b = (blockwise(each.t().contiguous(), "1x128", device).t() for each in (x, y))
    else:
        a, b = blockwise(x, "1x128", device), blockwise(y, "128x128", device)
    groups, dims = Groups(ends.to(device), owners.to(device)), (0, 0) if along_k else (1, 1)
    with with_tma(device) as launches:
        out = kernels.grouped_mm(a, b, groups, torch.float32, dims=dims)
    assert launches[0].boxes
    expected = kernels.grouped_mm(a, b, groups, torch.float32, dims=dims, emulate=True)
    out, expected = (each.view(4, -1) for each in (out, expected))
    assert out.isnan().any(1).tolist() == [False, not along_k, along_k, False]
    assert not out[1 if along_k else 3].any()
    bound = (2**-8 if out.is_cuda else 2**-20) * expected.abs().amax(1, keepdim=True)
    assert (((out - expected).abs() <= bound) | expected.isnan()).all()


@on_triton
@pytest.mark.parametrize(
    ("k", "stride", "start", "takes_tma"),
    [
        pytest.param(256, 256, 0, True, id="aligned"),
        pytest.param(256, 256, 8, False, id="shifted"),
        pytest.param(256, 272, 0, False, id="small with gaps"),
        pytest.param(1008, 1024, 0, True, id="large with gaps"),
        pytest.param(1008, 1016, 0, False, id="odd gaps"),
    ],
)
def test_two_matrices_take_tma_only_if_it_can_read_them(device, k, stride, start, takes_tma):
    from fp8dist.kernels.matmul.launchers import multiply

    a, b = blockwise(matrix(131, k), "1x128", device), blockwise(matrix(200, k), "128x128", device)
    room = torch.full((start + 131 * stride,), torch.nan, device=device).to(E4M3)
    a = a._replace(data=room.as_strided((131, k), (stride, 1), start).copy_(a.data))
    bias = torch.randn(200, device=device).bfloat16()
    with with_tma(device) as launches:
        out = multiply(a, b, torch.bfloat16, bias=bias)
    assert bool(launches[0].boxes) == takes_tma
    assert_product(out, a, b, bias, accumulation=2**-8 if out.is_cuda else 2**-20)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dims", DIMS[::2], ids=str)
@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise", "1x128", "128x128"])
def test_every_setting_that_gpu_check_may_choose(granularity, dims):
    @under_the_interpreter
    def _():
        from gpu_check.settings import MATMUL

        a, b, groups, options = problem(granularity, dims, (272, 144))
        for settings in MATMUL:
            with with_tma("cpu", settings) as launches:
                out = kernels.grouped_mm(a, b, groups, torch.bfloat16, **options)
            assert bool(launches[0].boxes) == settings.tma
            assert_grouped_product(out, a, b, dims)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise"])
def test_the_doctor_takes_programs_to_a_second_tile(recipe):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from fp8dist.kernels.matmul import launchers
    from fp8dist.kernels.tiles.launch import Launch

    most_sms, cpu = 188, torch.device("cpu")
    with (
        with_tma("cpu") as launches,
        mock.patch.object(hardware, "processors", return_value=most_sms),
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(Launch, "__call__"),
        mock.patch.multiple(kernel_checks, compare_bits=mock.Mock(), compare_values=mock.Mock()),
        mock.patch.object(kernel_checks, "_grouped_product", return_value=torch.zeros(())),
    ):
        kernel_checks.recipe_checks(named_recipe(recipe), cpu)["experts"]()
    full = most_sms * launchers.HOPPER.programs
    is_full = [bool(launch.boxes) and launch.programs == full for launch in launches]
    assert is_full[-6:] == [True, True, False, False, False, True]
