"""LoRA jobs on a base in NVFP4, against jobs without it on a base that is rounded already."""

import contextlib
import functools
import json
import shutil
import warnings
from unittest import mock

import peft
import pytest
import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

from fp8dist import convert_from_float8_training, convert_to_float8_training, freeze_in_float8
from fp8dist.export.fused import first_of_fused
from fp8dist.export.shards import part_of
from fp8dist.kernels.packing import Packing, unpack
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import frozen, lora
from fp8dist.launch.model.stored import for_model, open_checkpoint
from fp8dist.launch.plan.dry_step import peak
from fp8dist.launch.plan.planner import Plan
from fp8dist.launch.run import train
from fp8dist.scaling.spans import spans_of
from tests.architectures import load, stored, tiny
from tests.distributed.test_frozen_nvfp4 import elementwise
from tests.helpers import assert_identical
from tests.launch import jobs
from tests.launch.layouts import assert_same_steps, slow
from tests.launch.test_lora import TOKENS, Runs

NVFP4 = "lora.frozen_format=nvfp4 float8.fuse=false train.steps=2 data.sequence_length=16"
EXPERTS = "lora.targets=[experts,o_proj]"


class Nvfp4Runs(Runs):
    @functools.cache  # noqa: B019
    def rounded(self, family):
        model = convert_to_float8_training(
            load(self.base(family)).requires_grad_(False),
            module_filter_fn=lambda _, name: name != "lm_head",
            experts=True,
            conv1d=True,
        )
        convert_from_float8_training(freeze_in_float8(model, format="nvfp4"))
        model.save_pretrained(folder := self.folders.mktemp("rounded"))
        return folder

    def on(self, base, overrides, family):
        """The steps of a job that keeps the weights of `base` in float32."""
        plain = f"model.name={base} float8.recipe=none lora.frozen_format=float8"
        return self.steps(1, f"{NVFP4} {overrides} {plain}", family)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Nvfp4Runs(tmp_path_factory, num_local_experts=2, intermediate_size=48)


@pytest.mark.parametrize(
    ("ranks", "layout", "job", "family"),
    [
        (2, "parallel.tp=2", "", "llama"),
        slow(1, "float8.recipe=none", "", "llama"),
        slow(3, "train.activation_checkpointing=true", "", "llama"),
        slow(4, "parallel.tp=2 float8.recipe=delayed log.numerics_every=1", "", "llama"),
        slow(4, "parallel.pp=2 parallel.cp=2", "", "llama"),
        slow(2, "train.compile=true", "", "llama"),
        slow(3, "", "", "gpt2"),
        slow(2, "parallel.tp=2", "", "phi3"),
        slow(4, "", EXPERTS, "mixtral"),
        slow(4, "parallel.ep=2", EXPERTS, "gpt_oss"),
        slow(4, "parallel.ep=2 parallel.tp=2", "", "deepseek_v3"),
        slow(2, "parallel.ep=2", EXPERTS, "llama4_text"),
    ],
)
def test_every_layout_trains_on_the_rounded_base(runs, ranks, layout, job, family):
    ours = runs.steps(ranks, f"{NVFP4} {job} {layout}", family)
    assert_same_steps(ours, runs.on(runs.rounded(family), job, family))


@pytest.mark.parametrize(
    ("job", "family"), [("", "llama"), slow("", "gpt2"), slow(EXPERTS, "mixtral")]
)
def test_the_merged_model_is_the_one_that_trained(runs, job, family, tmp_path):
    run = runs.run(2, f"{NVFP4} {job} parallel.tp={1 + (family == 'llama')}", family)
    export_run(run, tmp_path / "merged", format="float32")
    assert "base in NVFP4" in str(export_run(run, tmp_path / "adapter", format="adapter"))
    before = load(runs.rounded(family))(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(load(runs.rounded(family)), tmp_path / "adapter")
    assert (adapted(TOKENS).logits - before).abs().max() > 0.1
    ours = load(tmp_path / "merged").state_dict()
    assert_identical(ours, adapted.merge_and_unload().state_dict())


@pytest.mark.exhaustive
def test_a_run_is_exported_in_nvfp4_and_is_the_base_of_another(runs, tmp_path):
    export_run(runs.run(1, "lora.rank=null"), tmp_path / "base", format="nvfp4")
    export_run(runs.run(1, "lora.rank=null"), tmp_path / "exact", format="float32")
    exact = runs.on(tmp_path / "exact", "", "llama")
    ours = runs.steps(1, f"{NVFP4} model.name={tmp_path}/base")
    assert_same_steps(ours, runs.on(tmp_path / "base", "", "llama"))
    assert ours[0]["loss"] == pytest.approx(exact[0]["loss"], rel=0.01)


@pytest.mark.exhaustive
def test_a_resume_is_exact_and_keeps_the_format(runs, tmp_path):
    jobs.train(2, jobs.TINY, tmp_path, *runs.arguments(f"{NVFP4} train.steps=1"))
    other = runs.arguments(f"{NVFP4} lora.frozen_format=float8")
    assert "lora.frozen_format" in jobs.refusal(2, jobs.TINY, tmp_path, *other)
    resumed = jobs.train(2, jobs.TINY, tmp_path, *runs.arguments(NVFP4))
    assert jobs.trajectory(resumed)[1] == jobs.trajectory(runs.steps(2, NVFP4))[1]


@pytest.mark.exhaustive
def test_a_second_phase_keeps_the_adapters_or_merges_them_into_wider_weights(runs, tmp_path):
    first = runs.run(2, NVFP4)
    job, loss = (
        f"{NVFP4} train.start_from={first} train.steps=1",
        jobs.metrics(first)[-1]["val_loss"],
    )
    for name, change in {"same": "", "whole": "lora.rank=null float8.recipe=none"}.items():
        (step,) = jobs.train(1, jobs.TINY, tmp_path / name, *runs.arguments(f"{job} {change}"))
        assert step["initial_val_loss"] == pytest.approx(loss, rel=1e-5)
    other = runs.arguments(f"{job} lora.rank=8")
    assert "rounding to NVFP4 again" in jobs.refusal(1, jobs.TINY, tmp_path / "other", *other)


@pytest.mark.parametrize(
    ("change", "warns"),
    [("lora.frozen_format=float8", True), slow("float8.skip=[]", True), slow("", False)],
)
def test_adapters_that_go_on_to_another_rounding_of_their_base_warn(runs, change, warns, tmp_path):
    first = runs.run(2, f"{NVFP4}  parallel.tp=2", "llama")  # which is cached
    job = runs.arguments(f"{NVFP4} train.start_from={first} train.steps=1 {change}")
    outcome = jobs.launch(1, jobs.TINY, tmp_path, *job)
    assert outcome.code == 0, outcome.output
    assert ("another base than they learned on" in outcome.output) == warns


def quantize_folder(base, folder, *, by="compressed-tensors", shares_scales=True):
    """Writes `base` in NVFP4, by compressed-tensors' own code. Returns what each layer holds."""
    shutil.copytree(base, folder)
    tensors, scheme, held = stored(base), preset_name_to_scheme("NVFP4A16", ["Linear"]), {}
    layers = [key[:-7] for key in tensors if key.endswith(("proj.weight", "w1.weight"))]
    layers += [key[:-7] for key in tensors if key.endswith(("w2.weight", "w3.weight"))]
    weights = {layer: tensors.pop(f"{layer}.weight") for layer in layers}
    for layer, weight in weights.items():
        fused = [other for other in layers if first_of_fused(other) == first_of_fused(layer)]
        top = max(weights[other].abs().max() for other in (fused if shares_scales else [layer]))
        # Another scale than a cast of ours would take.
        outer, groups = generate_gparam(-top, top) / 1.3, weight.unflatten(1, (-1, 16))
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, outer)
        state = {"weight": weight, "weight_scale": scale, "weight_global_scale": outer}
        held[layer] = state = NVFP4PackedCompressor.compress(state, scheme)
        if by == "modelopt":
            state = {"weight": state["weight_packed"], "weight_scale": state["weight_scale"]}
            state |= {"weight_scale_2": 1 / outer[0], "input_scale": torch.ones(())}
        tensors |= {f"{layer}.{key}": tensor for key, tensor in state.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": by, "quant_algo": "NVFP4"}
    if by == "compressed-tensors":
        config["quantization_config"] = {"quant_method": by, "format": "nvfp4-pack-quantized"}
    (folder / "config.json").write_text(json.dumps(config))
    return held


def as_elements(state):
    codes = unpack(state["weight_packed"], Packing(1)).view(torch.uint8)
    outer = state["weight_global_scale"].reciprocal().expand(codes.shape)
    return [codes, state["weight_scale"].float().repeat_interleave(16, 1), outer]


@contextlib.contextmanager
def _expecting_bytes(expected):
    """Checks the loaded weights before the first step."""
    run_steps = train.run_steps

    def check(run, metrics):
        with lora.set_aside(run.model):
            for key, parts in expected.items():
                spans = spans_of(weight := run.model.get_parameter(key))
                assert_identical(elementwise(weight), [part_of(part, spans) for part in parts])
        return run_steps(run, metrics)

    with mock.patch.object(train, "run_steps", side_effect=check) as checked:
        yield
    checked.assert_called_once()


@pytest.mark.parametrize(
    ("by", "ranks", "layout", "family"),
    [
        ("compressed-tensors", 2, "parallel.tp=2", "llama"),
        slow("modelopt", 3, "", "llama"),
        slow("compressed-tensors", 4, "", "mixtral"),
        slow("modelopt", 4, "parallel.ep=2", "mixtral"),
    ],
)
def test_an_nvfp4_checkpoint_keeps_its_own_bytes(runs, by, ranks, layout, family, tmp_path):
    held = quantize_folder(runs.base(family), tmp_path / "base", by=by)
    expected = {f"{k}.weight": as_elements(state) for k, state in held.items() if "proj" in k}
    for stack, kinds in {"gate_up_proj": "13", "down_proj": "2"}.items():
        if family == "mixtral":
            name = "model.layers.1.block_sparse_moe.experts.{}.w{}".format
            each = [[as_elements(held[name(e, kind)]) for kind in kinds] for e in range(2)]
            experts = [map(torch.cat, zip(*matrices, strict=True)) for matrices in each]
            parts = [*map(torch.stack, zip(*experts, strict=True))]
            expected[f"model.layers.1.mlp.experts.{stack}"] = parts
    job = f"{NVFP4} {layout} model.name={tmp_path}/base train.steps=1 lora.targets=q_proj"
    during = functools.partial(_expecting_bytes, expected)
    jobs.train(ranks, jobs.TINY, tmp_path / "run", *runs.arguments(job, family), during=during)
    export_run(tmp_path / "run", tmp_path / "merged", format="float32")
    merged, scheme = stored(tmp_path / "merged"), preset_name_to_scheme("NVFP4A16", ["Linear"])
    for layer in (layer for layer in held if "q_proj" not in layer):
        theirs = NVFP4PackedCompressor.decompress(held[layer], scheme)["weight"]  # in bf16
        torch.testing.assert_close(merged[f"{layer}.weight"], theirs.float(), rtol=2**-7, atol=0)


def test_experts_with_two_global_scales_are_rounded_again_with_a_warning(runs, tmp_path):
    quantize_folder(runs.base("mixtral"), tmp_path / "base", shares_scales=False)
    job = load_job(jobs.TINY, runs.arguments(f"{NVFP4} model.name={tmp_path}/base", "mixtral"))
    model = tiny("mixtral", num_hidden_layers=2, **runs.settings).requires_grad_(False)
    files = for_model(job, model, open_checkpoint(job))
    freeze_in_float8(convert_to_float8_training(model, experts=True), format="nvfp4")
    first, second = (f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj"))
    with pytest.warns(UserWarning, match="rounded a second time"):
        values = frozen.as_trained(model.get_parameter(first), files[first])
    assert_identical(values, model.get_parameter(first).copy_(files[first].whole()) * 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        values = frozen.as_trained(model.get_parameter(second), files[second])
    assert_identical(values, files[second].whole())


def test_refusals(runs, tmp_path):
    with pytest.raises(JobError, match=r"lora\.frozen_format: .* Remove one of them"):
        load_job(jobs.TINY, runs.arguments(f"{NVFP4} lora.freeze_in_float8=false"))
    quantize_folder(runs.base(), tmp_path / "base", by="modelopt")
    job = load_job(jobs.TINY, runs.arguments(f"model.name={tmp_path}/base"))
    tensors, layer = stored(tmp_path / "base"), "model.layers.0.mlp.up_proj"
    for change, message in [
        ({f"{layer}.pre_quant_scale": torch.ones(32)}, "as in AWQ"),
        ({f"{layer}.weight_scale": tensors[f"{layer}.weight_scale"][1:]}, "every 16 values"),
        ({"other.weight_scale_2": torch.ones(())}, "but lack 'other.weight'"),
    ]:
        save_file(tensors | change, tmp_path / "base" / "model.safetensors")
        with pytest.raises(JobError, match=message):
            open_checkpoint(job)


@pytest.mark.exhaustive
def test_llama_70b_is_planned_to_fit_one_device():
    overrides = ["lora.rank=16", "lora.frozen_format=nvfp4", "parallel.tp=1"]
    overrides += ["train.micro_batch_size=1", "train.activation_checkpointing=true"]
    assert peak(Plan(load_job("llama3_70b", overrides), 1, 1).figures) < 0.9 * 80e9
