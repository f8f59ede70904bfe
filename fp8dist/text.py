"""Pieces of what users read. This imports no torch, so the command line can use it at once."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def table(rows: Sequence[Sequence[str]], *, figures: bool = False) -> str:
    """Aligned columns. With `figures`, all but the first align to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if figures and at else str.ljust for at in range(len(widths))]
    lines = ([pads[at](cell, widths[at]) for at, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def layer_table(notes: Mapping[str, str]) -> str:
    """A note for each layer. Layers that differ only by an index share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        alike.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), note), []).append(name)
    rows = [
        (f"  {pattern} ({len(names)})" if names[1:] else f"  {names[0] or '(the module)'}", note)
        for (pattern, note), names in alike.items()
    ]
    return table(rows)
