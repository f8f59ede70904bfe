"""Model FLOPs utilisation, against PyTorch's own count of the matmuls."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from fp8dist.diagnostics.device import peak_bf16_flops
from fp8dist.launch.training import flops
from tests.architectures import FAMILIES, GEMMA4, tiny
from tests.launch.jobs import TOY, train
from tests.launch.toy import Toy

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EAGER = {"experts_implementation": "eager"}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("mixtral", EAGER),
        ("gemma4_text", GEMMA4),
        ("gemma4_text", GEMMA4 | EAGER | GEMMA4_EXPERTS),
        ("deepseek_v3", FAMILIES["deepseek_v3"] | EAGER),
        ("gpt_oss", FAMILIES["gpt_oss"] | EAGER),
    ],
)
def test_the_count_is_pytorchs(kind, more):
    config = AutoConfig.for_model(kind, **SIZES | more, attn_implementation="eager")
    model = AutoModelForCausalLM.from_config(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(64, (1, 16))).logits.sum().backward()
    # The rotary angles are a matmul too.
    assert flops.flops_per_token(model, 16) * 16 == pytest.approx(counter.get_total_flops(), 1e-3)


def test_a_recurrent_layer_costs_the_same_at_any_length():
    models = tiny("qwen3_5_text"), tiny("llama")  # each has one layer of attention
    hybrid, plain = (flops.flops_per_token(m, 32) - flops.flops_per_token(m, 16) for m in models)
    assert hybrid == plain


def test_a_vision_tower_does_not_count():
    whole = tiny("gemma3")
    text = AutoModelForCausalLM.from_config(whole.config.text_config)
    assert flops.flops_per_token(whole, 16) == flops.flops_per_token(text, 16)


def test_a_job_logs_it_where_the_peak_is_known(tmp_path):
    def known():
        return mock.patch.object(flops, "peak_bf16_flops", return_value=1e9)

    train(2, TOY, tmp_path, "train.steps=1")
    without, step = train(2, TOY, tmp_path, "train.steps=2", during=known)
    assert "mfu" not in without
    done = step["tokens_per_second"] * flops.flops_per_token(Toy(), 16)
    assert step["mfu"] == pytest.approx(done / 2e9, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("AMD Instinct MI300X", 1307e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
    ],
)
def test_peaks(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name))
    assert peak_bf16_flops(torch.device("cuda")) == peak
