"""Code that reads a weight which FSDP has gathered in float8."""

import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import CastConfig, ScalingGranularity, to_float8
from fp8dist.parallel_styles import Float8ColwiseParallel, fully_shard_float8
from tests import experts, ranks
from tests.helpers import converted, full, mlp, relative_error, step
from tests.ranks import on_ranks

ROWWISE = CastConfig(
    scaling_granularity=ScalingGranularity.AXISWISE, round_scales_to_power_of_2=True
)
READS = {
    "fused_loss": lambda x, w: sum(F.linear(x, part).logsumexp(1) for part in w.split(5)),
    "float": lambda x, w: x @ w.float().t(),
    "double": lambda x, w: x.double() @ w.double().t(),
    "norm": lambda x, w: x.sum() * w.norm(dim=1),
    "index": lambda x, w: x * w[torch.tensor([3, 0, 3, 1])],
    "flatten": lambda x, w: x.sum() * w.view(-1)[::3],
    "add_into": lambda x, w: x.clone().add_(w[:4]),
}


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.head, self.read = nn.Linear(16, 12, bias=False), read

    def forward(self, x):
        return self.read(x, self.head.weight)


def rounded(read):
    return lambda x, w: read(x, to_float8(w, ROWWISE).dequantize())


@pytest.mark.parametrize("name", READS)
@on_ranks(2)
def test_it_gets_the_dequantized_values_with_gradients_and_one_warning(name):
    single, x = Reader(READS[name]), torch.randn(4, 16)
    model = converted(single, "rowwise")
    fully_shard_float8(model, mesh=ranks.mesh(), reshard_after_forward=True)
    single.read = rounded(single.read)
    with pytest.warns(UserWarning, match="weight of 'head'.*module_filter_fn") as given:
        results = [step(model, x) for _ in range(2)]
    assert sum("weight of" in str(warning.message) for warning in given) == 1
    torch.testing.assert_close(results, [step(single, x)] * 2)


@on_ranks(2)
def test_transposed_experts_stay_in_float8_under_inference_mode():
    plain, (*inputs, _) = experts.Experts(transposed=True), experts.routed(16)
    single, sharded = (experts.float8(plain, "rowwise") for _ in range(2))
    fully_shard_float8(sharded, mesh=ranks.mesh())
    with warnings.catch_warnings(), torch.inference_mode():
        warnings.filterwarnings("error", ".*reads the weight|.*reads a weight")
        assert torch.equal(sharded(*inputs), single(*inputs))


@on_ranks(2)
def test_a_compiled_reader():
    torch._dynamo.reset()
    single, x = Reader(READS["fused_loss"]), torch.randn(4, 16)
    model = converted(single, "rowwise")
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    fully_shard_float8(model, mesh=ranks.mesh())
    single.read = rounded(single.read)
    with pytest.warns(UserWarning, match="Code outside the layer reads"):
        torch.testing.assert_close(step(model, x), step(single, x))


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(4)
def test_a_root_stays_gathered_after_a_forward_without_backward(tp):
    plain, mesh = mlp(16, 32), ranks.mesh(shard=4 // tp, tp=tp)
    model = converted(plain, "rowwise")
    if tp > 1:
        parallelize_module(model[0], mesh["tp"], Float8ColwiseParallel(output_layouts=Replicate()))
    fully_shard_float8(model, mesh=mesh["shard"])
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")  # the layer's own use is no read
        model(torch.randn(2, 16))
    weight = next(model.parameters())
    with pytest.warns(UserWarning, match="weight of '0'"):
        norm = full(weight.norm())
    torch.testing.assert_close(norm, to_float8(plain[0].weight, ROWWISE).dequantize().norm())
    with pytest.raises(RuntimeError, match="Call reshard"), torch.no_grad():
        weight.mul_(2)


@on_ranks(2)
def test_dora():
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["0"], use_dora=True, init_lora_weights=False)
        return peft.inject_adapter_in_model(config, converted(mlp(32, 32), "rowwise"))

    model, x = fully_shard_float8(adapted(), mesh=ranks.mesh()), torch.randn(4, 32)
    with pytest.warns(UserWarning, match="weight of '0.base_layer'"):
        actual = step(model, x)
    assert len(actual) == 5
    assert max(map(relative_error, actual, step(adapted(), x))) < 0.05
