"""Table writers: CSV, TSV, JSON Lines and Parquet, a batch at a time."""

import contextlib
import gzip
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import files, nested, objects
from labeldp_jax.data.tables.cells import durations, is_text
from labeldp_jax.errors import DataError

ROWS_PER_BATCH = 2**16
_TEXT_PER_BATCH = 2**26  # Bytes.

_Cell = TypeVar("_Cell")

# What a spreadsheet would compute. A sign or @ alone runs nothing, and starts many ids.
_FORMULA = (
    r"^[ \t\r\n]*(?:=[\s\S]|[-+@][\s\S]*(?:"
    r"[A-Za-z][A-Za-z0-9_.]*\s*\("  # A function.
    r"|\|[\s\S]*!"  # A call of another program.
    r"|['\]][^\s!']*![$A-Za-z]"  # A cell of another file.
    r")|[-+][0-9.]+[+*^][0-9])"
)


def is_formula(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Tells which cells a spreadsheet would run, or returns None if it would run none."""
    if not is_text(column):
        return None
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    if not any(mark in content for content in contents for mark in b"=+-@"):
        return None
    matches = pc.match_substring_regex(column, _FORMULA)
    return matches if pc.any(matches).as_py() else None


def inert_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before each formula, which makes it text to a spreadsheet."""
    if (formulas := is_formula(column)) is None:
        return column
    return pc.if_else(formulas, pc.binary_replace_slice(column, 0, 0, "'"), column)


def inert(value: _Cell) -> _Cell:
    """Returns a formula with an apostrophe before it, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
        return inert_column(pa.chunked_array([[value]]))[0].as_py()
    return value


def _text_bytes(column: pa.ChunkedArray) -> int:
    """Returns the length of all text in a column, however its buffers are laid out."""
    if pa.types.is_struct(column.type):
        return sum(map(_text_bytes, column.flatten()))
    if nested.is_list(column.type):
        return _text_bytes(pc.list_flatten(column))
    return (pc.sum(pc.binary_length(column)).as_py() or 0) if is_text(column) else 0


def batch_rows(table: pa.Table) -> int:
    """Returns how many rows to work on at once. It shows in Parquet, so leave the labels out."""
    total = sum(map(_text_bytes, table.columns))
    return max(1, min(ROWS_PER_BATCH, _TEXT_PER_BATCH * len(table) // (total + 1)))


def evenly(
    batches: Iterable[pa.Table], rows: int = ROWS_PER_BATCH
) -> Iterator[pa.Table]:
    """Regroups rows into batches of one size. A reader's sizes depend on the labels' lengths."""
    waiting: list[pa.Table] = []
    for batch in batches:
        table = pa.concat_tables([*waiting, batch])
        whole = len(table) // rows * rows
        for start in range(0, whole, rows):
            yield table.slice(start, rows).combine_chunks()
        waiting = [table.slice(whole)]
    if waiting and len(waiting[0]):
        yield waiting[0].combine_chunks()


def for_text(table: pa.Table, places: Sequence[int]) -> pa.Table:
    """Returns the table with, at `places`, lists and records as JSON and durations in seconds."""
    columns, raw = table.columns, objects.raw_columns(table.schema)
    for place in places:
        field = table.field(place)
        if not files.is_readable(field.type):
            raise DataError(
                f"Text cannot hold the column {field.name!r}. Drop it, or write Parquet."
            )
        if pa.types.is_duration(field.type):
            # Arrow would write a count without its unit.
            seconds = pa.array(durations(columns[place]), from_pandas=True)
            columns[place] = pa.chunked_array([seconds])
        elif pa.types.is_nested(field.type):
            columns[place] = nested.as_json(columns[place])
            raw.append(field.name)
    converted = pa.table(columns, table.column_names, metadata=table.schema.metadata)
    return objects.with_raw_columns(converted, raw)


def for_parquet(
    table: pa.Table, places: Sequence[int], twins: Sequence[str]
) -> pa.Table:
    """Returns the table with the JSON at `places` in its own types. The `twins` share one."""
    columns, names = table.columns, table.column_names
    raw = {*objects.raw_columns(table.schema)}
    together = [[place] for place in places if names[place] not in twins]
    together.append([place for place in places if names[place] in twins])
    for group in together:
        if group and all(names[place] in raw for place in group):
            chunks = [chunk for place in group for chunk in columns[place].chunks]
            typed = objects.typed(pa.chunked_array(chunks))
            for number, place in enumerate(group):
                columns[place] = typed.slice(number * len(table), len(table))
    return pa.table(columns, names)


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def _cells(column: pa.ChunkedArray, delimiter: str) -> pa.Array:
    cells = column.cast(pa.large_string()).combine_chunks().fill_null("")
    special, content = f'"\n\r{delimiter}', bytes(cells.buffers()[2] or b"")
    if not any(mark in content for mark in special.encode()):
        return cells
    escaped, quote = pc.replace_substring(cells, '"', '""'), _text('"')
    quoted = pc.binary_join_element_wise(quote, escaped, quote, _text(""))
    return pc.if_else(
        pc.match_substring_regex(cells, f"[{re.escape(special)}]"), quoted, cells
    )


def _lines(table: pa.Table, delimiter: str) -> pa.Table:
    """Returns a line of CSV for each row, with quotes only where they are needed.

    Arrow's writer quotes every string, and the standard library's is several times slower.
    """
    columns = [_cells(column, delimiter) for column in table.columns]
    lines = pc.binary_join_element_wise(*columns, _text(delimiter))
    if len(columns) == 1:  # An empty line would be no row.
        lines = pc.if_else(pc.equal(lines, ""), '""', lines)
    return pa.table({"line": lines})


def _json_lines(table: pa.Table, raw: Collection[str]) -> pa.Table:
    """Returns a JSON object for each row. The cells of the columns `raw` are JSON already."""
    members = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):  # JSON has no NaN.
            column = pc.if_else(pc.is_finite(column), column, None)
        spell = (lambda cell: cell or "null") if name in raw else objects.as_json
        key = objects.as_json(name)
        members.append([f"{key}: {spell(cell)}" for cell in column.to_pylist()])
    lines = [f"{{{', '.join(row)}}}" for row in zip(*members, strict=True)]
    return pa.table({"line": pa.array(lines, pa.large_string())})


def write(
    batches: Iterator[pa.Table],
    file: IO[bytes],
    path: Path,
    delimiter: str = ",",
    arrange: Callable[[Iterable[pa.Table]], Iterable[pa.Table]] = iter,
    raw: Collection[str] | None = None,
) -> None:
    """Writes into `file` the format that `path` names. Text is UTF-8.

    `arrange` may reorder the rows. Text reaches it as whole lines, which move faster.
    With `raw` it writes JSON Lines, where those columns go out as the JSON that they hold.
    """
    first, name = next(batches), path.name.lower()
    batches = itertools.chain([first], batches)
    if files.is_parquet(path):
        from pyarrow import parquet

        with parquet.ParquetWriter(file, first.schema) as writer:
            for batch in arrange(batches):
                writer.write_table(batch)
        return
    delimiter = "\t" if name.removesuffix(".gz").endswith(".tsv") else delimiter
    if raw is not None:
        lines = iter(arrange(_json_lines(batch, raw) for batch in batches))
    else:
        header = pa.table([[inert(n)] for n in first.column_names], first.column_names)
        rows = arrange(_lines(batch, delimiter) for batch in batches)
        lines = itertools.chain([_lines(header, delimiter)], rows)
    zipped = gzip.GzipFile("", "wb", 1, file, mtime=0) if name.endswith(".gz") else None
    with zipped or contextlib.nullcontext(file) as sink:
        for batch in lines:
            joined = pa.ListArray.from_arrays(
                [0, len(batch)], batch["line"].combine_chunks()
            )
            sink.write(pc.binary_join(joined, _text("\n"))[0].as_buffer())
            sink.write(b"\n")
