"""The files of a run's model and optimizer: whether they are the same, and where they went."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fp8dist.launch.job.disk import sha256
from fp8dist.launch.job.schema import Job

CONFIG = "the config.json of model.name"
WEIGHTS = "the weights of model.name"
CODE = {key: f"the file of {key}" for key in ("model.factory", "optimizer.name")}
BASE = "every byte of the weights of model.name"
_BASE_STAMP = "the times and sizes of the weights of model.name"

INDEX = "model.safetensors.index.json"
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def digests(job: Job) -> dict[str, str]:
    """A quick hash for each of the job's local sources that exists."""
    found = {}
    # A hub model counts only for LoRA, whose checkpoints do not hold its weights.
    if (job.lora.rank or not job.is_on_the_hub()) and (folder := model_folder(job)) is not None:
        if (config := folder / "config.json").is_file():
            found[CONFIG] = _hash([_without_formatting(config.read_bytes())])
        if _reads_weights(job) and (files := sorted(folder.glob("*.safetensors"))):
            found[WEIGHTS] = _hash(sample for file in files for sample in _samples(file))
    for key, (path, _) in code(job).items():
        if os.path.isabs(path) and os.path.isfile(path):
            found[CODE[key]] = _hash(Path(path).read_bytes().splitlines())
    return found


def base_digests(job: Job, known: dict[str, str]) -> dict[str, str]:
    """For LoRA, a hash of every byte of the base. `known` holds while no file has been touched."""
    if not job.lora.rank or (folder := model_folder(job.with_own_base())) is None:
        return {}
    files = tuple(folder / name for name in weight_names(folder))
    stats = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    stamp = _hash([repr(stats).encode()])
    is_untouched = BASE in known and known.get(_BASE_STAMP) == stamp
    return {BASE: known[BASE] if is_untouched else _all_bytes(files, stamp), _BASE_STAMP: stamp}


def code(job: Job) -> dict[str, tuple[str, str]]:
    """The file or module, and the name in it, of each key of `CODE`."""
    named = {"model.factory": job.model.factory or "", "optimizer.name": job.optimizer.name}
    return {key: name.rpartition(":")[::2] for key, name in named.items()}


def follow(job: Job, folder: Path) -> None:
    """Points a stored job at the files that moved along with its run, which is now in `folder`."""
    if job.model.name:
        job.model.name = moved(job.model.name, job.output_dir, folder)
    for key, (path, function) in code(job).items():
        section, leaf = key.split(".")
        if path:
            setattr(
                getattr(job, section), leaf, f"{moved(path, job.output_dir, folder)}:{function}"
            )


def moved(path: str, old: Path, new: Path, exists: Callable[[str], bool] = os.path.exists) -> str:
    """Where a file is now, if it has gone along with a run that moved from `old` to `new`."""
    if not os.path.isabs(path) or exists(path):
        return path
    beside = os.path.abspath(new / os.path.relpath(path, old))
    return beside if exists(beside) else path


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
    source = WEIGHTS if _reads_weights(job) else CONFIG
    if is_same(source, before.model.name or "", job.model.name or ""):
        keys.add("model.name")
    for key, (new, function) in code(job).items():
        old, old_function = code(before)[key]
        if old_function == function and is_same(CODE[key], old, new):
            keys.add(key)
    return keys


def model_folder(job: Job) -> Path | None:
    """Where the files of `model.name` are. In the hub's cache, it is named after their commit."""
    if not job.is_on_the_hub():
        return Path(job.model.name) if job.model.name else None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(str(job.model.name), "config.json", revision=job.revision())
    return Path(config).parent if isinstance(config, str) else None


def weight_names(folder: Path) -> list[str]:
    """The files that hold a model's weights. Its folder may have others, which no job reads."""
    if (folder / "model.safetensors").is_file():
        return ["model.safetensors"]
    return sorted({*json.loads((folder / INDEX).read_bytes())["weight_map"].values()})


def _reads_weights(job: Job) -> bool:
    """Whether the run's weights come from `model.name`, and not only its config."""
    is_from_a_run = job.train.start_from is not None and (job._base or not job.lora.rank)
    return job.model.pretrained and not is_from_a_run


@functools.lru_cache
def _all_bytes(files: tuple[Path, ...], stamp: str) -> str:
    with ThreadPoolExecutor() as pool:
        return _hash(digest.encode() for digest in pool.map(sha256, ([file] for file in files)))


def _without_formatting(text: bytes) -> bytes:
    try:
        return json.dumps(json.loads(text), sort_keys=True).encode()
    except ValueError:
        return text


def _samples(path: Path) -> Iterable[bytes]:
    """Enough to know a model that has moved, without reading hundreds of gigabytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            yield file.read(_SAMPLE_BYTES)


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\n".join(parts)).hexdigest()
