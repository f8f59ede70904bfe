"""The Triton casts to NVFP4 give the reference's bits, and build to what fast ones need."""

import functools
import math
import re
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.config import named_recipe
from fp8dist.diagnostics import kernel_checks
from fp8dist.diagnostics.compare import Mismatch
from fp8dist.kernels import Rows, Target, copy
from fp8dist.kernels.cast import nvfp4
from fp8dist.kernels.cast.nvfp4 import reference
from fp8dist.kernels.cast.reference import amax
from fp8dist.kernels.grid import block_offset, round_up
from fp8dist.kernels.quantized import FOUR_OVER_SIX, NVFP4, Position
from tests.helpers import sampled
from tests.kernels import cublas
from tests.kernels.cases import WHOLE, assert_same, every_bfloat16, matrix
from tests.kernels.interpreter import on_triton
from tests.kernels.test_triton import dirty_memory, launches, on_cpu

_CASTS = named_recipe("nvfp4")._casts
INPUT = [_CASTS.input, _CASTS.input_for_grad_weight]
WEIGHT = [_CASTS.weight, _CASTS.weight_for_grad_input]
GRADIENT = [_CASTS.grad_output, _CASTS.grad_output_for_grad_weight]
STACKED = [target.for_stack() for target in WEIGHT]
UNROTATED = [t._replace(format=t.format._replace(rotated=False)) for t in GRADIENT]
each_tensor = pytest.mark.parametrize(
    "targets", [INPUT, WEIGHT, GRADIENT], ids=["input", "weight", "gradient"]
)


def given(targets, **fields):
    return [target._replace(**fields) for target in targets]


def in_memory(x):
    return copy.reference.take_rows(*on_cpu(x)) if isinstance(x, Rows) else x.cpu()


def assert_same_casts(casts, x, targets, start):
    for q, target in zip(casts, targets, strict=True):
        wanted = reference.cast(in_memory(x), on_cpu(target), start)
        assert q.grid == wanted.grid
        for part, expected in zip(q.parts[::-1], wanted.parts[::-1], strict=True):
            assert_same(part, expected)


def check(x, targets, start=(0, 0)):
    """Compares the casts with the reference on the CPU. Returns the kernels that ran."""
    with launches() as names, dirty_memory():
        casts = kernels.quantize(x, targets, start)
    assert names[-1] == "quantize_nvfp4"
    assert_same_casts(casts, x, targets, start)
    assert all(q.data.stride(t.dim) == 1 for q, t in zip(casts, targets, strict=True))
    return names


@on_triton
@each_tensor
def test_shapes_and_dtypes_take_two_launches(device, targets):
    finds = "amax" if targets == WEIGHT else "amax_with_rotated"
    for shape, dtype in [
        ((128, 128), torch.bfloat16),
        ((131, 141), torch.float32),
        ((1, 1), torch.float64),
        ((35, 17), torch.float16),
    ]:
        assert check(matrix(*shape, dtype, device), targets) == [finds, "quantize_nvfp4"]


@on_triton
def test_any_strides_and_any_number_of_targets(device):
    x = matrix(40, 140, torch.bfloat16, device)
    for view in (x.t(), x[::2, 1::2], x[:1, :40].expand(5, -1)):
        check(view, GRADIENT)
    check(x[:, :40].t(), [WEIGHT[1], INPUT[1], INPUT[0]])


@on_triton
@pytest.mark.parametrize("value", [math.nan, -math.inf, 3e38, 1e-20, 1e-41, 0.0])
def test_non_finite_zero_and_extreme_values(device, value):
    x = matrix(33, 50, device=device)
    if abs(value) < 1:
        x *= value
    else:
        x[30:, 49] = value  # whose rotated sum overflows, or is inf minus inf
    check(x, GRADIENT)
    check(x, [WEIGHT[1], INPUT[0]])
    # Scales that have not seen the value. A block's amax never misses a NaN.
    one = torch.ones(1, 1, device=device)
    blind = GRADIENT[0]._replace(amax=one.where(~amax(x, (1, 16), (0, 0)).isnan(), math.nan))
    check(x, given([blind, INPUT[1]], outer_amax=one))


@on_triton
def test_every_rounding_of_a_value(device):
    """Each bfloat16 that is not far out of range, and its neighbours in float32."""
    x = every_bfloat16().float()
    x = x[((x.abs() < 8) & (x.abs() >= 2**-6)) | (x == 0)]
    x = torch.cat([x.nextafter(x * factor) for factor in (0, 1, 2)])
    x = torch.nn.functional.pad(x, (0, -len(x) % 128)).view(-1, 128).to(device)
    one = torch.ones(1, 1, device=device)
    check(x, given([INPUT[0], GRADIENT[0]], amax=6 * one.expand(len(x), 8), outer_amax=2688 * one))


@on_triton
def test_values_at_the_very_edge_of_their_noise(device):
    """Its noise brings one just short of the next value, and one to it. Chance would miss them."""
    x, one = torch.empty(128, 128), torch.ones(1, 1)
    target = GRADIENT[0]._replace(amax=6 * one.expand(128, 8), outer_amax=2688 * one)
    keys = reference._keys(one.to(torch.float8_e4m3fn), target.outer_amax, 1).expand(128, 8)
    noise = reference._noise(x.shape, target, (0, 0), keys)
    steps, below = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.randint(7, x.shape)
    short, enough = (steps[below] + (1 - (noise + n) / 2**22) * steps.diff()[below] for n in (1, 0))
    moved = target._replace(amax=target.amax.to(device), outer_amax=target.outer_amax.to(device))
    for values, expected in [(short, steps[below]), (enough, steps[below + 1])]:
        check(values.to(device), [moved])
        assert_same(kernels.dequantize(reference.cast(values, target, (0, 0))), expected)


@on_triton
def test_every_rounding_of_a_scale(device):
    """Ties, both clamps, and outer scales on either side of a power of two."""
    amaxes = (2.0 ** torch.arange(-8, 12)[:, None] * torch.arange(16, 32) / 16).view(-1, 8) * 6
    amaxes = torch.cat([amaxes.nextafter(amaxes * factor) for factor in (0, 1, 2)]).to(device)
    x, top = matrix(len(amaxes), 128, device=device), torch.full((1, 1), 2688.0, device=device)
    check(x, given(INPUT[:1], amax=amaxes, outer_amax=top))
    outers = top * 2.0 ** torch.arange(-60, 60, device=device)[:, None]
    outers = outers.nextafter(outers * (torch.arange(120, device=device) % 3)[:, None])
    check(x, [Target(NVFP4._replace(rule=WEIGHT[0].format.rule), outer_amax=outers)])


@on_triton
def test_a_shard_with_its_position_and_the_amaxes_of_other_ranks(device):
    x, outer = matrix(40, 140, torch.bfloat16, device), torch.full((1, 1), 333.0, device=device)
    rows = torch.randint(2**31 - 1, (96,), dtype=torch.int32, device=device)[::2]
    first = GRADIENT[0]._replace(position=Position(rows[:40], 4096))
    second = GRADIENT[1]._replace(position=Position(rows, 4096))
    assert check(x, given([first, second], outer_amax=outer), (64, 4096)) == ["quantize_nvfp4"]
    assert len(check(x, [first._replace(outer_amax=outer), second])) == 2


@on_triton
def test_shards_that_start_inside_a_block(device):
    x, outer = matrix(125, 121, device=device), torch.full((1, 1), 333.0, device=device)
    for targets, start in [
        (WEIGHT, (24, 10)),
        (WEIGHT[:1], (5, 0)),
        (GRADIENT, (0, 14)),
        (UNROTATED, (6, 2)),
    ]:
        check(x, targets, start)
        blocks = [t.format.block for t in targets]
        tables = [amax(x, b, block_offset(start, b)).t().contiguous().t() * 3 for b in blocks]
        agreed = [
            t._replace(amax=a, outer_amax=outer) for t, a in zip(targets, tables, strict=True)
        ]
        check(x, agreed[:1], start)


@on_triton
def test_tokens_are_cast_in_place_under_the_outer_scales_of_their_experts(device):
    source, index = matrix(50, 140, torch.bfloat16, device), torch.randint(-1, 49, (256,))
    source[49] = math.nan  # where -1 would lead as an index
    rows = Rows(source, index.to(device))
    outer = torch.tensor([300, 0, 70, math.inf], device=device).repeat_interleave(64)[:, None]
    position = Position(torch.arange(256, dtype=torch.int32, device=device) % 64)
    assert len(check(rows, given(GRADIENT, outer_amax=outer, position=position))) == 1
    check(Rows(source[:, :20].t(), index[:30].to(device) % 20), INPUT)
    check(Rows(source[:0, :20], torch.full((128,), -1, device=device)), INPUT)


@on_triton
def test_stacks(device):
    stack, targets = matrix(3 * 21, 37, device=device).view(3, 21, 37), STACKED
    stack[1] *= 50
    stack[2, 0, 0] = math.inf
    assert check(stack, targets, (0, 0, 0)) == ["amax", "quantize_nvfp4"]
    check(stack.mT, targets, (5, 8, 4))
    outer = torch.tensor([[900.0, 1], [70, 1], [5, 1]], device=device)[:, :1, None]
    check(stack, given(targets, outer_amax=outer), (0, 0, 0))
    table = amax(stack, targets[0].format.block, (0, 0, 0)) * 2
    check(stack, given(targets, amax=table, outer_amax=outer[:1]), (0, 0, 0))


@on_triton
def test_both_amaxes_in_one_launch(device):
    x = matrix(256, 130, torch.bfloat16, device)
    x[17, 129], x[200:202, 0] = math.nan, math.inf
    rows = Rows(x[32:200, :50], torch.randint(-1, 168, (256,), device=device))
    for source, run in [
        (x, 16),
        (x[32:163], None),
        (rows, 128),
        (x[:64, :9].t().contiguous().t(), 32),
    ]:
        with launches() as names, dirty_memory():
            found = kernels.amax_with_rotated(source, (run, None))
        assert names == ["amax_with_rotated"]
        values = in_memory(source)
        for actual, each in zip(found, (values, reference.rotate(values)), strict=True):
            assert_same(actual, amax(each, (run, None), (0, 0)))


@on_triton
@each_tensor
def test_the_matmul_takes_the_padded_bytes_and_swizzled_scales_as_they_are(device, targets):
    x = matrix(150, 42, device=device)
    with cublas.checking(), dirty_memory():
        casts = kernels.quantize(x, targets)
        if targets == WEIGHT:
            casts += kernels.quantize(
                matrix(64, 160, device=device).view(2, 32, 160), STACKED, (0, 0, 0)
            )
    for q in [*casts[::2], *(each.t() for each in casts[1::2])]:
        sizes = round_up(q.shape[-2], 16), round_up(q.shape[-1], 32)
        with launches() as names:
            data, scale = copy.repack(q, *sizes)
        assert names == []
        assert (data.data_ptr(), scale.data_ptr()) == (q.data.data_ptr(), q.swizzled[1].data_ptr())
        expected = copy.reference.packed(q, *sizes), copy.reference.swizzled(q, sizes[1])
        for part, wanted in zip((data, scale), expected, strict=True):
            assert_same(part.view(torch.uint8), wanted.view(torch.uint8))
        # The order serves a matmul along the packed dim alone, even if the blocks are square.
        assert q.t().swizzled_scale() is None
        assert q.t().t().swizzled_scale() is not None


@on_triton
def test_what_is_rare_goes_to_the_reference(device):
    x = matrix(20, 40, device=device)
    for source, target, start in [
        (x, Target(FOUR_OVER_SIX), (0, 0)),
        (x, WEIGHT[0], (0, 3)),
        (x, INPUT[1], (2, 0)),
        (x, INPUT[0]._replace(amax=amax(x, (1, 16), (0, 0)) * 2), (0, 0)),
        (x[:0], INPUT[1], (0, 0)),
    ]:
        with launches() as names:
            casts = kernels.quantize(source, [target], start)
        assert names == []
        assert_same_casts(casts, source, [target], start)


@on_triton
def test_addresses_past_two_to_the_31(device):
    """Rows lie 2**30 apart in a buffer that is never touched in between."""
    far = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    far = far.as_strided((3, 64), (2**30, 1)).copy_(matrix(3, 64))
    check(far, INPUT)
    check(far.t(), INPUT[:1])
    check(Rows(far, torch.tensor([2, 0], dtype=torch.int32, device=device)), INPUT[:1])
    check(far.as_strided((3, 4, 16), (2**30, 16, 1)), STACKED[:1], (0, 0, 0))


@pytest.mark.gpu
def test_more_than_two_to_the_32_elements():
    x = torch.zeros(2**18 + 128, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-128:] = matrix(128, 2**14)
    for q, target in zip(kernels.quantize(x, INPUT), INPUT, strict=True):
        tail = reference.cast(x[-128:].cpu(), target, (0, 0))
        for part, expected in zip(q.parts, tail.parts, strict=True):
            assert_same(part[-len(expected) :], expected)


@pytest.mark.gpu
@each_tensor
def test_many_programs_at_once(targets):
    check(matrix(4099, 2050, torch.bfloat16, "cuda"), targets)


@on_triton
def test_the_custom_ops_run_the_kernels_and_keep_nothing(device):
    from fp8dist.kernels.tiles import zeros

    x = matrix(21, 35, torch.bfloat16, device)
    with launches() as names, mock.patch.object(zeros, "_spares", {}) as spares:
        casts, found = nvfp4._quantize_op(x, GRADIENT, (0, 0)), nvfp4._amax_op(x, WHOLE)
    assert (names, spares) == (["amax_with_rotated", "quantize_nvfp4", "amax_with_rotated"], {})
    assert_same_casts(casts, x, GRADIENT, (0, 0))
    assert_same(found, kernels.amax_with_rotated(x, WHOLE))
    assert all(
        part.permute(1 - t.dim, t.dim).is_contiguous()
        for q, t in zip(casts, GRADIENT, strict=True)
        for part in q.parts
    )


@on_triton
def test_the_doctor_checks_both_kernels(device):
    checks = kernel_checks.recipe_checks(named_recipe("nvfp4"), torch.device(device))
    with mock.patch.object(kernel_checks, "_PROBLEMS", [((20, 30, 60), 100)]):
        with launches() as names:
            checks["casts"]()
            checks["amax"]()
        assert {"amax_with_rotated", "quantize_nvfp4"} <= set(names)
        # The kernels keep their signs, so each check must notice a difference.
        with mock.patch.object(reference, "NEGATED", 0):
            for name in ("casts", "amax"):
                with pytest.raises(Mismatch):
                    checks[name]()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape or (16384, 4096), dtype=dtype, device="meta")


def for_experts():
    rows, position = Rows(meta(), meta(32768, dtype=torch.int64)), meta(32768, dtype=torch.int32)
    kernels.amax_with_rotated(rows, (128, None))
    outer = meta(32768, 1, dtype=torch.float32)
    kernels.quantize(rows, given(GRADIENT, outer_amax=outer, position=Position(position)))


CALLS = {
    "input": functools.partial(kernels.quantize, meta(), INPUT),
    "gradient": functools.partial(kernels.quantize, meta(16381, 4096), GRADIENT),
    "weight": functools.partial(kernels.quantize, meta(dtype=torch.float32), WEIGHT),
    "stack": functools.partial(kernels.quantize, meta(8, 2880, 5760).mT, STACKED, (0, 0, 0)),
    "experts": for_experts,
}
GPUS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
BUILDS = [f"{call} on {gpu}" for call in CALLS for gpu in GPUS]


@pytest.mark.parametrize("case", sampled(BUILDS, "input on sm_100", "weight on sm_80"))
def test_they_build_round_exactly_and_move_vectors_without_spills(case):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from tests.kernels import builds

    call, gpu = case.split(" on ")
    with builds.building_for(gpu) as built:
        CALLS[call]()
    finds, casts = built
    if gpu == "gfx942":
        assert all(re.search(r"\.vgpr_spill_count:\s+0", k.asm["amdgcn"]) for k in built)
        return
    is_noisy = call in ("gradient", "experts")
    for kernel in built:
        used, ptx = builds.resources(kernel), kernel.asm["ptx"]
        assert used["STACK"] == 0
        assert used["REG"] <= 128 or (call == "experts" and kernel is casts)
        assert not re.search(r"div\.(full|approx)|\.ftz|(add|sub|mul)\.f32", ptx)
        assert not re.search(r"ld\.global\.[bu](8|16)", ptx)
    ptx = casts.asm["ptx"]
    assert ("e2m1x2" in ptx) == (gpu in ("sm_100", "sm_120") and not is_noisy)
    # A thread holds 64 values, in four blocks. It divides thrice for each, and for outer scales.
    assert 16 * len(re.findall(r"st\.global\.(v4\.b32|v2\.b64)", ptx)) == 2 * 64 // 2
    assert len(re.findall(r"div\.rn\.f32", ptx)) <= 2 * (4 * 3 + 9)
    assert casts.metadata.shared <= 128 * 128 // 2  # only the bytes change threads
    assert finds.name == "amax" or finds.metadata.shared <= 1024
