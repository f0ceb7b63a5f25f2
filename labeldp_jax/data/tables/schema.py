"""A table's schema, which turns it into a matrix of features and is saved with the model."""

from __future__ import annotations

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import array_ops
from labeldp_jax._exports import Deferred
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data import scratch
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.columns import FIRST_RULES, RULES, AmbiguousError, Column
from labeldp_jax.data.tables.fields import Field, Fitted, Kind, SparseKind, share
from labeldp_jax.data.tables.numeric_kinds import Dates, Numbers, Vectors
from labeldp_jax.data.tables.text_kinds import (
    Categories,
    Embedded,
    Text,
    hashed,
    kind_of,
)
from labeldp_jax.errors import DataError, DataWarning
from labeldp_jax.pretrained.items import Embedder

if TYPE_CHECKING:
    from scipy import sparse

    import labeldp_jax.features.column_map as maps
else:
    sparse = Deferred("scipy.sparse")
    maps = Deferred("labeldp_jax.features.column_map")


_SPARSE_KINDS: dict[str, SparseKind] = {"category": Categories(), "text": Text()}
KINDS: dict[str, Kind] = {
    "number": Numbers("number"),
    "time": Numbers("time"),
    "date": Dates("date"),
    "vector": Vectors(),
    "embedding": Embedded(),
    **_SPARSE_KINDS,
}
_VALUES_PER_BATCH = 2**23


def _columns(
    table: pa.Table, names: Sequence[str], first_row: int = 1
) -> Iterator[Column]:
    """Yields the columns with these keys, and raises for one that the table lacks."""
    spellings, schema = table.column_names, table.schema
    places = {files.key(name): place for place, name in enumerate(spellings)}
    for name in names:
        if name not in places:
            files.find(spellings, name)
        place = places[name]
        notation = files.notation(schema, spellings[place])
        yield Column(spellings[place], table.column(place), notation, first_row)


def _columns_of(
    table: pa.Table, fields: Sequence[Field], first_row: int = 1
) -> Iterator[Column]:
    """Yields each field's column, to be read by that field's rules and unit."""
    columns = _columns(table, [field.name for field in fields], first_row)
    for field, column in zip(fields, columns, strict=True):
        yield column.under(field.rules, field.unit)


def is_unnamed(name: str) -> bool:
    """Tells whether a name is blank, or is pandas' stand-in such as "Unnamed: 0"."""
    return not files.key(name) or files.key(name).startswith("unnamed: ")


def _is_blank(values: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(values.type):
        return bool(values.null_count == len(values))
    return not pc.any(pc.not_equal(pc.utf8_trim_whitespace(values), "")).as_py()


def _unnamed(table: pa.Table, ignored: set[str]) -> list[str]:
    """Returns a concern for each column that has cells and no name."""
    return [
        f"Column {place + 1} has no name, so its {len(table):,} cells are not used. If it "
        "is a feature, name it in the header."
        for place, name in enumerate(table.column_names)
        if is_unnamed(name)
        and files.key(name) not in ignored
        and not _is_blank(table.column(place))
    ]


def _agreed(styles: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """Returns, for each kind, the style that all the columns which show one agree on."""
    seen = collections.defaultdict(set)
    for kind, style in styles:
        if style is not None:
            seen[kind].add(style)
    return {
        kind: kind_styles.pop()
        for kind, kind_styles in seen.items()
        if len(kind_styles) == 1
    }


def _forced(spellings: Sequence[str], **named: Sequence[str]) -> dict[str, str]:
    """Returns the kind that the user gave each column, by its key."""
    keys = {*map(files.key, spellings)}
    forced: dict[str, str] = {}
    for kind, names in named.items():
        for name in names:
            if files.key(name) not in keys:
                files.find(spellings, name)
            if forced.setdefault(files.key(name), kind) != kind:
                raise DataError(
                    f"Name {name!r} under --categorical or --text, not both."
                )
    return forced


def _fit(
    name: str, column: Column, kind: str, usual: str | None, kinds: Mapping[str, Kind]
) -> Fitted:
    """Fits one column as `kind`, or as a category if that is ambiguous."""
    try:
        fitted = kinds[kind].fit(name, column, usual)
    except AmbiguousError:
        # Short years and units are read only where that takes no guess.
        if column.under(FIRST_RULES).kind() != "category":
            raise
        fitted = KINDS["category"].fit(name, column.under(column.rules), None)
        concern = (
            f"The {len(column):,} cells of the column {column.name!r} can be read as "
            f"{kind}s in two ways, so they are taken as text. Write dates as YYYY-MM-DD, "
            "and give --decimal for numbers."
        )
        return fitted._replace(concerns=[concern, *fitted.concerns])
    if fitted.field is None or fitted.varies:
        return fitted
    concern = (
        f"The column {column.name!r} tells nothing: all {len(column):,} of its cells are "
        "the same. Name it under --ignore."
    )
    return fitted._replace(concerns=[concern])


def _settled(fields: Sequence[Field], columns: Sequence[Column]) -> list[Field]:
    """Returns the fields with the styles in which a new table is read.

    A saved style holds, and the table chooses only where training saw none. Version 0.1
    also followed a table that contradicts the saved styles, so its fields still do.
    """
    evident = [
        column.evident_style(field.kind)
        if field.style is None or field.rules == FIRST_RULES
        else field.style
        for field, column in zip(fields, columns, strict=True)
    ]
    shown = [*zip(fields, evident, strict=True)]
    usual = _agreed((field.kind, style) for field, style in shown)
    contradicted = {
        f.kind for f, style in shown if f.style and style not in (None, f.style)
    }
    settled = []
    for field, column in zip(fields, columns, strict=True):
        if field.style is None or field.kind in contradicted:
            style = column.style(field.kind, usual.get(field.kind, field.style))
            field = dataclasses.replace(field, style=style)
        settled.append(field)
    return settled


@dataclasses.dataclass(frozen=True)
class Schema:
    """The fields of a model, in the order of their names.

    Attributes:
      readings: How `fit` read each column, in words; also those that it cannot use.
      concerns: What `fit` could not use. Neither of these is saved with the fields.
    """

    fields: tuple[Field, ...]
    readings: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    concerns: Sequence[str] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        for field in self.fields:
            if field.kind not in KINDS:
                raise ValueError(f"the column {field.name!r} has no valid kind")

    @classmethod
    def fit(
        cls,
        table: pa.Table,
        *,
        ignore: Sequence[str],
        categorical: Sequence[str] = (),
        text: Sequence[str] = (),
        rules: int = RULES,
        embedder: Embedder | None = None,
    ) -> Schema:
        """Returns the schema of every named column outside `ignore`, which must hold the label."""
        spellings, ignored = table.column_names, {*map(files.key, ignore)}
        keys = {files.key(name) for name in spellings}
        names = sorted(name for name in keys - ignored if not is_unnamed(name))
        forced = _forced(spellings, category=categorical, text=text)
        columns, kinds = [], []
        for name, column in zip(names, _columns(table, names), strict=True):
            column = column.under(rules)
            columns.append(column if name in forced else column.with_evident_unit())
            kinds.append(forced.get(name) or kind_of(columns[-1]))
        usual = _agreed(
            (kind, column.evident_style(kind))
            for column, kind in zip(columns, kinds, strict=True)
        )
        readers = KINDS
        if embedder is not None:
            readers = KINDS | {"text": Embedded(embedder)}
            if "text" not in kinds:
                raise DataError(
                    "Of a table, this encoder reads the columns of free text, and none was "
                    "found. Name them with --text."
                )
        fitted = {
            name: _fit(name, column, kind, usual.get(kind), readers)
            for name, column, kind in zip(names, columns, kinds, strict=True)
        }
        fields = tuple(fit.field for fit in fitted.values() if fit.field)
        concerns = [concern for fit in fitted.values() for concern in fit.concerns]
        concerns += _unnamed(table, ignored)
        varies = any(fit.varies for fit in fitted.values())
        if not fields or (rules > FIRST_RULES and not varies):
            cause = concerns[0] if concerns else "Add one, or ignore fewer."
            raise DataError(
                f"The table has no column to learn from, besides the label. {cause}"
            )
        return cls(
            fields, {name: fit.reading for name, fit in fitted.items()}, concerns
        )

    @functools.cached_property
    def _widths(self) -> list[int]:
        """The number of dense features of each field."""
        return [KINDS[field.kind].width(field) for field in self.fields]

    @property
    def width(self) -> int:
        """The number of dense features."""
        return sum(self._widths)

    @property
    def sparse_widths(self) -> list[int]:
        """The number of sparse features of each field."""
        return [
            _SPARSE_KINDS[f.kind].sparse_width(f.arrays) if f.arrays else 0
            for f in self.fields
        ]

    @functools.cached_property
    def _places(self) -> list[dict[str, int]]:
        """The feature of each category, for each field."""
        return [
            {name: place for place, name in enumerate(f.categories)}
            for f in self.fields
        ]

    def plain_row(self, row: Mapping[str, object]) -> np.ndarray | None:
        """Returns `features` of one dict of numbers and known categories; else None.

        Such cells need no parsing, which for a single row takes far longer than the model.
        """
        cells = {files.key(str(name)): cell for name, cell in row.items()}
        if len(cells) != len(row):
            return None
        x, start = np.zeros((1, self.width), np.float32), 0
        for field, places, width in zip(
            self.fields, self._places, self._widths, strict=True
        ):
            if (found := field.plain_feature(cells.get(field.name), places)) is None:
                return None
            x[0, start + found[0]] = found[1]
            start += width
        return x

    def features(
        self, table: pa.Table, *, row_by_row: bool = False, name: str = "features"
    ) -> np.ndarray:
        """Returns the dense features, float32[rows, width], finding the columns by name.

        It warns of the cells that it cannot use, and calls the table `name`.
        `row_by_row` is for training rows, which may be private: it warns of nothing, and
        no row's cells decide how another is read.
        """
        fields = [*self.fields]
        columns = [*_columns_of(table, fields)]
        if not row_by_row:
            fields = [field.for_new_rows() for field in _settled(fields, columns)]
        fields = [*map(Field.for_column, fields, columns)]
        ends = np.cumsum(self._widths)
        lost = np.zeros(len(fields), int)

        def written(rows: int, columns: Iterable[Column]) -> np.ndarray:
            x = np.zeros((rows, ends[-1]), np.float32)
            for place, (field, column) in enumerate(zip(fields, columns, strict=True)):
                out = x[:, ends[place] - self._widths[place] : ends[place]]
                lost[place] += KINDS[field.kind].write(field, column, out)
            return x

        if 4 * len(table) * ends[-1] <= array_ops.max_bytes():
            x = written(len(table), columns)
        else:
            size = max(1, _VALUES_PER_BATCH // ends[-1])
            parts = ((table.slice(at, size), at) for at in range(0, len(table), size))
            x = scratch.join_arrays(
                written(len(part), _columns_of(part, fields, at + 1))
                for part, at in parts
            )
        for field, column, count in zip(fields, columns, lost.tolist(), strict=True):
            if count and not row_by_row:
                cells = share(count, column.name, len(table))
                message = f"In the {name}, {cells} {KINDS[field.kind].lost}"
                warnings.warn(message, DataWarning, stacklevel=2)
        return x

    def sparse_x(self, table: pa.Table) -> sparse.csr_array | None:
        """Returns float32[rows, sparse features] of ids and n-grams, or None without any."""
        fields = [field for field in self.fields if field.arrays]
        blocks = [
            _SPARSE_KINDS[field.kind].sparse_x(field, column)
            for field, column in zip(fields, _columns_of(table, fields), strict=True)
        ]
        return sparse.hstack(blocks, format="csr") if blocks else None

    def fingerprints(self, table: pa.Table, x: np.ndarray) -> np.ndarray | None:
        """Returns uint64 [rows, hashes] that tell rows apart, if their features `x` may not.

        The dense features of ids and text are left out. They are alike for many ids, differ
        between training and new rows, and may be rounded otherwise on another machine.
        """
        fields = [field for field in self.fields if field.arrays]
        if not fields:
            return None
        coded = (column.categories() for column in _columns_of(table, fields))
        is_plain = np.array([not field.arrays for field in self.fields])
        is_kept = is_plain[self.column_map().of_features]
        rest = [row_hashes(rows[:, is_kept]) for rows in array_ops.chunks(x)]
        cells = (hashed(texts)[places] for texts, places in coded)
        return np.column_stack([np.concatenate(rest), *cells])

    def column_map(self) -> maps.ColumnMap:
        """Returns the field that each dense and each sparse feature comes from."""
        is_summary = []
        for field, width in zip(self.fields, self._widths, strict=True):
            kind = _SPARSE_KINDS[field.kind] if field.arrays else None
            summaries = kind.summary_width(field) if kind else 0
            is_summary.append(np.arange(width) < summaries)
        places = np.arange(len(self.fields))
        is_embedding = [f.is_embedding or f.kind == "embedding" for f in self.fields]
        return maps.ColumnMap(
            tuple(field.name for field in self.fields),
            np.repeat(places, self._widths),
            np.repeat(places, self.sparse_widths),
            np.concatenate(is_summary),
            np.repeat(is_embedding, self._widths),
        )

    def describe(self) -> list[dict[str, Any]]:
        """Returns the fields as JSON, without their arrays."""
        apart = ("arrays", "embedder", "vectors")
        return [
            {name: value for name, value in vars(field).items() if name not in apart}
            for field in self.fields
        ]

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields' arrays by name, to be stored beside `describe`'s JSON."""
        return array_ops.flatten({"table": [field.arrays for field in self.fields]})

    @classmethod
    def restore(
        cls,
        description: list[dict[str, Any]],
        arrays: Mapping[str, np.ndarray] | None = None,
        embedder: Embedder | None = None,
    ) -> Schema:
        """Returns the schema that gave this `describe` and these `arrays`."""
        fields = (
            Field(
                **field,
                arrays=array_ops.under(arrays or {}, f"table/{place}") or None,
                embedder=embedder,
            )
            for place, field in enumerate(description)
        )
        return cls(tuple(fields))
