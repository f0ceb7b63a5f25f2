"""A `Field` says how one column becomes features, and a `Kind` fits and applies it.

A new kind is a class and an entry in `schema.KINDS`. A new attribute of `Field` needs a
default that means what saved models did without it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from labeldp_jax.data.tables import columns, ngrams
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.pretrained.items import Embedder

if TYPE_CHECKING:
    from scipy import sparse

HUGE = 1e37  # A larger number is refused, since float32 ends soon after.


@dataclasses.dataclass(frozen=True)
class Field:
    """How one column becomes features.

    Attributes:
      name: As `files.key` spells it.
      kind: A key of `schema.KINDS`.
      style: The decimal mark or the date order that training saw.
      fill: What stands for a missing number, date or time: the median.
      flags_missing: Whether a further feature says that it was missing.
      categories: The values that have a feature each. Any other has none.
      rules: The edition of the rules by which its cells are read.
      unit: What may stand beside a number.
      centre: What is taken from a number before it is rounded to float32.
      ignores_zeros: Whether 2134 is the category 02134.
      arrays: What is too large for JSON: the hashes of ids, or of a text's n-grams. A field
        that has any also gives sparse features.
      in_percent: Whether training's numbers had a percent sign.
      has_zones: Whether training's times had a zone; None if it saw no time of day.
      dimensions: The width of an embedding, or the length of each list of numbers.
      is_embedding: Whether the numbers of a list share one scale.
      embedder: What makes the embedding. It is saved apart.
      vectors: The embeddings of the column that is being read; see `for_column`.
    """

    name: str
    kind: str
    style: str | None = None
    fill: float = 0.0
    flags_missing: bool = False
    categories: Sequence[str] = ()
    rules: int = columns.FIRST_RULES
    unit: str | None = None
    centre: float = 0.0
    ignores_zeros: bool = False
    in_percent: bool = False
    has_zones: bool | None = None
    arrays: Mapping[str, np.ndarray] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    dimensions: int = 0
    is_embedding: bool = False
    embedder: Embedder | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    vectors: np.ndarray | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        checks = {
            "name": isinstance(self.name, str),
            "style": self.style in (None, *columns.STYLES.get(self.kind, ())),
            "fill": math.isfinite(self.fill),
            "flags_missing": isinstance(self.flags_missing, bool),
            "categories": isinstance(self.categories, list | tuple)
            and all(isinstance(name, str) for name in self.categories),
            "rules": self.rules in range(columns.FIRST_RULES, columns.RULES + 1),
            "unit": isinstance(self.unit, str | None),
            "centre": math.isfinite(self.centre),
            "ignores_zeros": isinstance(self.ignores_zeros, bool),
            "in_percent": isinstance(self.in_percent, bool),
            "has_zones": isinstance(self.has_zones, bool | None),
            "dimensions": isinstance(self.dimensions, int),
            "is_embedding": isinstance(self.is_embedding, bool),
            "encoder": self.kind != "embedding" or self.embedder is not None,
        }
        if wrong := [name for name, is_right in checks.items() if not is_right]:
            raise ValueError(f"the column {self.name!r} has no valid {wrong[0]}")

    def plain_feature(
        self, cell: object, places: Mapping[str, int]
    ) -> tuple[int, float] | None:
        """Returns the place and value of a cell's one feature, if it needs no parsing.

        Args:
          places: That of each of the `categories`.
        """
        if (
            self.kind == "number"
            and isinstance(cell, int | float)
            and not self.in_percent
        ):
            return (0, cell - self.centre) if abs(cell) <= HUGE else None
        if self.kind == "category" and isinstance(cell, str) and not self.arrays:
            place = places.get(cell.strip().lower()) if cell.isascii() else None
            return None if place is None else (place, 1.0)
        return None

    def for_column(self, column: Column) -> Field:
        """Returns the field with the embeddings of a whole column, to be written in parts.

        Encoding part by part would show the rows' order to the encoder and its cache.
        """
        if self.embedder is None or self.kind != "embedding":
            return self
        return dataclasses.replace(self, vectors=self.embedder.vectors(column.texts()))

    def for_new_rows(self) -> Field:
        """Returns the field with each id counted once more, as a training row counts itself."""
        if not self.arrays or "counts" not in self.arrays:
            return self
        arrays = {**self.arrays, "counts": self.arrays["counts"] + 1}
        return dataclasses.replace(self, arrays=arrays)


class Fitted(NamedTuple):
    """What training made of a column. None of it depends on the order of the rows.

    Attributes:
      field: None if the column gives no feature.
      reading: How it was read, in a few words.
      concerns: What was lost, each with a count and a remedy.
      varies: Whether the features tell any two rows apart.
    """

    field: Field | None
    reading: str
    concerns: Sequence[str] = ()
    varies: bool = False


class Kind(Protocol):
    """The encoder of one kind of column, such as numbers or categories."""

    lost: str
    """Ends the warning about the unusable cells that `write` counts, with the remedy."""

    def fit(self, name: str, column: Column, usual: str | None) -> Fitted:
        """Returns how the column is read. `usual` is the style of the table's other columns."""

    def width(self, field: Field) -> int:
        """Returns the number of dense features."""

    def write(self, field: Field, column: Column, out: np.ndarray) -> int:
        """Fills `out`, which is [rows, width] of zeros. Returns the number of unusable cells."""


class SparseKind(Kind, Protocol):
    """A kind of column that can also give sparse features."""

    def sparse_width(self, arrays: ngrams.Arrays) -> int:
        """Returns the number of sparse features."""

    def summary_width(self, field: Field) -> int:
        """Returns how many of the first dense features only summarise the sparse ones."""

    def sparse_x(self, field: Field, column: Column) -> sparse.csr_array:
        """Returns float32[rows, sparse features]."""


def share(count: int, column: str, rows: int) -> str:
    """Returns words such as "3 of the 40 cells (7.5%) in the column 'age'"."""
    percent = np.format_float_positional(100 * count / rows, 3, False, False, "-")
    return f"{count:,} of the {rows:,} cells ({percent}%) in the column {column!r}"
