"""JSON Lines, dicts and lists of dicts: rows that name their own cells."""

import functools
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from labeldp_jax.data.tables import decoding, frames, names
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

Dicts = Mapping[Any, object] | Sequence[Mapping[Any, object]]

_CELLS_PER_BATCH = 2**19
_DOTTED = re.compile(r"\.\d{3}(?!\d)")


def is_json_lines(path: Path) -> bool:
    """Tells whether the file's suffix is that of JSON Lines, gzipped or not."""
    name = path.name.lower().removesuffix(".gz")
    return name.endswith((".jsonl", ".ndjson", ".json"))


def is_dicts(source: object) -> TypeGuard[Dicts]:
    """Tells whether `source` is one row, a dict of columns, or a list of rows."""
    if isinstance(source, list | tuple) and source:
        source = source[0]
    return isinstance(source, Mapping)


def text(cell: object) -> str | None:
    """Returns a cell as text, or None if it is missing. 7 and 7.0 are spelt alike."""
    if isinstance(cell, np.generic):
        cell = cell.item()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).encode(errors="replace").decode()


class _Number(str):
    """A number of JSON, spelt as in its file."""


def _json(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        # The order of keys means nothing, and may tell where an object came from.
        pairs = (f"{_json(key)}: {_json(value[key])}" for key in sorted(value))
        return f"{{{', '.join(pairs)}}}"
    return (
        value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
    )


def as_json(value: object) -> str:
    """Spells any cell as JSON. What JSON has no type for, such as a date, becomes text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def raw_columns(schema: pa.Schema) -> list[str]:
    """Returns the columns of a file whose cells are JSON, since none was a string."""
    return json.loads((schema.metadata or {}).get(b"json", b"[]"))


@functools.lru_cache(maxsize=8)  # It is asked once a column.
def _listed(names: bytes) -> frozenset[str]:
    return frozenset(json.loads(names))


def typed_columns(schema: pa.Schema) -> frozenset[str]:
    """Returns the columns of text in which the file had some cell that was no string."""
    return _listed((schema.metadata or {}).get(b"typed", b"[]"))


def string_columns(schema: pa.Schema) -> frozenset[str]:
    """Returns the columns in which each cell had a type of its own, and that was string."""
    return _listed((schema.metadata or {}).get(b"strings", b"[]"))


def dotted_columns(schema: pa.Schema) -> frozenset[str]:
    """Returns the columns in which the file had a string such as "1.234"."""
    return _listed((schema.metadata or {}).get(b"dotted", b"[]"))


def sort_of(cell: object) -> str:
    """Returns what the text of a cell will no longer show, for `type_marks`."""
    if isinstance(cell, str) and not isinstance(cell, _Number):
        # A unit, a sign or another form of the same characters must not hide it.
        is_dotted = _DOTTED.search(unicodedata.normalize("NFKC", cell))
        return "dotted" if is_dotted else "string"
    return "null" if cell is None else "typed"


def type_marks(sorts: Collection[tuple[str, str]]) -> dict[str, str]:
    """Returns the metadata of a table that has cells of these (column, `sort_of`)."""
    marked = {
        mark: {name for name, sort in sorts if sort == mark}
        for mark in ("typed", "dotted")
    }
    with_strings = {name for name, sort in sorts if sort in ("string", "dotted")}
    every = {name for name, _ in sorts}
    marked["json"] = every - with_strings
    marked["strings"] = every - marked["typed"]
    return {mark: json.dumps(sorted(names)) for mark, names in marked.items()}


def with_raw_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Returns the table with `names` marked as columns whose cells are JSON."""
    metadata = {b"json": json.dumps(sorted(names))}
    return table.replace_schema_metadata((table.schema.metadata or {}) | metadata)


def json_cell(value: object) -> str | None:
    """Returns a value of `json_rows` as text: a string itself, and anything else as JSON."""
    return text(value if value is None or isinstance(value, str) else _json(value))


def json_rows(
    path: Path, codec: str, *, keep_spelling: bool, string_key: str | None = None
) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields each object of a JSON Lines file with its line's number.

    Args:
      keep_spelling: Whether numbers stay as the file spells them, or else 1e3 is 1000.0.
      string_key: If set, a line may be a bare string, which is then the value of this key.
    """
    parse = _Number if keep_spelling else None
    decoder = json.JSONDecoder(parse_int=parse, parse_float=parse)
    for number, line in enumerate(decoding.lines(path, codec), 1):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line)
        except (ValueError, RecursionError):
            row = None
        if string_key is not None and type(row) is str:
            row = {string_key: row}
        if not isinstance(row, dict):
            raise DataError(
                f"Line {number} of {path} is not a JSON object. Write one object a line, "
                'as pandas does with to_json(orient="records", lines=True).'
            )
        yield number, row


def batches(path: Path, request: Request) -> Iterator[pa.Table]:
    """Yields JSON Lines as text, like CSV, so that no cell's type bears on another."""
    codec = decoding.codec_of(path, request.encoding)
    headers: set[tuple[str, ...]] = set()
    sorts: set[tuple[str, str]] = set()
    for _, row in json_rows(path, codec, keep_spelling=True):
        headers.add(tuple(row))
        sorts.update(zip(row, map(sort_of, row.values()), strict=True))
    metadata = type_marks(sorts)
    header = names.united(headers)
    names.check_names(header)
    rows = (row for _, row in json_rows(path, codec, keep_spelling=True))
    size = _CELLS_PER_BATCH // max(len(header), 1)
    while batch := [*itertools.islice(rows, size)]:
        columns = [[json_cell(row.get(name)) for row in batch] for name in header]
        arrays = [pa.array(cells, pa.string()) for cells in columns]
        yield pa.table(arrays, header, metadata=metadata)


def _column(cells: Sequence[object]) -> pa.Array:
    """Returns the cells in the type that they share, or as text. Arrow would take the first's."""
    cells = [cell.item() if isinstance(cell, np.number) else cell for cell in cells]
    kinds = {type(cell) for cell in cells if cell is not None}
    if len(kinds) == 1 or kinds == {int, float}:
        try:
            return frames.settled(pa.array(cells, from_pandas=True), cells)
        except (pa.ArrowException, OverflowError, ValueError):
            pass
    return pa.array(map(text, cells), pa.string())


def _count_truths(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(
            map(_count_truths, value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, bool)


def typed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column of JSON in the type that its cells share, or else as it is."""
    try:
        cells = [json.loads(cell or "null") for cell in column.to_pylist()]
        # Records whose keys all differ would each get a field for every key.
        fields = str(pa.infer_type(cells))
    except (pa.ArrowException, RecursionError, ValueError):
        return column
    # Parquet has no record without fields.
    if "struct<>" in fields or fields.count(":") > names.MAX_COLUMNS:
        return column
    array = _column(cells)
    # Among floats, Arrow takes true for 1.
    has_truths = "double" in fields and _count_truths(cells)
    if has_truths and has_truths != _count_truths(array.to_pylist()):
        return column
    return column if pa.types.is_string(array.type) else pa.table([array], [""])[0]


def _is_column(value: object) -> bool:
    """Tells a column from a cell. A list of messages is one cell: a conversation."""
    if isinstance(value, list | tuple) and value:
        return not all(
            isinstance(entry, Mapping) and "role" in entry for entry in value
        )
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _as_column(cells: Any) -> Any:
    """Returns a value of a dict of columns as Arrow takes it. A matrix has a list a row."""
    is_loose = isinstance(cells, list | tuple) or getattr(cells, "ndim", 1) == 2
    return _column([*cells]) if is_loose else cells


def _marked(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Returns the table with `type_marks` for the lists among `columns` that became text."""
    sorts = {
        (field.name, sort)
        for field in table.schema
        if field.type in (pa.string(), pa.null())
        and isinstance(columns[field.name], list | tuple)
        for sort in map(sort_of, columns[field.name])
    }
    marks = type_marks(sorts)
    del marks["json"]
    return table.replace_schema_metadata(marks)


def from_dicts(source: Dicts) -> pa.Table:
    """Reads one row, a dict of columns, or a list of rows. A cell left out is missing."""
    if isinstance(source, Mapping) and all(map(_is_column, source.values())):
        columns = {str(name): cells for name, cells in source.items()}
        arrays = {name: _as_column(cells) for name, cells in columns.items()}
        return _marked(frames.from_memory(arrays), columns)
    rows = [source] if isinstance(source, Mapping) else source
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError("Some rows of the list are dicts and some are not. Give dicts.")
    rows = [{str(name): cell for name, cell in row.items()} for row in rows]
    header = names.united(map(tuple, rows))
    names.check_names(header)
    lists = {name: [row.get(name) for row in rows] for name in header}
    return _marked(pa.table([*map(_column, lists.values())], header), lists)
