"""Lightning Thunder as a third-party back end. It imports on torch 2.11 only."""

import pytest
import torch
from torch import nn

from tests.helpers import RECIPES, assert_same_but_for_summation, converted, step

if not torch.__version__.startswith("2.11"):
    pytest.skip("Thunder 0.2.6 needs torch 2.11: make test TORCH=2.11.0", allow_module_level=True)

from thunder.dynamo import ThunderCompiler


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layers", [1, 2])
def test_thunder_equals_eager(recipe, layers):
    torch._dynamo.reset()
    plain = (
        nn.Linear(32, 64)
        if layers == 1
        else nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    )
    backend, x = ThunderCompiler(), torch.randn(16, 32)
    actual = step(torch.compile(converted(plain, recipe), backend=backend, fullgraph=True), x)
    for got, wanted in zip(actual, step(converted(plain, recipe), x), strict=True):
        assert_same_but_for_summation(got, wanted)
    (graph,) = backend.subgraph_infos
    print(f"{recipe}, {layers} layers: {len(graph.split_reasons)} reasons to split")
