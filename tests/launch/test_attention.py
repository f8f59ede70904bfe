"""With a job's attention, transformers' models give what they give with their own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, modeling_flash_attention_utils

from fp8dist.launch.attention import kernels
from fp8dist.launch.attention.reach import Reach
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import attention as models
from fp8dist.launch.model.isolation import check_isolation
from fp8dist.launch.model.microbatch import MicroBatch
from tests.architectures import FAMILIES, TEXT

DOCUMENTS = (3, 13, 9, 7)
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
WINDOWS |= {"num_hidden_layers": 2}
SETTINGS = {
    **{family: FAMILIES[family] for family in ("llama", "gpt2", "deepseek_v3")},
    "mistral": TEXT | {"sliding_window": 5},
    "gemma2": TEXT | WINDOWS | {"attn_logit_softcapping": 0.5},
    "gpt_oss": FAMILIES["gpt_oss"] | WINDOWS,
    "gemma3": FAMILIES["gemma3"] | {"text_config": TEXT | WINDOWS},
    "llama4_text": FAMILIES["llama4_text"] | {"attention_chunk_size": 5},
}


def build(family, settings=None, **options):
    config = AutoConfig.for_model(family, **settings or SETTINGS[family])
    return AutoModelForCausalLM.from_config(config, **options).eval()


def batch_of(documents):
    tokens = torch.randint(3, 256, (2, 16))
    positions = torch.cat([torch.arange(length) for length in documents or (16, 16)]).view(2, 16)
    return MicroBatch(tokens, tokens, positions, 1.0, (0,), documents)


def one_by_one(model, batch):
    documents = batch.inputs.flatten().split(batch.documents or 16)
    return torch.cat([model(tokens[None]).logits[0] for tokens in documents]).view(2, 16, -1)


@pytest.mark.parametrize("documents", [DOCUMENTS, None])
@pytest.mark.parametrize("family", SETTINGS)
def test_a_family_gives_the_logits_of_each_document_alone(family, documents):
    model, batch = build(family, attn_implementation="eager"), batch_of(documents)
    expected = one_by_one(model, batch)
    model, weights = build(family), model.state_dict()
    model.load_state_dict(weights)
    models.replace_attention(load_job("tiny"), model)
    with mock.patch.object(kernels, "attend", side_effect=kernels.attend) as attend:
        torch.testing.assert_close(models.call(model, batch).logits, expected, atol=2e-5, rtol=0)
    is_plain = not documents and family in ("llama", "gpt2", "deepseek_v3")
    assert type(attend.call_args_list[0].args[3]) is (type(None) if is_plain else Reach)


def test_an_attention_that_looks_ahead_keeps_its_mask_and_its_documents():
    model, batch = build("llama", TEXT | {"is_causal": False}), batch_of(DOCUMENTS)
    expected = one_by_one(model, batch)
    models.replace_attention(load_job("tiny"), model)
    assert model.config._attn_implementation == models.NAME
    torch.testing.assert_close(models.call(model, batch).logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "chosen", "kept"),
    [
        *(("doge", None, "sdpa"), ("bloom", None, "eager")),
        *(("gpt_oss", "eager", "eager"), ("llama", "sdpa", "sdpa")),
    ],
)
def test_a_model_that_works_on_its_mask_or_a_jobs_choice_is_left_alone(family, chosen, kept):
    model = build(family, FAMILIES.get(family, TEXT), attn_implementation=chosen)
    overrides = [f"model.config.attn_implementation={chosen}"] if chosen else []
    models.replace_attention(load_job("tiny", overrides), model)
    assert model.config._attn_implementation == kept
    assert models.will_need_a_mask(load_job("tiny"), model, is_packed=True)


class OwnAttention(torch.nn.Module):
    def forward(self, hidden_states, attention_mask=None, **_):
        x = hidden_states[:, None]
        return F.scaled_dot_product_attention(x, x, x, attention_mask)[:, 0], None


def test_a_users_own_attention_in_a_known_family_gets_a_tensor():
    model = build("llama")
    model.model.layers[0].self_attn = OwnAttention()
    models.replace_attention(load_job("tiny"), model)
    assert models.call(model, batch_of(DOCUMENTS)).logits.shape == (2, 16, 256)


def test_a_mask_is_foreseen_for_a_window_and_inside_a_users_module():
    job, wrapped = load_job("tiny"), torch.nn.Sequential(build("llama"))
    assert models.will_need_a_mask(job, wrapped, is_packed=True)
    assert not models.will_need_a_mask(job, wrapped, is_packed=False)
    assert not models.will_need_a_mask(job, torch.nn.Linear(1, 1), is_packed=True)
    model = build("mistral")
    assert models.will_need_a_mask(job, model, is_packed=False)
    models.replace_attention(job, model)
    assert not models.will_need_a_mask(job, model, is_packed=True)


def _flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def _flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    parts = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    return torch.cat([_flash_attn_func(*part, softmax_scale, causal)[0] for part in parts])


def test_the_flash_attn_package_keeps_the_documents_of_several_sequences_apart(monkeypatch):
    """transformers' own code for it runs, and only the package's two kernels are stand-ins."""
    model, batch = build("llama", dtype=torch.bfloat16), batch_of(DOCUMENTS)
    expected = one_by_one(model, batch)
    model.config._attn_implementation = "flash_attention_2"
    functions = _flash_attn_func, _flash_attn_varlen_func, _flash_attn_func, None, None
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    assert (models.call(model, batch).logits - expected).norm() < 0.02 * expected.norm()
    check_isolation(load_job("tiny"), model, 255, torch.device("cpu"))


def test_a_chosen_attention_that_mixes_documents_is_named_as_the_cause():
    from transformers import AttentionInterface

    AttentionInterface.register("mine", AttentionInterface()["sdpa"])  # which then gets no mask
    job = load_job("tiny", ["model.config.attn_implementation=mine"])
    with pytest.raises(JobError, match=r"with the attn_implementation mine .* Leave that unset"):
        check_isolation(job, build("llama", attn_implementation="mine"), 255, torch.device("cpu"))
