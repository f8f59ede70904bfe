"""What a job takes from transformers and the Hugging Face hub.

transformers takes seconds to import and a job with its own model may never need it, so each
function imports it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8dist.export.config import without_quantization
from fp8dist.launch.job import Job, JobError, fingerprints
from fp8dist.text import one_line, suggest

# Keys of published config.json files that transformers accepts and stores under another name.
_RENAMED = {"rope_theta", "rope_scaling", "torch_dtype", "attn_implementation", "head_dim"}
DEQUANTIZE = "Train from the model's bf16 or float8 weights."


def load_config(job: Job) -> Any:
    """The transformers config of `model.name`, or of a new model, with `model.config` applied."""
    from transformers import CONFIG_MAPPING, AutoConfig

    settings = dict(job.model.config)
    if job.model.name:
        base = _published_config(job)
        if job.model.pretrained:
            _check_quantization(job, _quantization(base))
        base = without_quantization(base)
        if settings.pop("model_type", base.model_type) != base.model_type:
            raise job.error(
                "model.config.model_type",
                f"{job.model.name} is a {base.model_type}. Remove model.config or model.name.",
            )
    else:
        kind = str(settings.pop("model_type")).lower()
        if kind not in CONFIG_MAPPING:
            hint = suggest(kind, CONFIG_MAPPING.keys()).partition("Choose")[0]
            raise job.error("model.config.model_type", f"transformers has no '{kind}'. {hint}")
        base = AutoConfig.for_model(kind)
    # transformers would keep a misspelt key, and build the default size.
    per_layer = getattr(base.get_text_config(), "per_layer_attributes", None) or ()
    for key in sorted(settings.keys() - per_layer):  # reading one of those raises
        if not (hasattr(base, key) or hasattr(base.get_text_config(), key) or key in _RENAMED):
            hint = suggest(key, base.to_dict())
            raise job.error(f"model.config.{key}", f"a {base.model_type} has no such key. {hint}")
    config = base
    if settings or not job.model.name:
        with explained(job, "model.config"):
            published = base.to_dict() if job.model.name else {}
            is_routed = job.rules.routes_config
            values = _applied(base, published, settings) if is_routed else published | settings
            config = type(base)(**values)
    # transformers fetches a model's code from here, and would otherwise take the main branch's.
    has_code = job.model.name and job.model.trust_remote_code
    config.name_or_path = str(local_folder(job, "*.py")) if has_code else base.name_or_path
    return config


def declared_block(job: Job) -> list[int]:
    """The shape of the blocks that share a scale in a float8 checkpoint, if its config has one."""
    quantization = _quantization(_published_config(job))
    groups = (quantization.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return next(filter(None, [quantization.get("weight_block_size"), *blocks]), [])


def published_vocabulary(job: Job) -> int:
    """The rows that the embedding has in the files of `model.name`."""
    return getattr(_published_config(job).get_text_config(), "vocab_size", 0)


def is_published_tied(job: Job) -> bool:
    return getattr(_published_config(job), "tie_word_embeddings", False)


def is_multimodal(model: nn.Module) -> bool:
    return "text_config" in getattr(getattr(model, "config", None), "sub_configs", ())


def text_config(model: Any) -> Any:
    """The config that holds the language model's sizes, if the model has one."""
    return model.config.text_config if is_multimodal(model) else getattr(model, "config", None)


def causal_lm(job: Job, config: Any) -> nn.Module:
    """A float32 model on the default device, initialised by its own constructor."""
    from transformers import AutoModelForCausalLM

    with explained(job, "model"):
        model: nn.Module = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=job.model.trust_remote_code
        )
    return model


def load_tokenizer(job: Job) -> Any:
    """The job's transformers tokenizer, or `None` if its tokens are bytes."""
    name = job.data.tokenizer or job.model.name
    if name in (None, "bytes"):
        return None
    from transformers import AutoTokenizer

    key = "data.tokenizer" if job.data.tokenizer else "model.name"
    access = _access(job) | ({"revision": None} if job.data.tokenizer else {})
    with explained(job, key):
        tokenizer = AutoTokenizer.from_pretrained(name, **access)
    # A folder without tokenizer files can yield one that knows its special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise job.error(key, f"{name} holds no tokenizer. Set data.tokenizer.")
    return tokenizer


def byte_tokenizer() -> Any:
    """A transformers tokenizer whose ids are UTF-8 bytes, with 0 as the end of a document."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<0x00>")


def weight_files(job: Job) -> list[Path]:
    """The safetensors files of `model.name`, downloaded if need be."""
    entries = ("model.safetensors", fingerprints.INDEX)
    folder = local_folder(job, *entries)
    if not any((folder / name).is_file() for name in entries):
        raise job.error(
            "model.name",
            f"{job.model.name} has no model.safetensors. Pickled weights can run code, so they are "
            "not read: convert them, or set model.pretrained=false to train from scratch.",
        )
    with explained(job, "model.name"):
        names = fingerprints.weight_names(folder)
    if not all((folder / name).is_file() for name in names):
        folder = local_folder(job, *names)
    return [folder / name for name in names]


def load_generation_config(job: Job, model: Any) -> None:
    """Gives `model` the sampling defaults and stop tokens that `model.name` ships, if any."""
    if job.model.name and hasattr(model, "generation_config"):
        from transformers import GenerationConfig

        has_own = job.model.adapter and (job.model.adapter / "generation_config.json").is_file()
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(
                str(job.model.adapter if has_own else job.model.name),
                revision=job.revision() or "main",
            )


def local_folder(job: Job, *patterns: str) -> Path:
    """A local folder with those files of `model.name` that match."""
    from huggingface_hub import snapshot_download

    name, revision = job.model.name, job.revision()
    assert name
    if Path(name).is_dir():
        return Path(name)
    if not job._asks_the_hub and (fetched := fingerprints.model_folder(job)):
        return fetched
    with explained(job, "model.name"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))


def _applied(base: Any, published: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The values of a config with `settings` applied, each where the model reads it."""
    settings = dict(settings)
    if (text := getattr(base, "text_config", None)) is not None:
        for_text = {k: v for k, v in settings.items() if hasattr(text, k) or k in _RENAMED}
        settings["text_config"] = for_text | settings.get("text_config", {})
        settings = {
            k: v for k, v in settings.items() if hasattr(base, k) or k == "attn_implementation"
        }
    for key in base.sub_configs:
        if isinstance(settings.get(key), dict) and getattr(base, key) is not None:
            settings[key] = _applied(getattr(base, key), published.get(key, {}), settings[key])
    # transformers would ignore a new `rope_theta`, and lose the old one to a new `rope_scaling`.
    if rope := published.get("rope_parameters"):
        rope = rope.get("full_attention", rope)
        if "rope_scaling" in settings:
            for key in rope.keys() - {"rope_theta", "partial_rotary_factor"}:
                del rope[key]
            rope |= settings.pop("rope_scaling") or {}
        if "rope_theta" in settings:
            rope["rope_theta"] = settings.pop("rope_theta")
    return published | settings


def _published_config(job: Job) -> Any:
    from transformers import AutoConfig

    assert job.model.name
    with explained(job, "model.name"):
        return AutoConfig.from_pretrained(job.model.name, **_access(job))


def _quantization(config: Any) -> dict[str, Any]:
    parts = (
        getattr(part, "quantization_config", None) for part in (config, config.get_text_config())
    )
    return next(filter(None, parts), {})


def _check_quantization(job: Job, quantization: dict[str, Any]) -> None:
    """Refuses the formats that `stored.py` does not read, before their weights are downloaded."""
    method = quantization.get("quant_method", "bitsandbytes")  # its oldest files name no method
    if method == "compressed-tensors":
        method = "rotated" if quantization.get("transform_config") else quantization.get("format")
    if method == "modelopt":
        method = f"modelopt {quantization.get('quant_algo')}"
    readable = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "float-quantized", "naive-quantized")
    if quantization and method not in (*readable, "nvfp4-pack-quantized", "modelopt NVFP4"):
        raise job.error("model.name", f"this model is quantized ({method}). {DEQUANTIZE}")


def _access(job: Job) -> dict[str, Any]:
    return {"revision": job.revision(), "trust_remote_code": job.model.trust_remote_code}


@contextmanager
def explained(job: Job, key: str) -> Iterator[None]:
    """The hub client and config validation raise many unrelated types for a user's mistake."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            message = (
                "this model runs code of its own. If you trust it, set model.trust_remote_code."
            )
        else:
            message = one_line(error)
        raise job.error(key, message) from None
