"""The doctor's checks of casts, matmuls, the gradient reduction and the optimizer's step."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.config import MATMULS, SECOND_CASTS, Float8LinearConfig
from fp8dist.diagnostics.compare import compare_bits, compare_values, moved_to, sample_matrix
from fp8dist.diagnostics.device import matmul_targets
from fp8dist.kernels import Operand, Quantized, Rows, Target, adamw, copy, hardware, reduce
from fp8dist.kernels.cast import reference
from fp8dist.kernels.cast.nvfp4 import reference as nvfp4
from fp8dist.kernels.grid import block_offset, spread
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import FOUR_OVER_SIX, NVFP4_BLOCK, Position
from fp8dist.kernels.rows import TILE
from fp8dist.layers.routing import Route, find_route
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.weights import frozen

# (M, N, K), and where along each the shards start: one aligned, one ragged in every way.
_PROBLEMS = [((256, 384, 512), 0), ((131, 200, 300), 100)]


def recipe_checks(
    config: Float8LinearConfig, device: torch.device
) -> dict[str, Callable[[], None]]:
    checks = {
        "casts": _check_casts,
        "amax": _check_amax,
        "matmuls": _check_matmuls,
        "experts": _check_experts,
    }
    return {name: functools.partial(check, config, device) for name, check in checks.items()}


def _check_casts(config: Float8LinearConfig, device: torch.device) -> None:
    """Each cast gives the bits that the reference gives on the CPU."""
    for (rows, _, cols), at in _PROBLEMS:
        x = sample_matrix(rows, cols).to(torch.float32 if at else torch.bfloat16)
        poisoned = x.index_put((torch.tensor(1), torch.tensor(2)), x.new_tensor(torch.inf))
        for pair in _tensor_targets(config):
            start = (0 if pair[-1].format.rotated else at, at)  # or the kernels would decline
            cases: list[tuple[Operand, list[Target]]]
            cases = [(x, pair), (x, pair[:1]), (poisoned, pair)]
            cases.append((_reference_cast(x, pair[0], start), pair[-1:]))
            if pair[0].format.observe:
                cases.append((poisoned, [t._replace(amax=torch.ones(1, 1)) for t in pair]))
            if pair[0].format.outer_block is not None:
                cases.append((x, [_as_for_experts(target, x) for target in pair]))
            for source, targets in cases:
                moved = [_moved_target(target, device) for target in targets]
                actual = kernels.quantize(moved_to(source, device), moved, start)
                for q, target in zip(actual, targets, strict=True):
                    _compare_casts(q, _reference_cast(source, target, start))
            _check_round_trip(x, kernels.quantize(x.to(device), pair[:1], start)[0])


def _reference_cast(x: Operand, target: Target, start: tuple[int, ...]) -> Quantized:
    if target.format.outer_block is None:
        return reference.quantize(x, [target], start)[0]
    return nvfp4.cast(reference.dequantize(x) if isinstance(x, Quantized) else x, target, start)


def _compare_casts(q: Quantized, wanted: Quantized, of: str = "") -> None:
    names = ("bytes", "scales", "outer scales")[: len(wanted.parts)]
    for what, actual, expected in reversed([*zip(names, q.parts, wanted.parts, strict=True)]):
        compare_bits(what + of, actual, expected)
    if q.amax is not None and wanted.amax is not None:
        compare_bits("recorded amaxes", q.amax, wanted.amax)


def _moved_target(target: Target, device: torch.device) -> Target:
    amax, outer_amax, rows = (
        None if x is None else x.to(device)
        for x in (target.amax, target.outer_amax, target.position.rows)
    )
    position = target.position._replace(rows=rows)
    return target._replace(amax=amax, outer_amax=outer_amax, position=position)


def _as_for_experts(target: Target, x: Tensor) -> Target:
    """A four-bit cast of tokens gets an outer amax and a position for each row."""
    if target.format.block == (NVFP4_BLOCK, NVFP4_BLOCK):
        return target._replace(outer_amax=torch.ones(1, 1))
    rows = torch.arange(target.format.shape_of_cast(x.shape)[0], dtype=torch.int32)
    outer_amax = 100.0 + 77 * (rows[: len(x), None] // 64)
    return target._replace(outer_amax=outer_amax, position=Position(rows % 64, 4096))


def _check_round_trip(x: Tensor, q: Quantized) -> None:
    """Needs no reference, so it also means something where the reference is what runs."""
    q = moved_to(q, "cpu")
    scale = spread(reference.float_scale(q.scale), x.shape, q.block, q.offset)
    if q.outer is None:
        info = torch.finfo(q.data.dtype)
        bound = info.eps * torch.maximum(x.float().abs(), info.tiny * scale)
    else:  # e2m1's step is half of a value at most, or else a half
        bound = 0.501 * torch.maximum(x.float().abs(), scale * q.outer)
    compare_values("cast values", reference.dequantize(q), x.float(), bound)


def _check_amax(config: Float8LinearConfig, device: torch.device) -> None:
    assert config._casts.weight is not None
    block = config._casts.weight.format.block
    weights = [(sample_matrix(n, k), block_offset((at, at), block)) for (_, n, k), at in _PROBLEMS]
    for some in (weights[:1], weights):  # the aligned one alone takes another build
        found = kernels.amax_many([(w.to(device), block, offset) for w, offset in some])
        for amax, (w, offset) in zip(found, some, strict=True):
            compare_bits("amaxes", amax, reference.amax(w, block, offset))
    if any(pair[-1].format.rotated for pair in _tensor_targets(config)):
        x = sample_matrix(3 * TILE, 200).bfloat16()
        both = [reference.amax(each, (TILE, None), (0, 0)) for each in (x, nvfp4.rotate(x))]
        actual = kernels.amax_with_rotated(x.to(device), (TILE, None))
        compare_bits("amaxes of experts' tokens", actual, torch.stack(both))


def _check_matmuls(config: Float8LinearConfig, device: torch.device) -> None:
    """Each matmul agrees with the float64 product of its operands' values."""
    for (m, n, k), at in _PROBLEMS:
        for index, (left, right) in enumerate(matmul_targets(config)):
            (a,) = kernels.quantize(sample_matrix(m, k).to(device), [left], (at, at))
            (b,) = kernels.quantize(sample_matrix(n, k).to(device), [right], (at, at))
            if index and b.packing and b.block[0] == b.block[1]:  # gathered, it is packed across K
                b = kernels.quantize(sample_matrix(k, n).to(device), [right], (at, at))[0].t()
            elif index:  # as in backward, where a kept operand may have to be transposed
                b = b._replace(data=b.data.t().contiguous().t())
            x, y = _values(a), _values(b)
            bias = sample_matrix(1, n)[0].bfloat16()
            exact = x @ y.t() + bias
            slack = (x.abs() @ y.abs().t()) * _accumulation_error(device)
            for dtype in (torch.bfloat16, torch.float32):
                out = kernels.scaled_mm(a, b, dtype, bias=bias.to(device), fast_accum=index == 0)
                bound = slack + torch.finfo(dtype).eps * exact.abs()
                compare_values(f"{dtype} outputs", out.cpu(), exact, bound)


def _check_experts(config: Float8LinearConfig, device: torch.device) -> None:
    """Tokens and stacks get the reference's casts, and each group the float64 product."""
    for tokens, n, k in [*(sizes for sizes, _ in _PROBLEMS), *_many_tiles(device)]:
        # Three in four go to the second expert, and the others to the first or to none.
        choices = torch.tensor([1, 1, 1, 0, 1, 1, 1, 2], device=device).repeat(tokens)[:tokens]
        route = find_route(choices[:, None], 2, None)
        for names, dims in zip(MATMULS, [(1, 1), (1, 0), (0, 0)], strict=True):
            left, right = (getattr(config._casts, name) for name in names)
            a = _cast_tokens(sample_matrix(tokens, k if dims == (1, 1) else n), left, route)
            if dims == (0, 0):
                b = _cast_tokens(sample_matrix(tokens, k), right, route)
            else:
                b = _cast_stack(sample_matrix(2 * n, k).view(2, n, k), right, device)
            spans = dims == (0, 0) and kernels.all_span_rows(left, right)
            fast = dims == (1, 1)  # as in a layer, since it bears on the choice of the kernel
            out = kernels.grouped_mm(
                a,
                b,
                route.groups,
                torch.bfloat16,
                dims=dims,
                fast_accum=fast,
                scales_span_groups=spans,
            )
            x, y, ends = _values(a), _values(b), route.groups.ends.tolist()
            exact = _grouped_product(x, y, ends, dims)
            slack = _grouped_product(x.abs(), y.abs(), ends, dims) * _accumulation_error(device)
            bound = slack + torch.finfo(out.dtype).eps * exact.abs()
            compare_values("grouped outputs", out.cpu(), exact, bound)


def _many_tiles(device: torch.device) -> list[tuple[int, int, int]]:
    """Sizes with ragged edges at which the Triton matmul reads by TMA, fills its pipeline, and has
    more tiles than persistent programs: with groups along the rows, and along K.
    """
    return [(9600, 528, 528), (700, 1808, 1808)] if hardware.support(device).has_tma else []


def _cast_tokens(x: Tensor, target: Target | None, route: Route) -> Operand:
    index = route.placement.item_of_row
    rows, expected = Rows(x.to(index.device, torch.bfloat16), index), x.bfloat16()
    expected = copy.reference.take_rows(expected, index.cpu())
    compare_bits("gathered rows", kernels.take_rows(*rows), expected)
    if target is None:
        return kernels.gathered(rows)
    (q,) = kernels.quantize(rows, [target])
    _compare_casts(q, _reference_cast(expected, target, (0, 0)), " of tokens")
    return cast_together(CastRequest(rows, (target,), groups=route.token_groups(())))[0][0]


def _cast_stack(x: Tensor, target: Target | None, device: torch.device) -> Operand:
    if target is None:
        return x.to(device, torch.bfloat16)
    (q,) = kernels.quantize(x.to(device), [target.for_stack()], (0, 0, 0))
    _compare_casts(q, _reference_cast(x, target.for_stack(), (0, 0, 0)), " of a stack")
    return q


def _grouped_product(x: Tensor, y: Tensor, ends: list[int], dims: tuple[int, int]) -> Tensor:
    *parts, unowned = x.tensor_split(ends)
    if dims == (0, 0):
        return torch.stack([a.t() @ b for a, b in zip(parts, y.tensor_split(ends), strict=False)])
    products = [a @ b for a, b in zip(parts, y.mT if dims[1] else y, strict=True)]
    return pad(torch.cat(products), 0, 0, len(unowned))


def _values(x: Operand) -> Tensor:
    return (
        reference.dequantize(moved_to(x, "cpu")) if isinstance(x, Quantized) else x.cpu()
    ).double()


def _accumulation_error(device: torch.device) -> float:
    """Tensor cores keep about 14 bits while they add up a run of products."""
    return 2.0 ** (-19 if device.type == "cpu" else -8)


def check_nvfp4(device: torch.device) -> None:
    """A frozen weight gets the bytes that it gets on the CPU, and is decoded to the same bits."""
    for ((_, n, k), at), transposed in itertools.product(_PROBLEMS, (False, True)):
        for x in (sample_matrix(n, k + at % 3), sample_matrix(2 * n, k).view(2, n, k)):
            targets = [frozen.stored_as(FOUR_OVER_SIX, x.ndim, transposed=transposed)]
            start = (0, at, at)[-x.ndim :]
            (q,) = kernels.quantize(x.to(device), targets, start)
            wanted = _reference_cast(x, targets[0], start)
            _compare_casts(q, wanted)
            values = reference.dequantize(wanted)
            scale = spread(wanted.scale.float(), x.shape, q.block, q.offset) * wanted.parts[2]
            compare_values("cast values", values, x, 1.001 * scale)  # half the gap from 4 to 6
            compare_bits("decoded values", kernels.decode(q, torch.bfloat16), values.bfloat16())


def check_reduction(device: torch.device) -> None:
    """The gradient reduction sends the reference's bytes and adds them up to its bits."""
    for lengths, dtype in (((4608, 16), torch.float32), ((301, 13), torch.bfloat16)):
        parts = reduce.Part(lengths[0], in_float8=True), reduce.Part(lengths[1], False)
        rows = sample_matrix(3, sum(lengths)).to(dtype)
        sent = reduce.encode(rows.to(device), parts)
        compare_bits("bytes", sent, reduce.reference.encode(rows, parts))
        rows[1, 2] = torch.inf
        actual, expected = torch.empty_like(rows[0], device=device), torch.empty_like(rows[0])
        reduce.decode_sum(reduce.encode(rows.to(device), parts), parts, 1 / 3, actual)
        message = reduce.reference.encode(rows, parts)
        reduce.reference.decode_sum(message, parts, 1 / 3, expected)
        compare_bits("sums", actual, expected)


def check_optimizer(device: torch.device) -> None:
    """Two steps on float8 moments give the bits that the reference gives on the CPU."""

    def steps(
        shard: adamw.ShardBounds, on: torch.device, update: Callable[..., None]
    ) -> list[Tensor]:
        _, rows, cols = shard.shape
        weight, widths = sample_matrix(rows, cols).to(on), (cols, shard.blocks.stop) * 2
        moments = adamw.Moments(*(weight.new_zeros(rows, n, dtype=torch.uint8) for n in widths))
        for step in (1, 2):
            numbers = adamw.Coefficients.of(step, 0.01, (0.9, 0.999), 1e-8, 0.1)
            grad = sample_matrix(rows, cols).roll(step, 1).to(on)
            update(weight, grad, moments, shard, numbers, agree=lambda scales: scales)
        return [weight, *moments]

    for (rows, _, cols), at in _PROBLEMS:
        shard = adamw.ShardBounds((1, rows, cols), (0, at, at), (1, rows + at, cols + at), at > 0)
        found = steps(shard, device, adamw.step)
        wanted = steps(shard, torch.device("cpu"), functools.partial(adamw.step, by_reference=True))
        for what, actual, expected in zip(
            ("weights", *adamw.Moments._fields), found, wanted, strict=True
        ):
            compare_bits(what, actual, expected)


def _tensor_targets(config: Float8LinearConfig) -> list[list[Target]]:
    """The one or two casts of the input, of the weight and of the gradient, without repeats."""
    casts = config._casts._asdict()
    pairs = dict.fromkeys((casts[first], casts[second]) for first, second in SECOND_CASTS.items())
    return [[target for target in pair if target is not None] for pair in pairs]
