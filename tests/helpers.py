"""Models and probes that many tests share."""

import contextlib
import copy
import dataclasses
import gc
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from fp8dist import Float8Tensor, ScalingGranularity, compat, convert_to_float8_training, kernels
from fp8dist.config import load_recipe, recipe_names
from fp8dist.kernels import grid
from fp8dist.kernels.cast import reference
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)
from fp8dist.tensor import blocks

RECIPES = recipe_names()
EIGHT_BITS = [name for name in RECIPES if name != "nvfp4"]
"""For bounds on errors and bytes. The files named test_nvfp4.py have those of four bits."""
GRANULARITIES = [each for each in ScalingGranularity if "nvfp4" not in each.value]
"""Those of float8."""
ALL_FLOAT8 = [name for name in EIGHT_BITS if name != "rowwise_with_gw_hp"]


def sampled(cases, *usual):
    """Parameters for all `cases`, of which those that are not `usual` are marked exhaustive."""
    assert set(usual) <= set(cases)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in usual else pytest.mark.exhaustive,
        )
        for case in cases
    ]


class SwiGLU(nn.Module):
    def __init__(self, width=32, hidden=64, bias=True):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias)
        self.up = nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def mlp(*widths, bias=True):
    layers = [nn.Linear(a, b, bias) for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*[part for layer in layers for part in (nn.Tanh(), layer)][1:])


def converted(model, recipe, **changes):
    """A copy of `model` with all its layers converted."""
    config = dataclasses.replace(load_recipe(recipe), **{"high_precision_tail": 0, **changes})
    return convert_to_float8_training(copy.deepcopy(model), config=config)


def tensor_parallel(block, mesh, tokens=Shard(1), **options):  # noqa: B008
    """Applies the float8 styles to a `SwiGLU`."""
    plan = {
        "gate": Float8ColwiseParallel(),
        "up": Float8ColwiseParallel(),
        "down": Float8RowwiseParallel(output_layouts=tokens, **options),
    }
    prepare = PrepareFloat8ModuleInput(input_layouts=tokens, desired_input_layouts=Replicate())
    return parallelize_module(parallelize_module(block, mesh, prepare), mesh, plan)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, x, grad=None):
    """The output, then the gradients of the input and of each parameter that has one."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    if grad is None:
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    y.backward(grad)
    return [y.detach(), x.grad, *(full(p.grad) for p in model.parameters() if p.grad is not None)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_but_for_summation(actual, expected):
    """One flipped float8 byte moves a result by over 1e-3 of its size, so this would show it."""
    top = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * top)


def relative_error(actual, expected):
    """Never NaN, which `max` would pass over."""
    difference = (actual.float() - expected.float()).norm()
    error = (difference / expected.float().norm()).item() if difference != 0 else 0.0
    return math.inf if math.isnan(error) else error


@contextlib.contextmanager
def matmuls():
    """Records the two `Quantized` operands of every scaled matmul, with K as dim 1."""
    seen, real = [], kernels.scaled_mm

    def record(a, b, *args, dims=(1, 1), **kwargs):
        turned = [q if dim == 1 else q.t() for q, dim in zip((a, b), dims, strict=True)]
        seen.append([q.map(torch.clone) for q in turned])
        return real(a, b, *args, dims=dims, **kwargs)

    with mock.patch.object(kernels, "scaled_mm", record):
        yield seen


def elementwise(q):
    """The bytes of a `Quantized`, and the scale of each of its elements."""
    q, scale = blocks.unpacked(q), reference.float_scale(q.scale)
    scale = grid.spread(scale, q.data.shape, q.block, q.offset)
    scale = scale if q.outer is None else scale * q.outer
    return q.data.view(torch.uint8), scale.expand(q.data.shape)


@contextlib.contextmanager
def saved_for_backward():
    """Collects the bytes of each storage that autograd saves, by address."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield storages


def live_float8_bytes():
    while gc.collect():  # freeing an autograd node can expose another cycle
        pass
    tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor]
    # A compiler keeps tensors that have no memory.
    tensors = [t for t in tensors if not (t.is_meta or torch._is_functional_tensor(t))]
    return sum(t.untyped_storage().nbytes() for t in tensors if t.dtype in kernels.hardware.DTYPES)


class Collective(NamedTuple):
    kind: str
    dtype: torch.dtype
    bytes: int
    """What this rank puts in."""


class Wire(TorchDispatchMode):
    """Watches the collectives that reach the process groups."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def of(self, kind):
        return [call for call in self.calls if call.kind == kind]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor | Float8Tensor) for kind in types):
            return NotImplemented
        if (collective := compat.collective(op, args)) is not None:
            kind, sent, _ = collective
            self.calls.append(Collective(kind, sent[0].dtype, sum(x.nbytes for x in sent)))
        return op(*args, **(kwargs or {}))


class Recorder:
    """A third-party back end: it notes the graphs that AOTAutograd hands it, and runs them."""

    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(
            fw_compiler=self.note, partition_fn=min_cut_rematerialization_partition
        )

    def note(self, graph, inputs):
        self.graphs.append(graph)
        return make_boxed_func(graph.forward)
