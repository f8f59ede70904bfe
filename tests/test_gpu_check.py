"""Every stage of `make gpu-check` at a tiny size, so that no typo wastes a GPU's time."""

import contextlib
import json
import multiprocessing
import os
import time
from unittest import mock

import pytest

from gpu_check import compare, stages, turns
from gpu_check.tasks import Results, Task, run_tasks
from tests import conftest, ranks  # noqa: F401  (ranks has the fork server preload the imports)
from tests.kernels.test_grouped import under_the_interpreter

CONTEXT = multiprocessing.get_context("forkserver")
SAYS = {
    "job": ["tokens/s", "rowwise-eager", "resumed", "transformers loads the bf16 export"],
    "speed": ["both ways", "of a copy", "loss, gradient", "times bf16", "grouped matmul"],
    "tests": ["All checks passed", "skipped"],
    "graphs": ["A CPU has none"],
    "ranks": ["FSDP with float8 reduction  ", "tensor parallel  "],
    "settings": ["Settings(tile=", "TFLOP/s in 6", "a tile of 32×128", "nothing was compared"],
}


def run_stage(stage, size, out):
    if stage in ("speed", "settings"):
        pytest.importorskip("triton", reason="Triton exists only for Linux")
    failed = stages.check([stage], size, "cpu", out, 500)
    results = (out / "results.md").read_text()
    assert not failed, results
    assert [text for text in SAYS[stage] if text not in results] == []
    return results


@pytest.mark.parametrize("stage", stages.STAGES)
def test_a_stage(tmp_path, stage):
    run_stage(stage, stages.TINY._replace(compile=False, torchrun=False), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stage", "said"), [("job", "torchao, compiled**: ok"), ("speed", "torchao")]
)
def test_a_stage_with_compile_and_torchrun(tmp_path, stage, said):
    assert said in run_stage(stage, stages.TINY, tmp_path)


def test_a_setting_with_another_result_fails():
    @under_the_interpreter
    def _():
        from fp8dist.kernels.producers.kernels import GELU
        from gpu_check import settings

        arguments, launch = ("tensorwise", (40, 64), "cpu", 2), settings.Launch
        settings.time_gated(*arguments)

        def gelu_in_low_tiles(*arguments, **options):
            *others, activation, rows, cols = arguments
            return launch(*others, GELU if rows == 32 else activation, rows, cols, **options)

        with (
            mock.patch.object(settings, "Launch", gelu_in_low_tiles),
            pytest.raises(SystemExit, match="differ from the default's: a tile of 32×128"),
        ):
            settings.time_gated(*arguments)


def test_tasks_go_on_after_a_crash_a_hang_or_a_missing_package(tmp_path):
    tasks = [
        Task("lacks", "no_such_package:function"),
        Task("hangs", "time:sleep", (600,)),
        Task("raises", "builtins:int", ("a typo",)),
        Task("dies", "os:_exit", (7,)),
        Task("works", "builtins:print", ("a figure",)),
    ]
    run_tasks(tasks[1:2], results := Results(tmp_path), tmp_path, CONTEXT, 0.2)
    run_tasks(tasks[:1] + tasks[2:], results, tmp_path, CONTEXT, 300)
    assert sorted(results.failed) == ["dies", "hangs", "lacks", "raises"]
    text = (tmp_path / "results.md").read_text()
    for said in ("lacks no_such_package", "stopped before", "'a typo'", "exit code 7", "a figure"):
        assert said in text


def take_a_turn(log):
    for turn in (turns.building, turns.timing):
        with turn(), log.open("a", buffering=1) as file:
            file.write(f"{turn.__name__} ")
            file.flush()
            time.sleep(0.1)
            file.write("done ")


def test_nothing_runs_beside_a_timing(tmp_path):
    task = Task("turn", f"{__name__}:take_a_turn", (tmp_path / "turns",))
    run_tasks([task] * 3, Results(tmp_path), tmp_path, CONTEXT, 300)
    events = (tmp_path / "turns").read_text().split()
    timings = [at for at, event in enumerate(events) if event == "timing"]
    assert len(timings) == 3
    assert all(events[:at].count("done") == at / 2 and events[at + 1] == "done" for at in timings)


def test_a_missing_test_package_does_not_stop_the_other_tests(tmp_path):
    test = "import pytest\n@pytest.mark." + "gpu\ndef test_it(): pass\n"
    (tmp_path / "test_a.py").write_text("import no_such_package\n" + test)
    (tmp_path / "test_b.py").write_text(test)
    task = Task("tests", "gpu_check.correctness:run_tests", (0, 1, tmp_path))
    run_tasks([task], results := Results(tmp_path), tmp_path, CONTEXT, 300)
    text = (tmp_path / "results.md").read_text()
    assert (results.failed, "1 passed" in text, "no_such_package" in text) == (
        ["tests"],
        True,
        True,
    )


def test_a_doubled_gradient_fails_the_comparison(tmp_path):
    for name in compare.LAYOUTS:
        (folder := compare.layout_folder(tmp_path, name)).mkdir()
        step = {"loss": 1, "grad_norm": 2 if name == "FSDP" else 1}
        (folder / "metrics.jsonl").write_text(json.dumps(step))
    with pytest.raises(SystemExit, match="The limits are"):
        compare.ranks(tmp_path)


@pytest.mark.parametrize("second_loss", [2, 2.02])
def test_a_graph_that_strays_from_the_eager_losses_fails_the_comparison(tmp_path, second_loss):
    for on, losses in ((False, (3, 2)), (True, (3, second_loss))):
        (folder := compare.layout_folder(tmp_path, f"a job {on}")).mkdir()
        steps = ({"loss": loss, "grad_norm": 1, "tokens_per_second": 9} for loss in losses)
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    with contextlib.nullcontext() if second_loss == 2 else pytest.raises(SystemExit):
        compare.graphs(["a job"], tmp_path)


@pytest.mark.parametrize(
    ("markers", "visible"),
    [("not exhaustive", ""), ("not gpu", ""), ("gpu or exhaustive", ""), ("gpu", "0")],
)
def test_only_gpu_tests_see_the_card(markers, visible):
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"):
        conftest.pytest_configure(mock.Mock(getoption=lambda _: markers))
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
