"""From a job file and `key=value` overrides to a checked job with absolute paths."""

import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fp8dist import yaml_file
from fp8dist.launch.job import adapter, record
from fp8dist.launch.job.as_typed import restore_text
from fp8dist.launch.job.errors import JobError, as_job_error
from fp8dist.launch.job.schema import Data, Job, Part, Section, origin
from fp8dist.text import nearest, printable

_SHIPPED = Path(__file__).resolve().parents[2] / "configs"
_COMMAND_LINE = "command line"
_MAX_PATH = 4096
# These say nothing without their section, so `log.name` is no slip for `model.name`.
_VAGUE_KEYS = ("name", "config", "every", "keep", "field", "files", "dtype", "rank", "timeout")


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file, or the shipped job of that name. Every problem is a `JobError`."""
    if not os.path.isfile(path) and is_shipped(str(path)):
        path = _SHIPPED / f"{path}.yaml"
    with as_job_error(ValueError):
        document = yaml_file.load(path)
    if not isinstance(document.data, dict):
        raise JobError(f"{path}:1: a job file holds 'key: value' lines, such as 'output_dir: run'.")
    origins = {".".join(map(str, keys)): f"{path}:{n}" for keys, n in document.lines.items()}
    origins[""] = f"{path}:1"
    # A section whose lines are all commented out is null.
    data = {key: value for key, value in document.data.items() if value is not None}
    return _overridden(data, document.typed, overrides, origins, Path(path).expanduser().parent)


def is_shipped(name: str) -> bool:
    return name in (job.stem for job in _SHIPPED.glob("*.yaml"))


def with_overrides(data: dict[str, Any], overrides: Sequence[str], source: Path) -> Job:
    """Like `load_job`, for the keys that a run has stored in `source`."""
    return _overridden(data, data, overrides, {"": str(source)}, Path.cwd())


def _overridden(
    data: dict[str, Any],
    typed: Any,
    overrides: Sequence[str],
    origins: dict[str, str],
    job_folder: Path,
) -> Job:
    for override in overrides:
        keys, value, text = _read_override(override, origins)
        data, typed = _with(data, keys, value), _with(typed, keys, text)
    restored = restore_text(Job, data, typed)
    if restored != data and (job := _as_first_read(data, restored, origins, job_folder)):
        return job
    return _checked(restored, origins, job_folder)


def _checked(data: dict[str, Any], origins: dict[str, str], job_folder: Path) -> Job:
    try:
        job = Job.model_validate(data)
    except ValidationError as error:
        raise _explain(error, origins) from None
    job._origins = origins
    _check_model(job)
    _check_lora(job)
    _check_optimizer(job)
    _check_monitor(job)
    _choose_length(job, origins)
    _resolve_paths(job, origins, job_folder)
    adapter.resolve(job)
    record.inherit(job)
    return job


def _as_first_read(
    data: dict[str, Any], restored: dict[str, Any], origins: dict[str, str], job_folder: Path
) -> Job | None:
    """The job with YAML's own reading of its text, if it began a run that way.

    Such a run with `output_dir: 2026_10_01` is in the folder 20261001.
    """
    try:
        job = _checked(data, origins, job_folder)
        stored = record.read(job.output_dir)
    except (JobError, OSError):
        return None
    typed_folder = Path(restored["output_dir"]).expanduser().absolute()
    if typed_folder != job.output_dir and (typed_folder / record.FILE).exists():
        return None
    is_its_run = stored and not job.rules.keeps_typed_text and not record.changes(stored, job, {})
    return job if is_its_run else None


def _read_override(override: str, origins: dict[str, str]) -> tuple[list[str], Any, Any]:
    """The keys of `a.b=value`, its value as YAML, and its value as typed. Notes its origin."""
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise JobError(f"{_COMMAND_LINE}: {override!r} is not key=value, such as train.steps=10.")
    value: Any = text
    typed: Any = text
    # A path may hold anything, such as the * of a glob or a #, which YAML would interpret.
    if key != "output_dir" and not text.startswith(("*", "~", "@", "%")) and " #" not in text:
        with as_job_error(ValueError):
            document = yaml_file.parse(text, f"{_COMMAND_LINE}: {override:.80}")
        value = document.data
        if text.strip().lower() in ("", "null") or text.lstrip().startswith(("[", "{", "'", '"')):
            typed = document.typed
    for stale in [known for known in origins if known.startswith(f"{key}.")]:
        del origins[stale]
    origins[key] = _COMMAND_LINE
    parts = key.split(".")
    for depth in range(1, len(parts)):
        origins.setdefault(".".join(parts[:depth]), _COMMAND_LINE)
    return parts, value, typed


def _with(data: Any, keys: list[str], value: Any) -> dict[str, Any]:
    # Copies on the way down, since a YAML alias can share one mapping between keys.
    data = data if isinstance(data, dict) else {}
    return {**data, keys[0]: _with(data.get(keys[0]), keys[1:], value) if keys[1:] else value}


def _explain(error: ValidationError, origins: dict[str, str]) -> JobError:
    # A misspelt key also leaves the right one missing, so unknown keys come first.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        message = f"unknown key '{key:.80}'. {_suggest_key(key, first['input'])}"
    elif first["type"] == "missing":
        message = f"{key} is missing. Add it to the job."
    elif first["input"] is None:
        message = f"{key} has no value. Give it one, or leave the key out."
    elif first["type"] == "model_type":
        message = f"{key} is a section: put its keys on indented lines below it."
    else:
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        message = f"{key}: {reason}, not {first['input']!r:.80}."
    return JobError(printable(f"{origin(origins, key)}: {message}"))


def _suggest_key(key: str, value: Any) -> str:
    sections = {
        name: [f"{name}.{leaf}" for leaf in field.annotation.model_fields]
        for name, field in Job.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }
    dotted = [known for keys in sections.values() for known in keys]
    parent, _, leaf = key.rpartition(".")
    if key in dotted:
        return f"In a file, write '{leaf}' on an indented line below '{parent}:'."
    same_word = [known for known in dotted if known.endswith(f".{leaf}")]
    if same_word and not (parent and leaf in _VAGUE_KEYS):
        return f"Did you mean {' or '.join(map(repr, same_word))}?"
    # Without the section's name, which would make any two of its keys look alike.
    siblings = sections.get(parent, list(Job.model_fields))
    strays = [] if parent or isinstance(value, dict) else dotted
    by_word = {known.rpartition(".")[2]: known for known in (*strays, *siblings)}
    if near := nearest(leaf, by_word):
        return f"Did you mean '{by_word[near]}'?"
    return f"Choose from: {', '.join(siblings)}."


def _check_model(job: Job) -> None:
    model = job.model
    if not (model.name or model.factory or "model_type" in model.config):
        raise job.error(
            "model",
            "give a hub name or folder in model.name, an architecture in model.config (with its "
            "model_type), or your own function in model.factory.",
        )
    for key, function in (("model.factory", model.factory), ("model.plan", model.plan)):
        if function is not None and ":" not in function:
            raise job.error(key, "name a function as 'file.py:function' or 'module:function'.")


def _check_lora(job: Job) -> None:
    given = job.lora.model_fields_set
    if given and "rank" not in given:  # `lora.rank=null` turns a job's LoRA off
        raise job.error(f"lora.{min(given)}", "has no effect without lora.rank, such as 16.")
    if job.lora.is_in_nvfp4() and not job.lora.freeze_in_float8:
        raise job.error(
            "lora.frozen_format",
            "lora.freeze_in_float8=false keeps the frozen weights in float32. Remove one of them.",
        )


def _check_optimizer(job: Job) -> None:
    settings = job.optimizer
    if not settings.is_users():
        settings.name = settings.name.lower()
        if settings.name not in ("adamw", "muon"):
            raise job.error(
                "optimizer.name",
                "choose adamw or muon, or name a class as 'torch.optim:SGD' or 'file.py:Class'.",
            )
    if settings.name == "adamw" and settings.options:
        raise job.error("optimizer.options", "adamw has none. Use keys such as optimizer.betas.")
    if settings.name != "adamw" and settings.state_dtype != "float32":
        raise job.error("optimizer.state_dtype", "only adamw can keep its state in float8.")


def _check_monitor(job: Job) -> None:
    # With float8.recipe=none there is nothing to see, and a job can serve as its own baseline.
    if job.log.numerics_every and job.train.compile and job.float8.recipe != "none":
        raise job.error(
            "log.numerics_every",
            "the monitor cannot see casts inside a compiled graph. Set train.compile=false, which "
            "a job may do when it resumes.",
        )


def _choose_length(job: Job, origins: dict[str, str]) -> None:
    """Steps or epochs on the command line replace the file's length, whichever key that has."""
    if job.train.epochs is None or "train.steps" not in origins:
        return
    steps, epochs = (
        origin(origins, f"train.{key}") == _COMMAND_LINE for key in ("steps", "epochs")
    )
    if steps == epochs:
        raise job.error("train.epochs", "give either train.steps or train.epochs, not both.")
    if steps:
        job.train.epochs = None


def _resolve_paths(job: Job, origins: dict[str, str], job_folder: Path) -> None:
    find = functools.cache(_glob)  # aliases can repeat one pattern thousands of times

    def matches(key: str, name: str, *, required: bool) -> list[str]:
        """What `name` matches beside the job file or in the working directory."""
        if len(name) > _MAX_PATH or "\0" in name:
            raise job.error(key, f"{name!r:.80} cannot be a path.")
        typed = origin(origins, key) == _COMMAND_LINE
        folders = [Path.cwd()] if typed else [job_folder.absolute(), Path.cwd()]
        found = [paths for folder in folders if (paths := find(folder, name))]
        if found and found[0] != found[-1]:
            raise job.error(
                key, f"'{name}' could be {found[0][0]} or {found[-1][0]}. Give an absolute path."
            )
        if required and not found:
            places = " or ".join(dict.fromkeys(map(str, folders)))
            where = "" if os.path.isabs(os.path.expanduser(name)) else f" in {places}"
            raise job.error(key, f"found no '{name}'{where}.")
        return found[0] if found else []

    def path_or_name(key: str, name: str) -> str:
        is_path = name.startswith(("/", ".", "~")) or name.endswith((".py", ".yaml", ".yml"))
        return next(iter(matches(key, name, required=is_path)), name)

    def function(key: str, name: str) -> str:
        source, _, attribute = name.rpartition(":")
        return f"{path_or_name(key, source)}:{attribute}" if source.endswith(".py") else name

    def pattern(key: str, name: str) -> str:
        """An absolute path or glob. Only the data's reader knows which matches are data."""
        found, name = matches(key, name, required=True), os.path.expanduser(name)
        folder = Path.cwd() if find(Path.cwd(), name) else job_folder.absolute()
        if os.path.exists(folder / name):
            return found[0]
        return os.path.join(glob.escape(str(folder)), name)

    def patterns(key: str, names: list[str] | None) -> list[str] | None:
        return names and [pattern(f"{key}.{n}", name) for n, name in enumerate(names)]

    model, data = job.model, job.data
    job.output_dir = job.output_dir.expanduser().absolute()
    data.cache_dir = (data.cache_dir or job.output_dir / "tokens").expanduser().absolute()
    model.name = model.name and path_or_name("model.name", model.name)
    if model.adapter is not None:
        model.adapter = Path(matches("model.adapter", str(model.adapter), required=True)[0])
    model.factory = model.factory and function("model.factory", model.factory)
    job.optimizer.name = function("optimizer.name", job.optimizer.name)
    model.plan = model.plan and function("model.plan", model.plan)
    if data.tokenizer and data.tokenizer != "bytes":
        data.tokenizer = path_or_name("data.tokenizer", data.tokenizer)
    recipe = job.float8.recipe
    job.float8.recipe = (
        path_or_name("float8.recipe", recipe) if "." in recipe or "/" in recipe else recipe.lower()
    )
    if data.chat_template is not None:
        data.chat_template = matches("data.chat_template", data.chat_template, required=True)[0]
    sources: dict[str, Data | Part] = {"data": data, **data.parts()}
    for key, source in sources.items():
        source.dataset = source.dataset and path_or_name(f"{key}.dataset", source.dataset)
        source.files = patterns(f"{key}.files", source.files)
    job.validation.files = patterns("validation.files", job.validation.files)
    if (start := job.train.start_from) is not None:
        # A run that has its own checkpoint no longer needs it, and RUN/best is no file.
        run = start.parent if start.name == record.BEST else start
        found = matches("train.start_from", glob.escape(str(run)), required=False)
        place = found[0] if found else os.path.abspath(run.expanduser())
        job.train.start_from = Path(place) / start.relative_to(run)


def _glob(folder: Path, name: str) -> list[str]:
    name = os.path.expanduser(name)
    # A file that really is called "part[1].txt" wins over the pattern.
    names = (
        [name]
        if os.path.exists(folder / name)
        else glob.glob(name, root_dir=folder, recursive=True)
    )
    return sorted(os.path.abspath(folder / found) for found in names)
