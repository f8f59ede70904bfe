"""Writes a model's serving weights and its config as a Hugging Face folder."""

import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fp8dist.export import rotary
from fp8dist.export.carried import NOTHING, Carried
from fp8dist.export.config import for_serving, inside, save_config
from fp8dist.export.files import new_folder, write_weights
from fp8dist.export.serving import ExportReport
from fp8dist.export.tokenizer import save_tokenizer
from fp8dist.export.unwrap import PlainModel
from fp8dist.export.weights import ServingWeights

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
            PEFT adapters are merged into the export, and the model is left as it is.
        out: a folder that is empty or does not exist.
        format: `bf16`, `float32`, `fp8` (128×128 blocks), `compressed-tensors` (a scale for each
            output channel) or `nvfp4`. Where the format can hold the recipe's scales, the bytes and
            scales are those of the next training step.
        tokenizer: a transformers tokenizer to store with the model.
        shard_bytes: the size of a weights file. A larger tensor gets a file of its own.

    Returns:
        Which layers are stored as trained, cast afresh or left in bf16. Print it.

    Raises:
        ValueError: if the tensors are not the ones that the model's config asks for, or if
            the format would round over a tenth of the adapters' change away.
    """
    return export_tensors(model, None, Path(out), format, tokenizer, shard_bytes)


def export_tensors(
    model: nn.Module,
    read: Callable[[str], Tensor] | None,
    out: Path,
    format: str,
    tokenizer: Any,
    shard_bytes: int,
    carried: Carried = NOTHING,
    *,
    for_servers: bool = True,
) -> ExportReport:
    """Exports the model's own tensors, or for a meta model, what `read` returns for each key."""
    plain = PlainModel(model, read)
    weights = ServingWeights(plain, format, for_servers=for_servers)
    weights.plan.left_out += carried.modules()
    weights.report.carried = list(carried.tensors)
    outcome: list[Exception | None] = [None]
    try:
        if not plain.is_sharded or dist.get_rank() == 0:
            with new_folder(out) as folder:
                if weights.target is not None:
                    save_config(folder, plain.root, weights.target.config, tokenizer)
                _finish_config(folder, weights, carried)
                if tokenizer is not None:
                    save_tokenizer(folder, tokenizer, carried.tokenizer_origin)
                for path in carried.files:
                    shutil.copyfile(path, folder / path.name)
                write_weights(folder, _on_the_host(weights, carried), shard_bytes)
        else:
            deque(weights, maxlen=0)
    except Exception as error:  # raised below, on every rank
        outcome = [error]
    if plain.is_sharded:
        with suppress(ValueError):  # the check after the last tensor must not hide the first error
            deque(weights, maxlen=0)  # rank 0 joins the remaining gathers after it failed to write
        dist.broadcast_object_list(outcome)
    if outcome[0] is not None:
        raise outcome[0]
    return weights.report


def _on_the_host(weights: ServingWeights, carried: Carried) -> Iterator[dict[str, Tensor]]:
    for group in weights.groups:
        yield {key: tensor.cpu() for key, tensor in group.items()}
    for key, read in carried.tensors.items():
        yield {key: read()}


def _finish_config(folder: Path, weights: ServingWeights, carried: Carried) -> None:
    path, target = folder / "config.json", weights.target
    config = {} if target is None else json.loads(path.read_text(encoding="utf-8"))
    if rotary.rotates_halves(weights.reordered):
        config["rope_interleave"] = True
    config = for_serving(
        config if carried.config is None else inside(carried.config, config),
        "float32" if weights.report.format == "float32" else "bfloat16",
        [*weights.shapes, *carried.tensors],
        has_code=target is not None and target.is_remote_code(),
    )
    if weights.quantization_config is not None:
        config["quantization_config"] = weights.quantization_config
    path.write_text(json.dumps(config, indent=2) + "\n")
