"""Seeded draws from all of a job's features at once, since each has its own tests only alone."""

import functools
import random
import re
from typing import NamedTuple

import peft
import pytest
import torch

from fp8dist.launch.export.command import export_run
from tests import ranks
from tests.architectures import load, tiny
from tests.helpers import RECIPES, sampled
from tests.launch import jobs
from tests.launch.layouts import NO_NOISE

DENSE = ["", "parallel.tp=2", "parallel.cp=2", "parallel.pp=2", "parallel.dp_replicate=2"]
WITH_EXPERTS = [
    *DENSE,
    "parallel.ep=2",
    "parallel.ep=2 parallel.tp=2",
    "parallel.ep=2 parallel.cp=2",
]
OPTIMIZERS = ["", "optimizer.state_dtype=float8", "optimizer.name=muon"]
CHANGE_THE_NUMBERS = ["float8.fuse=false", "lora.rank=4", "data.packing=whole"]
STARTS = ["model.config.vocab_size=261", "model.adapter={adapter}"]
WITH_LORA = ["lora.train_also=[embed_tokens,lm_head,norm]", "lora.targets=[self_attn,experts]"]
CHANGE_NO_NUMBER = [
    "train.compile=true",
    "train.activation_checkpointing=true",
    "parallel.sync_once=true",
]
SMALL = ["data.tokenizer=bytes", "data.sequence_length=16", "validation.sequences=2"]
SMALL += ["train.global_batch_size=4", "train.micro_batch_size=1"]
USUAL = (0, 29)
"""The seeds of `make test`: a mixture and a dense model. Both are eager, to be quick."""


class Case(NamedTuple):
    family: str
    recipe: str
    job: list[str]
    """What one rank runs too."""
    layout: list[str]

    def draws_other_noise(self):
        return self.recipe == "nvfp4" and bool({"parallel.cp=2", "parallel.ep=2"} & {*self.layout})

    def pools_the_tokens_of_two_batches(self):
        parallel = {option for option in self.layout if option.endswith("=2")}
        return parallel == {"parallel.ep=2"} and self.recipe in ("tensorwise", "delayed", "nvfp4")


def draw(seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "qwen3_moe"])
    job, layout = (
        [x for x in xs if rng.random() < 0.5] for xs in (CHANGE_THE_NUMBERS, CHANGE_NO_NUMBER)
    )
    recipe = rng.choice(RECIPES)
    job += [f"float8.recipe={recipe}", *rng.choice(OPTIMIZERS).split()]
    layout += rng.choice(DENSE if family == "llama" else WITH_EXPERTS).split()
    more = WITH_LORA[: 1 if family == "llama" else 2] if "lora.rank=4" in job else []
    job += [x for x in (*STARTS, *more) if rng.random() < 0.5]
    if "lora.rank=4" in job and rng.random() < 0.5:
        job.append("lora.frozen_format=nvfp4")
    return Case(family, recipe, job, layout)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def saved(family, depth=2):
        folder = tmp_path_factory.mktemp(family)
        sizes = {"hidden_size": 64, "intermediate_size": 96}  # wide enough for float8 moments
        sizes |= {} if family == "llama" else {"num_local_experts": 4}
        tiny(family, num_hidden_layers=depth, **sizes).save_pretrained(folder)
        return f"model={{name: {folder}}}"

    return saved


@pytest.mark.parametrize("seed", sampled(range(48), *USUAL))
def test_a_job_starts_as_on_one_rank_resumes_exactly_and_exports(base, tmp_path, seed):
    case = draw(seed)
    print(case)
    ranks.run(2, torch.compiler.reset)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = tiny(case.family, num_hidden_layers=2, hidden_size=64)
    peft.get_peft_model(model, config).save_pretrained(adapter := tmp_path / "adapter")
    case.job[:] = (option.format(adapter=adapter) for option in case.job)

    def train(size, folder, steps, *more):
        overrides = (base(case.family), *SMALL, f"train.steps={steps}", *case.job, *more)
        during = jobs.traced_but_not_lowered
        return jobs.train(size, jobs.TINY, tmp_path / folder, *overrides, during=during)

    as_one_batch, changes = [], NO_NOISE if case.draws_other_noise() else ""
    if case.pools_the_tokens_of_two_batches():
        # An expert's scale then spans both batches. Make all do so, as on one rank with both.
        changes += "reduce_amax_over_data_parallel: true\n"
        as_one_batch = ["train.micro_batch_size=2"]
    if changes:
        (recipe := tmp_path / "recipe.yaml").write_text(f"extends: {case.recipe}\n{changes}")
        case.job.append(f"float8.recipe={recipe}")

    (alone,) = train(1, "alone", 1, *as_one_batch)
    straight = train(2, "straight", 3, *case.layout)
    assert straight[0]["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    # Layouts regroup the tokens that a block of scales runs along.
    assert straight[0]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)

    train(2, "resumed", 2, *case.layout)
    resumed = train(2, "resumed", 3, *case.layout)
    assert jobs.trajectory(resumed)[-1] == jobs.trajectory(straight)[-1]

    # A four-bit base is exact in bf16, which would round three steps of an adapter away.
    is_on_four_bits = "lora.rank=4" in case.job and any(o.endswith("=nvfp4") for o in case.job)
    format = "float32" if is_on_four_bits else "bf16"
    export_run(tmp_path / "resumed", tmp_path / "exported", format=format)
    load(tmp_path / "exported")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", "float8.fuse=true"),
        ("llama", "float8.fuse=true parallel.tp=2"),
        ("llama", "lora.rank=4"),
        ("llama", "lora.rank=4 parallel.tp=2"),
        ("llama", "parallel.cp=2"),
        ("qwen3_moe", "float8.fuse=true"),
        ("qwen3_moe", "parallel.ep=2 parallel.tp=2"),
    ],
)
def test_more_blocks_need_no_more_graphs(base, tmp_path, family, options):
    """Dynamo gives up on a function after eight graphs, and a deep model would then run eagerly."""

    def graphs(depth):
        overrides = (base(family, depth), *SMALL, *options.split(), "train.compile=true")
        overrides += ("train.steps=1", "validation.every=0")
        outcome = jobs.launch(
            2, jobs.TINY, tmp_path / str(depth), *overrides, during=jobs.counting_graphs
        )
        assert outcome.code == 0, outcome.output
        return re.findall(r"(\d+) graphs", outcome.output)

    counts = graphs(2)
    assert [int(count) > 0 for count in counts] == [True, True]
    assert graphs(3) == counts
