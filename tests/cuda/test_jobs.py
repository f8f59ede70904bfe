"""Jobs take their tuned path on a GPU: Triton's casts, native matmuls, no mask, and two waits."""

import contextlib
import functools
import io
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from benchmarks.phantom import device
from benchmarks.phantom.build import ROOT
from benchmarks.phantom.job import take_steps
from benchmarks.phantom.values import Values
from fp8dist import compat, convert_to_float8_training, freeze_in_float8
from fp8dist.config import recipe_names
from fp8dist.launch.model import refusals
from fp8dist.launch.run import worker
from tests.architectures import tiny
from tests.cuda import cards
from tests.cuda.jobs import attention, float8_matmuls, step_of

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
ONE_BLOCK = "model.config.num_hidden_layers=1"
# The ranks that each is meant for, and its micro-batches in a step, where those are lowered.
SHIPPED = {
    "chat": (1, ONE_BLOCK),
    "deepseek_v3": (
        1024,
        "model.config.num_hidden_layers=2 model.config.first_k_dense_replace=1 "
        "train.global_batch_size=1024",
    ),
    "llama3_405b": (1024, ONE_BLOCK),
    "llama3_70b": (256, ONE_BLOCK),
    "llama3_8b": (8, ONE_BLOCK),
    "llama3_8b_128k": (8, ONE_BLOCK),
    "qwen3_30b_a3b": (32, f"{ONE_BLOCK} train.global_batch_size=128"),
    "smollm2": (2, ONE_BLOCK),
    "tiny": (2, ""),
    "tiny_moe": (2, ""),
}
MIXTURES = ("deepseek_v3", "qwen3_30b_a3b", "tiny_moe")


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/*.yaml")))
def test_a_shipped_job(name):
    world, overrides = SHIPPED[name]
    issued = step_of(name, overrides, world=world)
    assert {"quantize", "rms_norm", "gated", "gated_backward"} <= set(issued.names("triton"))
    assert float8_matmuls(issued) >= 7
    # DeepSeek's keys are wider than its values. A real card has cuDNN for that.
    assert attention(issued) == ({"efficient"} if name == "deepseek_v3" else {"flash"})
    if name not in MIXTURES:
        assert len(issued.names("wait")) == 2
        assert set(issued.names("upload")) == {"pinned"}


def test_every_matmul_of_the_main_jobs_blocks_is_native():
    issued = step_of("llama3_8b", "model.config.num_hidden_layers=2", world=8)
    blocks, micro_batches, layers = 2, 2, 7
    assert float8_matmuls(issued) == blocks * micro_batches * layers * 3
    assert "matmul" not in issued.names("triton")


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"float8.recipe={recipe}" for recipe in recipe_names() if recipe != "rowwise"),
        "float8.recipe=none",
        "optimizer.state_dtype=float8 float8.reduce=true train.activation_checkpointing=true",
        "optimizer.name=muon",
    ],
)
def test_a_dense_step_waits_twice(overrides):
    issued = step_of("tiny", f"{overrides} train.micro_batch_size=2", world=2)
    assert len(issued.names("wait")) == 2


@pytest.mark.parametrize(
    ("job", "ranks", "overrides"),
    [
        ("tiny", 4, "parallel.tp=2 float8.recipe=delayed"),
        ("tiny", 4, "parallel.cp=2 parallel.dp_replicate=2 data.packing=whole"),
        ("tiny", 4, "parallel.pp=2 data.packing=whole model.config.tie_word_embeddings=true"),
        ("tiny", 2, "parallel.pp=2 parallel.schedule=interleaved model.config.num_hidden_layers=4"),
        ("tiny", 2, "parallel.pp=2 parallel.schedule=zero_bubble model.config.num_hidden_layers=4"),
        ("tiny_moe", 2, "parallel.ep=2"),
    ],
)
def test_the_ranks_of_a_layout_agree_on_their_collectives(job, ranks, overrides):
    """The phantom fails any on which they do not."""
    sizes = "train.global_batch_size=8 train.micro_batch_size=2"
    for issued in step_of(job, f"{sizes} {overrides}", ranks=ranks):
        assert float8_matmuls(issued)
        assert attention(issued) == {"flash"}
        assert ("send" in issued.names("nccl")) == ("pp" in overrides or "ep" in overrides)
        assert job == "tiny_moe" or len(issued.names("wait")) == 2


def _with_graphs(job, overrides, folder, world):
    """What each of three steps issues."""
    if not dist.is_initialized():
        device.be_alone(world)
    steps = []

    @contextlib.contextmanager
    def recorded():
        with device.recording() as issued, Values():
            yield
        steps.append(issued)

    take_steps(job, ["train.cuda_graphs=true", *overrides], folder, [recorded() for _ in range(3)])
    return steps


@pytest.mark.parametrize(
    ("job", "ranks", "overrides"),
    [
        ("tiny", 2, "data.packing=whole train.activation_checkpointing=true {dropout}"),
        ("tiny", 2, "parallel.tp=2 float8.recipe=delayed"),
        ("tiny_moe", 1, "parallel.sync_once=true"),
        slow("tiny", 4, "parallel.cp=2 parallel.dp_replicate=2 data.packing=whole"),
        slow("tiny", 2, "float8.reduce=true optimizer.state_dtype=float8 train.compile=true"),
        slow("tiny", 1, "model.config.model_type=gemma2 data.packing=whole"),
        *(slow("tiny", 1, f"float8.recipe={recipe}") for recipe in (*recipe_names(), "none")),
    ],
)
def test_a_step_with_graphs_launches_nothing_of_the_model(job, ranks, overrides, tmp_path):
    overrides = overrides.format(dropout="model.config.attention_dropout=0.1")
    words = f"{ONE_BLOCK} train.global_batch_size=16 train.micro_batch_size=2 {overrides}".split()
    found = cards.run(_with_graphs, job, words, tmp_path, 2, ranks=ranks)
    for first, *_, last in found if ranks > 1 else [found]:
        assert len(last.names("wait")) == 2 + (job == "tiny_moe")
        assert len(last.names("replay")) == len(first.names("replay")) >= 4
        assert attention(first)
        assert not attention(last)
        assert not last.names("cublas")
        assert len(last.names("nccl")) <= 4  # the norm, the logged figures, amaxes and loads


def test_adapted_experts_and_new_tokens_under_ep_and_in_graphs(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    tiny("qwen3_moe", num_local_experts=4, **sizes).save_pretrained(base := tmp_path / "base")
    job = f'model={{"name":"{base}"}} data.tokenizer=bytes model.config.vocab_size=320 lora.rank=8'
    job += " lora.targets=[experts,q_proj] lora.train_also=[embed_tokens,lm_head]"
    for issued in step_of("tiny_moe", f"{job} parallel.ep=2", ranks=2):
        assert float8_matmuls(issued)
        assert "send" in issued.names("nccl")
    *_, last = cards.run(_with_graphs, "tiny_moe", job.split(), tmp_path, 1)
    assert last.names("replay")
    assert not last.names("cublas")


def test_a_model_that_reads_the_device_is_refused_with_its_place(tmp_path):
    def work():
        device.be_alone(1)
        rope = "model.config.rope_parameters={rope_type: dynamic, factor: 2.0, rope_theta: 1.0e+4}"
        words = [f"output_dir={tmp_path}", ONE_BLOCK, "train.cuda_graphs=true", rope]
        refusals._LIBRARIES += (ROOT / "benchmarks",)  # `Values` is no part of the model
        with contextlib.redirect_stderr(io.StringIO()) as said, Values():
            return worker.run("tiny", [*words, "validation.every=0"]), said.getvalue()

    code, said = cards.run(work)
    assert code == 2
    assert re.search(r"train.cuda_graphs: the model .*modeling_rope_utils.py:\d+", said), said


def _in_nvfp4(family, folder):
    tiny(family, num_hidden_layers=1, hidden_size=64).save_pretrained(folder)
    model = f"model.name={folder} model.config={{}} data.tokenizer=bytes data.sequence_length=32"
    return f"{model} lora.rank=16 lora.frozen_format=nvfp4"


@pytest.mark.parametrize(
    ("world", "overrides", "sm"),
    [
        (3, "", 90),
        slow(1, "float8.recipe=none", 80),
        slow(2, "train.compile=true", 90),
    ],
)
def test_nvfp4_weights_are_decoded_for_each_matmul(world, overrides, sm, tmp_path):
    job = f"{_in_nvfp4('llama', tmp_path)} train.global_batch_size={world} {overrides}"
    issued = step_of("tiny", f"{job} train.micro_batch_size=2", world=world, sm=sm)
    # The embedding is frozen, so q, k and v need no gradient of their input.
    assert issued.names("triton").count("decode") == 7 + 4
    assert not float8_matmuls(issued)
    assert len(issued.names("wait")) == 2


@pytest.mark.parametrize(("family", "world"), [("mixtral", 4), slow("llama", 1)])
def test_a_graph_holds_the_gather_and_the_decoding_of_nvfp4(family, world, tmp_path):
    words = _in_nvfp4(family, tmp_path / "base").split()
    first, *_, last = cards.run(_with_graphs, "tiny", words, tmp_path, world)
    assert "decode" in first.names("triton")
    assert "decode" not in last.names("triton")
    assert len(last.names("replay")) == len(first.names("replay")) > 0


def test_an_offloaded_nvfp4_weight_is_pinned_and_gathered_in_four_bits():
    def work():
        model = torch.nn.Sequential(torch.nn.Linear(64, 35, bias=False, device="meta"))
        freeze_in_float8(convert_to_float8_training(model.requires_grad_(False)), format="nvfp4")
        fully_shard(model, offload_policy=CPUOffloadPolicy()).to_empty(device="cpu")
        model(torch.empty(8, 64, device="cuda", requires_grad=True)).sum().backward()
        model.reshard()
        shard = model[0].weight.to_local()
        return shard.format_name, shard.is_pinned(), shard.device.type

    assert cards.run(work, ranks=2) == [("nvfp4", True, "cpu")] * 2


def _fragments(**variables):
    """The memory that the allocator reserves for 64 MiB, and then for 128."""
    os.environ.update(variables)
    compat.use_expandable_segments(torch.device("cuda"))
    for mib in (64, 128):
        torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    return torch.cuda.memory_reserved() >> 20


def test_freed_memory_serves_larger_tensors_unless_the_user_or_the_card_says_no():
    def on_a_card_without_them():
        with mock.patch("ctypes.CDLL", side_effect=OSError):
            return _fragments()

    assert cards.run(_fragments) < 64 + 128
    assert cards.run(_fragments, PYTORCH_ALLOC_CONF="expandable_segments:False") == 64 + 128
    assert cards.run(on_a_card_without_them) == 64 + 128
