"""The fine-tuning guide, word for word, on a small model under the name of the real one."""

import contextlib
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from typer.testing import CliRunner

from fp8dist.launch.cli import app
from tests.architectures import tiny
from tests.launch import jobs
from tests.launch.layouts import slow

GUIDE = (jobs.ROOT / "docs" / "fine-tuning.md").read_text()
STEPS = GUIDE.partition("## From a base model to a served one")[2].partition("\n## ")[0]


def save_base(folder):
    """It knows the captain's sentences, but no turns, and goes on for ever."""
    text = re.findall(r'"content": "(.*?)"', (jobs.ROOT / "configs" / "chat.jsonl").read_text())
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(text, trainers.BpeTrainer(special_tokens=["<p>", "<s>", "</s>"]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    model = tiny("llama", vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.02)
    ids, optimizer = (
        torch.tensor(tokenizer.encode("".join(text))),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(40):
        rows = ids[torch.randint(len(ids) - 32, (8, 1)) + torch.arange(32)]
        optimizer.zero_grad()
        model(rows, labels=rows).loss.backward()
        optimizer.step()
    with torch.no_grad():  # the same logits from larger states, so that a row learns in a few steps
        model.model.norm.weight *= 8
        model.lm_head.weight /= 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def working_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def on_pooled_ranks(line, folder):
    """Saves the start of torchrun and of its two ranks."""
    program, command, *words = shlex.split(line)
    if program != "fp8dist":
        return subprocess.check_output(line, shell=True, text=True)
    if command not in ("train", "eval"):
        return CliRunner().invoke(app, [command, *words], catch_exceptions=False).output
    start = jobs.evaluate if command == "eval" else jobs.as_written
    outcome = start(2, *words, during=lambda: working_in(folder))
    assert outcome.code == 0, outcome.output
    return outcome.output


def in_a_shell(line, folder):
    path = os.pathsep.join([str(jobs.ROOT), *sys.path])
    script = f'fp8dist() {{ {shlex.join(jobs.FP8DIST)} "$@"; }}; {line}'
    outcome = jobs.execute(["bash", "-c", script], folder, PYTHONPATH=path)
    assert outcome.code == 0, outcome.output
    return outcome.output


@pytest.mark.parametrize("execute", [on_pooled_ranks, slow(in_a_shell)])
def test_a_base_model_learns_new_tokens_in_two_phases_and_stops(tmp_path, monkeypatch, execute):
    monkeypatch.chdir(tmp_path)
    save_base(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    (tmp_path / "configs").symlink_to(jobs.ROOT / "configs")
    printed, variables = "", {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", STEPS, re.M | re.S):
        if language == "python":
            exec(block, variables)
        elif language == "yaml":
            (tmp_path / block.split()[1]).write_text(block)
        else:
            lines = block.replace("\\\n", "").splitlines()
            printed += "".join(execute(line, tmp_path) for line in lines)

    first, second = (jobs.metrics(tmp_path / "runs" / name) for name in ("first", "second"))
    assert second[0]["initial_val_loss"] == min(r["val_loss"] for r in first if "val_loss" in r)
    before, after = map(float, re.findall(r"^validation loss (\S+)", printed, re.M))
    assert after < before

    tokenizer = AutoTokenizer.from_pretrained("served")
    prompt = tokenizer.apply_chat_template(
        variables["asked"], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    written = AutoModelForCausalLM.from_pretrained("served").generate(prompt, max_new_tokens=60)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) == f"{variables['answer']}<|end|>"
    assert variables["answer"].endswith("Fair winds!")
