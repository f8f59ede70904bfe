"""Makes a log of steps ready for a run that goes on from a checkpoint. No line is ever erased."""

import itertools
import json
import shutil
from pathlib import Path

from fp8dist.launch.job import warn
from fp8dist.launch.job.disk import replacing


def rewind(path: Path, step: int) -> int:
    """Leaves one clean line for each logged step up to `step`, and returns how many there are.

    If the log holds anything else, all of it is first copied to `NAME.old-N.jsonl`.
    """
    if not path.exists():
        return 0
    kept, later, unreadable, is_clean = 0, 0, [], True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            logged = _step_of(line)
            if logged is None and line.strip():
                unreadable.append(number)
            elif logged is not None and logged > step:
                later += 1
            elif logged is not None:
                kept += 1
            is_clean &= logged is not None and logged <= step and line.endswith(b"\n")
    if later or unreadable:
        copies = (path.with_suffix(f".old-{n}.jsonl") for n in itertools.count(1))
        copy = next(copy for copy in copies if not copy.exists())
        with path.open("rb") as file, replacing(copy) as old:
            shutil.copyfileobj(file, old)
        reasons = [f"{later} of its lines are for steps after {step}"] if later else []
        reasons += [f"line {unreadable[0]} cannot be read"] if unreadable else []
        warn(f"{path}: {' and '.join(reasons)}. The log as it was is kept as {copy.name}.")
    if not is_clean:
        with path.open("rb") as file, replacing(path) as new:
            for line in file:
                if (logged := _step_of(line)) is not None and logged <= step:
                    new.write(line.strip() + b"\n")
    return kept


def _step_of(line: bytes) -> int | None:
    try:
        step = json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):  # such as the line that a crash cut short
        return None
    return step if isinstance(step, int) else None
