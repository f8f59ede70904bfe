"""Writes a model as a Hugging Face folder, in bf16 or in a float8 format for serving."""

import copy
import json
import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fp8dist.convert import strip_float8_state
from fp8dist.export.serving import ExportReport, ServingPlan, plan_serving
from fp8dist.names import tied_parameters

SHARD_BYTES = 2 * 10**9


def export_model(
    model: nn.Module,
    out: str | os.PathLike[str],
    *,
    format: str = "bf16",
    tokenizer: Any = None,
    shard_bytes: int = SHARD_BYTES,
) -> ExportReport:
    """Writes `model` to a new folder that transformers loads without this library.

    The folder appears only once it is whole. Memory stays near one shard plus one layer. Call
    this on every rank if the model is sharded: rank 0 writes.

    Args:
        model: usually a transformers model, converted or not. The layers that it trains in float8
            are stored in float8. If it has none, every linear layer but the head is.
        out: a folder that is empty or does not exist.
        format: `bf16`, `fp8` (128×128 blocks) or `compressed-tensors` (a scale for each output
            channel or tensor). Where the format has the recipe's granularity, the bytes and
            scales are those of the next training step.
        tokenizer: a transformers tokenizer to store with the model.
        shard_bytes: the size of a weights file. A larger tensor gets a file of its own.

    Returns:
        Which layers are stored as trained, cast afresh or left in bf16. Print it.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a gathered weight is no longer the master copy
    return export_tensors(model, None, Path(out), format, tokenizer, shard_bytes)


def export_tensors(
    model: nn.Module,
    read: Callable[[str], Tensor] | None,
    out: Path,
    format: str,
    tokenizer: Any,
    shard_bytes: int,
) -> ExportReport:
    """Exports the model's own tensors, or for a meta model, what `read` returns for each key."""
    state = strip_float8_state(model.state_dict())
    if read is None and any(tensor.is_meta for tensor in state.values()):
        raise ValueError("The model is on the meta device. Load its weights first.")
    read, plan = read or state.__getitem__, plan_serving(model, format)
    # A tied weight is stored once, under its first name.
    aliases = {name for group in tied_parameters(model) for name in group[1:]}
    tensors = (_stored(key, read(key), plan) for key in state if key not in aliases)
    is_sharded = any(isinstance(tensor, DTensor) for tensor in state.values())
    outcome: list[Exception | None] = [None]
    if not is_sharded or dist.get_rank() == 0:
        try:
            _write(out.expanduser(), model, tokenizer, plan, _shards(tensors, shard_bytes))
        except Exception as error:  # raised below, on every rank
            outcome = [error]
    if is_sharded:
        deque(tensors, maxlen=0)  # every rank joins every gather, also after a failure
        dist.broadcast_object_list(outcome)
    if outcome[0] is not None:
        raise outcome[0]
    return plan.report


def _stored(key: str, tensor: Tensor, plan: ServingPlan) -> dict[str, Tensor]:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return {name: value.cpu().contiguous() for name, value in plan.encode(key, whole).items()}


def _shards(tensors: Iterator[dict[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for group in tensors:  # a weight and its scale stay in one file
        if shard and sum(tensor.nbytes for tensor in (*shard.values(), *group.values())) > limit:
            yield shard
            shard.clear()
        shard |= group
    yield shard


def _write(
    out: Path,
    model: nn.Module,
    tokenizer: Any,
    plan: ServingPlan,
    shards: Iterator[dict[str, Tensor]],
) -> None:
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} already exists and is not empty. Choose another folder.")
    partial = out.with_name(f"{out.name}.partial-{uuid.uuid4().hex[:6]}")
    partial.mkdir(parents=True)
    try:
        _write_config(partial, model, plan)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
        _write_weights(partial, shards)
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_weights(folder: Path, shards: Iterator[dict[str, Tensor]]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    keys, size = [], 0
    for number, shard in enumerate(shards):
        if bad := next((key for key, value in shard.items() if not _is_finite(value)), None):
            raise ValueError(f"{bad} holds NaN or inf. Export an earlier checkpoint.")
        try:
            save_file(shard, folder / str(number), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Could not write to {folder.parent}: {error}") from None
        keys.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    # The names hold the number of files, which is known only now.
    names = [f"model-{n + 1:05d}-of-{len(keys):05d}.safetensors" for n in range(len(keys))]
    for number, name in enumerate(names if len(keys) > 1 else ["model.safetensors"]):
        # safetensors leaves its files readable by their owner only, which a server may not be.
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / name))
    if len(keys) > 1:
        files = {key: name for name, held in zip(names, keys, strict=True) for key in held}
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _is_finite(tensor: Tensor) -> bool:
    # A float8 weight is skipped: a non-finite value shows in its scale.
    return tensor.element_size() == 1 or bool(tensor.isfinite().all())


def _write_config(folder: Path, model: nn.Module, plan: ServingPlan) -> None:
    path, config = folder / "config.json", {"dtype": "bfloat16"}
    if hasattr(model, "save_pretrained"):
        save_config(folder, model)
        config = json.loads(path.read_text()) | config
    quantization = {"quantization_config": plan.quantization_config} if plan.casts else {}
    path.write_text(json.dumps(config | quantization, indent=2) + "\n")


def save_config(folder: Path, model: Any) -> None:
    """Writes all that rebuilds a transformers model but its weights."""
    # FSDP gives the model a subclass of its own.
    kind = next(c for c in type(model).__mro__ if not issubclass(c, FSDPModule))
    config = copy.deepcopy(model.config)
    config.architectures = [kind.__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        # Not `save_pretrained`, which refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(kind, folder)
