"""The files that a run's model came from: whether they are the same, and where they went."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from fp8dist.launch.job import Job

CONFIG = "the config.json of model.name"
WEIGHTS = "the weights of model.name"
FACTORY = "the file of model.factory"

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def digests(job: Job) -> dict[str, str]:
    """A hash for each of the model's local sources that exists."""
    found = {}
    if (folder := _model_folder(job)) is not None:
        if (config := folder / "config.json").is_file():
            found[CONFIG] = _hash([_without_formatting(config.read_bytes())])
        if job.model.pretrained and (files := sorted(folder.glob("*.safetensors"))):
            found[WEIGHTS] = _hash(sample for file in files for sample in _samples(file))
    path = (job.model.factory or "").rpartition(":")[0]
    if os.path.isabs(path) and os.path.isfile(path):
        found[FACTORY] = _hash(Path(path).read_bytes().splitlines())
    return found


def follow(job: Job, folder: Path) -> None:
    """Points a stored job at the files that moved along with its run, which is now in `folder`."""

    def moved(path: str) -> str:
        if not os.path.isabs(path) or os.path.exists(path):
            return path
        beside = os.path.abspath(folder / os.path.relpath(path, job.output_dir))
        return beside if os.path.exists(beside) else path

    if job.model.name:
        job.model.name = moved(job.model.name)
    if job.model.factory:
        path, _, function = job.model.factory.rpartition(":")
        job.model.factory = f"{moved(path)}:{function}"


def moved_keys(before: Job, stored: dict[str, str], job: Job) -> set[str]:
    """The keys of `job` that name the sources of `before` in another place.

    `stored` holds the digests of `before`, unless its record is older than they are.
    """
    known, now = digests(before) | stored, digests(job)

    def is_same(source: str, old: str, new: str) -> bool:
        if not (os.path.isabs(old) and os.path.isabs(new)):
            return False
        is_renamed = not os.path.exists(old) and Path(old).name == Path(new).name
        return is_renamed or (source in known and known[source] == now.get(source))

    keys = set()
    source = WEIGHTS if job.model.pretrained else CONFIG
    if is_same(source, before.model.name or "", job.model.name or ""):
        keys.add("model.name")
    old, _, old_function = (before.model.factory or "").rpartition(":")
    new, _, new_function = (job.model.factory or "").rpartition(":")
    if old_function == new_function and is_same(FACTORY, old, new):
        keys.add("model.factory")
    return keys


def _model_folder(job: Job) -> Path | None:
    """A hub model counts only for LoRA, whose checkpoints do not hold its weights."""
    name = job.model.name
    if name and os.path.isabs(name):
        return Path(name)
    if not (name and job.lora.rank):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=job.model.revision)
    return Path(config).parent if isinstance(config, str) else None


def _without_formatting(text: bytes) -> bytes:
    try:
        return json.dumps(json.loads(text), sort_keys=True).encode()
    except ValueError:
        return text


def _samples(path: Path) -> Iterable[bytes]:
    """Enough to tell one model's weights from another's, without reading hundreds of gigabytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            yield file.read(_SAMPLE_BYTES)


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\n".join(parts)).hexdigest()
