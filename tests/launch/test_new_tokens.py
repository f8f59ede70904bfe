"""A tokenizer with new tokens, and the modules that train whole beside LoRA's adapters."""

import functools
import json
import shutil
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoTokenizer

from fp8dist.launch.export.command import export_run
from fp8dist.launch.model import hub, vocabulary
from tests.architectures import load, tiny
from tests.launch import jobs
from tests.launch.corpora import lines
from tests.launch.layouts import assert_same_steps, slow

NEW = ["<turn>", "<stop>", "<tool>"]
TOKENS = torch.tensor([[256, 70, 71, 257, 258, 72]])
BOTH = "lora.rank=2 lora.train_also=[embed_tokens,lm_head]"


class Runs:
    def __init__(self, folders):
        self.folders, self.tokenizer = folders, folders.mktemp("tokenizer")
        tokenizer = hub.byte_tokenizer()
        tokenizer.add_special_tokens({"extra_special_tokens": NEW})
        tokenizer.save_pretrained(self.tokenizer)
        self.text = folders.mktemp("text") / "text.jsonl"
        self.text.write_text(lines({"text": f"<turn>{n}<stop>"} for n in range(99)))

    @functools.cache  # noqa: B019
    def base(self, tied=False, family="llama", **settings):
        folder = self.folders.mktemp("base")
        model = tiny(family, num_hidden_layers=2, tie_word_embeddings=tied, **settings)
        model.save_pretrained(folder)
        hub.byte_tokenizer().save_pretrained(folder)
        return folder

    def arguments(self, base, overrides=""):
        return (
            *(f"model={{name: {base}}}", f"data.tokenizer={self.tokenizer}", "float8.recipe=none"),
            *(f"data.files={self.text}", "data.sequence_length=12", "validation.sequences=2"),
            *("train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=1"),
            *("optimizer.lr=0.02", "optimizer.warmup_steps=0", "optimizer.decay=constant"),
            *overrides.split(),
        )

    @functools.cache  # noqa: B019
    def run(self, ranks, base, overrides=""):
        folder = self.folders.mktemp("run")
        jobs.train(ranks, jobs.TINY, folder, *self.arguments(base, overrides))
        return folder

    def launch(self, base, overrides="", ranks=1):
        folder = self.folders.mktemp("run")
        return jobs.launch(ranks, jobs.TINY, folder, *self.arguments(base, overrides))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory)


@pytest.mark.parametrize(("tied", "family"), [(False, "llama"), slow(True, "gpt2")])
def test_new_rows_start_at_the_mean_and_are_exported(runs, tmp_path, tied, family):
    base = runs.base(tied, family)
    export_run(runs.run(1, base, "optimizer.lr=1e-12 train.steps=1"), tmp_path, format="float32")
    before, after = load(base), load(tmp_path)
    assert after.config.vocab_size == len(AutoTokenizer.from_pretrained(tmp_path)) == 259
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight for model in (before, after))
        torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(3, -1)]))


@pytest.mark.parametrize(
    ("ranks", "layout", "tied", "overrides"),
    [
        (2, "parallel.tp=2", True, BOTH),
        slow(2, "", False, ""),
        slow(2, "parallel.tp=2", False, ""),
        slow(4, "parallel.tp=2 parallel.sequence_parallel=false", True, ""),
        slow(2, "parallel.pp=2", True, "lora.rank=2 lora.train_also=lm_head"),
        slow(2, "parallel.pp=2", False, BOTH),
        slow(2, "parallel.cp=2", True, BOTH),
        slow(2, "parallel.tp=2", False, f"{BOTH[:-1]},norm,o_proj]"),
        slow(2, "", False, "model.config.vocab_size=640"),  # a rank has only new rows
    ],
)
def test_every_layout_begins_as_one_rank_which_resumes_it(
    runs, tmp_path, ranks, layout, tied, overrides
):
    arguments = runs.arguments(runs.base(tied), overrides)
    jobs.train(ranks, jobs.TINY, tmp_path, *arguments, *layout.split(), "train.steps=1")
    ours = jobs.train(1, jobs.TINY, tmp_path, *arguments)
    alone = jobs.metrics(runs.run(1, runs.base(tied), overrides))
    assert_same_steps([ours[0] | {"val_loss": 0}, ours[1]], [alone[0] | {"val_loss": 0}, alone[1]])


@pytest.mark.parametrize(
    ("tied", "family", "overrides"),
    [
        (True, "llama", BOTH),
        slow(False, "llama", f"{BOTH[:-1]},norm,layers.0.mlp] float8.recipe=delayed"),
        slow(True, "gemma3_text", "lora.rank=2 lora.train_also=embed_tokens"),
        slow(False, "gpt_oss", f"{BOTH[:-1]},layers.0.self_attn,router]"),
    ],
)
def test_peft_makes_the_merged_model_of_the_adapter(runs, tmp_path, tied, family, overrides):
    run = runs.run(1, runs.base(tied, family), overrides)
    export_run(run, tmp_path / "merged", format="float32")
    report = export_run(run, tmp_path / "adapter", format="adapter")
    assert "resize_token_embeddings(259)" in str(report)
    merged = load(tmp_path / "merged")
    assert merged.config.tie_word_embeddings == tied
    for table in (merged.get_input_embeddings(), merged.lm_head):
        assert (table.weight[256] - table.weight[257]).abs().max() > 0.01
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())


@pytest.mark.parametrize("overrides", ["lora.rank=2", slow("model.config.vocab_size=260")])
def test_an_adapter_with_new_tokens_takes_further_ones(runs, tmp_path, overrides):
    first = runs.run(1, runs.base(True), BOTH)
    export_run(first, tmp_path / "before", format="float32")
    export_run(first, tmp_path / "adapter", format="adapter")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    tokenizer.add_tokens(["12"])
    tokenizer.save_pretrained(tmp_path / "more")
    overrides += f" data.tokenizer={tmp_path}/more optimizer.lr=1e-12 train.steps=1"
    export_run(runs.run(1, tmp_path / "adapter", overrides), tmp_path / "after", format="float32")
    old, new = (load(tmp_path / name).lm_head.weight for name in ("before", "after"))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0, keepdim=True)]))


def test_lora_does_not_leave_new_tokens_untrained_in_silence(runs):
    said = jobs.only_error(runs.launch(runs.base(), "lora.rank=2 lora.train_also=lm_head"))
    assert "Set lora.train_also=[lm_head, embed_tokens]" in said
    spare_rows = runs.launch(runs.base(vocab_size=272), "lora.rank=2 train.steps=1")
    assert spare_rows.code == 0
    assert "3 new tokens, such as '<turn>'. They stay untrained" in spare_rows.output


@pytest.mark.exhaustive
def test_a_pipeline_names_both_frozen_tables(runs):
    said = jobs.only_error(runs.launch(runs.base(), "lora.rank=2 parallel.pp=2", ranks=2))
    assert "Set lora.train_also=[embed_tokens, lm_head]" in said


def test_refusals(runs, tmp_path):
    def refusal(overrides, base=None):
        return jobs.only_error(runs.launch(base or runs.base(), overrides))

    assert "The model has embed_tokens, q_proj" in refusal("lora.rank=2 lora.train_also=wte")
    assert "no layer to adapt" in refusal("lora.rank=2 lora.train_also=layers")
    other = shutil.copytree(runs.base(), tmp_path / "other")
    config = json.loads((other / "tokenizer.json").read_text())
    config["model"]["vocab"] = {t: -id % 256 for t, id in config["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(config))
    assert "the tokenizer that belongs to the model" in refusal("", other)


@pytest.mark.exhaustive
def test_a_models_own_tokenizer_grows_it_only_if_asked(runs, tmp_path):
    """Gemma 3's has a token for images, which its text models have no row for."""
    base = shutil.copytree(runs.base(), tmp_path / "base")
    shutil.copytree(runs.tokenizer, base, dirs_exist_ok=True)
    assert "set model.config.vocab_size" in jobs.only_error(runs.launch(base))
    assert "grows from 256 to 259" in runs.launch(base, "model.config.vocab_size=259").output


def _without_growth():
    return mock.patch.object(vocabulary, "grown", lambda job, config: config)


@pytest.mark.exhaustive
def test_a_run_that_began_without_room_for_unused_tokens_resumes(runs, tmp_path):
    (tmp_path / "plain.txt").write_text("no new token " * 99)
    arguments = runs.arguments(runs.base(), f"data.files={tmp_path}/plain.txt")
    jobs.train(1, jobs.TINY, tmp_path / "run", *arguments, during=_without_growth)
    jobs.train(1, jobs.TINY, tmp_path / "run", *arguments, "train.steps=3")
    export_run(tmp_path / "run", tmp_path / "out")
    assert load(tmp_path / "out").config.vocab_size == 256
