"""The tensors of `model.name` that transformers builds no layer for, but that a server may read.

Such are GLM-4.5's draft layer and Qwen3.5's vision tower.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fp8dist.export import hub_keys
from fp8dist.export.files import in_shards
from fp8dist.export.folder import SHARD_BYTES
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.model import hub
from fp8dist.launch.model.stored import FileTensor, StoredTensor, open_checkpoint, open_file

_DRAFT = re.compile(r"mtp|nextn|\blayers\.\d+\.")
Readers = Mapping[str, Callable[[], Tensor]]


def unplaced(job: Job, keys: Sequence[str]) -> list[str]:
    """Those of a checkpoint's `keys` that belong to no module of the job's model."""
    config = hub.load_config(job)
    with torch.device("meta"):
        model = hub.causal_lm(job, config)
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)} - {""}
    # GPT-2's files leave this prefix out.
    modules |= {name.removeprefix(f"{model.base_model_prefix}.") for name in modules}
    state = model.state_dict()
    return [
        key
        for each in hub_keys.from_hub(model, keys)
        # Old files also hold buffers that the model now computes.
        if each.name not in state and each.name.rpartition(".")[0] not in modules
        for key in each.sources
        if not key.endswith(".inv_freq")
    ]


def to_carry(job: Job, keys: Sequence[str]) -> list[str]:
    """The unplaced keys that the config declares. vLLM refuses others, such as a value head."""
    found, config = unplaced(job, keys), hub.load_config(job)
    if found and job.model.config:  # the layers that it cuts would pass for draft layers
        published = job.model_copy(deep=True)
        published.model.config = {}
        found = found if found == unplaced(published, keys) else []
    is_multimodal = config.get_text_config() is not config
    return [key for key in found if is_multimodal or _DRAFT.search(key)]


def from_source(job: Job, keys: Sequence[str]) -> Readers:
    files = open_checkpoint(job)
    if missing := [key for key in keys if key not in files]:
        raise job.error("model.name", f"its weights no longer hold {missing[0]}.")
    return {key: functools.partial(_read, files[key]) for key in keys}


def save(readers: Readers, folder: Path) -> list[str]:
    """Copies the tensors into files of `folder`, and returns the names of those."""
    names: list[str] = []
    for shard in in_shards(({key: read()} for key, read in readers.items()), SHARD_BYTES):
        names.append(f"unused-{len(names)}.safetensors")
        # Not `save_file`, whose files only their owner can read.
        (folder / names[-1]).write_bytes(safetensors.torch.save(shard))
    return names


def from_copy(path: Path) -> Readers:
    try:
        return {key: tensor.whole for key, tensor in open_file(path).items()}
    except (SafetensorError, OSError):
        raise JobError(
            f"{path} is missing or damaged. Remove all unused* beside it, and the export takes "
            "their tensors from model.name."
        ) from None


def _read(stored: StoredTensor) -> Tensor:
    tensor = stored.whole()
    return (tensor if isinstance(stored, FileTensor) else tensor.bfloat16()).contiguous()
