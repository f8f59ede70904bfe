"""`transformers_plan` on toy models, against the same model on one device."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fp8dist import convert_to_float8_training
from fp8dist.convert import leave_out
from fp8dist.layers.experts import expert_modules
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8ExpertParallel,
    Float8RowwiseParallel,
)
from fp8dist.parallel_styles.plans import transformers_plan
from tests import ranks
from tests.architectures import QWEN3_5, tiny
from tests.ranks import on_ranks

ARCHITECTURES = ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2"]


def toy(kind, recipe=None, *, skip=("lm_head",), **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 51, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"pad_token_id": 40, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes | heads | tokens | settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # zeros and ones would hide a misplaced bias or norm
            parameter.data += 0.1 * torch.randn_like(parameter)
    if recipe:
        wanted = lambda _, name: not name.endswith(skip)  # noqa: E731
        convert_to_float8_training(model, config=recipe, module_filter_fn=wanted)
    return model


def assert_equals_one_device(model, *, sequence_parallel=True, tolerance=1e-5, divide=False):
    sharded = copy.deepcopy(model)
    for experts in expert_modules(sharded).values() if divide else ():
        parallelize_module(experts, ranks.mesh(), Float8ExpertParallel(ranks_per_batch=2))
    plan = transformers_plan(sharded, sequence_parallel=sequence_parallel)
    parallelize_module(sharded, ranks.mesh(), plan)
    tokens = torch.randint(51, (2, 7))  # an odd length, and a vocabulary that splits unevenly
    tokens[0, 3] = 40
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    results = []
    for each in (model, sharded):
        logits = each(tokens, attention_mask=mask, use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        grads = {name: p.grad for name, p in each.named_parameters() if p.requires_grad}
        whole = {n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in grads.items()}
        results.append({"logits": logits, **whole})
    assert results[0].keys() == results[1].keys()
    for name, expected in results[0].items():
        error = (results[1][name] - expected).norm() / expected.norm()
        assert error < tolerance, f"{name} is off by {error}"
    return sharded


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("recipe", [None, "rowwise"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.sample
@on_ranks(2)
def test_logits_and_gradients_equal_one_device(kind, recipe, sequence_parallel):
    assert_equals_one_device(toy(kind, recipe), sequence_parallel=sequence_parallel)


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("recipe", [None, "rowwise"])
@pytest.mark.sample
@on_ranks(2)
def test_linear_attention_runs_whole_between_split_layers(recipe, sequence_parallel):
    # A padding token's zeros would pass through this layer, and give the next norm a huge gradient.
    model = toy("qwen3_5_text", recipe, **QWEN3_5, pad_token_id=None)
    assert_equals_one_device(model, sequence_parallel=sequence_parallel)


MIXTURES = {
    **{name: (name, {}) for name in ("mixtral", "qwen3_moe", "granitemoe", "gpt_oss")},
    "llama4": ("llama4_text", {}),
    "deepseek": ("deepseek_v3", {}),
    "deepseek_lite": ("deepseek_v3", {"q_lora_rank": None}),
}


@pytest.mark.sample(together=1)
@pytest.mark.parametrize(
    ("sequence_parallel", "divide", "recipe"),
    [
        *((True, True, "tensorwise"), (False, True, "rowwise"), (True, False, "rowwise")),
        *((True, True, None), (False, False, None)),
    ],
)
@pytest.mark.parametrize("name", MIXTURES)
@on_ranks(2)
def test_a_mixture_of_experts_equals_one_device(name, sequence_parallel, divide, recipe):
    family, settings = MIXTURES[name]
    model = tiny(family, pad_token_id=None, **settings)
    if recipe:
        convert_to_float8_training(model, config=recipe, experts=True)
    for experts in expert_modules(model).values():
        leave_out(experts, "there is no recipe")
    assert_equals_one_device(model, sequence_parallel=sequence_parallel, divide=divide)


@on_ranks(2)
def test_experts_that_would_get_half_their_gradient_are_refused():
    model = convert_to_float8_training(tiny("mixtral"), experts=True)
    parallelize_module(model.model.layers[0].mlp.experts, ranks.mesh(), Float8ExpertParallel())
    with pytest.raises(ValueError, match=r"Use Float8ExpertParallel\(ranks_per_batch=2\)"):
        parallelize_module(model, ranks.mesh(), transformers_plan(model))


@pytest.mark.parametrize("skip", [("lm_head",), ("lm_head", "k_proj", "down_proj"), ()])
@on_ranks(2)
def test_a_tied_head_stays_tied_whichever_layers_are_float8(skip):
    model = toy("llama", "rowwise", skip=skip, tie_word_embeddings=True)
    sharded = assert_equals_one_device(model)
    assert sharded.lm_head.weight is sharded.model.embed_tokens.weight


@on_ranks(2)
def test_frozen_norms_stay_frozen():
    model = toy("qwen3")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name)
    assert_equals_one_device(model)


def test_only_float8_layers_get_the_float8_styles():
    plan = transformers_plan(toy("llama", "rowwise", skip=("lm_head", "o_proj")))
    assert type(plan["model.layers.1.self_attn.q_proj"]) is Float8ColwiseParallel
    assert type(plan["model.layers.1.mlp.down_proj"]) is Float8RowwiseParallel
    assert isinstance(plan["model.layers.1.self_attn.o_proj"], RowwiseParallel)
    assert not isinstance(plan["model.layers.1.self_attn.o_proj"], Float8RowwiseParallel)
    assert isinstance(plan["lm_head"], ColwiseParallel)
    assert not isinstance(plan["lm_head"], Float8ColwiseParallel)


def test_an_embedding_that_the_models_plan_leaves_out_is_split_too():
    model = toy("llama")
    model.tp_plan.pop("model.embed_tokens", None)
    assert isinstance(transformers_plan(model)["model.embed_tokens"], RowwiseParallel)


def test_an_unknown_entry_is_refused_by_name():
    model = toy("llama")
    model.tp_plan["model.layers.*.mlp.up_proj"] = "diagonal"
    with pytest.raises(ValueError, match=r"'diagonal' for 'model.layers.\*.mlp.up_proj'"):
        transformers_plan(model)


def test_a_parameter_that_would_get_part_of_its_gradient_is_refused():
    model = toy("llama")
    model.model.layers[1].mlp.act_fn = nn.PReLU()
    with pytest.raises(ValueError, match=r"'model.layers.1.mlp.act_fn' has parameters"):
        transformers_plan(model, sequence_parallel=False)


def test_an_unplanned_layer_on_the_residual_stream_needs_the_whole_sequence():
    model = toy("llama")
    model.model.extra = nn.Linear(32, 32)
    with pytest.raises(ValueError, match=r"'model.extra'.*sequence_parallel off"):
        transformers_plan(model)
    assert "model.extra" not in transformers_plan(model, sequence_parallel=False)


def test_a_model_without_a_plan_is_refused():
    with pytest.raises(ValueError, match="Linear has no tensor-parallel plan"):
        transformers_plan(nn.Linear(2, 2))


def test_the_styles_do_not_import_transformers():
    code = "import sys, fp8dist.parallel_styles.plans; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
