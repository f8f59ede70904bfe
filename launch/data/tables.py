"""Streams the rows of a CSV, TSV, Parquet or Arrow file, as JSON would hold them."""

import csv
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from fp8dist.launch.data import formats
from fp8dist.launch.data.formats import Record
from fp8dist.launch.job import JobError

_ROWS = 64
_CSV_ADVICE = (
    "The first row must name the columns, with commas between them (tabs in a .tsv). A cell that "
    "holds one, or begins with a quote, must be in quotes, with its own quotes doubled."
)


def records(path: str, wanted: list[str]) -> Iterator[Record]:
    """A Parquet file that has the column `wanted[0]` reads only `wanted`."""
    is_text = formats.kind(path) in ("csv", "tsv")
    return numbered(_separated(path) if is_text else _columnar(path, wanted))


def numbered(rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    return (Record(f": row {number}", row) for number, row in enumerate(rows, 1))


def rows_of(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The rows of Arrow's tables or record batches."""
    for batch in batches:
        for row in batch.to_pylist():
            yield {field.name: _as_json(row[field.name], field.type) for field in batch.schema}


def _as_json(value: Any, kind: Any) -> Any:
    """Decodes JSON columns, and drops the keys that an object has only because other rows do."""
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if types.is_struct(kind):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_json(value[field.name], field.type) for field in present}
    if types.is_map(kind):
        return {key: _as_json(item, kind.item_type) for key, item in value}
    is_list = isinstance(value, list) and hasattr(kind, "value_type")
    if is_list and not types.is_primitive(kind.value_type):
        return [_as_json(item, kind.value_type) for item in value]
    return value


def _columnar(path: str, wanted: list[str]) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    name = "Parquet" if formats.kind(path) == "parquet" else "Arrow"
    with formats.open_raw(path) as file:
        try:
            if name == "Parquet":
                table = pyarrow.parquet.ParquetFile(
                    file, buffer_size=formats.PIECE, pre_buffer=False
                )
                names = table.schema_arrow.names
                columns = [name for name in names if name in wanted] if wanted[0] in names else None
                batches = table.iter_batches(_ROWS, columns=columns, use_threads=False)
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
                whole = (
                    reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
                )
                batches = (b.slice(at, _ROWS) for b in whole for at in range(0, len(b), _ROWS))
            yield from rows_of(batches)
        except (pyarrow.ArrowException, ValueError, OSError) as error:
            raise JobError(f"{path}: not a readable {name} file ({str(error).strip()}).") from None


def _separated(path: str) -> Iterator[dict[str, Any]]:
    """Every cell stays the text that it is, also "007" and "NA"."""
    csv.field_size_limit(2**31 - 1)
    delimiter = "\t" if formats.kind(path) == "tsv" else ","
    # This reads the whole file, so it waits for the first quote.
    quotes_are_text = functools.cache(lambda: delimiter == "\t" and _quotes_are_text(path))
    lines = formats.lines(path, of_table=True)
    names, begins = list[str](), 1
    try:
        for line in lines:
            is_plain = '"' in line and quotes_are_text()
            quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
            rest = itertools.chain([line], lines)
            reader = csv.reader(rest, delimiter=delimiter, quoting=quoting, strict=True)
            if len(cells := next(reader)) > len(names) > 0:
                raise csv.Error(f"{len(cells)} cells under {len(names)} columns")
            begins += reader.line_num
            if not "".join(cells).strip():
                continue
            if names:
                yield dict(itertools.zip_longest(names, cells, fillvalue=""))
            else:
                names = [f"{c}.{at}" if c in cells[:at] else c for at, c in enumerate(cells)]
    except csv.Error as error:
        raise JobError(f"{path}:{begins}: not a readable row ({error}). {_CSV_ADVICE}") from None


def _quotes_are_text(path: str) -> bool:
    """Spreadsheets quote a TSV's cells as in a CSV, and most programs write them as they are.

    The second shows by a quote that is not closed as a CSV's is.
    """
    width, doubt, is_quoted = 0, 0, False
    reader = csv.reader(formats.lines(path, of_table=True), delimiter="\t", strict=True)
    try:
        for cells in reader:
            width, rows = width or len(cells), "\t".join(cells).split("\n")
            if not rows[1:]:  # only a doubled quote leaves one at the start of a cell
                is_quoted |= any(cell.startswith('"') or "\t" in cell for cell in cells)
            elif width > 1 and all(
                r.count("\t") == width - 1 and r[0] != "\t" for r in rows if r.strip()
            ):
                doubt = doubt or reader.line_num
            else:
                is_quoted = True
    except csv.Error:
        return True
    if doubt and not is_quoted:
        raise JobError(
            f"{path}:{doubt}: the quote here may close a cell of several lines, or be text, and "
            "each of those lines a row. Save the file as CSV or JSON Lines."
        )
    return False
