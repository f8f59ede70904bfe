"""`cp` and `pp` refuse a model by what it does, whatever family it claims."""

import json

import pytest
import torch
from transformers import Llama4ForCausalLM, Llama4TextConfig

from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import context_parallel, isolation
from fp8dist.launch.model.build import constructor
from fp8dist.launch.model.chain import chain_of
from tests.architectures import FAMILIES, TEXT, tiny
from tests.launch.jobs import TINY, TOY


def changed_llama(change):
    model = tiny("llama", num_hidden_layers=3)
    first, _, last = model.model.layers
    seen = {}
    if change == "shifts tokens":
        last.mlp.register_forward_hook(lambda _, args, y: y + y.roll(1, 1))
    elif change == "counts to 1000":
        late = lambda y: torch.arange(y.shape[1])[:, None] >= 1000  # noqa: E731
        last.mlp.register_forward_hook(lambda _, args, y: y + late(y))
    elif change == "adds its embeddings again":
        hook = lambda _, args, kwargs: seen.update(x=model.model.embed_tokens(args[0]))  # noqa: E731
        model.model.register_forward_pre_hook(
            lambda m, a, k: hook(m, a or [k["input_ids"]], k), with_kwargs=True
        )
        last.register_forward_hook(lambda _, args, y: y + seen["x"])
    elif change == "shares a weight":
        last.mlp.up_proj.weight = first.mlp.up_proj.weight
    elif change == "has a loose parameter":
        model.model.gain = torch.nn.Parameter(torch.ones(1))
    return model


def verdicts(*overrides, path=TINY):
    """What `cp` and `pp` say."""
    job = load_job(path, ["output_dir=run", "data.sequence_length=2048", *overrides])
    with torch.device("meta"):
        model = constructor(job)()
    for check in (context_parallel.check, chain_of):
        try:
            check(job, model)
            yield "takes it"
        except JobError as error:
            yield str(error)


def assert_verdicts(found, *expected):
    for verdict, part in zip(found, expected, strict=True):
        assert part in verdict


@pytest.mark.parametrize(
    ("change", "cp", "pp"),
    [
        ("none", "takes it", "takes it"),
        ("shifts tokens", "meet outside attention", "takes it"),
        ("counts to 1000", "counts them without position_ids", "takes it"),
        ("adds its embeddings again", "takes it", "more than the residual stream"),
        ("shares a weight", "takes it", "layers.0.mlp.up_proj.weight is tied to"),
        ("has a loose parameter", "takes it", "gain belongs to no layer"),
    ],
)
def test_a_llama_that_was_changed(change, cp, pp):
    model = {"factory": f"{__name__}:changed_llama", "config": {"change": change}}
    assert_verdicts(verdicts(f"model={json.dumps(model)}"), cp, pp)


SPARSE = FAMILIES["deepseek_v3"] | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}


@pytest.mark.parametrize(
    ("family", "config", "cp", "pp"),
    [
        (
            "llama4_text",
            FAMILIES["llama4_text"] | {"no_rope_layers": [0], "floor_scale": 1024},
            "counts them",
            "takes it",
        ),
        ("glm_moe_dsa", SPARSE, "cannot split", "cannot split"),
        ("opt", {"num_hidden_layers": 1, "layerdrop": 0.1}, "takes it", "skips blocks at random"),
        ("gemma3_text", TEXT | {"use_bidirectional_attention": True}, "bidirectional", "takes it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_shows_only_in_long_sequences_or_in_training(family, config, cp, pp):
    assert_verdicts(verdicts(f"model.config={json.dumps(config | {'model_type': family})}"), cp, pp)


def test_a_model_that_rescales_its_weights_for_evaluation():
    rwkv = {"model_type": "rwkv", "hidden_size": 32, "num_hidden_layers": 2}
    assert_verdicts(verdicts(f"model.config={json.dumps(rwkv)}"), "cannot split", "its own weights")


def test_a_vocabulary_as_small_as_that_of_dna():
    assert_verdicts(verdicts("model.config.vocab_size=8"), "takes it", "takes it")
    assert isolation.separates(load_job(TINY, ["output_dir=run", "model.config.vocab_size=8"]))


CONFIG = Llama4TextConfig(**FAMILIES["llama4_text"] | {"attention_chunk_size": 64})


def llama4_of_one_config():
    return Llama4ForCausalLM(CONFIG)


def test_a_trial_leaves_alone_a_config_that_a_factory_keeps():
    model = {"factory": f"{__name__}:llama4_of_one_config"}
    assert_verdicts(verdicts(f"model={json.dumps(model)}"), "takes it", "takes it")
    assert (CONFIG.attention_chunk_size, CONFIG._attn_implementation) == (64, "sdpa")


def test_a_model_of_ones_own_is_refused():
    assert_verdicts(verdicts(path=TOY), *["it is not a transformers model"] * 2)


@pytest.mark.exhaustive
def test_a_trial_needs_no_memory_for_deepseek_v3():
    assert_verdicts(verdicts("parallel.tp=1", path="deepseek_v3"), "takes it", "takes it")
