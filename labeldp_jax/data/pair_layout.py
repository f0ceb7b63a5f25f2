"""Features of preference pairs: one schema reads both items, so one reward model takes either."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import array_ops
from labeldp_jax._exports import Deferred
from labeldp_jax.data.featurizers import Columns, Layout
from labeldp_jax.data.tables import files, nested, pair_columns
from labeldp_jax.data.tables.columns import SECOND_RULES, Column
from labeldp_jax.data.tables.text_kinds import kind_of
from labeldp_jax.errors import DataError

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = Deferred("scipy.sparse")


def _item_name(columns: pair_columns.Names) -> str:
    return " or ".join(columns)


def _length_name(columns: pair_columns.Names) -> str:
    return f"length of {_item_name(columns)}"


def _items(
    table: pa.Table, columns: pair_columns.Names, present: Sequence[str], rules: int
) -> pa.Table:
    """Returns a row for each item, with its length, which scaled n-grams would hide."""
    items = pair_columns.items(table, present, _item_name(columns))
    texts = items[_item_name(columns)].combine_chunks()
    if rules > SECOND_RULES:
        texts = nested.all_in_words(texts)
    lengths = pc.utf8_length(pc.utf8_trim_whitespace(texts)).to_numpy()
    return items.append_column(_length_name(columns), pa.array(np.log1p(lengths)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairLayout(Layout):
    """A `Layout` of a table whose `columns` hold two items. Its schema describes one item."""

    columns: pair_columns.Names

    @classmethod
    def fit(
        cls, featurizer: Columns, table: pa.Table, columns: pair_columns.Names
    ) -> PairLayout:
        """Fits `featurizer` to all items. A setting for one of `columns` holds for both."""
        name = _item_name(columns)
        keys = {*map(files.key, columns)}

        def renamed(names: Sequence[str]) -> list[str]:
            return [name if files.key(column) in keys else column for column in names]

        ignore = renamed(featurizer.ignore)
        text, categorical = renamed(featurizer.text), renamed(featurizer.categorical)
        if name in ignore:
            raise DataError("A side of the pair cannot be ignored, an id or a group.")
        items = _items(table, columns, columns, featurizer.rules)
        kind = kind_of(Column(name, items[name], rules=featurizer.rules))
        if not (name in text or (kind == "text" and name not in categorical)):
            ignore.append(_length_name(columns))
        item_featurizer = dataclasses.replace(
            featurizer, ignore=ignore, text=text, categorical=categorical
        )
        return cls(item_featurizer.fit(items).schema, columns=columns)

    def _items(self, table: pa.Table, present: Sequence[str] = ()) -> pa.Table:
        assert self.schema is not None
        rules = self.schema.fields[0].rules
        return _items(table, self.columns, present or self.columns, rules)

    def rows(
        self, x: Any, name: str = "features", *, row_by_row: bool = False
    ) -> np.ndarray:
        """Returns the dense features of both items, [rows, 2, features]."""
        if not isinstance(x, pa.Table):
            return array_ops.check_features(x, shape=self.shape, name=name)
        items = self._items(x)
        rows = Layout(self.schema).rows(items, name, row_by_row=row_by_row)
        return np.asarray(rows).reshape(len(x), 2, -1)

    def sparse_x(self, x: object) -> sparse.csr_array | None:
        """Returns the sparse features of the first item beside those of the second."""
        if not isinstance(x, pa.Table):
            return None
        sparse_x = super().sparse_x(self._items(x))
        return None if sparse_x is None else sparse_x.reshape((len(x), -1)).tocsr()

    def fingerprints(self, table: object, x: np.ndarray) -> np.ndarray | None:
        if not isinstance(table, pa.Table):
            return None
        items = self._items(table)
        hashes = super().fingerprints(items, x.reshape(len(items), -1))
        return None if hashes is None else hashes.reshape(len(table), -1)

    def single(self, table: pa.Table) -> pa.Table:
        """Returns the rows of single items, from a table that has one of the two columns."""
        keys = {*map(files.key, table.column_names)}
        present = [name for name in self.columns if files.key(name) in keys]
        if len(present) != 1:
            raise DataError(
                f"Give the items to score in one column, {self.columns[0]!r} or "
                f"{self.columns[1]!r}."
            )
        return self._items(table, present)
