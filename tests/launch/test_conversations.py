"""Chat data: its forms, its targets, its packing and its loss."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fp8dist.launch.data import conversations, summary
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.job import JobError
from fp8dist.launch.job_file import load_job
from tests.launch import jobs
from tests.launch.corpora import ids, lines, prepare, trained_tokenizer, write
from tests.launch.jobs import TINY, TOY, fake_mesh

PROMPT = "{% if add_generation_prompt %}<b>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<b>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}" + PROMPT
MARKED = PLAIN.replace(
    "{{ m.content }}<e>\n",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<e>{% endgeneration %}"
    "{% else %}{{ m.content }}<e>{% endif %}{{ '\\n' }}",
)
CHAT = ("data.files=chat.jsonl", "data.field=messages", "data.sequence_length=64")


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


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


def marked(tokenizer, messages):
    parsed = conversations.parse(messages, {}, "", "", Findings())
    encoded = conversations.Template(tokenizer).encode(parsed)
    return summary._sample(np.pad(encoded, (0, 1)), tokenizer)


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (  # The answer also stands in the question.
            PLAIN,
            turns("é🙂", "é🙂", "b", ""),
            "<b>user\né🙂<e>\n<b>assistant\n«é🙂<e>»\n<b>user\nb<e>\n<b>assistant\n«<e>»\n",
        ),
        (  # As Llama 2: the content is trimmed, and a space comes before the end token.
            each("{{ '[' + m.content + ']' if m.role == 'user' else m.content|trim + ' </s>' }}"),
            turns("a", " b ", "c", "d"),
            "[a]«b </s>»[c]«d </s>»",
        ),
        (  # As Qwen3: only the last answer keeps its thought.
            PLAIN.replace(
                "m.content",
                "'(' + m.content if loop.last and m.role == 'assistant' "
                "else m.content.split(')')[-1]",
            ),
            turns("a", "hm)b", "c", "oh)d"),
            "<b>user\na<e>\n<b>assistant\n«b<e>»\n<b>user\nc<e>\n<b>assistant\n«(oh)d<e>»\n",
        ),
        (each("{{ m.content }}\nEND\n"), turns("a", "b"), "a\nEND\n«b\nEND»\n"),
        (
            each("{{ m.role }}:\n{{ m.content }}\n"),
            turns("a", "b"),
            "user:\na\nassistant:\n«b\n</s>»",
        ),
        (
            each("<b>{{ m.content }}{{ m.tool_calls|join }}<e>"),
            [
                *turns("a"),
                {"role": "assistant", "tool_calls": ["f()"]},
                {"role": "tool", "content": "1"},
            ],
            "<b>a<e><b>«f()<e>»<b>1<e>",
        ),
    ],
    ids=["plain", "trims", "rewrites", "ends in text", "no end", "tool call"],
)
def test_the_answers_are_the_targets_with_their_end_token(tokenizer, template, messages, expected):
    tokenizer.chat_template = template
    assert marked(tokenizer, messages) == expected


def test_every_form_gives_the_same_tokens(tokenizer):
    messages = turns("Name a colour.", "Blue.")
    sharegpt = [{"from": "human", "value": "Name a colour."}, {"from": "gpt", "value": "Blue."}]
    forms = [
        {"messages": messages},
        {"messages": turns([{"type": "text", "text": "Name a colour."}], "Blue.\ud83d")},
        {"conversations": sharegpt},
        {"prompt": "Name a colour.", "completion": "Blue."},
        {"prompt": messages[:1], "completion": messages[1:]},
    ]
    (tokens,) = corpus_of(tokenizer, forms, "data.packing=single")[1].training
    assert ids(tokens) == ids(tokens)[:64] * 5
    write(Path(), {"a.csv": "prompt,completion\nName a colour.,Blue.\n"})
    assert (
        ids(prepare(*CHAT, "data.files=a.csv", tokenizer=tokenizer)[1].training[0])
        == ids(tokens)[:64]
    )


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
        (PLAIN, {}, "data.field=text", "For conversations it is messages"),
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
        "93 tokens from 1 file, of which 12 are targets, in 2 sequences that are 72.7% full" in said
    )
    assert said.endswith("<b>user\nq<e>\n<b>assistant\n«\\x1b<e>»\n")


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


def test_a_model_that_would_mix_packed_documents_is_refused(tmp_path):
    bloom = "model.config={model_type: bloom, vocab_size: 256, hidden_size: 32, n_layer: 1}"
    write(tmp_path, {"a.jsonl": lines([{"text": "word"}] * 9)})
    job = (bloom, f"data.files={tmp_path}/a.jsonl", "data.sequence_length=16", "train.steps=1")
    job += ("train.global_batch_size=2", "validation.sequences=0")
    said = jobs.refusal(1, TINY, tmp_path / "run", *job, "data.packing=whole")
    assert "would see each other" in said
    assert jobs.train(1, TINY, tmp_path / "run", *job, "data.packing=single")
