"""Checkpoints that count only once they are whole.

A checkpoint is written under a temporary name, gets its manifest, and is then renamed.
"""

import json
import math
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fp8dist import strip_float8_state
from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, JobError, manifests, unpickling, warn
from fp8dist.launch.job.disk import replace_text, replacing, sync_folder
from fp8dist.launch.job.errors import cause
from fp8dist.launch.job.manifests import FORMAT, MANIFEST, Position, checkpoints
from fp8dist.launch.job.record import CHECKPOINTS, METRICS, Record
from fp8dist.launch.model import lora
from fp8dist.launch.model.modules import is_elsewhere
from fp8dist.launch.run import optimizer_state
from fp8dist.launch.training.optimizer import create_state


def save(
    job: Job,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    position: Position,
    world: World,
    run_id: str | None,
    val_loss: float = math.nan,
) -> Path:
    """Writes a checkpoint, and only then removes those that the job no longer keeps."""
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
            sums = {path.name: manifests.checksum(path) for path in ours}
        files = {name: value for sums in world.gather(sums) for name, value in sums.items()}
        with world.together():
            if world.rank == 0:
                manifest: dict[str, Any] = {"format": FORMAT, "run": run_id}
                manifest |= {"position": position._asdict(), "files": files}
                manifest["val_loss"] = val_loss if math.isfinite(val_loss) else None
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
            best = next(iter(_ranked(job)), None)
            for old in checkpoints(job.output_dir)[job.checkpoint.keep :]:
                if old != best:
                    _remove(old)
    return final


def loss_to_beat(job: Job, world: World) -> float:
    """A step with a lower validation loss is saved. Without `checkpoint.keep_best`, none is."""
    if not job.checkpoint.keep_best:
        return -math.inf
    return world.from_rank_0(lambda: min(_ranked(job).values(), default=math.inf))


def warn_of_the_best(job: Job, before: Record | None) -> None:
    """The key is easily left off the command that resumes a run."""
    was_kept = before and before.job.checkpoint.keep_best and not job.checkpoint.keep_best
    if was_kept and (best := next(iter(manifests.validation_losses(job.output_dir)), None)):
        warn(f"checkpoint.keep_best is now off, so {best} will go like any other checkpoint.")


def _ranked(job: Job) -> dict[Path, float]:
    return manifests.validation_losses(job.output_dir) if job.checkpoint.keep_best else {}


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
    candidates = world.gather(checkpoints(run))[0]
    folder, damaged = _first_whole(candidates, world)
    if folder is None:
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


def find_named(name: str | Path, world: World) -> tuple[Path, Record]:
    """The checkpoint that a user's path stands for, and its run's record. It changes no file."""
    run, within, found = world.from_rank_0(lambda: manifests.locate(name))
    candidates = world.from_rank_0(lambda: manifests.candidates(run, within))
    folder, damaged = _first_whole(candidates, world)
    reports = [f"{bad} is damaged ({fault})." for bad, fault in damaged.items()]
    if folder is None:
        raise JobError(f"{reports[0]} Restore it from a copy, or name another.")
    for report in reports if world.rank == 0 else ():
        warn(f"{report} Using {folder.name}.")
    return folder, found


def _first_whole(candidates: list[Path], world: World) -> tuple[Path | None, dict[Path, str]]:
    """Also returns the faults of those before it. Each rank checks a share of the files."""
    damaged: dict[Path, str] = {}
    for folder in candidates:
        with world.together():
            fault = manifests.find_fault(folder, slice(world.rank, None, world.size))
        if not (faults := [fault for fault in world.gather(fault) if fault]):
            return folder, damaged
        damaged[folder] = faults[0]
    return None, damaged


def _report_none(run: Path) -> None:
    folder, log = run / CHECKPOINTS, run / METRICS
    manifests.check_link(folder)
    if log.exists() and log.stat().st_size:
        state = "holds no checkpoint" if folder.exists() else "is missing"
        warn(f"{run} has logged steps, but {folder} {state}. Starting again from step 1.")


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
    _read(state, reader, world, classes)
    model.load_state_dict(state["model"], strict=lora.config_of(model) is None)
    optimizer_state.restore(model, optimizer, groups, state[optimizer_state.LISTS])
    return Position(**json.loads((folder / MANIFEST).read_bytes())["position"])


def load_weights(folder: Path, model: nn.Module, world: World, *, histories: bool) -> None:
    """Restores the model alone, whatever layout and recipe wrote it.

    With `histories`, it also takes those amax histories that fit the model's recipe.
    """
    state = lora.state_to_save(model)
    weights = strip_float8_state(state)
    with world.together():
        reader = unpickling.Reader(folder)
        index, paths = reader.metadata.state_dict_metadata, reader.metadata.planner_data or {}
        shapes = {
            path[1]: getattr(index[key], "size", None)
            for key, path in paths.items()
            if path[0] == "model"
        }
        trained = {path[1] for path in paths.values() if path[0] == "optimizer"}
        if misfit := _misfit(model, weights, strip_float8_state(shapes), trained):
            raise JobError(
                f"{folder} does not fit the job's model: {misfit}. Give the job the model and the "
                "tokenizer that this run had."
            )
    if histories:
        weights |= {
            key: state[key] for key in state.keys() - weights if shapes.get(key) == state[key].shape
        }
    _read({"model": weights}, reader, world)
    model.load_state_dict(weights, strict=lora.config_of(model) is None)


def _misfit(
    model: nn.Module, weights: dict[str, Any], shapes: dict[str, Any], trained: set[str]
) -> str | None:
    for key, value in weights.items():
        if key not in shapes:
            return f"it lacks {key}"
        if isinstance(value, torch.Tensor) and shapes[key] not in (None, value.shape):
            return f"{key} is {list(shapes[key])} there, and {list(value.shape)} in the model"
    # A weight that the model ties to another has a key, but is not listed as a parameter.
    unused = (shapes.keys() - weights) | (trained - dict(model.named_parameters()).keys())
    lost = sorted(key for key in unused if not is_elsewhere(model, key))
    return f"the model has no {lost[0]} of its own" if lost else None


def _read(
    state: dict[str, Any], reader: unpickling.Reader, world: World, classes: Iterable[type] = ()
) -> None:
    try:
        planner = unpickling.Planner(classes)
        dcp.load(state, storage_reader=reader, planner=planner, process_group=world.control)
    except dcp.CheckpointException as error:
        raise JobError(f"Could not load {reader.path}: {cause(error)}") from None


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
