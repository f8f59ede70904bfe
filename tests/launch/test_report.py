"""The monitor's job key, and `fp8dist report`."""

import contextlib
import copy
import json
import math
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

from fp8dist import convert_to_float8_training, monitor_numerics, sync_float8_amax_and_scale_history
from fp8dist.config import named_recipe
from fp8dist.launch.cli import app
from fp8dist.launch.job import JobError
from fp8dist.launch.job.load import load_job
from fp8dist.launch.report import plots
from fp8dist.launch.report.advice import findings, recipe_lines
from fp8dist.launch.report.page import report
from fp8dist.launch.report.runs import load_runs
from fp8dist.launch.training import step as training_step
from tests.helpers import mlp, relative_error, step
from tests.launch import jobs
from tests.launch.jobs import TOY, train, trajectory

SHORT = ("train.steps=4", "checkpoint.every=0")


class Page(HTMLParser):
    """A page's elements, and its text by the element that holds it."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.elements[-1][0], []).append(data)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(2, TOY, folder / "exact", *SHORT, "float8.recipe=none", "log.numerics_every=2")
    train(2, TOY, folder / "float8", *SHORT, "log.numerics_every=2")
    return folder


def monitored_steps(folder):
    lines = (folder / "numerics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines]


def write_losses(folder, losses):
    folder.mkdir(parents=True)
    records = (json.dumps({"step": at, "loss": loss}) for at, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("\n".join(records))
    return folder


def test_the_job_key_changes_nothing_and_records_each_step_once(runs, tmp_path):
    plain = train(2, TOY, tmp_path / "off", *SHORT)
    assert trajectory(plain) == trajectory(jobs.metrics(runs / "float8"))
    assert not (tmp_path / "off" / "numerics.jsonl").exists()

    again = shutil.copytree(runs / "float8", tmp_path / "again")
    with (again / "numerics.jsonl").open("a") as file:  # as a crash would leave it
        file.write('{"step": 6}\n{"st')
    train(2, TOY, again, "train.steps=6", "log.numerics_every=3")
    assert monitored_steps(again) == [1, 2, 4, 6]


def test_the_job_key_is_refused_for_a_compiled_job():
    with pytest.raises(JobError, match=r"log.numerics_every: .* Set train.compile=false"):
        load_job(str(TOY), ["log.numerics_every=5", "train.compile=true"])


def poisoned():
    """In step 3, the second block's hidden activation overflows on rank 1."""

    def loss(model, batch, real=training_step.loss_of):
        with contextlib.ExitStack() as stack:
            if batch.seed[1] == 3 and dist.get_rank() == 1:
                hook = model.blocks[1].up.register_forward_hook(lambda *a: a[-1] * math.inf)
                stack.enter_context(hook)
            return real(model, batch)

    return mock.patch.object(training_step, "loss_of", loss)


def test_a_non_finite_step_is_explained_even_if_it_was_not_chosen(tmp_path):
    common = (*SHORT, "float8.recipe=delayed", "model.config.dropout=0.1")
    outcome = jobs.launch(2, TOY, tmp_path / "on", *common, "log.numerics_every=4", during=poisoned)
    cause = "in the input of blocks.1.down, on rank 1."
    assert outcome.output.count(cause) == 1
    assert monitored_steps(tmp_path / "on") == [1, 3, 4]
    plain = train(2, TOY, tmp_path / "off", *common, during=poisoned)
    assert trajectory(jobs.metrics(tmp_path / "on")) == trajectory(plain)
    assert cause in report([tmp_path / "on"], None, tmp_path / "page.html")


def test_the_command_compares_runs_with_the_one_in_high_precision(runs, tmp_path):
    out = tmp_path / "new" / "page.html"
    words = ["report", str(runs / "float8"), str(runs / "exact"), "--out", str(out)]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).output
    ours, exact = (jobs.metrics(runs / name) for name in ("float8", "exact"))
    gaps = [100 * (a["loss"] / b["loss"] - 1) for a, b in zip(ours, exact, strict=True)]
    assert printed.splitlines()[1].split() == [
        *("float8", "rowwise", "4", f"{sum(jobs.losses(ours)) / 4:.4f}", f"{sum(gaps) / 4:+.2f}%"),
        f"{ours[-1]['val_loss']:.4f}",
        f"{100 * (ours[-1]['val_loss'] / exact[-1]['val_loss'] - 1):+.2f}%",
    ]
    assert "differs" not in printed
    page = Page(out)
    assert {"float8", "exact", "blocks.1.down", "above the baseline, %"} <= {*page.texts["text"]}
    links = [v for _, at in page.elements for k, v in at.items() if k.endswith(("href", "src"))]
    assert links
    assert all(link.startswith(("#", "data:")) for link in links)


@pytest.mark.parametrize(
    ("key", "value", "is_named"),
    [
        ("train.seed", 1, True),
        ("lora.rank", 4, True),
        ("model.factory", "other:Model", True),
        ("train.dtype", "bfloat16", False),
        ("train.micro_batch_size", 1, False),
    ],
)
def test_a_baseline_that_differs_in_more_than_precision_is_called_out(
    runs, tmp_path, key, value, is_named
):
    other = shutil.copytree(runs / "exact", tmp_path / "other")
    record = json.loads((other / "run.json").read_text())
    section, leaf = key.split(".")
    record["job"][section][leaf] = value
    (other / "run.json").write_text(json.dumps(record))
    with mock.patch.object(plots, "_svg"):
        printed = report([runs / "float8"], other, tmp_path / "page.html")
    assert (
        (f"differs from the baseline in {key}," in printed) == ("it differs" in printed) == is_named
    )


def test_runs_of_any_length_under_one_name_and_with_a_cut_line(tmp_path):
    short = write_losses(tmp_path / "a" / "run", [2.0, None, 2.0])
    long = write_losses(tmp_path / "b" / "run", [1.0] * 1200)
    with (long / "metrics.jsonl").open("a") as file:
        file.write('\n{"step": 1201, "lo')
    printed = report([short, long, short], long, tmp_path / "page.html").splitlines()
    assert printed[1].split()[:5] == ["a/run", "unknown", "3", "2.0000", "+100.00%"]
    assert printed[2].split()[:5] == ["b/run", "unknown", "1200", "1.0000", "baseline"]
    assert "a/run: step 2 was not finite." in printed


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "$\\frac{a$ & {{b}}", "_层 [0]*: #"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    convert_to_float8_training(model)
    x = torch.ones(4, 8)
    x[:, 0] = 1e9
    with monitor_numerics(model) as found:
        sum(layer(x) for layer in model.values()).sum().backward()
    run = write_losses(tmp_path / "_<img src=x>$\\$ $", [1.0])
    found.save(run, 1)
    report([run], None, tmp_path / "page.html")

    page = Page(tmp_path / "page.html")
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    assert {*names, run.name} <= {*page.texts["text"]} & {*page.texts["td"]}
    (tmp_path / "recipe.yaml").write_text("".join(page.texts["pre"]), encoding="utf-8")
    fresh = nn.ModuleDict({name: nn.Linear(8, 8) for name in [*names, "_层 0x: #"]})
    convert_to_float8_training(fresh, config=tmp_path / "recipe.yaml")
    assert [type(layer) is nn.Linear for layer in fresh.values()] == [True, True, True, False]


def test_names_cannot_steer_the_terminal(tmp_path):
    name = "a\x1b[2J\x9b\u202e\nb"
    model = convert_to_float8_training(nn.ModuleDict({name: nn.Linear(8, 8)}))
    x = torch.ones(4, 8)
    x[:, 0] = 1e9
    with monitor_numerics(model) as found:
        model[name](x).sum().backward()
    found.save(run := write_losses(tmp_path / name, [1.0, 1.0]), 1)
    with monitor_numerics(model) as found:
        model[name](x * math.inf).sum().backward()
    found.save(run, 2)
    printed = report([run], None, run / "page.html")
    for text in (printed, (run / "page.html").read_text(encoding="utf-8")):
        assert text.replace("\n", "").isprintable()
        assert "\nb" not in text

    (tmp_path / "recipe.yaml").write_text(
        printed[printed.index("layers:") : printed.index("Wrote")]
    )
    fresh = nn.ModuleDict({name: nn.Linear(8, 8), "other": nn.Linear(8, 8)})
    convert_to_float8_training(fresh, config=tmp_path / "recipe.yaml")
    assert type(fresh[name]) is nn.Linear


def input_outlier(model, size=1e6):
    """One channel into layer 2 is huge, and the layer has learned to ignore it."""
    model[1] = nn.Identity()
    model[0].bias[7], model[2].weight[:, 7] = size, 0


def weight_outlier(model):
    """One row of layer 2 is huge, and saturates the activation after it."""
    model[2].weight[7] *= 1e6


def follow_advice(tmp_path, recipe, error):
    """The report's worst layer, its remedy, and `error` without and with that.

    `error` gets a config, and a block in which to run the monitored step of a converted model.
    """

    def measure(config, folder):
        @contextlib.contextmanager
        def monitored(model):
            with monitor_numerics(model) as found:
                yield
            found.save(folder, 1)

        return error(config, monitored)

    before = measure(recipe, tmp_path / "run")
    with mock.patch.object(plots, "heat_map"):
        printed = report([tmp_path / "run"], None, tmp_path / "page.html").splitlines()
    worst = printed[printed.index(next(line for line in printed if line.startswith("layer"))) + 1]
    (lines,) = Page(tmp_path / "page.html").texts["pre"]
    (tmp_path / "better.yaml").write_text(f"extends: {recipe}\n{lines}")
    after = measure(tmp_path / "better.yaml", tmp_path / "better")
    return worst.split()[0], worst.split()[-1], before, after


@pytest.mark.parametrize(
    ("plant", "recipe", "remedy", "fall"),
    [
        (input_outlier, "tensorwise", "none", 5),
        (input_outlier, "rowwise", "none", 5),
        (lambda model: input_outlier(model, 1e5), "tensorwise", "blockwise", 1.5),
        (weight_outlier, "tensorwise", "rowwise", 5),
    ],
)
def test_the_advice_for_a_planted_outlier_lowers_the_error(tmp_path, plant, recipe, remedy, fall):
    model, x = mlp(64, 1024, 64, 64), torch.randn(64, 64)
    with torch.no_grad():
        plant(model)

    def error(config, monitored):
        float8 = convert_to_float8_training(copy.deepcopy(model), config=config)
        with monitored(float8):
            return relative_error(step(float8, x)[0], model(x))

    *advice, before, after = follow_advice(tmp_path, recipe, error)
    assert advice == ["2", remedy]
    assert after < before / fall


def test_the_advice_for_a_scale_that_clips_lowers_the_error(tmp_path):
    model, x = mlp(64, 64), torch.randn(64, 64)

    def error(config, monitored):
        float8 = convert_to_float8_training(copy.deepcopy(model), config=config)
        step(float8, x)
        sync_float8_amax_and_scale_history(float8)
        with monitored(float8):  # the input has outgrown its history
            return relative_error(step(float8, 10 * x)[0], model(10 * x))

    *advice, before, after = follow_advice(tmp_path, "delayed", error)
    assert advice == ["0", "rowwise"]
    assert after < before / 5


@pytest.mark.parametrize(
    ("recipe", "remedy", "result"),
    [("tensorwise", "rowwise", 0), ("rowwise", "rowwise_with_gw_hp", 2)],
    ids=["output", "weight gradient"],
)
def test_the_advice_for_an_outlier_token_lowers_the_error(tmp_path, recipe, remedy, result):
    # One token is huge and has no loss, like an attention sink. No channel shows the damage.
    model, x, grad = mlp(64, 64), torch.randn(64, 64).relu(), torch.randn(64, 64)
    x[0], grad[0] = 1e7 * (x[0] + 1), 0

    def error(config, monitored):
        float8 = convert_to_float8_training(copy.deepcopy(model), config=config)
        with monitored(float8):
            return relative_error(*(step(m, x, grad)[result][1:] for m in (float8, model)))

    *advice, before, after = follow_advice(tmp_path, recipe, error)
    assert advice == ["0", remedy]
    assert after < before / 5


def test_in_four_bits_only_a_layer_that_loses_many_channels_gets_advice(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))
    with torch.no_grad():
        model[0].bias[:] = torch.where(
            torch.arange(256) % 16 == 0, 1000, 20
        )  # the small are flushed
    x = torch.randn(64, 256)
    x[:, 0] = 100  # one outlier, as any real model has
    recipe = replace(named_recipe("nvfp4"), high_precision_tail=0)
    with monitor_numerics(convert_to_float8_training(model, config=recipe)) as found:
        step(model, x, torch.randn(64, 64))
    found.save(tmp_path / "run", 1)
    (run,), _ = load_runs([tmp_path / "run"], None)
    assert {f.cast.layer: f.remedy for f in findings(run)} == {"0": None, "2": "none"}
    assert "1 of 2 layers had a weak cast" in report([tmp_path / "run"], None, tmp_path / "a.html")
    assert "In four bits, a channel is weak under 3 dB" in (tmp_path / "a.html").read_text()


def test_a_sound_run_gets_no_advice_and_a_jobs_advice_is_a_whole_file(runs, tmp_path):
    model = convert_to_float8_training(mlp(64, 64, 64))
    with monitor_numerics(model) as found:
        step(model, torch.randn(64, 64))
    found.save(tmp_path / "sound", 1)
    (sound,), _ = load_runs([tmp_path / "sound"], None)
    assert [finding.remedy for finding in findings(sound)] == [None, None]
    assert recipe_lines(sound, findings(sound)) == ""

    harmed = shutil.copytree(runs / "float8", tmp_path / "harmed")
    record = json.loads((harmed / "numerics.jsonl").read_text().splitlines()[0])
    record["casts"] = [record["casts"][0] | {"weak_channels": 9, "worst_channel_snr_db": 0}]
    (harmed / "numerics.jsonl").write_text(json.dumps(record))
    (run,), _ = load_runs([harmed], None)
    (tmp_path / "better.yaml").write_text(recipe_lines(run, findings(run)))
    outcome = jobs.launch(2, TOY, tmp_path / "b", *SHORT, f"float8.recipe={tmp_path}/better.yaml")
    assert "pattern 'blocks.0.up' leaves it out" in outcome.output
    assert "rowwise" in outcome.output


def test_bad_input_gets_one_clear_error(tmp_path):
    good, damaged = write_losses(tmp_path / "good", [1.0]), write_losses(tmp_path / "bad", ["x"])
    with pytest.raises(JobError, match=r"missing has no step .* Name the output_dir"):
        report([good, tmp_path / "missing"], None, tmp_path / "page.html")
    with pytest.raises(JobError, match=r"bad/metrics.jsonl is damaged"):
        report([damaged], None, tmp_path / "page.html")
    with pytest.raises(JobError, match="Is a directory. Choose another --out"):  # noqa: RUF043
        report([good], None, good)
