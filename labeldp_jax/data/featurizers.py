"""Input featurizers, the first of a chain: from a table, images or an array to checked rows."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from labeldp_jax import array_ops, data, errors
from labeldp_jax._exports import Deferred
from labeldp_jax.data.images import MAX_SIDE, Images
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.columns import RULES, Column
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.pretrained.items import Embedder

if TYPE_CHECKING:
    from scipy import sparse
else:
    sparse = Deferred("scipy.sparse")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The fitted encoder of a model's inputs, which reads them by a `schema` or to a `shape`.

    Attributes:
      embedder: What turns images or an array into vectors. A table's is in its schema.
      is_paired: Whether each row of an array holds two items to embed.
    """

    schema: Schema | None = None
    shape: tuple[int, ...] | None = None
    embedder: Embedder | None = None
    is_paired: bool = False

    def __call__(self, x: object, *, encoding: str | None = None) -> np.ndarray:
        """Returns [rows, ...] for any source of `data.read`, with its empty rows kept."""
        dataset = data.read(x, encoding=encoding, keep_empty_rows=True)
        return self.rows(dataset.split().x)

    def rows(
        self, x: Any, name: str = "features", *, row_by_row: bool = False
    ) -> np.ndarray:
        """Returns a `Split`'s features as a checked array [rows, ...]. Messages call it `name`."""
        if self.embedder is not None:
            x = self._embedded(self.embedder, x, name)
        elif isinstance(x, Images):
            x = x.pixels(self.shape or x.shape())
        elif isinstance(x, pa.Table) and self.schema is not None:
            x = self.schema.features(x, row_by_row=row_by_row, name=name)
        elif isinstance(x, pa.Table):  # For a model of arrays, the columns in order.
            notations = (files.notation(x.schema, name) for name in x.column_names)
            columns = map(Column, x.column_names, x.columns, notations)
            x = np.column_stack([column.read("number", ".") for column in columns])
        return array_ops.check_features(x, shape=self.shape, name=name)

    def _embedded(self, embedder: Embedder, x: Any, name: str) -> np.ndarray:
        """Returns float32[rows, width] for images or an array; for pairs, [rows, 2, width]."""
        if isinstance(x, Images):
            return embedder.vectors(x.paths)
        if isinstance(x, pa.Table):
            raise errors.DataError(f"The {name} are a table, and training's were not.")
        checked = array_ops.check_features(x, name=name)
        # The check makes all integers floats if one is huge, so they stay as they came.
        is_whole = np.asarray(x).dtype.kind in "iu"
        x = np.asarray(x).reshape(checked.shape) if is_whole else checked
        if not self.is_paired:
            return embedder.vectors(x)
        items = np.asarray(x).reshape(-1, *x.shape[2:])
        return embedder.vectors(items).reshape(*x.shape[:2], -1)

    def sparse_x(self, x: object) -> sparse.csr_array | None:
        """Returns float32[rows, sparse features], or None without a table's ids or text."""
        if self.schema is None or not isinstance(x, pa.Table):
            return None
        return self.schema.sparse_x(x)

    def fingerprints(self, table: object, x: np.ndarray) -> np.ndarray | None:
        """Returns uint64[rows, hashes] that tell a table's rows apart, or None if `x` does."""
        if self.schema is None or not isinstance(table, pa.Table):
            return None
        return self.schema.fingerprints(table, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """A `Featurizer` for tables, which detects each column's kind and encodes it as numbers.

    Attributes:
      ignore: The columns that are not features. **Name the label here.**
      categorical: Columns to read as categories, whatever they look like.
      text: Columns to read as free text, likewise.
      rules: The version of the rules for parsing cells; labeldp_jax 0.1 used 1.
      embedder: A `Pretrained` encoder for the columns of text, in place of their n-grams.
    """

    ignore: Sequence[str]
    categorical: Sequence[str] = ()
    text: Sequence[str] = ()
    rules: int = RULES
    embedder: Embedder | None = None
    reads_data: ClassVar[bool] = True

    def fit(self, x: object) -> Layout:
        """Returns the encoder for a table or its file, and warns of what it cannot use."""
        table = data.read(x).train.x
        if not isinstance(table, pa.Table):
            raise errors.DataError(
                "The data are a table, so the public rows must be one too."
            )
        schema = Schema.fit(
            table,
            ignore=self.ignore,
            categorical=self.categorical,
            text=self.text,
            rules=self.rules,
            embedder=self.embedder,
        )
        for concern in schema.concerns:
            warnings.warn(concern, errors.DataWarning, stacklevel=2)
        return Layout(schema)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pixels:
    """A `Featurizer` for folders of images, which scales all images to one shape.

    Attributes:
      side: By default, the images' own size if all share a small one, and else 32.
      reads_data: Whether to look at the images. If not, all are taken to have colours.
    """

    side: int | None = None
    reads_data: bool = True

    def fit(self, x: object) -> Layout:
        """Returns the encoder for a folder of images."""
        if not self.reads_data:
            side = errors.integer("image_size", self.side or 32, 8, MAX_SIDE)
            return Layout(shape=(side, side, 3))
        images = data.read(x).train.x
        if not isinstance(images, Images):
            raise errors.DataError("Pixels takes a folder of images.")
        return Layout(shape=images.shape(self.side))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embeddings:
    """A `Featurizer` of images or arrays, by a fixed encoder.

    Attributes:
      reads_data: Whether to look at a folder's images, and warn of those left out.
    """

    embedder: Embedder
    is_paired: bool
    reads_data: bool

    def fit(self, x: object) -> Layout:
        """Returns the encoder, which has learnt nothing."""
        if self.reads_data and isinstance(x, Images):
            x.warn()
        return Layout(embedder=self.embedder, is_paired=self.is_paired)


class Arrays:
    """A `Featurizer` that leaves arrays as they are."""

    reads_data = False

    def fit(self, x: object) -> Layout:
        """Returns an encoder that only checks its rows."""
        return Layout()
