"""Reads YAML as people write it, within fixed limits, and remembers the line of each key."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1 << 18
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""Counted with every alias expanded."""

Keys = tuple[Any, ...]


@dataclass(frozen=True)
class Document:
    """The content of a YAML file, and where each part of it stands."""

    name: str
    data: Any
    lines: dict[Keys, int]

    def line(self, *keys: Any) -> int:
        """The line of a nested key, or of the nearest parent that the file has."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return self.lines.get(keys, 1)

    def error(self, keys: Keys, message: str) -> ValueError:
        return ValueError(f"{self.name}:{self.line(*keys)}: {message}")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `3e-4` as a string. Nobody means that."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:  # such as a date with no such day
            problem = f"cannot read this value ({error}); quote it if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    # YAML 1.1 reads 0100 as octal.
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def load(path: str | Path) -> Document:
    """Reads a file. Every problem is a `ValueError` that names the file and the line."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: cannot read the file: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise ValueError(f"{path}: the file is larger than the limit of {MAX_BYTES} bytes")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    return parse(text, str(path))


def parse(text: str, name: str) -> Document:
    """Like `load`, for text. `name` stands for the file in messages."""
    try:
        _check_nesting(text, name)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return Document(name, None, {})
        lines = _index(root, name)
        return Document(name, loader.construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tab = "'\\t'" in str(error.problem)
        problem = "YAML does not allow a tab here; indent with spaces" if tab else error.problem
        raise ValueError(f"{name}:{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{name}: {str(error).splitlines()[0]}") from None


def _check_nesting(text: str, name: str) -> None:
    # On events, since building the nodes recurses.
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ValueError(f"{name}:{line}: nested more than {MAX_DEPTH} levels deep")


def _index(root: yaml.Node, name: str) -> dict[Keys, int]:
    lines: dict[Keys, int] = {}
    pending: list[tuple[Keys, yaml.Node]] = [((), root)]
    while pending:
        keys, node = pending.pop()
        children: list[tuple[Any, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(key.value, key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for key, marker, child in children:
            path, line = (*keys, key), marker.start_mark.line + 1
            if isinstance(key, list):
                raise ValueError(f"{name}:{line}: a key must be a plain word")
            if path in lines:
                raise ValueError(
                    f"{name}:{line}: '{key}' is already set on line {lines[path]}; keep one"
                )
            if len(lines) >= MAX_VALUES or len(path) > MAX_DEPTH:
                raise ValueError(
                    f"{name}:{line}: more than {MAX_VALUES} values or {MAX_DEPTH} levels "
                    "once aliases are expanded"
                )
            lines[path] = line
            pending.append((path, child))
    return lines
