"""A folder of PEFT's in `model.name`, which stands for its base model and `model.adapter`."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fp8dist.launch.job.schema import Job

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_IN_A_WRAPPER = re.compile(r"\.(?:lora_|token_adapter|modules_to_save|original_module)")
_ROUTERS = ("gate", "router")


def resolve(job: Job) -> None:
    """Takes from the adapter's folder what the job leaves unset. Paths are absolute by now."""
    model, key = job.model, "model.adapter"
    if model.pretrained and os.path.isabs(name := model.name or "") and Path(name, CONFIG).exists():
        if model.adapter is not None:
            raise job.error("model.name", "is an adapter too. Name the base of model.adapter.")
        model.adapter, key = Path(name), "model.name"
    if (folder := model.adapter) is None:
        return
    if not (model.name and model.pretrained):
        raise job.error(key, "needs the pretrained model that it adapts, in model.name.")
    config, keys = _read(job, key, folder)
    if key == "model.name":
        model.name = _base(job, folder, config)
        model.revision = model.revision or config.get("revision")
    if job.data.tokenizer is None and (folder / "tokenizer_config.json").is_file():
        job.data.tokenizer = str(folder)
    if job.lora.rank and config.get("peft_type") == "LORA":
        _train_the_same(job, config, keys)


def _read(job: Job, key: str, folder: Path) -> tuple[dict[str, Any], list[str]]:
    if (folder / "adapter_model.bin").exists() and not (folder / WEIGHTS).exists():
        raise job.error(
            key,
            f"{folder} has no {WEIGHTS}. Pickled weights can run code, so they are not read: "
            "load the adapter in PEFT, and save it again.",
        )
    path = folder / CONFIG
    try:
        config = dict(json.loads(path.read_bytes()))
        with safe_open(path := folder / WEIGHTS, "numpy") as file:
            return config, file.keys()
    except (OSError, ValueError, TypeError, SafetensorError):
        raise job.error(key, f"{path} is missing or damaged.") from None


def _base(job: Job, folder: Path, config: dict[str, Any]) -> str:
    name = str(config.get("base_model_name_or_path") or "")
    path = os.path.abspath(os.path.expanduser(name))  # from the working directory, as PEFT has it
    if name and os.path.isdir(path) and not Path(path, CONFIG).exists():
        return path
    if not name or name.startswith(("/", ".", "~")) or os.path.isdir(path):
        raise job.error(
            "model.name",
            f"{folder} adapts '{name}', and no such base model is here. Give the base as "
            f"model.name, and set model.adapter={folder}.",
        )
    return name


def _train_the_same(job: Job, config: dict[str, Any], keys: list[str]) -> None:
    """By default a LoRA job trains what the adapter has trained, at the same scale."""
    targets: dict[str, None] = {}
    whole: dict[str, None] = {}
    for key in keys:
        path = [part for part in _IN_A_WRAPPER.split(key)[0].split(".") if part != "base_layer"]
        path = path if _IN_A_WRAPPER.search(key) else path[:-1]
        name = next((part for part in reversed(path) if not part.isdigit()), "")
        if ".lora_" in key and any(map(str.isdigit, path)) and name not in _ROUTERS:
            targets["experts" if "experts" in path else name] = None
        else:  # a job gives these no adapter, so it merges theirs
            whole[name] = None
    job.set_default("lora.targets", [*targets] or None)
    job.set_default("lora.train_also", [name for name in whole if name not in targets] or None)
    if job.lora.rank == config.get("r") and not {"alpha", "rslora"} & job.lora.model_fields_set:
        job.set_default("lora.alpha", float(config.get("lora_alpha") or 0) or None)
        job.set_default("lora.rslora", bool(config.get("use_rslora")))
