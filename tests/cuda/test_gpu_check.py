"""`make gpu-check` gets through its stages on a card, so that no typo wastes a real one's time."""

import contextlib
import io
import os
import re
import sys
from unittest import mock

import pytest

from benchmarks.phantom import process
from benchmarks.phantom.build import ROOT
from tests.cuda import cards


def failures(out, *arguments, gpus=1):
    """The tasks that fail, and the results."""
    words = " ".join([*arguments, f"--tiny --out {out} --minutes 30"])
    command = ["make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={words}"]
    with mock.patch.dict(os.environ, PHANTOM_GPUS=str(gpus)):
        process.run(command, values=True)
    results = (out / "results.md").read_text()
    assert "device: cuda (phantom sm_90" in results
    assert re.search(r"^(All passed|Failed: .*)\.$", results, re.M), results
    return re.findall(r"^\*\*(.*)\*\*: FAILED", results, re.M), results


def test_the_job_the_timings_and_two_ranks(tmp_path):
    failed, results = failures(tmp_path, "job graphs speed ranks settings --eager")
    assert failed == ["graphs against eager", "two ranks against one"], results  # by their values
    assert "The limits are" in results
    for said in ("rowwise-eager", "loads the bf16 export", "rowwise (native)", "grouped matmul"):
        assert said in results
    assert "tma=True" in results
    assert results.count("times the speed without graphs") == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("sm", [89, 90, 100, 120])
def test_every_setting_builds_at_its_real_size(sm):
    def work():
        from gpu_check import settings, stages

        with contextlib.redirect_stdout(io.StringIO()) as said:
            settings.time_matmul("blockwise", stages.Size().mixtures[0][1], "cuda")
            settings.time_gated("rowwise", stages.Size().gated, "cuda")
        return said.getvalue()

    said = cards.run(work, sm=sm)
    assert ("tma=True" in said, "does not fit" in said) == (sm >= 90, sm == 120), said
    assert "registers=64" in said


@pytest.mark.exhaustive
def test_graphs_on_two_cards(tmp_path):
    failed, results = failures(tmp_path, "graphs --eager", gpus=2)
    assert failed == ["graphs against eager"], results  # by their values
    assert results.count("times the speed without graphs") == 5


@pytest.mark.exhaustive
def test_what_it_compiles(tmp_path):
    failed, results = failures(tmp_path, "job speed")
    assert not failed, results
    assert "rowwise-compiled" in results
    assert "times compiled torchao" in results


@pytest.mark.exhaustive
@pytest.mark.timeout(1900)
def test_doctor_and_the_gpu_tests_fail_only_by_their_values(tmp_path):
    _, results = failures(tmp_path, "tests")
    assert re.search(r"\d+ failed, \d+ passed", results), results
    errors = set(re.findall(r"^    E   +(\w+(?:Error|Exception))\b", results, re.M))
    assert errors == {"AssertionError"}
    assert "Traceback" not in results
