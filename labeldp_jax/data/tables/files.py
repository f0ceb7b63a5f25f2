"""Tables of every format, read whole or in batches."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from labeldp_jax.data import scratch
from labeldp_jax.data.tables import cells, delimited, frames, objects, parquet, sheets
from labeldp_jax.data.tables.names import LABEL_NAMES as LABEL_NAMES
from labeldp_jax.data.tables.names import MAX_COLUMNS as MAX_COLUMNS
from labeldp_jax.data.tables.names import check_names as check_names
from labeldp_jax.data.tables.names import find as find
from labeldp_jax.data.tables.names import find_label as find_label
from labeldp_jax.data.tables.names import key as key
from labeldp_jax.data.tables.parquet import is_parquet as is_parquet
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError, DataWarning, SettingsError
from labeldp_jax.refusals import Allowed


def delimiter(schema: pa.Schema) -> str:
    """Returns the delimiter of the file that a table came from, or a comma."""
    return (schema.metadata or {}).get(b"delimiter", b",").decode()


def notation(schema: pa.Schema, name: str) -> cells.Notation:
    """Returns what a table's source says of how the column `name` writes numbers."""
    decimal = (schema.metadata or {}).get(b"decimal", b"").decode() or None
    has_floats = name in objects.typed_columns(schema)
    is_dotted = name in objects.dotted_columns(schema)
    # A number that was kept as a string may have any mark, as one between tabs may.
    parted_by = "\t" if is_dotted else delimiter(schema)
    return cells.Notation(parted_by, decimal, has_floats, is_dotted)


def notations(schema: pa.Schema) -> dict[bytes, bytes | str]:
    """Returns the metadata behind the `notation` of these columns, and of no others."""
    metadata = schema.metadata or {}
    marks = objects.typed_columns(schema), objects.dotted_columns(schema)
    typed, dotted = (json.dumps(sorted(mark & {*schema.names})) for mark in marks)
    kept = {k: metadata[k] for k in (b"delimiter", b"decimal") if k in metadata}
    return kept | {b"typed": typed, b"dotted": dotted}


def with_decimal(table: pa.Table, decimal: str | None) -> pa.Table:
    """Returns the table with the decimal mark that the user has named, if any."""
    if decimal is None:
        return table
    if decimal not in (".", ","):
        raise SettingsError(f"The decimal mark is '.' or ',', got {decimal!r}.")
    metadata = (table.schema.metadata or {}) | {b"decimal": decimal}
    return table.replace_schema_metadata(metadata)


def is_from_text(table: pa.Table) -> bool:
    """Tells whether the cells are those of a text file, as they stood there."""
    return b"path" in (table.schema.metadata or {})


def check_certain(table: pa.Table) -> None:
    """Raises if one record could have decided the header or the delimiter, or a warning.

    The caller needs some column by name. If no other reading of the file's top has any of
    the header's names, then a record that sways the choice only gets the file refused.
    """
    metadata = table.schema.metadata or {}
    if metadata.get(b"header") == b"uncertain":
        raise DataError(
            "The header of a file of private records can be found in two ways. Remove "
            "the lines above it, and any other delimiter from its names."
        )


def check_visible(table: pa.Table, allowed: Allowed) -> None:
    """Raises if the table has rows that its spreadsheet hides, which may be those not to use."""
    if b"hidden rows" in (table.schema.metadata or {}):
        allowed.refuse(
            "hidden-rows",
            "The sheet has rows that are hidden, by a filter or by hand, and they would be used "
            "too. To use only those that it shows, copy them to a new file.",
        )


def without(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Returns the table without these columns, however they are spelt."""
    unwanted = {key(find(table.column_names, name)) for name in columns}
    names = table.column_names
    return table.select(
        [p for p, name in enumerate(names) if key(name) not in unwanted]
    )


def is_readable(arrow_type: pa.DataType) -> bool:
    """Tells whether cells of this type have a form as text or as JSON, which bytes lack."""
    is_bytes = "binary" in str(arrow_type) and not arrow_type.num_fields
    if is_bytes or isinstance(arrow_type, pa.BaseExtensionType):
        return False
    fields = map(arrow_type.field, range(arrow_type.num_fields))
    return all(is_readable(field.type) for field in fields)


def holds_text(arrow_type: pa.DataType) -> bool:
    """Tells whether cells of this type have a plain form as text."""
    return is_readable(arrow_type) and not pa.types.is_nested(arrow_type)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into a `DataError` that names it."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} does not exist.") from None
    except UnicodeError:
        raise DataError(
            f"{path} is not in the encoding that was taken for it, which is UTF-8 unless you "
            "name another. Save it as UTF-8, or give its own, as in --encoding cp1252."
        ) from None
    except (OSError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0][:200]
        raise DataError(
            f"{path} is truncated, damaged or of another kind ({cause})."
        ) from error


def _file_batches(path: Path, request: Request) -> Iterator[pa.Table]:
    with reading(path):
        if path.is_dir():
            yield from parquet.folder_batches(path, request)
        elif is_parquet(path):
            yield from parquet.file_batches(path)
        elif sheets.is_workbook(path):
            yield from sheets.batches(path, request)
        elif objects.is_json_lines(path):
            yield from objects.batches(path, request)
        else:
            yield from delimited.batches(path, request)


def batches(
    source: object, request: Request | None = None, *, may_be_empty: bool = False
) -> Iterator[pa.Table]:
    """Yields the rows of a table's file or folder, or of a table in memory."""
    if isinstance(source, str | os.PathLike):
        parts = _file_batches(Path(source), request or Request())
    elif objects.is_dicts(source):
        parts = iter([objects.from_dicts(source)])
    else:
        parts = iter([frames.from_memory(source)])
    rows = 0
    for batch in parts:
        rows += len(batch)
        if len(batch):
            yield batch
    if not (rows or may_be_empty):
        raise DataError("The table has no rows.")


def read(
    source: object,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    keep_empty_rows: bool = False,
    split: str | None = None,
) -> pa.Table:
    """Returns a whole table, which is memory-mapped if its file is large. See `data.read`.

    Args:
      split: Which parts to read, of a folder that has several `parquet.splits`.
    """
    request = Request(encoding, keep_empty_rows, split)
    parts = batches(source, request)
    is_file = isinstance(source, str | os.PathLike)
    table = scratch.join_tables(parts) if is_file else pa.concat_tables(parts)
    for note in request.notes:
        warnings.warn(note, DataWarning, stacklevel=2)
    return with_decimal(table, decimal)
