"""Pools of real gloo ranks that many tests share, since starting one takes seconds."""

import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import time
import traceback
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

COLLECTIVE_TIMEOUT = timedelta(seconds=120)
TEST_SECONDS = 400
IDLE_SECONDS = 2

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])
_pools = {}


def run(world_size, function, *args, **kwargs):
    """Calls `function` on each of `world_size` ranks and returns their results in rank order."""
    if world_size in _pools and not all(p.is_alive() for p in _pools[world_size].processes):
        _pools.pop(world_size).close()  # a paused process ends if the shell that began it does
    if world_size not in _pools:
        _pools[world_size] = _Pool(world_size)
    try:
        return _pools[world_size].call(functools.partial(function, *args, **kwargs))
    except BaseException:
        _pools.pop(world_size).close()  # the other ranks may be stuck in a collective
        raise


def on_ranks(*world_sizes):
    """Decorates a test so that its body runs on every rank, once for each world size."""

    def decorate(function):
        @functools.wraps(function)
        def test(*args, **kwargs):
            for world_size in world_sizes:
                run(world_size, function, *args, **kwargs)

        return test

    return decorate


def mesh(**axes):
    """A mesh such as `mesh(dp=2, tp=2)`, or one `tp` axis over all ranks. Built once a pool."""
    return _mesh(tuple((axes or {"tp": dist.get_world_size()}).items()))


@functools.cache
def _mesh(axes):
    names, sizes = zip(*axes, strict=True)
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def close_all():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, world_size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes, self.pause = [], [], None
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            arguments = (rank, world_size, f"{self.folder.name}/store", theirs)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, function):
        self._call_off_pause()
        self._signal(signal.SIGCONT)
        results = self._call(function)
        # Each gloo group has a thread that polls, so idle pools would keep taking CPU time. Not at
        # once, or a collective that nobody waited for would time out and break its group.
        self.pause = threading.Timer(IDLE_SECONDS, self._signal, [signal.SIGSTOP])
        self.pause.start()
        return results

    def _call_off_pause(self):
        if self.pause is not None:
            self.pause.cancel()
            self.pause.join()

    def _signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def _call(self, function):
        message = cloudpickle.dumps(function)
        for pipe in self.pipes:
            pipe.send_bytes(message)
        results, deadline = {}, time.monotonic() + TEST_SECONDS
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                failure, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                assert not failure, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        self._call_off_pause()
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, world_size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    importlib.import_module("tests.preload")  # the fork server keeps quiet if that fails
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's polling thread would wake, push aside the thread that
        # holds its lock, and spin for a whole time slice.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.distributed_c10d.default_pg_timeout = COLLECTIVE_TIMEOUT  # for the groups of meshes
    dist.init_process_group(
        "gloo", f"file://{store}", COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank
    )
    while True:
        message = pipe.recv_bytes()
        try:
            torch.manual_seed(0)
            reply = cloudpickle.dumps((None, cloudpickle.loads(message)()))
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
