"""JSON Lines, dicts and lists of dicts: rows that name their own cells."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from labeldp_jax.data.tables import decoding, frames, names
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

Dicts = Mapping[Any, object] | Sequence[Mapping[Any, object]]

_CELLS_PER_BATCH = 2**19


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
    """Returns the columns of a JSON Lines file whose cells are JSON, since none was a string."""
    return json.loads((schema.metadata or {}).get(b"json", b"[]"))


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
    with_strings: set[str] = set()
    for _, row in json_rows(path, codec, keep_spelling=True):
        headers.add(tuple(row))
        with_strings.update(name for name, cell in row.items() if type(cell) is str)
    header = names.united(headers)
    names.check_names(header)
    rows = (row for _, row in json_rows(path, codec, keep_spelling=True))
    size = _CELLS_PER_BATCH // max(len(header), 1)
    while batch := [*itertools.islice(rows, size)]:
        columns = [[json_cell(row.get(name)) for row in batch] for name in header]
        table = pa.table([pa.array(cells, pa.string()) for cells in columns], header)
        yield with_raw_columns(table, [*{*header} - with_strings])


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


def _is_column(value: object) -> bool:
    is_cell = isinstance(value, str | bytes | Mapping)
    return hasattr(value, "__len__") and not is_cell


def from_dicts(
    source: Dicts,
) -> pa.Table:
    """Reads one row, a dict of columns, or a list of rows. A cell left out is missing."""
    if isinstance(source, Mapping) and all(map(_is_column, source.values())):
        columns = {
            str(name): _column(cells) if isinstance(cells, list | tuple) else cells
            for name, cells in source.items()
        }
        return frames.from_memory(columns)
    rows = [source] if isinstance(source, Mapping) else source
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError("Some rows of the list are dicts and some are not. Give dicts.")
    rows = [{str(name): cell for name, cell in row.items()} for row in rows]
    header = names.united(map(tuple, rows))
    names.check_names(header)
    return pa.table([_column([row.get(n) for row in rows]) for n in header], header)
