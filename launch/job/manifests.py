"""A run's checkpoints as their manifests describe them: which are whole, and which is the best.

A manifest holds the size and checksum of every file, and is checked before a byte is loaded. It
also names the run, and has the validation loss of its step. Reading it needs no torch.
"""

import json
import math
import operator
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fp8dist.launch.job import record
from fp8dist.launch.job.errors import JobError, warn
from fp8dist.launch.job.record import BEST, CHECKPOINTS, METRICS, Record

FORMAT = 1
MANIFEST = "manifest.json"


class Position(NamedTuple):
    """How far a job has come. The schedule, the data and all random state follow from `step`."""

    step: int = 0
    skipped_in_a_row: int = 0


def checkpoints(run: Path) -> list[Path]:
    """The finished checkpoints of a run, newest first."""
    found = (run / CHECKPOINTS).glob("step-*")
    named = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
    return sorted(named, key=lambda path: -step_of(path))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def validation_losses(run: Path) -> dict[Path, float]:
    """Those of the checkpoints that have one, the lowest first, and of equal ones the newest."""
    losses, logged = {}, None
    for folder in checkpoints(run):
        with suppress(OSError, ValueError, TypeError):  # `find_fault` reports damage
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if "val_loss" not in manifest:  # it is older than that field
                logged = logged_losses(run) if logged is None else logged
                manifest["val_loss"] = logged.get(step_of(folder))
            if manifest["val_loss"] is not None:
                losses[folder] = float(manifest["val_loss"])
    return dict(sorted(losses.items(), key=operator.itemgetter(1)))


def logged_losses(run: Path) -> dict[int, float]:
    """The finite validation losses in a run's log, by step."""
    losses = {}
    with suppress(OSError), (run / METRICS).open("rb") as log:
        for line in (line for line in log if b'"val_loss"' in line):
            with suppress(ValueError, KeyError, TypeError):
                figures = json.loads(line)
                losses[int(figures["step"])] = float(figures["val_loss"])
    return losses


def locate(name: str | os.PathLike[str]) -> tuple[Path, str, Record]:
    """The run that a user's path lies in, what the path names within it, and its record."""
    run, within = record.split(name)
    if (found := record.read(run)) is None:
        raise JobError(
            f"{name} holds no {record.FILE}. Give the output_dir of a job, a folder in its "
            f"{CHECKPOINTS}/, or OUTPUT_DIR/{BEST}."
        )
    return run, within, found


def candidates(run: Path, within: str) -> list[Path]:
    """The checkpoints of which such a path means the first whole one."""
    if within not in ("", BEST) and os.path.lexists(run / within):
        return [run / within]
    if not (kept := checkpoints(run)):
        raise JobError(f"{run} has no whole checkpoint yet.")
    if within not in ("", BEST):
        names = ", ".join(folder.name for folder in reversed(kept))
        raise JobError(f"{run / within} does not exist. The run has {names}.")
    return _best_first(run) if within else kept


def _best_first(run: Path) -> list[Path]:
    if not (losses := validation_losses(run)):
        raise JobError(
            f"No checkpoint of {run} has a validation loss, so none is the best. Name one, or "
            "train with validation.every and checkpoint.keep_best."
        )
    step, lowest = min(logged_losses(run).items(), key=lambda at: at[1], default=(0, math.inf))
    if lowest < min(losses.values()):
        warn(
            f"Step {step} had a lower validation loss ({lowest:.4f}) than any checkpoint that "
            f"{run} still has. checkpoint.keep_best keeps such a step."
        )
    return [*losses]


def check_link(folder: Path) -> None:
    if folder.is_symlink() and not folder.exists():
        raise JobError(f"{folder} links to {folder.readlink()}, which is missing. Bring it back.")


def _check_owner(folder: Path, owner: str | None, step: int) -> None:
    stored = record.read(run := folder.parent.parent)
    if stored and owner != stored.id and not (owner is None and step <= stored.unsigned_until):
        raise JobError(
            f"{folder} belongs to another run than {run}. Move it out. To begin from its weights, "
            "put it back in its own run, and give it as train.start_from."
        )


def find_fault(folder: Path, share: slice = slice(None)) -> str | None:
    """What is wrong with a checkpoint, or with a `share` of its files, if anything."""
    check_link(folder)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise JobError(
                f"{folder} has checkpoint format {manifest['format']}, and this fp8dist reads "
                f"{FORMAT}. Use the version that wrote it."
            )
        position = Position(*map(operator.index, Position(**manifest["position"])))
        files = sorted((name, size, crc) for name, (size, crc) in manifest["files"].items())
    except JobError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is missing or unreadable"
    _check_owner(folder, manifest.get("run"), position.step)
    if (named := re.fullmatch(r"step-(\d+)", folder.name)) and int(named[1]) != position.step:
        return f"{MANIFEST} says that it is step {position.step}"
    needed = {".metadata", *(path.name for path in folder.glob("__*.distcp"))}
    if unlisted := needed - manifest["files"].keys():
        return f"{MANIFEST} has no checksum for {min(unlisted)}"
    for name, size, crc in files[share]:
        if not (folder / name).exists():
            return f"{name} is missing"
        if (found := (folder / name).stat().st_size) != size:
            return f"{name} has {found} of its {size} bytes"
        if checksum(folder / name) != (size, crc):
            return f"{name} fails its checksum"
    return None


def checksum(path: Path) -> tuple[int, int]:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return size, crc
