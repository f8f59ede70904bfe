"""The Triton kernels give the reference's bits, under the interpreter and on a GPU."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from fp8dist import kernels
from fp8dist.kernels import Format, Quantized, Target, copy, hardware
from fp8dist.kernels.cast import reference
from fp8dist.kernels.grid import block_offset
from fp8dist.kernels.matmul import native
from fp8dist.kernels.tiles import tiling
from tests.kernels import cublas, interpreter
from tests.kernels.cases import (
    E4M3,
    GRANULARITIES,
    WHOLE,
    assert_same,
    assert_same_cast,
    dtypes,
    every_bfloat16,
    matrix,
    target,
)
from tests.kernels.interpreter import on_triton

each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)


@contextlib.contextmanager
def launches():
    """Yields the names of the kernels that run."""
    from fp8dist.kernels.tiles.launch import Launch

    names, run = [], Launch.__call__

    def record(launch, *tensors):
        names.append(launch.kernel.fn.__name__)
        run(launch, *tensors)

    with mock.patch.object(Launch, "__call__", record):
        yield names


@contextlib.contextmanager
def dirty_memory():
    """Fills new tensors with large values, so that whatever a kernel fails to write shows."""

    def dirty(allocate):
        def allocate_dirty(*args, **kwargs):
            out = allocate(*args, **kwargs)
            out.untyped_storage().fill_(0x55)
            return out

        return allocate_dirty

    with (
        mock.patch.object(torch, "empty_strided", dirty(torch.empty_strided)),
        mock.patch.object(torch, "empty_like", dirty(torch.empty_like)),
        mock.patch.object(torch, "empty", dirty(torch.empty)),
    ):
        yield


def on_cpu(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def check(x, targets, start=(0, 0)):
    """Compares a cast with the reference on the CPU. Returns the kernels that it launched."""
    with launches() as names:
        casts = kernels.quantize(x, targets, start)
    assert names[-1] == "quantize"
    expected = reference.quantize(on_cpu(x), on_cpu(targets), start)
    for q, wanted, goal in zip(casts, expected, targets, strict=True):
        assert_same_cast(q, wanted)
        assert q.data.stride(goal.dim) == 1
    return names


def both_ways(granularity, device, **options):
    return [target(granularity, dim, dtypes(device)[0], **options) for dim in (1, 0)]


@on_triton
@each_granularity
def test_shapes_offsets_and_dtypes(device, granularity):
    for shape, start, dtype in [
        ((128, 256), (0, 0), torch.bfloat16),
        ((130, 141), (0, 0), torch.float32),
        ((70, 130), (100, 223), torch.float16),
        ((1, 1), (1, 1), torch.float64),
        ((3, 17), (127, 112), torch.bfloat16),
    ]:
        check(matrix(*shape, dtype, device), both_ways(granularity, device), start)


@on_triton
def test_any_strides(device):
    x = matrix(80, 300, device=device)
    for view in (x.t()[:140], x[::2, 1::2], x[:1, :140].expand(5, -1)):
        check(view, both_ways("1x128", device))


@on_triton
@each_granularity
def test_non_finite_zero_and_extreme_blocks(device, granularity):
    for value in (math.nan, -math.inf, 3e38, 1e-20, 1e-41, 0.0):
        x = matrix(33, 130, device=device)
        if abs(value) < 1:
            x *= value
        else:
            x[32, 129] = value
        check(x, both_ways(granularity, device))


@on_triton
@pytest.mark.parametrize("rule", ["free", "power_of_2", "e8m0"])
def test_every_bfloat16_value_in_every_dtype(device, rule):
    x = every_bfloat16().view(-1, 128).to(device)
    for dtype in hardware.support(torch.device(device)).dtypes or hardware.DTYPES:
        amax = torch.full((1, 1), 300.0, device=device)
        as_value = Target(Format(dtype, WHOLE, rule, observe=True), amax=amax)
        as_amax = Target(Format(dtype, (1, 1), rule, margin=1))
        check(x, [as_value, as_amax])


@on_triton
def test_float32_is_rounded_once(device):
    """Values just off a tie, which a conversion through float16 would move onto it."""
    for dtype in dtypes(device):
        steps = torch.arange(1, 120).to(torch.uint8).view(dtype).float()
        ties = (steps[1:] + steps[:-1]) / 2
        x = torch.stack([ties * (1 - 2**-20), ties, ties * (1 + 2**-20)])
        check(x.to(device), [target("tensorwise", dtype=dtype, static_scale=1.0)])


@on_triton
@each_granularity
def test_amax_from_other_ranks(device, granularity):
    x, start = matrix(140, 150, device=device), (96, 7)
    targets = []
    for cast in both_ways(granularity, device):
        block = cast.format.block
        amax = reference.amax(x, block, block_offset(start, block))
        targets.append(cast._replace(amax=(amax * 3).t().contiguous().t()))
    assert check(x, targets, start) == ["quantize"]


@on_triton
@pytest.mark.parametrize("bad", [1e4, math.inf, math.nan])
def test_delayed_and_static_scales_take_one_read(device, bad):
    x = matrix(70, 140, torch.bfloat16, device)
    x[69, 139] = bad
    stale = torch.full((1, 1), 2.0, device=device)
    delayed = both_ways("tensorwise", device, amax=stale, observe=True, margin=1)
    assert check(x, delayed) == ["quantize"]
    assert check(x, both_ways("tensorwise", device, static_scale=3.3)) == ["quantize"]
    assert check(x, both_ways("tensorwise", device, observe=True)) == ["amax", "quantize"]


@on_triton
def test_blocks_that_fit_a_tile_take_one_read(device):
    x = matrix(140, 300, torch.bfloat16, device)
    for granularity in ("1x128", "128x128", "mx"):
        assert check(x, both_ways(granularity, device)) == ["quantize"]
    for granularity in ("tensorwise", "rowwise"):
        assert check(x, both_ways(granularity, device)) == ["amax", "quantize"]
    by_rows = both_ways("rowwise", device)[:1]
    assert check(x, by_rows) == ["quantize"]
    with mock.patch.object(tiling, "MAX_ROW", 256):
        assert check(x[:5, :256], by_rows) == ["quantize"]
        assert check(x[:5, :257], by_rows) == ["amax", "quantize"]


@on_triton
@each_granularity
def test_requantization(device, granularity):
    x, start = matrix(140, 150, device=device), (40, 100)
    x[139, 149] = math.inf if granularity != "tensorwise" else 1
    forward, backward = both_ways(granularity, device)
    (q,) = reference.quantize(x, [forward], start)
    check(q, [backward], start)
    check(q.t(), [forward], start[::-1])
    block = backward.format.block
    offset = block_offset(start, block)
    assert_same(kernels.amax(q, block, offset), reference.amax(on_cpu(q), block, offset))


@on_triton
def test_targets_may_differ_in_everything(device):
    e4m3, e5m2 = dtypes(device)
    x = matrix(140, 150, device=device)
    check(x, [target("mx", 1, e4m3), target("1x128", 0, e5m2, rule="free")], (33, 70))
    check(x, [target("rowwise", 1, e5m2), target("tensorwise", 0, e4m3, observe=True)])


@on_triton
def test_other_blocks_and_empty_matrices_go_to_the_reference(device):
    for shape, block in [((9, 100), (1, 48)), ((9, 300), (1, 256)), ((0, 32), (None, 1))]:
        x, targets = matrix(*shape, device=device), [Target(Format(dtypes(device)[0], block))]
        with launches() as names:
            (q,) = kernels.quantize(x, targets)
        assert names == []
        assert_same_cast(q, reference.quantize(x.cpu(), targets, (0, 0))[0])


@on_triton
@pytest.mark.parametrize("block", [WHOLE, (1, None), (None, 1), (128, 128), (1, 32)])
@pytest.mark.parametrize("step", [16, 1])
def test_amax_of_many_in_one_launch(device, block, step):
    buffer = matrix(160, 320, device=device)
    buffer[159, 16] = math.nan
    parts = [buffer[:130, : 144 + step], buffer[3:4, step : 2 * step], buffer[150:], buffer[:0]]
    requests = [
        (x, block, block_offset((index * 63, index * 7 * step), block))
        for index, x in enumerate(parts)
    ]
    with launches() as names:
        found = kernels.amax_many(requests)
    assert names == ["amax_many"]
    for amax, request in zip(found, requests, strict=True):
        assert_same(amax, reference.amax(*on_cpu(request)))


@on_triton
def test_amax_of_many_keeps_the_order_of_a_mixed_list(device):
    x = matrix(20, 40, device=device)
    requests = [(x, WHOLE), (x.half(), WHOLE), (x.t(), (1, None)), (x, (1, 3)), (x[:5], WHOLE)]
    found = kernels.amax_many([(x, block, (0, 0)) for x, block in requests])
    for amax, (x, block) in zip(found, requests, strict=True):
        assert_same(amax, reference.amax(x.cpu(), block, (0, 0)))


@on_triton
@each_granularity
def test_casts_come_out_padded_with_zeros(device, granularity):
    x = matrix(21, 35, device=device)
    with dirty_memory():
        by_rows, by_cols = kernels.quantize(x, both_ways(granularity, device))
    along_k = {"mx": (64, 32), "1x128": (128, 128), "128x128": (128, 128)}.get(
        granularity, (48, 32)
    )
    for data, shape in [(by_rows.data, (32, along_k[0])), (by_cols.data.t(), (48, along_k[1]))]:
        padded = copy.dense(data, *shape)
        assert padded.data_ptr() == data.data_ptr()
        assert_same(padded, copy.reference.dense(data, *shape, 0))
        # What lies beside a slice is not padding.
        part = data[:, :-1]
        assert_same(copy.dense(part, *shape), copy.reference.dense(part, *shape, 0))


@on_triton
def test_each_amax_clears_the_buffer_of_the_next(device):
    """The values fall, so one that is left over would win. 1100 rows take several programs."""
    x, stale = matrix(1100, 2, device=device), torch.ones(1, 1, device=device)
    delayed = both_ways("tensorwise", device, amax=stale, observe=True)[:1]
    found = []
    with dirty_memory():
        for factor in (1, 0.5, 0.25):
            with mock.patch.object(torch, "zeros", wraps=torch.zeros) as clear:
                found.append((factor, (1, None), kernels.amax(x * factor, (1, None), (0, 0))))
                found.append((factor, WHOLE, kernels.quantize(x[:1] * factor, delayed)[0].amax))
            assert factor == 1 or not clear.called
    for factor, block, amax in found:  # earlier results are still whole
        source = x if block[0] else x[:1]
        assert_same(amax, reference.amax(source.cpu() * factor, block, (0, 0)))


@on_triton
def test_a_buffer_from_inference_mode_does_not_reach_autograd(device):
    x = matrix(2, 2, device=device)
    with torch.inference_mode():
        kernels.amax(x, WHOLE, (0, 0))
    assert not kernels.amax(x, WHOLE, (0, 0)).is_inference()


@on_triton
def test_recording_takes_one_launch_and_skips_what_is_not_finite(device):
    for seen, expected in [
        ([3, math.inf, math.nan], [3, 2, 2]),
        ([1, 5], [2, 5]),
        ([0], [2]),
        ([3] * 4, [3] * 4),
    ]:
        pairs = [[torch.full((1, 1), float(n), device=device) for n in (2, amax)] for amax in seen]
        with launches() as names:
            kernels.record(pairs)
        assert names == ["record"] * math.ceil(len(seen) / 3)
        assert [largest.item() for largest, _ in pairs] == expected


@on_triton
@pytest.mark.parametrize("shape", [(128, 256), (40, 161)], ids=str)
def test_mx_casts_swizzle_their_scales(device, shape):
    x = matrix(*shape, device=device)
    with cublas.checking(), dirty_memory():
        by_rows, by_cols = kernels.quantize(x, both_ways("mx", device))
        for q in (by_rows, by_cols.t()):
            blocks = q.scale.shape[1]
            tiles = native._mx_scales(q, blocks)
            assert tiles.data_ptr() == q.swizzled.tiles.data_ptr()
            assert_same(tiles.view(torch.uint8), native.swizzle(q.scale).view(torch.uint8))
            # The copy is of no use to a part of the cast, or to one with other scales.
            rest = q._replace(data=q.data[:8], scale=q.scale[:8])
            for other in (rest, q._replace(scale=q.scale + 1)):
                expected = native.swizzle(other.scale).view(torch.uint8)
                assert_same(native._mx_scales(other, blocks).view(torch.uint8), expected)


@on_triton
def test_any_number_of_targets(device):
    check(
        matrix(5, 40, device=device), [*both_ways("mx", device), *both_ways("rowwise", device)[:1]]
    )


@on_triton
def test_transposing_copy(device):
    data = matrix(150, 131, device=device).to(E4M3)
    for view, arguments in [(data.t(), (144, 160, 0)), (data, (150, 272, 127))]:
        with launches() as names:
            out = copy.dense(view, *arguments)
        assert names == ["copy"]
        assert out.is_contiguous()
        assert_same(out, copy.reference.dense(view.cpu(), *arguments))


@on_triton
def test_addresses_past_two_to_the_31(device):
    """Rows lie 2**30 apart in a buffer that is never touched in between."""
    dtype = dtypes(device)[0]
    data = torch.empty(2**31 + 64, dtype=dtype, device=device).as_strided((3, 64), (2**30, 1))
    data.copy_(matrix(3, 64).to(dtype))
    far = Quantized(data, torch.ones(1, 1, device=device), WHOLE, (0, 0))
    near = far._replace(data=data.contiguous().cpu(), scale=torch.ones(1, 1))
    targets = both_ways("rowwise", device)
    expected = reference.quantize(near, targets, (0, 0))
    for q, wanted in zip(kernels.quantize(far, targets), expected, strict=True):
        assert_same_cast(q, wanted)
    assert_same(copy.dense(data.t(), 64, 16), copy.reference.dense(near.data.t(), 64, 16, 0))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    x = torch.zeros(2**17 + 128, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-128:] = matrix(128, 2**14)
    targets = both_ways("1x128", "cuda")
    expected = reference.quantize(x[-128:].cpu(), targets, (0, 0))
    for q, tail in zip(kernels.quantize(x, targets), expected, strict=True):
        assert_same(q.data[-128:], tail.data)
        assert_same(q.scale[-len(tail.scale) :], tail.scale)


@pytest.mark.gpu
@each_granularity
def test_many_programs_at_once(granularity):
    targets = both_ways(granularity, "cuda")
    check(matrix(4099, 2050, torch.bfloat16, "cuda"), targets)
    check(matrix(512, tiling.MAX_ROW, torch.bfloat16, "cuda"), targets[:1])


@pytest.mark.gpu
def test_casts_on_two_streams_at_once():
    inputs = [matrix(2048, 2048, device="cuda") * factor for factor in (1, 1e-3)]
    streams, targets = [torch.cuda.Stream() for _ in inputs], both_ways("rowwise", "cuda")
    expected = [reference.quantize(x.cpu(), targets, (0, 0)) for x in inputs]
    torch.cuda.synchronize()
    results = []
    for index in [0, 1] * 10:
        with torch.cuda.stream(streams[index]):
            results += zip(kernels.quantize(inputs[index], targets), expected[index], strict=True)
    torch.cuda.synchronize()
    for q, wanted in results:
        assert_same_cast(q, wanted)


def test_the_interpreter_notices_a_stray_access():
    def overrun():
        from fp8dist.kernels.cast import launchers

        x = torch.ones(4, 4)
        one_row_more = x, None, None, ((5, 4), (4, 1), None)
        with (
            mock.patch.object(launchers, "describe", return_value=one_row_more),
            pytest.raises(Exception, match="load is out of bounds"),
        ):
            kernels.amax(x, WHOLE, (0, 0))

    pytest.importorskip("triton", reason="Triton exists only for Linux")
    interpreter.run(overrun)
