"""Checkpoints that count only once they are whole.

A checkpoint is written under a temporary name and then renamed. Its manifest holds the size and
checksum of every file, and is checked before a byte is loaded. It also names the run.
"""

import json
import operator
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, JobError, record, warn
from fp8dist.launch.job.disk import replace_text, replacing, sync_folder
from fp8dist.launch.job.record import CHECKPOINTS, METRICS
from fp8dist.launch.model import lora
from fp8dist.launch.model.modules import is_elsewhere
from fp8dist.launch.run import optimizer_state, unpickling
from fp8dist.launch.training.optimizer import create_state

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
    return sorted(named, key=lambda path: -int(path.name.removeprefix("step-")))


def save(
    job: Job,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    position: Position,
    world: World,
    run_id: str | None,
) -> Path:
    """Writes a checkpoint, and only then removes those beyond `checkpoint.keep`."""
    final = job.output_dir / CHECKPOINTS / f"step-{position.step:08d}"
    partial = final.with_suffix(".partial")
    with world.together():
        if world.rank == 0:
            for leftover in final.parent.glob("step-*.partial"):
                _remove(leftover)
    try:
        dcp.save(_state(job, model, optimizer), checkpoint_id=partial, process_group=world.control)
        is_users = job.optimizer.is_users()
        groups = world.gather(optimizer_state.groups(model, optimizer)) if is_users else []
        with world.together():
            # Each rank reads back what it wrote, which its node still has in memory.
            ours = list(partial.glob(f"__{world.rank}_*"))
            if world.rank == 0:
                ours.append(partial / ".metadata")
            if world.rank == 0 and groups:  # the stages of a pipeline have different ones
                ours.append(partial / optimizer_state.FILE)
                distinct = {tuple(group[0]): group for some in reversed(groups) for group in some}
                with replacing(ours[-1]) as file:
                    torch.save([*distinct.values()], file)
            sums = {path.name: _checksum(path) for path in ours}
        files = {name: value for sums in world.gather(sums) for name, value in sums.items()}
        with world.together():
            if world.rank == 0:
                manifest: dict[str, Any] = {"format": FORMAT, "run": run_id}
                manifest |= {"position": position._asdict(), "files": files}
                replace_text(partial / MANIFEST, json.dumps(manifest, indent=1))
                partial.rename(final)
                sync_folder(final.parent)
    except (dcp.CheckpointException, JobError) as error:
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise JobError(
            f"Could not save {final}: {cause(error)} Earlier checkpoints are intact. "
            "Put that right, and run the same command again."
        ) from None
    with world.together():
        if world.rank == 0:
            for old in checkpoints(job.output_dir)[job.checkpoint.keep :]:
                _remove(old)
    return final


def _remove(folder: Path) -> None:
    """Of a checkpoint that was moved and linked back, only the link goes."""
    try:
        if folder.is_symlink():
            folder.unlink()
        else:  # under its name, half of it would pass for a damaged checkpoint
            shutil.rmtree(folder.rename(folder.with_suffix(".partial")))
    except OSError as error:
        warn(f"Could not remove {folder}: {cause(error)} The job goes on.")


def find_whole(run: Path, world: World) -> Path | None:
    """The newest checkpoint that passes its checks. Newer ones are reported and set aside."""
    candidates, damaged = world.gather(checkpoints(run))[0], {}
    for folder in candidates:
        with world.together():
            fault = find_fault(folder, slice(world.rank, None, world.size))
        if not (faults := [fault for fault in world.gather(fault) if fault]):
            break
        damaged[folder] = faults[0]
    else:
        if damaged:
            raise JobError(
                f"{candidates[0]} is damaged ({damaged[candidates[0]]}), and no earlier checkpoint "
                "is whole. Restore it from a copy, or start again in another output_dir."
            )
        with world.together():
            if world.rank == 0:
                _report_none(run)
        return None
    with world.together():
        for bad, fault in damaged.items() if world.rank == 0 else ():
            aside = bad.rename(bad.with_suffix(f".damaged-{uuid.uuid4().hex[:6]}"))
            warn(
                f"{bad} is damaged ({fault}). Using {folder.name}, the one before it, and "
                f"keeping the damaged one as {aside.name}."
            )
    return folder


def _report_none(run: Path) -> None:
    folder, log = run / CHECKPOINTS, run / METRICS
    _check_link(folder)
    if log.exists() and log.stat().st_size:
        state = "holds no checkpoint" if folder.exists() else "is missing"
        warn(f"{run} has logged steps, but {folder} {state}. Starting again from step 1.")


def _check_link(folder: Path) -> None:
    if folder.is_symlink() and not folder.exists():
        raise JobError(f"{folder} links to {folder.readlink()}, which is missing. Bring it back.")


def _check_owner(folder: Path, owner: str | None, step: int) -> None:
    stored = record.read(run := folder.parent.parent)
    if stored and owner != stored.id and not (owner is None and step <= stored.unsigned_until):
        raise JobError(
            f"{folder} belongs to another run than {run}. Move it out. To begin from its weights, "
            "export it from its own run, and give the export as model.name."
        )


def find_fault(folder: Path, share: slice = slice(None)) -> str | None:
    """What is wrong with a checkpoint, or with a `share` of its files, if anything."""
    _check_link(folder)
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
        if _checksum(folder / name) != (size, crc):
            return f"{name} fails its checksum"
    return None


def load(
    job: Job, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, world: World
) -> Position:
    """Restores a checkpoint in place, whatever layout wrote it."""
    create_state(optimizer)
    state = _state(job, model, optimizer)
    with world.together():
        reader = unpickling.Reader(folder)
        paths = [*(reader.metadata.planner_data or {}).values()]
        _check_all_is_used(folder, model, state, paths)
        classes, groups = set(), []
        if job.optimizer.is_users():
            optimizer_state.make_room(model, state, reader.metadata)
            classes = unpickling.classes_of(optimizer)
            if (file := folder / optimizer_state.FILE).exists():
                groups = unpickling.load(file, str(file))
    try:
        planner = unpickling.Planner(classes)
        dcp.load(state, storage_reader=reader, planner=planner, process_group=world.control)
    except dcp.CheckpointException as error:
        raise JobError(f"Could not load {folder}: {cause(error)}") from None
    model.load_state_dict(state["model"], strict=lora.config_of(model) is None)
    optimizer_state.restore(model, optimizer, groups, state[optimizer_state.LISTS])
    return Position(**json.loads((folder / MANIFEST).read_bytes())["position"])


def _check_all_is_used(
    folder: Path, model: nn.Module, state: dict[str, Any], paths: list[Any]
) -> None:
    """Loading passes over what the model does not ask for, such as a layer that its code lost."""
    trained = {path[1] for path in paths if path[0] == "optimizer"}
    if unused := {n for n in trained - state["optimizer"].keys() if not is_elsewhere(model, n)}:
        raise JobError(
            f"{folder} has trained {min(unused)}, which the model now lacks or has frozen. "
            "Undo the change to its code, or choose another output_dir."
        )


def _state(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    # By name, since the optimizer's groups depend on the layout.
    moments = {name: optimizer.state[p] for name, p in model.named_parameters() if p.requires_grad}
    lists = optimizer_state.lists(model, optimizer) if job.optimizer.is_users() else {}
    return {"model": lora.state_to_save(model), "optimizer": moments, optimizer_state.LISTS: lists}


def _checksum(path: Path) -> tuple[int, int]:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return size, crc


def cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    # torch.save reports a failed write as a position in its archive.
    if "unexpected pos" in text or "file write failed" in text:
        text = "a write failed; the disk may be full or over its quota"
    return f"{text.rstrip('.')}."
