"""Jobs in real processes under real torchrun agents: installs, crashes, signals and nodes."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fp8dist.launch.run import worker
from tests.launch import jobs
from tests.launch.jobs import FP8DIST, HERE, ROOT, TOY, Process, execute, train, trajectory

FAULTY = (f"model.factory={HERE}/faults.py:model", "model.config.dropout=0.1")
COMMAND = [*FP8DIST, "train", TOY, "output_dir=run", *FAULTY, "float8.recipe=delayed"]


def unbroken(world_size, tmp_path, *overrides):
    overrides = (FAULTY[1], "float8.recipe=delayed", *overrides)
    return trajectory(train(world_size, TOY, tmp_path / "unbroken", *overrides))


def test_a_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("fp8dist", "launch", "parallel_styles", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--no-index", "-q", "--target", site, source], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fp8dist"}

    # Under the editable install, a module that the wheel lacks would still be found.
    modules = {
        path.relative_to(ROOT)
        for top in ("launch", "parallel_styles")
        for path in (ROOT / top).rglob("*.py")
    }
    assert all((site / "fp8dist" / module).exists() for module in modules)
    command = [sys.executable, site / "bin" / "fp8dist", "train", "tiny", "train.steps=2"]
    outcome = execute(command, tmp_path, PYTHONPATH=str(site))
    assert outcome.code == 0, outcome.output
    assert "on 2 × cpu" in outcome.output
    assert len(jobs.metrics(tmp_path / "runs" / "tiny")) == 2


def test_torchrun_itself_shows_one_message_for_a_wrong_key(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    outcome = execute([*torchrun, "-m", "fp8dist.launch", TOY, "train.step=2"], tmp_path)
    assert outcome.code != 0
    assert outcome.output.count("Did you mean 'train.steps'?") == 1
    assert "/".join(Path(worker.__file__).parts[-2:]) not in outcome.output  # in no traceback


def test_elastic_restarts_survive_kills_mid_step_and_mid_save(tmp_path):
    outcome = execute([*COMMAND, "--max-restarts", 2], tmp_path, FAULTS="kill:4 kill_in_save:6")
    assert outcome.code == 0, outcome.output
    resumed = [line[-1] for line in outcome.output.splitlines() if line.startswith("Resuming")]
    assert resumed == ["2", "4"]
    assert trajectory(jobs.metrics(tmp_path / "run")) == unbroken(2, tmp_path)
    assert not list((tmp_path / "run").rglob("*.partial"))


LONG = ("train.steps=100_000", "checkpoint.every=0")


def assert_saved_its_last_step(run):
    last = jobs.metrics(run)[-1]["step"]
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{last:08d}"]


def test_a_running_job_keeps_its_folder_and_saves_when_slurm_signals_all_of_it(tmp_path):
    run, wandb = tmp_path / "run", {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    wandb |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    with Process([*COMMAND, *LONG, "log.wandb=a"], tmp_path, FAULTS="pause:3", **wandb) as job:
        job.wait_for(tmp_path / "pause:3")
        before = {
            path: bytes_ for path, bytes_ in jobs.snapshot(run).items() if "wandb" not in path.parts
        }
        assert "is in use by a running job" in jobs.refusal(1, TOY, run)
        assert before.items() <= jobs.snapshot(run).items()

        for member in job.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        time.sleep(1)  # so that W&B's process is gone before the step ends
        (tmp_path / "pause:3").unlink()
        outcome = job.finish()
    assert outcome.code == 143, outcome.output
    assert "Traceback" not in outcome.output
    assert_saved_its_last_step(run)


@pytest.mark.parametrize("prefix", [[], pytest.param(["nohup"], marks=pytest.mark.exhaustive)])
def test_a_job_saves_when_its_terminal_is_gone(tmp_path, prefix):
    terminal, ours = os.openpty()
    on_it = ["sh", "-c", f'exec "$@" >{os.ttyname(ours)} 2>&1', "sh", *prefix, *COMMAND, *LONG]
    one_rank = ("--nproc-per-node=1", "log.every=1")
    with Process([*on_it, *one_rank], tmp_path, FAULTS="pause:2", TERM="dumb") as job:
        job.wait_for(tmp_path / "pause:2")
        os.close(terminal)
        os.close(ours)
        for _ in ("from the terminal", "from its shell"):
            job.popen.send_signal(signal.SIGHUP)
            time.sleep(0.5)
        (tmp_path / "pause:2").unlink()
        assert job.finish().code == 143
    assert_saved_its_last_step(tmp_path / "run")


@pytest.mark.exhaustive
def test_a_node_that_joins_waits_for_a_long_step_to_be_saved(tmp_path):
    flags = ["--nnodes=1:2", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-id=test"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{Loopback().port()}", "--local-addr=127.0.0.1"]
    flags += ["--rdzv-conf", "last_call_timeout=1"]
    command = [*COMMAND, "checkpoint.every=0", *flags]
    with Process(command, tmp_path, FAULTS="pause:3") as first:
        first.wait_for(tmp_path / "pause:3")
        with Process(command, tmp_path, FAULTS="") as second:
            time.sleep(60)  # the second agent's start, and then torchrun's own 30 s
            (tmp_path / "pause:3").unlink()
            outcomes = [first.finish(), second.finish()]
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    assert re.search("Resuming from .*step-00000003", "".join(one.output for one in outcomes))


@pytest.mark.skipif(not jobs.can_unshare("-m", "true"), reason="needs a mount namespace")
def test_a_full_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=500k disk disk || exit 1
        "$@"; echo "exit code $?"; ls disk/checkpoints
        mount -o remount,size=20m disk && "$@" && cp disk/metrics.jsonl .
    """
    job = [TOY, "output_dir=disk", "data.cache_dir=tokens", "checkpoint.keep=9"]
    command = [sys.executable, "-m", "fp8dist.launch", *job]
    outcome = execute(["unshare", "-rm", "sh", "-c", script, "sh", *command], tmp_path)
    assert outcome.code == 0, outcome.output
    assert "disk may be full" in outcome.output or "No space left" in outcome.output
    assert "exit code 2\nstep-00000002\n" in outcome.output
    assert "Resuming from" in outcome.output
    assert "Traceback" not in outcome.output
    assert "partial" not in outcome.output
    assert trajectory(jobs.metrics(tmp_path)) == trajectory(train(1, TOY, tmp_path / "unbroken"))


class Loopback:
    """Two nodes that are only two agents. One vanishes by being frozen."""

    addresses = ("127.0.0.1", "127.0.0.1")
    prefixes = ([], [])

    def port(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    def cut(self, node):
        for member in node.members():
            member.suspend()

    def mend(self):
        pass


class Namespaces(Loopback):
    """Two network namespaces and a cable. One vanishes without a packet when that is pulled."""

    addresses = ("10.77.0.1", "10.77.0.2")

    def __init__(self, stack, folder):
        self.prefixes, pids = [], []
        for index in range(2):
            start = [*self.prefixes[0], "unshare", "-n"] if index else ["unshare", "-rn"]
            hold = ["sh", "-c", f"touch node{index}; exec sleep 3600"]
            holder = stack.enter_context(Process([*start, *hold], folder))
            holder.wait_for(folder / f"node{index}")
            pids.append(str(holder.popen.pid))
            self.prefixes.append(["nsenter", "-t", pids[-1], "-U", "-n", "--preserve-credentials"])
        self.ip(0, f"link add cable type veth peer name cable netns {pids[1]}")
        for index, address in enumerate(self.addresses):
            for command in (
                f"addr add {address}/24 dev cable",
                "link set lo up",
                "link set cable up",
            ):
                self.ip(index, command)
            self.prefixes[index] += ["env", "GLOO_SOCKET_IFNAME=cable"]

    def ip(self, index, command):
        subprocess.run([*self.prefixes[index], "ip", *command.split()], check=True)

    def cut(self, node):
        self.ip(1, "link set cable down")

    def mend(self):
        self.ip(1, "link set cable up")


@pytest.fixture
def network(tmp_path):
    with contextlib.ExitStack() as stack:
        has_veth = jobs.can_unshare("-n", "ip", "link", "add", "one", "type", "veth")
        yield Namespaces(stack, tmp_path) if has_veth and shutil.which("nsenter") else Loopback()


@contextlib.contextmanager
def two_nodes(network, folder, ranks, *overrides, faults=""):
    flags = ["--nnodes=2", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-id=test"]
    flags += [f"--rdzv-endpoint={network.addresses[0]}:{network.port()}"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for index, address in enumerate(network.addresses):
            own = ["--local-addr", address, "--rdzv-conf", f"is_host={int(index == 0)}"]
            command = [*network.prefixes[index], *COMMAND, *flags, *own, *overrides]
            nodes.append(stack.enter_context(Process(command, folder, FAULTS=faults)))
        yield nodes


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_two_nodes_stop_when_one_vanishes_and_then_resume(network, tmp_path, ranks):
    layout = f"parallel.tp={ranks}"
    with two_nodes(
        network, tmp_path, ranks, layout, "parallel.timeout=10", faults="pause:5"
    ) as nodes:
        nodes[0].wait_for(tmp_path / "pause:5")
        network.cut(nodes[1])
        (tmp_path / "pause:5").unlink()
        outcome = nodes[0].finish()
    assert outcome.code == 3, outcome.output
    assert "lost contact with another rank" in outcome.output
    assert "10000ms" in outcome.output, "it was not parallel.timeout that ended the wait"
    assert "Traceback" not in outcome.output

    network.mend()
    with two_nodes(network, tmp_path, ranks, layout) as nodes:
        outcomes = [node.finish() for node in nodes]
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    assert "Resuming from" in outcomes[0].output + outcomes[1].output
    assert trajectory(jobs.metrics(tmp_path / "run")) == unbroken(2 * ranks, tmp_path, layout)
