"""Keeps the text of a key that takes text, where YAML would see a number, a date or a boolean."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from fp8dist.launch.job.schema import Section


def restore_text(annotation: Any, value: Any, typed: Any) -> Any:
    """`value`, with the parts that `annotation` declares as text or paths taken from `typed`."""
    kinds = list(_kinds(annotation))
    if isinstance(typed, list):
        return [restore_text(annotation, *pair) for pair in zip(value, typed, strict=True)]
    if isinstance(typed, dict):
        sections = [kind for kind in kinds if issubclass(kind, Section)]
        fields = {name: field for kind in sections for name, field in kind.model_fields.items()}
        return {
            key: restore_text(fields[key].annotation, part, typed[key]) if key in fields else part
            for key, part in value.items()
        }
    return typed if str in kinds or Path in kinds else value


def _kinds(annotation: Any) -> Iterator[type]:
    """The classes inside an annotation such as `list[str] | None`."""
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _kinds(argument)
    elif isinstance(annotation, type):
        yield annotation
