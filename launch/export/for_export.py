"""A run's `model/`: its config, tokenizer and recipe, and how `model.name` is laid out."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fp8dist.export import hub_keys
from fp8dist.export.carried import Carried
from fp8dist.export.config import save_config
from fp8dist.export.tokenizer import SENTENCEPIECE, Origin, find_sentencepiece
from fp8dist.launch.job import Job, JobError, record, warn
from fp8dist.launch.job.record import Record
from fp8dist.launch.model import hub, unused

_KEYS = "source_keys.json"
_UNUSED = "unused.json"
"""Lists the files that hold the unused tensors, and has the config that describes them."""
_PROCESSOR = ("*processor_config.json", "chat_template.json")
"""A server needs these to load a multimodal model, even for text."""


def keep(job: Job, model: Any, tokenizer: Any, recipe: str, keys: list[str]) -> None:
    """Keeps the config, tokenizer and recipe, so that an export does not need their sources.

    A later launch writes again only those that are missing or damaged.
    """
    folder = job.output_dir / record.MODEL
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        (partial / record.RECIPE).write_text(recipe)
        if job.model.factory is None:
            save_config(partial, model)
            _keep_source(job, model, keys, partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
    except Exception as error:  # tokenizers reports a failed write as a bare Exception
        raise JobError(f"Could not write {folder}: {error}") from None
    if not folder.exists():
        partial.rename(folder)
        return
    for fresh in partial.iterdir():
        kept = folder / fresh.name
        if not _is_whole(kept, fresh):
            warn(f"{kept} was missing or damaged, and has been written again.")
            fresh.replace(kept)
    shutil.rmtree(partial)


def check(run: Path, found: Record) -> None:
    """Refuses to export without a file whose loss would go unnoticed."""
    folder, job = run / record.MODEL, found.job
    needed = [record.RECIPE, *(["config.json"] if job.model.factory is None else [])]
    if (job.data.tokenizer or job.model.name) not in (None, "bytes"):
        needed.append("tokenizer_config.json")
    lost = [name for name in needed if not (folder / name).is_file()]
    if lost or not record.is_same_recipe(
        (folder / record.RECIPE).read_text(errors="replace"), found.contents["float8.recipe"]
    ):
        raise JobError(
            f"{folder / (lost or needed)[0]} is missing or damaged. "
            "Run the job's `fp8dist train` command again, which writes it anew."
        )


def as_stored(job: Job, run: Path) -> Job:
    """A copy of the job that names the run's own copies of its config, tokenizer and recipe."""
    job = job.model_copy(deep=True)
    stored, job.output_dir = run / record.MODEL, run
    job.data.tokenizer = str(stored) if (stored / "tokenizer_config.json").exists() else "bytes"
    job.data.chat_template = None  # that tokenizer has it
    if job.float8.recipe != "none":
        job.float8.recipe = str(stored / record.RECIPE)
    if job.model.factory is None:
        job.model.name, job.model.revision, job.model.config = str(stored), None, {}
        job.model.adapter, job._new_tokens = None, None
    return job


def restore_key_names(model: nn.Module, folder: Path) -> None:
    """Makes `model` export under the names that it was loaded from, if `folder` has them."""
    if keys := source_keys(folder):
        hub_keys.from_hub(model, keys)


def carried(run: Record, stored: Job, model: nn.Module) -> Carried:
    """What the run has kept, or else what its sources still hold.

    The job on record names the sources, and `stored` names the run's copies.
    """
    folder = stored.output_dir / record.MODEL
    found = Carried(files=_processor_files(folder), tokenizer_origin=tokenizer_origin(run.job))
    if kept := _stored(folder / _UNUSED, "take its tensors from model.name"):
        files = (unused.from_copy(folder / Path(name).name) for name in kept["files"])
        tensors = {key: read for file in files for key, read in file.items()}
        return found._replace(tensors=tensors, config=kept["config"])
    if (keys := source_keys(folder)) and (lost := unused.unplaced(stored, keys)):
        try:
            return _with_source(found, run, model, keys)
        except JobError as error:
            # The export is whole without them, since its config then declares none.
            warn(f"The export lacks {len(lost)} unused tensors, such as {lost[0]}: {error}")
    return found


def tokenizer_origin(job: Job) -> Origin | None:
    """An export looks there too, for a SentencePiece model that the run lacks."""
    if (name := job.data.tokenizer or job.model.name or "bytes") == "bytes":
        return None
    return Origin(name, None if job.data.tokenizer else job.revision())


def _keep_source(job: Job, model: nn.Module, keys: Sequence[str], folder: Path) -> None:
    """Stores what an export needs of the sources. `keys` are there if this launch read them."""
    if sentencepiece := find_sentencepiece(tokenizer_origin(job)):
        (folder / SENTENCEPIECE).write_bytes(sentencepiece)
    whole = None
    if keys:
        (folder / _KEYS).write_text(json.dumps(keys))
    # The export of a LoRA run reads `model.name` anyway.
    if keys and not job.lora.rank and (wanted := unused.to_carry(job, keys)):
        files = unused.save(unused.from_source(job, wanted), folder)
        whole = _whole_config(job, model)
        (folder / _UNUSED).write_text(json.dumps({"files": files, "config": whole}))
    if job.model.name and (whole or hub.is_multimodal(model)):
        for path in _processor_files(hub.local_folder(job, *_PROCESSOR)):
            shutil.copyfile(path, folder / path.name)


def _is_whole(kept: Path, fresh: Path) -> bool:
    """Other versions of transformers write other bytes, and users may edit a chat template."""
    if not kept.exists() or kept.stat().st_size == 0:
        return False
    if kept.name == record.RECIPE:
        return record.is_same_recipe(kept.read_text(errors="replace"), fresh.read_text())
    try:
        if kept.suffix == ".json":
            json.loads(kept.read_bytes())
    except ValueError:
        return False
    return True


def _with_source(found: Carried, run: Record, model: nn.Module, keys: list[str]) -> Carried:
    job = run.job
    if not (wanted := unused.to_carry(job, keys)):
        return found
    if changes := record.changes(run, job, {}):
        raise JobError(f"{changes[0]}.")
    tensors = unused.from_source(job, wanted)
    if whole := _whole_config(job, model):
        found = found._replace(files=_processor_files(hub.local_folder(job, *_PROCESSOR)))
    return found._replace(tensors=tensors, config=whole)


def _whole_config(job: Job, model: nn.Module) -> dict[str, Any] | None:
    """The config of `model.name`, if transformers has built its language model alone."""
    config: dict[str, Any] = json.loads(
        (hub.local_folder(job, "config.json") / "config.json").read_bytes()
    )
    return config if "text_config" in config and not hub.is_multimodal(model) else None


def source_keys(folder: Path) -> list[str]:
    """Those of the pretrained model that a run began on, from its `model/`."""
    return _stored(folder / _KEYS, "export under default names") or []


def _stored(path: Path, otherwise: str) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        raise JobError(f"{path} is damaged. Remove it to {otherwise}.") from None


def _processor_files(folder: Path) -> list[Path]:
    return [path for pattern in _PROCESSOR for path in folder.glob(pattern)]
