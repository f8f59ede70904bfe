"""The loss of one micro-batch."""

from inspect import signature

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist.launch.data.batches import MicroBatch
from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.seeds import seed_everything


def logits_of(model: nn.Module, batch: MicroBatch) -> Tensor:
    seed_everything(*batch.seed)
    is_transformers = hasattr(model, "generation_config")
    # transformers separates packed documents by their positions only if it has neither a
    # key-value cache nor an attention mask.
    options: dict[str, object] = {"use_cache": False} if is_transformers else {}
    if batch.is_packed and (
        is_transformers or "position_ids" in signature(model.forward).parameters
    ):
        options["position_ids"] = batch.positions
    output = model(batch.inputs, **options)
    logits: Tensor = getattr(output, "logits", output)
    return logits.full_tensor() if isinstance(logits, DTensor) else logits


def loss_of(model: nn.Module, batch: MicroBatch) -> Tensor:
    logits, targets = logits_of(model, batch).flatten(0, 1).float(), batch.targets.flatten()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum") * batch.weight
