"""`fp8dist doctor`: what a device runs natively, and whether its numbers are right."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import torch

from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics import environment
from fp8dist.diagnostics.device import find_device, grouped_path, matmul_path, quiet_emulation
from fp8dist.diagnostics.kernel_checks import (
    check_nvfp4,
    check_optimizer,
    check_reduction,
    recipe_checks,
)
from fp8dist.diagnostics.producer_checks import (
    check_combine,
    check_gates,
    check_loss,
    check_norms,
    check_rotations,
)
from fp8dist.kernels import backend, hardware
from fp8dist.kernels.matmul import dense

_SCALES_AFTER = "the tensorwise matmul writes a float32 product, which is scaled afterwards"
_FLAWS: dict[hardware.Flaw, tuple[str, str]] = {
    "rowwise spills": (
        "rowwise matmul spills registers here without fast accumulation, as in backward",
        _SCALES_AFTER,
    ),
    "rowwise hangs": (
        "rowwise matmul can hang here on a side stream, before torch 2.12",
        _SCALES_AFTER,
    ),
    "grouped spills": (
        "grouped matmul spills registers for small experts without fast accumulation",
        "it runs all the same",
    ),
}
"""What is wrong, and what runs if Triton cannot."""


class _Report:
    """Prints its lines. A file gets them too, along with the notes."""

    def __init__(self, file: TextIO | None) -> None:
        self.file = file

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.note(line)

    def note(self, line: str) -> None:
        if self.file:
            print(line, file=self.file, flush=True)  # the next check may end the process


def doctor(
    device: str | None = None, *, out: Path | None = None, recipes: Sequence[str] = ()
) -> bool:
    """Prints the report, and returns whether every check passed. `out` gets a fuller one."""
    with out.expanduser().open("w", encoding="utf-8") if out else nullcontext() as file:
        report = _Report(file)
        try:
            return _examine(find_device(device), recipes or recipe_names(), report)
        except BaseException:
            report.note(traceback.format_exc())
            raise


def _examine(on: torch.device, recipes: Sequence[str], report: _Report) -> bool:
    for name, value in environment.summary(on).items():
        report.say(f"{name:<8}{value}")
    if report.file:
        report.note("".join(f"\n{k}: {v}" for k, v in environment.details(on).items()))
    report.say(f"\n{'recipe':<20}{'matmuls':<15}{'grouped':<15}checks")
    failures: list[str] = []
    for recipe in recipes:
        config = named_recipe(recipe)
        verdicts = _run(recipe, recipe_checks(config, on), report, failures)
        paths = f"{matmul_path(config, on):<15}{grouped_path(config, on, (512, 2048)):<15}"
        report.say(f"{recipe:<20}{paths}{verdicts}")
    checks = {"sums": functools.partial(check_reduction, on)}
    report.say(f"{'float8_reduce':<50}{_run('float8_reduce', checks, report, failures)}")
    checks = {"steps": functools.partial(check_optimizer, on)}
    report.say(f"{'Float8AdamW':<50}{_run('Float8AdamW', checks, report, failures)}")
    configs = [named_recipe(recipe) for recipe in recipes]
    checks = {
        "norms": functools.partial(check_norms, configs, on),
        "gated activations": functools.partial(check_gates, configs, on),
        "rotary embedding": functools.partial(check_rotations, on),
    }
    report.say(f"{'fuse':<50}{_run('fuse', checks, report, failures)}")
    checks = {
        "loss": functools.partial(check_loss, on),
        "sum of experts": functools.partial(check_combine, on),
        "nvfp4 weights": functools.partial(check_nvfp4, on),
    }
    report.say(f"{'other':<50}{_run('other', checks, report, failures)}")
    has_triton = backend.uses_triton(torch.empty(0, device=on))
    for flaw, otherwise in map(_FLAWS.__getitem__, hardware.support(on).flaws):
        instead = "Triton's runs in its place" if has_triton else f"Without Triton, {otherwise}"
        report.say(f"\nPyTorch's {flaw}.\n{instead}.")
    if failures:
        report.say("\n".join(["", *failures]))
        report.say(
            "\nDo not train on this device with a recipe that failed. FP8DIST_BACKEND=reference"
        )
        report.say("avoids the Triton kernels, and emulate=True the native matmuls.")
    else:
        report.say(f"\nAll checks passed. An emulated matmul {dense.cost_of_emulation(on)}.")
    return not failures


def _run(
    subject: str, checks: Mapping[str, Callable[[], None]], report: _Report, failures: list[str]
) -> str:
    """Returns the verdicts of the checks, and adds what went wrong to `failures`."""
    verdicts = []
    for name, check in checks.items():
        with warnings.catch_warnings(record=True) as warned, quiet_emulation():
            try:
                check()
                verdicts.append(f"{name} ok")
            except Exception as error:  # a kernel that fails to build is a finding too
                verdicts.append(f"{name} FAILED")
                failures.append(f"{subject}, {name}: {type(error).__name__}: {error}")
                report.note(traceback.format_exc())
        for warning in warned:
            report.say(f"warning: {warning.message}")
    return ", ".join(verdicts)


if __name__ == "__main__":  # for an environment without the command line's dependencies
    sys.exit(0 if doctor(out=Path(sys.argv[1]) if sys.argv[1:] else None) else 1)
