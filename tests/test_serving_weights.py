"""`serving_weights` gives forward's bytes and an export's, under every layout, and sends little."""

import copy
import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import convert_to_float8_training, export_model, freeze_in_float8, serving_weights
from fp8dist.kernels import Quantized
from fp8dist.launch.plan.probe import Probe
from fp8dist.layers.experts import expert_modules
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8ExpertParallel,
    Float8RowwiseParallel,
    fully_shard_float8,
    transformers_plan,
)
from tests import ranks
from tests.architectures import stored, tiny
from tests.helpers import assert_identical, elementwise, matmuls, mlp, sampled
from tests.ranks import on_ranks
from tests.test_docs import blocks
from tests.test_export_fidelity import TOKENS, wide, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:The server will multiply")
FORMATS = dict.fromkeys(("rowwise", "tensorwise", "delayed"), "compressed-tensors")
FORMATS |= {"blockwise": "fp8", "mxfp8": "fp8"}


def float8(model, recipe):
    for parameter in model.parameters():
        if parameter.ndim > 1:  # so that a scale in the wrong place shows
            parameter.data *= torch.logspace(-1, 0.5, parameter.shape[-2])[:, None]
            parameter.data *= torch.logspace(0, -0.5, parameter.shape[-1])
    wanted = lambda _, name: name != "lm_head"  # noqa: E731
    return convert_to_float8_training(model, config=recipe, module_filter_fn=wanted, experts=True)


def served(model, format):
    with warnings.catch_warnings():  # a rank does not have this file's filter
        warnings.filterwarnings("ignore", "The server will multiply")
        return dict(serving_weights(model, format=format))


def assert_same_bytes(actual, expected):
    def described(tensors):
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    assert described(actual) == described(expected)
    assert_identical(*({k: v.view(torch.uint8) for k, v in t.items()} for t in (actual, expected)))


def assert_forward_uses(weights, model, *inputs):
    """Each float8 matrix among `weights` is an operand of the forward, byte for byte."""
    with torch.no_grad(), matmuls() as seen:
        model(*inputs)
    used = [elementwise(weight) for _, weight in seen]
    matrices = {key: data for key, data in weights.items() if data.element_size() == 1}
    assert len(matrices) == len(used) > 0
    for key, data in matrices.items():
        if f"{key}_scale" in weights:
            q = Quantized(data, weights[f"{key}_scale"], (1, None), (0, 0))
        else:
            q = Quantized(data, weights[f"{key}_scale_inv"], (128, 128), (0, 0))
        assert any(all(map(torch.equal, elementwise(q), each)) for each in used), key


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_the_pairs_are_those_of_the_next_forward_and_of_an_export(tmp_path, recipe):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    model, format = float8(tiny("llama", **sizes), recipe), FORMATS[recipe]
    earlier = served(model, format)
    kept = copy.deepcopy(earlier)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights = serving_weights(model, format=format)
    pairs = dict([next(weights), *weights])
    assert_forward_uses(pairs, model, TOKENS)
    assert_same_bytes(earlier, kept)

    assert export_model(model, tmp_path, format=format) == weights.report
    assert_same_bytes(pairs, stored(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    assert weights.quantization_config == config["quantization_config"]


def test_the_tensors_are_new_and_leave_autograd_alone():
    model = mlp(8, 8).bfloat16()
    weights = serving_weights(model, format="bf16")
    assert weights.quantization_config is None
    for key, tensor in weights:
        assert torch.is_grad_enabled()
        assert not tensor.requires_grad
        assert not torch.equal(tensor.zero_(), model.get_parameter(key))


@pytest.mark.parametrize(
    ("recipe", "format"), [("mxfp8", "fp8"), ("blockwise", "fp8"), ("rowwise", "fp8")]
)
def test_it_warns_where_the_server_gets_other_values(recipe, format):
    model = float8(mlp(128, 128, 100), recipe)  # the second layer ends inside a block
    count = 1 if recipe == "blockwise" else 2
    with pytest.warns(UserWarning, match=f"other values than training does in {count} layers"):
        serving_weights(model, format=format)


def test_bad_input_is_refused_by_the_call_itself():
    with pytest.raises(ValueError, match="Did you mean 'compressed-tensors'"):
        serving_weights(mlp(8, 8), format="compressed_tensors")
    with pytest.raises(ValueError, match="meta device"):
        serving_weights(mlp(8, 8).to("meta"), format="bf16")
    stage = tiny("llama", num_hidden_layers=2)
    stage.model.layers[1] = nn.Identity()
    with pytest.raises(ValueError, match=r"layers\.1\..* is missing"):
        serving_weights(stage, format="bf16")


def shard(model, layout):
    """`layout` is the ranks of FSDP's replicas and shards, and of tensor or expert parallelism."""
    replicate, fsdp, tp = layout
    mesh = ranks.mesh(replicate=replicate, shard=fsdp, tp=tp)
    options = {"mesh": mesh["replicate", "shard"] if replicate > 1 else mesh["shard"]}
    options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
    experts = expert_modules(model).values()
    if tp > 1:
        for each in experts:
            parallelize_module(each, mesh["tp"], Float8ExpertParallel(ranks_per_batch=tp))
        parallelize_module(model, mesh["tp"], transformers_plan(model))
    if tp == 1 or fsdp > 1:
        for each in experts if tp > 1 else ():
            fully_shard_float8(each, **options, shard_placement_fn=lambda _: Shard(1))
        fully_shard_float8(model, **options)
    return model


LAYOUTS = {"fsdp": (1, 3, 1), "hsdp": (2, 2, 1), "tp": (1, 1, 2), "both": (1, 2, 2)}
CASES = [
    (family, recipe, layout, frozen)
    for family in ("llama", "qwen3_moe", "deepseek_v3", "llama4_text")
    for recipe in FORMATS
    for layout in LAYOUTS
    for frozen in (False, True)
    if family in ("llama", "qwen3_moe") or LAYOUTS[layout][2] == 1
]


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "frozen"),
    sampled(
        CASES,
        ("llama", "blockwise", "both", False),
        ("llama", "rowwise", "both", True),
        ("qwen3_moe", "rowwise", "both", False),
        ("qwen3_moe", "blockwise", "hsdp", True),
        ("llama4_text", "tensorwise", "hsdp", False),
    ),
)
def test_every_layout_gives_the_bytes_of_one_device(family, recipe, layout, frozen):
    """Blocks straddle shards, and of four experts on three ranks, the last rank has none."""

    def check():
        model = float8(wide(family), recipe)
        if frozen:
            freeze_in_float8(model.requires_grad_(False))
        expected = served(model, FORMATS[recipe])
        assert {tensor.ndim for key, tensor in expected.items() if "_scale" in key} == {2}
        assert_same_bytes(served(shard(model, LAYOUTS[layout]), FORMATS[recipe]), expected)

    replicate, fsdp, tp = LAYOUTS[layout]
    ranks.run(replicate * fsdp * tp, check)


@on_ranks(4)
def test_uneven_and_empty_shards_on_two_axes():
    mesh = ranks.mesh(dp=2, tp=2)
    for widths in ((5, 7, 3), (3, 1, 1)):
        model = float8(mlp(*widths), "rowwise")
        expected = served(model, "compressed-tensors")
        plan = {"0": Float8ColwiseParallel(), "2": Float8RowwiseParallel()}
        fully_shard_float8(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        assert_same_bytes(served(model, "compressed-tensors"), expected)


@on_ranks(2)
def test_a_weight_that_fsdp_gathers_in_bf16_is_rounded_twice_as_in_forward():
    for how in (fully_shard, fully_shard_float8):
        model = float8(mlp(64, 64, 64), "rowwise")
        how(model, mesh=ranks.mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        for _ in range(2):  # a forward leaves the root's weights gathered
            assert_forward_uses(served(model, "compressed-tensors"), model, torch.randn(2, 64))


@on_ranks(2)
def test_it_warns_where_a_module_around_the_model_decides_that_dtype():
    for how, count in ((fully_shard, 1), (fully_shard_float8, 0)):
        policy = nn.Sequential(float8(mlp(8, 8), "rowwise"), nn.Linear(8, 1))
        how(policy, mesh=ranks.mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            serving_weights(policy[0], format="compressed-tensors")
        assert sum("to the model itself" in str(each.message) for each in caught) == count


def test_adapters_merge_in_float32_under_autocast_too():
    model = with_lora(tiny("llama"))
    expected = served(model, "float32")
    with torch.autocast("cpu"):
        assert_same_bytes(served(model, "float32"), expected)


def test_a_frozen_weight_keeps_bytes_that_a_second_cast_would_change():
    model = float8(mlp(8, 8), "rowwise").requires_grad_(False)
    model[0].weight[0, 0] = 225.0  # rounds to 224, which would then be doubled
    assert_forward_uses(served(freeze_in_float8(model), "compressed-tensors"), model, torch.eye(8))


@pytest.mark.parametrize("frozen", [False, True])
def test_disabled_adapters_leave_the_base_as_it_is_trained(frozen):
    model = with_lora(float8(tiny("llama"), "rowwise"))
    if frozen:
        freeze_in_float8(model)
    with model.disable_adapter():
        weights = serving_weights(model, format="compressed-tensors")
    assert len(weights.report.as_trained) == 7
    assert_forward_uses(dict(weights), model, TOKENS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"use_dora": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=str,
)
@on_ranks(4)
def test_adapters_merge_on_shards_as_on_one_device(family, settings):
    model = with_lora(float8(wide(family), "rowwise"), **settings)
    alone = serving_weights(model, format="compressed-tensors")
    expected = dict(alone)
    mesh = ranks.mesh(dp=2, tp=2)
    for experts in expert_modules(model).values():
        parallelize_module(experts, mesh["tp"], Float8ExpertParallel())
    for name, layer in model.named_modules():
        if name.endswith("_proj.base_layer"):  # the second style splits DoRA's norm
            style = Float8ColwiseParallel if "attn" in name else Float8RowwiseParallel
            parallelize_module(layer, mesh["tp"], style())
    fully_shard_float8(model, mesh=mesh["dp"])
    sharded = serving_weights(model, format="compressed-tensors")
    assert_same_bytes(dict(sharded), expected)
    assert sharded.report.adapter_lost == pytest.approx(alone.report.adapter_lost, abs=1e-5)


@on_ranks(2)
def test_an_update_that_would_not_reach_the_sampler_is_refused_on_every_rank(tmp_path):
    model = with_lora(tiny("llama").bfloat16().float())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1e-3
    fully_shard_float8(model, mesh=ranks.mesh())
    with pytest.raises(ValueError, match=r"change away.*disable_adapter"):
        served(model, "bf16")
    with pytest.raises(ValueError, match="change away"):
        export_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["trained", "frozen", "lora"])
@on_ranks(2)
def test_one_byte_a_value_travels_and_one_layer_is_held(kind):
    width, depth = 512, 6
    model = float8(
        nn.Sequential(*(nn.Linear(width, width, False) for _ in range(depth))), "rowwise"
    )
    if kind == "lora":
        model = with_lora(model, target_modules=list(map(str, range(depth))))
    if kind == "frozen":
        freeze_in_float8(model.requires_grad_(False))
    fully_shard_float8(model, mesh=ranks.mesh())
    with Probe() as probe, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The server will multiply")
        for _ in serving_weights(model, format="compressed-tensors"):
            pass
    sent = sum(what.sent(n) for (count, what), n in probe.counts.items() if count == "bytes")
    adapters = sum(4 * p.numel() for name, p in model.named_parameters() if "lora_" in name)
    layer_in_bf16 = 2 * width**2
    assert 0.5 < (sent * dist.get_world_size() - adapters) / (depth * layer_in_bf16) < 0.51
    # PEFT merges one whole layer in float32.
    assert 0.5 < max(probe.peaks) / layer_in_bf16 < (7 if kind == "lora" else 1)


def test_the_lines_of_the_manual():
    model, sent = tiny("llama"), {}
    first, with_adapters, _ = blocks("docs/rl.md")  # tests/servers runs the last, with TRL
    exec(first, names := {"model": model, "send": sent.__setitem__})
    assert_forward_uses(sent, model, TOKENS)
    names["model"] = with_lora(model)
    exec(with_adapters, names)
    assert_same_bytes(dict(names["base"]), sent)
