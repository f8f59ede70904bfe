"""Weights that are frozen in NVFP4, against a plain model that holds their rounded values."""

import copy
import io

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from fp8dist import (
    conversion_report,
    convert_from_float8_training,
    convert_to_float8_training,
    export_model,
    freeze_in_float8,
    kernels,
)
from fp8dist.config import HIGH_PRECISION
from fp8dist.export.shards import part_of
from fp8dist.kernels import Target
from fp8dist.kernels.cast.reference import float_scale
from fp8dist.kernels.grid import spread
from fp8dist.kernels.quantized import NVFP4
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from fp8dist.scaling.spans import group_axis, spans_of
from fp8dist.tensor import blocks, collectives
from fp8dist.tensor.float8_tensor import quantized
from fp8dist.weights.frozen import FrozenWeight, frozen_shard
from tests import ranks
from tests.architectures import stored, tiny
from tests.distributed.test_frozen import step, whole_state
from tests.experts import Experts
from tests.helpers import (
    Recorder,
    SwiGLU,
    Wire,
    assert_identical,
    assert_same_but_for_summation,
    mlp,
    relative_error,
    sampled,
    saved_for_backward,
    tensor_parallel,
)


def converted(model, recipe="rowwise", **options):
    model = copy.deepcopy(model).requires_grad_(False)
    return convert_to_float8_training(model, config=recipe, experts=True, conv1d=True, **options)


def frozen(model, **options):
    return freeze_in_float8(converted(model, **options), format="nvfp4")


def rounded(model):
    """The same layers with master weights, which hold the rounded values."""
    twin = converted(model, HIGH_PRECISION)
    twin.load_state_dict(frozen(model).state_dict())
    return twin


def conv1d(width, hidden):
    block = SwiGLU()
    block.gate, block.up, block.down = (
        Conv1D(*sizes) for sizes in [(hidden, width)] * 2 + [(width, hidden)]
    )
    return block


def elementwise(weight):
    """The code, the block's scale and the outer scale of each value."""
    q = blocks.unpacked(quantized(frozen_shard(weight)))
    scale = spread(float_scale(q.scale), q.shape, q.block, q.offset)
    return [part.expand(q.shape) for part in (q.data.view(torch.uint8), scale, q.outer)]


def assert_same_bytes(sharded, whole):
    for shard, weight in zip(sharded.parameters(), whole.parameters(), strict=True):
        if frozen_shard(weight) is not None and frozen_shard(shard).numel():
            expected = [part_of(part, spans_of(shard)) for part in elementwise(weight)]
            assert_identical(elementwise(shard), expected)


def held_bytes(model):
    shards = [shard for p in model.parameters() if (shard := frozen_shard(p)) is not None]
    tensors = [t for shard in shards for t in (*quantized(shard).parts, shard.table.scale)]
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})


def notes(model):
    return {note for layer in conversion_report(model).layers for note in layer.notes}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [SwiGLU, conv1d])
def test_one_device_multiplies_by_the_rounded_values(make, dtype):
    plain, x = make(37, 136).to(dtype), torch.randn(3, 5, 37, dtype=dtype)
    model = frozen(plain, recipe="delayed")
    assert 0.05 < relative_error(model.up.weight * 1, plain.up.weight) < 0.1
    plain.load_state_dict(model.state_dict())
    expected = step(plain, x)
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, copy.deepcopy(model), unpickled):
        assert_same_bytes(each, model)
        assert_identical(step(each, x), expected)
    with torch.inference_mode():
        assert_identical(model(x), expected[0])


def test_it_stays_an_ordinary_model():
    model = convert_to_float8_training(mlp(33, 48, 32), config="blockwise")
    first = model[0].weight.requires_grad_(False)
    freeze_in_float8(freeze_in_float8(model, format="nvfp4"), format="nvfp4")
    assert model[0].weight is first
    report = conversion_report(model)
    assert [layer.recipe for layer in report.layers] == ["high precision", "blockwise"]
    assert "its 33 inputs fill no whole blocks, so it exceeds 0.29" in str(report)
    values, before = model.state_dict()["0.weight"], copy.deepcopy(model)
    assert type(values) is torch.Tensor
    for view in (
        lambda w: w.view(-1)[5:9],
        lambda w: w.t()[3:20:1, 1],
        lambda w: w[:, 7],
        lambda w: w[2, 1:],
        lambda w: w.t().contiguous(),
        lambda w: w[None].expand(2, -1, -1),
        lambda w: torch.cat(w.chunk(3, 1)),
        lambda w: w.reshape(48, 3, 11),
        lambda w: w.new_zeros(3),
        torch.zeros_like,
    ):
        assert_identical(view(first) * 1, view(values))
    with pytest.raises(RuntimeError, match="frozen in nvfp4"):
        first.mul_(2)
    with pytest.raises(RuntimeError, match=r"nvfp4 would round \d+% of this change away"):
        first.data = values * (1 + 1e-3 * torch.randn(48, 33))
    assert_same_bytes(model.bfloat16().float(), before)
    model.load_state_dict(before.state_dict())
    assert_identical(first * 1, values)
    other = mlp(33, 48, 32)
    model.load_state_dict(other.state_dict())
    assert_identical(elementwise(first), elementwise(frozen(other)[0].weight))
    convert_from_float8_training(model)
    assert model[0].weight is first
    assert type(first) is nn.Parameter


def test_its_own_values_stay_when_the_largest_has_the_largest_code_and_scale():
    plain = mlp(32, 4)
    plain[0].weight.data[0, :2] = torch.tensor([1790, 1340])  # 4 and 3, times 448
    values = (model := frozen(plain)).state_dict()
    assert values["0.weight"].max() == 4 * 448
    model.load_state_dict(values)
    assert_identical(model.state_dict(), values)


def test_a_weight_that_was_replaced_is_not_reported_as_nvfp4():
    model = frozen(mlp(32, 32))
    assert "frozen in nvfp4" in str(model)
    model.load_state_dict(mlp(32, 32).state_dict(), assign=True)
    assert "frozen in nvfp4" not in f"{model} {conversion_report(model)}"
    assert "frozen in nvfp4" in notes(freeze_in_float8(model, format="nvfp4"))


def test_mistakes():
    with pytest.raises(ValueError, match="'float8' or 'nvfp4', not 'nf4'"):
        freeze_in_float8(converted(mlp(8, 8)), format="nf4")
    with pytest.raises(ValueError, match="a second time"):
        freeze_in_float8(freeze_in_float8(converted(mlp(8, 8))), format="nvfp4")
    with pytest.raises(ValueError, match="a second time"):
        freeze_in_float8(frozen(mlp(8, 8)))


@pytest.mark.parametrize("compiles", [False, True])
def test_backward_keeps_no_decoded_weight(compiles):
    plain, x = mlp(256, 256, 256, bias=False), torch.randn(2, 256)
    model = frozen(plain)
    run = torch.compile(model, backend=Recorder().backend, fullgraph=True) if compiles else model
    with saved_for_backward() as saved:
        result = step(run, x)
    assert sum(saved.values()) < held_bytes(model) + 5 * x.nbytes
    assert_identical(result, step(rounded(plain), x))


@pytest.mark.parametrize("fuse", [False, True])
def test_peft_trains_on_it_and_exports(tmp_path, fuse):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(converted(tiny("llama"), fuse=fuse), config)
    freeze_in_float8(model, format="nvfp4")
    plain = peft.get_peft_model(tiny("llama"), copy.deepcopy(config))
    plain.load_state_dict(model.state_dict())
    ids, grads = torch.randint(256, (2, 9)), []
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    # Fused modules keep their inputs for backward in e4m3, which rounds by up to 2**-4.
    assert relative_error(*grads) < (2**-4 if fuse else 1e-5)
    export_model(model, tmp_path / "out", format="float32")
    merged = plain.merge_and_unload().state_dict()
    for key, tensor in stored(tmp_path / "out").items():
        torch.testing.assert_close(tensor, merged[key])


LAYOUTS = [
    (make, dp, tp, *sizes)
    for make in (SwiGLU, conv1d)
    for dp, tp in ((4, 1), (2, 2), (1, 4))
    for sizes in ((64, 256), (5, 140), (40, 88), (2, 4))
    if make is SwiGLU or tp == 1
]


@pytest.mark.parametrize(
    ("make", "dp", "tp", "width", "hidden"),
    sampled(
        LAYOUTS,
        (SwiGLU, 4, 1, 5, 140),
        (SwiGLU, 2, 2, 40, 88),
        (SwiGLU, 1, 4, 5, 140),
        (conv1d, 4, 1, 5, 140),
        (conv1d, 4, 1, 40, 88),
    ),
)
@ranks.on_ranks(4)
def test_sharded_as_it_is_or_loaded_into_shards(make, dp, tp, width, hidden):
    def shard(model):
        mesh = ranks.mesh(dp=dp, tp=tp)
        if tp > 1:
            tensor_parallel(model, mesh["tp"])
        return fully_shard_float8(model, mesh=mesh["dp"], reshard_after_forward=True)

    torch.manual_seed(0)
    plain, other, x = make(width, hidden), make(width, hidden), torch.randn(2, 4, width)
    with torch.device("meta"):
        loaded = frozen(make(width, hidden))
    models = [shard(frozen(plain)), shard(loaded).to_empty(device="cpu")]
    for weights, loading in ((plain, models[1:]), (other, models)):
        for model in loading:
            model.load_state_dict(shard(converted(weights, HIGH_PRECISION)).state_dict())
        alone, expected = frozen(weights), step(shard(rounded(weights)), x)
        for model in models:
            assert_identical(step(model, x), expected)
            assert_same_bytes(model, alone)
            assert_identical(whole_state(model), alone.state_dict())
    is_cut = (hidden // tp if make is SwiGLU else hidden // dp) % 16 and (tp > 1 or make is conv1d)
    assert any("shards cut its blocks" in note for note in notes(model)) == bool(is_cut)


@pytest.mark.parametrize(
    ("dp", "make", "dim"),
    [
        (3, lambda: SwiGLU(256, 512, bias=False), 0),
        (2, lambda: SwiGLU(256, 512, bias=False), 1),
        (1, lambda: SwiGLU(256, 512, bias=False), 0),
        (2, lambda: Experts(3, 256, 128, transposed=True), 1),
        (2, lambda: Experts(4, 256, 128), 0),
    ],
    ids=["uneven", "columns", "one rank", "within experts", "experts"],
)
@ranks.on_ranks(4)
def test_at_most_029_of_bf16_in_memory_and_on_the_wire(dp, make, dim):
    mesh = dist.DeviceMesh("cpu", range(dp)) if dp == 3 else ranks.mesh(rest=4 // dp, dp=dp)["dp"]
    if mesh.get_coordinate() is None:
        return
    torch.manual_seed(0)
    plain, policy = make(), MixedPrecisionPolicy(torch.bfloat16)
    model, in_bf16 = frozen(plain), sum(2 * p.numel() for p in plain.parameters()) / dp
    inputs = [torch.randn(4, 256)]
    inputs += [torch.randint(3, (4, 2)), torch.rand(4, 2)] if isinstance(plain, Experts) else []
    twin = rounded(plain)
    for each in (model, twin):
        fully_shard(each, mesh=mesh, mp_policy=policy, shard_placement_fn=lambda _: Shard(dim))
    with Wire() as wire, torch.no_grad():
        model(*inputs)
    gathered = [quantized(p) for p in model.parameters()]
    model.reshard()
    assert not any(part.untyped_storage().nbytes() for q in gathered for part in q.parts[:2])
    assert [call.kind for call in wire.calls] == ["all_gather"] * (dp > 1)
    assert all(0.28 <= call.bytes / in_bf16 <= 0.29 for call in wire.calls)
    assert 0.28 <= held_bytes(model) / in_bf16 <= 0.29
    assert notes(model) == {"frozen in nvfp4"}
    assert_identical(step(model, *inputs), step(twin, *inputs))


@pytest.mark.parametrize("format", ["float8", "nvfp4"])
@ranks.on_ranks(2)
def test_the_first_forward_may_be_in_inference_mode(format):
    torch.manual_seed(0)
    alone, x = freeze_in_float8(converted(SwiGLU(37, 70)), format=format), torch.randn(4, 37)
    model = fully_shard(copy.deepcopy(alone), mesh=ranks.mesh(dp=2), reshard_after_forward=True)
    with torch.inference_mode():
        assert_identical(model(x), alone(x))
        assert_identical(alone.up.weight.view(-1, 2), alone.state_dict()["up.weight"].view(-1, 2))


class PinningByCopy(TorchDispatchMode):
    """Without a GPU, nothing can be pinned."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if FrozenWeight in types:
            return NotImplemented
        return args[0].clone() if op is torch.ops.aten._pin_memory.default else op(*args, **kwargs)


@pytest.mark.parametrize("format", ["float8", "nvfp4"])
@ranks.on_ranks(2)
def test_offloaded_shards_stay_frozen_in_pinned_memory(format):
    def shard(model):
        return fully_shard(model, mesh=ranks.mesh(dp=2), offload_policy=CPUOffloadPolicy())

    torch.manual_seed(0)
    plain, x = SwiGLU(37, 70), torch.randn(4, 37)
    alone = freeze_in_float8(converted(plain), format=format)
    with PinningByCopy():
        loaded = shard(copy.deepcopy(alone).to("meta")).to_empty(device="cpu")
        loaded.load_state_dict(shard(converted(plain, HIGH_PRECISION)).state_dict())
        for model in (shard(copy.deepcopy(alone)), loaded):
            assert_identical(step(model, x), step(alone, x))
            model.reshard()
            assert frozen_shard(model.up.weight).format_name == format


@ranks.on_ranks(2)
def test_a_style_takes_the_first_ranks_scales_with_its_bytes():
    torch.manual_seed(0)
    alone = frozen(SwiGLU(32, 70))
    model, x = copy.deepcopy(alone), torch.randn(2, 4, 32)
    if dist.get_rank() == 1:
        model.down.weight.copy_(100 * torch.randn(32, 70))
    assert_same_bytes(tensor_parallel(model, ranks.mesh()), alone)
    assert_same_but_for_summation(
        model(x.chunk(2, 1)[dist.get_rank()]), alone(x).chunk(2, 1)[dist.get_rank()]
    )


@ranks.on_ranks(2)
def test_packed_values_are_gathered_along_any_dim():
    torch.manual_seed(0)
    axis = group_axis(dist.group.WORLD.group_name)
    for shape in ((5, 64), (4, 43), (4, 42)):
        (q,) = kernels.quantize(torch.randn(shape), [Target(NVFP4)])
        for dim, size in enumerate(shape):
            shard = blocks.split(q, [(size + 1) // 2, size // 2], dim)[axis.rank]
            whole = collectives.gather(shard, dim, size, axis)
            assert_identical(kernels.dequantize(whole), kernels.dequantize(q))


EXPERT_CASES = [(n, t, dim) for n in (2, 4, 6) for t in (False, True) for dim in (0, 1)]


@pytest.mark.parametrize(
    ("count", "transposed", "dim"), sampled(EXPERT_CASES, (2, False, 0), (6, True, 0), (2, True, 1))
)
@ranks.on_ranks(4)
def test_experts(count, transposed, dim):
    def shard(model):
        parallelize_module(model, mesh["ep"], Float8ExpertParallel())
        return fully_shard_float8(model, mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(dim))

    torch.manual_seed(0)
    mesh, plain = ranks.mesh(dp=2, ep=2), Experts(count, hidden=138, transposed=transposed)
    inputs = torch.randn(9, 40), torch.randint(count, (9, 2)), torch.rand(9, 2)
    alone = frozen(plain)
    assert_identical(step(alone, *inputs), step(rounded(plain), *inputs))
    loaded = shard(frozen(copy.deepcopy(plain).to("meta"))).to_empty(device="cpu")
    loaded.load_state_dict(shard(converted(plain, HIGH_PRECISION)).state_dict())
    expected = step(shard(rounded(plain)), *inputs)
    for model in (shard(frozen(plain)), loaded):
        for _ in range(2):
            assert_identical(step(model, *inputs), expected)
            model.reshard()
        assert_same_bytes(model, alone)
