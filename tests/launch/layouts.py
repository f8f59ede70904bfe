"""Short jobs whose figures would show a token, a layer or a gradient in the wrong place."""

import json

import pytest

from tests.architectures import FAMILIES, TEXT
from tests.launch import jobs
from tests.launch.corpora import lines, reference_text

SPLITTABLE = (
    *("afmoe", "cohere2", "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4"),
    *("glm4_moe", "gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoe", "llama", "llama4_text"),
    *("mistral", "mixtral", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3"),
)
"""The families that are compared with one rank under both `cp` and `pp`."""
NO_NOISE = (
    "cast_config_grad_output: {stochastic_rounding: false}\n"
    "cast_config_grad_output_for_grad_weight: {stochastic_rounding: false}\n"
)
"""Lines for a recipe that extends nvfp4, whose noise differs where a layout regroups tokens."""
_BARE = {"hidden_size": 32, "num_attention_heads": 4, "vocab_size": 256}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SETTINGS = {
    **dict.fromkeys(("cohere2", "gemma3_text", "olmo3"), TEXT | _WINDOWS),
    "gemma2": TEXT | _WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gpt_oss": FAMILIES["gpt_oss"] | _WINDOWS | {"num_local_experts": 4},
    **{family: TEXT | {"sliding_window": 5} for family in ("mistral", "phi3")},
    "qwen2": TEXT | _WINDOWS | {"use_sliding_window": True},
    "gpt2": {"n_embd": 32, "n_head": 4, "vocab_size": 256}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "gpt_neox": _BARE | {"intermediate_size": 48},
    "opt": _BARE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "afmoe": TEXT
    | _WINDOWS
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bloom": _BARE,
    "llama4_text": FAMILIES["llama4_text"]
    | {
        "no_rope_layers": [1, 0] * 2,
        "layer_types": ["chunked_attention", "full_attention"] * 2,
        "moe_layers": [0, 1, 2, 3],
    },
    "gemma3": FAMILIES["gemma3"] | {"text_config": TEXT | _WINDOWS | {"num_hidden_layers": 4}},
    "qwen3_5_text": FAMILIES["qwen3_5_text"]
    | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma4_text": TEXT
    | {
        "hidden_size_per_layer_input": 0,
        **_WINDOWS,
        "num_kv_shared_layers": 2,
    },
    "granite": TEXT | {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "qwen2_moe": TEXT
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}


class Comparer:
    """Runs a small model on packed documents, and keeps what one rank makes of each job."""

    def __init__(self, folders):
        self.folders, self.alone = folders, {}
        self.text = folders.mktemp("text") / "text.jsonl"
        words = reference_text()[:3000].split()
        self.text.write_text(lines({"text": " ".join(words[i : i + 2])} for i in range(400)))

    def job(self, family="llama"):
        config = _SETTINGS.get(family) or FAMILIES.get(family, TEXT)
        job = {
            "output_dir": "unused",
            "model": {"config": {"model_type": family, **config, "num_hidden_layers": 4}},
            "data": {"files": str(self.text), "sequence_length": 24, "packing": "whole"},
            "float8": {"recipe": "none"},
            "train": {"steps": 2, "global_batch_size": 4, "micro_batch_size": 1},
            "optimizer": {"lr": 0.01, "warmup_steps": 0, "decay": "constant"},
            "validation": {"sequences": 3},
        }
        path = self.text.with_name(f"{family}.yaml")
        path.write_text(json.dumps(job))
        return path

    def train(self, ranks, overrides, family="llama", folder=None):
        folder = folder or self.folders.mktemp("run")
        return jobs.train(ranks, self.job(family), folder, *overrides.split())

    def one_rank(self, overrides="", family="llama"):
        if (family, overrides) not in self.alone:
            self.alone[family, overrides] = self.train(1, overrides, family)
        return self.alone[family, overrides]

    def check(self, ranks, layout, overrides="", family="llama"):
        """In float8, rounding carries the order of sums into the next step: one is compared."""
        steps = 1 if "float8.recipe" in overrides else None
        ours = self.train(ranks, f"{overrides} {layout}", family)
        assert_same_steps(ours[:steps], self.one_rank(overrides, family)[:steps])

    def refusal(self, ranks, overrides, family="llama"):
        return jobs.refusal(ranks, self.job(family), self.folders.mktemp("run"), *overrides.split())


def assert_same_steps(ours, theirs, rel=1e-4):
    for step, expected in zip(jobs.trajectory(ours), jobs.trajectory(theirs), strict=True):
        assert step == pytest.approx(expected, rel=rel)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)
