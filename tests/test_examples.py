"""The scripts in examples/ train, and do so in float8."""

import runpy
from pathlib import Path

import pytest

from tests import ranks
from tests.helpers import matmuls

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *args):
    with matmuls() as seen:
        losses = runpy.run_path(str(EXAMPLES / name))["main"](*args)
    assert losses[-1] < 0.95 * losses[0]
    return len(seen) / len(losses)


def test_fsdp_with_tensor_parallelism():
    # The first block's gate and up need no input gradient.
    assert ranks.run(4, run, "fsdp_tp.py", "cpu") == [6 * 3 - 2] * 4


@pytest.mark.parametrize(("name", "each_step"), [("trainer.py", 14 * 3), ("lora.py", 14 * 2 - 3)])
def test_other_peoples_code(name, each_step):
    assert run(name) == each_step


@pytest.mark.gpu
def test_each_way_to_use_cuda_graphs_learns_alike():
    first, *others = runpy.run_path(str(EXAMPLES / "cuda_graphs.py"))["main"]().values()
    assert first[-1] < 0.95 * first[0]
    assert others == [pytest.approx(first, rel=0.02)] * 2


def test_grpo_learns_from_a_sampler_that_has_the_trainers_weights():
    def train():
        return runpy.run_path(str(EXAMPLES / "grpo.py"))["main"]("cpu")

    for history in ranks.run(2, train):
        rewards, gaps = zip(*history, strict=True)
        assert rewards[0] < 0.25
        assert rewards[-1] > 0.8
        assert max(gaps) < 0.005
