"""Finds the functions that a job names, in the user's own files and modules."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8dist.launch.job import Job
from fp8dist.text import suggest


def load_function(job: Job, key: str, name: str) -> Callable[..., Any]:
    """The function that `file.py:function` or `module:function` names."""
    source, _, attribute = name.rpartition(":")
    try:
        names = (
            _run_file(source) if source.endswith(".py") else vars(importlib.import_module(source))
        )
    except FileNotFoundError as error:
        if error.filename != source:
            raise
        raise job.error(
            key,
            f"{source} is gone. Run the job's `fp8dist train` command again, so that its "
            "record learns where the file is now.",
        ) from None
    except (ImportError, SyntaxError) as error:
        raise job.error(key, f"cannot import {source}: {error}") from None
    functions: dict[str, Callable[..., Any]]
    functions = {name: value for name, value in names.items() if callable(value)}
    if attribute not in functions:
        hint = suggest(attribute, functions)
        raise job.error(key, f"{source} has no function '{attribute}'. {hint}")
    return functions[attribute]


@functools.cache
def _run_file(path: str) -> dict[str, Any]:
    """Runs a file once, so that a factory and a plan in it see the same classes."""
    sys.path.append(str(Path(path).parent))  # like a script, it may import its neighbours
    spec = importlib.util.spec_from_file_location(f"_fp8dist_job_{Path(path).stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
