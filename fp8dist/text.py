"""Pieces of what users read. This imports no torch, so the command line can use it at once."""

import difflib
import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` could be a slip of the hand for, if any."""
    typed, lowered = str(word).lower(), {choice.lower(): choice for choice in choices}
    swapped = [choice for choice in lowered if sorted(choice) == sorted(typed)]
    close = difflib.get_close_matches(typed, lowered, n=1, cutoff=0.7) or swapped
    return lowered[close[0]] if close else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them if none is near."""
    choices = list(choices)
    near = nearest(word, choices)
    return printable(f"Did you mean '{near}'?" if near else f"Choose from: {', '.join(choices)}.")


def printable(text: str, *, keep: str = "") -> str:
    """`text` with escapes for what a terminal would obey or hide, but for what is in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def print_any_character() -> None:
    """Has standard output escape what it cannot encode. A batch system's locale may be ASCII."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def table(rows: Sequence[Sequence[str]], *, figures: bool = False) -> str:
    """Aligned columns. With `figures`, all but the first align to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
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


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's message, to quote within one of ours."""
    return " ".join(str(error).split())[:limit]
