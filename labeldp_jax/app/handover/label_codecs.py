"""Codecs between a mechanism's release and the columns of the table that is handed over.

A release is int[rows] of classes, [rows, classes] of bits or bytes, or float[rows] of numbers
in units of their range. No type or spelling of a column depends on a label.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import errors, mechanisms
from labeldp_jax.data.label_readers import NumberReader
from labeldp_jax.data.tables import cells, files, labels, writing
from labeldp_jax.data.tables.columns import Column

_DIGITS = 6  # Past the first of the range's width.
_MAX_ROUNDING = 0.1  # Of a step between released values: what another tool may add.
_NUMBER_BINS = 64


class Codec(Protocol):
    """Writes and reads the columns of one kind of release."""

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        """Returns the columns, with empty cells in the rows without a label."""

    def decode(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Returns the release of the rows that have one, and bool[rows] of which they are."""

    def integers(self, release: np.ndarray) -> np.ndarray:
        """Returns the release as whole numbers, in its own shape."""

    def totals(self, release: np.ndarray) -> np.ndarray:
        """Returns int[bins] of sums over the rows, which no filter of rows can raise."""


def _find(table: pa.Table, wanted: str) -> pa.ChunkedArray:
    """Returns a column, whose name may have gained an apostrophe against spreadsheets."""
    names = table.column_names
    by_key = {files.key(name.removeprefix("'")): name for name in names}
    by_key |= {files.key(name): name for name in names}
    return table[by_key.get(files.key(wanted)) or files.find(names, wanted)]


@dataclasses.dataclass(frozen=True)
class ClassCodec:
    """One column of classes, from randomized response."""

    column: str
    classes: Sequence[str | float]

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        classes = [*map(writing.inert, self.classes)] if as_text else self.classes
        spellings = pa.array(np.array(classes))
        return [spellings.take(pa.array(release, mask=~has_label))]

    def decode(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        column = _find(table, self.column)
        if cells.is_text(column):
            column = self._without_apostrophes(column)
        release = labels.positions(column, self.classes, allow_empty=True)
        has_label = release != labels.UNLABELLED
        return release[has_label], has_label

    def integers(self, release: np.ndarray) -> np.ndarray:
        return release

    def totals(self, release: np.ndarray) -> np.ndarray:
        return np.bincount(release, minlength=len(self.classes))

    def _without_apostrophes(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Undoes `writing.inert`, except in a class that has an apostrophe of its own."""
        quoted = [str(value) for value in self.classes if str(value).startswith("'")]
        is_class = pc.is_in(text, pa.array(quoted, text.type))
        return pc.if_else(is_class, text, pc.replace_substring_regex(text, "^'", ""))


@dataclasses.dataclass(frozen=True)
class VectorCodec:
    """A column for each class: bits from subset selection, or bytes from Laplace noise.

    Attributes:
      subset_size: How many bits of a row are set; None for bytes.
    """

    columns: Sequence[str]
    subset_size: int | None

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        return [
            pa.array(column.astype(np.uint8), mask=~has_label) for column in release.T
        ]

    def decode(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        columns = [Column(name, _find(table, name)) for name in self.columns]
        values = np.column_stack([column.read("number", ".") for column in columns])
        has_label = ~np.isnan(values).all(1)
        is_subset = self.subset_size is not None
        is_valid = np.isin(values, np.arange(2 if is_subset else 256)).all(1)
        if is_subset:
            is_valid &= values.sum(1) == self.subset_size
        if (is_wrong := has_label & ~is_valid).any():
            raise errors.DataError(
                f"Row {is_wrong.argmax() + 1} does not hold a release of "
                f"{'subset' if is_subset else 'laplace'}. "
                f"Leave the columns {self.columns[0]}, ... as they were handed over."
            )
        return values[has_label].astype(bool if is_subset else np.uint8), has_label

    def integers(self, release: np.ndarray) -> np.ndarray:
        return release

    def totals(self, release: np.ndarray) -> np.ndarray:
        return release.sum(0, dtype=np.int64)


@dataclasses.dataclass(frozen=True)
class NumberCodec:
    """One column of numbers, which lie on the evenly spaced values of their randomizer.

    Attributes:
      mechanism: The randomizer's name, for messages.
    """

    column: str
    space: NumberReader
    mechanism: str
    randomizer: mechanisms.OptimalUnbiased | mechanisms.GridLaplace

    def encode(
        self, release: np.ndarray, has_label: np.ndarray, *, as_text: bool
    ) -> list[pa.Array]:
        digits = _DIGITS - math.floor(math.log10(self.space.span))
        # Adding 0.0 drops the sign of a zero.
        values = self.space.unscaled(self._on_lattice(release)).round(digits) + 0.0
        return [pa.array(values, mask=~has_label)]

    def decode(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        column = _find(table, self.column)
        # They are written with a point and no separators, so a comma is another tool's point.
        if cells.is_text(column):
            column = pc.replace_substring_regex(
                column, r"^(\s*-?\d+),(\d+\s*)$", r"\1.\2"
            )
        values = labels.numbers(column, cells.Notation(), allow_empty=True)
        has_label = ~np.isnan(values)
        release = self.space.scaled(values[has_label]).clip(-1e12, 1e12)
        exact = self._on_lattice(release)
        is_off = np.abs(release - exact) > _MAX_ROUNDING * self.randomizer.lattice.step
        if is_off.any():
            row = np.flatnonzero(has_label)[is_off.argmax()] + 1
            raise errors.DataError(
                f"Row {row} does not hold a release of {self.mechanism}. Leave the column "
                f"{self.column!r} as it was handed over, neither clipped nor rounded; true "
                "labels need --epsilon and no manifest."
            )
        return exact.astype(np.float32), has_label

    def integers(self, release: np.ndarray) -> np.ndarray:
        """Returns int64[rows] of places among the values that may be released."""
        origin, step = self.randomizer.lattice
        return np.rint((release.astype(float) - origin) / step).astype(np.int64)

    def totals(self, release: np.ndarray) -> np.ndarray:
        """Counts the places by their remainders, since Laplace noise has unboundedly many."""
        bins = self.integers(release) % _NUMBER_BINS
        return np.bincount(bins, minlength=_NUMBER_BINS)

    def _on_lattice(self, release: np.ndarray) -> np.ndarray:
        """Returns float64[rows] of the nearest values that may be released."""
        origin, step = self.randomizer.lattice
        return origin + step * self.integers(release)
