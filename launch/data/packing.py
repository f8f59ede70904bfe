"""Fills sequences with whole documents, and pads what is left."""

import bisect
from collections.abc import Iterable, Iterator

import numpy as np

from fp8dist.launch.data import words
from fp8dist.launch.data.encoding import Encoded
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.words import Words

_WINDOW = 1 << 21
"""Tokens that are packed together, at the least. More would fill sequences hardly better."""


def documents(parts: Iterable[Encoded], length: int, findings: Findings) -> Iterator[Words]:
    """Documents of at most `length` tokens. A longer one is split."""
    held, is_long = np.empty(0, words.DTYPE), False
    for part in parts:
        held = np.concatenate([held, part.words])
        if len(held) > length and not is_long:
            findings.add("split", part.place)
            is_long = True
        while len(held) > length or (part.ends and len(held)):
            document, held = held[:length].copy(), held[length:]
            document[0] |= words.STARTS | words.NO_TARGET  # nothing comes before it
            if not (document & words.NO_TARGET).all():
                yield document
        is_long &= not part.ends


def sequences(
    documents: Iterable[Words], length: int, findings: Findings, *, share: bool
) -> Iterator[Words]:
    """Sequences of exactly `length` words. With `share`, each takes as many documents as fit."""
    for window in words.in_groups(documents, max(_WINDOW, 256 * length)):
        for group in _best_fit(window, length) if share else ([one] for one in window):
            padding = np.full(length - sum(map(len, group)), words.NO_TARGET, words.DTYPE)
            padding[:1] |= words.STARTS
            findings.counts["padding"] += len(padding)
            yield np.concatenate([*group, padding])


def _best_fit(documents: list[Words], length: int) -> list[list[Words]]:
    """Longest first, each document goes into the fullest sequence that has room for it."""
    groups: list[list[Words]] = []
    rooms: list[tuple[int, int]] = []  # each group's free tokens and its index, sorted
    for document in sorted(documents, key=len, reverse=True):
        if (at := bisect.bisect_left(rooms, (len(document), 0))) < len(rooms):
            room, index = rooms.pop(at)
        else:
            room, index = length, len(groups)
            groups.append([])
        groups[index].append(document)
        bisect.insort(rooms, (room - len(document), index))
    return groups
