"""What a release has promised keeps working: its names, and the run folders that it wrote."""

import enum
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main
from safetensors.torch import load_file

import fp8dist
from fp8dist import parallel_styles
from fp8dist.launch.cli import app
from fp8dist.launch.data import corpus, misread
from fp8dist.launch.data.cache import Cache
from fp8dist.launch.data.encoding import Encoder
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import Job
from fp8dist.launch.job.load import load_job
from fp8dist.launch.report.runs import load_runs
from tests.launch import jobs

RELEASED = Path(__file__).parent / "released"
FORMATS = sorted(path.name for path in RELEASED.glob("format-*"))


def signature(function):
    """The names and kinds of the parameters, and which of them are optional."""
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "")


def described(name):
    """The line of a dotted name, with its signature or its value."""
    value = pkgutil.resolve_name(name)
    if isinstance(value, enum.Enum):
        return f"{name} = {value.value}"
    is_only_a_type = isinstance(value, enum.EnumMeta) or value is fp8dist.Float8Tensor
    author = getattr(value.__init__, "__module__", "")  # a built-in class's has none
    is_ours = not inspect.isclass(value) or author.startswith("fp8dist")
    return name + (signature(value) if callable(value) and is_ours and not is_only_a_type else "")


def test_the_public_names_are_those_on_record():
    """Record what you add, and of a class the members that the manual shows.

    A line may change only if programs that relied on it still work.
    """
    recorded = (RELEASED / "names.txt").read_text().splitlines()
    names = {re.split("[( ]", line)[0] for line in recorded if line.startswith("fp8dist.")}
    names |= {f"{p.__name__}.{name}" for p in (fp8dist, parallel_styles) for name in p.__all__}
    commands = typer.main.get_command(app).commands
    assert sorted(recorded) == sorted(
        [
            *map(described, names),
            *(f"command {c} {p.opts[0]}" for c, one in commands.items() for p in one.params),
            *(f"job key {key}" for key in Job(output_dir="run", model={}).flat()),
        ]
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_run_exports_reports_and_resumes(tmp_path, name):
    """Each run took four steps on two ranks, and has the checkpoint of its second."""
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    run, stored = folder / "run", jobs.trajectory(jobs.metrics(folder / "run"))

    export_run(run, tmp_path / "served", format="compressed-tensors")
    assert "blocks.0.up.weight_scale" in load_file(tmp_path / "served" / "model.safetensors")
    (results,), _ = load_runs([run], None)
    assert (list(results.losses["loss"]), list(results.casts)) == ([1, 2, 3, 4], [1, 4])

    outcome = jobs.launch(2, folder / "job.yaml", run)
    assert "step-00000002" in outcome.output.partition("Resuming from")[2], outcome.output
    for now, then in zip(jobs.trajectory(jobs.metrics(run)), stored, strict=True):
        assert now == pytest.approx(then, rel=1e-5)


def test_a_stored_run_that_began_on_wrong_tokens_stops_with_the_cause(tmp_path):
    """A change to the template stands in for one that the earlier release misread."""
    folder = shutil.copytree(RELEASED / "format-2-chat", tmp_path / "stored")
    job = load_job(folder / "job.yaml", [f"output_dir={folder / 'run'}"])
    template = folder / "chat.jinja"
    began_on = corpus.prepare(job, corpus.load_tokenizer(job)).training[0].shards
    template.write_text(template.read_text().replace("<e>", "<f>"))
    said = jobs.refusal(1, folder / "job.yaml", job.output_dir)
    assert "If not, the run began on wrong tokens" in said

    # With the cache of that release, the cause is certain.
    tasks = corpus.prepare(job, corpus.load_tokenizer(job)).training[0].tasks
    for task, shard in zip(tasks, began_on, strict=True):
        name = misread.former_name(task, Encoder(corpus.load_tokenizer(job)))
        Cache(job).load_or_write(name, [np.fromfile(shard.path, "<u4")], Findings())
    said = jobs.refusal(1, folder / "job.yaml", job.output_dir)
    assert "began on wrong tokens for" in said
    assert "One was 'u:9+1?<e>\\na:«10<e>»\\n'" in said


def test_a_model_that_was_pickled_whole_opens_and_trains():
    """Its layers are `delayed` with one step in their histories, `rowwise`, and left out."""
    stored = torch.load(RELEASED / "whole-model.pt", weights_only=False)
    model = stored["model"]
    recipes = [layer.recipe for layer in fp8dist.conversion_report(model).layers]
    assert recipes == ["delayed", "rowwise", None]
    y = model(stored["x"])
    torch.testing.assert_close(y, stored["y"])
    y.sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert model[0].input_amax_history.count_nonzero() == 2


@pytest.mark.parametrize("name", ["fused", "reusing", "frozen"])
def test_a_model_that_was_pickled_in_format_2_opens_and_trains(name):
    """A fused `delayed` block, a layer with `reuse_weight_cast`, and one frozen in float8."""
    stored = torch.load(RELEASED / "whole-models-2.pt", weights_only=False)
    model, expected = stored["models"][name]
    y = model(stored["x"])
    torch.testing.assert_close(y, expected)
    y.sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not torch.equal(model(stored["x"]), y)
    histories = [h for key, h in model.state_dict().items() if key.endswith("amax_history")]
    assert [history.count_nonzero() for history in histories] == [2] * 10 * (name == "fused")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_only_a_new_run_fuses_by_default(tmp_path, name):
    job, run = RELEASED / name / "job.yaml", RELEASED / name / "run"
    fuses = [load_job(job, [f"output_dir={folder}"]).float8.fuse for folder in (run, tmp_path)]
    assert fuses == [False, True]


def test_a_stored_run_resumes_from_a_job_file_that_has_begun_to_fuse(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "stored")
    outcome = jobs.launch(2, folder / "job.yaml", folder / "run", "float8.fuse=true")
    assert (outcome.code, "Resuming from" in outcome.output) == (0, True), outcome.output
