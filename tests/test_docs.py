"""The manual's examples run, its links lead somewhere, and it names every public name."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer.main
from safetensors.torch import load_file
from torch import nn
from torch.distributed import run as torchrun

import fp8dist
from fp8dist import parallel_styles
from fp8dist.config import load_recipe
from fp8dist.launch.cli import app
from fp8dist.launch.distributed.torchrun import split_arguments
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model.hub import byte_tokenizer
from tests import ranks
from tests.helpers import SwiGLU, Wire
from tests.launch import jobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", ["api", "compile", "diagnostics", "experts", "recipes", "torchao", "trainers"]
)
def test_examples_on_one_device(page):
    examples = blocks(f"docs/{page}.md")
    assert examples
    for example in examples:
        exec(example, {})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential()])
        self.layers[0].mlp = SwiGLU(bias=False)

    def forward(self, x):
        return self.layers[0](x)


@ranks.on_ranks(4)
def test_examples_on_a_mesh():
    model, mesh = Model(), ranks.mesh(dp=2, tp=2)
    with Wire() as wire:
        for example in blocks("README.md"):
            exec(example, {"model": model, "mesh": mesh})
        model(torch.randn(2, 4, 32)).sum().backward()
    assert {call.dtype for call in wire.of("all_gather")} == {torch.uint8}
    (example,) = blocks("docs/parallelism.md")
    exec(example, {"mesh": mesh})
    (example,) = blocks("docs/communication.md")
    model, shard = fp8dist.convert_to_float8_training(Model()), parallel_styles.fully_shard_float8
    exec(example, {"model": model, "mesh": mesh["dp"], "fully_shard_float8": shard})
    with Wire() as wire:
        model(torch.randn(2, 4, 32)).sum().backward()
    assert [call.dtype for call in wire.of("all_to_all")] == [torch.uint8]


@pytest.mark.parametrize(("page", "patterns"), [("recipes", 3), ("diagnostics", 1)])
def test_the_recipe_files(tmp_path, page, patterns):
    (example,) = blocks(f"docs/{page}.md", "yaml")
    (tmp_path / "recipe.yaml").write_text(example)
    assert len(load_recipe(tmp_path / "recipe.yaml").layers) == patterns


def test_the_job_file_with_the_model_and_plan_beside_it(tmp_path):
    for name, language in (("job.yaml", "yaml"), ("my_model.py", "python")):
        (tmp_path / name).write_text(*blocks("docs/jobs.md", language))
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.jsonl").write_text('{"text": "One byte for each value."}\n' * 99)
    own = f"factory: {tmp_path}/my_model.py:build, plan: {tmp_path}/my_model.py:plan"
    small = ("train.steps=2", "train.global_batch_size=2", "parallel.tp=2")
    model = f"model={{{own}, config: {{width: 16, depth: 2}}}}"
    outcome = jobs.launch(2, tmp_path / "job.yaml", tmp_path / "run", model, *small)
    assert outcome.code == 0, outcome.output
    assert "4 of 5 layers are float8" in outcome.output


def test_the_export_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fp8dist.convert_to_float8_training(SwiGLU(), config="rowwise")
    exec(*blocks("docs/export.md"), {"model": model, "tokenizer": byte_tokenizer()})
    assert load_file("served/model.safetensors")["up.weight"].dtype == torch.float8_e4m3fn
    assert Path("served/tokenizer.json").exists()


def test_the_commands_have_real_flags_and_keys(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    # tests/launch/test_guide.py runs those that need the guide's own files.
    lines = re.findall(r"^(?:srun )?fp8dist (?!train captain)(.*)", text, re.M)
    assert len(lines) > 10
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        command = typer.main.get_command(app).commands[name]
        given = command.make_context(name, words.copy()).params
        if name == "train":
            given["job"], given["overrides"], flags = split_arguments(words)
            assert torchrun.parse_args([*flags, "script"]).training_script == "script"
        if "job" in given:  # job.yaml is the reader's own
            load_job(given["job"].replace("job.yaml", "tiny"), given["overrides"] or ())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_public_names_and_fields_are_documented():
    api, recipes = ((ROOT / "docs" / page).read_text() for page in ("api.md", "recipes.md"))
    assert [name for name in fp8dist.__all__ + parallel_styles.__all__ if name not in api] == []
    fields = dataclasses.fields(fp8dist.Float8LinearConfig) + dataclasses.fields(fp8dist.CastConfig)
    assert [field.name for field in fields if f"`{field.name}`" not in recipes] == []
