"""Random sequences of what users do to a model. None may leave a trace beyond `state_dict()`.

Each forward is compared with that of a freshly converted model that has the same state. A failure
lists the sequence, and the seed in the test's name repeats it.
"""

import contextlib
import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrize

from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.parallel_styles import fully_shard_float8
from tests import ranks
from tests.helpers import (
    RECIPES,
    SwiGLU,
    assert_identical,
    converted,
    live_float8_bytes,
    sampled,
    tensor_parallel,
)

# On 2.11, a graph that runs as Dynamo made it never frees what an autograd function saved.
BACK_END = "aot_eager" if BEFORE_2_13 else "eager"
OPTIONS = [{}, {"reuse_weight_cast": True}, {"force_recompute_fp8_weight_in_bwd": True}]
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]
EVERYWHERE = ["train", "train", "accumulate", "evaluate", "evaluate", "load", "freeze"]
HABITS = {
    "one": [*EVERYWHERE, "copy", "move", "change_dtype", "parametrize"],
    "compiled": ["train", "accumulate", "evaluate", "load", "compile", "compile"],
    "tp": [*EVERYWHERE, "change_dtype", "move"],
    "fsdp": EVERYWHERE,
    "fsdp_by_flag": EVERYWHERE,
}


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class User:
    def __init__(self, layout, recipe, options, seed):
        self.layout, self.recipe, self.options = layout, recipe, options
        self.random = random.Random(seed)
        self.dtype, self.is_compiled, self.parametrized = torch.float32, False, []
        self.unapplied = []
        """The micro-batches since the last step, which delayed scaling has seen."""
        self.losses = []
        self.model = self.build()

    def build(self):
        plain = nn.Sequential(*(SwiGLU(16, 40) for _ in range(1 + (self.layout != "compiled"))))
        by_flag = {"enable_fsdp_float8_all_gather": self.layout == "fsdp_by_flag"}
        model = converted(plain.to(self.dtype), self.recipe, **self.options, **by_flag)
        for name in self.parametrized:
            parametrize.register_parametrization(model.get_submodule(name), "weight", Doubled())
        if self.layout == "tp":
            for block in model:
                tensor_parallel(block, ranks.mesh())
        elif self.layout.startswith("fsdp"):
            for module in (model[0], model):
                (fully_shard_float8 if self.layout == "fsdp" else fully_shard)(
                    module, mesh=ranks.mesh()
                )
        return model

    def state(self):
        return {key: value.clone() for key, value in self.model.state_dict().items()}

    def fresh(self):
        twin = self.build()
        twin.load_state_dict(self.state())
        flags = {name: p.requires_grad for name, p in self.model.named_parameters()}
        for name, parameter in twin.named_parameters():
            parameter.requires_grad_(flags[name])
        return twin

    def batch(self):
        x = torch.randn(2, 3, 16) * self.random.choice([0.1, 1, 4])
        return x.to(self.dtype).requires_grad_()

    def backward(self, model, x):
        model.zero_grad()
        x = x.detach().requires_grad_()
        is_compiled = self.is_compiled and model is self.model
        y = (torch.compile(model, backend=BACK_END) if is_compiled else model)(x)
        (loss := y.sum()).backward()
        if not is_compiled:  # Dynamo's own wrapper holds what a function saved
            self.losses.append(loss)
        return [y.detach(), x.grad, {name: p.grad for name, p in model.named_parameters()}]

    # The habits

    def accumulate(self):
        twin, x = self.fresh(), self.batch()
        for earlier in self.unapplied:
            self.backward(twin, earlier)
        assert_identical(self.backward(self.model, x), self.backward(twin, x))
        self.unapplied.append(x)
        return twin

    def train(self):
        twin = self.accumulate()
        for model in (self.model, twin):
            torch.optim.AdamW(model.parameters(), lr=0.02, fused=True).step()
        assert_identical(self.state(), twin.state_dict())
        self.unapplied.clear()

    def evaluate(self):
        twin, x = self.fresh(), self.batch().detach()
        part, mode = self.random.choice(["", "0"]), self.random.choice(MODES)
        if isinstance(twin, FSDPModule):
            with torch.no_grad():  # FSDP takes the first module that runs for its root
                twin(x)
            if mode is torch.enable_grad:  # and waits for the backward of any forward that has one
                mode = torch.no_grad
        with mode():
            assert_identical(*(m.eval().get_submodule(part)(x) for m in (self.model, twin)))
        self.model.train()

    def load(self):
        state = {key: value * self.random.choice([0.5, 2]) for key, value in self.state().items()}
        how = self.random.choice(["load_state_dict", "assign", "copy_"])
        if how == "copy_":
            for key, value in self.model.state_dict().items():
                value.copy_(state[key])
        else:
            self.model.load_state_dict(state, assign=how == "assign")
        self.unapplied.clear()

    def freeze(self):
        self.train()
        parameter = self.random.choice(list(self.model.parameters()))
        parameter.requires_grad_(not parameter.requires_grad)

    def copy(self):
        by_pickle = self.random.random() < 0.5 and not self.parametrized
        self.model = (
            pickle.loads(pickle.dumps(self.model)) if by_pickle else copy.deepcopy(self.model)
        )

    def move(self):
        state = self.state()
        self.losses.clear()  # PyTorch cannot swap a parameter that a graph refers to
        self.model.to("meta").to_empty(device="cpu").load_state_dict(state)
        self.unapplied.clear()

    def change_dtype(self):
        self.train()
        self.losses.clear()
        self.dtype = self.random.choice([torch.float32, torch.bfloat16, torch.float64])
        self.model.to(self.dtype)

    def parametrize(self):
        self.train()
        self.parametrized.append(self.random.choice(["0.gate", "1.down"]))
        layer = self.model.get_submodule(self.parametrized[-1])
        parametrize.register_parametrization(layer, "weight", Doubled())

    def compile(self):
        self.is_compiled = not self.is_compiled
        self.train()


def act(layout, recipe, option, seed):
    torch.manual_seed(seed)
    torch._dynamo.reset()
    before = live_float8_bytes()
    user = User(layout, recipe, OPTIONS[option], seed)
    habits = [
        "train",
        *user.random.choices(HABITS[layout], k=12 if layout == "one" else 6),
        "train",
    ]
    for index, habit in enumerate(habits):
        with noting(habits[: index + 1]):
            getattr(user, habit)()
    assert live_float8_bytes() == before


@contextlib.contextmanager
def noting(habits):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"after {', '.join(habits)}") from error


CASES = [
    (layout, recipe, option, 100 * repeat + 10 * RECIPES.index(recipe) + option)
    for layout in HABITS
    for recipe in RECIPES
    for option in range(len(OPTIONS))
    for repeat in range(3 if layout == "one" else 1)
]
USUAL = [
    *(case for case in CASES if case[0] == "one" and case[3] < 100),
    ("compiled", "delayed", 1, 11),
    ("tp", "delayed", 1, 11),
    ("tp", "rowwise", 1, 21),
    ("tp", "blockwise", 2, 42),
    ("fsdp", "tensorwise", 1, 1),
    ("fsdp", "mxfp8", 0, 50),
    ("fsdp_by_flag", "delayed", 0, 10),
    ("fsdp_by_flag", "rowwise_with_gw_hp", 2, 32),
]


@pytest.mark.parametrize(("layout", "recipe", "option", "seed"), sampled(CASES, *USUAL))
def test_a_model_equals_a_fresh_one_with_its_state(layout, recipe, option, seed):
    if layout in ("one", "compiled"):
        act(layout, recipe, option, seed)
    else:
        ranks.run(2, act, layout, recipe, option, seed)
