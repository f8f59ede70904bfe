"""Lightning Thunder as a third-party back end. It imports on torch 2.11 only."""

import pytest
import torch
from torch import nn

from tests.helpers import RECIPES, assert_identical, converted, step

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
    assert_identical(actual, step(converted(plain, recipe), x))
    (graph,) = backend.subgraph_infos
    assert len(graph.split_reasons) == 2 * layers  # as docs/compile.md says
