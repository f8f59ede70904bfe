"""Packed documents get the logits that they have alone, or are not packed."""

import json

import pytest
import torch

from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import isolation
from fp8dist.launch.model.attention import logits_of, replace_attention
from fp8dist.launch.model.build import constructor
from fp8dist.launch.model.microbatch import MicroBatch
from tests.launch import jobs
from tests.launch.chats import PLAIN, turns
from tests.launch.corpora import lines, write
from tests.launch.jobs import TINY

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
LFM2 = SMALL | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
BLOOM = {"model_type": "bloom", "vocab_size": 256, "hidden_size": 32, "n_layer": 1}
LLAMA4 = SMALL | {
    "model_type": "llama4_text",
    "head_dim": 32,
    "intermediate_size_mlp": 64,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "floor_scale": 16,
    "attention_chunk_size": 24,
    "attn_scale": 1.0,
    "initializer_range": 0.2,
}


def job_of(config, *overrides):
    return load_job(TINY, ["output_dir=run", f"model.config={json.dumps(config)}", *overrides])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LFM2, False),
        (LFM2 | {"initializer_range": 0.0}, False),
        (LFM2 | {"layer_types": ["full_attention"] * 2}, True),
        (BLOOM, False),
        (SMALL | {"model_type": "llama"}, True),
        (SMALL | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 8}, True),
        ({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2}, True),
        (LLAMA4, True),
        (LLAMA4 | {"attn_implementation": "sdpa"}, False),
        (
            LLAMA4
            | {"attn_implementation": "sdpa", "floor_scale": 999, "attention_chunk_size": 999},
            True,
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_the_probe_does_not_depend_on_the_weights(config, expected):
    assert isolation.separates(job_of(config)) is expected


@pytest.mark.parametrize(
    ("config", "expected"), [(LFM2, False), (SMALL | {"model_type": "llama"}, None)]
)
def test_a_pipeline_asks_without_kernels_that_need_a_gpu(config, expected):
    job = job_of(config | {"attn_implementation": "flash_attention_2"}, "parallel.pp=2")
    assert isolation.separates(job) is expected


def test_llama_4_scales_a_query_by_its_place_in_its_document():
    job = job_of(LLAMA4)
    torch.manual_seed(0)
    model = constructor(job)().eval()
    documents = torch.randint(256, (1, 64)).split([20, 44], dim=1)
    alone = torch.cat([model(one).logits for one in documents], dim=1)
    replace_attention(job, model)
    rows, positions = torch.cat(documents, 1), torch.cat([torch.arange(20), torch.arange(44)])
    packed = logits_of(model, MicroBatch(rows, rows, positions[None], 0.0, (0,), (20, 44)))
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)


def test_auto_does_not_pack_for_a_model_that_would_mix_conversations(tmp_path):
    write(tmp_path, {"a.jsonl": lines([{"messages": turns("a", "b")}] * 9), "a.jinja": PLAIN})
    job = (f"model.config={json.dumps(LFM2)}", f"data.files={tmp_path}/a.jsonl", "train.steps=1")
    job += (f"data.chat_template={tmp_path}/a.jinja", "data.sequence_length=64")
    job += ("train.global_batch_size=2", "validation.sequences=0")
    said = jobs.refusal(1, TINY, tmp_path / "run", *job, "data.packing=whole")
    assert "would see each other" in said
    assert "in 9 sequences" in jobs.launch(1, TINY, tmp_path / "run", *job).output
    assert len(jobs.train(1, TINY, tmp_path / "run", *job, "train.steps=2")) == 2


def test_the_devices_own_kernels_are_tested_too(tmp_path):
    job = job_of(BLOOM | {"initializer_range": 0.2})
    with pytest.raises(ValueError, match="would see each other"):
        isolation.check_isolation(job, constructor(job)(), 255, torch.device("cpu"))
