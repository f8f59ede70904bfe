"""The package has the floors that docs/architecture.md lists, and no import circle.

In that listing, a part is a file or a folder, and may have parts of its own indented below it.
Those that share a line do not import each other. A folder's `__init__.py` stands above its parts.
"""

import ast
import functools
import graphlib
import itertools
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("fp8dist", "parallel_styles", "launch")
APART = {"fp8dist/linear.py"}
"""It may import anything, and nothing may import it."""


@functools.cache
def floors():
    """The line of each listed part, by its path."""
    listing = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    found, parents = {}, []
    for number, line in enumerate(listing.splitlines()[1:]):
        names = [*itertools.takewhile(is_part, line.strip().partition("  ")[0].split())]
        indent = len(line) - len(line.lstrip())
        if names:
            parents = [(depth, path) for depth, path in parents if depth < indent]
            paths = [(parents[-1][1] if parents else "") + name for name in names]
            found |= {path.rstrip("/"): number for path in paths}
            parents.append((indent, paths[-1]))
    return found


def is_part(word):
    return word.endswith(("/", ".py"))


def part_of(file):
    """The innermost listed part that holds a file."""
    path = PurePosixPath(file)
    return next(str(part) for part in (path, *path.parents) if str(part) in floors())


@functools.cache
def files():
    """By the name of their module."""
    found = {}
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        if path == path.resolve():  # fp8dist/ links to the other folders
            file = path.relative_to(ROOT).as_posix()
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            found[name if name.startswith("fp8dist") else f"fp8dist.{name}"] = file
    return found


@functools.cache
def imports():
    """Pairs of a file and one that it imports, also inside a function or only for its types."""
    pairs = set()
    for file in files().values():
        for node in ast.walk(ast.parse((ROOT / file).read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file}:{node.lineno} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                names = [name if name in files() else node.module for name in members]
            pairs |= {(file, files()[name]) for name in names if name in files()}
    return sorted(pairs)


def test_the_listing_has_every_part_and_no_other():
    assert [part for part in floors() if not (ROOT / part).exists()] == []
    divided = {str(PurePosixPath(part).parent) for part in floors()}
    unlisted = [
        file
        for file in files().values()
        if part_of(file) in divided and file not in (f"{part_of(file)}/__init__.py", *APART)
    ]
    assert unlisted == []


def test_each_part_imports_only_parts_below_it():
    def is_allowed(file, imported):
        ours, theirs = part_of(file), part_of(imported)
        return imported not in APART and (ours == theirs or floors()[ours] < floors()[theirs])

    assert [pair for pair in imports() if not is_allowed(*pair) and pair[0] not in APART] == []


def test_no_modules_form_a_circle():
    graph = graphlib.TopologicalSorter()
    for pair in imports():
        graph.add(*pair)
    graph.prepare()  # its error names the circle
