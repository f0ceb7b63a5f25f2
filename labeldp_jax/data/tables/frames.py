"""Turns pandas, polars and Arrow tables into Arrow tables of plain types."""

import datetime
from typing import Any

import pyarrow as pa

from labeldp_jax.data.tables.names import check_names
from labeldp_jax.errors import DataError

# What a table remembers of the text file that it came from. None of it may be published.
_METADATA = (b"delimiter", b"encoding", b"guessed", b"path", b"header")


def _plain_type(kind: pa.DataType, *, keep_dictionaries: bool = False) -> pa.DataType:
    """Returns the type that holds each value itself, at any depth."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_dictionary(kind):
        values = _plain_type(kind.value_type)
        return pa.dictionary(kind.index_type, values) if keep_dictionaries else values
    if "dictionary<" not in str(kind) and "string_view" not in str(kind):
        return kind
    fields = [
        field.with_type(_plain_type(field.type, keep_dictionaries=keep_dictionaries))
        for field in map(kind.field, range(kind.num_fields))
    ]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    return pa.map_(*fields[0].type) if pa.types.is_map(kind) else pa.list_(fields[0])


def _plain_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # Arrow cannot decode a dictionary of views, as polars makes them, in one step.
    column = column.cast(_plain_type(column.type, keep_dictionaries=True))
    return column.cast(_plain_type(column.type))


def is_index(name: str) -> bool:
    """Tells whether pandas stored its index under this name."""
    return name.startswith("__index_level_")


def plain(table: pa.Table) -> pa.Table:
    """Drops what can tell the rows' first order: pandas' index, and dictionaries."""
    names = table.column_names
    table = table.select([i for i, name in enumerate(names) if not is_index(name)])
    return pa.table([*map(_plain_column, table.columns)], names=table.column_names)


def _with_named_bins(frame: Any) -> Any:
    """Returns a frame in which the intervals of `pd.cut` are text, such as "(0, 10]"."""
    frame = frame.copy(deep=False)
    for place, kind in enumerate(frame.dtypes):
        if hasattr(getattr(kind, "categories", None), "closed"):
            frame.isetitem(place, frame.iloc[:, place].cat.rename_categories(str))
    return frame


def _from_pandas(frame: Any) -> pa.Table:
    frame = _with_named_bins(frame.rename(columns=str))
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for place, field in enumerate(table.schema):
        # After a first cell that is a date, Arrow would drop the time of every other.
        if pa.types.is_date(field.type) and any(
            isinstance(cell, datetime.datetime)
            for cell in frame.iloc[:, place].dropna()
        ):
            raise ValueError(f"the column {field.name!r} mixes dates and times")
    return table


def from_memory(table: Any) -> pa.Table:
    """Reads anything that Arrow takes for a table."""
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
    return plain(table).replace_schema_metadata(metadata)
