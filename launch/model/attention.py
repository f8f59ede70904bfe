"""Has a transformers model use our attention, and tells any model where its documents lie.

transformers lets a program supply two functions: one that makes the mask, once for each kind of
layer, and one that attends. The layers hand what the first returns to the second.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.launch.attention import kernels
from fp8dist.launch.attention.reach import Documents, Reach
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.seeds import seed_everything
from fp8dist.launch.model import hub
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.layers.fused import plain_class

NAME = "fp8dist"
_WITHOUT_FLASH = ("llama4_text",)
"""Families that transformers denies flash attention only because it could not cut their chunks."""
_documents: ContextVar[Documents | None] = ContextVar("documents", default=None)


def replace_attention(job: Job, model: Any) -> None:
    """Leaves a model alone if the job has chosen its attention, or if it may work on its mask."""
    config = hub.text_config(model)
    decoder = model.get_decoder() if hub.is_multimodal(model) else model
    if not getattr(decoder, "_supports_attention_backend", False):
        return
    # A model that can use flash attention has nothing in a layer's scores but what that takes.
    is_plain = decoder._supports_flash_attn or config.model_type in _WITHOUT_FLASH
    by_default = config._attn_implementation == ("sdpa" if decoder._supports_sdpa else "eager")
    is_chosen = "attn_implementation" in job.model.config
    if is_plain and by_default and not is_chosen and not _has_foreign_reader(decoder):
        install(config, NAME, attend, mask)


def _has_foreign_reader(model: nn.Module) -> bool:
    """Whether a layer that is not transformers' takes the mask, and so may expect a tensor."""
    kinds = {plain_class(module) for module in model.modules() if module is not model}
    foreign = (
        kind for kind in kinds if not kind.__module__.startswith(("transformers.", "torch."))
    )
    return any("mask" in name for kind in foreign for name in signature(kind.forward).parameters)


def will_need_a_mask(job: Job, model: nn.Module, *, is_packed: bool) -> bool:
    """Whether `model` is or holds a transformers model whose own attention will build one."""
    inner = next((m for m in model.modules() if hasattr(m, "_supports_attention_backend")), None)
    config = hub.text_config(inner)
    spans = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    has_window = any(span and span <= job.data.sequence_length for span in spans)
    is_own = getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
    return is_own and (is_packed or has_window)


def install(config: Any, name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, mask)
    config._attn_implementation = name


def call(model: nn.Module, batch: MicroBatch) -> Any:
    """The model's output for a batch, in which no packed document may see another."""
    if not compat.is_capturing():  # each replay is seeded instead
        seed_everything(*batch.seed)
    options: dict[str, object] = {}
    is_transformers = hasattr(model, "_supports_attention_backend")
    if batch.documents and (
        is_transformers or "position_ids" in signature(model.forward).parameters
    ):
        options["position_ids"] = batch.positions
    if not is_transformers:
        return model(batch.inputs, **options)
    chosen = hub.text_config(model)._attn_implementation
    documents = batch.fixed_documents
    if batch.documents and not documents:
        documents = Documents.of(batch.documents, batch.inputs.device)
    if documents and "flash" in chosen:  # which finds them itself only in a single sequence
        options |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), documents.bounds)
        options |= dict.fromkeys(("max_length_q", "max_length_k"), documents.longest)
    must_search = batch.documents and not (chosen.startswith(NAME) or "flash" in chosen)
    with contextlib.nullcontext() if must_search else _knowing(documents):
        # With a key-value cache, transformers would not separate the documents.
        return model(batch.inputs, use_cache=False, **options)


def logits_of(model: nn.Module, batch: MicroBatch) -> Tensor:
    """All logits at once, for small batches."""
    output = call(model, batch)
    logits: Tensor = getattr(output, "logits", output)
    return logits.full_tensor() if isinstance(logits, DTensor) else logits


@contextlib.contextmanager
def _knowing(documents: Documents | None) -> Iterator[None]:
    """Spares transformers its search for documents in the positions, which waits for the device."""
    masking: Any = importlib.import_module("transformers.masking_utils")
    search, token = masking.find_packed_sequence_indices, _documents.set(documents)
    masking.find_packed_sequence_indices = lambda positions: None
    try:
        yield
    finally:
        masking.find_packed_sequence_indices = search
        _documents.reset(token)


def mask(*, stretches: int = 1, **request: Any) -> Reach | Tensor | None:
    """What the queries of one kind of layer see. Each sequence is `stretches` of the model's."""
    config, device, size = request["config"], request["device"], request.get("local_size")
    length, packed = request["q_length"] * stretches, _documents.get()
    if not _is_causal(request):
        return _transformers_mask(request, packed)
    size = size if size is not None and size < length else None
    if not packed and size is None:
        return None
    documents = packed or Documents.whole(request["batch_size"], length, device)
    assert documents.tokens == length * request["batch_size"]
    if size is not None and size == getattr(config, "attention_chunk_size", None):
        return Reach.of(documents.in_chunks(size), length, None)
    return Reach.of(documents, length, size)


def _is_causal(request: dict[str, Any]) -> bool:
    """Whether transformers has laid nothing over a causal mask, with its window or chunks."""
    # Gemma 4 lets the tokens of an image see each other, and a job has no images.
    looks_ahead = getattr(request["config"], "use_bidirectional_attention", None)
    only_in_images = looks_ahead == "vision" and not request["use_vmap"]
    is_bare = request.get("allow_is_causal_skip") or only_in_images
    return is_bare and request.get("attention_mask") is None


def _transformers_mask(request: dict[str, Any], documents: Documents | None) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    if not documents:
        return sdpa_mask(**request)
    request |= dict.fromkeys(("allow_is_causal_skip", "allow_is_bidirectional_skip"), False)
    first = documents.starts().view(-1, request["q_length"])
    return sdpa_mask(**request) & (first[:, None, :, None] == first[:, None, None, :])  # type: ignore[operator]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (sequences, heads, length, width), and returns (sequences, length, heads, width)."""
    if position_bias is not None:
        raise JobError("This model biases its scores. Set model.config.attn_implementation=sdpa.")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _tempered_in_documents(module, query, attention_mask)
    output = kernels.attend(
        query,
        key,
        value,
        attention_mask,
        is_causal=getattr(module, "is_causal", True) if is_causal is None else is_causal,
        scale=scaling,
        dropout=dropout,
        cap=softcap,
        sinks=s_aux,
    )
    return output.transpose(1, 2).contiguous(), None


def _tempered_in_documents(module: Any, query: Tensor, reach: Reach | Tensor | None) -> Tensor:
    """Llama 4 has scaled each query by its place in the sequence, and not in its document."""
    if not isinstance(reach, Reach) or query.shape[2] < module.floor_scale:
        return query
    places = torch.arange(1, query.shape[2] + 1, device=query.device)
    given, wanted = (
        torch.log1p((at // module.floor_scale).float()) * module.attn_scale + 1
        for at in (places, places - reach.first)
    )
    ratio: Tensor = wanted / given
    return (query * ratio[:, None, :, None]).to(query.dtype)
