"""Exported folders, against training's own bytes and against transformers' loader."""

import copy
import json
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import convert_to_float8_training, export_model, strip_float8_state
from fp8dist.export.folder import export_tensors
from fp8dist.launch import cli
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from fp8dist.launch.plan.probe import Probe
from fp8dist.parallel_styles import fully_shard_float8
from fp8dist.parallel_styles.plans import transformers_plan
from tests import ranks
from tests.distributed.test_plans import toy
from tests.launch import jobs
from tests.ranks import on_ranks

# The MLP's 192 rows end inside a block, and are the size that transformers silently misreads.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64, "vocab_size": 256}
EXPORTS = [
    ("rowwise", "bf16"),
    ("rowwise", "compressed-tensors"),
    ("delayed", "compressed-tensors"),
    ("blockwise", "fp8"),
    ("mxfp8", "fp8"),
    ("mixed", "compressed-tensors"),
    (None, "compressed-tensors"),
]

LOADER = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
results = {}
for folder in sys.argv[2:]:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    tokens = AutoTokenizer.from_pretrained(folder)("Héllo, world", return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(tokens).logits
    weights = {k: v.float() for k, v in model.state_dict().items() if k.endswith("weight")}
    results[folder] = tokens, logits, weights
assert "fp8dist" not in sys.modules
torch.save(results, sys.argv[1])
"""


def llama(recipe, **settings):
    model = toy("llama", recipe, **SIZES, **settings)
    for parameter in model.parameters():
        if parameter.ndim == 2:  # so that a scale in the wrong place shows
            parameter.data *= torch.logspace(-1, 0.5, len(parameter))[:, None]
    return model


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    overrides = ["train.steps=2", "checkpoint.every=1", "validation.every=0", "parallel.tp=2"]
    overrides += ["data.sequence_length=16", "float8.recipe=blockwise"]
    jobs.train(4, jobs.TINY, folder, *overrides)
    return folder


def from_checkpoint(run, step):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(run / "model"))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": model.state_dict()}, checkpoint_id=run / f"checkpoints/step-{step:08d}")
    return convert_to_float8_training(
        model, config="blockwise", module_filter_fn=lambda _, name: name != "lm_head"
    )


@pytest.fixture(scope="module")
def exports(tmp_path_factory, run):
    """Each export's model, report and folder, and what transformers made of the folder."""
    from fp8dist.launch.model.hub import byte_tokenizer

    torch.manual_seed(0)
    root, made = tmp_path_factory.mktemp("exports"), {}
    (root / "mixed.yaml").write_text("extends: rowwise\nlayers:\n  '*.mlp': tensorwise\n")
    for index, (recipe, format) in enumerate(EXPORTS):
        config = root / "mixed.yaml" if recipe == "mixed" else recipe
        model, out = llama(config, tie_word_embeddings=index % 2 == 0), root / str(index)
        options = {"format": format, "tokenizer": byte_tokenizer(), "shard_bytes": 200_000}
        made[recipe, format] = model, export_model(model, out, **options), out
    report = export_run(run, root / "run", format="fp8")
    made["run", "fp8"] = from_checkpoint(run, 2), report, root / "run"
    folders = [out for _, _, out in made.values()]
    subprocess.run([sys.executable, "-c", LOADER, root / "loaded", *folders], check=True, cwd=root)
    loaded = torch.load(root / "loaded")
    return {key: (*value, *loaded[str(value[2])]) for key, value in made.items()}


@pytest.mark.parametrize("key", [*EXPORTS, ("run", "fp8")], ids=str)
def test_transformers_alone_gives_the_models_logits(exports, key):
    model, report, _, tokens, logits, weights = exports[key]
    assert tokens.tolist() == [list("Héllo, world".encode())]
    for name, weight in model.named_parameters():
        is_float8 = name.removesuffix(".weight") in report.as_trained + report.cast_afresh
        if is_float8:  # half of the last place of e4m3 is 2**-4
            assert 0.01 < distance(weights[name], weight) < 2**-4, name
        else:
            assert torch.equal(weights[name], weight.bfloat16().float()), name
    plain = type(model)(model.config)
    if key[1] == "compressed-tensors":
        # Its loader casts the activations too. That should cost about what it costs in training.
        plain.load_state_dict(strip_float8_state(model.state_dict()))
        exact, wanted = plain(tokens).logits, lambda _, name: name != "lm_head"
        trained = convert_to_float8_training(plain, config="rowwise", module_filter_fn=wanted)
        assert distance(logits, exact) < 1.5 * distance(trained(tokens).logits, exact)
    else:
        plain.load_state_dict(weights)
        torch.testing.assert_close(logits, plain(tokens).logits)


@pytest.mark.parametrize(
    ("key", "count"),
    [(EXPORTS[1], 14), (EXPORTS[2], 14), (EXPORTS[3], 8), (EXPORTS[5], 14), (("run", "fp8"), 14)],
    ids=str,
)
def test_the_bytes_and_scales_are_those_of_training(exports, key, count):
    model, report, folder, _, _, weights = exports[key]
    files = stored(folder)
    assert len(report.as_trained) == count
    for name in report.as_trained:
        layer = model.get_submodule(name)
        with torch.no_grad():  # the identity casts exactly, and shows the weight that is used
            used = copy.deepcopy(layer)(torch.eye(layer.in_features)).T
        assert files[f"{name}.weight"].dtype == torch.float8_e4m3fn
        torch.testing.assert_close(weights[f"{name}.weight"], used, rtol=1e-6, atol=0)


def test_ragged_layers_stay_out_of_the_block_format(exports):
    _, report, folder, *_ = exports["blockwise", "fp8"]
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert len(report.ragged) == 6
    assert {stored(folder)[f"{name}.weight"].dtype for name in report.ragged} == {torch.bfloat16}
    assert (
        config["ignored_layers"] == config["modules_to_not_convert"] == [*report.ragged, "lm_head"]
    )
    assert "6 left in bf16" in str(report)
    assert "8 in float8, cast afresh" in str(exports["mxfp8", "fp8"][1])


@on_ranks(4)
def test_a_sharded_model_gives_the_files_of_one_device(tmp_path):
    model = llama("delayed", tie_word_embeddings=True)
    mesh, alone = ranks.mesh(dp=2, tp=2), tmp_path / f"alone{dist.get_rank()}"
    export_model(model, alone, format="compressed-tensors")
    parallelize_module(model, mesh["tp"], transformers_plan(model))
    fully_shard_float8(model, mesh=mesh["dp"])
    with torch.no_grad():
        model(torch.zeros(1, 4, dtype=torch.long), use_cache=False)  # leaves the root gathered
    export_model(model, tmp_path / "sharded", format="compressed-tensors")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "sharded" / name).read_bytes() == (alone / name).read_bytes()
    with pytest.raises(ValueError, match="already exists"):  # on every rank, with no hang
        export_model(model, tmp_path / "sharded")


def test_memory_stays_near_one_shard(tmp_path):
    with torch.device("meta"):
        model = toy("llama", "rowwise", **SIZES, num_hidden_layers=12)
    shapes = model.state_dict()

    def read(key):
        return torch.ones_like(shapes[key], device="cpu", dtype=torch.bfloat16)

    with Probe() as probe:
        export_tensors(model, read, tmp_path / "out", "bf16", None, shard_bytes=400_000)
    sizes = [tensor.nbytes for tensor in stored(tmp_path / "out").values()]
    assert sum(sizes) > 10 * 400_000
    # Beside a shard lie the next tensor, and 2.5 times another while it is checked for NaN.
    assert 300_000 < max(probe.peaks) <= 400_000 + 3.5 * max(sizes)


def test_a_failed_export_leaves_nothing(tmp_path):
    model = llama("rowwise")
    with pytest.raises(ValueError, match="Did you mean 'compressed-tensors'"):
        export_model(model, tmp_path / "out", format="compressed_tensor")
    with (
        mock.patch.object(safetensors.torch, "save_file", side_effect=OSError(28, "No space")),
        pytest.raises(OSError, match="No space"),
    ):
        export_model(model, tmp_path / "out")
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight_scale holds NaN or inf"):
        export_model(model, tmp_path / "out", format="compressed-tensors")
    assert not list(tmp_path.iterdir())


def test_the_command_takes_a_checkpoint_and_overwrites_nothing(run, tmp_path):
    words = ["export", str(run / "checkpoints/step-00000001"), "--out", str(tmp_path)]
    cli.app(words, standalone_mode=False)
    expected = {
        key: value.bfloat16() for key, value in from_checkpoint(run, 1).state_dict().items()
    }
    torch.testing.assert_close(stored(tmp_path), expected, rtol=0, atol=0)
    before = jobs.snapshot(tmp_path)
    with pytest.raises(JobError, match="already exists and is not empty"):
        cli.app([*words, "--format", "fp8"], standalone_mode=False)
    assert jobs.snapshot(tmp_path) == before


def test_a_users_own_model_is_exported_from_the_last_whole_checkpoint(tmp_path, capsys):
    jobs.train(1, jobs.TOY, tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000008/.metadata").write_bytes(b"")
    report = export_run(tmp_path / "run", tmp_path / "out", format="compressed-tensors")
    assert "step-00000008 is damaged" in (said := capsys.readouterr().err)
    assert "step-00000006 to" in said
    assert (len(report.as_trained), report.high_precision) == (4, ["head"])
