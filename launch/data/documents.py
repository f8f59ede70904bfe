"""Streams the documents of text, JSON Lines, Parquet and token files, a piece at a time."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8dist.launch.job import Data, JobError
from fp8dist.text import suggest

PIECE = 1 << 16
"""About how many characters or tokens a piece has, so that no file is held whole."""
_SURROGATE = r"[\ud800-\udfff]"


class Piece(NamedTuple):
    """Some text or tokens. Only text is framed by the tokenizer's special tokens."""

    content: str | npt.NDArray[Any]
    starts: bool = True
    ends: bool = True


def read(path: str, data: Data) -> Iterator[tuple[Piece, int]]:
    """The pieces of one file, each with the number of bytes that have been read so far."""
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix not in _READERS:
        raise JobError(f"{path}: cannot tell its format. Use one of {', '.join(_READERS)}.")
    with open(path, "rb") as file:
        try:
            for piece in _READERS[suffix](path, file, data):
                yield piece, file.tell()
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise JobError(f"{path}: the file is damaged ({error}).") from None


def built_in() -> Iterator[Piece]:
    """The Python language reference, which every Python carries."""
    from pydoc_data.topics import topics

    return (Piece(topics[name]) for name in sorted(topics))


def _text(path: str, file: io.BufferedReader, data: Data) -> Iterator[Piece]:
    text, line, starts, held = _decoded(path, file), 1, True, ""
    while chunk := text.read(PIECE):
        _check_text(chunk, path, line)
        line += chunk.count("\n")
        held += chunk
        if len(held) >= PIECE:
            cut = _boundary(held)
            yield Piece(held[:cut], starts, ends=False)
            starts, held = False, held[cut:]
    if held.strip() or not starts:
        yield Piece(held, starts)
    text.detach()


def _boundary(text: str) -> int:
    """The last place where a tokenizer would split anyway: before a space between two words."""
    at = len(text) - 1
    while (at := text.rfind(" ", 1, at)) > 0:
        if text[at - 1].isalnum() and text[at + 1].isalnum():
            return at
    return text.rfind("\n") + 1 or len(text)


def _json_lines(path: str, file: io.BufferedReader, data: Data) -> Iterator[Piece]:
    text = _decoded(path, file)
    for number, line in enumerate(text, 1):
        # Files that were joined with `cat` have a byte-order mark at each seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        _check_text(line, path, number)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large")
            raise JobError(
                f"{path}:{number}: not valid JSON ({reason}). Each line must be one whole object."
            ) from None
        if not isinstance(record, dict):
            raise JobError(f'{path}:{number}: expected an object such as {{"{data.field}": "…"}}.')
        _check_field(data.field, list(record), f"{path}:{number}")
        yield from _record(record[data.field], data.field, f"{path}:{number}")
    text.detach()


def _parquet(path: str, file: io.BufferedReader, data: Data) -> Iterator[Piece]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        _check_field(data.field, table.schema_arrow.names, path)
        batches = table.iter_batches(64, columns=[data.field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for row, value in enumerate(values, 1):
            yield from _record(value, data.field, f"{path}: row {row}")
    except (pyarrow.ArrowException, OSError) as error:
        raise JobError(f"{path}: not a readable Parquet file ({error})") from None


def _npy(path: str, file: io.BufferedReader, data: Data) -> Iterator[Piece]:
    try:
        array = np.load(path, mmap_mode="r")  # reads the header only, and never unpickles
    except ValueError as error:
        raise JobError(f"{path}: not a readable array of tokens ({error}).") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise JobError(f"{path}: tokens must be integers in C order, not {array.dtype}.")
    file.seek(array.offset)
    return _raw_tokens(path, file, array.dtype)


def _bin(path: str, file: io.BufferedReader, data: Data) -> Iterator[Piece]:
    if data.token_dtype is None:
        raise JobError(f"{path}: a .bin file does not say its dtype. Set data.token_dtype.")
    if path.lower().endswith(".gz"):
        raise JobError(f"{path}: only text and JSON Lines may be compressed. Unpack it.")
    return _raw_tokens(path, file, np.dtype(data.token_dtype))


def _raw_tokens(path: str, file: IO[bytes], dtype: np.dtype[Any]) -> Iterator[Piece]:
    while chunk := file.read(PIECE * dtype.itemsize):
        if len(chunk) % dtype.itemsize:
            raise JobError(f"{path}: its size is not a whole number of {dtype} tokens.")
        yield _tokens(np.frombuffer(chunk, dtype), path)


def _record(value: Any, field: str, where: str) -> Iterator[Piece]:
    if isinstance(value, str):
        if re.search(_SURROGATE, value):
            raise JobError(f"{where}: '{field}' holds half of a surrogate pair. Remove it.")
        if value.strip():
            yield Piece(value)
    elif isinstance(value, list) and all(type(token) is int for token in value):
        if value:
            yield _tokens(np.array(value), where)
    else:
        raise JobError(
            f"{where}: '{field}' must be text or a list of token ids, not {value!r:.60}."
        )


def _tokens(ids: npt.NDArray[Any], where: str) -> Piece:
    if ids.min() < 0 or ids.max() >= 2**32:
        raise JobError(
            f"{where}: token ids run from {ids.min()} to {ids.max()}, outside any vocabulary."
        )
    return Piece(ids)


def _decoded(path: str, file: io.BufferedReader) -> io.TextIOWrapper:
    stream: Any = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
    wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    # Bad bytes become surrogates, which `_check_text` then finds on their line.
    return io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "surrogateescape")


def _check_text(text: str, path: str, first_line: int) -> None:
    # NUL is valid UTF-8, but in a text file it means UTF-16 without its mark, or binary data.
    if bad := re.search(f"\0|{_SURROGATE}", text):
        line = first_line + text.count("\n", 0, bad.start())
        raise JobError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")


def _check_field(field: str, fields: list[str], where: str) -> None:
    if field not in fields:
        hint = suggest(field, fields)
        raise JobError(
            f"{where}: no field '{field}'. Name the one to train on in data.field. {hint}"
        )


_READERS = {
    **dict.fromkeys([".txt", ".text", ".md"], _text),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_lines),
    ".parquet": _parquet,
    ".npy": _npy,
    ".bin": _bin,
}
