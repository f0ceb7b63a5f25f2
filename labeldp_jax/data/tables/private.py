"""Row independence: refuses private records if one could change how another is read.

A table that arrives with types was parsed by someone else. One blank or malformed cell makes
pandas keep a whole column as floats or as text, so each cell must read alike in every form.
"""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import cells, files
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.data.tables.fields import Field
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError

_AS_TEXT = (
    "Read the private and the public rows as text (dtype=str), or give the CSV files."
)


_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"false": "0", "true": "1"}

# The kind of thing that a cell spells, and its value.
_Value = tuple[str, Decimal | float | str]


def _value(text: str, date: float) -> _Value:
    # A parser empties NA among numbers, and may keep it in text.
    if text in cells.MISSING:
        return "text", ""
    if _NUMBER.fullmatch(number := _BOOLEANS.get(text, text)):
        return "number", Decimal(number)
    return ("text", text) if np.isnan(date) else ("date", date)


def _spellings(names: pa.Array) -> list[tuple[str, _Value]]:
    """Returns each name with what it spells, which is the same for 7, 07 and 7.0."""
    names = cells.in_full(names)
    dated = zip(names.to_pylist(), cells.dates(names, "iso"), strict=True)
    return [(text, _value(text, date)) for text, date in dated]


def _check_categories(field: Field, values: pa.ChunkedArray) -> None:
    """Raises if the column's type may have respelt a public category."""
    if pa.types.is_floating(values.type) and cells.is_rounded(values).any():
        raise DataError(
            f"The column {field.name!r} holds codes too long for a float. {_AS_TEXT}"
        )
    known: dict[_Value, set[str]] = {}
    for name, value in _spellings(pa.array(field.categories, pa.string())):
        known.setdefault(value, set()).add(name)
    column = Column(field.name, values, rules=field.rules)
    for name, value in _spellings(column.categories()[0]):
        alike = known.get(value, {name})
        if name not in alike or (len(alike) > 1 and not cells.is_text(values)):
            raise DataError(
                f"The column {field.name!r} spells the public category "
                f"{min(alike - {name})!r} in another way, which one record's type can "
                f"cause. {_AS_TEXT}"
            )


def _check_hashed(field: Field, values: pa.ChunkedArray, public: pa.DataType) -> None:
    """Raises unless a column of ids or text has the type that the public rows fix.

    Spellings cannot be compared with hashes.
    """
    is_fixed = (
        pa.types.is_integer(values.type)
        if pa.types.is_integer(public)
        else cells.is_text(values)
    )
    if not is_fixed:
        raise DataError(
            f"The column {field.name!r} holds {values.type} in the private rows, which "
            f"one record can cause. {_AS_TEXT}"
        )


def _check_numbers(
    field: Field, values: pa.ChunkedArray, public: pa.DataType, decimal: str | None
) -> None:
    """Raises if a number or date may read otherwise because of another row's cell."""
    if pa.types.is_duration(values.type) and values.type != public:
        raise DataError(
            f"The column {field.name!r} holds {values.type} in the private rows and "
            f"{public} in the public ones. Give both one type."
        )
    column = Column(field.name, values, rules=field.rules)
    if field.kind == "date" and column.words("date", field.style):
        raise DataError(
            f"The column {field.name!r} has a word among its dates, which keeps a parser "
            "from reading the others. Empty such cells, or give the CSV files."
        )
    if (decimal or field.style) == "," and cells.is_text(values):
        is_float = pc.match_substring_regex(values, r"^\s*[+-]?\d+\.\d+\s*$")
        if pc.any(is_float).as_py():
            raise DataError(
                f"The column {field.name!r} is read with decimal commas, so a "
                "private cell such as 1.234 can be read in two ways. Convert the column "
                "to numbers, or give the CSV files."
            )


def check(table: pa.Table, public: pa.Table, schema: Schema) -> None:
    """Raises unless each cell of `table` reads the same, whatever its other rows hold."""
    files.check_certain(table)
    if files.is_from_text(table):
        return
    places = {files.key(name): place for place, name in enumerate(table.column_names)}
    types = {files.key(column.name): column.type for column in public.schema}
    for field in schema.fields:
        if field.name not in places:
            files.find(table.column_names, field.name)
        values = table.column(places[field.name])
        if field.arrays or field.kind == "embedding":
            _check_hashed(field, values, types[field.name])
        elif field.kind == "category":
            _check_categories(field, values)
        else:
            decimal = files.notation(table.schema, field.name).decimal
            _check_numbers(field, values, types[field.name], decimal)
