"""The documents of a file, a piece at a time: text, token ids or conversations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fp8dist.launch.data import conversations, dataset, formats, tables, words
from fp8dist.launch.data.conversations import Conversation
from fp8dist.launch.data.dataset import Loader
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import JobError
from fp8dist.text import suggest

# Columns in which transformers and TRL put a zero for each token that is no target.
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")


class Fields(NamedTuple):
    """The job's keys that say what to take from a file."""

    field: str
    labels: str | None
    token_dtype: str | None


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    content: str | Words | Conversation
    place: str = ""
    starts: bool = True
    ends: bool = True
    context: int = 0
    """How many of its first tokens belong to the piece before."""


def read(
    path: str, fields: Fields, findings: Findings, loader: Loader | None = None
) -> Iterator[Piece]:
    """The pieces of one file. Bad records that can be skipped or repaired go into `findings`."""
    kind = None if loader else formats.kind(path)
    if kind == "built-in":
        from pydoc_data.topics import topics

        findings.counts["records"] += len(topics)
        yield from (Piece(topics[name]) for name in sorted(topics))
    elif kind == "text":
        findings.counts["records"] += 1
        yield from _text(path)
    elif kind in ("npy", "bin"):
        for ids in formats.token_ids(path, fields.token_dtype):
            yield Piece(_words(ids, path), starts=False, ends=False)
    else:
        wanted = [fields.field, fields.labels or "", *_MASKS, *conversations.EXTRAS]
        if loader:
            records = dataset.records(path, loader)
        else:
            records = formats.json_records(path) if kind == "json" else tables.records(path, wanted)
        for place, record in records:
            findings.counts["records"] += 1
            content = _content(record, fields, path, place, findings)
            if content is not None:
                yield Piece(content, place)


def _text(path: str) -> Iterator[Piece]:
    """Cuts a piece off for every `PIECE` characters. Stored runs' tokens rest on these cuts."""
    held, starts = "", True
    for chunk in formats.text(path):
        if len(held := held + chunk) >= formats.PIECE:
            cut = _boundary(held)
            yield Piece(held[:cut], starts=starts, ends=False)
            held, starts = held[cut:], False
    if held.strip() or not starts:
        yield Piece(held, starts=starts)


def _boundary(text: str) -> int:
    """The last place where a tokenizer would split anyway: before a space between two words."""
    at = len(text) - 1
    while (at := text.rfind(" ", 1, at)) > 0:
        if text[at - 1].isalnum() and text[at + 1].isalnum():
            return at
    return text.rfind("\n") + 1 or len(text)


def _content(
    record: Any, fields: Fields, path: str, place: str, findings: Findings
) -> str | Words | Conversation | None:
    """What a record gives to train on, if anything."""
    field, where = fields.field, path + place
    if not isinstance(record, dict):
        raise JobError(f'{where}: expected an object such as {{"{field}": "…"}}.')
    try:
        if form := conversations.form_of(record, field):
            return conversations.parse(form, record, place, findings)
    except JobError as error:
        raise JobError(f"{where}: {error}") from None
    if field not in record:
        is_chat = conversations.form_of(record, "messages")
        hint = "For conversations it is messages." if is_chat else ""
        raise JobError(
            f"{where}: no field '{field}'. Name the one to train on in data.field. "
            f"{hint or (suggest(field, record) if record else 'The record is empty.')}"
        )
    value = record[field]
    if value is None:
        findings.add("null", place)
        return None
    if isinstance(value, str):
        value, cuts = formats.SURROGATE.subn("", value)
        if cuts:
            findings.add("cut", place)
        return value if value and not value.isspace() else None
    if isinstance(value, list) and all(type(token) is int for token in value):
        return _labelled(value, record, fields.labels, where) if value else None
    raise JobError(
        f"{where}: '{field}' must be text, a list of token ids or a list of messages, "
        f"not {value!r:.60}."
    )


def _labelled(ids: list[int], record: dict[str, Any], labels: str | None, where: str) -> Words:
    tokens = _words(np.array(ids), where)
    is_target = np.ones(len(ids), bool)
    advice = "Correct it, or set data.labels=null to train on every token."
    for name in (labels, *_MASKS) if labels else ():
        if not isinstance(marks := record.get(name), list):  # such as the class of a review
            continue
        if len(marks) != len(ids):
            raise JobError(f"{where}: {len(ids)} tokens have {len(marks)} of '{name}'. {advice}")
        is_marked = np.array([mark != (words.IGNORE if name == labels else 0) for mark in marks])
        if name == labels and any(
            mark not in (token, words.IGNORE) for token, mark in zip(ids, marks, strict=True)
        ):
            raise JobError(
                f"{where}: each of '{name}' must be the token at its place, not shifted, or "
                f"{words.IGNORE}. {advice}"
            )
        is_target &= is_marked
    tokens[~is_target] |= words.NO_TARGET
    return tokens


def _words(ids: np.ndarray[Any, Any], where: str) -> Words:
    lowest, highest = int(ids.min()), int(ids.max())
    if lowest < 0 or highest > int(words.ID):
        raise JobError(
            f"{where}: token ids run from {lowest} to {highest}, outside any vocabulary."
        )
    return ids.astype(words.DTYPE)
