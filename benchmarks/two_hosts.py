"""Two gloo ranks in network namespaces of their own, joined by a veth pair.

It needs Linux and iproute2, but not root. The namespaces have no names, so they and the link end
with the processes, however those end.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

LINK = "wire0"
_RANK, _STORE = "FP8DIST_BENCHMARK_RANK", "FP8DIST_BENCHMARK_STORE"


@contextlib.contextmanager
def two_hosts():
    """Starts this command again as two ranks, and yields their mesh in each."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if _RANK not in os.environ:
        if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
            sys.exit(f"error: {missing[0]} is missing. Install util-linux and iproute2.")
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_RANK: "0"})
    rank = int(os.environ[_RANK])
    with contextlib.ExitStack() as stack:
        if rank == 0:
            os.environ[_STORE] = stack.enter_context(tempfile.TemporaryDirectory()) + "/store"
            command = ["unshare", "--net", sys.executable, *sys.orig_argv[1:]]
            peer = subprocess.Popen(
                command, env=os.environ | {_RANK: "1"}, stdout=subprocess.DEVNULL
            )
            stack.enter_context(peer)
            stack.callback(peer.kill)
        store = dist.FileStore(os.environ[_STORE])
        if rank == 1:
            _run(f"ip link add {LINK} type veth peer name {LINK} netns {os.getppid()}")
            store.set("linked", "")
        store.wait(["linked"])
        _run(f"ip address add 10.0.0.{rank + 1}/24 dev {LINK}")
        _run(f"ip link set {LINK} up")
        os.environ["GLOO_SOCKET_IFNAME"] = LINK
        torch.set_num_threads(1)
        timeout = timedelta(minutes=5)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        yield init_device_mesh("cpu", (2,))
        dist.barrier()
        dist.destroy_process_group()


def limit(mbit):
    """Limits what this rank sends to `mbit` Mbit/s. 0 lifts the limit."""
    shape = f"tbf rate {mbit}mbit burst 128kb limit 16mb" if mbit else "pfifo"
    _run(f"tc qdisc replace dev {LINK} root {shape}")


def received_bytes():
    """The kernel's count for this end of the link, with headers: all that the peer has sent."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if f"{LINK}:" in line)


def _run(command):
    subprocess.run(command.split(), check=True)
