"""The four kinds of model, and how their weights reach the ranks."""

import contextlib
import json
import math
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from fp8dist.launch.data import corpus
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model import weights
from tests.architectures import GEMMA4
from tests.distributed.test_plans import toy
from tests.launch import jobs
from tests.launch.jobs import ROOT, TINY, TOY, refusal, train

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_STEP = ("train.steps=1", "train.global_batch_size=4", "data.sequence_length=9")
ONE_STEP += ("validation.every=0", "float8.recipe=none")


@pytest.fixture
def job(tmp_path):
    """A job for the model in the folder beside it."""
    path = tmp_path / "job.yaml"
    path.write_text("output_dir: run\nmodel:\n  name: saved\ndata:\n  tokenizer: bytes\n")
    return path


def first_loss(model, path, *overrides, tokenizer=None):
    """What transformers itself makes of the job's first batch."""
    job = load_job(path, overrides)
    data = Batches(job, corpus.prepare(job, tokenizer), jobs.fake_mesh())
    (batch,) = data.training(1)
    tokens = torch.cat([batch.inputs[:, :1], batch.targets], dim=1)
    return model.eval()(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize(("kind", "tied"), [("qwen2", False), ("gemma3_text", True)])
def test_a_folder_loads_shard_by_shard(job, tmp_path, kind, tied):
    model = toy(kind, vocab_size=259, tie_word_embeddings=tied, initializer_range=0.2)
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    (record,) = train(4, job, tmp_path / "run", *ONE_STEP, "parallel.tp=2")
    expected = first_loss(model, job, *ONE_STEP, f"output_dir={tmp_path}/run")
    assert record["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def saved(tmp_path):
    toy("llama", vocab_size=256).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def edit_weights(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file(change({k: v.clone() for k, v in tensors.items()}), folder / "model.safetensors")

    return edit


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def test_weights_without_the_base_models_prefix(job, saved, tmp_path):
    before = train(1, job, tmp_path / "a", *ONE_STEP)
    edit_weights(lambda old: {k.removeprefix("model."): v for k, v in old.items()})(saved)
    assert jobs.losses(train(1, job, tmp_path / "b", *ONE_STEP)) == jobs.losses(before)
    scratch = train(1, job, tmp_path / "c", *ONE_STEP, "model.pretrained=false")
    assert jobs.losses(scratch) != jobs.losses(before)


@pytest.mark.parametrize(
    ("edit", "override", "message"),
    [
        (edit_weights(lambda old: dict([*old.items()][1:])), "", "its weights lack lm_head.weight"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "", "Pickled"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "", "safetensors is damaged"),
        (lambda f: (f / "config.json").write_text("{"), "", "job.yaml:3: model.name: "),
        (edit_config(quantization_config={"quant_method": "gptq"}), "", "is quantized (gptq)"),
        (edit_config(tie_word_embeddings=True), "", "the files hold different values"),
        (edit_config(), "model.config.vocab_size=240", "[256, 32] in the files but [240, 32]"),
        (edit_config(), "data.tokenizer=null", "model.name: "),
    ],
    ids=["missing", "pickled", "damaged", "config", "quantized", "tie", "size", "tokenizer"],
)
def test_a_folder_that_cannot_be_trained(job, saved, tmp_path, edit, override, message):
    edit(saved)
    assert message in refusal(2, job, tmp_path / "run", *ONE_STEP, *override.split())


@pytest.mark.parametrize(
    ("job", "override", "message"),
    [
        (TINY, "model.config.num_hidden_layer=1", "Did you mean 'num_hidden_layers'"),
        (TINY, "model.config.model_type=lama", "Did you mean 'llama'"),
        (TINY, "model.config.hidden_size=wide", "hidden_size"),
        (TINY, "model.config.vocab_size=100", "the model's vocabulary has 100"),
        (TINY, "data.sequence_length=4096", "exceeds the model's 2048 positions"),
        (TINY, "parallel.tp=2 model.config.num_key_value_heads=1", "num_key_value_heads of 1"),
        (TOY, "float8.recipe=rowise", "Did you mean 'rowwise'"),
        (TOY, "float8.skip=lm_head", "'lm_head' matches no linear layer"),
        (TOY, "float8.skip=*", "no layer"),
        (TOY, "model.config.widht=3", "unexpected keyword argument 'widht'"),
        (TOY, "model.factory=tests.launch.toy:toy", "Did you mean 'Toy'"),
        (TOY, "model.factory=no_such_module:f", "cannot import no_such_module"),
        (TOY, "parallel.tp=2 model.plan=null", "A job takes its own plan in model.plan"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_a_model_that_cannot_be_built(job, tmp_path, override, message):
    assert message in refusal(2, job, tmp_path, *override.split())


def test_gemma_4_whose_layers_differ(job, tmp_path):
    heads = {"num_key_value_heads": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    AutoConfig.for_model("gemma4_text", **GEMMA4 | heads).save_pretrained(tmp_path / "saved")
    overrides = (*ONE_STEP, "model.pretrained=false")
    alone = train(1, job, tmp_path / "a", *overrides)
    split = train(2, job, tmp_path / "b", *overrides, "parallel.tp=2")
    assert jobs.losses(split) == pytest.approx(jobs.losses(alone), rel=1e-5)
    message = refusal(4, job, tmp_path / "c", *overrides, "parallel.tp=4")
    assert "num_key_value_heads of 2 evenly. Use a divisor of it (1, 2)" in message


def write_plan(folder, plan):
    imports = "import torch.distributed as dist\nfrom torch.distributed.tensor.parallel import *"
    (folder / "plan.py").write_text(f"{imports}\ndef plan(model):\n    return {plan}\n")
    return "parallel.tp=2", "float8.recipe=none", f"model.plan={folder}/plan.py:plan"


@pytest.mark.parametrize(
    ("layer", "failure"),
    [
        ("norm", "cannot be sharded"),
        ("up", r"fails in its first forward or backward .*toy\.py:\d+"),
    ],
)
def test_a_model_that_cannot_take_its_layout_gets_one_message(tmp_path, layer, failure):
    overrides = write_plan(tmp_path, f"{{'blocks.*.{layer}': ColwiseParallel()}}")
    message = refusal(2, TOY, tmp_path / "run", *overrides)
    assert re.search(f"model.plan: under parallel.tp=2, the model {failure}", message)


def test_a_layout_that_fails_in_backward_gets_one_message(tmp_path):
    hook = "model.blocks[0].norm.register_full_backward_hook(lambda *_: 1 / 0)"
    plan = "{'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}"
    message = refusal(2, TOY, tmp_path / "run", *write_plan(tmp_path, f"[{hook}, {plan}][1]"))
    assert "fails in its first forward or backward (ZeroDivisionError" in message


@pytest.mark.exhaustive
def test_a_layout_that_fails_on_one_rank_does_not_leave_the_other_waiting(tmp_path):
    hook = "dist.get_rank() and model.blocks[0].register_forward_pre_hook(lambda *_: 1 / 0)"
    plan = "{'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}"
    overrides = write_plan(tmp_path, f"[{hook}, {plan}][1]")
    command = ["train", TOY, "--nproc-per-node", "2", f"output_dir={tmp_path}/run", *overrides]
    done = subprocess.run([*jobs.FP8DIST, *command], capture_output=True, text=True, timeout=100)
    assert done.returncode
    assert done.stderr.count("fails in its first forward or backward (ZeroDivisionError") == 1
    assert "Traceback" not in done.stderr


def test_a_factory_with_its_plan_equals_one_rank(tmp_path):
    alone = train(1, TOY, tmp_path / "a", "float8.recipe=none")
    sharded = train(4, TOY, tmp_path / "b", "float8.recipe=none", "parallel.tp=2")
    assert jobs.losses(sharded) == pytest.approx(jobs.losses(alone), rel=1e-5)


def test_a_new_model_is_built_a_part_at_a_time(tmp_path):
    @contextlib.contextmanager
    def small_windows():
        shares = []

        def construct(*args, real=weights._construct_window):
            part, total = real(*args)
            shares.append(sum(p.numel() for p in part.parameters() if not p.is_meta) / total)
            return part, total

        with mock.patch.multiple(weights, _WINDOW=50_000, _construct_window=construct):
            yield
        assert 0 < max(shares) < 0.25

    overrides = (*ONE_STEP, "optimizer.lr=1e-30", "model.config.tie_word_embeddings=true")
    states = []
    for size, layout in ((1, "parallel.tp=1"), (4, "parallel.tp=2")):
        train(size, TINY, tmp_path / layout, *overrides, layout, during=small_windows)
        export_run(tmp_path / layout, tmp_path / layout / "out")
        states.append(load_file(tmp_path / layout / "out" / "model.safetensors"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    matrices = [tensor.float() for tensor in states[0].values() if tensor.ndim == 2]
    assert [m.std().item() for m in matrices] == pytest.approx([0.02] * 15, rel=0.05)
    assert len({tuple(m[0, :8].tolist()) for m in matrices}) == 15
    assert all(tensor.eq(1).all() for tensor in states[0].values() if tensor.ndim == 1)


ODD_FACTORY = """
import torch
from torch import nn

class Odd(nn.Module):
    def __init__(self, derived=False):
        super().__init__()
        shared = nn.Parameter(torch.randn(256, 8))
        self.embedding, self.head = nn.Embedding(256, 8), nn.Linear(8, 256, bias=False)
        self.embedding.weight = self.head.weight = shared
        self.gain = nn.Parameter(self.head.weight[0].clone() if derived else torch.zeros(8))
        self.unregistered = torch.zeros(8)

    def forward(self, tokens):
        return self.head(self.embedding(tokens) * self.gain + self.unregistered)
"""


def test_a_constructor_with_odd_habits(job, tmp_path):
    (tmp_path / "odd.py").write_text(ODD_FACTORY)
    overrides = (*ONE_STEP, "model.name=null", f"model.factory={tmp_path}/odd.py:Odd")
    options = {"during": lambda: mock.patch.object(weights, "_WINDOW", 1000)}
    (record,) = train(2, job, tmp_path / "a", *overrides, **options)
    assert record["loss"] == pytest.approx(math.log(256))
    error = refusal(2, job, tmp_path / "b", *overrides, "model.config.derived=true", **options)
    assert "gave gain no value" in error


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_asked_for(job, saved, tmp_path):
    (saved / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REMOTE}")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(model_type="own", auto_map=classes)(saved)
    assert "set model.trust_remote_code" in refusal(1, job, tmp_path / "run", *ONE_STEP)
    assert not (tmp_path / "ran").exists()

    train(1, job, tmp_path / "run", *ONE_STEP, "model.trust_remote_code=true")
    shutil.rmtree(saved)
    export_run(tmp_path / "run", tmp_path / "out")
    assert (tmp_path / "out" / "own.py").exists()


@pytest.fixture(scope="module")
def smollm2():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(SMOLLM2, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face hub")
    return ROOT / "configs" / "smollm2.yaml"


def test_smollm2_refuses_two_tensor_parallel_ranks(smollm2, tmp_path):
    error = refusal(2, smollm2, tmp_path, "parallel.tp=2")
    assert "num_key_value_heads of 3" in error
    assert "(1, 3)" in error


def test_smollm2_trains_on_three_and_exports_around_its_ragged_blocks(smollm2, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tmp_path / "a.txt").write_text("A scale maps the largest value to the top of the range. " * 99)
    overrides = (*ONE_STEP, f"data.files={tmp_path}/a.txt", "model.config.num_hidden_layers=2")
    run = tmp_path / "run"
    (record,) = train(3, smollm2, run, *overrides, "parallel.tp=3", "float8.recipe=blockwise")

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, num_hidden_layers=2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    expected = first_loss(model, smollm2, *overrides, f"output_dir={run}", tokenizer=tokenizer)
    assert record["loss"] == pytest.approx(expected, rel=0.02)

    with pytest.raises(ValueError, match="multiples of 128; compressed-tensors takes any"):
        export_run(run, tmp_path / "out", format="fp8")
    assert len(export_run(run, tmp_path / "out", format="compressed-tensors").cast_afresh) == 14
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.chat_template == tokenizer.chat_template
    assert exported.encode("Hello, 世界") == tokenizer.encode("Hello, 世界")
    shutil.rmtree(run)  # 400 MB
