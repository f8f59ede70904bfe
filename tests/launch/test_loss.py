"""The chunked loss gives what cross-entropy on all logits gives."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import convert_to_float8_training
from fp8dist.launch.model.attention import logits_of
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.plan.probe import Probe
from fp8dist.launch.training import loss
from fp8dist.parallel_styles import fully_shard_float8, transformers_plan
from tests import ranks
from tests.architectures import TEXT
from tests.helpers import full, relative_error
from tests.launch.layouts import slow

VOCABULARY = 250  # four ranks split it unevenly


def batch_of(length=21):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randint(VOCABULARY, (2, 2, length), generator=generator)
    targets[0, :17] = -100  # a whole chunk without a target
    return MicroBatch(inputs, targets, inputs, 0.03, (0,), None, int((targets >= 0).sum()))


def whole_loss(model, batch):
    logits = logits_of(model, batch).flatten(0, 1).float()
    return F.cross_entropy(logits, batch.targets.flatten(), reduction="sum") * batch.weight


def results(model, loss_of, batch):
    model.zero_grad()
    (2 * (value := loss_of(model, batch))).backward()
    return [value, *(full(p.grad) for p in model.parameters() if p.requires_grad)]


def check(model, *, whole=False, tolerance=1e-5, chunk=16, length=21):
    batch = batch_of(length)
    expected = results(model, whole_loss, batch)
    with (
        mock.patch.object(loss, "CHUNK_TOKENS", chunk),
        mock.patch.object(loss, "_SKIPPED_TOKENS", 4),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        found = results(model, loss.loss_of, batch)
        with torch.no_grad():
            evaluated = loss.loss_of(model, batch)
    assert any("holds the logits" in str(warning.message) for warning in said) == whole
    assert evaluated.item() == pytest.approx(expected[0].item(), rel=1e-5)
    assert found[0].item() == pytest.approx(expected[0].item(), rel=1e-5)
    assert max(map(relative_error, found, expected)) < tolerance


def causal_lm(family="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = TEXT | {"vocab_size": VOCABULARY, "num_key_value_heads": 4} | settings
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


class Bigram(nn.Module):
    def __init__(self, after=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.after = after

    def forward(self, tokens):
        return self.after(self.head(self.embedding(tokens)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        slow("cohere", {"logit_scale": 0.3}),
        slow("granite", {"logits_scaling": 4.0}),
    ],
)
def test_models_that_cap_or_scale_their_logits(family, settings):
    check(causal_lm(family, **settings))


class HalfTheGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


@ranks.on_ranks(2)
def test_the_models_own_forward_hook_sees_the_logits():
    model = Bigram()
    model.register_forward_hook(lambda _, args, logits: logits / 2)
    check(fully_shard_float8(model, mesh=ranks.mesh()))


def written_through_a_view(logits):
    logits[..., :5] = -3.0
    return logits * 2


@pytest.mark.parametrize(
    ("after", "whole"),
    [
        (lambda z: 1 - 5 * (z.float() / z.shape[-1] ** 0.1).tanh().contiguous(), False),
        (lambda z: torch.tanh(z.float() * -0.5).div(0.2) * 3, False),
        (lambda z: (z.tanh() * 2).tanh(), False),
        (lambda z: z * 0, False),
        (lambda z: z.mul_(2), True),
        (written_through_a_view, True),
        (lambda z: z + torch.linspace(0, 1, VOCABULARY), True),
        (lambda z: z * z.sigmoid(), True),
        (lambda z: z / z.std(), True),
        (lambda z: HalfTheGradient.apply(z), True),
        (lambda z: HalfTheGradient.apply(z * 3) + z, True),
    ],
)
def test_what_follows_the_head_is_repeated_on_chunks_or_gets_all_logits(after, whole):
    check(Bigram(after), whole=whole)


@pytest.mark.parametrize("frozen", ["head", "embedding"])
def test_a_frozen_head_or_body(frozen):
    model = Bigram()
    model.get_submodule(frozen).requires_grad_(False)
    check(model)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_a_float8_head_rounds_as_it_does_on_all_tokens(recipe):
    model = convert_to_float8_training(Bigram(), config=recipe)
    results(model, whole_loss, batch_of(150))
    torch.optim.SGD(model.parameters(), lr=0).step()  # fills the histories
    # Only values that underflow under one scale and not under another may differ.
    check(model, whole=recipe == "tensorwise", tolerance=1e-4, chunk=128, length=150)


@pytest.mark.parametrize(("targets", "rows"), [(0, 128), (128, 128), (129, 256), (590, 600)])
def test_the_head_skips_tokens_that_are_no_targets(targets, rows):
    model, batch = Bigram(), batch_of(300)
    batch.targets.copy_(batch.inputs).view(-1)[torch.randperm(600)[targets:]] = -100
    expected = results(model, whole_loss, batch)
    with Probe() as probe:
        found = results(model, loss.loss_of, batch._replace(target_count=targets))
    assert probe.counts["flops", "high precision"] == 3 * 2 * rows * model.head.weight.numel()
    torch.testing.assert_close(found, expected)


def test_a_graph_that_is_kept_holds_the_heads_gradient_in_its_own_dtype():
    model, batch = Bigram().bfloat16(), batch_of()
    kept = functools.partial(loss.loss_of, is_kept=True)
    value = kept(model, batch)
    assert {x.dtype for x in value.grad_fn.saved_tensors} == {torch.bfloat16}
    expected = results(model, loss.loss_of, batch)
    torch.testing.assert_close(results(model, kept, batch), expected, rtol=0, atol=0)


def test_the_model_is_left_as_it_was():
    model = Bigram(lambda _: 1 / 0)
    before = copy.copy(vars(model.head))
    with pytest.raises(ZeroDivisionError):
        loss.loss_of(model, batch_of())
    model.after = lambda logits: logits
    assert vars(model.head) == before
    assert type(model(batch_of().inputs)) is torch.Tensor


def sharded(model, recipe, *, dp, tp, sequence_parallel=True, dtype=None):
    mesh = ranks.mesh(dp=dp, tp=tp)
    if recipe:
        convert_to_float8_training(model, config=recipe)
    plan = transformers_plan(model, sequence_parallel=sequence_parallel)
    parallelize_module(model, mesh["tp"], plan)
    for module in (*model.model.layers, model):
        fully_shard_float8(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype))
    return model


@pytest.mark.parametrize(
    ("recipe", "tied", "layout"),
    [
        (None, True, {"dp": 1, "tp": 4}),
        slow(None, False, {"dp": 2, "tp": 2, "sequence_parallel": False, "dtype": torch.bfloat16}),
        ("rowwise", False, {"dp": 2, "tp": 2}),
        slow("tensorwise", True, {"dp": 2, "tp": 2}),
    ],
)
@ranks.on_ranks(4)
def test_under_tensor_parallelism_and_fsdp(recipe, tied, layout):
    model = sharded(causal_lm(tie_word_embeddings=tied), recipe, **layout)
    model.lm_head.register_forward_hook(lambda _, args, logits: 4 * (logits / 4).tanh())
    tolerance = 1e-2 if "dtype" in layout else 1e-4
    check(model, whole=recipe == "tensorwise", tolerance=tolerance)


@ranks.on_ranks(2)
def test_no_rank_holds_all_logits_and_the_chunks_send_only_sums_for_each_token():
    vocabulary, batch = 2**14, batch_of(64)
    model = sharded(causal_lm(vocab_size=vocabulary, hidden_size=8), None, dp=1, tp=2)
    figures = {}
    for chunk in (8, 128):
        with mock.patch.object(loss, "CHUNK_TOKENS", chunk), Probe() as probe:
            loss.loss_of(model, batch).backward()
        sent = sum(count for (kind, _), count in probe.counts.items() if kind == "bytes")
        figures[chunk] = (max(probe.peaks), sent)
    own_logits = batch.targets.numel() * vocabulary * 4 / 2
    assert figures[8][0] < own_logits < figures[128][0]
    assert figures[8][1] < 1.05 * figures[128][1] < own_logits / 20
