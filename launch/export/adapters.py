"""The exports of a LoRA run, whose checkpoints hold the adapters and not the base model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from fp8dist.export.files import check_finite, new_folder
from fp8dist.export.serving import ExportReport
from fp8dist.export.special_tokens import agreeing
from fp8dist.export.tokenizer import save_tokenizer
from fp8dist.launch.job import Job
from fp8dist.launch.job.record import Record
from fp8dist.launch.model import lora
from fp8dist.launch.model.stored import for_model, open_checkpoint
from fp8dist.launch.run import for_export

Read = Callable[[str], Tensor]
"""Gives the whole value of a key of `state_dict()`."""


def reading_base(run: Record, model: nn.Module, read_checkpoint: Read) -> Read:
    """Reads frozen weights from `model.name`, unrounded, and all else from the checkpoint."""
    if not (job := run.job).lora.rank:
        return read_checkpoint
    files = open_checkpoint(job)
    lora.check_same_base(job, run)
    with lora.set_aside(model):
        stored = for_model(job, model, files)
        parameters = model.named_parameters(remove_duplicate=False)
        base = {tensor: stored[key] for key, tensor in parameters if key in stored}
    tensors = model.state_dict(keep_vars=True)

    def read(key: str) -> Tensor:
        frozen = base.get(tensors[key])
        return read_checkpoint(key) if frozen is None else frozen.whole().to(tensors[key].dtype)

    return read


def export_adapter(
    run: Record, model: nn.Module, read: Read, out: Path, tokenizer: Any
) -> ExportReport:
    """Writes a folder that PEFT loads on top of `model.name`."""
    if not (job := run.job).lora.rank:
        raise ValueError("This run has no lora.rank, and so no adapter. Export it as bf16.")
    config, layers = copy.deepcopy(lora.config_of(model)), list(lora.adapted_layers(model))
    config.base_model_name_or_path, config.revision = job.model.name, job.revision()
    config.inference_mode = True
    weights = {
        f"base_model.model.{name}.{part}.weight": read(f"{name}.{part}.{lora.ADAPTER}.weight")
        for name in layers
        for part in ("lora_A", "lora_B")
    }
    if routers := _trained_routers(job, model):
        # PEFT replaces a module whole, so the frozen weight goes with the bias.
        config.modules_to_save = routers
        both = reading_base(run, model, read)
        for name in routers:
            for key in model.get_submodule(name).state_dict(prefix=f"{name}."):
                weights[f"base_model.model.{key}"] = both(key)
    check_finite(weights)
    with new_folder(out) as folder:
        config.save_pretrained(folder)
        save_tokenizer(folder, tokenizer, for_export.tokenizer_origin(job))
        _, generation = agreeing(model.config, model.generation_config, tokenizer)
        generation.to_json_file(folder / "generation_config.json")
        (folder / "adapter_model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    return _AdapterReport("adapter", high_precision=layers, routers=routers)


def _trained_routers(job: Job, model: nn.Module) -> list[str]:
    """Those whose balancing bias the job has moved."""
    buffers = model.named_buffers() if job.optimizer.router_bias_rate else ()
    return [key.rpartition(".")[0] for key, _ in buffers if key.endswith("e_score_correction_bias")]


@dataclass
class _AdapterReport(ExportReport):
    routers: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        text = f"Exported the adapters of {len(self.high_precision)} layers, in float32."
        if self.routers:
            text += (
                f" The folder also replaces {len(self.routers)} routers, whose bias was trained. "
                "PEFT loads that. For vLLM or llama.cpp, export the merged model."
            )
        return text
