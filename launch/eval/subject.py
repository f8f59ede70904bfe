"""From the words of `fp8dist eval` to the job that it evaluates."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp8dist.launch.export import for_export
from fp8dist.launch.job import Job, JobError, fingerprints, manifests, record
from fp8dist.launch.job.load import is_shipped, load_job, with_overrides
from fp8dist.launch.job.record import Record
from fp8dist.launch.job.schema import Data, Part, Validation

_MAY_CHANGE = (
    *("validation.", "data.", "float8.", "parallel.", "model.plan", "model.trust_remote_code"),
    *("train.micro_batch_size", "train.dtype", "train.compile"),
)
_OWN_SET = ("validation.files", "validation.split")
_TRAINING_DATA = ("data.files", "data.dataset", "data.mixture")
"""With files to validate on, these need not exist."""
# The ranks of an evaluation are its own, and it needs no file that only training reads.
_LEFT_OUT: dict[str, Any] = {
    "parallel": {"tp", "cp", "ep", "pp", "dp_shard", "dp_replicate"},
    "train": {"start_from", "steps", "epochs", "compile", "cuda_graphs"},
    "optimizer": True,
    "log": True,
}


def is_job(name: str) -> bool:
    """Anything else names a run or a checkpoint."""
    if os.path.isdir(path := os.path.expanduser(name)):
        return False
    return os.path.isfile(path) or name.endswith((".yaml", ".yml")) or is_shipped(name)


def load_subject(name: str, overrides: Sequence[str] = ()) -> Job:
    """The job of a file or of a run, which will only validate."""
    given = {key: value for key, _, value in (word.partition("=") for word in overrides)}
    asked = [key for key in _OWN_SET if given.get(key, "null") != "null"]
    # What chose or limited the job's own validation set does not apply to another.
    unset = [*_OWN_SET, "validation.sequences"] if asked else []
    unset += _TRAINING_DATA if "validation.files" in asked else ()
    if is_job(name):
        job = load_job(name, [*(f"{key}=null" for key in unset), *overrides])
    else:
        run, _, found = manifests.locate(name)
        for key in given:
            if key == "data.tokenizer" or not key.startswith(_MAY_CHANGE):
                raise JobError(
                    f"command line: {key} cannot change for a trained run. An evaluation takes "
                    "train.micro_batch_size, train.dtype, train.compile, and the keys of "
                    "validation, data, float8 and parallel, except data.tokenizer."
                )
        if found.job.validation.files and not given.keys() & _OWN_SET:
            unset += _TRAINING_DATA
        overrides = [*(f"{key}=null" for key in unset), *overrides]
        job = with_overrides(_keys_of(found, run), overrides, run / record.FILE)
    job._only_validates = True
    return job


def _keys_of(found: Record, run: Path) -> dict[str, Any]:
    """The run's job, with its own copies of what it keeps, and its data wherever that is now."""
    for_export.check(run, found)
    job, began_in = for_export.as_stored(found.job, run), found.job.output_dir
    if job.data.cache_dir and job.data.cache_dir.is_relative_to(began_in):
        job.data.cache_dir = run / job.data.cache_dir.relative_to(began_in)
    sources: list[Data | Validation | Part] = [job.data, job.validation, *job.data.parts().values()]
    for source in sources:
        source.files = source.files and [
            fingerprints.moved(name, began_in, run, _has_match) for name in source.files
        ]
    keys = job.model_dump(mode="json", exclude_defaults=True, exclude=_LEFT_OUT)
    return keys if job.lora.rank else keys | {"lora": {}}


def _has_match(pattern: str) -> bool:
    return os.path.exists(pattern) or any(glob.iglob(pattern, recursive=True))
