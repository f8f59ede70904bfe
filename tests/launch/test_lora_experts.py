"""Adapters on stacked experts, against one rank and against PEFT's own."""

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp

from fp8dist import conversion_report
from fp8dist.compat.compiler import BEFORE_2_13
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import lora, lora_experts
from fp8dist.launch.model.build import build_model, constructor
from fp8dist.launch.plan.planner import Plan
from fp8dist.layers import low_rank
from fp8dist.layers.routing import Order, find_route
from fp8dist.weights.frozen import frozen_shard
from tests.architectures import load, stored, tiny
from tests.kernels import interpreter
from tests.launch import jobs
from tests.launch.layouts import assert_same_steps, slow
from tests.launch.test_lora import TOKENS, Runs

EXPERTS = "lora.targets=[experts,o_proj] train.steps=2 data.sequence_length=16"
EXACT = f"{EXPERTS} float8.recipe=none"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory, num_local_experts=4)


@pytest.mark.parametrize(
    ("ranks", "layout", "family"),
    [
        (2, "parallel.ep=2", "qwen3_moe"),
        slow(2, "", "qwen3_moe"),
        slow(3, "", "qwen3_moe"),
        slow(4, "parallel.ep=2 train.activation_checkpointing=true", "qwen3_moe"),
        slow(2, "parallel.tp=2", "qwen3_moe"),
        slow(2, "parallel.tp=2 parallel.ep=2", "gpt_oss"),
        slow(2, "parallel.cp=2 parallel.ep=2", "deepseek_v3"),
        slow(4, "parallel.pp=2 parallel.ep=2", "mixtral"),
        slow(2, "parallel.ep=2", "llama4_text"),
        slow(1, "train.compile=true", "qwen3_moe"),
    ],
)
def test_every_layout_trains_the_adapters_of_one_rank(runs, ranks, layout, family):
    assert_same_steps(runs.steps(ranks, f"{EXACT} {layout}", family), runs.steps(1, EXACT, family))


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        ("rowwise", "qwen3_moe"),
        slow("blockwise", "gpt_oss"),
        slow("mxfp8", "qwen3_moe"),
        slow("tensorwise", "qwen3_moe"),
        slow("delayed", "mixtral"),
    ],
)
def test_frozen_float8_stacks_under_ep(runs, recipe, family):
    job = f"{EXPERTS} float8.recipe={recipe}"
    ours = runs.steps(2, f"{job} parallel.ep=2", family)
    master = runs.steps(2, f"{job} parallel.ep=2 lora.freeze_in_float8=false", family)
    assert jobs.trajectory(ours) == jobs.trajectory(master)
    if "tensorwise" not in recipe and "delayed" not in recipe:  # whose scales span a micro-batch
        assert_same_steps(ours[:1], runs.steps(1, job, family)[:1])


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", *map(slow, ["mixtral", "gpt_oss", "deepseek_v3", "llama4_text", "granitemoe"])],
)
def test_peft_loads_the_adapter_and_agrees_with_the_merged_model(runs, family, tmp_path):
    run = runs.run(1, EXACT, family)
    for format in ("float32", "adapter"):
        export_run(run, tmp_path / format, format=format)
    base, merged = load(runs.base(family)), load(tmp_path / "float32")
    stacks = [key for key in base.state_dict() if key.endswith("experts.down_proj")]
    assert stacks
    assert not any(torch.equal(base.state_dict()[k], merged.state_dict()[k]) for k in stacks)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", slow("gpt_oss"), slow("llama4_text")])
def test_outputs_and_gradients_are_those_of_pefts_wrappers(runs, family):
    job = load_job(jobs.TINY, [*runs.arguments(f"{EXACT} lora.targets=experts", family)])
    ours, plain = build_model(job, constructor(job)).to_empty(device="cpu"), load(runs.base(family))
    ours.load_state_dict(plain.state_dict(), strict=False)
    ours.model.rotary_emb = plain.model.rotary_emb
    factors = lora.factors(ours)
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=[], target_parameters=[*factors], init_lora_weights=False
    )
    theirs = peft.get_peft_model(plain, config)

    def converted(part):
        for name, wrapper in plain.named_modules():
            if hasattr(wrapper, "lora_A"):
                name = name.removesuffix(".base_layer")
                pair = (part(m["default"].weight) for m in (wrapper.lora_A, wrapper.lora_B))
                values = lora_experts.from_peft(wrapper, *pair, ours.get_submodule(name))
                yield from zip(factors[f"{name}.{wrapper.parameter_name}"], values, strict=True)

    for parameter, value in converted(torch.detach):
        parameter.data.copy_(value)
    losses = [model(TOKENS, labels=TOKENS).loss for model in (ours, theirs)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for parameter, grad in converted(lambda weight: weight.grad):
        torch.testing.assert_close(parameter.grad, grad, rtol=1e-3, atol=1e-5)


def test_only_their_name_adapts_experts_and_the_stacks_stay_frozen(runs):
    def built(targets):
        job = load_job(jobs.TINY, [*runs.arguments(f"lora.targets={targets}", "llama4_text")])
        return build_model(job, constructor(job))

    for targets in ("null", "[feed_forward,down_proj,'*expert*','*']"):
        assert not lora_experts.factors(built(targets))
    model = built("layers.1.feed_forward.experts")
    assert [*lora.factors(model)] == [
        f"model.layers.1.feed_forward.experts.{stack}" for stack in ("gate_up_proj", "down_proj")
    ]
    assert all("_lora_" in key for key, p in model.named_parameters() if p.requires_grad)
    assert frozen_shard(model.model.layers[1].feed_forward.experts.down_proj) is not None
    noted = [layer.name for layer in conversion_report(model).layers if "sent" in str(layer.notes)]
    assert noted == ["model.layers.1.feed_forward.experts"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["name=adamw", "name=muon", "state_dtype=float8"])
def test_a_run_resumes_under_another_layout(runs, tmp_path, optimizer):
    job = f"{EXACT} optimizer.{optimizer} optimizer.decay=constant"
    arguments = runs.arguments(job, "qwen3_moe")
    jobs.train(2, jobs.TINY, tmp_path, *arguments, "train.steps=1", "parallel.ep=2")
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert all(
        "lora_" in key for key in dcp.FileSystemReader(saved).read_metadata().state_dict_metadata
    )
    resumed = jobs.train(1, jobs.TINY, tmp_path, *arguments)
    rel = 1e-2 if "muon" in optimizer else 1e-4  # which orthogonalises in bf16
    assert_same_steps(resumed[1:], runs.steps(1, job, "qwen3_moe")[1:], rel)


@pytest.mark.exhaustive
def test_a_float8_export_is_merged_too(runs, tmp_path):
    run = runs.run(1, f"{EXPERTS} lora.targets=experts optimizer.lr=0.1", "qwen3_moe")
    for format in ("float32", "compressed-tensors", "adapter"):
        export_run(run, tmp_path / format, format=format)
    key, tensors = (
        "model.layers.0.mlp.experts.1.up_proj.weight",
        stored(tmp_path / "compressed-tensors"),
    )
    values = tensors[key].float() * tensors[f"{key}_scale"]
    torch.testing.assert_close(values, stored(tmp_path / "float32")[key], rtol=0.07, atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(load(runs.base("qwen3_moe")), tmp_path / "adapter")
    torch.testing.assert_close(
        adapted.merge_and_unload().state_dict(), load(tmp_path / "float32").state_dict()
    )


@pytest.mark.exhaustive
def test_a_plan_counts_the_adapters():
    overrides = [
        "lora.rank=16",
        "lora.targets=[experts,self_attn]",
        "model.config.num_hidden_layers=2",
    ]
    plan = Plan(load_job("qwen3_30b_a3b", overrides), 8, 8)
    assert len(lora_experts.factors(plan.model)) == 4
    assert plan.figures


@pytest.mark.exhaustive
@pytest.mark.skipif(BEFORE_2_13, reason="a job refuses zero_bubble on this PyTorch")
def test_a_backward_that_is_split_for_zero_bubble(layouts, tmp_path):
    tiny("qwen3_moe", num_hidden_layers=4, num_local_experts=4).save_pretrained(tmp_path / "base")
    job = [f"model={{name: {tmp_path}/base}}", "data.tokenizer=bytes", "lora.rank=2"]
    job += ["lora.targets=[experts,q_proj]"]
    layout = ["parallel.pp=2", "parallel.ep=2", "parallel.schedule=zero_bubble"]
    ours = jobs.train(4, layouts.job(), tmp_path / "split", *job, *layout)
    assert_same_steps(ours, jobs.train(1, layouts.job(), tmp_path / "whole", *job))


@pytest.mark.exhaustive
def test_beside_the_adapters_of_a_shared_expert(runs, tmp_path):
    """PEFT reads `down_proj` in an old adapter's targets as that of the stacks."""
    run = runs.run(1, f"{EXACT} lora.targets=[experts,mlp,self_attn]", "deepseek_v3")
    for format in ("float32", "adapter"):
        export_run(run, tmp_path / format, format=format)
    adapted = peft.PeftModel.from_pretrained(load(runs.base("deepseek_v3")), tmp_path / "adapter")
    expected = load(tmp_path / "float32")(TOKENS).logits
    torch.testing.assert_close(adapted(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [3, 16])
def test_the_triton_matmul_takes_a_narrow_rank(rank):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    interpreter.run(_compare_with_einsum, rank=rank)


def _compare_with_einsum(rank):
    choices = torch.randint(2, (40, 1)) * 2  # the second of three experts stays empty
    route = find_route(choices, 3, None)
    inputs = [torch.randn(s, requires_grad=True) for s in ((40, 32), (3, rank, 32), (3, 48, rank))]
    x, a, b = inputs
    rows = low_rank.moved(x, route, Order.TOKENS, Order.GROUPS)
    ours = low_rank.product(rows, a, b, 0.5, route.groups)
    ours = low_rank.moved(ours, route, Order.GROUPS, Order.TOKENS)
    expected = 0.5 * torch.einsum("ti,tri,tor->to", x, a[choices[:, 0]], b[choices[:, 0]])
    grad = torch.randn_like(expected)
    results = ((y, *torch.autograd.grad(y, inputs, grad)) for y in (ours, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_dropout_is_refused(runs, tmp_path):
    arguments = runs.arguments(f"{EXPERTS} lora.dropout=0.1", "qwen3_moe")
    assert "PEFT has none for experts" in jobs.refusal(1, jobs.TINY, tmp_path, *arguments)
