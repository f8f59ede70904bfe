"""Whatever nn.Linear allows, Float8Linear allows."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fp8dist import (
    CastConfig,
    Float8Linear,
    Float8LinearConfig,
    ScalingType,
    kernels,
    sync_float8_amax_and_scale_history,
    to_float8,
)
from fp8dist.config.casts import FLOAT8_DTYPES
from tests.helpers import (
    ALL_FLOAT8,
    EIGHT_BITS,
    GRANULARITIES,
    RECIPES,
    SwiGLU,
    assert_identical,
    converted,
    live_float8_bytes,
    matmuls,
    mlp,
    relative_error,
    saved_for_backward,
    step,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.mark.parametrize("recipe", EIGHT_BITS)
@pytest.mark.parametrize("shape", [(150,), (70, 150), (2, 35, 150), (2, 5, 7, 150)])
def test_results_are_float8_close_to_nn_linear(recipe, shape):
    plain, x = nn.Linear(150, 140), torch.randn(shape)
    with matmuls() as seen:
        actual = step(converted(plain, recipe), x)
    expected = step(plain, x)
    assert len(seen) == (3 if recipe in ALL_FLOAT8 else 2)
    assert all(0.01 < relative_error(*pair) < 0.08 for pair in zip(actual[:2], expected))  # noqa: B905
    assert relative_error(actual[2], expected[2]) < 0.08
    torch.testing.assert_close(actual[3], expected[3])


@every_recipe
def test_strides_do_not_matter(recipe):
    layer = converted(nn.Linear(16, 8), recipe)
    views = [torch.randn(16, 3, 5).permute(2, 1, 0), torch.randn(16).expand(5, 3, 16)]
    for x in (*views, torch.randn(5, 3, 32)[..., ::2]):
        grad = torch.ones(()).expand(5, 3, 8)
        assert_identical(step(layer, x, grad), step(layer, x.contiguous(), grad.contiguous()))


@every_recipe
@pytest.mark.parametrize("shape", [(0, 32), (3, 0, 32)])
def test_no_tokens(recipe, shape):
    y, dx, dw, db = step(converted(nn.Linear(32, 8), recipe), torch.randn(shape))
    assert (y.shape, dx.shape) == ((*shape[:-1], 8), shape)
    assert_identical([dw, db], [torch.zeros(8, 32), torch.zeros(8)])


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_shapes_pass_the_checks_of_the_native_matmul(recipe, dtype):
    model = converted(mlp(30, 50, 7), recipe).to("meta", dtype)
    with torch.profiler.profile() as profile:
        model(torch.empty(5, 30, device="meta", dtype=dtype, requires_grad=True)).sum().backward()
    native = [event for event in profile.events() if event.name.startswith("aten::_scaled_mm")]
    assert len(native) >= (4 if recipe == "rowwise_with_gw_hp" else 6)
    assert model[0].weight.grad.shape == (50, 30)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_zeros_give_zeros(recipe, dtype):
    layer = converted(nn.Linear(160, 8, bias=False, dtype=dtype), recipe)
    x = torch.randn(4, 160, dtype=dtype)
    x[1], x[2, :128] = 0, 0
    y, *grads = step(layer, x)
    assert y.dtype == dtype
    assert not y[1].any()
    assert all(tensor.isfinite().all() for tensor in (y, *grads))
    layer.weight.data.zero_()
    assert not any(t.any() for t in step(layer, x * 0, torch.zeros(4, 8, dtype=dtype)))


@every_recipe
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_a_non_finite_value_shows_and_leaves_no_trace(recipe, poison, where):
    layer, x, grad = converted(nn.Linear(16, 8), recipe), torch.randn(4, 16), torch.randn(4, 8)
    healthy = step(layer, x, grad)
    sync_float8_amax_and_scale_history(layer)
    victim = {"input": x, "weight": layer.weight.data, "gradient": grad}[where]
    value, victim[1, 2] = victim[1, 2].item(), poison
    y, dx, dw, _ = step(layer, x, grad)
    reached = {"input": (y, dw), "weight": (y, dx), "gradient": (dx, dw)}[where]
    assert not any(tensor.isfinite().all() for tensor in reached)
    victim[1, 2] = value
    sync_float8_amax_and_scale_history(layer)
    assert_identical(step(layer, x, grad), healthy)


@every_recipe
def test_no_grad_and_inference_mode_give_the_training_result(recipe):
    model, x = converted(SwiGLU(), recipe), torch.randn(2, 5, 32)
    with torch.inference_mode():
        inferred = model(x.clone())
    with torch.no_grad():
        assert_identical(model(x), inferred)
    assert_identical(step(model, x)[0], inferred)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sets_the_output_dtype_and_casts_from_the_master_weight(recipe, dtype):
    layer, x = converted(nn.Linear(32, 16, bias=False), recipe), torch.randn(8, 32)
    expected, grad = step(layer, x, torch.ones(8, 16)), torch.ones(8, 16, dtype=dtype)
    for inside in (False, True):
        layer.zero_grad()
        with torch.autocast("cpu", dtype):
            y = layer(x)
        with torch.autocast("cpu", dtype, enabled=inside):
            y.backward(grad)
        assert_identical(y, expected[0].to(dtype))
        assert layer.weight.grad.dtype == torch.float32
        assert relative_error(layer.weight.grad, expected[2]) < 0.01


def test_mistakes_raise_as_they_do_for_nn_linear():
    layer = Float8Linear(8, 4)
    with pytest.raises(RuntimeError, match="last dim must be 8"):
        layer(torch.randn(2, 7))
    with pytest.raises(RuntimeError, match="same floating-point dtype"):
        layer(torch.randn(2, 8).bfloat16())


@every_recipe
@pytest.mark.parametrize("shape", [(4, 8), (2, 2, 8)])
def test_the_output_behaves_in_autograd(recipe, shape):
    layer, x = converted(nn.Linear(8, 7), recipe), torch.randn(shape, requires_grad=True)
    y = layer(x)
    assert y._base is None
    loss = y.relu_().square().sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_identical(first, torch.autograd.grad(layer(x).relu().square().sum(), x))
    assert_identical(first, torch.autograd.grad(loss, x, retain_graph=True))
    with pytest.raises(RuntimeError, match="Double backward"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("recipe", ALL_FLOAT8)
def test_gradients_that_nobody_needs_are_skipped(recipe):
    layer = converted(nn.Linear(8, 8), recipe)
    for needs_dx, needs_dw in itertools.product([False, True], repeat=2):
        layer.weight.requires_grad_(needs_dw)
        with matmuls() as seen:
            layer(torch.randn(4, 8, requires_grad=needs_dx)).sum().backward()
        assert len(seen) == 1 + needs_dx + needs_dw


@every_recipe
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing_changes_nothing(recipe, kind):
    def policy(context, op, *args, **kwargs):
        saved = op in (torch.ops.aten.amax.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.outside, self.inside, self.options = nn.Linear(32, 32), SwiGLU(), None

        def forward(self, x):
            y = self.outside(x)  # the same input, on both sides of the boundary
            return y + (
                checkpoint(self.inside, x, **self.options) if self.options else self.inside(x)
            )

    plain = converted(Model(), recipe)
    model = copy.deepcopy(plain)
    model.options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        model.options["context_fn"] = lambda: create_selective_checkpoint_contexts(policy)
    for index in range(3):
        x = torch.randn(2, 5, 32) * 2**index
        assert_identical(step(model, x), step(plain, x))
        sync_float8_amax_and_scale_history(model)
        sync_float8_amax_and_scale_history(plain)
        assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("recipe", ALL_FLOAT8)
def test_backward_keeps_the_input_as_float8(recipe):
    layer, x = converted(nn.Linear(256, 8), recipe), torch.randn(1024, 256)
    with saved_for_backward() as saved:
        layer(x)
    assert x.numel() <= sum(saved.values()) <= 1.1 * x.numel()


def casts_of(shape):
    """Counts the calls that quantize a matrix of this shape."""
    calls, real = [], kernels.quantize

    def record(x, *args):
        calls.extend([x] if getattr(x, "data", x).shape == shape else [])
        return real(x, *args)

    return calls, mock.patch.object(kernels, "quantize", record)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_a_shared_input_is_cast_once_and_only_while_it_is_unchanged(recipe):
    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x, write=False):
            return self.a(x), self.b(x.mul_(2) if write else x)

    model, x = converted(Siblings(), recipe), torch.randn(5, 8)
    calls, counting = casts_of((5, 8))
    with counting:
        assert_identical(model(x), (model.a(x), model.b(x)))
    assert len(calls) == 1 + 2
    calls.clear()
    with counting:
        sum(model(x)).sum().backward()
    assert len(calls) == (1 if recipe == "tensorwise" else 2)  # and requantized once
    assert_identical(model(x.clone(), write=True)[1], model.b(2 * x))
    with torch.inference_mode():
        assert_identical(model(x.clone(), write=True)[1], model.b(2 * x))
    x.data.mul_(3)  # unseen by autograd, but between two forwards
    assert_identical(model(x)[0], model.a(x.clone()))


@every_recipe
def test_keeping_recasting_and_reusing_the_weight_give_the_same_results(recipe):
    plain, x = nn.Linear(64, 48), torch.randn(2, 64, requires_grad=True)
    options = [{}, {"force_recompute_fp8_weight_in_bwd": True}, {"reuse_weight_cast": True}]
    keep, recast, reuse = layers = [converted(plain, recipe, **option) for option in options]
    for _ in range(2):
        results = [step(layer, x) for layer in (*layers, reuse)]
        assert_identical(results[1:], results[:1] * 3)
        torch.optim.AdamW([p for layer in layers for p in layer.parameters()], fused=True).step()
    with torch.no_grad():
        step_before = reuse(x)
        reuse.weight.mul_(2)
        assert relative_error(reuse(x) - reuse.bias, 2 * (step_before - reuse.bias)) < 1e-5

    step(reuse, x)
    calls, counting = casts_of((48, 64))
    with counting:
        step(reuse, x)
    assert not calls
    for layer, copies in ((keep, 1), (recast, 0)):
        with saved_for_backward() as saved:
            y = layer(x)
        saved.pop(layer.weight.data_ptr(), None)
        size = layer.weight.numel() // (2 if recipe == "nvfp4" else 1)
        assert sum(saved.values()) // size == copies
        del y


def test_nothing_outlives_backward():
    model = converted(SwiGLU(), "rowwise")
    before = live_float8_bytes()
    step(model, torch.randn(4, 32))
    assert live_float8_bytes() == before


@pytest.mark.parametrize("dtype", FLOAT8_DTYPES.values(), ids=str)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_dtype_and_granularity_for_each_operand(dtype, granularity):
    special, x = CastConfig(scaling_granularity=granularity, target_dtype=dtype), torch.randn(9, 40)
    plain, usual = nn.Linear(40, 24), CastConfig(target_dtype=torch.float8_e4m3fn)
    operands = Float8LinearConfig()._casts._fields
    for index, operand in enumerate(operands):
        casts = {f"cast_config_{name}": special if name == operand else usual for name in operands}
        with matmuls() as seen:
            actual = step(converted(plain, Float8LinearConfig(**casts)), x)
        dtypes = [q.data.dtype for pair in seen for q in pair]
        assert dtypes == [dtype if at == index else usual.target_dtype for at in range(6)]
        assert max(map(relative_error, actual, step(plain, x))) < 0.1


def test_static_scaling_clips_and_a_disabled_matmul_is_exact():
    static, off = CastConfig(ScalingType.STATIC, static_scale=448), CastConfig(ScalingType.DISABLED)
    config = Float8LinearConfig(
        cast_config_input=static,
        cast_config_weight_for_grad_input=off,
        cast_config_grad_output=off,
        cast_config_grad_output_for_grad_weight=CastConfig(),
    )
    plain, x = nn.Linear(8, 4), torch.randn(6, 8) * 2
    layer = converted(plain, config)
    assert_identical(layer(x), layer(x.clamp(-1, 1)))
    assert_identical(step(layer, x)[1], step(plain, x)[1])
    assert layer(x.index_fill(0, torch.tensor(0), torch.inf))[0].isnan().all()


@pytest.mark.parametrize("recipe", EIGHT_BITS)
@pytest.mark.filterwarnings("ignore:A float8 layer's input arrives")
def test_an_input_that_is_float8_already(recipe):
    plain, x = nn.Linear(32, 8), torch.randn(2, 3, 32)
    actual = step(nn.Sequential(Cast(), converted(plain, recipe)), x)
    assert max(map(relative_error, actual, step(plain, x))) < 0.1


class Cast(nn.Module):
    def forward(self, x):
        return to_float8(x)


def test_the_repr_shows_the_recipe_and_its_dtypes():
    assert repr(Float8Linear(4, 2, bias=False)) == (
        "Float8Linear(in_features=4, out_features=2, bias=False, recipe=tensorwise("
        "input=dyn_ten_e4m3, weight=dyn_ten_e4m3, grad_output=dyn_ten_e5m2))"
    )
    assert "weight=dyn_axs_e4m3/dyn_ten_e4m3" in repr(Float8Linear(4, 2, config=RECIPES[3]))


@every_recipe
def test_a_step_never_reads_from_the_device(recipe):
    model, x = converted(SwiGLU(), recipe), torch.randn(4, 32)
    reads, tolist = [], torch.Tensor.tolist

    def note(tensor):
        reads.append(tensor)
        return tolist(tensor)

    for _ in range(2):  # delayed scaling looks once, to learn that its histories have begun
        reads.clear()
        with mock.patch.object(torch.Tensor, "tolist", note), torch.profiler.profile() as profile:
            step(model, x)
            sync_float8_amax_and_scale_history(model)
    assert not reads
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}


def test_a_reused_cast_belongs_to_one_tensor():
    layer, x = (
        converted(nn.Linear(8, 8, False), "rowwise", reuse_weight_cast=True),
        torch.randn(2, 8),
    )
    with torch.no_grad():
        y = layer(x)
        for factor in (2, 4, 8, 16, 32):
            weights = {"weight": layer.weight * factor}
            assert_identical(torch.func.functional_call(layer, weights, x), y * factor)
            del weights
