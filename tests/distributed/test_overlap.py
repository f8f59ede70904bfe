"""Collectives start as soon as their input exists, and are waited for just before it is read."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fp8dist import compat, convert_to_float8_training, kernels
from fp8dist.layers import joint, shared_expert
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from tests import ranks
from tests.architectures import TEXT, tiny
from tests.experts import Experts, float8, routed
from tests.helpers import RECIPES, SwiGLU, assert_identical, converted, full, step, tensor_parallel
from tests.ranks import on_ranks


class Order(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.flying = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if collective := compat.collective(op, args):
            self.events.append(f"start {collective[0]}")
            self.flying[compat.tree_leaves(result)[0].untyped_storage()] = collective[0]
        elif op is compat.WAIT_OP and (kind := self.flying.pop(args[0].untyped_storage(), None)):
            self.events.append(f"wait {kind}")
        return result


@contextlib.contextmanager
def order():
    """Yields the casts, matmuls, collectives and waits of the block."""
    with Order() as mode, contextlib.ExitStack() as stack:
        for name in ("quantize", "scaled_mm", "grouped_mm"):

            def noting(*args, real=getattr(kernels, name), name=name, **options):  # noqa: B008
                matmul = {(1, 1): "y", (1, 0): "dx", (0, 0): "dW"}.get(options.get("dims"))
                mode.events.append(matmul or "cast")
                return real(*args, **options)

            stack.enter_context(mock.patch.object(kernels, name, noting))
        yield mode.events
    assert not mode.flying


def block(recipe="rowwise", **changes):
    torch.manual_seed(0)
    return tensor_parallel(converted(SwiGLU(bias=False), recipe, **changes), ranks.mesh())


def tokens():
    return torch.randn(1, 8, 32, generator=torch.Generator().manual_seed(dist.get_rank()))


def alone():
    return mock.patch.object(joint, "gather_for", lambda layers, x, gather: gather())


@on_ranks(2)
def test_the_backward_of_a_tensor_parallel_block():
    y = block()(tokens().requires_grad_())
    with order() as events:
        y.sum().backward()
    assert events == [
        # down: the weight and the input are cast while the gradient is gathered
        *("cast", "start all_gather", "cast", "cast", "wait all_gather", "cast", "dx", "dW"),
        # gate and up: one all-reduce, beside the cast of their input, and then those of g and W
        *("start all_reduce", "cast", "wait all_reduce", *["cast"] * 4),
        *("dx", "dx", "start reduce_scatter", "dW", "dW", "wait reduce_scatter"),
    ]


@on_ranks(2)
def test_a_gradient_in_high_precision_is_gathered_beside_the_weights_cast():
    y = block("rowwise_with_gw_hp", force_recompute_fp8_weight_in_bwd=True)(tokens())
    with order() as events:
        y.sum().backward()
    assert events.index("start all_gather") < events.index("cast") < events.index("wait all_gather")


@on_ranks(2)
def test_an_input_that_needs_no_gather_is_not_kept_alive():
    model = converted(SwiGLU(), "rowwise_with_gw_hp")
    tensor_parallel(model, ranks.mesh(), Replicate())
    x = DTensor.from_local(torch.randn(1, 8, 32), ranks.mesh()).requires_grad_()
    model(x).sum().backward()
    kept = weakref.ref(x)
    del x
    gc.collect()
    assert kept() is None


def hooked(model, x):
    seen = []
    model.gate.register_full_backward_hook(lambda _, of_input, __: seen.extend(of_input))
    model.up.register_forward_pre_hook(lambda _, args: args[0].register_hook(seen.append) and None)
    return [*step(model, x), *(grad.to_local() for grad in seen)]


def twice(model, x):
    y = model(x.requires_grad_()).square().sum()
    y.backward(retain_graph=True)
    y.backward()
    return [x.grad, *(full(p.grad) for p in model.parameters())]


def one_at_a_time(model, x):
    y = model(x.requires_grad_()).square().sum()
    wanted = (x, model.gate.weight, model.up.weight)
    return [full(torch.autograd.grad(y, each, retain_graph=True)[0]) for each in wanted]


def frozen(model, x):
    model.gate.weight.requires_grad_(False)
    return step(model, x)


def one_read_twice_and_one_not(model, x):
    model.forward = lambda x: model.down(model.gate(x) * model.gate(x).tanh())
    return step(model, x)


def written_by_a_hook(model, x):
    def double(layer, args):
        with torch.no_grad():
            layer.weight.mul_(2)

    model.up.register_forward_pre_hook(double)
    return step(model, x)


def checkpointed(model, x):
    own = model.up.forward
    model.up.forward = lambda x: checkpoint(own, x, use_reentrant=False)
    outer = copy.copy(model)
    outer.forward = lambda x: checkpoint(model, x, use_reentrant=False)
    outer._forward_pre_hooks, outer._forward_hooks = {}, {}
    return step(outer, x)


HABITS = [
    *(step, hooked, twice, one_at_a_time, frozen),
    *(one_read_twice_and_one_not, written_by_a_hook, checkpointed),
]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.sample
@on_ranks(2)
def test_a_joint_backward_changes_no_bit(recipe, habit):
    together, apart = block(recipe), block(recipe)
    ours = habit(together, tokens())
    with alone():
        assert_identical(ours, habit(apart, tokens()))
    for model in (together, apart):
        torch.optim.SGD(model.parameters()).step()  # so that the histories count too
    assert_identical(*({k: full(v) for k, v in m.state_dict().items()} for m in (together, apart)))


@pytest.mark.parametrize("each_layer", [False, True])
@pytest.mark.parametrize("shared_amaxes", [False, True])
@pytest.mark.sample
@on_ranks(4)
def test_under_fsdp_which_frees_the_weights(each_layer, shared_amaxes):
    mesh = ranks.mesh(dp=2, tp=2)

    def results():
        torch.manual_seed(0)
        model = converted(SwiGLU(), "rowwise", reduce_amax_over_data_parallel=shared_amaxes)
        tensor_parallel(model, mesh["tp"])
        for layer in model.children() if each_layer else ():
            fully_shard(layer, mesh=mesh["dp"])
        fully_shard_float8(model, mesh=mesh["dp"], reshard_after_forward=True)
        assert isinstance(model.gate.weight, DTensor)
        return step(model, tokens())

    ours = results()
    with alone():
        assert_identical(ours, results())


@on_ranks(2)
def test_the_backward_of_experts():
    torch.manual_seed(0)
    experts = parallelize_module(float8(Experts(), "mxfp8"), ranks.mesh(), Float8ExpertParallel())
    x, choices, weights, grad = routed(8, seed=dist.get_rank())
    y = experts(x.requires_grad_(), choices, weights)
    with order() as events:
        y.backward(grad)
    start, wait = "start all_to_all", "wait all_to_all"
    assert events[:7] == ["cast", start, start, "cast", "cast", wait, wait]
    assert events[-4:] == ["dx", start, "dW", wait]


@pytest.mark.parametrize(
    ("family", "is_ahead"), [("deepseek_v3", True), ("llama4_text", True), ("qwen2_moe", False)]
)
@on_ranks(2)
def test_the_shared_expert_runs_once_and_during_the_dispatch(family, is_ahead):
    torch.manual_seed(0)
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 4}
    with mock.patch.dict("tests.architectures.FAMILIES", qwen2_moe=TEXT | sizes):
        layer = tiny(family, num_hidden_layers=1).model.layers[0]
    mixture = layer.feed_forward if family == "llama4_text" else layer.mlp
    convert_to_float8_training(mixture, config="rowwise", experts=True)
    parallelize_module(mixture.experts, ranks.mesh(), Float8ExpertParallel())
    x = tokens()

    def results():
        mixture.zero_grad()
        x.grad = None
        with order() as events:
            y = checkpoint(mixture, x.requires_grad_(), use_reentrant=False)
            y = y[0] if isinstance(y, tuple) else y
        y.square().sum().backward()
        return events, [y, x.grad, *(full(p.grad) for p in mixture.parameters())]

    before, expected = results()
    shared_expert.overlap(mixture)
    after, ours = results()
    assert sorted(after) == sorted(before)
    starts = [at for at, event in enumerate(after) if event == "start all_to_all"]
    dispatch = after[starts[1] : after.index("wait all_to_all", starts[1])]  # after the sizes
    assert dispatch.count("y") == 3 * is_ahead
    if family == "llama4_text":  # it reshapes its input first, and so adds up `dx` in another order
        torch.testing.assert_close(ours.pop(1), expected.pop(1))
    assert_identical(ours, expected)
