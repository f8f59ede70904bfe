"""Job files as people write them, the command line, and the reference page."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fp8dist import yaml_file
from fp8dist.launch import cli
from fp8dist.launch.data import sources
from fp8dist.launch.data.cache import Cache
from fp8dist.launch.distributed.torchrun import _default_ranks, split_arguments
from fp8dist.launch.job import Job, JobError, record
from fp8dist.launch.job.load import load_job
from tests.launch.jobs import ROOT, TINY

HEAD = "output_dir: run\nmodel:\n  name: some/model\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads `jobs/job.yaml` from the folder above it."""
    monkeypatch.chdir(tmp_path)
    Path("jobs").mkdir()

    def load(text, *overrides):
        Path("jobs/job.yaml").write_bytes(text.encode())
        return load_job("jobs/job.yaml", overrides)

    return load


def test_numbers_case_marks_and_line_ends(load):
    text = "optimizer:\n  lr: 3e-4\n  decay: Linear\ntrain:\n  steps: 10_000\n  seed: 1e3\nlog:\n"
    job = load("\ufeff" + (HEAD + text + "float8:\n  recipe: Rowwise\n").replace("\n", "\r\n"))
    assert (job.optimizer.lr, job.train.steps, job.train.seed) == (3e-4, 10_000, 1000)
    assert load(HEAD, "train.steps=0100").train.steps == 100
    assert (job.optimizer.decay, job.float8.recipe) == ("linear", "rowwise")


@pytest.mark.parametrize(
    "text",
    ["2026_10_01", "0123456", "1.10", "1e3", "0x1F", "12:30", "2026-10-01", "2026-13-45", "no"],
)
def test_text_stays_as_typed(load, tmp_path, text):
    lines = (
        f"output_dir: {text}\nmodel:\n  name: a/b\n  revision: {text}\nfloat8:\n  skip: [{text}]\n"
    )
    overrides = (f"output_dir={text}", f"model.revision={text}", f"float8.skip=[{text}]")
    for job in (load(lines), load(HEAD, *overrides)):
        assert (job.output_dir, job.model.revision) == (tmp_path / text, text)
        assert job.float8.skip == [text]


def test_only_text_keys_stay_as_typed(load):
    job = load(HEAD + "  config: {a: 1_0, b: no}\n", "model.revision=&v1", "data.field='a'")
    assert job.model.config == {"a": 10, "b": False}
    assert (job.model.revision, job.data.field) == ("&v1", "a")


def test_a_run_that_began_under_a_rewritten_name_is_found(load, tmp_path):
    text = "output_dir: 2026_10_01\nmodel:\n  name: a/b\n  revision: 0123456\n"
    old = load(text.replace("_10_01", "1001").replace("0123", "123"))
    old.output_dir.mkdir()
    record.write(old, {"data": "", "float8.recipe": "none"}, {}, 0)
    assert load(text).output_dir.name == "2026_10_01"  # that run is another job's

    path = old.output_dir / "run.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"format": 1, "launches": [{"from_step": 0}]}))
    record.write(load(text), stored["contents"], {}, 1)
    assert load(text).flat() == old.flat()
    assert load(text, "train.seed=1").output_dir.name == "2026_10_01"


def test_encodings(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(HEAD + "  revision: é\n", encoding="utf-16")
    assert load_job(path).model.revision == "é"
    path.write_text(HEAD + "  revision: é\n", encoding="latin-1")
    with pytest.raises(JobError, match=r"job.yaml:4: this is not UTF-8"):
        load_job(path)


def test_overrides(load, tmp_path):
    (tmp_path / "a.txt").touch()
    overrides = ["optimizer.betas=[0.8, 9e-1]", "model.config.n=2", "float8.recipe=None"]
    overrides += ["optimizer.max_grad_norm=null", "output_dir=007", "data.files=*.txt"]
    job = load(HEAD, *overrides)
    assert (job.optimizer.betas, job.optimizer.max_grad_norm) == ((0.8, 0.9), None)
    assert (job.model.config, job.float8.recipe) == ({"n": 2}, "none")
    assert (job.output_dir, job.data.files) == (tmp_path / "007", [str(tmp_path / "*.txt")])


def test_paths(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    names = ["jobs/b.txt", "here.txt", "home/c.txt", "jobs/d/1.txt", "jobs/d/e/2.txt", "[x].txt"]
    for name in (*names, "jobs/mine.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    files = "data:\n  files: [b.txt, here.txt, ~/c.txt, 'd/**/*.txt', '[x].txt']\n"
    job = load(HEAD + files + "float8:\n  recipe: mine.yaml\n")
    assert sources.find(job, Cache(job)).training[0].files == [
        str(tmp_path / name) for name in names
    ]
    assert job.float8.recipe == str(tmp_path / "jobs/mine.yaml")
    assert job.output_dir == tmp_path / "run"
    assert load(HEAD, "output_dir=~/run").output_dir == tmp_path / "home/run"

    Path("b.txt").touch()
    with pytest.raises(JobError, match=r"job.yaml:5: .*'b.txt' could be .* or "):
        load(HEAD + files)
    assert load(HEAD + files, "data.files=b.txt").data.files == [str(tmp_path / "b.txt")]


BOMB = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  setps: 3\n", r":5: unknown key 'train.setps'. Did you mean 'train.steps'"),
        ("trian:\n  steps: 3\n", r":4: unknown key 'trian'. Did you mean 'train'"),
        ("train:\n  lr: 3\n", r":5: .*Did you mean 'optimizer.lr'"),
        ("train:\nsteps: 3\n", r":5: .*Did you mean 'train.steps'"),
        ("train.steps: 3\n", r":4: .*on an indented line below 'train:'"),
        ("train: 3\n", r":4: train is a section"),
        ("train:\n  steps: 3\n  steps: 4\n", r":6: 'steps' is already set on line 5"),
        ("train:\n\tsteps: 3\n", r":5: .*tab"),
        ("train:\n  steps: 0\n", r":5: train.steps: should be greater than or equal to 1, not 0"),
        ("train:\n  steps: 2.5\n", r":5: train.steps: should be a valid integer"),
        ("train:\n  steps: yes\n", r":5: train.steps: should be a number, not True"),
        ("optimizer:\n  lr: .nan\n", r":5: optimizer.lr: should be a finite number"),
        ("optimizer:\n  lr: 0,001\n", r":5: optimizer.lr: should be a valid number"),
        ("data:\n  files:\n    - gone.txt\n", r":6: data.files.0: found no 'gone.txt' in "),
        ("float8:\n  recipe: gone.yaml\n", r":5: float8.recipe: found no 'gone.yaml'"),
        ("  factory: make\n", r":4: model.factory: name a function as"),
        ("log: !!python/object/apply:os.getcwd []\n", r":4: could not determine a constructor"),
        ("train:\n  steps:\n", r":5: train.steps has no value"),
        ("```\n", r":4: .*a copied example"),
        ("  revision:\xa0a\nlog:\n", r":5: .*line 4 has a no-break space"),
        ("log: 2024-13-45\n", r":4: "),
        ("log: " + "[" * 5000, r":4: nested more than 32"),
        (BOMB, r":\d+: more than 50000 values"),
        ("log: " + "1" * 200_000, r":4: a number has more than 256 digits"),
        ("log: 1" + ":1" * 100_000, r":4: a number has more than 256 digits"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 50}]", r":5: .* characters once aliases"),
        (f"? {'x' * 100_000}\n: [{'1,' * 50}]", r":5: .* characters once aliases"),
        (f"data:\n  files: '{'[' * 100_000}'", r":5: .*cannot be a path"),
        ('data:\n  files: "a\\0"', r":5: .*cannot be a path"),
        ("data:\n  cache_dir: ~no-such-user/a", r":5: .*a path that can exist"),
        ("log: \x1b", r":4: this holds a control character"),
        ("log:\n  name: adamw\n", r":5: unknown key 'log.name'. Choose from: log"),
        ("optimizer:\n  type: adamw\n", r":5: unknown key 'optimizer.type'. Choose from: optim"),
        ("every: 3\n", r":4: .*Did you mean 'validation.every' or 'checkpoint.every' or"),
        ('"\\e[2J\\n": 1', r":4: unknown key '\\x1b\[2J\\n'"),
        ('data:\n  files: "\\e[2J"', r":5: .*found no '\\x1b\[2J'"),
        ("#" * (1 << 18), r": the file is larger than"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_names_its_file_and_line(load, text, message):
    with pytest.raises(JobError, match=r"^jobs/job.yaml" + message):
        load(HEAD + text)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("", "train.steps=1", "job.yaml:1: a job file holds"),
        ("model:\n  name: a\n", "train.steps=1", "job.yaml:1: output_dir is missing"),
        ("output_dir: a\nmodel: {}\n", "train.steps=1", "job.yaml:2: model: give a hub name"),
        (HEAD, "parallel.pt=2", "command line: unknown key 'parallel.pt'. Did you mean"),
        (HEAD, "train.steps=many", "command line: train.steps: should be a valid integer"),
        (HEAD, "train.steps", "command line: 'train.steps' is not key=value"),
        (HEAD + "train:\n  seed: -1\n", "train.steps=1", "job.yaml:5: train.seed"),
        (HEAD, "output_dir=", "command line: output_dir"),
    ],
)
def test_other_mistakes(load, text, override, message):
    with pytest.raises(JobError, match=message):
        load(text, override)


@pytest.mark.parametrize(
    ("overrides", "ranks", "per_node", "message"),
    [
        ("parallel.tp=3", 4, 4, "3 × 1 × 1 = 3, but the world size is 4"),
        ("parallel.tp=2 parallel.dp_shard=2", 2, 2, "2 × 2 × 1 = 4, but the world size is 2"),
        ("parallel.cp=3", 3, 3, "3 does not divide data.sequence_length"),
        ("parallel.tp=4", 4, 2, "stays inside a node"),
        ("train.global_batch_size=3", 4, 4, "3 sequences leave some of the 4"),
    ],
)
def test_an_impossible_layout(overrides, ranks, per_node, message):
    with pytest.raises(JobError, match=message):
        load_job(TINY, overrides.split()).layout(ranks, per_node)


@pytest.mark.parametrize(
    ("overrides", "nodes", "gpus", "expected"),
    [
        ("", 1, 0, 2),
        ("", 1, 8, 8),
        ("parallel.tp=4", 1, 0, 4),
        ("parallel.tp=2 parallel.dp_shard=2", 1, 0, 4),
        ("parallel.dp_shard=1", 1, 8, 1),
        ("parallel.tp=8 parallel.dp_shard=4", 4, 8, 8),
    ],
)
def test_the_default_number_of_ranks(overrides, nodes, gpus, expected):
    assert _default_ranks(load_job(TINY, overrides.split()), nodes, gpus) == expected


def test_flags_and_overrides_mix_in_any_order():
    words = "--nnodes 2 job.yaml a.b=1 --rdzv_conf timeout=5 --rdzv-id=x float8.recipe=r.yaml"
    flags = ["--nnodes", "2", "--rdzv_conf", "timeout=5", "--rdzv-id=x"]
    assert split_arguments(words.split()) == ("job.yaml", ["a.b=1", "float8.recipe=r.yaml"], flags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train gone.yaml", "gone.yaml: cannot read the file"),
        ("train tiny parallel.tp=3 --nproc-per-node 2", "the world size is 2"),
        ("train tiny train.steps 3", "'train.steps' is neither key=value nor a flag"),
        ("train tiny --nproc-per-node many", "--nproc-per-node: Unsupported"),
        ("export gone --out new", "gone holds no run.json"),
    ],
)
def test_the_command_refuses_before_it_starts_a_worker(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["fp8dist", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_imports_nothing_heavy():
    code = """
import sys
from fp8dist.launch.cli import app
for words in (["--help"], ["train", "--help"], ["export", "--help"]):
    app(words, standalone_mode=False)
assert not {"torch", "transformers", "numpy"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    assert result.stdout.count(b"Usage:") == 3


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_jobs_load_by_name(path):
    assert load_job(path.stem).flat() == load_job(path).flat()


def test_the_reference_page_lists_every_key_with_its_default():
    page = (ROOT / "docs" / "job-keys.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \| (.+?) \| (yes|no) \| .+ \|$", page, re.MULTILINE)
    defaults = Job(output_dir="required", model={}).flat()
    assert sorted(key for key, _, _ in rows) == sorted(defaults)
    for key, default, may_change in rows:
        assert (
            json.loads(json.dumps(yaml_file.parse(default.strip("`"), key).data)) == defaults[key]
        )
        assert (may_change == "yes") == key.startswith(record.MAY_CHANGE), key
    for limit in ("BYTES", "DEPTH", "VALUES", "DIGITS", "CHARACTERS"):
        assert f"{getattr(yaml_file, 'MAX_' + limit):,}" in page
