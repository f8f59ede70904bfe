"""`train.cuda_graphs` gives an eager job's figures, bit for bit.

Here a graph is a list of a CPU's ops with their buffers. tests/cuda/test_jobs.py makes real ones.
"""

import contextlib
import json
import re
from unittest import mock

import pytest

from fp8dist.launch.training import graphs
from tests.architectures import tiny
from tests.graphs import Graph, with_fixed_addresses
from tests.helpers import RECIPES
from tests.launch import jobs
from tests.launch.corpora import lines
from tests.launch.layouts import slow

ON = "train.cuda_graphs=true"
FOUR_STEPS = "train.steps=4 validation.every=0 model.config.num_hidden_layers=1"


class CpuRecorder:
    def __init__(self, job, device):
        pass

    warming_up = contextlib.nullcontext

    @contextlib.contextmanager
    def capturing(self):
        graph = Graph()

        def replay():
            print("[replay]")
            graph.replay()

        print("[capture]")
        with graph.capture():
            yield replay

    def release(self):
        pass


@contextlib.contextmanager
def on_a_cpu():
    with (
        mock.patch.object(graphs, "Recorder", CpuRecorder),
        with_fixed_addresses(),
        jobs.traced_but_not_lowered(),
    ):
        yield


def figures(folder):
    timings = ("tokens_per_second", "peak_memory_gib", "mfu")
    return [{k: v for k, v in step.items() if k not in timings} for step in jobs.metrics(folder)]


def compare(ranks, job, folder, overrides):
    """Returns how often a rank captured and replayed."""
    jobs.train(ranks, job, folder / "eager", *overrides.split(), during=on_a_cpu)
    outcome = jobs.launch(ranks, job, folder / "graphs", *overrides.split(), ON, during=on_a_cpu)
    assert outcome.code == 0, outcome.output
    assert figures(folder / "graphs") == figures(folder / "eager")
    return tuple(outcome.output.count(mark) / ranks for mark in ("[capture]", "[replay]"))


@pytest.mark.parametrize(
    "recipe", [r if r == "delayed" else slow(r) for r in (*RECIPES, "none")], ids=str
)
def test_every_recipe_with_packed_documents_and_four_micro_batches(layouts, tmp_path, recipe):
    counts = compare(1, layouts.job(), tmp_path, f"{FOUR_STEPS} float8.recipe={recipe}")
    assert counts == (6 if recipe == "delayed" else 3, 16)  # its first step has other kernels


@pytest.mark.parametrize(
    ("ranks", "family", "options"),
    [
        (2, "llama", "parallel.tp=2 train.activation_checkpointing=true"),
        slow(2, "qwen3_moe", "parallel.sync_once=true train.global_batch_size=8"),
        slow(2, "llama", "float8.reduce=true optimizer.state_dtype=float8 train.dtype=bfloat16"),
        slow(2, "llama", "parallel.cp=2"),
        slow(2, "llama", "parallel.tp=2 parallel.sequence_parallel=false optimizer.name=muon"),
        slow(4, "llama", "parallel.dp_replicate=2 train.global_batch_size=16"),
        slow(
            2, "llama", "train.global_batch_size=3"
        ),  # a rank's last micro-batch counts for nothing
        (2, "llama", "train.global_batch_size=14 train.micro_batch_size=2"),  # one has two shapes
        slow(1, "llama", "train.micro_batch_size=4"),
        slow(1, "llama", "train.compile=true"),
        slow(1, "mistral", "data.packing=stream"),  # a window
        slow(1, "gpt_oss", "model.config.num_hidden_layers=4"),
        slow(
            1, "llama4_text", "model.config.attention_chunk_size=5 model.config.num_hidden_layers=4"
        ),
        slow(2, "deepseek_v3", "optimizer.router_bias_rate=0.01 model.config.num_hidden_layers=2"),
    ],
)
def test_layouts_and_families(layouts, tmp_path, ranks, family, options):
    overrides = f"{FOUR_STEPS} float8.recipe=rowwise {options}"
    captures, replays = compare(ranks, layouts.job(family), tmp_path, overrides)
    assert 0 < captures <= replays / 4


@pytest.mark.exhaustive
def test_lora_with_dropout(layouts, tmp_path):
    tiny("llama", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    job = json.loads(layouts.job().read_text()) | {"model": {"name": str(tmp_path / "base")}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    overrides = "train.steps=3 float8.recipe=rowwise lora.rank=4 lora.dropout=0.2"
    assert compare(2, tmp_path / "job.yaml", tmp_path, f"{overrides} data.tokenizer=bytes") == (
        2,
        6,
    )


def test_dropout_validation_the_monitor_and_a_resume(tmp_path):
    options = "model.config.dropout=0.3 train.micro_batch_size=4 float8.recipe=delayed"
    options += " log.numerics_every=3"
    # Steps 1 and 3 are monitored, and so eager. Validation follows step 4.
    assert compare(1, jobs.TOY, tmp_path, f"{options} train.steps=5") == (6, 6)
    assert compare(1, jobs.TOY, tmp_path, f"{options} log.numerics_every=0") == (2, 6)


def test_all_ranks_capture_again_when_one_has_more_documents_than_ever(tmp_path, layouts):
    text = tmp_path / "text.jsonl"
    text.write_text(lines({"text": text} for text in ["x" * 22] * 12 + ["y"] * 24))
    options = f"{FOUR_STEPS} train.steps=7 train.global_batch_size=2 data.files={text}"
    captures, replays = compare(2, layouts.job(), tmp_path, f"{options} validation.sequences=0")
    assert (captures, replays) == (2, 7)


MODELS = """
import random, torch
from tests.launch.toy import Toy

class Overflowing(Toy):
    "Its third step is not finite. It counts the steps on the device, in a buffer."
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, tokens):
        self.calls += self.training
        return super().forward(tokens) * (1 / (self.calls != 3))

class Reading(Toy):
    def forward(self, tokens):
        return super().forward(tokens if tokens.max().item() < 256 else 0 * tokens)

class Drawing(Toy):
    def forward(self, tokens):
        return super().forward(tokens) * random.choice([1, 2])
"""


def factory(folder, name):
    (folder / "models.py").write_text(MODELS)
    return f"model.factory={folder}/models.py:{name}"


def test_a_skipped_step_and_a_buffer_that_the_warm_up_must_not_change(tmp_path):
    overrides = f"{factory(tmp_path, 'Overflowing')} train.steps=4 float8.recipe=delayed"
    compare(1, jobs.TOY, tmp_path, overrides)
    assert [step["step"] for step in figures(tmp_path / "graphs") if "skipped" in step] == [3]


@pytest.mark.parametrize(
    ("model", "cause"),
    [("Reading", "cannot read a value"), ("Drawing", "numbers on the host")],
)
def test_what_a_graph_would_freeze_is_refused_before_the_first_update(tmp_path, model, cause):
    run = tmp_path / "run"
    message = jobs.refusal(2, jobs.TOY, run, factory(tmp_path, model), ON, during=on_a_cpu)
    assert re.search(f"train.cuda_graphs: the model .*{cause}", message)
    assert not [step for step in jobs.metrics(run) if "loss" in step]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [("parallel.ep=2", "sizes of its messages"), ("parallel.pp=2", "pipeline"), ("", "on a CPU")],
)
def test_refusals_at_set_up(layouts, layout, cause):
    message = layouts.refusal(2, f"{ON} {layout} model.config.num_local_experts=4", "mixtral")
    assert "train.cuda_graphs: " in message
    assert cause in message
