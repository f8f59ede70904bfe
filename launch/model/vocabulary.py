"""New tokens, for which a pretrained model's embedding and head grow."""

import json
import re
from typing import Any

import torch.distributed as dist
from torch import nn

from fp8dist.launch.job import Job, JobError, adapter, record, warn
from fp8dist.launch.model import hub, lora, modules
from fp8dist.launch.model.stored import open_file

_MOST_MOVED = 0.05
"""If more of the model's own tokens have other ids, the tokenizer belongs to another model."""
_TABLE = re.compile(r"\.(embed_(tokens|in|out)|wte|lm_head)(\.base_layer)?\.weight$")
_SIZES = ("vocab_size", "vocab_size_per_layer_input")


def new_tokens(job: Job) -> dict[int, str]:
    """The tokens that `data.tokenizer` adds to those of `model.name`, or renames, by their ids."""
    if job._new_tokens is None:
        is_other = job.data.tokenizer not in (None, "bytes", job.model.name)
        job._new_tokens = _compare_tokenizers(job) if _is_pretrained(job) and is_other else {}
    return job._new_tokens


def grown(job: Job, config: Any) -> Any:
    """Gives a config room for the new tokens, unless the job has set its size."""
    text = config.get_text_config()
    if not (_is_pretrained(job) and hasattr(text, "vocab_size")):
        return config
    published, size = hub.published_vocabulary(job), text.vocab_size
    if size == published and "vocab_size" not in job.model.config:
        wanted = max(new_tokens(job), default=0) + 1
        size = max(_size_of_adapter(job) or published, min(wanted, _size_of_run(job) or wanted))
    for holder in (text, config):
        vars(holder).update({key: size for key in _SIZES if vars(holder).get(key) == published})
    return config


def as_adapted(job: Job) -> Job:
    """The job whose model has the rows that `model.adapter` was trained with."""
    if not (_is_pretrained(job) and (size := _size_of_adapter(job))):
        return job
    job = job.model_copy(deep=True)
    job.model.config["vocab_size"] = size
    return job


def describe(job: Job, model: nn.Module) -> str | None:
    size = getattr(hub.text_config(model), "vocab_size", 0)
    if _is_pretrained(job) and size > (published := hub.published_vocabulary(job)):
        return f"The vocabulary grows from {published:,} to {size:,} tokens."
    return None


def check_tokens(job: Job, model: nn.Module, top_token: int) -> None:
    """Refuses tokens that the model has no rows for, and new rows that could not learn."""
    embeddings = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    size = getattr(hub.text_config(model), "vocab_size", max(embeddings, default=None))
    if size is not None and top_token >= size:
        raise job.error(
            "data",
            f"holds token {top_token}, but the model's vocabulary has {size}. Use the tokenizer "
            "that belongs to the model. If you have added tokens to that, set "
            "model.config.vocab_size to its length, and the model grows.",
        )
    if job.lora.rank and _is_pretrained(job) and (frozen := _frozen_tables(job, model)):
        _check_frozen(job, frozen, top_token)


def _is_pretrained(job: Job) -> bool:
    return bool(job.model.name) and job.model.pretrained and job.model.factory is None


def _check_frozen(job: Job, frozen: list[str], top_token: int) -> None:
    fix = f"Set lora.train_also=[{', '.join([*(job.lora.train_also or ()), *frozen])}]."
    if top_token >= hub.published_vocabulary(job):
        raise job.error(
            "lora.train_also",
            f"the data holds the new token {top_token}, which the model could never learn, "
            f"because LoRA freezes {' and '.join(frozen)}. {fix}",
        )
    if (new := new_tokens(job)) and not (dist.is_initialized() and dist.get_rank()):
        warn(
            f"data.tokenizer has {len(new)} new tokens, such as {new[min(new)]!r}. They stay "
            f"untrained, because LoRA freezes {' and '.join(frozen)}. {fix}"
        )


def _frozen_tables(job: Job, model: Any) -> list[str]:
    """The short names of the embedding and the head, if LoRA freezes them on any rank."""
    tables = (model.get_input_embeddings(), modules.head(model))
    names = [name for name, module in model.named_modules() if module in tables]
    frozen = [name.rpartition(".")[2] for name in names if not lora.trains_whole(job, name)]
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    return [] if is_tied and len(frozen) < len(names) else frozen


def _compare_tokenizers(job: Job) -> dict[int, str]:
    ours = {id: token for token, id in hub.load_tokenizer(job).get_vocab().items()}
    plain = job.model_copy(update={"data": job.data.model_copy(update={"tokenizer": None})})
    try:
        own = hub.load_tokenizer(plain).get_vocab()
    except JobError:  # the model comes without one
        rows = hub.published_vocabulary(job)
        return {id: token for id, token in ours.items() if id >= rows}
    if sum(ours.get(id) != token for token, id in own.items()) > _MOST_MOVED * len(own):
        return {}
    return {id: token for id, token in ours.items() if own.get(token) != id}


def _size_of_adapter(job: Job) -> int | None:
    """The rows of an embedding or a head that `model.adapter` holds. An export needs no adapter."""
    if job.model.adapter is None or not (path := job.model.adapter / adapter.WEIGHTS).is_file():
        return None
    tables = (tensor for key, tensor in open_file(path).items() if _TABLE.search(key))
    return max((tensor.shape[0] for tensor in tables), default=None)


def _size_of_run(job: Job) -> int | None:
    """A run keeps the size that it began with, also if that had no room for some unused token."""
    try:
        path = job.output_dir / record.MODEL / "config.json"
        config = json.loads(path.read_bytes())
        return int(config.get("text_config", config)["vocab_size"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
