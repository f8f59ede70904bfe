"""Chat data in a job: its forms, its packing and its loss."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fp8dist.launch.data import summary
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from tests.launch import jobs
from tests.launch.chats import MARKED, PLAIN, TOOLS, call, made, result, say, tokenizer_for, turns
from tests.launch.corpora import ids, lines, prepare, trained_tokenizer, write
from tests.launch.jobs import TINY, TOY, fake_mesh

CHAT = ("data.files=chat.jsonl", "data.field=messages", "data.sequence_length=64")


@pytest.fixture(scope="module")
def shared_tokenizer():
    return trained_tokenizer("ByteLevel", ("<s>", "</s>", "<b>", "<e>"))


@pytest.fixture
def tokenizer(shared_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_tokenizer.chat_template = PLAIN
    return shared_tokenizer


def corpus_of(tokenizer, records, *overrides):
    write(Path(), {"chat.jsonl": lines(records)})
    return prepare(*CHAT, *overrides, tokenizer=tokenizer)


def test_every_form_gives_the_same_tokens(tokenizer):
    messages = turns("Name a colour.", "Blue.")
    sharegpt = [{"from": "human", "value": "Name a colour."}, {"from": "gpt", "value": "Blue."}]
    forms = [
        {"messages": messages},
        {"messages": turns([{"type": "text", "text": "Name a colour."}], "Blue.\ud83d")},
        {"conversations": sharegpt},
        {"prompt": "Name a colour.", "completion": "Blue."},
        {"prompt": messages[:1], "completion": messages[1:], "label": True},
        {"prompt": "Name a colour.", "completion": "Seven.", "label": False},
        {"messages": json.dumps(messages)},
        {"messages": repr(messages)},
        {"messages": turns(*([{"type": "text", "value": m["content"]}] for m in messages))},
        {"instruction": "Name a colour.", "input": "", "output": "Blue."},
    ]
    (tokens,) = corpus_of(tokenizer, forms, "data.packing=single")[1].training
    assert ids(tokens) == ids(tokens)[:64] * 9
    write(Path(), {"a.csv": "prompt,completion\nName a colour.,Blue.\n,\nNo answer.,\n"})
    assert (
        ids(prepare(*CHAT, "data.files=a.csv", tokenizer=tokenizer)[1].training[0])
        == ids(tokens)[:64]
    )


def test_other_trainers_records_are_read():
    body = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}"
    tokenizer = tokenizer_for("{{ tools|tojson }}" + PLAIN.replace("{{ m.content }}", body))
    messages = [say("user", "Tide?"), call("Oban"), result("0.4 m"), say("assistant", "Low.")]
    function = messages[1]["tool_calls"][0]["function"]
    sharegpt = zip(
        ("human", "function_call", "observation", "gpt"),
        ("Tide?", json.dumps(function), "0.4 m", "Low."),
        strict=True,
    )
    results = [{"name": "tide", "response": "0.4 m"}]
    for turns_ in (
        {"conversations": [{"from": role, "value": value} for role, value in sharegpt]},
        {
            "messages": [
                messages[0],
                call("", tool_calls=[{"name": "tide", "args": {"port": "Oban"}}]),
                *messages[2:],
            ]
        },
        {
            "messages": [
                messages[0] | {"tool_calls": None},
                call("", tool_calls=[{"name": "tide", "input": {"port": "Oban", "hour": None}}]),
                *messages[2:],
            ]
        },
        {"messages": [messages[0], call("Oban", content="Low.", tool_responses=results)]},
        {"messages": [messages[0], say("assistant", None, function_call=function), *messages[2:]]},
    ):
        record = turns_ | {"tools": json.dumps([TOOLS[0]["function"]])}
        assert made(tokenizer, record) == made(tokenizer, {"messages": messages, "tools": TOOLS})
    alpaca = {"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]}
    assert made(tokenizer, alpaca) == made(tokenizer, turns("a", "b", "c\n\nd", "e"))


@pytest.mark.parametrize(
    "text", ['[{"value": 3}]', '[{"role": "assistant", "content": "a"}]', "[{"]
)
def test_a_completion_may_be_json(text):
    (example,) = made(tokenizer_for(PLAIN), {"prompt": "Give JSON.", "completion": text})
    assert example.targets == f"«{text}<e>»"


def test_a_preferred_answer_follows_its_prompt(tokenizer):
    messages = turns("a", "b")
    chosen = corpus_of(tokenizer, [{"prompt": "a", "chosen": messages[1:]}], "data.field=chosen")
    expected = ids(chosen[1].training[0])
    assert ids(corpus_of(tokenizer, [{"messages": messages}])[1].training[0]) == expected


@pytest.mark.parametrize(
    ("record", "sample"),
    [
        ({"prompt": "The tide is", "completion": " low."}, "<s>The tide is« low.</s>»"),
        (
            {"instruction": "Tide?", "input": "Oban", "output": "Low."},
            "<s>Tide?\n\nOban\n\n«Low.</s>»",
        ),
    ],
)
def test_a_base_model_needs_no_template_for_a_prompt_and_its_completion(tokenizer, record, sample):
    tokenizer.chat_template = None
    (tokens,) = corpus_of(tokenizer, [record], "data.field=text")[1].training
    assert summary._sample(tokens.read(0, 65), tokenizer) == sample


def test_conversations_that_are_too_long_count_as_skipped(tokenizer):
    records = [{"messages": turns("q", "\x1b" * (99 if n % 10 else 1))} for n in range(100)]
    with pytest.raises(JobError, match=r"90 of 100 records skipped.*Raise data.sequence_length"):
        corpus_of(tokenizer, records)
    assert "90 of 100" in corpus_of(tokenizer, records, "data.max_skipped=0.9")[1].notes[0]


def test_a_conversation_far_too_long_is_not_tokenized_whole(tokenizer):
    record = {"messages": turns("a", "word " * 400_000)}
    tracemalloc.start()
    assert made(tokenizer, record, length=64) == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2_000_000


def test_answers_in_a_prompt_are_no_targets(tokenizer):
    messages = turns("a", "b", "c", "d")
    _, data = corpus_of(tokenizer, [{"prompt": messages[:3], "completion": messages[3:]}])
    assert data.training[0].targets == len(tokenizer.encode("d<e>", add_special_tokens=False))


@pytest.mark.parametrize(
    ("template", "record", "override", "message"),
    [
        (None, {}, "", "has no chat template. Name a Jinja file in data.chat_template"),
        (PLAIN, {"messages": [{"role": "bot", "content": "a"}]}, "", ":2: unknown role 'bot'"),
        (PLAIN, {"messages": turns("a", 7)}, "", ":2: a message's content must be text"),
        (PLAIN, {"messages": "text"}, "", ":2: conversations and plain documents are mixed"),
        (PLAIN, {}, "data.field=chat", "For conversations it is messages"),
        (PLAIN, {"messages": "[{'role': "}, "", ":2: 'messages' is not valid JSON"),
        (PLAIN, {"conversations": 7}, "", ":2: expected a list of messages"),
        (PLAIN, {"messages": [say("assistant", "a", weight=0.5)]}, "", ":2: a message's weight"),
        (PLAIN, {"messages": [call("a", tool_calls=[7])]}, "", ":2: a tool call needs a name"),
        (PLAIN, {"messages": turns("a", "b"), "tools": {"a": 1}}, "", ":2: tools must be a list"),
        (
            PLAIN,
            {"messages": turns("a", "b"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "",
            ":2: chat_template_kwargs cannot set 'chat_template'",
        ),
        (PLAIN, {}, "data.packing=stream", "conversations are not cut"),
        (PLAIN, {}, "data.sequence_length=4", "is a target. 2 of 2 records skipped, since the con"),
        (
            "{{ raise_exception('Roles must alternate') }}",
            {},
            "",
            ":1: the chat template failed (Ro",
        ),
    ],
    ids=lambda value: "",
)
def test_refusals(tokenizer, template, record, override, message):
    tokenizer.chat_template, good = template, {"messages": turns("a", "b")}
    with pytest.raises(JobError, match=re.escape(message)):
        Batches(*corpus_of(tokenizer, [good, record or good], *override.split()), fake_mesh())


def test_data_without_an_answer(tokenizer):
    with pytest.raises(JobError, match=r"no token of .* is a target.*the assistant has no turn"):
        Batches(*corpus_of(tokenizer, [{"messages": turns("a")}]), fake_mesh())


def test_the_command_reports_the_packing_and_marks_a_sample(tokenizer):
    records = [{"messages": turns("q", "\x1b" * size)} for size in (1, 99, 1, 1)]
    write(Path(), {"chat.jsonl": lines(records), "chat.jinja": PLAIN})
    own = ("data.chat_template=chat.jinja", "validation.sequences=0", "train.global_batch_size=1")
    said = summary.tokenize_job(load_job(TOY, ["output_dir=run", *CHAT, *own]))
    assert re.search(r"1 of 4 records skipped, .* longer than .* is .*chat.jsonl:2", said)
    assert (
        "96 tokens from 1 file, of which 18 are targets, in 2 sequences that are 75.0% full" in said
    )
    assert said.endswith("<b>user\nq<e>\n<b>assistant\n«\\x1b<e>\n\\x00»")


def test_plain_documents_can_be_packed_whole(tokenizer):
    write(Path(), {"a.jsonl": lines({"text": t} for t in ("aa", "b" * 10, "cccc"))})
    job = ("data.files=a.jsonl", "data.packing=whole", "data.sequence_length=8")
    job, data = prepare(*job, "validation.sequences=0", "train.global_batch_size=3")
    (batch,) = Batches(job, data, fake_mesh()).training(1)
    a, b, c, no = *b"abc", -100
    assert sorted(zip(*(tensor.tolist() for tensor in batch[:3]), strict=True)) == [
        ([b, b, 0, 0, 0, 0, 0, 0], [b, 0, no, no, no, no, no, no], [0, 1, 2, 0, 1, 2, 3, 4]),
        ([b] * 8, [b] * 7 + [no], list(range(8))),
        ([c, c, c, c, 0, a, a, 0], [c, c, c, 0, no, a, 0, no], [0, 1, 2, 3, 4, 0, 1, 2]),
    ]
    assert "1 of 3 records split" in data.notes[0]


CONVERSATIONS = [turns("a" * n, "is " * (n % 5 + 1), *["b", "no"] * (n % 2)) for n in range(1, 10)]


@pytest.fixture(scope="module")
def chat_job(tmp_path_factory, shared_tokenizer):
    """A job whose first batch is all its data, and transformers' loss and gradient, unpacked."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), shared_tokenizer
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "llama", vocab_size=400, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "base")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder / "base")
    records = lines({"messages": messages} for messages in CONVERSATIONS)
    job = (
        "output_dir: run\nmodel: {name: ./base}\nfloat8: {recipe: none}\ntrain: {steps: 1}\n"
        "data: {files: a.jsonl, field: messages, chat_template: a.jinja, sequence_length: 64}\n"
        "validation: {files: b.jsonl}\noptimizer: {lr: 1e-12}"
    )
    write(folder, {"job.yaml": job, "a.jsonl": records, "b.jsonl": records, "a.jinja": PLAIN})

    options = {
        "chat_template": MARKED,
        "return_assistant_tokens_mask": True,
        "return_tensors": "pt",
    }
    unpacked = [tokenizer.apply_chat_template(one, **options) for one in CONVERSATIONS]
    count, loss = sum(one["assistant_masks"].sum() for one in unpacked), 0
    for one in unpacked:
        labels = one["input_ids"].masked_fill(one["assistant_masks"] == 0, -100)
        loss += model(one["input_ids"], labels=labels, num_items_in_batch=count).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    return folder / "job.yaml", [loss.item(), norm.item(), loss.item()]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "train.global_batch_size=7"),
        (2, "train.global_batch_size=7 train.micro_batch_size=1"),
        (2, "train.global_batch_size=7 train.micro_batch_size=2 parallel.tp=2"),
        (2, "train.global_batch_size=9 data.packing=single"),
    ],
)
def test_the_loss_is_that_of_transformers_unpacked(chat_job, tmp_path, ranks, overrides):
    job, expected = chat_job
    (record,) = jobs.train(ranks, job, tmp_path, *overrides.split())
    assert [record[key] for key in ("loss", "grad_norm", "val_loss")] == pytest.approx(
        expected, 1e-5
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == PLAIN


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_packed_float8_job_resumes_bit_for_bit(tmp_path, recipe):
    job = ("data.packing=whole", "data.sequence_length=32", "train.global_batch_size=2")
    write(tmp_path, {"a.jsonl": lines({"text": "word " * (n % 5)} for n in range(40))})
    job += (f"data.files={tmp_path}/a.jsonl", f"float8.recipe={recipe}", "validation.sequences=0")
    jobs.train(1, TINY, tmp_path / "a", *job, "train.steps=1")
    resumed, unbroken = (jobs.train(1, TINY, tmp_path / n, *job, "train.steps=2") for n in "ab")
    assert jobs.trajectory(resumed) == jobs.trajectory(unbroken)
