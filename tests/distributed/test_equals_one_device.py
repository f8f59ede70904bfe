"""Every recipe under every layout gives the bytes, scales and results of one device.

Each layer gets inputs and gradients of its own, so that the order of one layer's sum cannot flip
a byte in the next.
"""

import copy
import dataclasses
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from fp8dist import convert_to_float8_training, kernels, sync_float8_amax_and_scale_history
from fp8dist.config import load_recipe
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
    fully_shard_float8,
)
from fp8dist.scaling import dynamic
from tests import ranks
from tests.helpers import (
    RECIPES,
    assert_identical,
    assert_same_but_for_summation,
    elementwise,
    full,
    matmuls,
    sampled,
)


class Layout(NamedTuple):
    replicate: int = 1
    shard: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    how: str = "float8"
    width: int = 160
    hidden: int = 576  # ends in a ragged 128-block, and its shards straddle blocks
    batch: int = 2
    sequence: int = 67


LAYOUTS = {
    "one_rank_of_fsdp": Layout(),
    "ddp": Layout(replicate=2, how="ddp"),
    "fsdp": Layout(shard=2, width=128, hidden=256),
    "fsdp_by_flag": Layout(shard=2, how="flag"),
    "fsdp_in_high_precision": Layout(shard=2, how="plain"),
    "fsdp_uneven": Layout(shard=3, width=130, hidden=200),
    "fsdp_33_rows": Layout(shard=2, width=30, hidden=33),
    "fsdp_empty_shards": Layout(shard=4, width=5, hidden=2),
    "fsdp_on_columns": Layout(shard=2, how="columns"),
    "hsdp": Layout(replicate=2, shard=2),
    "tp": Layout(tp=2),
    "tp_aligned": Layout(tp=2, width=128, hidden=256),
    "tp_uneven": Layout(tp=3, hidden=200),
    "tp_empty_shards": Layout(tp=4, sequence_parallel=True, width=5, hidden=3),
    "tp_sp": Layout(tp=2, sequence_parallel=True),
    "tp_sp_3": Layout(tp=3, sequence_parallel=True, batch=1),
    "tp_sp_4": Layout(tp=4, sequence_parallel=True),
    "tp_sp_whole_blocks": Layout(tp=2, sequence_parallel=True, batch=3, sequence=64),
    "tp_plain_styles": Layout(tp=2, sequence_parallel=True, how="plain"),
    "fsdp_tp": Layout(shard=2, tp=2),
    "fsdp_tp_sp_uneven": Layout(shard=2, tp=2, sequence_parallel=True, width=131, hidden=261),
    "fsdp_tp_sp_by_flag": Layout(shard=2, tp=2, sequence_parallel=True, how="flag", hidden=256),
    "fsdp_tp_sp_whole_blocks": Layout(
        shard=2, tp=2, sequence_parallel=True, hidden=200, sequence=32
    ),
}


class Pair(nn.Module):
    """A column-parallel layer behind a prepared input, and a row-parallel layer beside it."""

    def __init__(self, width, hidden):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(width, hidden))
        self.second = nn.Linear(hidden, width)

    def forward(self, x, h):
        return self.first(x), self.second(h)


def distribute(model, layout):
    mesh = ranks.mesh(replicate=layout.replicate, shard=layout.shard, tp=layout.tp)
    tokens = Shard(1) if layout.sequence_parallel else Replicate()
    if layout.tp > 1:
        prepare, colwise, rowwise = (
            (PrepareModuleInput, ColwiseParallel, RowwiseParallel)
            if layout.how == "plain"
            else (PrepareFloat8ModuleInput, Float8ColwiseParallel, Float8RowwiseParallel)
        )
        plan = {
            "first": prepare(input_layouts=tokens, desired_input_layouts=Replicate()),
            "first.0": colwise(use_local_output=False),
            "second": rowwise(output_layouts=tokens, use_local_output=False),
        }
        parallelize_module(model, mesh["tp"], plan)
    if layout.how == "ddp":
        return nn.parallel.DistributedDataParallel(model), mesh, tokens
    if layout.shard > 1 or layout.tp == 1:
        shard = fully_shard if layout.how in ("flag", "plain") else fully_shard_float8
        options = {"mesh": mesh["replicate", "shard"] if layout.replicate > 1 else mesh["shard"]}
        if layout.how == "columns":
            options["shard_placement_fn"] = lambda parameter: Shard(parameter.ndim - 1)
        shard(model.first, **options)
        shard(model, **options, reshard_after_forward=True)
    return model, mesh, tokens


def batch(layout, step, index):
    """x, h and the two gradients of one data-parallel rank. The last shard holds the outliers."""
    generator = torch.Generator().manual_seed(100 * step + index)
    widths = (layout.width, layout.hidden, layout.hidden, layout.width)
    tensors = [torch.randn(layout.batch, layout.sequence, n, generator=generator) for n in widths]
    for tensor in tensors:
        tensor[-1, -1, -1] = 40.0 * (1 + index) * (1 + step % 2)
    return tensors


def run(model, tensors):
    x, h = (tensor.requires_grad_() for tensor in tensors[:2])
    with matmuls() as seen:
        outputs = model(x, h)
        torch.autograd.backward(outputs, tensors[2:])
    return seen, [full(tensor.detach()) for tensor in (*outputs, x.grad, h.grad)]


def compare_operands(seen, expected, layout, tp_rank, gathered_gradient):
    assert len(seen) == len(expected) >= 4
    for index, (operands, wanted) in enumerate(zip(seen, expected, strict=True)):
        for side, (q, whole) in enumerate(zip(operands, wanted, strict=True)):

            def mine(tensor, q=q):
                for dim in (0, 1):
                    if tensor.shape[dim] != q.shape[dim]:
                        chunk = -(-tensor.shape[dim] // layout.tp)
                        start = min(chunk * tp_rank, tensor.shape[dim])
                        tensor = tensor.narrow(dim, start, q.shape[dim])
                return tensor

            if (index, side) == gathered_gradient:
                # Requantized after its gather, so equal in value, but for elements that are
                # subnormal in the cast that was gathered or in either copy.
                scales = (elementwise(seen[2][0])[1].t(), elementwise(q)[1], elementwise(whole)[1])
                error = (kernels.dequantize(q) - kernels.dequantize(whole)).abs()
                largest = torch.stack(scales).amax(0)
                assert (error <= largest * 2.0**-9).all()
                assert not error[kernels.dequantize(whole).abs() > largest * 2.0**-6].any()
                continue
            assert q.dtype == whole.dtype
            assert_identical(elementwise(q), tuple(map(mine, elementwise(whole))))


def check(layout, recipe):
    config = load_recipe(recipe)
    config = dataclasses.replace(config, enable_fsdp_float8_all_gather=layout.how == "flag")
    plain = Pair(layout.width, layout.hidden)
    single = convert_to_float8_training(copy.deepcopy(plain), config=config)
    group = dist.group.WORLD if layout.how == "ddp" else None
    converted = convert_to_float8_training(plain, config=config, data_parallel_group=group)
    model, mesh, tokens = distribute(converted, layout)
    replicas = layout.replicate * layout.shard
    own, tp_rank = divmod(dist.get_rank(), layout.tp)
    casts = config._casts
    requantized = (
        layout.sequence_parallel
        and layout.how != "plain"
        and casts.grad_output_for_grad_weight is not None
        and config.requantize_for_backward
    )
    requantized = (
        requantized and casts.grad_output_for_grad_weight.format != casts.grad_output.format
    )

    for step in range(3):
        for reference, parameter in zip(single.parameters(), model.parameters(), strict=True):
            with torch.no_grad():
                reference.copy_(torch.randn_like(reference) * 3**step)
                reference.view(-1)[-1] = 50.0 * 3**step
                parameter.copy_(like(parameter, reference))
            reference.grad = parameter.grad = None
        expected = [run(single, batch(layout, step, index)) for index in range(replicas)][own]
        tensors = batch(layout, step, own)
        if layout.tp > 1:
            placements = (tokens, Shard(2), Shard(2), tokens)
            tensors = [
                distribute_tensor(tensor, mesh["tp"], [placement], src_data_rank=None)
                for tensor, placement in zip(tensors, placements, strict=True)
            ]
        seen, results = run(model, tensors)

        compare_operands(seen, expected[0], layout, tp_rank, (3, 0) if requantized else None)
        for actual, wanted in zip(results, expected[1], strict=True):
            assert_same_but_for_summation(actual, wanted)
        for (name, reference), parameter in zip(
            single.named_parameters(), model.parameters(), strict=True
        ):
            wanted = reference.grad / replicas
            if requantized and name == "second.weight":
                wanted = wanted + effect_of_underflow(seen[3], expected[0][3])
            assert_same_but_for_summation(full(parameter.grad), wanted)
        sync_float8_amax_and_scale_history(single)
        sync_float8_amax_and_scale_history(model)


def effect_of_underflow(operands, one_device):
    """What the elements that `compare_operands` lets differ add to the mean weight gradient."""
    difference = kernels.dequantize(operands[0]) - kernels.dequantize(one_device[0])
    effect = difference @ kernels.dequantize(one_device[1]).t()
    dist.all_reduce(effect)
    return effect / dist.get_world_size()


def like(parameter, value):
    """This rank's part of `value`, cut as tensor parallelism and then FSDP cut it."""
    if not hasattr(parameter, "placements"):
        return value
    mesh = parameter.device_mesh
    for axis, placement in reversed(list(enumerate(parameter.placements))):
        if not placement.is_replicate():
            size = value.shape[placement.dim]
            chunk = -(-size // mesh.size(axis))
            start = min(chunk * mesh.get_local_rank(axis), size)
            value = value.narrow(placement.dim, start, min(chunk, size - start))
    result = torch.empty_like(parameter)
    result.to_local().copy_(value)
    return result


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sample
def test_equals_one_device(name, recipe):
    layout = LAYOUTS[name]
    ranks.run(layout.replicate * layout.shard * layout.tp, check, layout, recipe)


@pytest.mark.parametrize("recipe", sampled(RECIPES, "delayed", "rowwise", "blockwise"))
def test_every_recipe_under_the_hardest_layout(recipe):
    ranks.run(4, check, LAYOUTS["fsdp_tp_sp_uneven"], recipe)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("name", ["tp_sp", "fsdp_by_flag"])
@pytest.mark.sample
def test_the_comparison_fails_without_the_amax_all_reduce(name, recipe):
    def without_all_reduce():
        skip = mock.patch.object(dynamic, "start_all_reduce_amax", lambda amaxes, _: lambda: amaxes)
        with skip, pytest.raises(AssertionError, match="Tensor-likes are not"):
            check(LAYOUTS[name], recipe)

    ranks.run(2, without_all_reduce)
