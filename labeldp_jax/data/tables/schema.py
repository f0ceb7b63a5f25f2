"""Turns a table into a matrix of features, in a way that is saved with the model."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import storage
from labeldp_jax.data import scratch
from labeldp_jax.data.tables import cells, files
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.errors import DataError

MAX_CATEGORIES = 100_000
KEPT_CATEGORIES = 200
_VALUES_PER_BATCH = 2**23
_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Field:
    """How one column becomes features.

    Attributes:
      name: As `files.key` spells it.
      kind: "number", "date" or "category".
      style: The decimal mark or the date order that training saw.
      fill: What stands for a missing number or date: the median.
      flags_missing: Whether a further feature says that it was missing.
      categories: Those that have a feature each. Any other has none.
    """

    name: str
    kind: str
    style: str | None = None
    fill: float = 0.0
    flags_missing: bool = False
    categories: Sequence[str] = ()

    @property
    def width(self) -> int:
        """The number of features."""
        return {"number": 1, "date": 4, "category": len(self.categories)}[
            self.kind
        ] + self.flags_missing

    def write(self, column: Column, style: str | None, out: np.ndarray) -> None:
        """Fills `out`, which is [rows, width] of zeros."""
        if self.kind == "category":
            names, places = column.categories()
            categories = pa.array(self.categories, pa.string())
            known = pc.coalesce(
                pc.index_in(names, categories),
                # A saved model may spell a long code as 1.2345678901e+10.
                pc.index_in(cells.in_full(names), cells.in_full(categories)),
            )
            places = known.fill_null(-1).to_numpy()[places]
            rows = np.flatnonzero(places >= 0)
            out[rows, places[rows]] = 1
            return
        values = column.read(self.kind, style)
        is_missing = np.isnan(values)
        values = np.where(is_missing, self.fill, values)
        if (is_huge := np.abs(values) > 1e37).any():
            raise DataError(
                f"Row {is_huge.argmax() + column.first_row} of the column "
                f"{column.name!r} is infinite or "
                "beyond 1e37. Correct or empty the cell."
            )
        if self.kind == "date":
            days = values / _DAY  # Then the weekday, the day of the year, and the time.
            cycles = (np.floor(days + 3) % 7, np.floor(days) % 365.2425, days % 1)
            out[:, :4] = np.column_stack([days - self.fill / _DAY, *cycles])
        else:
            out[:, 0] = values
        if self.flags_missing:
            out[:, -1] = is_missing


def _columns(
    table: pa.Table, names: Sequence[str], first_row: int = 1
) -> Iterator[Column]:
    delimiter = files.delimiter(table.schema)
    places = {files.key(name): place for place, name in enumerate(table.column_names)}
    for name in names:
        if name not in places:
            files.find(table.column_names, name)
        yield Column(
            table.column_names[places[name]],
            table.column(places[name]),
            delimiter,
            first_row,
        )


def _usual_styles(columns: Sequence[Column], kinds: Sequence[str]) -> dict[str, str]:
    """Returns, for each kind, the style that all the columns which show one agree on."""
    seen: dict[str, set[Any]] = {"number": set(), "date": set()}
    for column, kind in zip(columns, kinds, strict=True):
        if kind in seen:
            seen[kind] |= {column.evident_style(kind)} - {None}
    return {kind: styles.pop() for kind, styles in seen.items() if len(styles) == 1}


def _fit_field(name: str, column: Column, kind: str, usual: str | None) -> Field | None:
    if kind != "category":
        style = column.style(kind, usual)
        values = column.read(kind, style)
        present = values[~np.isnan(values)]
        if not len(present):
            return None
        # 0.0 and -0.0 tie, so the rows' order would choose the sign. Adding 0.0 drops it.
        fill = float(np.quantile(present, 0.5, method="lower")) + 0.0
        return Field(name, kind, style, fill, len(present) < len(values))
    names, places = column.categories()
    if len(names) > MAX_CATEGORIES:
        raise DataError(
            f"The column {column.name!r} has {len(names):,} different texts, and the limit is "
            f"{MAX_CATEGORIES:,}. Leave it out with --ignore or --id."
        )
    ranked = sorted(zip(-np.bincount(places), names.to_pylist(), strict=True))
    kept = sorted(text for count, text in ranked[:KEPT_CATEGORIES] if -count > 1)
    return Field(name, kind, categories=kept) if kept else None


@dataclasses.dataclass(frozen=True)
class Schema:
    """The fields of a model, in the order of their names."""

    fields: tuple[Field, ...]

    @classmethod
    def fit(
        cls, table: pa.Table, *, ignore: Sequence[str], categorical: Sequence[str] = ()
    ) -> "Schema":
        """Reads every column that has a name and is not in `ignore`, the label above all."""
        names = sorted(
            {files.key(n) for n in table.column_names} - {"", *map(files.key, ignore)}
        )
        names = [
            name for name in names if not name.startswith("unnamed: ")
        ]  # pandas' index.
        forced = {
            files.key(files.find(table.column_names, name)) for name in categorical
        }
        columns = [*_columns(table, names)]
        kinds = [
            "category" if n in forced else c.kind()
            for n, c in zip(names, columns, strict=True)
        ]
        usual = _usual_styles(columns, kinds)
        fields = [
            _fit_field(name, column, kind, usual.get(kind))
            for name, column, kind in zip(names, columns, kinds, strict=True)
        ]
        if not any(fields):
            raise DataError("The table has no column to learn from, besides the label.")
        return cls(tuple(field for field in fields if field))

    def features(self, table: pa.Table, *, row_by_row: bool = False) -> np.ndarray:
        """Returns float32 [rows, features], finding the columns by name.

        A file may write decimals or dates in another way than the training file did.
        `row_by_row` forbids that, so that no row's cells decide how another is read.
        """
        ends = np.cumsum([field.width for field in self.fields])
        names = [field.name for field in self.fields]
        columns, styles = [*_columns(table, names)], [f.style for f in self.fields]
        if not row_by_row:
            usual = _usual_styles(columns, [f.kind for f in self.fields])
            styles = [
                None
                if f.kind == "category"
                else c.style(f.kind, usual.get(f.kind, f.style))
                for f, c in zip(self.fields, columns, strict=True)
            ]

        def written(rows: int, columns: Iterable[Column]) -> np.ndarray:
            x = np.zeros((rows, ends[-1]), np.float32)
            for field, column, style, end in zip(
                self.fields, columns, styles, ends, strict=True
            ):
                field.write(column, style, x[:, end - field.width : end])
            return x

        if 4 * len(table) * ends[-1] <= storage.most_bytes():
            return written(len(table), columns)
        size = max(1, _VALUES_PER_BATCH // ends[-1])
        parts = (
            (table.slice(start, size), start) for start in range(0, len(table), size)
        )
        return scratch.join_arrays(
            written(len(part), _columns(part, names, start + 1))
            for part, start in parts
        )

    def describe(self) -> list[dict[str, Any]]:
        """Returns it as JSON."""
        return [dataclasses.asdict(field) for field in self.fields]

    @classmethod
    def restore(cls, description: list[dict[str, Any]]) -> "Schema":
        """Undoes `describe`."""
        return cls(tuple(Field(**field) for field in description))
