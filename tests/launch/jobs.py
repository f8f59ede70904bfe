"""Runs jobs on the pooled ranks, or in real processes where those are the point."""

import contextlib
import functools
import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import torch

from fp8dist.launch.distributed import mesh, world
from fp8dist.launch.eval import run as evaluation
from fp8dist.launch.eval.subject import load_subject
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.run import worker
from tests import ranks

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
TINY = ROOT / "configs" / "tiny.yaml"
TOY = HERE / "toy.yaml"
FP8DIST = [sys.executable, "-c", "from fp8dist.launch.cli import main; main()"]
PATIENCE = 300
ONE_BLOCK = "model.config.num_hidden_layers=1"
"""A small job's time goes with its blocks, micro-batches and ranks, and hardly with its width."""


class Outcome(NamedTuple):
    code: int
    output: str
    """What all ranks printed."""


def launch(world_size, job, folder, *overrides, during=contextlib.nullcontext):
    """Runs a job as a worker would, inside the context `during()` on each rank."""
    return as_written(world_size, job, f"output_dir={folder}", *overrides, during=during)


def as_written(world_size, job, *overrides, during=contextlib.nullcontext):
    """Like `launch`, in the job's own `output_dir`."""
    return _on_ranks(world_size, job, overrides, during)


def evaluate(world_size, name, *overrides, during=contextlib.nullcontext):
    """Runs `fp8dist eval` as its workers would."""
    work = functools.partial(evaluation.evaluate, str(name))
    return _on_ranks(world_size, name, overrides, during, work, load_subject)


def evaluated(world_size, name, *overrides):
    """The loss that it prints."""
    outcome = evaluate(world_size, name, *overrides)
    assert outcome.code == 0, outcome.output
    return float(re.search(r"^validation loss (\S+)", outcome.output, re.M)[1])


def _on_ranks(world_size, job, overrides, *how):
    arguments = ["parallel.timeout=120", *map(str, overrides)]
    codes, outputs = zip(*ranks.run(world_size, _work, str(job), arguments, *how), strict=True)
    assert len(set(codes)) == 1, f"the ranks disagree: {codes}"
    return Outcome(codes[0], "".join(outputs))


def train(world_size, job, folder, *overrides, **options):
    """Like `launch`, for a job that must succeed. Returns its metrics."""
    outcome = launch(world_size, job, folder, *overrides, **options)
    assert outcome.code == 0, outcome.output
    return metrics(folder)


def refusal(world_size, job, folder, *overrides, **options):
    """Like `launch`, for a job that must stop with one message. Returns it."""
    return only_error(launch(world_size, job, folder, *overrides, **options))


def only_error(outcome):
    errors = [line for line in outcome.output.splitlines() if line.startswith("error: ")]
    assert (outcome.code, len(errors)) == (2, 1), outcome.output
    assert "Traceback" not in outcome.output
    return errors[0]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(records):
    return [record["loss"] for record in records]


def trajectory(records):
    """All that must repeat bit for bit."""
    keys = ("step", "loss", "grad_norm", "lr")
    return [[*(record[key] for key in keys), record.get("val_loss", 0)] for record in records]


@contextlib.contextmanager
def counting_graphs():
    """For `during`: compiles no further than Dynamo, and prints the number of its graphs."""
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()
    torch.compiler.reset()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=counter)):
        yield
    print(f"{counter.frame_count} graphs")


def traced_but_not_lowered():
    """For `during`: compiles without Inductor."""
    return mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager"))


def fake_mesh(rank=0, dp=1, tp=1):
    """As much of a mesh as `Batches` asks about."""
    layout = Layout(dp_shard=dp, tp=tp)
    return mock.Mock(device_type="cpu", layout=layout, dp_rank=rank // tp, cp_rank=0)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def _work(job, arguments, during, *command):
    output = io.StringIO()
    with (
        mock.patch.object(worker, "connect", _connect),
        mock.patch.object(mesh, "init_device_mesh", _init_device_mesh),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        during(),
    ):
        code = worker.run(job, arguments, *command)
    return code, output.getvalue()


# A pool runs many jobs, and new groups for each would use up its sockets.
_connect = functools.cache(world.connect)
_init_device_mesh = functools.cache(mesh.init_device_mesh)


class Process(contextlib.AbstractContextManager):
    """A command whose whole tree is ended when the block is left."""

    def __init__(self, command, cwd, **env):
        self.log = cwd / f"log-{time.monotonic_ns()}"
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        env = {**os.environ, **defaults, "CUDA_VISIBLE_DEVICES": "", **env}
        with self.log.open("w") as log:
            self.popen = psutil.Popen(
                [*map(str, command)], cwd=cwd, env=env, stdout=log, stderr=subprocess.STDOUT
            )
        self.tree = {self.popen}

    def wait_for(self, path):
        deadline = time.monotonic() + PATIENCE
        while not path.exists():
            assert self.popen.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        self.members()

    def members(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.tree.update(self.popen.children(recursive=True))
        return self.tree

    def finish(self):
        return Outcome(int(self.popen.wait(PATIENCE)), self.log.read_text())

    def __exit__(self, *_):
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.popen.wait()


def execute(command, cwd, **env):
    with Process(command, cwd, **env) as process:
        return process.finish()


def can_unshare(*flags):
    """Whether this user may make these kinds of namespace."""
    try:
        return subprocess.run(["unshare", "-r", *flags], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
