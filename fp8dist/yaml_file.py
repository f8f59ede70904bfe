"""Reads YAML as people write it, within fixed limits, and remembers the line of each key."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fp8dist.text import printable

MAX_BYTES = 1 << 18
MAX_DEPTH = 32
MAX_DIGITS = 256
MAX_VALUES = 50_000
"""Counted with every alias expanded."""
MAX_CHARACTERS = 1 << 22
"""Of all values with their dotted keys, and with every alias expanded."""

_TOO_MUCH = (
    f"more than {MAX_VALUES} values, {MAX_DEPTH} levels or {MAX_CHARACTERS} characters "
    "once aliases are expanded"
)

Keys = tuple[Any, ...]


@dataclass(frozen=True)
class Document:
    """The content of a YAML file, and where each part of it stands."""

    name: str
    data: Any
    lines: dict[Keys, int]
    typed: Any = None
    """Like `data`, but each number, date and boolean is the text that the file has for it."""

    def line(self, *keys: Any) -> int:
        """The line of a nested key, or of the nearest parent that the file has."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return self.lines.get(keys, 1)

    def error(self, keys: Keys, message: str) -> ValueError:
        return _error(self.name, self.line(*keys), message)


def _error(name: str, line: int, message: str) -> ValueError:
    return ValueError(printable(f"{name}:{line}: {message}"))


_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_GUESSED = (*_NUMBERS, "tag:yaml.org,2002:bool", "tag:yaml.org,2002:timestamp")


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError, TypeError):
            # It only looked like a date or a number, as 2024-13-45 does.
            del self.recursive_objects[node]
            return self.construct_scalar(node)  # type: ignore[arg-type]


class _TextKeyLoader(_Loader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        for key, _ in node.value:
            if key.tag in _GUESSED:
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class _TextConstructor(yaml.constructor.SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_guessed = isinstance(node, yaml.ScalarNode) and node.tag in _GUESSED
        return node.value if is_guessed else super().construct_object(node, deep)


# YAML 1.1 reads 3e-4 as a string. Nobody means that.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    # YAML 1.1 reads 0100 as octal.
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def load(path: str | Path, *, text_keys: bool = False) -> Document:
    """Reads a file. Every problem is a `ValueError` that names the file and the line.

    With `text_keys`, a key such as `1.10` stays as it is typed.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(printable(f"{path}: cannot read the file: {error.strerror}")) from None
    if len(raw) > MAX_BYTES:
        raise ValueError(
            printable(f"{path}: the file is larger than the limit of {MAX_BYTES} bytes")
        )
    return parse(raw, str(path), text_keys=text_keys)


def parse(text: str | bytes, name: str, *, text_keys: bool = False) -> Document:
    """Like `load`, for a file's content. `name` stands for the file in messages."""
    try:
        _check_events(text, name)
        loader = _TextKeyLoader(text) if text_keys else _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return Document(name, None, {})
        lines = _index(root, name)
        data = loader.construct_document(root)
        return Document(name, data, lines, _TextConstructor().construct_document(root))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _error(name, line, _in_plain_words(error)) from None
    except yaml.reader.ReaderError as error:
        raw = text if isinstance(text, bytes) else text.encode(errors="replace")
        line = raw.count(b"\n", 0, error.position) + 1
        problem = "holds a control character" if error.encoding == "unicode" else "is not UTF-8"
        raise _error(name, line, f"this {problem}; save the file as plain text in UTF-8") from None


def _in_plain_words(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        return "YAML does not allow a tab here; indent with spaces"
    if "'`'" in problem:
        return "YAML does not allow a backtick here; leave out the ``` lines of a copied example"
    mark = error.problem_mark
    read = mark.buffer[: (mark.pointer or 0) + 1] if mark and mark.buffer else ""
    if (at := read.rfind("\xa0")) >= 0:
        line = read.count("\n", 0, at) + 1
        return f"{problem}; line {line} has a no-break space, which YAML does not take for a space"
    return problem


def _check_events(text: str | bytes, name: str) -> None:
    # Before the nodes are built, which recurses and takes longer.
    depth = values = characters = 0
    lengths: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.ScalarEvent):
            lengths[event.anchor] = len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            characters += lengths.get(event.anchor, 0)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if depth > MAX_DEPTH:
            raise _error(name, line, f"nested more than {MAX_DEPTH} levels deep")
        if values > 2 * MAX_VALUES + 1 or characters > MAX_CHARACTERS:  # a value may have a key
            raise _error(name, line, _TOO_MUCH)


def _index(root: yaml.Node, name: str) -> dict[Keys, int]:
    """The line of each value. This walks through aliases, so it also enforces the limits."""
    lines: dict[Keys, int] = {}
    characters = 0
    _check_digits(root, name)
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
                raise _error(name, line, "a key must be a plain word")
            if path in lines:
                raise _error(name, line, f"'{key}' is already set on line {lines[path]}; keep one")
            _check_digits(marker, name)
            _check_digits(child, name)
            characters += sum(len(str(part)) for part in path) + len(child.value)
            if len(lines) >= MAX_VALUES or len(path) > MAX_DEPTH or characters > MAX_CHARACTERS:
                raise _error(name, line, _TOO_MUCH)
            lines[path] = line
            pending.append((path, child))
    return lines


def _check_digits(node: yaml.Node, name: str) -> None:
    if node.tag in _NUMBERS and len(node.value) > MAX_DIGITS:
        problem = f"a number has more than {MAX_DIGITS} digits; quote it if it is text"
        raise _error(name, node.start_mark.line + 1, problem)
