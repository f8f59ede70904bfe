"""Streams the text, the JSON records or the token ids of one file.

JSON goes through the standard library, because the reader of `datasets` names no line in its
errors, and gives up on a whole file for one cut emoji.
"""

import codecs
import functools
import io
import itertools
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import numpy.typing as npt

from fp8dist.launch.job import JobError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

BUILT_IN = "the built-in text"
"""Stands for a file: the Python language reference, which every Python carries."""
PIECE = 1 << 16
"""About how many bytes, characters or tokens are handled at once, so that no file is held whole."""
SURROGATE = re.compile("[\ud800-\udfff]")
# NUL is valid UTF-8, but in a text file it means UTF-16 without its mark, or binary data.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_KINDS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **{f".{name}": name for name in ("csv", "tsv", "parquet", "arrow", "npy", "bin")},
}
KNOWN = f"Data files end in {', '.join(_KINDS)}."
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError)
_HEADERS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x93NUMPY": "a NumPy array, whose name should end in .npy",
    b"MMIDIDX\0": "a Megatron index",
    b"LITPKDS": "a packed LitGPT dataset",
    b"GGUF": "a GGUF model",
    **{magic.to_bytes(4, "little"): "an llm.c shard" for magic in (20240520, 20240801)},
}


class Record(NamedTuple):
    place: str
    """What follows the file's name in a message, such as `:12` or `: row 12`."""
    fields: Any


def kind(path: str) -> str | None:
    """The format that the file's name stands for."""
    if path == BUILT_IN:
        return "built-in"
    return _KINDS.get(os.path.splitext(unpacked_name(path))[1].lower())


def unpacked_name(path: str) -> str:
    return os.path.splitext(path)[0] if _compression(path) else path


def check(path: str, token_dtype: str | None, *, headers: bool) -> None:
    """Refuses a file for what its name and its first bytes show."""
    if kind(path) is None:
        raise JobError(f"{path}: cannot tell its format. {KNOWN}")
    if _compression(path) and kind(path) not in ("text", "json", "csv", "tsv"):
        raise JobError(f"{path}: only text, JSON and CSV may be compressed. Unpack it.")
    if path == BUILT_IN:
        return
    with open_raw(path) as file:
        head, size = file.read(4096), file.seek(0, os.SEEK_END)
    if headers and head.startswith(b"version https://git-lfs."):
        raise JobError(f"{path}: this is a Git LFS pointer, not the data. Run git lfs pull.")
    if kind(path) != "bin":
        return
    if token_dtype is None:
        raise JobError(f"{path}: a .bin file does not say its dtype. Set data.token_dtype.")
    if headers and (header := _header(head, size, np.dtype(token_dtype).itemsize)):
        raise JobError(
            f"{path}: a .bin file must hold token ids only, and this begins like {header}. Save "
            "the ids alone, or set data.check_files=false if these bytes really are tokens."
        )


def _header(head: bytes, size: int, itemsize: int) -> str | None:
    for magic, meaning in _HEADERS.items():
        if head.startswith(magic):
            return meaning
    # Any other header gives itself away if it counts the tokens after it, and ends in zeros.
    numbers = np.frombuffer(head[:64].ljust(64, b"\0"), "<u4")
    for length in (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096):
        is_padded = size > length and not any(head[length - 4 : length])
        if is_padded and (size - length) / itemsize in numbers[: length // 4]:
            return f"a header of {length} bytes"
    return None


def text(path: str) -> Iterator[str]:
    """The text in chunks of `PIECE` characters, with a line feed for every kind of line end."""
    with _decoded(path) as file:
        line = 1
        while chunk := file.read(PIECE):
            yield _checked(path, chunk, line)
            line += chunk.count("\n")


def lines(path: str, *, of_table: bool = False) -> Iterator[str]:
    """With their ends. A table's stay as they are, since a quoted cell keeps them."""
    with _decoded(path, is_table=of_table) as file:
        # A loop would keep a long line alive.
        yield from map(functools.partial(_checked, path), file, itertools.count(1))


@contextmanager
def _decoded(path: str, *, is_table: bool = False) -> Iterator[IO[str]]:
    with opened(path) as file:
        is_wide = not is_table and file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        encoding, newline = "utf-16" if is_wide else "utf-8-sig", "" if is_table else None
        with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as decoded:
            yield decoded


def _checked(path: str, chunk: str, line: int) -> str:
    """Refuses bad bytes, which decoding has made surrogates so that their line can be named."""
    if bad := _NOT_TEXT.search(chunk):
        line += chunk.count("\n", 0, bad.start())
        raise JobError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")
    return chunk


def token_ids(path: str, token_dtype: str | None) -> Iterator[npt.NDArray[Any]]:
    """The content of a `.npy` or `.bin` file, in chunks."""
    dtype, offset = np.dtype(token_dtype), 0
    if kind(path) == "npy":
        try:
            array = np.load(path, mmap_mode="r")  # reads the header only, and never unpickles
        except (ValueError, EOFError) as error:
            raise JobError(f"{path}: not a readable array of tokens ({error}).") from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise JobError(f"{path}: tokens must be integers in C order, not {array.dtype}.")
        dtype, offset = array.dtype, array.offset
    with opened(path) as file:
        file.seek(offset)
        while chunk := file.read(PIECE * dtype.itemsize):
            if len(chunk) % dtype.itemsize:
                raise JobError(f"{path}: its size is not a whole number of {dtype} tokens.")
            yield np.frombuffer(chunk, dtype)


def json_records(path: str) -> Iterator[Record]:
    """One for each line, or for each item of an array."""
    rest, number, is_first = lines(path), 0, True
    for line in rest:
        number += 1  # `enumerate` would keep a long line alive
        # Files that were joined with `cat` have a byte-order mark at each seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if is_first and line.startswith("["):
            line = "\n".join(filter(None, [line, "".join(rest).rstrip()]))
            array = _parse(line, path, number, "")
            yield from (Record(f": item {n}", item) for n, item in enumerate(array, 1))
            return
        fields = _parse(line, path, number, " Each line must be one whole object.")
        del line
        is_first = False
        yield Record(f":{number}", fields)


def _parse(source: str, path: str, first_line: int, advice: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "too large")
        raise JobError(f"{path}:{line}: not valid JSON ({reason}).{advice}") from None


def _compression(path: str) -> str | None:
    return _COMPRESSIONS.get(os.path.splitext(path)[1].lower())


def open_raw(path: str) -> IO[bytes]:
    """The bytes of a file, or of a URL."""
    return open(path, "rb") if "://" not in path else fsspec.open(path).open()


@contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    """The bytes of a file, unpacked."""
    with ExitStack() as stack:
        file = stack.enter_context(open_raw(path))
        if compression := _compression(path):
            file = stack.enter_context(fsspec.compression.compr[compression](file, mode="rb"))
        try:
            yield file
        except (UnicodeError, *_DAMAGE) as error:
            raise JobError(f"{path}: the file is damaged ({error}).") from None
