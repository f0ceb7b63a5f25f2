"""Weights and exposures: a public number for each row, which is not a feature."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax.data.tables import cells, files, giveaways, labels
from labeldp_jax.errors import DataError
from labeldp_jax.labels.families import Array
from labeldp_jax.refusals import Allowed

PerRow = str | ArrayLike
"""The name of a table's column, or a number for each row."""

_MIN_EXPOSURE = 1e-9  # Relative to the unit. The logarithm of 0 is no number.


def read(x: object, given: PerRow, name: str, rows: int) -> np.ndarray:
    """Returns float64[rows] of the finite numbers, from 0 up, that the argument `name` gives."""
    if isinstance(given, str):
        if not isinstance(x, pa.Table):
            raise DataError(
                f"Only a table has a column {given!r}. Give {name} as an array."
            )
        spelling = files.find(x.column_names, given)
        column, notation = x[spelling], files.notation(x.schema, spelling)
    elif np.shape(given := np.asarray(given)) == (rows,):
        column, notation = files.read({name: given})[0], cells.Notation()
    else:
        raise DataError(
            f"{name} must be the name of a column, or hold a number for each of {rows:,} rows."
        )
    values = labels.numbers(column, notation, allow_empty=True, name=name)
    if (is_wrong := ~(np.isfinite(values) & (values >= 0))).any():
        raise DataError(
            f"The {name} in row {is_wrong.argmax() + 1} is empty, infinite or below 0. Correct it."
        )
    return values


def check(
    values: np.ndarray,
    name: str,
    y: np.ndarray | None,
    allowed: Allowed,
    groups: np.ndarray | None = None,
) -> None:
    """Raises if the values are all 0, or give the true labels `y` away, as class weights do."""
    if not values.any():
        raise DataError(f"Every {name} is zero. At least one must be above 0.")
    if y is not None:
        # A model can hold them as they are, as a tree does in a leaf of one row.
        table = pa.table({name: values})
        giveaways.check(table, y, allowed, remedy="", groups=groups, is_published=True)


def mean(values: np.ndarray) -> float:
    """Returns their mean, with nothing of their order in its last digits."""
    scale = values.max()
    return float(scale * np.sort(values / scale).mean())


class Exposure(NamedTuple):
    """How a model takes exposures, which multiply its predictions.

    Attributes:
      column: The name of their column in training, if they had one.
      unit: The exposure for which the model's own output stands.
    """

    column: str | None
    unit: float

    def of(self, x: object, given: PerRow | None, rows: int) -> np.ndarray:
        """Returns the exposures that are `given`, or else those in the table `x`."""
        if given is None and not (self.column and isinstance(x, pa.Table)):
            raise DataError(
                "This model multiplies its predictions by an exposure. Give one for each row."
            )
        return read(x, self.column or "" if given is None else given, "exposure", rows)

    def offsets(self, exposures: Array) -> Array:
        """Returns what the exposures add to the outputs, under a log link."""
        return exposures.__array_namespace__().log(
            (exposures / self.unit).clip(_MIN_EXPOSURE)
        )
