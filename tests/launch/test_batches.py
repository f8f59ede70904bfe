"""From tokens to batches: their order, their targets and their weight."""

import math
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from fp8dist.launch.data import order
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.job.seeds import shuffled
from tests.launch import jobs
from tests.launch.corpora import lines, prepare, write
from tests.launch.jobs import TOY, fake_mesh

A, B = list(range(0, 85 * 16, 16)), list(range(10_000, 10_000 + 20 * 16, 16))


@pytest.fixture(autouse=True)
def _counting_tokens(tmp_path, monkeypatch):
    """85 sequences of 16 in three files, and 20 in another. Every token tells its position."""
    monkeypatch.chdir(tmp_path)
    for number, part in enumerate(np.split(np.arange(85 * 16 + 1), [700, 705])):
        np.save(f"a{number}.npy", part)
    np.save("b.npy", np.arange(20 * 16 + 1) + 10_000)


def batches(*overrides, files="a*.npy", rank=0, dp=1, tp=1):
    return Batches(*prepare(f"data.files={files}", *overrides), fake_mesh(rank, dp, tp))


def starts(micro_batches):
    return [int(row[0]) for batch in micro_batches if batch.weight for row in batch.inputs]


def trained(data, steps):
    return [start for step in steps for start in starts(data.training(step))]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffled_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_each_epoch_is_a_new_order_of_all_but_the_held_out_sequences():
    data = batches()
    first, second = trained(data, range(1, 11)), trained(data, range(11, 21))
    held_out = starts(data.validation())
    assert sorted(first + held_out) == sorted(second + held_out) == A
    assert sorted(first) != first != second
    assert first != trained(batches("train.seed=1"), range(1, 11))
    for (batch,) in map(data.training, range(1, 11)):
        assert batch.positions.tolist() == [list(range(16))] * 8
        assert batch.inputs.equal(batch.inputs[:, :1] + batch.positions)
        assert batch.targets.equal(batch.inputs + 1)


def test_the_order_is_that_of_the_first_release():
    assert starts(batches().training(12)) == [1136, 0, 1056, 144, 480, 448, 1040, 432]
    assert starts(batches().validation()) == [464, 1104, 416, 896, 976]


@pytest.mark.parametrize(("dp", "tp", "micro"), [(2, 1, 8), (3, 2, 2), (7, 1, 1), (8, 1, 3)])
def test_ranks_share_one_global_batch(dp, tp, micro):
    size = f"train.micro_batch_size={micro}"
    shares = [batches(size, rank=rank, dp=dp, tp=tp).training(12) for rank in range(dp * tp)]
    assert len({len(share) for share in shares}) == 1
    assert all(starts(share) == starts(shares[n - n % tp]) for n, share in enumerate(shares))
    everything = [batch for share in shares[::tp] for batch in share]
    assert max(len(batch.inputs) for batch in everything) <= micro
    assert sorted(starts(everything)) == sorted(starts(batches().training(12)))
    assert sum(batch.weight * batch.targets.numel() for batch in everything) == pytest.approx(dp)


def test_a_separate_validation_set_is_not_trained_on_and_nothing_else_is_held_out():
    data = batches("validation.files=b.npy", "validation.sequences=null", files="*.npy")
    assert sorted(starts(data.validation())) == B
    assert sorted(trained(data, range(1, 12))[:85]) == A
    assert len(starts(batches("validation.files=b.npy").validation())) == 5


def test_a_mixture_keeps_its_weights_in_every_batch():
    def mixture(a, b):
        entries = f"[{{files: a*.npy, weight: {a}}}, {{files: b.npy, weight: {b}}}]"
        return batches(f"data.mixture={entries}", "validation.sequences=8", files="null")

    data = mixture(0.25, 0.75)
    held_out = starts(data.validation())
    for batch in (held_out, *(starts(data.training(step)) for step in range(1, 9))):
        assert Counter(start in B for start in batch) == {True: 6, False: 2}
    seen = Counter(trained(data, range(1, 8)))
    assert {seen[start] for start in B if start not in held_out} == {3}
    assert {seen[start] for start in A} == {0, 1}
    assert not seen.keys() & held_out
    hashes = [mixture(*weights).order.corpus.sha256 for weights in ((1, 3), (1, 2))]
    assert hashes[0] == data.order.corpus.sha256 != hashes[1]


@pytest.mark.parametrize(
    "marks",
    [
        {"labels": [-100, -100, 7, 8, -100]},
        {"labels": [-100, -100, 7, 8, 9], "attention_mask": [1, 1, 1, 1, 0]},
        {"labels": 1, "completion_mask": [0, 0, 1, 1, 0]},
    ],
)
def test_labels_choose_the_targets(marks):
    write(Path(), {"a.jsonl": lines([{"input_ids": [5, 6, 7, 8, 9], **marks}] * 20)})
    job = ("data.field=input_ids", "data.sequence_length=5")
    (batch,) = batches(*job, files="a.jsonl").training(1)
    assert batch.inputs.tolist() == [[5, 6, 7, 8, 9]] * 8
    assert batch.targets.tolist() == [[-100, 7, 8, -100, -100]] * 8
    assert batch.weight == 1 / 16
    (batch,) = batches(*job, "data.labels=null", files="a.jsonl").training(1)
    assert batch.targets.tolist() == [[6, 7, 8, 9, 5]] * 8


@pytest.mark.parametrize(
    ("labels", "overrides", "message"),
    [
        ([6, 7, -100], (), "a.jsonl:1: each of 'labels' must be the token at its place"),
        ([5, 6], (), "a.jsonl:1: 3 tokens have 2 of 'labels'"),
        ([-100] * 3, (), "no token of"),
        (None, ("train.global_batch_size=99",), "data.files: too little data: 297 tokens in"),
        (None, ("validation.files=a.jsonl",), "a.jsonl is already used for validation"),
        (None, ("validation.split=test",), "names a split of data.dataset"),
        (None, ("data.mixture=[{files: b.npy, weight: 1}]",), "move data.files or data.dataset"),
        (None, ("data.packing=whole", "data.files=b.npy"), "does not mark its documents"),
    ],
)
def test_refusals(labels, overrides, message):
    write(Path(), {"a.jsonl": lines([{"text": [5, 6, 7], "labels": labels}] * 99)})
    with pytest.raises(JobError, match=re.escape(message)):
        batches(*overrides, files="a.jsonl")


def test_a_length_in_epochs(tmp_path):
    np.save("c.npy", np.arange(17 * 16 + 1) % 256)
    files = f"data.files={tmp_path}/c.npy"
    # 12 sequences to train on, in batches of 8. The command line outranks the file's train.steps.
    assert len(jobs.train(1, TOY, tmp_path / "run", files, "train.epochs=1")) == 2
    assert len(jobs.train(1, TOY, tmp_path / "run", files, "train.epochs=2")) == 3
    write(tmp_path, {"job.yaml": "output_dir: a\nmodel: {name: b}\ntrain: {epochs: 2}"})
    assert load_job("job.yaml", ["train.steps=3"]).train.epochs is None
    with pytest.raises(JobError, match="not both"):
        load_job(TOY, ["train.steps=3", "train.epochs=1"])


def test_sources_take_the_turns_that_they_took_in_stored_runs():
    def before(position, shares):
        turns, left = [], Fraction(1)
        for share in shares:
            turns.append(math.floor(position * share / left + Fraction(1, 2)))
            position, left = position - turns[-1], left - share
        return turns

    weights = [Fraction(weight) for weight in ("0.3", "1", "1", "2.5", "0.01", "7")]
    shares = [weight / sum(weights) for weight in weights]
    ratios = order._ratios(shares)
    for position in range(1500):
        turns, (source, turn) = (
            before(position, shares),
            order._turn(position, ratios),
        )
        assert order._turns_before(position, ratios) == turns
        assert (turn, turn + 1) == (turns[source], before(position + 1, shares)[source])
