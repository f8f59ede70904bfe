"""All that needs a GPU, in six stages and within ten minutes. See docs/gpu-check.md.

python -m gpu_check [job] [graphs] [speed] [tests] [ranks] [settings]
"""

import argparse
import importlib.util
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# Every task's process imports this file, so torch waits for the functions that need it.
from benchmarks.phantom import process
from gpu_check.compare import GRAPHED, GRAPHED_ON_TWO_CARDS, LAYOUTS
from gpu_check.tasks import Results, Task, run_tasks


class Size(NamedTuple):
    """How much the stages do. The defaults are for an 80 GB card."""

    width: int = 4096
    layers: int = 4
    sequence_length: int = 8192
    steps: int = 30
    layer: tuple = (16384, 4096, 14336)
    """Tokens, inputs and outputs."""
    cast: tuple = (32768, 14336)
    fused: tuple = (8192, 4096, 14336, 128256)
    """Tokens, width, hidden width and vocabulary."""
    experts: tuple = ()
    """The fields of `benchmarks.experts.Sizes`, which has the defaults."""
    mixtures: tuple = (
        ("Qwen3-30B-A3B", (8192, 128, 8, 2048, 768)),
        ("DeepSeek-V3", (16384, 8, 2, 7168, 2048)),
    )
    """Those fields again, for the layers on which the matmul's settings are timed."""
    gated: tuple = (8192, 14336)
    settings: int | None = None
    """How many settings of each kernel are timed. By default all."""
    recipes: tuple = ()
    """For the casts, the layers and `doctor`. By default all."""
    job_recipes: tuple = ("rowwise", "tensorwise")
    compile: bool = True
    torchrun: bool = True
    """Whether the job that resumes goes through `fp8dist train`."""
    test_processes: int = 8


TINY = Size(
    width=128,
    layers=1,
    sequence_length=16,
    steps=2,
    layer=(32, 32, 64),
    cast=(32, 64),
    fused=(32, 128, 64, 80),
    experts=(16, 2, 1, 32, 16),
    mixtures=(("tiny", (16, 2, 1, 32, 16)),),
    gated=(32, 64),
    settings=2,
    recipes=("delayed", "rowwise"),
    job_recipes=("rowwise",),
    test_processes=1,
)


def job_tasks(size, device, scratch):
    modes = (False, True) if size.compile else (False,)
    timed = [
        Task(
            f"{recipe.replace('none', 'bf16')}, {'compiled' if compile else 'eager'}",
            "gpu_check.job:time_job",
            (size, scratch, recipe, compile),
        )
        for recipe in ("none", *size.job_recipes)
        for compile in modes
    ]
    if size.compile and importlib.util.find_spec("torchao"):
        timed.append(Task("torchao, compiled", "gpu_check.job:time_torchao", (size, scratch)))
    resume = "gpu_check.job:resume_and_export"
    compare = Task("float8 against bf16", "gpu_check.compare:jobs", (size, scratch))
    return [*timed, Task("resume and export", resume, (size, scratch))], compare


def speed_tasks(size, device, scratch):
    casts = [
        Task(f"casts, {recipe}", "gpu_check.casts:measure", (recipe, size.cast, device))
        for recipe in size.recipes
        if recipe != "rowwise_with_gw_hp"  # it has no cast that rowwise lacks
    ]
    layers = [
        Task(
            f"layer, {recipe}",
            "gpu_check.layer:measure",
            (recipe, size.layer, device, size.compile),
        )
        for recipe in size.recipes
    ]
    experts = [
        Task(f"experts, {recipe}", "gpu_check.experts:measure", (recipe, size.experts, device))
        for recipe in size.recipes
    ]
    fused = Task("between the layers", "gpu_check.fused:measure", (size.fused, device))
    return [*casts, fused, *layers, *experts], None


def correctness_tasks(size, device, scratch):
    doctors = [
        Task(f"doctor, {recipe}", "gpu_check.correctness:doctor", (recipe, device))
        for recipe in size.recipes
    ]
    count = size.test_processes
    tests = [
        Task(f"tests, part {part + 1} of {count}", "gpu_check.correctness:run_tests", (part, count))
        for part in range(count)
    ]
    return doctors + tests, None


def rank_tasks(size, device, scratch):
    small = size._replace(
        width=min(size.width, 1024),
        sequence_length=min(size.sequence_length, 1024),
        steps=min(size.steps, 8),
    )
    tasks = [
        Task(f"{name}, rank {rank}", "gpu_check.job:share_card", (small, scratch, name, rank))
        for name, layout in LAYOUTS.items()
        for rank in range(layout.ranks)
    ]
    return tasks, Task("two ranks against one", "gpu_check.compare:ranks", (scratch,))


def graph_tasks(size, device, scratch):
    import torch

    if device == "cpu":
        return [
            Task("graphs", "builtins:print", ("A CPU has none, so nothing was compared.",))
        ], None
    main = size._replace(steps=min(size.steps, 12))
    small = main._replace(width=min(size.width, 1024), layers=min(size.layers, 2))
    names = [name for name in GRAPHED if size.compile or name != "compiled"]
    tasks = [
        Task(name, "gpu_check.job:with_and_without_graphs", (small if at else main, scratch, name))
        for at, name in enumerate(names)
    ]
    for name in GRAPHED_ON_TWO_CARDS if torch.cuda.device_count() > 1 else ():
        names.append(name)
        tasks.append(Task(name, "gpu_check.job:graphs_on_two_cards", (small, scratch, name)))
    return tasks, Task("graphs against eager", "gpu_check.compare:graphs", (names, scratch))


def setting_tasks(size, device, scratch):
    matmuls = [
        Task(
            f"matmul, {recipe}, {model}",
            "gpu_check.settings:time_matmul",
            (recipe, sizes, device, size.settings),
        )
        for model, sizes in size.mixtures
        for recipe in ("blockwise", "tensorwise")
        if recipe in size.recipes or recipe == "blockwise"
    ]
    gated = [
        Task(
            f"gated, {recipe}",
            "gpu_check.settings:time_gated",
            (recipe, size.gated, device, size.settings),
        )
        for recipe in ("rowwise", "tensorwise", "blockwise")
        if recipe in size.recipes
    ]
    return matmuls + gated, None


class Stage(NamedTuple):
    title: str
    share: float
    """Of the time. What a stage leaves unused goes to the later ones."""
    plan: Callable
    """Gives the tasks, and the one that then compares their results, if any."""


STAGES = {
    "job": Stage("The main job", 4.5, job_tasks),
    "graphs": Stage("CUDA graphs against eager steps", 1.5, graph_tasks),
    "speed": Stage("Kernels, one layer, and one of experts", 2, speed_tasks),
    "tests": Stage("doctor and the GPU tests", 2, correctness_tasks),
    "ranks": Stage("Two ranks that share the card", 1, rank_tasks),
    "settings": Stage("Settings of the matmul and the gated kernels", 1, setting_tasks),
}
_COMPARE_SECONDS = 20


def check(names, size, device, out, seconds):
    """Runs the named stages, and returns the names of the tasks that failed."""
    from fp8dist.config import recipe_names
    from fp8dist.diagnostics import environment
    from fp8dist.diagnostics.device import find_device
    from fp8dist.kernels import hardware

    size = size._replace(recipes=size.recipes or tuple(recipe_names()))
    results, deadline = Results(out), time.monotonic() + seconds
    can_fork = device == "cpu" or process.is_loaded()  # a real driver does not survive one
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    on = find_device(device)
    if "nvfp4" in hardware.support(on).kinds:  # where an emulated job would say nothing of speed
        size = size._replace(job_recipes=("mxfp8", "nvfp4"))
    found = environment.summary(on) | environment.details(on)
    results.write(f"# GPU check, {time.strftime('%Y-%m-%d %H:%M')}\n")
    results.write("".join(f"    {name}: {value}\n" for name, value in found.items()))
    for index, name in enumerate(names):
        stage = STAGES[name]
        share = stage.share / sum(STAGES[later].share for later in names[index:])
        results.write(f"## {stage.title}\n")
        with tempfile.TemporaryDirectory(prefix="fp8dist-gpu-check-") as folder:
            scratch = Path(folder)
            tasks, compare = stage.plan(size, device, scratch)
            run_tasks(tasks, results, scratch, context, share * (deadline - time.monotonic()))
            if compare:
                run_tasks([compare], results, scratch, context, _COMPARE_SECONDS)
    results.write(f"Failed: {'; '.join(results.failed)}." if results.failed else "All passed.")
    return results.failed


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--minutes", type=float, default=9, help="for all the stages together")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--eager", action="store_true", help="compile no job and no peer")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage '{unknown[0]}'. Choose from: {', '.join(STAGES)}.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.tiny:
        parser.error("PyTorch sees no GPU. With --tiny the stages run on the CPU.")
    # Each of a dozen processes would otherwise start threads and compilers for every core.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the tasks end too
    multiprocessing.set_forkserver_preload(["gpu_check.job", "transformers.modeling_utils"])
    size = (TINY if args.tiny else Size())._replace(compile=not args.eager)
    sys.exit(bool(check(args.stages or [*STAGES], size, device, args.out, 60 * args.minutes)))
