"""Preference pairs in a canonical order, which follows from the items' content alone.

In a chosen/rejected file the layout is the label. So before anything else reads a pair, its
items are ordered by a hash, and the label becomes the place, 0 or 1, of the preferred one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax.array_ops.checks import check_features
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data.dataset import Split
from labeldp_jax.data.tables import files, labels, multiline, pair_columns
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import Classes, class_values, encode_labels


def _arranged_arrays(x: ArrayLike, y: np.ndarray) -> Split:
    """Returns pairs [rows, 2, ...] in canonical order, with each preferred place, int32[rows]."""
    x = np.asarray(check_features(x))
    if x.ndim < 3 or x.shape[1] != 2:
        raise DataError(
            f"Pairs in an array need the shape [rows, 2, ...], got {x.shape}."
        )
    if len(x) != len(y):
        raise DataError(f"Got {len(x)} pairs and {len(y)} labels; each needs one.")
    first, second = row_hashes(x[:, 0]), row_hashes(x[:, 1])
    is_swapped = first > second
    for row in np.flatnonzero(first == second):
        is_swapped[row] = x[row, 0].tobytes() > x[row, 1].tobytes()
    places = np.column_stack([is_swapped, ~is_swapped]).astype(int)
    hashes = np.column_stack([first, second])
    y = pair_columns.in_hash_order(hashes, y, is_swapped).astype(np.int32)
    return Split(x[np.arange(len(x))[:, None], places], y)


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Where the items of a preference are, and how the preferred one is told.

    Attributes:
      columns: The columns of the two items; None for an array of the shape [rows, 2, ...].
      spellings: The labels that stand for each side, and then any that stand for a tie. None if
        the first is always preferred.
    """

    columns: tuple[str, str] | None
    spellings: tuple[Any, ...] | None

    @classmethod
    def of(
        cls,
        pair: Sequence[str] | bool | None,
        chosen: str | None,
        rejected: str | None,
        classes: Classes | None,
    ) -> "Pairing | None":
        """Returns the pairing that these arguments of `fit` name, or None if they name none."""
        if chosen is not None or rejected is not None:
            if pair or classes is not None or chosen is None or rejected is None:
                raise SettingsError(
                    "--chosen and --rejected go together, in place of --pair and --classes."
                )
            return cls(cls._checked([chosen, rejected]), None)
        if pair is None or pair is False:
            return None
        columns = None if pair is True else cls._checked(pair)
        spellings = class_values((columns or 2) if classes is None else classes)
        if len(spellings) > 2 and "tie" in (files.key(str(s)) for s in spellings[:2]):
            raise SettingsError(
                "With a pair, --classes lists the two sides before any tie."
            )
        return cls(columns, tuple(spellings.tolist()))

    @staticmethod
    def _checked(names: Sequence[str]) -> tuple[str, str]:
        is_text = np.shape(names) == (2,) and all(isinstance(n, str) for n in names)
        if not is_text or files.key(names[0]) == files.key(names[1]):
            raise SettingsError(
                f"A pair is two different columns, as in --pair a,b; got {names!r}."
            )
        return names[0], names[1]

    def describe(self) -> dict[str, Any]:
        """Returns the fields as JSON, for a saved model or a manifest."""
        return {name: value and [*value] for name, value in vars(self).items()}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> "Pairing":
        """Returns the pairing whose `describe` gave this JSON."""
        columns, spellings = described["columns"], described["spellings"]
        return cls(columns and cls._checked(columns), spellings and tuple(spellings))

    @property
    def label(self) -> str:
        """The name of the column of labels in an arranged table."""
        return " over ".join(self.columns or ())

    def arranged(self, split: Split, label: str | None) -> tuple[Split, str | None]:
        """Returns the pairs in their canonical order, and the column of their labels."""
        if isinstance(split.x, pa.Table) != (self.columns is not None):
            raise DataError(
                "The pairs of a table are named, as in --pair a,b. For an array of the "
                "shape [rows, 2, ...], give pair=True."
            )
        if self.columns is not None:
            return Split(self.arranged_table(split.x, label, split.y), None), self.label
        if split.y is None:
            raise DataError("The pairs have no labels. Give the preferred side as y.")
        assert self.spellings is not None
        return _arranged_arrays(split.x, encode_labels(split.y, self.spellings)), None

    def arranged_table(
        self,
        table: pa.Table,
        label: str | None,
        y: np.ndarray | None = None,
        first_row: int = 1,
        *,
        as_written: bool = False,
    ) -> pa.Table:
        """Returns the table with ordered items, and the preferred place under `self.label`."""
        assert self.columns is not None
        table, preferred = self.preferred(table, label, y, first_row)
        return pair_columns.arranged(
            table, self.columns, preferred, self.label, as_written=as_written
        )

    def _places(self, column: pa.ChunkedArray, first_row: int) -> np.ndarray:
        """Returns each label's place among the spellings."""
        assert self.spellings is not None
        try:
            return labels.positions(
                column, self.spellings, allow_empty=True, first_row=first_row
            )
        except DataError as error:
            sides = ",".join(map(str, self.spellings[:2]))
            raise DataError(
                f"{error} Labels that mean a tie go after those of the two sides, as in "
                f"--classes {sides},tie."
            ) from None

    def preferred(
        self,
        table: pa.Table,
        label: str | None,
        y: np.ndarray | None = None,
        first_row: int = 1,
    ) -> tuple[pa.Table, np.ndarray]:
        """Returns the table without its labels, and which of `columns` each row prefers."""
        assert self.columns is not None
        if self.spellings is None:
            multiline.check_any_column(table)
            if y is not None or label is not None:
                raise DataError("With --chosen and --rejected, give no label.")
            preferred = np.zeros(len(table), np.int32)
        elif y is not None:
            preferred = encode_labels(y, self.spellings)
            if len(preferred) != len(table):
                raise DataError("Each pair needs one label.")
        else:
            label = labels.find(table, label, self.spellings)
            if files.key(label) in map(files.key, self.columns):
                raise DataError("The label cannot be a side of the pair.")
            labels.check_classes_apart(table, label, self.spellings)
            preferred = self._places(table[label], first_row)
            table = table.drop_columns(label)
        return table, preferred
