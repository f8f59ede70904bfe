"""The tensor-parallel styles: their arguments, their fall-backs and their refusals."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fp8dist import Float8LinearConfig, Float8Tensor, conversion_report, convert_to_float8_training
from fp8dist.config import load_recipe
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)
from tests import ranks
from tests.helpers import (
    RECIPES,
    SwiGLU,
    assert_identical,
    assert_same_but_for_summation,
    converted,
    full,
    mlp,
    relative_error,
    sampled,
    step,
    tensor_parallel,
)
from tests.ranks import on_ranks


def spread(tensor, placement):
    return distribute_tensor(tensor, ranks.mesh(), [placement], src_data_rank=None)


def compare(model, single, x, placement, output_placement):
    grad = torch.randn(single(x).shape)
    actual = step(model, spread(x, placement), spread(grad, output_placement))
    for got, wanted in zip(actual, step(single, x, grad), strict=True):
        assert_same_but_for_summation(full(got), wanted)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(7, 200), (2, 5, 200), (0, 200), (2, 0, 200), (1, 1, 200)])
@pytest.mark.sample
@on_ranks(2)
def test_every_input_and_output_layout(recipe, shape):
    # Without requantization, a gradient's second cast is that of one device too.
    plain, x = nn.Linear(200, 70), torch.randn(shape)
    layouts = [Replicate(), *map(Shard, range(x.ndim))]
    for style in (Float8ColwiseParallel, Float8RowwiseParallel):
        for given, wanted in zip(layouts, layouts[::-1], strict=True):
            requantizes = style is Float8ColwiseParallel and recipe != "nvfp4"
            changes = {"requantize_for_backward": requantizes}
            layer = converted(plain, recipe, **changes)
            options = {"input_layouts": given, "output_layouts": wanted, "use_local_output": False}
            parallelize_module(layer, ranks.mesh(), style(**options))
            compare(layer, converted(plain, recipe, **changes), x, given, wanted)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@on_ranks(2)
def test_a_replicated_layer_on_sharded_tokens(recipe):
    plain = nn.Linear(16, 8)
    layer = distribute_module(converted(plain, recipe), ranks.mesh())
    compare(layer, converted(plain, recipe), torch.randn(2, 5, 16), Shard(1), Shard(1))


@pytest.mark.parametrize("recipe", sampled(RECIPES, "rowwise", "blockwise", "mxfp8"))
@on_ranks(3)
def test_local_tensors_with_an_uneven_hidden_width(recipe):
    plain, x = SwiGLU(32, 200), torch.randn(2, 6, 32)
    model = tensor_parallel(converted(plain, recipe), ranks.mesh())
    mine, grad = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2), torch.randn(2, 6, 32)
    y, dx, *grads = step(converted(plain, recipe), x, grad)
    actual = step(model, x[:, mine], grad[:, mine])
    for got, wanted in zip(actual, [y[:, mine], dx[:, mine], *grads], strict=True):
        assert_same_but_for_summation(got, wanted)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, first, *, hidden_states, mask, positions=None):
        self.seen = first, hidden_states, mask, positions
        return self.q(first) + self.k(hidden_states)


@pytest.mark.parametrize("use_local_output", [False, True])
@on_ranks(2)
def test_positional_and_keyword_inputs(use_local_output):
    plain, x, mask = Attention(), torch.randn(2, 4, 8), torch.randn(8, 8)
    model, whole = converted(plain, "rowwise"), Replicate()
    prepare = PrepareFloat8ModuleInput(
        input_layouts=Shard(1),
        desired_input_layouts=whole,
        input_kwarg_layouts={"hidden_states": Shard(1), "mask": whole},
        desired_input_kwarg_layouts={"hidden_states": whole, "mask": whole},
        use_local_output=use_local_output,
    )
    parallelize_module(model, ranks.mesh(), prepare)
    parallelize_module(model, ranks.mesh(), {"*": Float8ColwiseParallel(output_layouts=whole)})
    part = x.chunk(2, 1)[dist.get_rank()]
    y = model(part, hidden_states=2 * part, mask=mask, positions=3)
    assert_same_but_for_summation(y, converted(plain, "rowwise")(x, hidden_states=2 * x, mask=mask))
    assert all(isinstance(seen, DTensor) != use_local_output for seen in model.seen[:3])
    inner = [seen.to_local() if isinstance(seen, DTensor) else seen for seen in model.seen]
    assert [type(seen) for seen in inner] == [Float8Tensor, Float8Tensor, torch.Tensor, int]


@pytest.mark.parametrize(("up", "note"), [(None, "high-precision layer"), ("mxfp8", "differently")])
@on_ranks(2)
def test_an_input_that_cannot_be_shared_is_right_and_reported(up, note):
    plain, config = SwiGLU(), Float8LinearConfig(layers={"up": up and load_recipe(up)})
    model = tensor_parallel(converted(plain, config), ranks.mesh(), use_local_output=False)
    compare(model, converted(plain, config), torch.randn(2, 5, 32), Shard(1), Shard(1))
    assert note in conversion_report(model).layers[0].notes[0]


@pytest.mark.parametrize("recipe", RECIPES)
@on_ranks(2)
def test_modes(recipe):
    model, x = tensor_parallel(converted(SwiGLU(), recipe), ranks.mesh()), torch.randn(2, 3, 32)
    y = step(model, x)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_identical(model(x), y)
    with torch.autocast("cpu", torch.bfloat16):
        low = model(x.requires_grad_())
    low.sum().backward()
    assert (low.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(low, y) < 0.05


@on_ranks(2)
def test_converting_after_the_plain_styles_works():
    plain = mlp(16, 32, 16)
    single = converted(plain, "rowwise")
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
    convert_to_float8_training(parallelize_module(plain, ranks.mesh(), plan), config="rowwise")
    compare(plain, single, torch.randn(4, 16), Replicate(), Replicate())


@on_ranks(2)
def test_mistakes_are_refused_on_every_rank():
    with pytest.raises(ValueError, match="Move convert_to_float8_training before parallelize"):
        tensor_parallel(SwiGLU(), ranks.mesh())
    with pytest.raises(ValueError, match="Use PyTorch's RowwiseParallel"):
        parallelize_module(nn.Embedding(4, 4), ranks.mesh(), Float8RowwiseParallel())
    for style in (Float8ColwiseParallel, ColwiseParallel):
        layer = converted(nn.Linear(4, 4), RECIPES[dist.get_rank()])
        with pytest.raises(ValueError, match="different float8 recipes"):
            parallelize_module(layer, ranks.mesh(), style())


@on_ranks(2)
def test_an_interrupted_forward_leaves_no_stale_scale():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = converted(SwiGLU(bias=False), "tensorwise"), torch.randn(2, 3, 32)
    y = tensor_parallel(model, ranks.mesh())(x)
    with model.down.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    model.down.weight.data.mul_(4)
    assert_identical(model(x), 4 * y)


@on_ranks(2)
def test_delayed_inputs_of_one_width_keep_their_own_histories():
    plain, whole, x = Attention(), Replicate(), torch.randn(2, 4, 8)
    model, single = converted(plain, "delayed"), converted(plain, "delayed")
    prepare = PrepareFloat8ModuleInput(
        input_layouts=Shard(1),
        desired_input_layouts=whole,
        input_kwarg_layouts={"hidden_states": Shard(1)},
        desired_input_kwarg_layouts={"hidden_states": whole},
    )
    parallelize_module(model, ranks.mesh(), prepare)
    parallelize_module(model, ranks.mesh(), {"*": Float8ColwiseParallel(output_layouts=whole)})
    part = x.chunk(2, 1)[dist.get_rank()]
    for _ in range(2):
        ys = model(part, hidden_states=20 * part, mask=0), single(x, hidden_states=20 * x, mask=0)
        assert_same_but_for_summation(*ys)
        sum(ys).sum().backward()
        torch.optim.SGD(single.parameters(), lr=0).step()


def saving():
    return create_selective_checkpoint_contexts([torch.ops.aten.amax.default])


@on_ranks(2)
def test_selective_checkpointing_around_the_root():
    model, x = (
        tensor_parallel(converted(SwiGLU(), "tensorwise"), ranks.mesh()),
        torch.randn(2, 3, 32),
    )
    expected = step(model, x)
    wrapper = nn.Sequential(model)
    wrapper.forward = functools.partial(checkpoint, model, use_reentrant=False, context_fn=saving)
    assert_identical(step(wrapper, x), expected)


@on_ranks(2)
def test_torchaos_arguments_name_the_layer_whose_cast_serves_all():
    def prepared(**options):
        model = converted(SwiGLU(), Float8LinearConfig(layers={"up": load_recipe("rowwise")}))
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        style = PrepareFloat8ModuleInput(**layouts, use_local_output=True, **options)
        return parallelize_module(model, ranks.mesh(), style)

    model = prepared(fwd_config_submodule_fqn="up", float8_dtype=torch.float8_e4m3fn)
    seen = []
    model.gate.register_forward_pre_hook(lambda _, args: seen.append(repr(args[0])))
    with pytest.warns(UserWarning, match="input arrives as e4m3 with a scale for each row"):
        model(torch.randn(2, 3, 32))
    assert "block=(1, 1, None)" in seen[0]
    with pytest.raises(ValueError, match="Did you mean 'gate'"):
        prepared(fwd_config_submodule_fqn="gates")
    with pytest.raises(ValueError, match="Leave float8_dtype out"):
        prepared(float8_dtype=torch.float8_e5m2)
