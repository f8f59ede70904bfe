"""The producers' kernels agree with their reference, and build to what a fast kernel needs."""

import re
from unittest import mock

import pytest
import torch

from fp8dist.kernels import backend, hardware, producers
from fp8dist.kernels.cast import reference
from fp8dist.kernels.producers import Around, Norm, Wanted
from tests.kernels.cases import E4M3, WHOLE, assert_same, assert_same_cast, dtypes, target
from tests.kernels.interpreter import on_triton


def wants(kind, dims, dtype=E4M3, device="cpu", **options):
    if kind == "delayed":
        amax = torch.full((1, 1), 3.0, device=device)
        targets = [target("tensorwise", d, dtype, amax=amax, observe=True) for d in dims]
    else:
        targets = [target(kind, d, dtype) for d in dims]
    return Wanted(tuple(targets), **options)


def keep(device):
    return producers.kept_format(dtypes(device)[0])


def values(rows, cols, dtype, device):
    return (torch.randn(rows, cols) * torch.logspace(-2, 1, rows)[:, None]).to(device, dtype)


def both(function, *args):
    """The kernel's results and the reference's."""
    with mock.patch.object(producers, "reference", None):
        got = function(*args)
    with mock.patch.object(backend, "uses_triton", return_value=False):
        return got, function(*args)


def norm_backward(*args):
    result, weight_grad = producers.rms_norm_backward(*args)
    return result.values, weight_grad


def assert_close(got, wanted):
    """To a rounding of the dtype, and a few of float32 in the row's largest term."""
    assert got.dtype == wanted.dtype
    bound = torch.finfo(got.dtype).eps * wanted.abs() + 4e-6 * wanted.abs().amax(-1, keepdim=True)
    assert ((got.float() - wanted.float()).abs() <= bound + 6e-8).all()


def check(got, wanted):
    """The casts are exactly those of the kernel's own values."""
    assert_close(got.values, wanted.values)
    assert (len(got.casts), got.amaxes.keys()) == (len(wanted.casts), wanted.amaxes.keys())
    for made, cast in got.casts:
        assert_same_cast(cast, reference.quantize(got.values, [made], (0, 0))[0])
    for block, amax in got.amaxes.items():
        assert_same(amax, reference.amax(got.values, block, (0, 0)))


@on_triton
def test_norm(device):
    kept_as = keep(device)
    for kind, shape, dtype, out, offset in [
        ("rowwise", (19, 200), torch.bfloat16, torch.bfloat16, 0),
        ("1x128", (5, 300), torch.bfloat16, torch.float32, 1),
        ("mx", (40, 64), torch.float16, torch.float16, 0),
        ("tensorwise", (33, 70), torch.float32, torch.float32, None),
        ("delayed", (3, 128), torch.float32, torch.float32, 1),
    ]:
        x, grad = values(*shape, dtype, device), values(*shape, out, device)
        weight = None if offset is None else torch.randn(shape[1]).to(device, out)
        norm, wanted = Norm(1e-5, offset or 0, out), wants(kind, [1], kept_as.dtype, device)
        (y, factor, kept), ours = both(producers.rms_norm, x, weight, norm, wanted, kept_as)
        check(y, ours[0])
        assert y.casts or WHOLE in y.amaxes
        assert_close(factor, ours[1])
        assert_same_cast(kept, ours[2])
        grads = both(norm_backward, grad, kept, factor, weight, norm.offset, dtype)
        for got, expected in zip(*grads, strict=True):
            if got is not None or expected is not None:
                assert_close(got, expected)


@on_triton
def test_programs_of_the_norms_backward_take_turns(device):
    from fp8dist.kernels.producers import launchers as producer_launchers

    x, weight = values(131, 72, torch.float32, device), torch.randn(72, device=device)
    _, factor, kept = producers.rms_norm(x, weight, Norm(1e-5, 0, x.dtype), Wanted(), keep(device))
    with mock.patch.object(producer_launchers, "_NORM_PROGRAMS", 2):
        grads = both(norm_backward, x.flip(0), kept, factor, weight, 0, x.dtype)
    for got, wanted in zip(*grads, strict=True):
        assert_close(got, wanted)


@on_triton
def test_the_norms_backward_adds_as_autograd_would(device):
    x, *grads, residual = (values(19, 200, torch.bfloat16, device) for _ in range(5))
    weight, norm = torch.randn_like(x[0]), Norm(1e-5, 0, x.dtype)
    _, factor, kept = producers.rms_norm(x, weight, norm, Wanted(), keep(device))
    for source in (kept, x):
        saved = source, factor, weight, 0, x.dtype
        (x_grad, weight_grad), ours = both(norm_backward, sum(grads), *saved)
        assert_close(x_grad, ours[0])
        around = Around(tuple(grads[1:]), addend=residual.t().contiguous().t())
        got = norm_backward(grads[0], *saved, around)
        assert_same(got[0], x_grad + residual)
        assert_same(got[1], weight_grad)


@on_triton
def test_the_norms_backward_finds_the_amaxes_of_its_result(device):
    from fp8dist.kernels.producers import launchers as producer_launchers

    x, grad, residual = (values(131, 72, torch.bfloat16, device) for _ in range(3))
    _, factor, kept = producers.rms_norm(x, None, Norm(1e-5, 0, x.dtype), Wanted(), keep(device))
    for kind, blocks in (("rowwise", 2), ("tensorwise", 1), ("rowwise", 2), ("1x128", 0)):
        around = Around(addend=residual, amaxes=producers.amaxes_for(wants(kind, [1, 0]), 72))
        with mock.patch.object(producer_launchers, "_NORM_PROGRAMS", 2):
            result, _ = producers.rms_norm_backward(grad, kept, factor, None, 0, x.dtype, around)
        assert len(result.amaxes) == blocks
        for block, amax in result.amaxes.items():
            assert_same(amax, reference.amax(result.values, block, (0, 0)))
        if kind == "tensorwise":
            residual[77, 3] = torch.nan


@on_triton
def test_gated_activation(device):
    kept_as = keep(device)
    for kind, (rows, cols), dtype, activation, joined in [
        ("rowwise", (19, 200), torch.bfloat16, "silu", False),
        ("rowwise", (5, 128), torch.float32, "gelu", True),
        ("1x128", (131, 130), torch.bfloat16, "gelu_tanh", False),
        ("1x128", (7, 256), torch.float32, "silu", True),
        ("mx", (70, 40), torch.float16, "gelu", False),
        ("tensorwise", (9, 70), torch.float32, "gelu_tanh", True),
        ("delayed", (66, 16), torch.float32, "silu", False),
    ]:
        gate, up = values(rows, 2 * cols, dtype, device).chunk(2, dim=1)
        wanted = wants(kind, [1], kept_as.dtype, device)
        (y, *kept), ours = both(producers.gated, gate, up, activation, wanted, kept_as)
        check(y, ours[0])
        assert y.casts or WHOLE in y.amaxes
        for got, expected in zip(kept, ours[1:], strict=True):
            assert_same_cast(got, expected)
        grad = values(rows, cols, dtype, device)
        wanted = (wants(kind, [1, 0], kept_as.dtype, device),) * (1 if joined else 2)
        results = both(producers.gated_backward, grad, *kept, activation, wanted)
        for got, expected in zip(*results, strict=True):
            check(got, expected)


@on_triton
def test_casts_without_values_are_the_same_casts(device):
    kept_as, (gate, up) = keep(device), values(9, 80, torch.bfloat16, device).chunk(2, dim=1)
    wanted = wants("mx", [1, 0], kept_as.dtype)
    full, *_ = producers.gated(gate, up, "silu", wanted, None)
    bare, *_ = producers.gated(gate, up, "silu", wanted._replace(float8_only=True), None)
    assert bare.values is None
    for (_, got), (_, expected) in zip(bare.casts, full.casts, strict=True):
        assert_same_cast(got, expected)


@on_triton
def test_two_passes_give_the_casts_of_gradients_that_are_never_written(device):
    kept_as, (gate, up, grad) = keep(device), values(70, 384, torch.bfloat16, device).chunk(3, 1)
    _, *kept = producers.gated(gate, up, "silu", Wanted(), kept_as)
    for kind, count in (("rowwise", 2), ("rowwise", 1), ("tensorwise", 2)):
        wanted = wants(kind, [1, 0], kept_as.dtype, float8_only=True)
        full = producers.gated_backward(grad, *kept, "silu", (Wanted(),) * count)
        bare = producers.gated_backward(grad, *kept, "silu", (wanted,) * count)
        for got, plain in zip(bare, full, strict=True):
            assert got.values is None
            expected = reference.quantize(plain.values, wanted.targets, (0, 0))
            for (_, cast), each in zip(got.casts, expected, strict=True):
                assert_same_cast(cast, each)


@on_triton
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_every_result(device, bad):
    kept_as, x = keep(device), values(4, 70, torch.float32, device)
    x[1, 5] = bad
    wanted = wants("delayed", [1], kept_as.dtype, device)
    normed, factor, kept = producers.rms_norm(x, None, Norm(0.0, 0, x.dtype), wanted, kept_as)
    gated, *halves = producers.gated(x, x, "silu", wanted, kept_as)
    ones = torch.ones_like(x)
    for result in (
        reference.dequantize(normed.casts[0][1]),
        reference.dequantize(gated.casts[0][1]),
        norm_backward(ones, kept, factor, None, 0, x.dtype)[0],
        producers.gated_backward(ones, *halves, "silu", (Wanted(),))[0].values,
    ):
        assert result.isfinite().all(1).tolist() == [True, False, True, True]


def build(gpu, kind, width=4096, hidden=14336, activation="silu"):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    dtype = (hardware.FNUZ_DTYPES if gpu == "gfx942" else hardware.OCP_DTYPES)[0]
    x, z = (torch.empty(8192, n, dtype=torch.bfloat16, device="meta") for n in (width, hidden))
    forward = wants(kind, [1], dtype, "meta", float8_only=True)
    backward = wants(kind, [1, 0], dtype, "meta", float8_only=True)
    kept_as = producers.kept_format(dtype)
    around = Around((x, x), addend=x, amaxes=producers.amaxes_for(backward, width))
    with builds.building_for(gpu) as built:
        _, factor, kept = producers.rms_norm(x, x[0], Norm(1e-5, 0, x.dtype), forward, kept_as)
        producers.rms_norm_backward(x, kept, factor, x[0], 0, x.dtype, around)
        _, *halves = producers.gated(z, z, activation, forward, kept_as)
        producers.gated_backward(z, *halves, activation, (backward, backward))
    names = ["rms_norm", "rms_norm_backward", "gated", "gated_backward"]
    assert [*dict.fromkeys(kernel.name for kernel in built)] == names
    return built


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("kind", "width", "activation"),
    [
        ("rowwise", 4096, "silu"),
        slow("1x128", 8192, "silu"),
        slow("mx", 8192, "gelu_tanh"),
        slow("tensorwise", 128, "gelu"),
        slow("delayed", 5120, "silu"),
    ],
)
def test_hopper_moves_vectors_without_spills(kind, width, activation):
    built = build("sm_90", kind, width, activation=activation)
    from tests.kernels import builds

    for kernel in built:
        ptx = kernel.asm["ptx"]
        assert builds.resources(kernel)["STACK"] == 0, kernel.name
        if kernel.name == "gated_backward" and kind != "1x128":  # whose tile is 128×128
            assert builds.programs_on_an_sm(kernel) >= 2
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx), kernel.name
        only_finds_amaxes = kernel is built[3] and len(built) == 5
        assert only_finds_amaxes or re.search(r"st\.global\.(v4\.b32|v2\.b64)", ptx), kernel.name
        assert set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.(\w+)", ptx)) <= {"f32"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["sm_89", "sm_100", "gfx942"])
def test_other_gpus_build_them(gpu):
    build(gpu, "mx")
