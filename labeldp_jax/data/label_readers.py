"""Label readers: label spaces that also parse a table's cells or a user's array."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from labeldp_jax import data
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.data.tables import files, giveaways, multiline, pair_columns
from labeldp_jax.data.tables import labels as label_cells
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels import ClassSpace, LabelSpace, NumberSpace, PairSpace
from labeldp_jax.labels.class_values import Classes, class_values, encode_labels
from labeldp_jax.refusals import Allowed


class LabelReader(LabelSpace, Protocol):
    """A `LabelSpace` that finds and encodes its labels in what a user gives."""

    @property
    def spellings(self) -> np.ndarray | None:
        """What stands for each class in `arranged` rows, if there are classes."""

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        """Returns the rows in a form whose layout tells no label, and their label's column."""

    def find(self, table: pa.Table, wanted: str | None) -> str:
        """Returns the label's column, as the table spells it."""

    def check_cells(self, table: pa.Table, label: str) -> None:
        """Raises if a cell that was cut short may hold another row's label."""

    def encode(
        self,
        column: np.ndarray | pa.ChunkedArray,
        *,
        name: str,
        decimal: str | None = None,
    ) -> np.ndarray:
        """Returns the encoded labels, [rows]: positions of classes, or scaled numbers."""

    def encode_cells(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        """Returns the encoded labels of a table's column. An allowed empty cell is below 0."""


@dataclasses.dataclass(frozen=True, eq=False)
class ClassReader(ClassSpace):
    """Reads classes, which match by value."""

    @property
    def spellings(self) -> np.ndarray:
        return self.values

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        return split, label

    def find(self, table: pa.Table, wanted: str | None) -> str:
        return label_cells.find(table, wanted, self.spellings)

    def check_cells(self, table: pa.Table, label: str) -> None:
        label_cells.check_classes_apart(table, label, self.spellings)

    def encode(
        self,
        column: np.ndarray | pa.ChunkedArray,
        *,
        name: str = "label",
        decimal: str | None = None,
    ) -> np.ndarray:
        """Returns class positions, int[rows]. Numbers beside named classes are positions."""
        return encode_labels(column, self.spellings, name=name)

    def encode_cells(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        return label_cells.positions(
            table[label], self.spellings, allow_empty=allow_empty, first_row=first_row
        )


@dataclasses.dataclass(frozen=True)
class NumberReader(NumberSpace):
    """Reads numbers, and clips them to the range."""

    spellings: ClassVar[None] = None

    @property
    def _bound(self) -> float:
        return max(abs(self.low), abs(self.high))

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        return split, label

    def find(self, table: pa.Table, wanted: str | None) -> str:
        return label_cells.find(table, wanted, None)

    def check_cells(self, table: pa.Table, label: str) -> None:
        def is_label(texts: pa.Array) -> np.ndarray:
            return label_cells.may_be_numbers(texts, table[label], self._bound)

        multiline.check_labels(table, label, is_label)

    def encode(
        self,
        column: np.ndarray | pa.ChunkedArray,
        *,
        name: str = "label",
        decimal: str | None = None,
    ) -> np.ndarray:
        if hasattr(column, "__array_namespace__"):
            column = np.asarray(column)
        if isinstance(column, np.ndarray) and column.dtype.kind in "fV":
            column = column.astype(float)  # Arrow lacks some kinds of float.
        if np.shape(column)[1:] == (1,):
            column = np.asarray(column)[:, 0]
        if np.ndim(column) != 1:
            raise DataError(f"Expected one {name} a row, got shape {np.shape(column)}.")
        table = files.read({name: column}, decimal=decimal)
        return self.encode_cells(table, name, allow_empty=False)

    def encode_cells(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        numbers = self.numbers(
            table, label, allow_empty=allow_empty, first_row=first_row
        )
        return self.encode_numbers(numbers)

    def numbers(
        self, table: pa.Table, label: str, *, allow_empty: bool, first_row: int = 1
    ) -> np.ndarray:
        """Returns the column's labels as they are written, float64[rows]."""
        label_cells.check_unparsed(table, label)
        return label_cells.numbers(
            table[label],
            files.notation(table.schema, label),
            allow_empty=allow_empty,
            bound=self._bound,
            first_row=first_row,
        )

    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Clips and scales a whole column of `numbers`, unless one is the others' total."""
        label_cells.check_no_total(numbers)
        # Adding 0.0 drops the sign of a zero, which is only a spelling.
        scaled = self.scaled(numbers.clip(self.low, self.high)) + 0.0
        return np.nan_to_num(scaled, nan=label_cells.UNLABELLED)


@dataclasses.dataclass(frozen=True, eq=False)
class PairReader(ClassReader, PairSpace):
    """Reads which of two items is preferred, from a column or from their layout."""

    pairing: Pairing

    @classmethod
    def of(cls, pairing: Pairing) -> "PairReader":
        """Names the classes after the columns, or for arrays after their places."""
        return cls(class_values(pairing.columns or 2), pairing)

    @property
    def spellings(self) -> np.ndarray:
        return np.arange(2)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"pair": self.pairing.describe()}

    def check_others(self, table: pa.Table, remedy: str, allowed: Allowed) -> None:
        """Raises if another column of an `arranged` table seems to tell the preferred item."""
        assert self.pairing.columns is not None
        pair_columns.check_others(
            table,
            self.pairing.columns,
            self.pairing.label,
            is_layout=self.pairing.spellings is None,
            remedy=remedy,
            allowed=allowed,
        )

    def check_side(
        self,
        split: data.Split,
        label: str | None,
        unused: Sequence[str],
        allowed: Allowed,
        *,
        remedy: str,
        is_published: bool = False,
        keeps_order: bool = False,
    ) -> None:
        """Raises if a column of the table, before it is `arranged`, tells which item won."""
        if self.pairing.spellings is None or self.pairing.columns is None:
            return
        others, preferred = self.pairing.preferred(split.x, label, split.y)
        giveaways.check(
            files.without(others, [*self.pairing.columns, *unused]),
            preferred,
            allowed,
            remedy=remedy,
            is_published=is_published,
            keeps_order=keeps_order,
        )

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        return self.pairing.arranged(split, label)


def from_options(
    *,
    classes: Classes | None = None,
    range: Sequence[float] | None = None,
    loss: str | None = None,
    pair: Sequence[str] | bool | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
) -> LabelReader | None:
    """Returns the reader that these arguments of `fit` name; None if they leave it open."""
    pairing = Pairing.of(pair, chosen, rejected, classes)
    if range is not None:
        if classes is not None or pairing is not None:
            raise SettingsError(
                "A range is for labels that are numbers, not classes or preferences."
            )
        return NumberReader.of(range, loss)
    if loss is not None:
        raise SettingsError("loss is for labels that are numbers; give their --range.")
    if pairing is not None:
        return PairReader.of(pairing)
    return None if classes is None else ClassReader(class_values(classes))


def restored(described: Mapping[str, Any]) -> LabelReader:
    """Returns the reader whose `describe` gave this JSON."""
    if described.get("range") is not None:
        return NumberReader.of(described["range"], described["loss"])
    if described.get("pair") is not None:
        return PairReader.of(Pairing.restore(described["pair"]))
    return ClassReader(class_values(described["classes"]))
