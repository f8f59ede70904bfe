"""The exports of a LoRA run, whose checkpoints hold the adapters and not the base model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from fp8dist.convert import strip_float8_state
from fp8dist.export.files import check_finite, new_folder
from fp8dist.export.serving import ExportReport
from fp8dist.export.special_tokens import agreeing
from fp8dist.export.tokenizer import save_tokenizer
from fp8dist.launch.export import for_export
from fp8dist.launch.job import Job
from fp8dist.launch.job.record import Record
from fp8dist.launch.model import frozen, hub, lora, lora_experts, modules
from fp8dist.launch.model.stored import StoredTensor, for_model, open_checkpoint

Read = Callable[[str], Tensor]
"""Gives the whole value of a key of `state_dict()`."""


def reading_base(run: Record, model: nn.Module, read_checkpoint: Read) -> Read:
    """Reads frozen weights from `model.name`, and all else from the checkpoint.

    They are not rounded to float8. They are to NVFP4, whose error the adapters have learned.
    Adapted experts get PEFT's wrappers in place, so that an export merges them as it does others.
    """
    if not run.job.lora.rank:
        return read_checkpoint
    base = _frozen(run, model)
    config = lora.config_of(model)
    read_trained = lora_experts.wrap_in_peft(model, config, read_checkpoint, keeps_float8=True)
    tensors = model.state_dict(keep_vars=True)

    def read(key: str) -> Tensor:
        stored = base.get(tensors[key])
        return read_trained(key) if stored is None else frozen.as_trained(tensors[key], stored)

    return read


def _frozen(run: Record, model: nn.Module) -> dict[Tensor, StoredTensor]:
    files = open_checkpoint(run.job)
    lora.check_same_base(run.job, run)
    with lora.set_aside(model):
        stored = for_model(run.job, model, files)
        parameters = model.named_parameters(remove_duplicate=False)
        return {p: stored[key] for key, p in parameters if not p.requires_grad and key in stored}


def export_adapter(
    run: Record, model: nn.Module, read: Read, out: Path, tokenizer: Any, is_for_nvfp4: bool
) -> ExportReport:
    """Writes a folder that PEFT loads on top of `model.name`."""
    if not (job := run.job).lora.rank:
        raise ValueError("This run has no lora.rank, and so no adapter. Export it as bf16.")
    config, weights = copy.deepcopy(lora.config_of(model)), {}
    config.base_model_name_or_path, config.revision = job.model.name, job.revision()
    config.inference_mode = True
    if whole := _changed_modules(job, model):
        config.modules_to_save = whole
        config.ensure_weight_tying = _can_stay_tied(model, whole)
        weights = _whole_modules(run, model, read, whole)
    config.target_parameters = [*lora_experts.factors(model)] or None
    read = lora_experts.wrap_in_peft(model, config, read, keeps_float8=False)
    layers = list(lora.adapted_layers(model))
    for key in (f"{name}.{part}" for name in layers for part in ("lora_A", "lora_B")):
        weights[f"{key}.weight"] = read(f"{key}.{lora.ADAPTER}.weight")
    weights = {f"base_model.model.{key}": tensor for key, tensor in weights.items()}
    check_finite(weights)
    with new_folder(out) as folder:
        config.save_pretrained(folder)
        save_tokenizer(folder, tokenizer, for_export.tokenizer_origin(job))
        _, generation = agreeing(model.config, model.generation_config, tokenizer)
        generation.to_json_file(folder / "generation_config.json")
        (folder / "adapter_model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    size = getattr(hub.text_config(model), "vocab_size", 0)
    is_resized = _saves_tokens(model, whole) and size != hub.published_vocabulary(job)
    return _AdapterReport(
        "adapter",
        high_precision=layers,
        whole=whole,
        vocabulary=size * is_resized,
        is_for_nvfp4=is_for_nvfp4,
    )


def _changed_modules(job: Job, model: nn.Module) -> list[str]:
    """Those of `lora.train_also`, and the routers whose balancing bias the job has moved."""
    with lora.set_aside(model):
        keys = [key for key, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    buffers = model.named_buffers() if job.optimizer.router_bias_rate else ()
    keys += [key for key, _ in buffers if key.endswith("e_score_correction_bias")]
    owners = dict.fromkeys(key.rpartition(".")[0] for key in keys)
    insides = tuple(f"{name}." for name in owners)
    return [name for name in owners if not name.startswith(insides)]


def _whole_modules(
    run: Record, model: nn.Module, read: Read, whole: list[str]
) -> dict[str, Tensor]:
    """PEFT replaces a module whole, so a router's frozen weight goes with its bias."""
    state = strip_float8_state(model.state_dict(keep_vars=True))
    insides, saved = tuple(f"{name}." for name in whole), lora.state_to_save(model)
    keys = [key for key in state if key.startswith(insides)]
    base = {} if saved.keys() >= {*keys} else _frozen(run, model)
    return {key: read(key) if key in saved else base[state[key]].whole().float() for key in keys}


def _saves_tokens(model: Any, whole: list[str]) -> bool:
    tables = (model.get_input_embeddings(), modules.head(model))
    return any(model.get_submodule(name) in tables for name in whole)


def _can_stay_tied(model: Any, whole: list[str]) -> bool:
    """PEFT then makes a head of its own, which has no bias."""
    head = modules.head(model)
    is_tied = head.weight is model.get_input_embeddings().weight
    return is_tied and head.bias is None and _saves_tokens(model, whole)


@dataclass
class _AdapterReport(ExportReport):
    whole: list[str] = field(default_factory=list)
    vocabulary: int = 0
    """Its size, if the base has another."""
    is_for_nvfp4: bool = False

    def __str__(self) -> str:
        text = f"Exported the adapters of {len(self.high_precision)} layers, in float32."
        if self.whole:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in self.whole))
            text += (
                f" The folder also replaces {len(self.whole)} modules that were trained ({kinds}). "
                "PEFT loads that. For vLLM or llama.cpp, export the merged model."
            )
        if self.vocabulary:
            text += f" Call resize_token_embeddings({self.vocabulary}) on the base model first."
        if self.is_for_nvfp4:
            text += (
                " They were trained on a base in NVFP4, and give other results on one that is not "
                "rounded alike. The merged export is the model that trained."
            )
        return text
