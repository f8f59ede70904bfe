"""Fused norms and gated activations in one process."""

import contextlib
import copy
import io
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils import checkpoint

import fp8dist
from fp8dist import Float8Tensor, conversion_report, convert_to_float8_training, kernels
from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.config import recipe_names
from fp8dist.kernels import backend
from fp8dist.layers import readers
from fp8dist.layers.producers import Ahead
from tests import architectures
from tests.fusable import (
    MLP,
    Block,
    assert_near,
    exact_recipe,
    fused,
    gradients,
    kept_bytes,
    saved_bytes,
    snr,
)
from tests.kernels.interpreter import on_triton


def notes(model):
    return dict(conversion_report(model).producers)


def without_casts():
    """The producers write plain values, and the layers cast them."""
    return mock.patch.object(readers, "_ahead", return_value=Ahead())


def train(model, x, steps=2):
    """The output and gradients of the last step. Delayed scaling has a history by then."""
    for _ in range(steps):
        results = gradients(model, x)
        torch.optim.SGD(model.parameters(), lr=0).step()
    return results


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("recipe", recipe_names())
@pytest.mark.parametrize("joined", [False, True])
def test_forward_is_the_unfused_models_and_the_casts_are_the_layers_own(recipe, joined):
    plain, x = Block(joined=joined), torch.randn(2, 70, 64)
    got = train(fused(plain, recipe), x)
    with without_casts():
        assert_equal(got, train(fused(plain, recipe), x))
    wanted = train(convert_to_float8_training(copy.deepcopy(plain), config=recipe), x)
    assert snr(got["y"], wanted["y"]) > 50  # an ulp of the norm moves a few float8 values
    if recipe != "nvfp4":
        assert_near(got, wanted, decibels=17)
        return
    # Another gradient draws other noise, so the two can only be equally far from the truth.
    exact = train(plain, x)
    assert all(snr(got[key], exact[key]) > snr(wanted[key], exact[key]) - 1.5 for key in exact)


def test_gradients_lose_only_the_rounding_of_what_is_kept():
    plain, x = Block(), torch.randn(2, 70, 64)
    assert_near(gradients(fused(plain, exact_recipe()), x), gradients(plain, x), decibels=25)


@pytest.mark.parametrize(
    ("recipe", "spared"),
    [
        ("blockwise", {"cast": 3 + 4}),
        ("rowwise", {"cast": 3 + 4, "amax": 2}),
        ("tensorwise", {"cast": 4, "amax": 2 * 4}),
    ],
)
def test_layers_do_not_repeat_what_a_producer_has_done(recipe, spared):
    def work():
        model, done = fused(Block(), recipe), Counter()

        def count(x, targets, start):
            done.update(cast=len(targets), amax=sum(t.amax is None for t in targets))
            return quantize(x, targets, start)

        with mock.patch.object(kernels, "quantize", count):
            gradients(model, torch.randn(8, 64))
        assert not model._float8.forward.casts._ahead
        return done

    quantize = kernels.quantize
    with without_casts():
        before = work()
    saved = before - work()
    assert {"cast": saved["cast"], "amax": saved["amax"] - saved["cast"]} == {
        "cast": 0,
        "amax": 0,
        **spared,
    }


@on_triton
@pytest.mark.parametrize(
    "recipe", ["blockwise", pytest.param("rowwise", marks=pytest.mark.exhaustive)]
)
def test_the_kernels_give_the_references_block(device, recipe):
    plain, x = Block(hidden=128).to(device), torch.randn(2, 8, 64, device=device)
    got = gradients(fused(plain, recipe), x)
    with mock.patch.object(backend, "uses_triton", return_value=False):
        assert_near(got, gradients(fused(plain, recipe), x), decibels=30)


@pytest.mark.parametrize(
    ("family", "casts_ahead", "gate"),
    [
        ("llama", ["input_layernorm", "post_attention_layernorm"], "mlp: fused: silu"),
        ("phi3", ["input_layernorm", "post_attention_layernorm"], "mlp: fused: silu"),
        ("gemma2", ["input_layernorm", "pre_feedforward_layernorm"], "mlp: fused: gelu_tanh"),
        ("olmo2", [], "mlp: fused: silu"),
        ("qwen3_moe", ["input_layernorm"], "mlp.experts: fused: silu"),
        ("gpt_oss", ["input_layernorm"], "mlp.experts: not fused: it does not compute"),
    ],
)
def test_transformers_families(family, casts_ahead, gate):
    with mock.patch.dict(
        architectures.FAMILIES, gemma2=architectures.TEXT, olmo2=architectures.TEXT
    ):
        plain = architectures.tiny(family)
    model, ids = fused(plain, "mxfp8"), torch.randint(256, (2, 24))
    found = {name.removeprefix("model.layers.0."): note for name, note in notes(model).items()}
    assert found.pop("model.norm") == "fused: keeps its input as it is"
    assert all(note.startswith("fused") for name, note in found.items() if "norm" in name)
    assert [name for name, note in found.items() if "casts for" in note] == casts_ahead
    assert any(f"{name}: {note}".startswith(gate) for name, note in found.items())
    convert_to_float8_training(plain, config="mxfp8", experts=True)
    got, wanted = gradients(model, ids), gradients(plain, ids)
    assert snr(got["y"], wanted["y"]) > 50
    assert_near(got, wanted, decibels=14)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_experts_get_their_own_casts_and_keep_less(recipe):
    plain = architectures.tiny("mixtral", intermediate_size=128, num_local_experts=3)
    ids = torch.randint(256, (2, 24))
    got = gradients(fused(plain, recipe), ids)
    with without_casts():
        assert_equal(got, gradients(fused(plain, recipe), ids))
    kept = kept_bytes(fused(plain, recipe), ids)
    assert kept < 0.6 * kept_bytes(
        convert_to_float8_training(plain, config=recipe, experts=True), ids
    )


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(64)), 1e-6, formula

    def forward(self, x):
        return self.formula(self, x)


def rms(x, eps=1e-6):
    return F.rms_norm(x, (64,), eps=eps)


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(64, bias=False),
        Norm(lambda m, x: rms(x) * (m.weight + 0.5)),
        Norm(lambda m, x: rms(x, 1e-5) * m.weight),
        Norm(lambda m, x: x / (x.square().mean(-1, True).sqrt() + m.eps) * m.weight),
        Norm(lambda m, x: x * (x.detach().square().mean(-1, True) + m.eps).rsqrt() * m.weight),
        Norm(lambda m, x: F.dropout(rms(x) * m.weight, 0.1, m.training)),
        Norm(lambda m, x: (rms(x) * m.weight).float()),
        Norm(lambda m, x: rms(x.cuda()) * m.weight),
    ],
)
def test_a_norm_that_computes_something_else_stays(norm):
    plain = Block().eval()
    plain.norm = norm
    model = fused(plain)
    assert type(model.norm) is type(norm)
    assert notes(model)["norm"].startswith("not fused: it")


@pytest.mark.parametrize(
    ("formula", "outcome"),
    [
        (lambda m, x: m.down(F.gelu(m.up(x)) * m.gate(x)), "fused: gelu of"),
        (lambda m, x: m.down(F.relu(m.gate(x)) * m.up(x)), "not fused: it does not compute"),
        (lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x).clamp(max=100)), "not fused: it does"),
        (lambda m, x: m.down(F.silu(m.gate(x)).detach() * m.up(x)), "not fused: it"),
        (lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)) * 0.5, "not fused: it changes"),
        (lambda m, x: m.down(F.silu(m.gate(2 * x)) * m.up(x)), "not fused: it changes"),
        (lambda m, x: m.down(F.silu(m.gate(x.mul_(2))) * m.up(x)), "not fused: it"),
        (lambda m, x: F.dropout(MLP.forward(m, x), 0.1, m.training), "not fused: it changes"),
    ],
)
def test_an_mlp_is_fused_for_what_it_computes(formula, outcome):
    plain = Block().eval()
    plain.mlp.__class__ = type("Other", (MLP,), {"forward": formula})
    model = fused(plain)
    assert notes(model)["mlp"].startswith(outcome)
    with torch.no_grad():
        x = torch.randn(9, 64)
        assert snr(model(x), convert_to_float8_training(plain, config="rowwise")(x)) > 50


def test_the_check_needs_no_memory_and_leaves_no_trace():
    with torch.device("meta"):
        model, calls = Block(), []
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_: calls.append(1))
        state = torch.get_rng_state()
        with torch.inference_mode():
            convert_to_float8_training(model, fuse=True)
    assert torch.equal(state, torch.get_rng_state())
    assert not calls
    assert notes(model)["norm"].startswith("fused")
    assert "mlp       not fused: its activation has a hook" in str(conversion_report(model))


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.side = layer, nn.Linear(layer.in_features, layer.out_features)

    def forward(self, x):
        return self.layer(x) + self.side(x)


def adapt(model):
    torch.manual_seed(1)
    model.mlp.gate, model.mlp.down = Adapter(model.mlp.gate), Adapter(model.mlp.down)


def read_gradient(layer, args, y):
    y.register_hook(lambda grad: grad * 2)


def write_unseen(tensor):
    tensor.data.mul_(3)


def write_gradient(layer, args, y):
    y.register_hook(write_unseen)


def read_gradient_once(model):
    def hook(*args):
        handle.remove()
        read_gradient(*args)

    handle = model.mlp.up.register_forward_hook(hook)


def write_input(layer, args):
    write_unseen(args[0])


CHANGES = {
    "a hook that removes itself": read_gradient_once,
    "an unseen write": lambda m: m.norm.register_forward_hook(lambda _, a, y: write_unseen(y)),
    "one to a reader's input": lambda m: m.q.register_forward_pre_hook(write_input),
    "one on the way there": lambda m: m.mlp.register_forward_pre_hook(write_input),
    "one to the activation": lambda m: m.mlp.down.register_forward_pre_hook(write_input),
    "one to a gradient": lambda m: m.mlp.up.register_forward_hook(write_gradient),
    "a new forward": lambda m: setattr(m.mlp.act, "forward", torch.tanh),
    "adapters": adapt,
    "a reader of the input": lambda m: m.mlp.down.register_forward_pre_hook(lambda _, a: a[0] + 1),
    "a reader of the gradient": lambda m: m.mlp.up.register_forward_hook(read_gradient),
    "a write": lambda m: m.norm.register_forward_hook(lambda _, a, y: y.mul_(3)),
    "a write and an alias": lambda m: m.norm.register_forward_hook(lambda _, a, y: y.mul_(3).data),
    "a new activation": lambda m: setattr(m.mlp, "act", nn.Tanh()),
    "a hooked activation": lambda m: m.mlp.act.register_forward_hook(lambda _, a, y: -y),
    "a new eps": lambda m: setattr(m.norm, "eps", 0.5),
    "frozen layers": lambda m: m.mlp.requires_grad_(False),
    "a bias": lambda m: setattr(m.mlp.gate, "bias", nn.Parameter(torch.ones(256))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_code_meets_ordinary_tensors(change):
    plain, x = Block(), torch.randn(40, 64)
    model = fused(plain, "blockwise")
    for each in (model, convert_to_float8_training(plain, config="blockwise")):
        CHANGES[change](each)
    got, wanted = gradients(model, x), gradients(plain, x)
    assert snr(got["y"], wanted["y"]) > 50
    assert_near(got, wanted, decibels=20)


class UpFirst(MLP):
    def forward(self, x):
        return self.down(self.up(x) * self.act(self.gate(x)))


@pytest.mark.parametrize("hooked", ["all modules", "a part of the activation", "gate and up"])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_hooks_get_the_calls_of_the_unfused_module(hooked, is_compiled):
    def outputs(model):
        def hook(module, args, y):
            return y + torch.rand(y.shape) if isinstance(module, nn.SiLU | nn.Linear) else None

        chosen = [model.act[0]] if "part" in hooked else [model.gate, model.up]
        registers = [module.register_forward_hook for module in chosen]
        if hooked == "all modules":
            registers = [nn.modules.module.register_module_forward_hook]
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for register in registers:
                hooks.enter_context(register(hook))
            torch.compiler.reset()
            torch.manual_seed(0)
            call = torch.compile(model.forward, backend="eager", fullgraph=True)
            return (call if is_compiled else model)(torch.randn(8, 64))

    plain = UpFirst(64, 128)
    plain.act = nn.Sequential(nn.SiLU())
    model = fused(plain)
    assert isinstance(model, fp8dist.layers.fused.Fused)
    assert snr(outputs(model), outputs(convert_to_float8_training(plain, config="rowwise"))) > 50


def test_only_what_nobody_else_sees_is_float8_alone():
    model, x, seen = fused(Block(), "blockwise"), torch.randn(8, 64), []
    with mock.patch("fp8dist.layers.producers.wrap", wraps=fp8dist.layers.producers.wrap) as wrap:
        gradients(model, x)
        assert wrap.call_count == 3
        with nn.modules.module.register_module_forward_pre_hook(lambda _, a: seen.extend(a)):
            gradients(model, x)
        with fp8dist.monitor_numerics(model):
            gradients(model, x)
        assert wrap.call_count == 3
    assert not any(isinstance(x, Float8Tensor) for x in seen)
    with torch.autograd.set_detect_anomaly(True):
        gradients(model, x)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "blockwise"])
@pytest.mark.parametrize("kind", ["reentrant", "whole", "selective"])
def test_checkpointing_changes_nothing(recipe, kind):
    plain, x = Block(), torch.randn(20, 64)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.aten.mm.default]
        options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(saved)
    model = fused(plain, recipe)
    model.forward = lambda x: checkpoint.checkpoint(Block.forward, model, x, **options)
    assert_equal(train(model, x), train(fused(plain, recipe), x))


@pytest.mark.parametrize(
    ("recipe", "backend", "dynamic"),
    [
        ("rowwise", "aot_eager_decomp_partition", False),
        pytest.param("blockwise", "aot_eager", True, marks=pytest.mark.exhaustive),
        pytest.param("tensorwise", "inductor", False, marks=pytest.mark.exhaustive),
        pytest.param("mxfp8", "inductor", True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_graph_keeps_the_same_bytes(recipe, backend, dynamic):
    torch.compiler.reset()
    block, x = Block(joined=recipe == "rowwise").bfloat16(), torch.randn(2, 512, 64).bfloat16()
    plain = nn.Sequential(block.norm, block.mlp)
    eager, model = fused(plain, recipe), fused(plain, recipe)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_near(gradients(model, x), gradients(eager, x), decibels=20)
    assert "Compiled" in model(x.requires_grad_()).grad_fn.name()
    assert saved_bytes(model, x) <= 1.01 * saved_bytes(eager, x)  # a graph may keep other scales


def test_modes_dtypes_and_empty_batches():
    plain, x = Block(), torch.randn(3, 64)
    model = fused(plain, "blockwise")
    convert_to_float8_training(plain, config="blockwise")
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            assert model(x).dtype == plain(x).dtype
            assert snr(model(x), plain(x)) > 25
    assert_equal(gradients(model, x[:0]), gradients(plain, x[:0]))
    assert_equal(model.mlp(x=x), model.mlp(x))
    assert_equal(torch.export.export(model, (x,)).module()(x), plain(x))
    assert_equal(model.norm.double()(x.double()), plain.norm.double()(x.double()))
    with pytest.raises(RuntimeError, match="without fuse=True"):
        torch.autograd.grad(model.mlp_norm(x.requires_grad_()).sum(), x, create_graph=True)


def test_copies_and_the_way_back():
    plain, x, file = Block(), torch.randn(9, 64), io.BytesIO()
    model = fused(plain)
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert notes(other) == notes(model)
        assert other.norm._float8.fusion.readers[0] is other.q
        assert_equal(gradients(other, x), gradients(model, x))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert notes(convert_to_float8_training(model, config="mxfp8", fuse=True)) == notes(other)
    fp8dist.convert_from_float8_training(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert not notes(model)
    assert_equal(gradients(model, x), gradients(plain, x))


@pytest.mark.skipif(BEFORE_2_13, reason="its split backward takes no custom function")
@pytest.mark.parametrize("recipe", ["blockwise", "rowwise"])
def test_a_backward_that_is_split_as_zero_bubble_splits_it_equals_a_whole_one(recipe):
    model, x = fused(Block(128, 256), recipe), torch.randn(256, 128, requires_grad=True)
    with torch.no_grad():  # gradients that a second cast from the first's bytes would lose
        model.mlp.down.weight[:, ::2] *= 1e-5
    grad = torch.randn(256, 128)
    whole = torch.autograd.grad(model(x), [*model.parameters()], grad)
    _, groups = stage_backward_input([model(x) * 1], [grad], [x], model.parameters())
    stage_backward_weight(model.parameters(), groups)
    assert_equal(tuple(p.grad for p in model.parameters()), whole)


def test_readers_whose_histories_differ_share_the_largest_scale():
    model, x = fused(Block(), "delayed"), torch.randn(20, 64)
    train(model, x, steps=1)
    expected = model(x)
    model.state_dict()["q.input_amax_history"].mul_(0.1)
    assert_equal(model(x), expected)


def test_a_hook_may_be_gone_when_a_checkpointed_mlp_is_recomputed():
    model, x = fused(Block(), "rowwise"), torch.randn(2, 8, 64, requires_grad=True)

    def gradient(call):
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            y = call(x)
        return torch.autograd.grad(y.sum(), x)

    recomputed = gradient(lambda x: checkpoint.checkpoint(model.mlp, x, use_reentrant=False))
    assert_equal(recomputed, gradient(model.mlp))
