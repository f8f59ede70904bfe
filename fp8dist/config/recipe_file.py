"""Recipes as YAML: the named ones in configs/recipes/, and users' own files.

`Float8LinearConfig` has methods that read and write these, so it passes itself in as `kind`.
"""

import dataclasses
import enum
import functools
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml

from fp8dist import yaml_file
from fp8dist.config.casts import (
    DTYPE_NAMES,
    DTYPES,
    SECOND_CASTS,
    CastConfig,
    Float8GemmConfig,
    ScalingGranularity,
    ScalingType,
    native_dtype,
)
from fp8dist.text import suggest
from fp8dist.yaml_file import Document, Keys

Config = TypeVar("Config")

_FOLDER = Path(__file__).parent.parent / "configs" / "recipes"
_SECOND_FIELDS = {f"cast_config_{b}": f"cast_config_{a}" for a, b in SECOND_CASTS.items()}


class Float8LinearRecipeName(enum.Enum):
    """The named recipes, for scripts that prefer an enum to a string."""

    TENSORWISE = "tensorwise"
    DELAYED = "delayed"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"
    BLOCKWISE = "blockwise"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"


def recipe_names() -> list[str]:
    """The names of the recipes that ship with the library."""
    return [name.value for name in Float8LinearRecipeName]


def read(kind: type[Config], path: Path) -> Config:
    """The config that a recipe file describes."""
    document = yaml_file.load(path, text_keys=True)  # `layers` has names such as 1.10
    return _config(kind, document, (), document.data)


def parse(kind: type[Config], text: str, name: str) -> Config:
    """Like `read`, for text. `name` stands for the file in messages."""
    document = yaml_file.parse(text, name)
    return _config(kind, document, (), document.data)


def read_shipped(kind: type[Config], name: object) -> Config:
    """The recipe of this name, in any case."""
    if str(name).lower() not in recipe_names():
        raise ValueError(f"Unknown recipe '{name}'. {suggest(name, recipe_names())}")
    return _read_once(kind, _FOLDER / f"{str(name).lower()}.yaml")  # type: ignore[arg-type, no-any-return]


_read_once = functools.cache(read)


def dump(config: object) -> str:
    """Every field of `config`, so that the file does not depend on defaults."""
    return yaml.safe_dump(_plain(config), sort_keys=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return {pattern: _plain(config) or "none" for pattern, config in value}
    if isinstance(value, torch.dtype):
        return DTYPE_NAMES[value]
    return value.value if isinstance(value, enum.Enum) else value


def _config(kind: type[Config], document: Document, keys: Keys, data: Any) -> Config:
    data = _fields(document, keys, data, kind, "extends")
    try:
        base = read_shipped(kind, data.pop("extends")) if "extends" in data else kind()
    except ValueError as error:
        raise document.error((*keys, "extends"), str(error)) from None
    for name, value in data.items():
        if name.startswith("gemm_config_") or name in _SECOND_FIELDS.values():
            data[name] = _update(document, (*keys, name), value, getattr(base, name))
    for second, first in _SECOND_FIELDS.items():
        # A second cast that follows the first in the base recipe follows its changes too.
        cast = getattr(base, second)
        cast = data.get(first, cast) if cast == getattr(base, first) else cast
        data[second] = _update(document, (*keys, second), data.get(second) or {}, cast)
    data["layers"] = _layers(kind, document, (*keys, "layers"), data.get("layers") or {})
    return _replace(document, keys, base, data)  # type: ignore[no-any-return]


def _layers(
    kind: type[Config], document: Document, keys: Keys, data: Any
) -> dict[str, Config | None]:
    if not isinstance(data, dict):
        raise document.error(keys, "layers must map name patterns to a recipe or to none.")
    layers: dict[str, Config | None] = {}
    for pattern, recipe in data.items():
        if str(recipe).lower() == "none":
            layers[str(pattern)] = None
        else:
            fields = recipe if isinstance(recipe, dict) else {"extends": recipe}
            if fields.get("high_precision_tail"):
                problem = "high_precision_tail is for the whole model. Set it outside `layers`."
                raise document.error((*keys, str(pattern), "high_precision_tail"), problem)
            layers[str(pattern)] = _config(kind, document, (*keys, str(pattern)), fields)
    return layers


def _update(document: Document, keys: Keys, data: Any, base: CastConfig | Float8GemmConfig) -> Any:
    data = _fields(document, keys, data, type(base))
    native = {name: native_dtype(name) for name in ("e4m3", "e5m2")}
    choices: dict[str, dict[str, Any]] = {
        "scaling_type": {kind.value: kind for kind in ScalingType},
        "scaling_granularity": {kind.value: kind for kind in ScalingGranularity},
        "target_dtype": {**DTYPES, **native, "e4m3fn": torch.float8_e4m3fn, "none": None},
    }
    for name in data.keys() & choices.keys():
        word = str(data[name]).lower().removeprefix("torch.").removeprefix("float8_")
        if word not in choices[name]:
            hint = suggest(word, choices[name])
            raise document.error((*keys, name), f"Unknown {name} '{data[name]}'. {hint}")
        data[name] = choices[name][word]
    if data.get("scaling_type", ScalingType.STATIC) is not ScalingType.STATIC:
        data.setdefault("static_scale", None)
    return _replace(document, keys, base, data)


def _fields(document: Document, keys: Keys, data: Any, kind: type, *extra: str) -> dict[str, Any]:
    known = [*extra, *(field.name for field in dataclasses.fields(kind))]
    if not isinstance(data, dict):
        raise document.error(keys, f"Expected 'key: value' lines here, such as '{known[0]}: …'.")
    for key in data:
        if key not in known:
            hint = suggest(key, known)
            raise document.error((*keys, str(key)), f"Unknown key '{key}'. {hint}")
    return dict(data)


def _replace(document: Document, keys: Keys, base: Any, changes: dict[str, Any]) -> Any:
    try:
        return dataclasses.replace(base, **changes)
    except ValueError as error:
        named = [key for key in changes if key in str(error) and (*keys, key) in document.lines]
        raise document.error((*keys, *named[:1]), str(error)) from None
