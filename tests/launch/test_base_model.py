"""A run stays on the base model that it began with, wherever that comes from."""

import contextlib
import functools
import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import fingerprints
from fp8dist.launch.job.load import load_job
from tests.launch import jobs
from tests.launch.hub_server import pointing_at, serving
from tests.launch.jobs import TINY

JOB = ("model.config={}", "data.tokenizer=bytes", "lora.rank=2", "data.sequence_length=8")
JOB += ("train.global_batch_size=2", "validation.sequences=0")


def save_base(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=2048, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_one_changed_value_of_the_base_is_noticed(tmp_path):
    save_base(base := tmp_path / "base")
    job, file = (*JOB, f"model.name={base}"), base / "model.safetensors"
    jobs.train(1, TINY, run := tmp_path / "run", *job, "train.steps=1")
    as_it_was, times = file.read_bytes(), (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    sampled = fingerprints.digests(load_job(TINY, job))
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.layers.0.self_attn.q_proj.weight"][0, 0] += 1
    save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=times)
    assert fingerprints.digests(load_job(TINY, job)) == sampled
    assert "not those on which this run trained" in jobs.refusal(2, TINY, run, *job)
    with pytest.raises(ValueError, match="not those on which this run trained"):
        export_run(run, tmp_path / "served")
    file.write_bytes(as_it_was)
    assert len(jobs.train(1, TINY, run, *job, "train.steps=2")) == 2


@contextlib.contextmanager
def on_a_node(urls, cache):
    with pointing_at(urls[dist.get_rank()], cache), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(dist.get_rank()))
        yield


def on_two_nodes(url, folder):
    return pointing_at(url, folder / f"node-{dist.get_rank()}")


def test_a_hub_model_stays_at_its_commit_and_one_rank_asks_for_it(tmp_path):
    with serving(save_base(tmp_path / "a")) as hub, serving({}) as of_rank_1:

        def train(name, steps, cache):
            during = functools.partial(on_a_node, (hub.url, of_rank_1.url), tmp_path / cache)
            job = (*JOB, "model.name=owner/model", f"train.steps={steps}")
            return jobs.losses(jobs.train(2, TINY, tmp_path / name, *job, during=during))

        unbroken, commit = train("unbroken", 2, "cache"), hub.commit
        train("run", 1, "cache")
        hub.files = save_base(tmp_path / "b", seed=1)
        assert train("run", 2, "another cache") == unbroken
        assert train("new", 1, "cache") != unbroken[:1]
        assert of_rank_1.requests == []
        # A second node, with a cache of its own, gets the same commit.
        during = functools.partial(on_two_nodes, hub.url, tmp_path)
        job = (*JOB, "model.name=owner/model", "train.steps=3")
        assert len(jobs.train(2, TINY, tmp_path / "run", *job, during=during)) == 3
        assert [path.name for path in tmp_path.glob("node-1/*/snapshots/*")] == [commit]
        with pointing_at(hub.url, tmp_path / "cache"):
            export_run(tmp_path / "run", tmp_path / "adapter", format="adapter")
            export_run(tmp_path / "run", tmp_path / "merged")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == commit
