"""When a job reduces its gradients, and in which dtype."""

import contextlib
from collections import Counter

import pytest

from tests.helpers import Wire
from tests.launch import jobs
from tests.launch.jobs import TOY
from tests.launch.layouts import assert_same_steps

JOB = "train.steps=1 train.global_batch_size=6 train.micro_batch_size=1 validation.sequences=0"


def run(folder, overrides):
    """A step of three micro-batches, and the bytes that a rank sent of each kind."""

    @contextlib.contextmanager
    def counting():
        with Wire() as wire:
            yield
        sent = Counter()
        for call in wire.calls:
            sent[call.kind] += call.bytes
        print(f"\nsent {sent['all_gather']} {sent['reduce_scatter']}")

    outcome = jobs.launch(2, TOY, folder, *f"{JOB} {overrides}".split(), during=counting)
    gathered, reduced = map(int, outcome.output.split()[-2:])
    return jobs.metrics(folder), gathered, reduced


def test_syncing_once_or_in_bfloat16_sends_less_for_the_same_step(tmp_path):
    expected, gathered, reduced = run(tmp_path / "each", "")
    once, gathered_once, reduced_once = run(tmp_path / "once", "parallel.sync_once=true")
    assert_same_steps(once, expected, rel=1e-6)
    assert reduced_once * 3 == reduced
    assert gathered_once * 3 < gathered
    halved, _, reduced_in_bfloat16 = run(tmp_path / "half", "parallel.reduce_dtype=bfloat16")
    assert_same_steps(halved, expected, rel=2**-8)
    assert reduced_in_bfloat16 * 2 == reduced


@pytest.mark.exhaustive
def test_syncing_once_with_replicas_and_checkpointing(layouts):
    layout = "parallel.sync_once=true parallel.dp_replicate=2 train.activation_checkpointing=true"
    layouts.check(4, layout, "train.global_batch_size=8")


def test_gradients_travel_in_one_dtype(tmp_path):
    both = ("float8.reduce=true", "parallel.reduce_dtype=bfloat16")
    assert "already sends gradients in float8" in jobs.refusal(1, TOY, tmp_path, *both)
