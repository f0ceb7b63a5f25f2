"""Reads tables, whole or in batches. Text files give their cells as they are, as text."""

import contextlib
import datetime
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from labeldp_jax.data import scratch
from labeldp_jax.data.tables import dialect, quotes, spans
from labeldp_jax.errors import DataError

MAX_COLUMNS = 5_000
LABEL_NAMES = ("label", "target", "class", "y")
# What a table remembers of the text file that it came from. None of it may be published.
_METADATA = (b"delimiter", b"encoding", b"path", b"header")


def is_parquet(path: Path) -> bool:
    """Goes by the name."""
    return path.suffix.lower() in (".parquet", ".pq")


def key(name: str) -> str:
    """Returns the form in which "Zip Code " and "zip_code" are the same name."""
    text = unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    return " ".join(text.replace("_", " ").split())


def find(names: Sequence[str], wanted: str) -> str:
    """Returns the table's own spelling of the column `wanted`."""
    found = [name for name in names if key(name) == key(wanted)]
    if not found:
        listed = ", ".join([name.strip() for name in names if name.strip()][:30])
        raise DataError(f"The table has no column {wanted!r}. Its columns: {listed}.")
    return found[0]


def find_label(names: Sequence[str], wanted: str | None) -> str:
    """Returns the label's column. A guess by position could publish the true labels."""
    usual = [name for name in names if key(name) in LABEL_NAMES]
    if wanted is None and len(usual) != 1:
        raise DataError(
            "Name the column that holds the labels, as in --label diagnosis."
        )
    return find(names, usual[0] if wanted is None else wanted)


def delimiter(schema: pa.Schema) -> str:
    """Returns that of the file which the table came from, or a comma."""
    return (schema.metadata or {}).get(b"delimiter", b",").decode()


def is_from_text(table: pa.Table) -> bool:
    """Tells whether the cells are those of a text file, as they stood there."""
    return b"path" in (table.schema.metadata or {})


def check_certain(table: pa.Table) -> None:
    """Raises if one record could have decided the encoding, the header or the delimiter.

    The caller needs some column by name. If no other reading of the file's top has any of
    the header's names, then a record that sways the choice only gets the file refused.
    """
    about = table.schema.metadata or {}
    if about.get(b"encoding") == b"cp1252":
        raise DataError(
            "A file of private records must be valid UTF-8 or UTF-16. Save it as UTF-8."
        )
    if about.get(b"header") == b"uncertain":
        raise DataError(
            "The header of a file of private records can be found in two ways. Remove "
            "the lines above it, and any other delimiter from its names."
        )


def check_names(names: Sequence[str]) -> None:
    """Raises if there are too many columns, or two with one name."""
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"A table may have {MAX_COLUMNS:,} columns, got {len(names):,}. Use an .npz file."
        )
    seen = set()
    for name in filter(None, map(key, names)):
        if name in seen:
            raise DataError(f"Two columns are named {name!r}. Rename one.")
        seen.add(name)


def _without_dictionaries(kind: pa.DataType) -> pa.DataType:
    """Returns the type that holds each value itself, at any depth."""
    if pa.types.is_dictionary(kind):
        return _without_dictionaries(kind.value_type)
    if "dictionary<" not in str(kind):
        return kind
    fields = [kind.field(i) for i in range(kind.num_fields)]
    fields = [field.with_type(_without_dictionaries(field.type)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    return pa.map_(*fields[0].type) if pa.types.is_map(kind) else pa.list_(fields[0])


def _plain(table: pa.Table) -> pa.Table:
    """Drops what can tell the rows' first order: pandas' index, and dictionaries."""
    kept = [
        i
        for i, name in enumerate(table.column_names)
        if not name.startswith("__index_level_")
    ]
    table = table.select(kept)
    columns = [c.cast(_without_dictionaries(c.type)) for c in table.columns]
    columns = [
        c.cast(pa.large_string()) if pa.types.is_string_view(c.type) else c
        for c in columns
    ]
    return pa.table(columns, names=table.column_names)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    is_blank = None
    for column in table.columns:
        is_empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
        if not pc.any(is_blank).as_py():
            return table
    return table.filter(pc.invert(is_blank))


def holds_text(kind: pa.DataType) -> bool:
    """Tells whether cells of this type have a form as text."""
    return not (
        pa.types.is_nested(kind)
        or "binary" in str(kind)
        or isinstance(kind, pa.BaseExtensionType)
    )


def _text_batches(path: Path) -> Iterator[pa.Table]:
    found = dialect.sniff(path)
    check_names(found.names)
    places = [str(i) for i in range(len(found.names))]
    ragged = []
    shared = ({*map(key, found.names)} & {*map(key, found.rivals)}) - {""}
    metadata = {
        "delimiter": found.delimiter,
        "encoding": found.encoding,
        "path": os.fsencode(path),
        "header": "uncertain" if shared else "certain",
    }

    def on_ragged(row: Any) -> str:
        if not row.text.strip(f' \t"{found.delimiter}'):
            return "skip"
        ragged.append(row)
        return "error"

    options = (
        csv.ReadOptions(
            use_threads=False,
            block_size=quotes.BLOCK_BYTES,
            skip_rows=found.skipped,
            column_names=places,
            encoding=found.encoding,
        ),
        csv.ParseOptions(
            delimiter=found.delimiter,
            newlines_in_values=True,
            invalid_row_handler=on_ragged,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    try:
        with quotes.open_bytes(path) as file:
            for batch in csv.open_csv(file, *options):
                table = pa.table(batch.columns, found.names, metadata=metadata)
                spans.check_evident(table)
                yield _without_blank_rows(table)
    except pa.ArrowInvalid as error:
        if "Empty CSV" in str(error):
            return
        if not ragged:
            raise
        raise DataError(
            f"Line {ragged[0].number} of {path} has {ragged[0].actual_columns} cells "
            "and the header "
            f"has {len(places)}. Remove the line, or put quotes around a cell that holds "
            f"{found.delimiter!r}."
        ) from None


def _parquet_batches(path: Path) -> Iterator[pa.Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        check_names(file.schema_arrow.names)
        for batch in file.iter_batches(min(2**17, 2**23 // max(len(file.schema), 1))):
            yield _plain(pa.Table.from_batches([batch]))


def _from_pandas(frame: Any) -> pa.Table:
    table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
    for place, field in enumerate(table.schema):
        # After a first cell that is a date, Arrow would drop the time of every other.
        if pa.types.is_date(field.type) and any(
            isinstance(cell, datetime.datetime)
            for cell in frame.iloc[:, place].dropna()
        ):
            raise ValueError(f"the column {field.name!r} mixes dates and times")
    return table


def _in_memory(table: Any) -> pa.Table:
    try:
        if hasattr(table, "iloc"):
            table = _from_pandas(table)
        table = table if isinstance(table, pa.Table) else pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot read the table: {error}. Give each column one type."
        ) from None
    check_names(table.column_names)
    metadata = {
        k: v for k, v in (table.schema.metadata or {}).items() if k in _METADATA
    }
    return _plain(table).replace_schema_metadata(metadata)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into ours."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} does not exist.") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0][:200]
        raise DataError(
            f"{path} is truncated, damaged or of another kind ({cause})."
        ) from error


def batches(source: Any) -> Iterator[pa.Table]:
    """Yields the rows of a CSV, TSV or Parquet file, or of a table in memory."""
    rows = 0
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with reading(path):
            for batch in (_parquet_batches if is_parquet(path) else _text_batches)(
                path
            ):
                rows += len(batch)
                if len(batch):
                    yield batch
    elif rows := len(table := _in_memory(source)):
        yield table
    if not rows:
        raise DataError("The table has no rows.")


def read(source: Any) -> pa.Table:
    """Returns all of `batches`; of a large file, from a copy on disk."""
    parts = batches(source)
    return (
        scratch.join_tables(parts)
        if isinstance(source, str | os.PathLike)
        else pa.concat_tables(parts)
    )
