"""An export's config, generation config and tokenizer agree on the tokens that training used."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp8dist
from fp8dist.export.special_tokens import stop_at
from fp8dist.launch.data.endings import stop_tokens
from fp8dist.launch.export.command import export_run
from tests.launch import jobs
from tests.launch.chats import PLAIN, tokenizer_for, turns
from tests.launch.corpora import lines, write

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def llama(**settings):
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=272, **SIZES, **settings)
    )


def stated(folder, name):
    files = (folder / f"{file}.json" for file in ("config", "generation_config"))
    return [json.loads(file.read_text()).get(name) for file in files if file.exists()]


def test_a_familys_default_ids_give_way_to_the_tokenizers(tmp_path):
    model, tokenizer = llama(pad_token_id=0), tokenizer_for(PLAIN)
    fp8dist.export_model(model, tmp_path, tokenizer=tokenizer)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert stated(tmp_path, name) == [getattr(tokenizer, name)] * 2
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (2, 2)


def test_a_models_further_end_tokens_stay(tmp_path):
    tokenizer = tokenizer_for(PLAIN)
    ends = [7, tokenizer.eos_token_id]
    fp8dist.export_model(llama(eos_token_id=ends), tmp_path, tokenizer=tokenizer)
    assert stated(tmp_path, "eos_token_id") == [ends, ends]


def test_a_new_end_token_does_not_change_the_prompt():
    tokenizer = tokenizer_for(
        PLAIN.replace("<e>", "{{ eos_token if m.role == 'user' else '<e>' }}")
    )
    before = tokenizer.apply_chat_template(turns("a", "b"), tokenize=False)
    stop_at(llama(), tokenizer, stop_tokens(tokenizer))
    assert tokenizer.eos_token == "<e>"
    assert tokenizer.apply_chat_template(turns("a", "b"), tokenize=False) == before


@pytest.mark.parametrize("how", ["chat", "adapter", "text"])
def test_a_base_model_stops_where_its_training_did(tmp_path, how):
    tokenizer = tokenizer_for(PLAIN)
    end, eos = tokenizer.convert_tokens_to_ids(["<e>", "</s>"])
    llama(eos_token_id=eos).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    record = {"text": "word " * 9} if how == "text" else {"messages": turns("a", "b")}
    job = (
        "output_dir: run\nmodel: {name: ./base}\nfloat8: {recipe: none}\n"
        "data: {files: a.jsonl, sequence_length: 24}\nvalidation: {sequences: 0}\n"
        "train: {global_batch_size: 1}\noptimizer: {lr: 3e-2, warmup_steps: 0}"
    )
    write(tmp_path, {"job.yaml": job, "a.jsonl": lines([record] * 2)})
    more = {
        "chat": "train.steps=20",
        "adapter": "train.steps=1 lora.rank=2",
        "text": "train.steps=1",
    }
    jobs.train(1, tmp_path / "job.yaml", tmp_path / "run", *more[how].split())
    export_run(
        tmp_path / "run", out := tmp_path / "out", format="adapter" if how == "adapter" else "bf16"
    )
    exported = AutoTokenizer.from_pretrained(out)
    ends = eos if how == "text" else [end, eos]
    assert stated(out, "eos_token_id") == [ends] * (1 if how == "adapter" else 2)
    assert exported.eos_token_id == (eos if how == "text" else end)
    if how == "chat":
        prompt = exported.apply_chat_template(
            turns("a"), add_generation_prompt=True, return_tensors="pt"
        )
        answer = AutoModelForCausalLM.from_pretrained(out).generate(
            prompt["input_ids"], max_new_tokens=9
        )
        assert exported.decode(answer[0, prompt["input_ids"].shape[1] :]) == "b<e>"
