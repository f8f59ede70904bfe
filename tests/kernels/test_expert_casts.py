"""Casts of gathered rows and of stacks give the reference's bits, in the launches of a matrix."""

import math

import pytest
import torch

from fp8dist import kernels
from fp8dist.kernels import Format, Rows, Target, copy
from fp8dist.kernels.cast import reference
from fp8dist.kernels.grid import block_offset
from tests.kernels.cases import E4M3, assert_same, assert_same_cast, dtypes, matrix
from tests.kernels.interpreter import on_triton
from tests.kernels.test_triton import both_ways, dirty_memory, each_granularity, launches, on_cpu


def stacked(targets):
    return [Target(t.format._replace(block=(1, *t.format.block)), t.dim + 1) for t in targets]


def check(x, targets, start):
    """Compares the casts and the last one's amax with the reference. Returns the casts."""
    whole, block = on_cpu(x), targets[-1].format.block
    whole = copy.reference.take_rows(*whole) if isinstance(x, Rows) else whole
    with launches() as names, dirty_memory():
        casts = kernels.quantize(x, targets, start)
        amax = kernels.amax(x, block, block_offset(start, block))
    assert names in (["quantize", "amax"], ["amax", "quantize", "amax"])
    assert_same(amax, reference.amax(whole, block, block_offset(start, block)))
    expected = reference.quantize(whole, on_cpu(targets), start)
    for q, wanted, goal in zip(casts, expected, targets, strict=True):
        assert_same_cast(q, wanted)
        assert q.data.stride(goal.dim) == 1
    return casts


@on_triton
@each_granularity
def test_rows_are_cast_in_place(device, granularity):
    source, index = matrix(50, 140, torch.bfloat16, device), torch.randint(-1, 49, (130,))
    source[49] = math.nan  # where -1 would lead as an index
    index[::7] = -1
    check(Rows(source, index.to(device)), both_ways(granularity, device), (0, 0))


@on_triton
def test_rows_of_no_tokens_are_zeros(device):
    rows = Rows(matrix(0, 40, device=device), torch.full((128,), -1, device=device))
    check(rows, both_ways("1x128", device), (0, 0))


@on_triton
@each_granularity
def test_stacks(device, granularity):
    stack = matrix(2 * 20, 140, device=device).view(2, 20, 140)
    stack[1] *= 50
    forward, backward = stacked(both_ways(granularity, device))
    check(stack, [forward, backward], (0, 0, 0))
    stack[0, 0, 0] = math.inf
    (q,) = check(stack.mT, [forward], (3, 5, 120))
    check(q, [backward], (3, 5, 120))


@on_triton
def test_stacks_with_amaxes_from_other_ranks(device):
    stack = matrix(3 * 20, 40, device=device).view(3, 20, 40)
    by_rows, by_cols = stacked(both_ways("rowwise", device))
    own = reference.amax(stack, by_rows.format.block, (0, 0, 0)) * 3
    shared = reference.amax(stack, (None, None, 1), (0, 0, 0))
    check(stack, [by_rows._replace(amax=own), by_cols], (0, 0, 0))
    check(stack, [by_rows, by_cols._replace(amax=shared.expand(3, 1, 40))], (0, 0, 0))


@on_triton
def test_a_block_across_a_stack_goes_to_the_reference(device):
    stack = matrix(6, 8, device=device).view(2, 3, 8)
    targets = [Target(Format(dtypes(device)[0], (None, None, None)), 2)]
    (q,) = kernels.quantize(stack, targets, (0, 0, 0))
    assert_same_cast(q, reference.quantize(stack.cpu(), targets, (0, 0, 0))[0])


@on_triton
def test_a_stack_is_transposed_in_one_launch(device):
    data = matrix(3 * 20, 130, device=device).to(E4M3).view(3, 20, 130).mT
    with launches() as names:
        out = copy.row_major(data)
    assert names == ["copy"]
    assert out.is_contiguous()
    assert_same(out, data)


@on_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, E4M3], ids=str)
def test_take_rows_in_one_launch(device, dtype):
    for cols, shape in [(520, (9,)), (1, (9,)), (40, (70, 3)), (40, (5, 1))]:
        if dtype == E4M3 and len(shape) == 2:
            continue  # bytes are moved, and never added
        # Small whole numbers, so that the order of a sum cannot matter.
        source = torch.randint(-100, 100, (11, 2 * cols)).to(device, dtype)[:, ::2]
        index = torch.randint(-1, 11, shape, device=device)
        with launches() as names:
            out = kernels.take_rows(source, index)
        assert names == ["take_rows"]
        assert_same(out, copy.reference.take_rows(source.cpu(), index.cpu()))
