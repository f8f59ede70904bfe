"""The demo job on the GPU's path, under Triton's interpreter."""

import contextlib
import os
from unittest import mock

import pytest

from fp8dist.config import recipe_names
from fp8dist.kernels import loss, producers
from tests.kernels import cublas, interpreter

pytest.importorskip("triton", reason="Triton exists only for Linux")
STEPS = 3
# An interpreted program takes milliseconds, whatever it does.
SMALL = [
    "model.config.num_hidden_layers=1",
    "model.config.hidden_size=64",
    "model.config.intermediate_size=160",
    "data.sequence_length=32",
    "train.global_batch_size=2",
    "optimizer.warmup_steps=0",
    "validation.sequences=2",
]


def recipes(by_default):
    slow = pytest.mark.exhaustive
    cases = [r if r == by_default else pytest.param(r, marks=slow) for r in recipe_names()]
    return pytest.mark.parametrize("recipe", cases)


def train(recipe, folder, *overrides):
    """Runs the job in this process, and returns its metrics."""
    from tests.launch import jobs

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = [f"output_dir={folder}", f"float8.recipe={recipe}", f"train.steps={STEPS}"]
    arguments += ["train.dtype=bfloat16", *overrides]
    code, output = jobs._work(str(jobs.TINY), arguments, contextlib.nullcontext)
    assert code == 0, output
    return jobs.trajectory(jobs.metrics(folder))


def only_exact_kernels():
    """Leaves out those whose sums and exponentials differ from PyTorch's in float32's last bit."""
    stack = contextlib.ExitStack()
    for operation in (loss, producers):
        stack.enter_context(mock.patch.object(operation, "_uses_triton", return_value=False))
    return stack


def train_interpreted(recipe, folder):
    from tests.kernels.test_triton import launches

    runs, cast = {}, "quantize_nvfp4" if recipe == "nvfp4" else "quantize"
    for name in ("triton", "all triton", "reference"):
        backend = name.split()[-1]
        chosen = only_exact_kernels() if name == "triton" else contextlib.nullcontext()
        # The stand-in for cuBLAS sums in float64, so the operands' strides change no bit.
        with chosen, mock.patch.dict(os.environ, FP8DIST_BACKEND=backend), cublas.checking():
            with launches() as names:
                runs[name] = train(recipe, folder / name, *SMALL)
            assert ({cast, "rotate"} <= set(names)) == (backend == "triton")
            assert ({"loss_gradient", "rms_norm", "gated"} <= set(names)) == (name == "all triton")
    return runs


@recipes(by_default="delayed")
def test_the_interpreted_kernels_give_the_references_losses(recipe, tmp_path):
    runs = interpreter.run(train_interpreted, recipe=recipe, folder=tmp_path)
    assert runs["triton"] == runs["reference"]
    for got, wanted in zip(runs["all triton"], runs["reference"], strict=True):
        assert got == pytest.approx(wanted, rel=1e-3)
    (_, first, *_), *_, (last_step, last, *_) = runs["triton"]
    assert last_step == STEPS
    assert last < first
