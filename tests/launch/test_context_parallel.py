"""A job whose sequences are split between ranks computes what one rank does."""

import pytest

from tests.launch.jobs import ROOT
from tests.launch.layouts import SPLITTABLE, slow


@pytest.mark.parametrize(
    "family", [f if f in ("qwen2", "gpt_oss") else slow(f) for f in SPLITTABLE]
)
def test_each_family_with_packed_documents_and_its_windows(layouts, family):
    assert f"`{family}`" in (ROOT / "docs" / "layouts.md").read_text()
    layouts.check(2, "parallel.cp=2", family=family)


@pytest.mark.parametrize("family", [f if f == "opt" else slow(f) for f in SPLITTABLE])
def test_each_family_without_documents_whose_positions_a_batch_would_give(layouts, family):
    layouts.check(2, "parallel.cp=2", "data.packing=stream train.steps=1", family)


@pytest.mark.parametrize(
    ("ranks", "layout", "overrides"),
    [
        (2, "parallel.cp=2", "float8.recipe=tensorwise data.packing=stream"),
        slow(4, "parallel.cp=4", ""),  # more ranks than key-value heads
        slow(4, "parallel.cp=2 parallel.tp=2", "float8.recipe=delayed"),
        slow(4, "parallel.cp=2 train.activation_checkpointing=true", "float8.recipe=rowwise"),
        slow(2, "parallel.cp=2 train.compile=true", ""),
        slow(2, "parallel.cp=2", "float8.recipe=tensorwise float8.fuse=true float8.skip=[]"),
        slow(2, "parallel.cp=2", "float8.recipe=delayed float8.fuse=true"),
        slow(8, "parallel.cp=2 parallel.tp=2 parallel.dp_replicate=2", ""),
    ],
)
def test_with_the_other_axes_and_float8(layouts, ranks, layout, overrides):
    layouts.check(ranks, layout, overrides)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_with_tensor_parallelism_too(layouts, family):
    layouts.check(4, "parallel.cp=2 parallel.tp=2", family=family)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "recipe"), [("parallel.ep=2", ""), ("", "float8.recipe=tensorwise")]
)
def test_with_experts_and_their_balancing_loss(layouts, layout, recipe):
    job = f"model.config.router_aux_loss_coef=0.5 model.config.num_local_experts=4 {recipe}"
    layouts.check(2, f"parallel.cp=2 {layout}", job, "mixtral")


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        (
            "qwen3_5_text",
            "",
            "cannot split a Qwen3_5ForCausalLM: its tokens meet outside attention",
        ),
        (
            "llama",
            "model.config.num_attention_heads=1 model.config.num_key_value_heads=1",
            "1 head",
        ),
        ("llama", "model.config.attn_implementation=eager", "own attention, not eager"),
        ("llama", 'model.config.rope_parameters={"rope_type":"dynamic","factor":2.0}', "'dynamic'"),
    ],
)
def test_attention_that_cannot_be_split_is_refused(layouts, family, overrides, message):
    assert message in layouts.refusal(2, f"parallel.cp=2 {overrides}", family)
