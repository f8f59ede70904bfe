"""The loss that a fused transformers model computes from labels."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fp8dist import conversion_report, convert_from_float8_training
from fp8dist.kernels import loss as kernels
from fp8dist.layers.loss import FusedLoss
from tests import architectures
from tests.fusable import fused, saved_bytes


def compare(own, *, uses_the_kernel, dtype=torch.bfloat16, **options):
    logits, labels = (3 * torch.randn(2, 7, 50)).to(dtype), torch.randint(50, (2, 7))
    labels[0, :3] = options.get("ignore_index", -100)
    results = []
    with mock.patch.object(kernels, "statistics", wraps=kernels.statistics) as kernel:
        for function in (FusedLoss(own), own):
            loss = function(logits=logits.requires_grad_(), labels=labels, **options)
            results.append([loss, *torch.autograd.grad(3 * loss.sum(), logits)])
    assert kernel.called == uses_the_kernel
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": torch.tensor(40), "ignore_index": 3},
        {"shift_labels": torch.arange(14).view(2, 7)},
    ],
)
def test_it_equals_transformers_own(options, dtype):
    own = architectures.tiny("llama").loss_function
    compare(own, uses_the_kernel=dtype != torch.float64, dtype=dtype, vocab_size=50, **options)


@pytest.mark.parametrize(
    ("formula", "uses_the_kernel"),
    [
        (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1), False),
        (lambda z, y: F.cross_entropy(z, y, torch.linspace(1, 2, 50)), False),
        (lambda z, y: F.cross_entropy(z, y, reduction="none"), False),
        (lambda z, y: F.cross_entropy(z / 3, y), False),
        (lambda z, y: F.cross_entropy(z, y) + z.logsumexp(1).square().mean(), True),
    ],
)
def test_any_other_use_of_the_logits_gets_float32(formula, uses_the_kernel):
    def own(logits, labels):
        return formula(logits.float().view(-1, 50), labels.view(-1))

    compare(own, uses_the_kernel=uses_the_kernel)


@pytest.mark.parametrize("label", [50, -1])
def test_a_label_outside_the_vocabulary_is_refused(label):
    """Its gradient would be finite, and transformers' Trainer leaves infinite losses unlogged."""
    loss = fused(architectures.tiny("llama")).loss_function
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        loss(torch.randn(1, 3, 50), torch.tensor([[1, 2, label]]), 50)


def test_a_wrapper_that_hands_out_its_models_attributes_has_no_loss_of_its_own():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(fused(architectures.tiny("llama")), LoraConfig())
    names = [name for name, _ in conversion_report(model).producers if "loss" in name]
    assert names == ["base_model.model.loss_function"]


def test_a_model_keeps_no_float32_logits_and_gets_its_own_loss_back():
    plain, ids = architectures.tiny("llama", vocab_size=8192).bfloat16(), torch.randint(9, (2, 16))
    model = copy.deepcopy(fused(plain))
    assert ("loss_function", "fused: needs no float32 logits") in conversion_report(model).producers
    logits = model(ids).logits
    torch.testing.assert_close(model(ids, labels=ids).loss, plain.loss_function(logits, ids, 8192))
    kept = [
        saved_bytes(mock.Mock(wraps=model, side_effect=call), ids)
        for call in (model, lambda ids: model(ids, labels=ids))
    ]
    assert kept[1] - kept[0] < 1.01 * logits.nbytes
    assert convert_from_float8_training(model).loss_function is plain.loss_function
