"""The jobs of `gpu_check`: a Llama with the proportions of 8B, on the Python language reference."""

import contextlib
import gc
import math
import os
import shutil
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.peer import with_torchao
from fp8dist.launch.distributed import torchrun
from fp8dist.launch.export.command import export_run
from fp8dist.launch.model import build
from fp8dist.launch.run import checkpoint, worker
from gpu_check import compare
from gpu_check.turns import building, timing

JOB = "llama3_8b"
TIMEOUT = 60


def overrides(size, folder, *more):
    """Tokens are bytes, so the embedding and the head cost next to nothing."""
    heads = max(2, size.width // 128)
    config = {
        "vocab_size": 256,
        "hidden_size": size.width,
        "intermediate_size": size.width * 7 // 2,
        "num_hidden_layers": size.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(2, heads // 4),
        "bos_token_id": "null",
        "eos_token_id": 0,
    }
    return [
        f"output_dir={folder}",
        *(f"model.config.{key}={value}" for key, value in config.items()),
        f"data.sequence_length={size.sequence_length}",
        f"train.steps={size.steps}",
        "train.global_batch_size=2",
        "train.activation_checkpointing=false",
        "optimizer.state_dtype=float32",
        "optimizer.lr=1e-4",
        "optimizer.warmup_steps=10",
        "validation.sequences=2",
        f"parallel.timeout={TIMEOUT}",
        *more,
    ]


def train(words, *, save=False):
    """Runs a job in this process. Without `save` it writes no checkpoint, which would take long."""
    saving = (
        contextlib.nullcontext()
        if save
        else mock.patch.object(checkpoint, "save", return_value="nothing")
    )
    with saving, contextlib.redirect_stdout(sys.stderr):
        code = worker.run(JOB, words)
    if code:
        sys.exit(code)
    gc.collect()
    if torch.cuda.is_available():  # the next job may be another process's
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def time_torchao(size, scratch):
    """The peer's fastest recipe, in the same job."""

    def build_model(*args):
        return with_torchao(build.build_model(*args), "tensorwise")

    with mock.patch("fp8dist.launch.run.train.build_model", build_model):
        time_job(size, scratch, "none", compile=True, name="torchao")


def time_job(size, scratch, recipe, compile, name=None):
    folder = compare.job_folder(scratch, name or recipe, compile)
    variant = (f"float8.recipe={recipe}", f"train.compile={compile}", "validation.every=0")
    with building():  # one block has the kernels of all
        train(overrides(size._replace(layers=1, steps=2), f"{folder}-build", *variant))
    if torch.cuda.is_available() and (left := torch.cuda.memory_allocated() / 2**30) > 0.2:
        print(f"The peak includes {left:.2f} GiB that the build has left behind.")
    with timing():
        train(overrides(size, folder, *variant))
    print(compare.describe_job(compare.read_steps(folder)))
    if compile:
        counters = torch._dynamo.utils.counters
        graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
        print(f"{graphs} graphs and {breaks} graph breaks, with those of the build")
        assert graphs, "Nothing was compiled."
    dist.destroy_process_group()


def with_and_without_graphs(size, scratch, name):
    """Three micro-batches take a graph each, and a validation makes the job capture again."""
    variant = (
        "train.global_batch_size=3",
        f"validation.every={size.steps - 2 or 1}",
        *compare.GRAPHED[name],
    )
    with building():
        train(overrides(size._replace(layers=1, steps=1), scratch / f"{name} build", *variant))
    for on in (False, True):
        folder = compare.layout_folder(scratch, f"{name} {on}")
        with timing():
            train(overrides(size, folder, *variant, f"train.cuda_graphs={on}"))
    dist.destroy_process_group()


def graphs_on_two_cards(size, scratch, name):
    """Only several ranks put NCCL's collectives and FSDP's streams into a graph."""
    for on in (False, True):
        folder = compare.layout_folder(scratch, f"{name} {on}")
        words = overrides(
            size, folder, *compare.GRAPHED_ON_TWO_CARDS[name], f"train.cuda_graphs={on}"
        )
        with timing(), _stdout_to_log():
            assert torchrun.start([JOB, *words, "--nproc-per-node=2"]) == 0


def resume_and_export(size, scratch):
    """Takes the last step of a run again from its checkpoint, and serves the result."""
    from transformers import AutoModelForCausalLM

    run = scratch / "resumed"
    small = size._replace(layers=1, steps=3)
    words = overrides(small, run, f"float8.recipe={size.job_recipes[0]}", "checkpoint.every=2")
    with building():
        train(words, save=True)
    dist.destroy_process_group()
    unbroken = compare.read_steps(run)[-1]
    shutil.rmtree(checkpoint.checkpoints(run)[0])
    with building():
        if size.torchrun:
            with _stdout_to_log():
                assert torchrun.start([JOB, *words, "--nproc-per-node=1"]) == 0
        else:
            train(words, save=True)
    resumed = compare.read_steps(run)[-1]
    assert compare.last_launch(run)["from_step"] == 2, "The job did not resume."
    for key in ("loss", "val_loss"):
        print(f"{key} at step 3: {unbroken[key]:.6f} unbroken, {resumed[key]:.6f} resumed")
        assert math.isclose(unbroken[key], resumed[key], rel_tol=0.01)

    with building():
        for format in ("bf16", "fp8"):
            export_run(run, scratch / format, format=format)
            stored = sum(path.stat().st_size for path in (scratch / format).glob("*.safetensors"))
            print(f"the {format} export has {stored / 1e6:.1f} MB")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, loading = AutoModelForCausalLM.from_pretrained(
            scratch / "bf16", output_loading_info=True
        )
        assert not any(loading.values()), loading
        tokens = torch.tensor([list(b"The value of the expression is returned.")], device=device)
        loss = model.to(device)(tokens, labels=tokens).loss.item()
    print(f"transformers loads the bf16 export, with a loss of {loss:.3f} on one sentence")
    assert math.isfinite(loss)


def share_card(size, scratch, name, rank):
    """One rank of a job. NCCL refuses two ranks on one card, so they talk through gloo."""
    layout, folder = compare.LAYOUTS[name], compare.layout_folder(scratch, name)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Given a plain "gloo", torch 2.11 builds a mesh on the GPU with NCCL.
    backend = "cpu:gloo,cuda:gloo"
    store, timeout = f"file://{folder}.store", timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, store, timeout, world_size=layout.ranks, rank=rank)
    train(overrides(size, folder, "float8.recipe=tensorwise", *layout.overrides), save=True)
    dist.destroy_process_group()


@contextlib.contextmanager
def _stdout_to_log():
    """Like `redirect_stdout`, for child processes."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
