"""From files, folders and datasets to tokens."""

import bz2
import gzip
import json
import lzma
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fp8dist.launch.data import documents, encoding, formats
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.job import JobError
from fp8dist.launch.model import hub
from tests.launch.corpora import (
    ids,
    lines,
    prepare,
    reference_text,
    text_of,
    trained_tokenizer,
    write,
)
from tests.launch.jobs import fake_mesh

TEXTS = ["Hello, world.\nA second line.", "Привет 世界 🙂 مرحبا\u2028end"]
BYTES = [byte for text in TEXTS for byte in (*text.encode(), 0)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = f'id,text\r\n1,"{TEXTS[0]}"\r\n\r\nx,{TEXTS[1]}\r\n3,\r\n'
ZSTD = pyarrow.compress(LINES.encode(), "zstd", asbytes=True)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1048576\n"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenize(name, content=None, *overrides, tokenizer=None):
    write(Path(), {} if content is None else {name: content})
    return ids(prepare(f"data.files='{name}'", *overrides, tokenizer=tokenizer)[1].training[0])


FILES = {
    "plain.jsonl": LINES,
    "no last newline.JSONL": LINES.rstrip(),
    "marks and blanks.jsonl": "\ufeff\n" + LINES.replace("\n", '\r\n \r\n{"text": ""}\n\ufeff'),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-be.jsonl.gz": gzip.compress(f"\ufeff{LINES}".encode("utf-16-be"), mtime=0),
    "two frames.jsonl.zst": pyarrow.compress(b"\n", "zstd", asbytes=True) + ZSTD,
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "token ids.jsonl": json.dumps({"text": BYTES}),
    "array.json": "\n " + json.dumps([{"text": text} for text in TEXTS], indent=2),
    "part[1].csv": CSV.encode("utf-8-sig"),
    "a::b.csv": CSV,
    "unnamed columns.csv": CSV.replace("id,text", ",text,,"),
    "a.csv.zst": pyarrow.compress(CSV.encode(), "zstd", asbytes=True),
    "a.tsv": CSV.replace("id,", "id\t").replace("1,", "1\t").replace("x,", "\t").replace("3,", ""),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_tokens(name):
    assert tokenize(name, FILES[name]) == BYTES


def test_a_cell_stays_the_text_that_it_is():
    for cells in (["007", "1e3"], ["NA", "null", "2020-01-01"]):
        assert bytes(tokenize("a.csv", "\n".join(["text", *cells]))).decode().split("\0") == [
            *cells,
            "",
        ]


@pytest.mark.parametrize(
    "cells",
    [
        ['"It is late, she began.', "Nobody answered.", '"Stop," he said.', '"Yes."'],
        ['It is 6" long.', '"Never closed'],
    ],
)
def test_the_quotes_of_an_unquoted_tsv_are_text(tmp_path, cells):
    write(tmp_path, {"a.tsv": "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)})
    assert text_of(prepare("data.files=a.tsv")[1].training[0]) == cells


def test_a_quoted_tsv_may_hold_tabs_and_lines(tmp_path):
    write(tmp_path, {"a.tsv": 'id\ttext\n1\t"def f():\n\treturn 1"\n2\t"a ""b"""\n'})
    assert text_of(prepare("data.files=a.tsv")[1].training[0]) == ["def f():\n\treturn 1", 'a "b"']


def test_text_files_by_glob(tmp_path):
    crlf = TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig")
    write(tmp_path, {"1.txt": crlf, "2.txt": "\n", "3.txt": TEXTS[1].encode("utf-16")})
    assert tokenize("*.txt") == BYTES
    assert prepare("data.files=*.txt")[1].notes == [f"Nothing to train on in {tmp_path}/2.txt."]


def test_parquet():
    table = pyarrow.table({"body": TEXTS, "ids": [BYTES[:5], BYTES[5:]], "size": [1.5, 2.5]})
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=1)
    assert tokenize("a.parquet", None, "data.field=body") == BYTES
    assert tokenize("a.parquet", None, "data.field=ids") == BYTES
    assert tokenize("a::b.parquet", Path("a.parquet").read_bytes(), "data.field=body") == BYTES
    with pytest.raises(JobError, match=r"a.parquet: row 1: no field 'text'.*body, ids, size"):
        tokenize("a.parquet")
    with pytest.raises(JobError, match=r"a.parquet: row 1: 'size' must be text"):
        tokenize("a.parquet", None, "data.field=size")


def test_a_folder_that_datasets_saved():
    import datasets

    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk("saved", num_shards=2)
    assert tokenize("saved") == BYTES
    table = pyarrow.table({"text": TEXTS})
    with pyarrow.ipc.new_file("feather.arrow", table.schema) as file:
        file.write(table)
    assert tokenize("feather.arrow") == BYTES


def test_token_arrays():
    array = np.arange(140_000).reshape(2, -1)
    np.save("a.npy", array.astype(">i4"))
    assert tokenize("a.npy") == array.ravel().tolist()
    raw = array.astype(np.uint16)
    assert tokenize("a.bin", raw.tobytes(), "data.token_dtype=uint16") == raw.ravel().tolist()
    for bad, message in [(array * 0.5, "must be integers"), (array - 100, "run from -100")]:
        np.save("bad.npy", bad)
        with pytest.raises(JobError, match=message):
            tokenize("bad.npy")


@pytest.mark.parametrize(
    ("header", "meaning"),
    [
        (np.pad(np.int32([20240520, 1, 3]), (0, 253)).tobytes(), "an llm.c shard"),
        (np.pad(np.int32([77, 3]), (0, 62)).tobytes(), "a header of 256 bytes"),
        (np.int64([3]).tobytes(), "a header of 8 bytes"),
        (b"PK\x03\x04", "a zip archive"),
    ],
    ids=["llm.c", "unknown", "count", "torch.save"],
)
def test_a_header_is_not_taken_for_tokens(header, meaning):
    content = header + np.uint16([5, 6, 7]).tobytes()
    with pytest.raises(JobError, match=f"a.bin: .* begins like {meaning}"):
        tokenize("a.bin", content, "data.token_dtype=uint16")
    assert tokenize("a.bin", None, "data.token_dtype=uint16", "data.check_files=no")[-1] == 7


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', "a.jsonl:4: not valid JSON"),
        ("a.jsonl", LINES + '{"txet": "a"}', "a.jsonl:3: no field 'text'"),
        ("a.jsonl", LINES + '{"text": 7}', "a.jsonl:3: 'text' must be text"),
        ("a.jsonl", LINES + "[1]", "a.jsonl:3: expected an object"),
        ("a.json", '\n[\n{"text": "a"},\n\n{]', "a.json:5: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text":', "a.json:1: not valid JSON"),
        ("a.json", '[{"text": "a"}, {}]', "a.json: item 2: no field 'text'"),
        ("a.txt", b"ok\n" * 30_000 + "café".encode("latin-1"), "a.txt:30001: this is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt:1: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "a.txt.gz: the file is damaged"),
        ("a.jsonl.zst", ZSTD[:-9], "a.jsonl.zst: the file is damaged"),
        ("a.csv", "text\nHello, world\n", "a.csv:2: not a readable row (2 cells under 1 col"),
        ("a.csv", 'text\n"It is late\n"Stop," he said\n', "a.csv:2: not a readable row"),
        ("a.csv", 'text\nok\n"It is late\nmore\n', "a.csv:3: not a readable row"),
        ("a.tsv", 'id\ttext\n1\t"It is late\n2\tand dark."\n', "a.tsv:3: the quote here may close"),
        ("a.csv", "id;text\n1;a\n", "a.csv: row 1: no field 'text'"),
        ("a.csv", "text\ncafé\n".encode("latin-1"), "a.csv:2: this is not UTF-8"),
        ("a.parquet", "text", "a.parquet: not a readable Parquet"),
        ("a.parquet", POINTER, "a.parquet: this is a Git LFS pointer"),
        ("a.txt", POINTER, "a.txt: this is a Git LFS pointer"),
        ("a.npy", "text", "a.npy: not a readable array"),
        ("a.bin", "text", "a.bin: a .bin file does not say its dtype"),
        ("a.docx", "text", "a.docx: cannot tell its format"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_bad_data_names_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(JobError, match=re.escape(message)):
        tokenize(name, content)
    assert not list(tmp_path.rglob("*.tokens*"))


def test_a_few_bad_records_are_reported_and_many_are_refused(tmp_path):
    def texts(*values):
        return lines({"text": value} for value in values)

    write(tmp_path, {"1.jsonl": texts("a", None, "cut\ud83d"), "2.jsonl": texts(None, "z")})
    for _ in ("tokenized", "cached"):
        _, data = prepare("data.files=*.jsonl")
        assert text_of(data.training[0]) == ["a", "cut", "z"]
        assert re.fullmatch(r"2 of 5 records skipped.* is .*1.jsonl:2\.", data.notes[0])
        assert re.fullmatch(r"1 of 5 records repaired.* is .*1.jsonl:3\.", data.notes[1])
    write(tmp_path, {"3.jsonl": texts(*[None] * 8)})
    with pytest.raises(JobError, match=r"over 5% of the records are bad: 10 of 13 .*1.jsonl:2"):
        prepare("data.files=*.jsonl")
    write(tmp_path, {"4.jsonl": texts(*"x" * 300)})
    assert len(text_of(prepare("data.files=*.jsonl")[1].training[0])) == 303


@pytest.mark.parametrize("files", ["d", "d/**", "[d/*, d/sub/*, d/a.jsonl]"])
def test_only_data_files_count_and_each_once(tmp_path, files):
    record = lines([{"text": "a"}])
    beside = dict.fromkeys(["README.md", "_SUCCESS", "LICENSE.txt", "state.json", "x.py"], "no")
    write(tmp_path / "d", beside | {"a.jsonl": record, "sub/b.txt": "b", ".git/c.txt": "no"})
    write(tmp_path / "d", {"a.jsonl.gz": gzip.compress(record.encode())})
    (tmp_path / "d" / "link.jsonl").symlink_to("a.jsonl")
    _, data = prepare(f"data.files={files}")
    assert text_of(data.training[0]) == ["a", "b"]
    assert re.search(r"no data files: .*README.md.* and \d more", data.notes[0])
    assert "link.jsonl" in data.notes[-1]
    assert tokenize("d/README.md") == [*b"no", 0]


@pytest.mark.parametrize(("last", "message"), [(POINTER, "LFS"), ('{"body": "a"}', "no field")])
def test_all_files_are_checked_before_any_is_tokenized(tmp_path, last, message):
    write(tmp_path, {"d/a.jsonl": LINES, "d/z.jsonl": last})
    with pytest.raises(JobError, match=f"z.jsonl.*{message}"):
        prepare("data.files=d")
    assert not list(tmp_path.rglob("*.tokens"))


def test_a_folder_without_data(tmp_path):
    write(tmp_path, {"d/README.md": "no"})
    with pytest.raises(JobError, match=r"data.files: found no data file in .*/d\."):
        prepare("data.files=d")


@pytest.mark.parametrize("files", ["d", "d/**", "[d/*.jsonl, d/*/*]"])
def test_held_out_splits_are_not_trained_on(tmp_path, files):
    names = ["latest", "train", "test", "Dev-01", "myTestData", "validation/a", "train/b"]
    write(tmp_path / "d", {f"{name}.jsonl": lines([{"text": name}]) for name in names})
    _, data = prepare(f"data.files={files}")
    assert sorted(text_of(data.training[0])) == ["latest", "train", "train/b"]
    assert re.search("held-out splits.*test.jsonl", data.notes[0])


def test_a_held_out_split_that_is_asked_for_is_read(tmp_path):
    write(tmp_path, {"d/test-1.txt": "a", "e/val/b.txt": "b", "e/c.txt": "c"})
    for files, text in [("d/test-1.txt", "a"), ("d/test-*", "a"), ("e/val", "b")]:
        assert text_of(prepare(f"data.files={files}")[1].training[0]) == [text]
    assert [*map(text_of, prepare("data.files=e", "validation.files=d")[1].parts)] == [["c"], ["a"]]
    with pytest.raises(JobError, match=r"data.files: .*d has only held-out splits"):
        prepare("data.files=d")


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace", "Prepend"])
def test_a_long_document_gets_the_tokens_of_the_whole_text(monkeypatch, kind):
    monkeypatch.setattr(formats, "PIECE", 1000)
    tokenizer, text = trained_tokenizer(kind), reference_text()[:30_000]
    if kind != "Prepend":  # a text file is cut as it always was, which shows in this kind
        assert tokenize("a.txt", text, tokenizer=tokenizer) == [*tokenizer.encode(text), 1]
    text += "no-space," * 500 + "</s>" * 500 + "1" * 3000 + " end"
    record = lines([{"text": text}])
    assert tokenize("a.jsonl", record, tokenizer=tokenizer) == [*tokenizer.encode(text), 1]


def test_a_text_file_is_cut_where_the_first_release_cut_it(tmp_path):
    write(tmp_path, {"a.txt": "é" * 70_000 + "a b\r\n" * 14_000 + "c" * 70_000})
    pieces = documents.read("a.txt", documents.Fields("", None, None), Findings())
    assert [len(piece.content) for piece in pieces] == [65_536, 60_461, 3, 70_000]


def test_the_exported_byte_tokenizer_gives_the_jobs_tokens():
    tokenizer = hub.byte_tokenizer()
    assert tokenize("a.jsonl", LINES, tokenizer=tokenizer) == BYTES
    assert tokenizer.decode(BYTES, skip_special_tokens=True) == "".join(TEXTS)


def peak_memory(name, content):
    write(Path(), {name: content})
    tracemalloc.start()
    Batches(*prepare(f"data.files={name}"), fake_mesh()).training(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.fixture
def _small_pieces(monkeypatch):
    monkeypatch.setattr(formats, "PIECE", 4000)
    monkeypatch.setattr(encoding, "_BATCH", 16_000)


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize(
    ("name", "line"), [("txt", "word "), ("jsonl", LINES * 9)], ids=["txt", "jsonl"]
)
def test_five_times_the_corpus_takes_no_more_memory(name, line):
    small, large = (peak_memory(f"{n}.{name}", line * (n * 200_000 // len(line))) for n in (1, 5))
    assert large < 1.2 * small


@pytest.mark.usefixtures("_small_pieces")
def test_a_long_line_takes_only_itself_and_its_text():
    assert peak_memory("a.jsonl", lines([{"text": "word " * 200_000}])) < 2.5 * 1_000_000
