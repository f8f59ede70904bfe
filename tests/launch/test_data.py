"""From files to tokens, and from tokens to batches."""

import gzip
import json
import os
import re
import tracemalloc
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fp8dist.launch.data import corpus, documents
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.job import JobError
from fp8dist.launch.job_file import load_job
from fp8dist.launch.model import hub
from fp8dist.launch.seeds import shuffled
from tests.launch.jobs import TOY, fake_mesh

TEXTS = ["Hello, world.\nA second line.", "Привет 世界 🙂 مرحبا\u2028end"]
BYTES = [byte for text in TEXTS for byte in (*text.encode(), 0)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def tokenize(tmp_path):
    def tokenize(name, content=None, *overrides, tokenizer=None):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        job = load_job(TOY, [f"output_dir={tmp_path}", f"data.files={tmp_path / name}", *overrides])
        return corpus.prepare(job, tokenizer).tokens()

    return tokenize


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", LINES.rstrip()),
        ("a.jsonl", "\ufeff\n" + LINES.replace("\n", '\r\n \r\n{"text": ""}\n\ufeff')),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl", json.dumps({"text": BYTES})),
    ],
    ids=["plain", "no last newline", "marks and blanks", "utf-16", "gzip", "token ids"],
)
def test_json_lines(tokenize, name, content):
    assert tokenize(name, content).tolist() == BYTES


def test_text_files_by_glob(tokenize, tmp_path):
    (tmp_path / "1.txt").write_bytes(TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "2.txt").write_bytes(b"\n")
    (tmp_path / "3.txt").write_bytes(TEXTS[1].encode())
    assert tokenize("*.txt").tolist() == BYTES


def test_parquet(tokenize, tmp_path):
    table = pyarrow.table({"body": TEXTS, "ids": [BYTES[:5], BYTES[5:]], "gap": ["a", None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    assert tokenize("a.parquet", None, "data.field=body").tolist() == BYTES
    assert tokenize("a.parquet", None, "data.field=ids").tolist() == BYTES
    with pytest.raises(JobError, match=r"a.parquet: no field 'text'.*body, ids, gap"):
        tokenize("a.parquet")
    with pytest.raises(JobError, match=r"a.parquet: row 2: 'gap' must be text"):
        tokenize("a.parquet", None, "data.field=gap")


def test_token_arrays(tokenize, tmp_path):
    ids = np.arange(140_000).reshape(2, -1)
    np.save(tmp_path / "a.npy", ids.astype(">i4"))
    assert np.array_equal(tokenize("a.npy"), ids.ravel())
    raw = ids.astype(np.uint16)
    assert np.array_equal(tokenize("a.bin", raw.tobytes(), "data.token_dtype=uint16"), raw.ravel())
    for array, message in [(ids * 0.5, "must be integers"), (ids - 100, "run from -100")]:
        np.save(tmp_path / "bad.npy", array)
        with pytest.raises(JobError, match=message):
            tokenize("bad.npy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', "a.jsonl:4: not valid JSON"),
        ("a.jsonl", LINES + '{"txet": "a"}', "a.jsonl:3: no field 'text'"),
        ("a.jsonl", '{"text": null}', "a.jsonl:1: 'text' must be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: 'text' holds half of a surrogate"),
        ("a.json", '[{"text": "a"}]', "a.json:1: expected an object"),
        ("a.txt", b"ok\n" * 30_000 + "café".encode("latin-1"), "a.txt:30001: this is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt:1: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "a.txt.gz: the file is damaged"),
        ("a.parquet", "text", "a.parquet: not a readable Parquet"),
        ("a.npy", "text", "a.npy: not a readable array"),
        ("a.bin", "text", "a.bin: a .bin file does not say its dtype"),
        ("a.csv", "text", "a.csv: cannot tell its format"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_bad_data_names_its_file_and_line(tokenize, tmp_path, name, content, message):
    with pytest.raises(JobError, match=re.escape(message)):
        tokenize(name, content)
    assert {path.suffix for path in (tmp_path / "tokens").iterdir()} <= {".lock"}


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_a_long_file_gets_the_tokens_of_the_whole_text(tokenize, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    text = "".join(piece.content for piece in documents.built_in())[: 3 * documents.PIECE + 99]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = getattr(pre_tokenizers, kind)()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    assert tokenize("a.txt", text, tokenizer=tokenizer).tolist() == [*tokenizer.encode(text), 1]


def test_the_exported_byte_tokenizer_gives_the_jobs_tokens(tokenize):
    tokenizer = hub.byte_tokenizer()
    assert tokenize("a.jsonl", LINES, tokenizer=tokenizer).tolist() == BYTES
    assert tokenizer.decode(BYTES, skip_special_tokens=True) == "".join(TEXTS)


def test_tokenizing_happens_once_until_the_file_changes(tokenize):
    path = tokenize("a.txt", "one").filename
    with mock.patch.object(documents, "read", side_effect=AssertionError):
        assert isinstance(tokenize("a.txt"), np.memmap)
    os.truncate(path, 4)
    assert tokenize("a.txt").tolist() == [*b"one", 0]
    assert tokenize("a.txt", "three").tolist() == [*b"three", 0]


@pytest.mark.parametrize(
    ("name", "line"), [("txt", "word "), ("jsonl", LINES * 9)], ids=["txt", "jsonl"]
)
def test_ten_times_the_corpus_takes_no_more_memory(tokenize, tmp_path, monkeypatch, name, line):
    monkeypatch.setattr(documents, "PIECE", 4000)
    monkeypatch.setattr(corpus, "_BATCH", 16_000)
    job, mesh = load_job(TOY), fake_mesh()
    peaks = []
    for size in (100_000, 1_000_000):
        (tmp_path / f"{size}.{name}").write_text(line * (size // len(line)), encoding="utf-8")
        tracemalloc.start()
        Batches(job, tokenize(f"{size}.{name}"), mesh).training(1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffled_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def starts(micro_batches):
    return [int(row[0]) for batch in micro_batches if batch.weight for row in batch.tokens]


def batches(*overrides, rank=0, dp=1, tp=1):
    """85 sequences of 16, in which every token tells its position."""
    return Batches(load_job(TOY, overrides), np.arange(85 * 16 + 1), fake_mesh(rank, dp, tp))


def test_each_epoch_is_a_new_order_of_all_but_the_held_out_sequences():
    def epoch(data, number):
        return [s for step in range(1, 11) for s in starts(data.training(10 * number + step))]

    data = batches()
    first, second, held_out = epoch(data, 0), epoch(data, 1), starts(data.validation())
    assert len(held_out) == 5
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(0, 85 * 16, 16))
    assert sorted(first) != first != second
    assert epoch(batches(), 0) == first != epoch(batches("train.seed=1"), 0)
    assert data.training(1)[0].tokens[0].tolist() == list(range(first[0], first[0] + 17))


@pytest.mark.parametrize(("dp", "tp", "micro"), [(2, 1, 8), (3, 2, 2), (7, 1, 1), (8, 1, 3)])
def test_ranks_share_one_global_batch(dp, tp, micro):
    size = f"train.micro_batch_size={micro}"
    shares = [batches(size, rank=rank, dp=dp, tp=tp).training(12) for rank in range(dp * tp)]
    assert len({len(share) for share in shares}) == 1
    assert all(starts(share) == starts(shares[n - n % tp]) for n, share in enumerate(shares))
    everything = [batch for share in shares[::tp] for batch in share]
    assert max(len(batch.tokens) for batch in everything) <= micro
    assert sorted(starts(everything)) == sorted(starts(batches().training(12)))
    assert sum(batch.weight for batch in everything) == pytest.approx(dp)


def test_too_little_data(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "job.yaml").write_text("output_dir: a\nmodel: {name: b}\ndata:\n  files: a.txt")
    job = load_job(tmp_path / "job.yaml", [f"output_dir={tmp_path}"])
    with pytest.raises(JobError, match=r"job.yaml:4: .*too little data: 0 tokens in .*a.txt"):
        Batches(job, corpus.prepare(job, None).tokens(), fake_mesh())
