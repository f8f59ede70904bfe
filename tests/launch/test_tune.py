"""`fp8dist tune`, against converted models on one device."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fp8dist import conversion_report, convert_to_float8_training
from fp8dist.config import load_recipe
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.run import worker
from fp8dist.launch.tune import results
from fp8dist.launch.tune.harm import HarmMeter
from fp8dist.launch.tune.ranking import Ranking
from fp8dist.launch.tune.run import tune
from fp8dist.launch.tune.settings import Settings
from tests import ranks
from tests.architectures import tiny
from tests.launch import jobs
from tests.launch.layouts import slow

SMALL = ("data.sequence_length=32", "data.tokenizer=bytes", "validation.sequences=5")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny("llama", num_hidden_layers=2).save_pretrained(folder)
    return f"model={{name: {folder}}}"


def _tuning(settings):
    run = functools.partial(worker.run, work=functools.partial(tune, settings))
    return mock.patch.object(worker, "run", run)


def run_tune(world_size, base, out, *overrides, **options):
    during = functools.partial(_tuning, Settings(out=out, **options))
    return jobs.launch(
        world_size, jobs.TINY, out.parent / "run", base, *SMALL, *overrides, during=during
    )


def rows(outcome):
    """Each row of the table: work, layers, predicted and measured KL, gap by KL, whether chosen."""
    assert outcome.code == 0, outcome.output
    found = re.findall(r"^ +([\d.]+)% +(\d+) +(\S+) +(\S+) +\S+ +(\S+) (.*)", outcome.output, re.M)
    return [(*map(float, row[:-1]), "chosen" in row[-1]) for row in found]


def converted(family, left_out=()):
    return convert_to_float8_training(
        tiny(family),
        config="rowwise",
        module_filter_fn=lambda _, name: name not in ("lm_head", *left_out),
        conv1d=True,
        experts=True,
    )


@pytest.mark.parametrize("family", ["llama", slow("gpt2"), slow("mixtral")])
@ranks.on_ranks(1)
def test_each_prediction_is_near_what_that_layer_alone_does(family):
    meter = HarmMeter(converted(family))
    tokens = torch.randint(256, (128, 17))
    batch = MicroBatch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:], 1 / (128 * 16), (0,))
    harms = meter.harms([batch])
    if family == "mixtral":  # no gradient shows that an earlier error changes the routing
        harms = {name: harms[name] for name in harms if name.endswith("experts")}
    choices = [meter.layers.keys() - {name} for name in harms]
    gaps = meter.gaps([batch], choices)
    for harm, gap in zip(harms.values(), gaps, strict=True):
        assert harm == pytest.approx(gap.kl, rel=0.35)
    # What the meter measures is what a model with that recipe does.
    with torch.no_grad():
        exact, rounded = (
            model(batch.inputs).logits.flatten(0, 1).log_softmax(-1)
            for model in (tiny(family), converted(family, choices[0]))
        )
    rise = [F.nll_loss(p, batch.targets.flatten(), reduction="none") for p in (exact, rounded)]
    kl = F.kl_div(rounded, exact, reduction="batchmean", log_target=True)
    each = rise[1] - rise[0]
    expected = [kl, each.mean(), each.std() / len(each) ** 0.5, rise[0].mean()]
    assert list(gaps[0]) == pytest.approx([float(value) for value in expected], rel=0.01)


def test_a_sharded_model_gives_the_same_recipe_and_it_trains(base, tmp_path):
    same_batches, recomputed = "train.micro_batch_size=4", "train.activation_checkpointing=true"
    one = run_tune(1, base, tmp_path / "1.yaml", same_batches, share=40)
    two = run_tune(2, base, tmp_path / "2.yaml", same_batches, recomputed, "lora.rank=2", share=40)
    for ours, theirs in zip(rows(one), rows(two), strict=True):
        assert ours == pytest.approx(theirs, rel=0.02)
    assert (tmp_path / "1.yaml").read_text() == (tmp_path / "2.yaml").read_text()
    assert (tmp_path / "2.png").read_bytes().startswith(b"\x89PNG")
    (chosen,) = (row for row in rows(two) if row[-1])
    assert 20 < chosen[0] <= 40
    assert chosen[3] < rows(two)[0][3]
    short = (f"float8.recipe={tmp_path}/2.yaml", "train.steps=1", "train.global_batch_size=2")
    trained = jobs.launch(1, jobs.TINY, tmp_path / "run", base, *SMALL, *short)
    assert f"{14 - int(chosen[1])} of 15 layers are float8" in trained.output


def test_a_gap_is_met_with_the_fewest_layers(base, tmp_path):
    table = rows(run_tune(1, base, tmp_path / "a.yaml", gap=0.2, singly=True))
    at = next(index for index, row in enumerate(table) if row[-1])
    assert table[at][4] <= 0.2 <= table[at - 1][4]
    assert table[at][1] == table[at - 1][1] + 1 == len(load_recipe(tmp_path / "a.yaml").layers)
    impossible = run_tune(1, base, tmp_path / "b.yaml", gap=1e-9)
    assert "Raise --gap" in jobs.only_error(impossible)
    assert not (tmp_path / "b.yaml").exists()


def test_the_choice_takes_the_place_of_a_recipes_tail(base, tmp_path):
    outcome = run_tune(1, base, out := tmp_path / "a.yaml", "float8.recipe=nvfp4", sequences=4)
    *table, tail = rows(outcome)
    (chosen,) = (row for row in table if row[-1])
    assert "Ranking 14 layers" in outcome.output
    assert tail[:2] == (50, 7)
    assert 30 < chosen[0] <= 50
    assert chosen[3] < tail[3] < table[0][3]
    assert "extends: nvfp4\nhigh_precision_tail: 0.0\n" in out.read_text()
    model = convert_to_float8_training(tiny("llama", num_hidden_layers=2), config=out)
    kept = [layer.name for layer in conversion_report(model).layers if layer.recipe is None]
    assert (len(kept), kept[-1]) == (chosen[1] + 1, "lm_head")


def test_what_a_server_fuses_stays_together():
    harms = {"0.q_proj": 0.0, "0.k_proj": 9.0, "0.v_proj": 0.0, "0.o_proj": 4.0, "1.k_proj": 1.0}
    work = dict.fromkeys(harms, 1.0)
    singly, fused = (Ranking(harms, work, singly=flag) for flag in (True, False))
    assert singly.left_out(singly.count_within(40)) == ["0.k_proj", "0.o_proj"]
    assert fused.left_out(fused.count_within(79)) == ["0.o_proj"]
    assert fused.left_out(fused.count_within(80))[1:] == ["0.q_proj", "0.k_proj", "0.v_proj"]
    assert fused.predicted == [14, 10, 1, 0]


def test_a_recipe_file_keeps_its_own_fields_and_layers(tmp_path):
    path = tmp_path / "own.yaml"
    path.write_text("extends: rowwise\namax_margin: 1\nlayers: {'*.mlp': blockwise, a.mlp: mxfp8}")
    own = load_recipe(path)
    path.write_text(results.recipe_text(own, ["a.mlp"]))
    tuned = load_recipe(path)
    assert tuned.amax_margin == 1
    assert tuned.layers == (("a.mlp", None), own.layers[0])


@pytest.mark.parametrize(
    ("options", "override", "message"),
    [
        ({"share": 5, "gap": 1}, "train.seed=0", "one budget"),
        ({"share": 100}, "train.seed=0", "percentage"),
        ({"gap": float("nan")}, "train.seed=0", "percentage"),
        ({"out": jobs.TINY}, "train.seed=0", "exists already"),
        ({"out": "tuned"}, "train.seed=0", "ends in .yaml"),
        ({}, "float8.recipe=none", "Name the recipe"),
        ({}, "train.seed=0", "no trained weights"),
        ({}, "train.start_from=run", "tuning reads only model.name"),
    ],
)
def test_refusals(tmp_path, options, override, message):
    with pytest.raises(JobError, match=message):
        Settings(**{"out": tmp_path / "a.yaml", **options}).check(load_job("tiny", [override]))
