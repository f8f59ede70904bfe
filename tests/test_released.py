"""What a release has promised keeps working: its names, and the run folders that it wrote."""

import enum
import inspect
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


def python_names(package):
    for name in package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        if isinstance(value, enum.EnumMeta):
            yield from (f"{path}.{member.name} = {member.value}" for member in value)
            continue
        own = {"__init__": value}
        if inspect.isclass(value):
            ours = [base for base in value.__mro__ if base.__module__.startswith("fp8dist")]
            own = {name: member for base in ours for name, member in vars(base).items()}
        is_built_by_users = "__init__" in own and value is not fp8dist.Float8Tensor
        yield path + (signature(value) if is_built_by_users else "")
        for member in own.keys() - getattr(value, "__dataclass_fields__", {}).keys():
            if not member.startswith("_"):
                found = getattr(value, member)
                yield f"{path}.{member}{signature(found) if callable(found) else ''}"


def test_the_public_names_are_those_on_record():
    """Record what you add. A line may go only if programs that relied on it still work."""
    commands = typer.main.get_command(app).commands
    names = [
        *python_names(fp8dist),
        *python_names(parallel_styles),
        *(f"command {c} {p.opts[0]}" for c, command in commands.items() for p in command.params),
        *(f"job key {key}" for key in Job(output_dir="run", model={}).flat()),
    ]
    recorded = (RELEASED / "names.txt").read_text().splitlines()
    assert not set(names) - set(recorded)
    assert not [old for old in recorded if not any(still_serves(old, name) for name in names)]


def still_serves(old, new):
    """Whether `new` is `old`, or its signature with more optional keywords."""
    if "(" not in old:  # a class that took its base's arguments alone
        return old == new.partition("(")[0]
    if new.partition("(")[0] != old.partition("(")[0]:
        return old == new
    before, now = (line[:-1].partition("(")[2].split(", ") for line in (old, new))
    added = [parameter for parameter in now if parameter not in before]
    keywords = now[now.index("*") :] if "*" in now else []
    is_optional_keyword = [p in keywords and p.endswith(("=", "*")) for p in added]
    return [p for p in now if p in before] == before and all(is_optional_keyword)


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
    began_on = corpus.prepare(job, corpus.load_tokenizer(job)).made
    template.write_text(template.read_text().replace("<e>", "<f>"))
    said = jobs.refusal(1, folder / "job.yaml", job.output_dir)
    assert "If not, the run began on wrong tokens" in said

    # With the cache of that release, the cause is certain.
    for (task, _), (_, shard) in zip(
        corpus.prepare(job, corpus.load_tokenizer(job)).made, began_on, strict=True
    ):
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


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_new_run_fuses_by_default(tmp_path, name):
    job, run = RELEASED / name / "job.yaml", RELEASED / name / "run"
    fuses = [load_job(job, [f"output_dir={folder}"]).float8.fuse for folder in (run, tmp_path)]
    assert fuses == [False, True]


def test_a_stored_run_resumes_from_a_job_file_that_has_begun_to_fuse(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "stored")
    outcome = jobs.launch(2, folder / "job.yaml", folder / "run", "float8.fuse=true")
    assert (outcome.code, "Resuming from" in outcome.output) == (0, True), outcome.output
