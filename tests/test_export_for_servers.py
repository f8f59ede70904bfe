"""What vLLM and llama.cpp need of an export. tests/servers/ has them load it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig

from fp8dist import convert_to_float8_training, export_model
from fp8dist.export.rotary import rotates_halves
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.model.hub import byte_tokenizer
from fp8dist.launch.model.unused import to_carry, unplaced
from tests.architectures import load, save_with_draft_layer, stored, tiny
from tests.launch.jobs import TINY, train
from tests.launch.test_models import ONE_STEP
from tests.test_export_fidelity import TOKENS, wide, with_lora

DRAFT = "model.layers.1."


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def test_deepseek_says_how_it_routes_and_declares_only_what_it_holds(tmp_path):
    stale = {"scoring_func": "softmax", "auto_map": {"AutoConfig": "gone.Config"}}
    export_model(tiny("deepseek_v3", **stale), tmp_path)
    config = read(tmp_path)
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    assert (routing | {"num_nextn_predict_layers": 0}).items() <= config.items()
    assert "auto_map" not in config
    assert load(tmp_path).config.num_mtp_layers == 0


@pytest.mark.parametrize("settings", [{"attention_bias": True}, {"q_lora_rank": None}], ids=str)
def test_latent_attention_rotates_neighbours_as_servers_do(tmp_path, settings):
    model = tiny("deepseek_v3", rope_interleave=False, **settings)
    export_model(model, tmp_path, format="float32")
    assert read(tmp_path)["rope_interleave"]
    torch.testing.assert_close(load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_family_that_ignores_rope_interleave_is_not_reordered():
    assert rotates_halves(AutoConfig.for_model("deepseek_v3", rope_interleave=False))
    assert not rotates_halves(AutoConfig.for_model("deepseek_v2", rope_interleave=False))


def test_a_tensor_that_no_config_declares_is_not_carried(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    job = Job(output_dir=tmp_path, model={"name": str(tmp_path)})
    keys = [*stored(tmp_path), "v_head.summary.weight", "model.layers.9.eh_proj.weight"]
    assert to_carry(job, keys) == keys[-1:]


def test_layers_that_servers_join_have_one_precision(tmp_path):
    sizes = {"hidden_size": 128, "q_lora_rank": 128, "moe_intermediate_size": 128}
    model = convert_to_float8_training(
        tiny("deepseek_v3", **sizes),
        config="blockwise",
        module_filter_fn=lambda _, name: not name.endswith("up_proj"),
    )
    report = export_model(model, tmp_path, format="fp8")
    joined = ["model.layers.0.self_attn.q_a_proj", "model.layers.0.mlp.shared_experts.gate_proj"]
    assert report.fused == joined
    assert {stored(tmp_path)[f"{name}.weight"].dtype for name in joined} == {torch.bfloat16}
    assert {*joined} <= {*read(tmp_path)["quantization_config"]["ignored_layers"]}


def test_a_scale_for_each_tensor_is_stored_for_each_row(tmp_path):
    model = convert_to_float8_training(tiny("llama"), config="tensorwise")
    export_model(model, tmp_path, format="compressed-tensors")
    (group,) = read(tmp_path)["quantization_config"]["config_groups"].values()
    scale = stored(tmp_path)["model.layers.0.self_attn.k_proj.weight_scale"]
    assert (group["weights"]["strategy"], scale.shape) == ("channel", (16, 1))
    assert len(scale.unique()) == 1


def sentencepiece_model(tokens):
    """The pieces of a `ModelProto`, each with its score, and then an empty trainer's spec."""
    pieces = (b"\n%c%b\x15\0\0\0\0" % (len(token), token) for token in map(str.encode, tokens))
    return b"".join(b"\n%c%b" % (len(piece), piece) for piece in pieces) + b"\x12\0"


BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.mark.parametrize(
    ("model", "fits"),
    [
        (sentencepiece_model(BYTES), True),
        (sentencepiece_model(BYTES[::-1]), False),
        (sentencepiece_model(BYTES[:99]), False),
        (b"\n\xff", False),
    ],
    ids=["same", "other ids", "shorter", "damaged"],
)
def test_a_sentencepiece_model_goes_along_if_it_has_the_vocabulary(tmp_path, model, fits):
    tokenizer = byte_tokenizer()
    tokenizer.name_or_path = str(tmp_path)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    (tmp_path / "tokenizer.model").write_bytes(model)
    export_model(nn.Linear(2, 2), out := tmp_path / "out", tokenizer=tokenizer)
    assert (out / "tokenizer.model").exists() == fits
    if fits:
        added = read(out, "tokenizer_config.json")["added_tokens_decoder"]["256"]
        assert (added["content"], added["special"]) == ("<turn>", True)
        assert type(tokenizer).from_pretrained(out)("a<turn>").input_ids == [97, 256]


def train_on(base, run, *overrides):
    train(1, TINY, run, f"model={{name: {base}}}", "data.tokenizer=null", *ONE_STEP, *overrides)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    save_with_draft_layer(base := folder / "base")
    stale = ("rotary_emb.inv_freq", "k_scale")
    stale = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in stale}
    tensors = {key: tensor.clone() for key, tensor in stored(base).items()}
    save_file(tensors | stale, base / "model.safetensors")
    byte_tokenizer().save_pretrained(base)
    (base / "tokenizer.model").write_bytes(sentencepiece_model(BYTES))
    train_on(base, folder / "run")
    return folder


@pytest.mark.parametrize(
    ("is_older", "has_source"), [(False, False), (True, True), (True, False)], ids=str
)
def test_what_training_did_not_use_is_carried_over(trained, tmp_path, capsys, is_older, has_source):
    run, out = shutil.copytree(trained / "run", tmp_path / "run"), tmp_path / "out"
    draft = {k: v for k, v in stored(trained / "base").items() if k.startswith(DRAFT)}
    if is_older:
        for path in (*run.glob("model/unused*"), run / "model/tokenizer.model"):
            path.unlink()
    moved = (trained / "base").rename(trained / ("base" if has_source else "gone"))
    try:
        report = export_run(run, out, format="compressed-tensors")
    finally:
        moved.rename(trained / "base")
    is_whole = has_source or not is_older
    exported = {k: v for k, v in stored(out).items() if k.startswith(DRAFT)}
    torch.testing.assert_close(exported, draft if is_whole else {}, rtol=0, atol=0)
    assert {*report.carried} == exported.keys()
    assert read(out)["num_nextn_predict_layers"] == is_whole
    assert (out / "tokenizer.model").exists() == is_whole
    assert ("The export lacks" in capsys.readouterr().err) != is_whole
    ignored = {*read(out)["quantization_config"]["ignore"]}
    assert ({f"{DRAFT}eh_proj", f"{DRAFT}mlp.experts"} <= ignored) == is_whole


def test_a_mask_that_an_old_file_holds_is_not_carried_over():
    job = Job(output_dir="unused", model={"config": {"model_type": "gpt2", "n_layer": 1}})
    assert unplaced(job, ["h.0.attn.bias", "h.0.ln_1.bias", "mtp.fc.weight"]) == ["mtp.fc.weight"]


@pytest.mark.exhaustive
def test_a_float8_export_has_the_vision_tower_that_the_job_did_not_build(tmp_path):
    from transformers import AutoModelForImageTextToText

    (model := tiny("qwen3_5")).save_pretrained(base := tmp_path / "base")
    train_on(base, tmp_path / "run", "data.tokenizer=bytes")
    export_run(tmp_path / "run", tmp_path / "out", format="compressed-tensors")
    served, info = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    towers = (each.model.visual.state_dict() for each in (served, model))
    torch.testing.assert_close(*towers, rtol=0, atol=0)
    load(tmp_path / "out")


def test_a_damaged_copy_of_them_is_refused(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    (run / "model/unused-0.safetensors").write_bytes(b"cut")
    with pytest.raises(JobError, match=r"unused-0\.safetensors is missing or damaged"):
        export_run(run, tmp_path / "out")


@pytest.mark.exhaustive
def test_a_lora_run_reads_them_from_its_base(trained, tmp_path):
    train_on(trained / "base", tmp_path / "run", "lora.rank=2")
    assert not [*tmp_path.glob("run/model/unused*")]
    assert export_run(tmp_path / "run", tmp_path / "out", format="float32").carried


def test_layers_that_the_job_cut_off_do_not_become_a_draft_layer(tmp_path):
    tiny("glm4_moe", num_hidden_layers=2).save_pretrained(base := tmp_path / "base")
    train_on(base, tmp_path / "run", "model.config.num_hidden_layers=1", "data.tokenizer=bytes")
    assert not export_run(tmp_path / "run", tmp_path / "out").carried
    assert read(tmp_path / "out")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_a_merge_that_rounds_the_adapter_away_is_refused(tmp_path, format):
    export_model(wide("llama"), tmp_path / "base", format=format)
    model = with_lora(load(tmp_path / "base"))
    assert export_model(model, tmp_path / "large", format=format).adapter_lost < 0.01
    for name, parameter in model.named_parameters():
        parameter.data *= 0.002 if "lora_B" in name else 1
    with pytest.raises(ValueError, match=r"round \d+% of the adapters' change away.* float32"):
        export_model(model, tmp_path / "small", format=format)
    export_model(model, tmp_path / "small", format="float32")
    assert read(tmp_path / "small")["dtype"] == "float32"
    merged = model.merge_and_unload().state_dict()
    torch.testing.assert_close(stored(tmp_path / "small"), merged, rtol=0, atol=0)


def test_names_cannot_steer_the_terminal(tmp_path):
    report = export_model(nn.ModuleDict({"a\x1b[2J\nb": nn.Linear(2, 2)}), tmp_path)
    assert str(report).endswith(r"(a\x1b[2J\nb)")
