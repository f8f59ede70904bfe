"""Real servers give an export the log-probabilities of the model that it was made from."""

import functools

import pytest
import torch

from fp8dist import (
    convert_from_float8_training,
    convert_to_float8_training,
    export_model,
    freeze_in_float8,
)
from fp8dist.launch.export.command import export_run
from fp8dist.launch.model.hub import byte_tokenizer
from tests.architectures import save_with_draft_layer, tiny
from tests.launch import jobs
from tests.launch.test_models import SMOLLM2
from tests.servers import servers
from tests.test_export_nvfp4 import in_training

pytestmark = pytest.mark.server
EACH = pytest.mark.parametrize("server", servers.installed(), ids=lambda each: each.__name__)
LLAMA_CPP = pytest.mark.skipif(servers.llama_cpp not in servers.installed(), reason="no llama.cpp")

TEXT = (
    "The quick brown fox jumps over the lazy dog, and then it runs far into the woods where "
    "nobody has ever been before today"
)
BF16, FLOAT8 = 0.03, 0.15
"""The mean errors to allow. transformers' own in bf16 is near 0.01."""
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 49280}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.08}
EXPERTS = {"num_local_experts": 8, "moe_intermediate_size": 128}
# vLLM's latent attention takes DeepSeek's own sizes only.
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_rope_head_dim": 64}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 128}
DENSE_LATENT = LATENT | {"first_k_dense_replace": 2}
MODELS = {
    "llama": ("llama", {}),
    "mixtral": ("mixtral", {"num_local_experts": 8}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", EXPERTS),
    "deepseek": ("deepseek_v3", LATENT | {"first_k_dense_replace": 1, "n_routed_experts": 8}),
    "dense deepseek": ("deepseek_v3", DENSE_LATENT),
    "rotated in halves": ("deepseek_v3", DENSE_LATENT | {"rope_interleave": False}),
}


@functools.cache
def tokenizer():
    """llama.cpp converts only the BPE tokenizers that it knows."""
    from transformers import AutoTokenizer

    known = AutoTokenizer.from_pretrained(SMOLLM2)
    known.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)  # for GLM
    return known


def reference(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def error(model, server, folder, tokens=None):
    """The mean distance from the model's log-probabilities, over the server's likeliest tokens."""
    tokens = tokens or tokenizer()(TEXT).input_ids
    expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    places = zip(expected, server(folder, tokens), strict=True)
    gaps = [abs(ours[token] - theirs) for ours, place in places for token, theirs in place]
    assert len(gaps) >= servers.TOP * len(expected)
    print(f"error {(mean := torch.stack(gaps).mean().item()):.3f}", end=" ")
    return mean


def run_of(base, tmp_path, *overrides):
    settings = ("data.sequence_length=16", "validation.every=0", "train.global_batch_size=2")
    settings += (f"model={{name: {base}}}", "train.micro_batch_size=2")
    jobs.train(1, jobs.TINY, tmp_path / "run", *settings, "optimizer.warmup_steps=0", *overrides)
    return tmp_path / "run"


def test_a_server_is_installed():
    assert servers.installed(), "Put vllm or llama-server on the PATH. See docs/export.md."


@EACH
@pytest.mark.parametrize("name", MODELS)
def test_bf16(server, name, tmp_path):
    family, settings = MODELS[name]
    model = tiny(family, **SIZES | settings)
    export_model(model, tmp_path, tokenizer=tokenizer())
    assert error(model, server, tmp_path) < BF16


@EACH
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_compressed_tensors(server, recipe, tmp_path):
    """The first block's `k_proj` is left out, which splits a set that servers join."""
    wanted = lambda _, name: not name.endswith(("lm_head", "0.self_attn.k_proj"))  # noqa: E731
    model = convert_to_float8_training(
        tiny("llama", **SIZES), config=recipe, module_filter_fn=wanted
    )
    export_model(model, tmp_path, format="compressed-tensors", tokenizer=tokenizer())
    assert error(tiny("llama", **SIZES), server, tmp_path) < FLOAT8


@pytest.mark.skipif(
    servers.vllm not in servers.installed() or not torch.cuda.is_available(),
    reason="vLLM has kernels for this format only on GPUs",
)
def test_nvfp4_in_vllm(tmp_path):
    """Against the rounded weights under 16-bit activations, with q, k and v of different sizes."""
    model = in_training(tiny("llama", **SIZES))
    export_model(model, tmp_path, format="nvfp4", tokenizer=tokenizer())
    rounded = convert_from_float8_training(freeze_in_float8(model.requires_grad_(False)))
    assert error(rounded, servers.vllm, tmp_path) < BF16


@pytest.mark.parametrize(
    "server",
    [s for s in servers.installed() if s is servers.llama_cpp or torch.cuda.is_available()],
    ids=lambda each: each.__name__,
)
def test_blocks(server, tmp_path):
    """vLLM has no kernel for these on most CPUs."""
    model = tiny("deepseek_v3", **SIZES | DENSE_LATENT)
    assert export_model(model, tmp_path, format="fp8", tokenizer=tokenizer()).fused
    assert error(model, server, tmp_path) < FLOAT8


@EACH
def test_a_run_that_began_with_a_draft_layer(server, tmp_path):
    save_with_draft_layer(tmp_path / "base", **SIZES | EXPERTS)
    tokenizer().save_pretrained(tmp_path / "base")
    run = run_of(tmp_path / "base", tmp_path, "train.steps=1")
    assert export_run(run, tmp_path / "out", format="float32").carried
    assert error(reference(tmp_path / "out"), server, tmp_path / "out") < BF16


@EACH
def test_an_adapter(server, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    export_model(tiny("llama", **SIZES), base, tokenizer=tokenizer())
    run = run_of(base, tmp_path, "train.steps=3", "lora.rank=8", "optimizer.lr=0.03")
    export_run(run, adapter, format="adapter")
    export_run(run, tmp_path / "merged", format="float32")
    answer = server(base, tokenizer()(TEXT).input_ids, adapter)
    assert error(reference(tmp_path / "merged"), lambda *_: answer, base) < BF16
    assert error(reference(base), lambda *_: answer, base) > 10 * BF16


@LLAMA_CPP
@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_llama_cpp_converts_a_sentencepiece_tokenizer(family, tmp_path):
    import sentencepiece
    from transformers import GemmaTokenizer, LlamaTokenizer

    (source := tmp_path / "source").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_prefix=source / "tokenizer",
        **{"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2},
        **{"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"} if family != "phi3" else {},
    )
    own = (LlamaTokenizer if family == "phi3" else GemmaTokenizer).from_pretrained(source)
    own.add_tokens(["<|turn|>"], special_tokens=True)
    sizes = SIZES | {"vocab_size": len(own), "head_dim": 32 if family == "phi3" else 64}
    sizes["num_hidden_layers"] = 6  # the sixth of Gemma is its first without a window
    model = tiny(family, **sizes, query_pre_attn_scalar=64)
    export_model(model, out := tmp_path / "out", tokenizer=own)
    assert error(model, servers.llama_cpp, out, tokens=own(TEXT).input_ids) < BF16
    assert servers.llama_cpp_tokens(out, "<|turn|>") == [own.convert_tokens_to_ids("<|turn|>")]


@pytest.mark.skipif(not servers.has_trl(), reason="no TRL beside vLLM")
def test_trls_grpo_learns_from_a_vllm_that_gets_each_steps_weights(tmp_path):
    tiny("llama", **SIZES | {"vocab_size": 320, "num_hidden_layers": 1}).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    rewards, gaps = zip(*servers.grpo_in_trl(tmp_path), strict=True)
    print(f"reward {rewards[0]:.2f} to {rewards[-1]:.2f}, largest gap {max(gaps):.3f}", end=" ")
    assert rewards[-1] > 2 * rewards[0]
    assert max(gaps) < FLOAT8
