"""The manual's examples run, its links lead somewhere, and it names every public name."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import fp8dist
from fp8dist import parallel_styles
from fp8dist.recipes import load_recipe
from tests import ranks
from tests.helpers import SwiGLU, Wire

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", ["api", "compile", "diagnostics", "recipes", "torchao"])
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
    names = {"parallelize_module": parallelize_module, "Shard": Shard, "Replicate": Replicate}
    with Wire() as wire:
        for example in blocks("README.md"):
            exec(example, {"model": model, "mesh": mesh, **names})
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


def test_the_recipe_file(tmp_path):
    (example,) = blocks("docs/recipes.md", "yaml")
    (tmp_path / "recipe.yaml").write_text(example)
    assert len(load_recipe(tmp_path / "recipe.yaml").layers) == 3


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
