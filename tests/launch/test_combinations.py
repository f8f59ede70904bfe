"""Seeded draws from all of a job's features at once, since each has its own tests only alone."""

import contextlib
import functools
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from fp8dist.launch.export import export_run
from tests.architectures import load, tiny
from tests.helpers import RECIPES
from tests.launch import jobs

pytestmark = pytest.mark.exhaustive

DENSE = ["", "parallel.tp=2", "parallel.cp=2", "parallel.pp=2", "parallel.dp_replicate=2"]
WITH_EXPERTS = [
    *DENSE,
    "parallel.ep=2",
    "parallel.ep=2 parallel.tp=2",
    "parallel.ep=2 parallel.cp=2",
]
OPTIMIZERS = ["", "optimizer.state_dtype=float8", "optimizer.name=muon"]
CHANGE_THE_NUMBERS = ["float8.fuse=true", "lora.rank=4", "data.packing=whole"]
CHANGE_NO_NUMBER = [
    "train.compile=true",
    "train.activation_checkpointing=true",
    "parallel.sync_once=true",
]


class Case(NamedTuple):
    family: str
    job: list[str]
    """What one rank runs too."""
    layout: list[str]


def draw(seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "qwen3_moe"])
    job, layout = (
        [x for x in xs if rng.random() < 0.5] for xs in (CHANGE_THE_NUMBERS, CHANGE_NO_NUMBER)
    )
    job += [f"float8.recipe={rng.choice(RECIPES)}", *rng.choice(OPTIMIZERS).split()]
    layout += rng.choice(DENSE if family == "llama" else WITH_EXPERTS).split()
    return Case(family, job, layout)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        experts = {} if family == "llama" else {"num_local_experts": 4}
        # Wide enough for float8 moments.
        model = tiny(family, num_hidden_layers=2, hidden_size=64, intermediate_size=96, **experts)
        model.save_pretrained(folder)
        return folder

    return saved


@contextlib.contextmanager
def traced_but_not_lowered():
    torch.compiler.reset()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
        yield


@pytest.mark.parametrize("seed", range(48))
def test_a_job_starts_as_on_one_rank_resumes_exactly_and_exports(base, tmp_path, seed):
    case = draw(seed)
    print(case)

    def train(ranks, folder, steps, *more):
        overrides = (
            *(f"model={{name: {base(case.family)}}}", "data.tokenizer=bytes"),
            *("data.sequence_length=16", "validation.sequences=2", f"train.steps={steps}"),
            *("train.global_batch_size=4", "train.micro_batch_size=1", *case.job, *more),
        )
        return jobs.train(
            ranks, jobs.TINY, tmp_path / folder, *overrides, during=traced_but_not_lowered
        )

    (alone,) = train(1, "alone", 1)
    straight = train(2, "straight", 3, *case.layout)
    assert straight[0]["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    # Layouts regroup the tokens that a block of scales runs along.
    assert straight[0]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)

    train(2, "resumed", 2, *case.layout)
    resumed = train(2, "resumed", 3, *case.layout)
    assert jobs.trajectory(resumed)[-1] == jobs.trajectory(straight)[-1]

    export_run(tmp_path / "resumed", tmp_path / "exported")
    load(tmp_path / "exported")
