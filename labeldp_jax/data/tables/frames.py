"""Data frames: turns pandas, polars and Arrow tables into Arrow tables of plain types."""

import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from labeldp_jax.data.tables.names import check_names
from labeldp_jax.errors import DataError

# What a table remembers of the file that it came from. None of it may be published.
_METADATA = (
    b"partitions",
    b"delimiter",
    b"encoding",
    b"path",
    b"header",
    b"titles",
    b"escapes quotes",
    b"decimal",
    b"typed",
    b"dotted",
    b"strings",
    b"hidden rows",
)


def _plain_type(dtype: pa.DataType, *, keep_dictionaries: bool = False) -> pa.DataType:
    """Returns the type without dictionaries or string views, at any depth."""
    if pa.types.is_string_view(dtype):
        return pa.large_string()
    if pa.types.is_dictionary(dtype):
        values = _plain_type(dtype.value_type)
        return pa.dictionary(dtype.index_type, values) if keep_dictionaries else values
    if "dictionary<" not in str(dtype) and "string_view" not in str(dtype):
        return dtype
    fields = [
        field.with_type(_plain_type(field.type, keep_dictionaries=keep_dictionaries))
        for field in map(dtype.field, range(dtype.num_fields))
    ]
    if pa.types.is_struct(dtype):
        return pa.struct(fields)
    return pa.map_(*fields[0].type) if pa.types.is_map(dtype) else pa.list_(fields[0])


def _cast(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    # Cast to its own type, a slice of structs with a field of nulls comes out invalid.
    return column if column.type == dtype else column.cast(dtype)


def enlarged(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column whose text and lists, at any depth, may pass 2 GiB in one chunk."""

    def large(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(dtype):
            return pa.struct([field.with_type(large(field.type)) for field in dtype])
        if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
            return pa.large_list(large(dtype.value_type))
        return pa.large_string() if pa.types.is_string(dtype) else dtype

    return _cast(column, large(column.type))


def _plain_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # Arrow cannot decode a dictionary of views, as polars makes them, in one step.
    column = _cast(column, _plain_type(column.type, keep_dictionaries=True))
    return _cast(column, _plain_type(column.type))


def plain(table: pa.Table) -> pa.Table:
    """Drops what can tell the rows' first order: pandas' index, and dictionaries."""
    is_index = [name.startswith("__index_level_") for name in table.column_names]
    table = table.select([place for place, skip in enumerate(is_index) if not skip])
    return pa.table([*map(_plain_column, table.columns)], names=table.column_names)


def orderless(dtype: pa.DataType, *, in_utc: bool = False) -> pa.DataType:
    """Returns the type with the fields of its structs sorted, which Arrow lists as they come.

    Args:
      in_utc: Whether to replace time zones too, which Arrow takes from the first cell.
    """
    if pa.types.is_timestamp(dtype) and dtype.tz and in_utc:
        return pa.timestamp(dtype.unit, "UTC")
    if pa.types.is_map(dtype):
        key = orderless(dtype.key_type, in_utc=in_utc)
        return pa.map_(key, orderless(dtype.item_type, in_utc=in_utc))
    fields = [
        pa.field(field.name, orderless(field.type, in_utc=in_utc))
        for field in map(dtype.field, range(dtype.num_fields))
    ]
    if pa.types.is_struct(dtype):
        return pa.struct(sorted(fields, key=lambda field: field.name))
    if pa.types.is_list(dtype):
        return pa.list_(fields[0].type)
    if pa.types.is_large_list(dtype):
        return pa.large_list(fields[0].type)
    if pa.types.is_fixed_size_list(dtype):
        return pa.list_(fields[0].type, dtype.list_size)
    return dtype


def _dates(cell: object, place: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path to each date in a cell, and whether it is "zoned", "local" or a "day"."""
    if isinstance(cell, Mapping):
        for name, item in cell.items():
            yield from _dates(item, f"{place}/{name}")
    elif isinstance(cell, list | tuple | set | np.ndarray):
        for item in cell:
            yield from _dates(item, f"{place}[]")
    elif isinstance(cell, datetime.datetime):
        if cell == cell:  # pandas' NaT is no time.
            yield place, "zoned" if cell.tzinfo else "local"
    elif isinstance(cell, datetime.date):
        yield place, "day"


def settled(
    column: pa.Array | pa.ChunkedArray, cells: Iterable[object]
) -> pa.Array | pa.ChunkedArray:
    """Returns `column`, which Arrow inferred from `cells`, in a type free of their order."""
    if "date" in str(column.type) or "timestamp" in str(column.type):
        # Arrow would convert them all to the sort of the first.
        sorts = {date for cell in cells for date in _dates(cell)}
        if len(sorts) > len(dict(sorts)):
            raise ValueError(
                "mixes dates and times, or times with and without a time zone"
            )
    return column.cast(orderless(column.type, in_utc=True))


def _with_settled(table: pa.Table, columns: Iterable[Iterable[object]]) -> pa.Table:
    """Returns `table` with `settled` types for those of `columns` that hold Python objects."""
    typed = table.columns
    for place, cells in enumerate(columns):
        if str(getattr(cells, "dtype", "")) == "object":
            try:
                typed[place] = settled(typed[place], cells)
            except ValueError as error:
                name = table.column_names[place]
                raise ValueError(f"the column {name!r} {error}") from None
    return pa.table(typed, names=table.column_names)


def _with_named_bins(frame: Any) -> Any:
    """Returns a frame in which the intervals of `pd.cut` are text, such as "(0, 10]"."""
    frame = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if hasattr(getattr(dtype, "categories", None), "closed"):
            frame.isetitem(place, frame.iloc[:, place].cat.rename_categories(str))
    return frame


def _from_pandas(frame: Any) -> pa.Table:
    frame = _with_named_bins(frame.rename(columns=str))
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return _with_settled(table, (cells for _, cells in frame.items()))


def from_memory(table: Any) -> pa.Table:
    """Returns a data frame, a dict of columns or an Arrow stream as a plain Arrow table."""
    try:
        if hasattr(table, "iloc"):
            table = _from_pandas(table)
        elif isinstance(table, Mapping):
            table = _with_settled(pa.table(table), table.values())
        table = table if isinstance(table, pa.Table) else pa.table(table)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot read the table: {error}. Give each column one type."
        ) from None
    check_names(table.column_names)
    metadata = {
        k: v for k, v in (table.schema.metadata or {}).items() if k in _METADATA
    }
    return plain(table).replace_schema_metadata(metadata)
