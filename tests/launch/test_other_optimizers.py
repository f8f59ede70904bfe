"""Muon and users' optimizers in jobs."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.training.muon import Muon
from fp8dist.launch.training.optimizer import build_optimizer
from tests import ranks
from tests.architectures import tiny
from tests.launch import jobs
from tests.launch.corpora import write
from tests.launch.layouts import assert_same_steps, slow

MUON = "optimizer.name=Muon"
OWN = """
import numpy as np
import torch

class Memory:
    total = 0.0

class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "gain": torch.ones(()), "rule": lambda g: g.sign()})

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["gain"] = group["gain"] * 0.9
            if group["count"] > 1:
                group["late"] = group.get("late", torch.zeros(())) + 0.5
                group.setdefault("start", [p.detach().clone() for p in group["params"]])
            for p, start in zip(group["params"], group.get("start", ())):
                p.lerp_(start, 0.1)
                self.state[p].setdefault("seen", np.zeros(1))[0] += 1
                memory = self.state[p].setdefault("memory", Memory())
                memory.total += self.state[p]["seen"][0]
                p.mul_(1 - 0.01 * float(memory.total))
            rate = group["lr"] * float(group["gain"] / (group["count"] + group.get("late", 0)))
            for p in group["params"]:
                self.state[p]["count"] = count = self.state[p].get("count", 0) + 1
                p.sub_(group["rule"](p.grad), alpha=rate * self.state["steps"] / count)
"""


@pytest.mark.parametrize(
    ("shape", "dim"), [((9, 24), 0), ((24, 9), 1), ((3, 8, 6), 0), ((3, 6, 8), 1)]
)
@ranks.on_ranks(2)
def test_a_sharded_muon_step_is_pytorchs_on_each_matrix(shape, dim):
    def spread(tensor):
        return distribute_tensor(tensor.clone(), ranks.mesh(), [Shard(dim)])

    start = torch.randn(shape)
    ours, theirs = (
        nn.Parameter(spread(start)),
        [*map(nn.Parameter, copy.deepcopy(start).view(-1, *shape[-2:]))],
    )
    optimizers = (
        Muon([ours], None, lr=0.1, weight_decay=0.1),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        gradient = torch.randn(shape)
        ours.grad = spread(gradient)
        for matrix, part in zip(theirs, gradient.view(-1, *shape[-2:]), strict=True):
            matrix.grad = part
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.full_tensor(), torch.stack(theirs).view(shape))


@pytest.mark.parametrize(
    ("world_size", "layout", "family"),
    [
        slow(4, "parallel.tp=2", "llama"),
        slow(4, "parallel.ep=2", "qwen2_moe"),
        slow(2, "parallel.pp=2", "llama"),
    ],
)
def test_muon_in_any_layout(layouts, world_size, layout, family):
    ours = layouts.train(world_size, f"{MUON} {layout}", family)
    # Its iteration is in bf16, which carries the order of a gradient's sum into the update.
    assert_same_steps(ours, layouts.one_rank(MUON, family), rel=5e-3)


@pytest.mark.parametrize(
    "choice",
    [
        [MUON],
        slow(
            ["optimizer.name=torch.optim:SGD", "optimizer.options.momentum=0.9", "optimizer.lr=0.1"]
        ),
        ["optimizer.name={}/own.py:Signs"],
    ],
    ids=["muon", "sgd", "own"],
)
def test_it_learns_and_resumes_exactly(tmp_path, choice):
    (tmp_path / "own.py").write_text(OWN)
    choice = [word.format(tmp_path) for word in choice]
    whole = jobs.train(2, jobs.TOY, tmp_path / "whole", *choice, "train.steps=4")
    jobs.train(2, jobs.TOY, tmp_path / "parts", *choice, "train.steps=2")
    parts = jobs.train(2, jobs.TOY, tmp_path / "parts", *choice, "train.steps=4")
    assert jobs.trajectory(parts)[2:] == jobs.trajectory(whole)[2:]
    assert whole[-1]["loss"] < whole[0]["loss"]


def test_what_cannot_work_is_named(tmp_path):
    for overrides, message in (
        (["optimizer.name=lion"], "adamw or muon"),
        (["optimizer.options.momentum=0.9"], "adamw has none"),
        ([MUON, "optimizer.state_dtype=float8"], "only adamw"),
    ):
        with pytest.raises(JobError, match=message):
            load_job("tiny", overrides)
    assert "'moment'" in jobs.refusal(
        1, jobs.TOY, tmp_path / "a", MUON, "optimizer.options.moment=0"
    )


def test_a_project_moves_with_its_optimizers_file_and_to_another_layout(tmp_path):
    def train(project, ranks, *more):
        own = f"optimizer.name={tmp_path / project}/own.py:Signs"
        return jobs.train(
            ranks, jobs.TOY, tmp_path / project / "run", own, "float8.recipe=none", *more
        )

    for project in ("old", "unbroken"):
        write(tmp_path / project, {"own.py": OWN})
    train("old", 2, "train.steps=2", "parallel.tp=2")
    (tmp_path / "old").rename(tmp_path / "new")
    moved, unbroken = (train(project, 1, "train.steps=4") for project in ("new", "unbroken"))
    assert jobs.losses(moved) == pytest.approx(jobs.losses(unbroken), rel=1e-4)


def test_norms_and_biases_do_not_decay_whatever_their_shape():
    for model, exempt in (
        (tiny("gpt_oss"), "gate_up_proj_bias"),
        (tiny("llama"), "input_layernorm.weight"),
        (nn.ModuleDict({"norm": nn.LayerNorm((2, 4)), "proj": nn.Linear(4, 4)}), "norm.weight"),
    ):
        groups = build_optimizer(load_job("tiny"), model).param_groups
        decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
        kept = {name for name, p in model.named_parameters() if not decay[p]}
        assert any(name.endswith(exempt) for name in kept)
        assert kept == {n for n, _ in model.named_parameters() if re.search("bias|norm|sinks", n)}
