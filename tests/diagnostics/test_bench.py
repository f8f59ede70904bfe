import pytest
import torch
from typer.testing import CliRunner

from fp8dist.diagnostics import bench
from fp8dist.launch.cli import app
from fp8dist.launch.job import JobError
from tests.kernels import cublas


def run(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", "--tokens", "8", *arguments])


def test_each_shape_and_recipe_gets_a_row():
    result = run("16x32", "30x7", "--recipe", "delayed", "--recipe", "mxfp8")
    assert result.exit_code == 0, result.output
    rows = [line.split()[0] for line in result.output.splitlines()[3:]]
    assert rows == ["16x32", "delayed", "mxfp8", "30x7", "delayed", "mxfp8"]
    assert result.output.count("no gain: emulated") == 4
    assert "bf16" not in result.output  # a CPU is no place to beat it


def test_nvfp4_times_its_own_matmuls():
    with cublas.checking() as calls:
        result = run("30x7", "--recipe", "nvfp4")
    assert result.exit_code == 0, result.output
    assert {kind for kind, _ in calls} == {"nvfp4"}
    assert "emulated" not in result.output


@pytest.mark.parametrize(
    ("seconds", "native", "ending"),
    [
        (0.5, True, "2.00  gains"),
        (0.99, True, "1.01  no gain"),
        (0.5, False, "2.00  no gain: emulated here"),
    ],
)
def test_the_verdict(monkeypatch, seconds, native, ending):
    monkeypatch.setattr(bench, "time_in_turns", lambda *_: {"plain": 1.0, "float8": seconds})
    monkeypatch.setattr(bench, "matmul_path", lambda *_: "native" if native else "emulated")
    assert run("16x16", "--recipe", "rowwise").output.rstrip().endswith(ending)


def test_warm_up_and_outliers_do_not_count(monkeypatch):
    clock, costs = [0.0], iter([100, 1, 2, 50, 3, 2])

    def step():
        clock[0] += next(costs)

    monkeypatch.setattr(bench.time, "perf_counter", lambda: clock[0])
    assert bench.time_in_turns({"step": step}, torch.device("cpu")) == {"step": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["4096"], "Write INxOUT"), (["0x16"], "Write INxOUT"), (["--recipe", "rowise"], "rowwise")],
)
def test_bad_arguments_get_one_message(arguments, message):
    error = run(*arguments).exception
    assert isinstance(error, JobError)
    assert message in str(error)
