"""The fused rotary embedding gives what each family's own function gives."""

import contextlib
import copy
import importlib
import io
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8dist import conversion_report, convert_from_float8_training
from fp8dist.kernels import producers, rope
from fp8dist.layers import fused as fused_modules
from fp8dist.layers.rotary import rotary_form
from tests import architectures
from tests.fusable import assert_near, exact_recipe, fused, gradients

MORE = ("qwen3", "olmo2", "cohere", "glm4", "phi", "starcoder2")


def tiny(family, **settings):
    with mock.patch.dict(architectures.FAMILIES, dict.fromkeys(MORE, architectures.TEXT)):
        return architectures.tiny(family, **settings)


@contextlib.contextmanager
def counting():
    """The forward launches that rotate: `alone`, and `in a norm`."""
    counts, rotate, rms_norm = Counter(), rope.rotate, producers.rms_norm

    def counted_rotate(*args, backward=False):
        counts["alone"] += not backward
        return rotate(*args, backward=backward)

    def counted_norm(*args):
        counts["in a norm"] += args[-1] is not None
        return rms_norm(*args)

    with (
        mock.patch.object(rope, "rotate", counted_rotate),
        mock.patch.object(producers, "rms_norm", counted_norm),
    ):
        yield counts


def with_its_own_rotation():
    return mock.patch.object(
        fused_modules.FusedAttention, "_instead_of", lambda m, own, a, k: own(m, *a, **k)
    )


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *[(family, "alone") for family in ("llama", "phi3", "gpt_oss", "gpt_neox", "olmo2")],
        *[(family, "alone") for family in ("cohere", "glm4", "phi", "glm4_moe")],
        *[(family, "in a norm") for family in ("qwen3", "gemma3_text", "qwen3_5_text")],
        ("deepseek_v3", None),
        ("llama4_text", None),
    ],
)
def test_families_in_float32_keep_every_bit(family, way):
    model, ids = fused(tiny(family), exact_recipe()), torch.randint(256, (2, 11))
    with counting() as counts:
        got = gradients(model, ids)
    assert +counts == ({way: 2} if way else {})
    notes = [
        note for name, note in conversion_report(model).producers if "att" in name.split(".")[-1]
    ]
    assert any("the rotary embedding" in note for note in notes) == bool(way)
    with with_its_own_rotation():
        wanted = gradients(model, ids)
    assert_equal(got["y"], wanted["y"])
    assert_near(got, wanted, decibels=110)  # a norm may add up its rows in another order


@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_only_rounds_less(family, autocast):
    model, ids = fused(tiny(family), exact_recipe()), torch.randint(256, (2, 11))
    model = model if autocast else model.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        with counting() as counts:
            got = gradients(model, ids)
        with with_its_own_rotation():
            assert_near(got, gradients(model, ids), decibels=25)
    assert counts.total() == 2


def test_a_norm_with_a_hook_runs_by_itself_and_gives_the_same_bits():
    """Tensor parallelism gives these norms hooks, and must equal one device."""
    model, ids, seen = fused(tiny("qwen3")).bfloat16(), torch.randint(256, (2, 11)), []
    together = gradients(model, ids)
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda _, a, y: seen.append(y))
    with counting() as counts:
        assert_equal(gradients(model, ids), together)
    assert counts == {"alone": 1, "in a norm": 1}
    assert type(seen[0]) is torch.Tensor


def test_other_models_of_the_family_and_later_patches_are_left_alone():
    source = importlib.import_module("transformers.models.qwen3.modeling_qwen3")
    plain, ids, own = tiny("qwen3"), torch.randint(256, (2, 11)), source.apply_rotary_pos_emb
    model = fused(plain, exact_recipe())
    with pytest.raises(RuntimeError, match="size"):
        model.model.layers[0].self_attn(torch.randn(1, 3, 32), torch.randn(2, 1, 5, 8), None)
    assert source.apply_rotary_pos_emb is own

    def backwards(q, k, cos, sin):
        return own(q, k, cos, -sin)

    with mock.patch.object(source, "apply_rotary_pos_emb", backwards), counting() as counts:
        assert_near(gradients(model, ids), gradients(plain, ids), decibels=20)
    assert not +counts


def test_generation_with_a_cache_copies_and_the_way_back():
    plain, ids, file = tiny("qwen3"), torch.randint(3, 256, (2, 5)), io.BytesIO()
    model = fused(plain, exact_recipe())
    torch.save(model, file)
    file.seek(0)
    wanted = plain.generate(ids, max_new_tokens=3, do_sample=False)
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        with counting() as counts:
            assert_equal(each.generate(ids, max_new_tokens=3, do_sample=False), wanted)
        assert counts["in a norm"] == 6
    convert_from_float8_training(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]


def test_a_hook_may_be_gone_when_attention_is_recomputed():
    attention = fused(tiny("qwen3")).model.layers[0].self_attn
    x, tables = torch.randn(2, 5, 32, requires_grad=True), tuple(torch.randn(2, 1, 5, 8))

    def gradient(call):
        with attention.k_norm.register_forward_hook(lambda *_: None):
            y, _ = call(x, tables, None)
        return torch.autograd.grad(y.sum(), x)

    recomputed = gradient(lambda *args: checkpoint(attention, *args, use_reentrant=False))
    assert_equal(recomputed, gradient(attention))


def half_turn(x):
    return torch.cat([-x[..., 8:], x[..., :8]], dim=-1)


def my_rope(x, cos, sin, unsqueeze_dim=1):
    return x * cos.unsqueeze(unsqueeze_dim) + half_turn(x) * sin.unsqueeze(unsqueeze_dim)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cos, sin: my_rope(x, cos, -sin),
        lambda x, cos, sin: my_rope(x, cos, sin).clamp(-100, 100),
        lambda x, cos, sin: my_rope(x, cos, sin).float(),
        lambda x, cos, sin: my_rope(x, cos, sin) + (x - x.detach()),
        lambda x, cos, sin: my_rope(x, cos[:1], sin[:1]),
        lambda x, cos, sin: my_rope(x, cos.flip(1), sin.flip(1)),
        lambda x, cos, sin: (my_rope(x, cos, sin),),
    ],
)
def test_a_function_that_computes_something_else_is_not_recognized(function):
    assert rotary_form(my_rope, 1, ()).heads_dim == 1
    assert rotary_form(my_rope, 1, (("unsqueeze_dim", 2),)).heads_dim == 2
    assert rotary_form(function, 1, ()) is None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.norm = nn.Linear(16, 48), nn.RMSNorm(16, eps=1e-5)
        self.tables = nn.Parameter(torch.randn(2, 1, 5, 16), requires_grad=False)

    def queries(self, x):
        return self.norm(self.q(x).unflatten(-1, (3, 16)))

    def forward(self, x):
        return my_rope(self.queries(x), *self.tables, unsqueeze_dim=2)


class ReadsItLater(Attention):
    def forward(self, x):
        normed = self.queries(x)
        y = my_rope(normed, *self.tables, unsqueeze_dim=2)
        return y + normed if y.sum() > -1e9 else y


class Scales(Attention):
    def forward(self, x):
        return my_rope(self.queries(x) * 2, *self.tables, unsqueeze_dim=2)


@pytest.mark.parametrize(
    ("kind", "learns_angles", "way"),
    [
        (Attention, False, "in a norm"),
        (Attention, True, None),
        (ReadsItLater, False, "alone"),
        (Scales, False, "alone"),
    ],
)
def test_a_norm_waits_only_if_nothing_else_reads_it(kind, learns_angles, way):
    model, x = fused(kind(), exact_recipe()), torch.randn(2, 5, 16)
    model.tables.requires_grad_(learns_angles)
    with counting() as counts:
        got = gradients(model, x)
    assert +counts == ({way: 1} if way else {})
    with with_its_own_rotation():
        assert_near(got, gradients(model, x), decibels=110)


class MayGetNoTables(Attention):
    def forward(self, x, position_embeddings):
        normed = self.queries(x)
        if position_embeddings is not None:
            normed = my_rope(normed, *position_embeddings, unsqueeze_dim=2)
        return normed[0]


class MayCacheItUnrotated(Attention):
    def forward(self, x, cache=None):
        x = self.queries(x)
        x = my_rope(x if cache is None else x + cache, *self.tables, unsqueeze_dim=2)
        return x + 1


class ScalesInEvaluation(Attention):
    def forward(self, x, unused=None):
        x = self.queries(x)
        x = my_rope(x if self.training else x / 2, *self.tables, unsqueeze_dim=2)
        return x + 1


@pytest.mark.parametrize(
    ("kind", "argument"),
    [(MayGetNoTables, None), (MayCacheItUnrotated, torch.ones(16)), (ScalesInEvaluation, None)],
)
def test_a_norm_does_not_wait_if_another_branch_reads_it(kind, argument):
    plain, x = kind(), torch.randn(2, 5, 16)
    model = fused(plain, exact_recipe())
    torch.testing.assert_close(model.eval()(x, argument), plain.eval()(x, argument))


def test_another_thread_in_attention_changes_nothing():
    """A recomputation must save what its forward did, and so rotate in the same way."""
    plain, x, own = Attention(), torch.randn(2, 5, 16), my_rope
    model, other = fused(plain), fused(plain)
    entered, may_leave = threading.Event(), threading.Event()
    other.q.register_forward_hook(lambda *_: entered.set() or (may_leave.wait(60) and None))
    thread = threading.Thread(target=other, args=[x])
    thread.start()
    try:
        assert entered.wait(60)
        with counting() as counts:
            ys = [checkpoint(each, x, use_reentrant=False) for each in (model, plain)]
    finally:
        may_leave.set()
        thread.join()
    assert +counts == {"in a norm": 1}
    sum(ys).sum().backward()
    assert my_rope is own


def test_a_patch_of_the_class_applies_whether_it_comes_before_or_after_conversion():
    """Libraries for context parallelism and faster kernels replace attention's `forward`."""
    plain, x = Attention(), torch.randn(2, 5, 16)
    before = fused(plain, exact_recipe())
    with mock.patch.object(Attention, "forward", Scales.forward):
        torch.testing.assert_close(before(x), plain(x))
        with counting() as counts:
            torch.testing.assert_close(fused(plain, exact_recipe())(x), plain(x))
    assert +counts == {"alone": 1}
