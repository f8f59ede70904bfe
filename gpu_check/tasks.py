"""Runs tasks side by side, each in a process of its own, and records each as it ends."""

import atexit
import contextlib
import importlib
import multiprocessing.connection
import os
import re
import signal
import sys
import time
from typing import NamedTuple

from gpu_check.turns import LOCK_VARIABLE, TURN_SECONDS


class Task(NamedTuple):
    """A function whose stdout is its result and whose stderr is its log. To fail, it raises."""

    name: str
    function: str
    """As `module:function`. Only the task's own process imports it."""
    arguments: tuple = ()


class Results:
    """`results.md` and `log.txt` in a folder. Both only grow, so a stop loses nothing."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.failed = folder, []

    def write(self, text):
        print(text, flush=True)
        self._append("results.md", text)

    def record(self, name, failure=None, output="", log="", seconds=0):
        lines = output.splitlines()
        if failure:
            self.failed.append(name)
            lines += log.splitlines()[-12:]
        body = "".join(f"\n    {line}" for line in lines)
        verdict = f"FAILED, {failure}" if failure else "ok"
        self.write(f"**{name}**: {verdict} ({seconds:.0f} s)\n{body}".rstrip() + "\n")
        self._append("log.txt", f"===== {name}\n{log}")

    def _append(self, name, text):
        with (self.folder / name).open("a", encoding="utf-8") as file:
            print(text, file=file)


def run_tasks(tasks, results, scratch, context, seconds):
    """Runs all `tasks` at once, and ends those that are still running after `seconds`."""
    started, running = time.monotonic(), {}

    def finish(sentinel, failure=None):
        task, process, files = running.pop(sentinel)
        if not failure:
            process.join()
        process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # the processes that it started
        process.join()
        failure = failure or (f"exit code {process.exitcode}" if process.exitcode else None)
        output, log = (path.read_text(errors="replace") for path in files)
        if re.search(r"^Timeout \(", log, re.MULTILINE):  # from `turns.py`
            failure = f"one turn took over {TURN_SECONDS} s; log.txt shows where it was"
        results.record(task.name, failure, output, log, time.monotonic() - started)

    try:
        for index, task in enumerate(tasks):
            files = [scratch / f"{index}.{stream}" for stream in ("stdout", "stderr")]
            for path in files:
                path.write_text("")
            process = context.Process(target=_work, args=(task, files, scratch))
            process.start()
            running[process.sentinel] = (task, process, files)
        while running and (left := started + seconds - time.monotonic()) > 0:
            # A task's own children can keep its sentinel open, so this also asks each process.
            multiprocessing.connection.wait(list(running), min(left, 1))
            for sentinel in [
                key for key, (_, process, _) in running.items() if not process.is_alive()
            ]:
                finish(sentinel)
    finally:
        for sentinel in list(running):
            finish(sentinel, "stopped before it was done")


def _work(task, files, scratch):
    os.setsid()
    os.environ[LOCK_VARIABLE] = str(scratch / "lock")
    for stream, path in zip((sys.stdout, sys.stderr), files, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(encoding="utf-8", line_buffering=True)
    module, _, function = task.function.partition(":")
    try:
        getattr(importlib.import_module(module), function)(*task.arguments)
    except ModuleNotFoundError as error:
        sys.exit(f"This Python lacks {error.name}. docs/gpu-check.md says how to bring it.")
    finally:
        atexit._clear()  # Inductor's may wait five minutes for workers that `finish` ends anyway
