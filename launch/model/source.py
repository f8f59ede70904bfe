"""What a run keeps of `model.name`, so that its export is laid out like that checkpoint."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fp8dist.export import hub_keys
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.model import hub

_KEYS = "source_keys.json"
_PROCESSOR = ("*processor_config.json", "chat_template.json")
"""A server needs these to load a multimodal model, even for text."""


def keep(job: Job, model: nn.Module, keys: Sequence[str], folder: Path) -> None:
    """Stores the checkpoint's `keys`, if this launch read it, and its processor's settings."""
    if keys:
        (folder / _KEYS).write_text(json.dumps(keys))
    if job.model.name and hub.is_multimodal(model):
        for path in processor_files(hub.local_folder(job, *_PROCESSOR)):
            shutil.copyfile(path, folder / path.name)


def restore_key_names(model: nn.Module, folder: Path) -> None:
    """Makes `model` export under the names that it was loaded from, if `folder` has them."""
    if (path := folder / _KEYS).exists():
        try:
            keys = json.loads(path.read_text())
        except ValueError:
            raise JobError(f"{path} is damaged. Remove it to export under default names.") from None
        hub_keys.from_hub(model, keys)


def processor_files(folder: Path) -> list[Path]:
    return [path for pattern in _PROCESSOR for path in folder.glob(pattern)]
