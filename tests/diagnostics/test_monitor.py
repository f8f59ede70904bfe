import contextlib
import functools
import json
import math
from dataclasses import astuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fp8dist import CastConfig, ScalingType, kernels, monitor_numerics
from fp8dist.diagnostics.numerics import NonFinite, from_record, harm
from fp8dist.kernels.cast.nvfp4.reference import rotate
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from tests import ranks
from tests.experts import Experts, expert_step, float8, routed
from tests.helpers import (
    RECIPES,
    SwiGLU,
    Wire,
    assert_identical,
    converted,
    matmuls,
    mlp,
    step,
    tensor_parallel,
)


def monitored(model, x, grad=None, **options):
    with monitor_numerics(model, **options) as found:
        step(model, x, grad)
    return found


def by_key(found):
    return {(cast.layer, cast.operand): cast for cast in found.casts}


def uneven(*shape):
    """Values over so many powers of two that some are flushed."""
    return torch.randn(shape) * 2.0 ** torch.randint(-32, 1, shape[-1:])


def decibels(exact, cast, dim=None):
    signal, noise = (t.double().square().sum(dim) for t in (exact, cast - exact))
    return 10 * (signal / noise).log10()


def assert_same_figures(actual, expected, skip=()):
    assert by_key(actual).keys() == by_key(expected).keys()
    for key, cast in by_key(expected).items():
        if key not in skip:
            figures = astuple(by_key(actual)[key])[3:]
            assert figures == pytest.approx(astuple(cast)[3:], rel=1e-5), (key, figures, cast)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_figures_are_those_of_the_bytes_that_the_matmuls_read(recipe):
    model, x, grad = converted(mlp(160, 48), recipe), uneven(40, 160), uneven(40, 48)
    with matmuls() as operands:
        found = by_key(monitored(model, x, grad))
    sources = [("input", x, operands[0][0]), ("grad_output", grad, operands[1][0])]
    sources.append(("weight", model[0].weight.detach(), operands[0][1]))
    bits, weak_db, rounding_db = (4, 3, 19) if recipe == "nvfp4" else (8, 15, 25)
    if recipe == "nvfp4":
        sources.append(("grad_output_for_grad_weight", rotate(grad).float(), operands[2][0].t()))
        sources.append(("input_for_grad_weight", rotate(x).float(), operands[2][1].t()))
    for operand, exact, q in sources:
        cast, values = found["0", operand], kernels.dequantize(q)
        channels = decibels(exact, values, 1 if operand == "weight" else 0)
        assert cast.amax == exact.abs().max()
        assert cast.flushed == pytest.approx((values == 0).double().mean().item())
        assert cast.clipped == cast.non_finite == 0
        assert cast.snr_db == pytest.approx(decibels(exact, values).item())
        assert cast.worst_channel_snr_db == pytest.approx(channels.min().item())
        assert channels[cast.worst_channel] == pytest.approx(channels.min())
        assert (cast.weak_channels, cast.channels) == ((channels < weak_db).sum(), len(channels))
        assert cast.bits == bits
    # What a ratio over the whole tensor hides.
    assert found["0", "input"].snr_db > rounding_db
    assert found["0", "input"].worst_channel_snr_db == 0


def test_four_bits_are_weak_only_where_they_lose_many_channels():
    model, x = converted(mlp(256, 64), "nvfp4"), torch.randn(64, 256)

    def weak():
        casts = monitored(model, x, torch.randn(64, 64)).casts
        return {cast.operand: cast.weak_channels for cast in casts if harm(cast)}

    assert weak() == {}
    x[:, 0] = 1000  # which flushes the other 15 of its block
    assert weak() == {}
    x[:, ::64] = 1000
    assert weak() == {"input": 4 * 15}


def test_a_stale_or_fixed_scale_shows_as_clipping():
    model, x = converted(mlp(16, 16), "delayed"), torch.ones(4, 16)
    step(model, x)
    torch.optim.SGD(model.parameters(), lr=0).step()
    x[0] = 4
    assert by_key(monitored(model, x))["0", "input"].clipped == 0.25

    fixed = CastConfig(scaling_type=ScalingType.STATIC, static_scale=224.0)
    model = converted(mlp(16, 16), "tensorwise", cast_config_input=fixed)
    assert by_key(monitored(model, x))["0", "input"].clipped == 0.25


def test_backward_has_rows_only_for_casts_of_its_own():
    def operands(recipe):
        return [
            cast.operand for cast in monitored(converted(mlp(8, 8), recipe), torch.ones(8, 8)).casts
        ]

    assert operands("tensorwise") == ["input", "weight", "grad_output"]
    assert operands("rowwise_with_gw_hp")[3:] == ["weight_for_grad_input"]
    assert len(operands("rowwise")) == 6


def test_casts_that_are_shared_or_kept_count_for_each_layer():
    model, x = converted(SwiGLU(), "rowwise", reuse_weight_cast=True), uneven(8, 32)
    first, again = monitored(model, x), monitored(model, x)
    assert first == again
    assert by_key(first)["gate", "input"].snr_db == by_key(first)["up", "input"].snr_db
    assert len(first.casts) == 3 * 6


def test_a_first_layer_reports_its_gradient():
    model = converted(mlp(8, 8), "tensorwise")
    with monitor_numerics(model) as found:
        (3 * model(torch.ones(4, 8))).sum().backward()
    assert by_key(found)["0", "grad_output"].amax == 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_is_the_same_bit_for_bit(recipe):
    start, batches = SwiGLU(), uneven(3, 8, 32)

    def train(enabled):
        model, results = converted(start, recipe), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in batches:
            with monitor_numerics(model, enabled=enabled), torch.autocast("cpu"):
                results += step(model, x)
            optimizer.step()
        return results

    assert_identical(train(True), train(False))


@pytest.mark.parametrize("selective", [False, True])
def test_recomputation_changes_no_figure(selective):
    model, x = converted(SwiGLU(), "rowwise"), uneven(8, 32)
    expected, results = monitored(model, x), step(model, x)
    saved = [torch.ops.aten.mul.Tensor, torch.ops.aten.abs.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved, True)
    options = {"context_fn": contexts} if selective else {}
    model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False, **options)
    with monitor_numerics(model) as found:
        assert_identical(step(model, x), results)
    assert_same_figures(found, expected)


def test_it_runs_no_op_when_off_or_after_its_block(tmp_path):
    model, x = converted(SwiGLU(), "rowwise"), torch.randn(8, 32)

    def ops(context):
        with torch.profiler.profile() as profile, context as found:
            step(model, x)
        return [event.name for event in profile.events()], found

    plain, _ = ops(contextlib.nullcontext())
    assert len(ops(monitor_numerics(model))[0]) > len(plain)
    with pytest.raises(KeyError), monitor_numerics(model):
        raise KeyError
    off, found = ops(monitor_numerics(model, enabled=False))
    assert off == plain
    found.save(tmp_path, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", RECIPES)
@ranks.on_ranks(2)
def test_tensor_parallel_figures_equal_one_devices(recipe):
    block, x, grad = SwiGLU(48, 80), uneven(3, 6, 48), uneven(3, 6, 48)
    alone = _alone()
    expected = monitored(converted(block, recipe), x, grad, group=alone)
    model = tensor_parallel(converted(block, recipe), ranks.mesh())
    found = monitored(model, *(t.chunk(2, 1)[dist.get_rank()] for t in (x, grad)))
    # This one is made from the gathered bytes, and on one device from high precision.
    assert_same_figures(found, expected, skip=[("down", "grad_output_for_grad_weight")])


@pytest.mark.parametrize("recipe", RECIPES)
@ranks.on_ranks(2)
def test_fsdp_figures_equal_one_device_that_runs_the_micro_batches(recipe):
    start, x, grad = mlp(32, 45, 1), uneven(2, 8, 32), torch.randn(2, 8, 1)  # one empty shard
    one = converted(start, recipe)
    with monitor_numerics(one, group=_alone()) as expected:
        for batch in zip(x, grad, strict=True):
            step(one, *batch)
    model = fully_shard_float8(converted(start, recipe), mesh=ranks.mesh(dp=2))
    assert_same_figures(monitored(model, x[dist.get_rank()], grad[dist.get_rank()]), expected)
    with Wire() as off:
        monitored(model, x[0], grad[0], enabled=False)
    with Wire() as plain:
        step(model, x[0], grad[0])
    assert off.calls == plain.calls


@ranks.on_ranks(4)
def test_uneven_shards_on_two_axes_equal_one_device():
    block, x, grad = SwiGLU(45, 70), uneven(2, 3, 6, 45), uneven(2, 3, 6, 45)
    for layer in block.children():  # so that a misplaced row would show as the worst channel
        layer.weight.data[-3] *= 1e-6
    one = converted(block, "blockwise")
    with monitor_numerics(one, group=_alone()) as expected:
        for batch in zip(x, grad, strict=True):
            step(one, *batch)
    mesh = ranks.mesh(dp=2, tp=2)
    model = tensor_parallel(converted(block, "blockwise"), mesh["tp"])
    fully_shard_float8(model, mesh=mesh["dp"])
    dp, tp = mesh.get_coordinate()
    found = monitored(model, *(t[dp].chunk(2, 1)[tp] for t in (x, grad)))
    assert_same_figures(found, expected, skip=[("down", "grad_output_for_grad_weight")])
    assert by_key(found)["up", "weight"].worst_channel == 67


@functools.cache
def _alone():
    return dist.new_subgroups(1)[0]


@pytest.mark.parametrize("operand", ["input", "weight", "grad_output"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@ranks.on_ranks(2)
def test_it_names_the_rank_where_a_non_finite_value_began(operand, value):
    # A shared amax takes the NaN to rank 0 within the very same cast.
    model = tensor_parallel(converted(SwiGLU(), "tensorwise"), ranks.mesh())
    x, grad = torch.randn(2, 2, 4, 32)
    assert monitored(model, x, grad).first_non_finite is None
    if dist.get_rank() == 1:
        weight = model.up.weight.to_local().detach()
        {"input": x, "weight": weight, "grad_output": grad}[operand].view(-1)[5] = value
    layer = {"input": "gate", "weight": "up", "grad_output": "down"}[operand]
    found = monitored(model, x, grad)
    assert found.first_non_finite == NonFinite(layer, operand, 1)
    assert f"{operand} of {layer}, on rank 1" in str(found)


@pytest.mark.parametrize(
    ("tensor", "first"), [(0, NonFinite("0", "input", 0)), (1, NonFinite("1", "grad_output", 1))]
)
@ranks.on_ranks(2)
def test_pipeline_stages_are_joined_in_the_order_of_their_data(tensor, first):
    rank = dist.get_rank()
    stage = converted(nn.ModuleDict({str(rank): nn.Linear(8, 8)}), "tensorwise")
    tensors = torch.ones(2, 4, 8)
    tensors[tensor, 0, 0] = math.nan  # as a stage would pass it to the other
    with monitor_numerics(stage) as found:
        step(stage[str(rank)], *tensors)
    assert [cast.layer for cast in found.casts] == ["0"] * 3 + ["1"] * 3
    assert found.first_non_finite == first

    width = 8 + rank
    with pytest.raises(ValueError, match="different layers under the name '0'"):
        monitored(converted(mlp(width, 8), "tensorwise"), torch.ones(4, width))


def test_a_saved_step_is_strict_json_and_loses_nothing(tmp_path):
    model, x = converted(mlp(8, 8, 8), "rowwise"), torch.randn(4, 8)
    x[0, 0] = math.inf
    found = monitored(model, x)
    found.save(tmp_path / "run", 7)
    record = json.loads((tmp_path / "run/numerics.jsonl").read_text(), parse_constant=pytest.fail)
    assert record["step"] == 7
    assert repr(from_record(record)) == repr((found.casts, found.first_non_finite))


def test_it_says_that_it_cannot_see_into_compiled_code():
    x, compile = torch.randn(4, 8), functools.partial(torch.compile, backend="eager")
    wrapped, in_place, method = (converted(mlp(8, 8, 8), "tensorwise") for _ in range(3))
    in_place[2].compile(backend="eager")
    method[2].forward = compile(method[2].forward)
    for model, name in ((compile(wrapped), "The model"), (in_place, "2"), (method, "2")):
        with pytest.raises(ValueError, match=f"^{name} is compiled.*without torch.compile"):
            monitored(model, x)
    function = compile(lambda x: wrapped[0](x), fullgraph=True)
    with pytest.raises(ValueError, match="saw no float8 layer run"), monitor_numerics(wrapped):
        function(x)
    with pytest.warns(UserWarning, match="such as 2, did not run"), monitor_numerics(wrapped):
        wrapped[0](x)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="Call convert_to_float8_training first"):
        monitored(mlp(8, 8), torch.ones(4, 8))
    model = converted(mlp(8, 8), "tensorwise")
    with pytest.raises(ValueError, match="monitored already"), monitor_numerics(model):
        monitored(model, torch.ones(4, 8))


def monitored_experts(module, batch):
    with monitor_numerics(module) as found:
        expert_step(module, *batch)
    return found


@pytest.mark.sample
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_show_a_lost_row_and_count_no_padding(recipe, transposed):
    module = float8(Experts(transposed=transposed), recipe)
    (module.down_proj.data.mT if transposed else module.down_proj.data)[:, 3] *= 1e-12
    x, choices, weights, grad = routed(50)
    casts = by_key(monitored_experts(module, (x, choices, weights, grad)))
    down = casts["[down_proj]", "weight"]
    assert down.channels == x.shape[1]
    assert down.amax == module.down_proj.abs().max()
    if recipe in (
        "tensorwise",
        "delayed",
        "blockwise",
        "nvfp4",
    ):  # the others scale each row by itself
        assert (down.worst_channel, down.weak_channels) == (3, 1)
    assert casts["[gate_up_proj]", "input"].weak_channels == 0

    x[0, 0] = torch.inf
    found = monitored_experts(module, (x, choices, weights, grad))
    assert by_key(found)["[gate_up_proj]", "input"].non_finite == pytest.approx(1 / x.numel())
    assert found.first_non_finite == NonFinite("[gate_up_proj]", "input", 0)


def divided_experts_equal_one_device():
    single, divided = (float8(plain, "tensorwise") for plain in [Experts()] * 2)
    mesh, batch = ranks.mesh(shard=2, ep=2), routed(40)
    parallelize_module(divided, mesh["ep"], Float8ExpertParallel())
    fully_shard_float8(divided, mesh=mesh["shard"])
    own = [part.chunk(2)[dist.get_rank() % 2] for part in batch]
    assert_same_figures(monitored_experts(divided, own), monitored_experts(single, batch))


def test_divided_experts_have_the_figures_of_one_device():
    ranks.run(4, divided_experts_equal_one_device)
