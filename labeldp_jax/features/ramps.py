"""Places ramps, the piecewise linear features of a column, between its quantiles."""

from collections.abc import Iterable

import numpy as np

from labeldp_jax.predictors.models import Ramps


def between_quantiles(rows: np.ndarray, columns: Iterable[int], pieces: int) -> Ramps:
    """Returns up to 2 x `pieces` ramps for each of these columns of float32[rows, columns]."""
    levels = np.linspace(0, 1, pieces + 1)
    parts = []
    for column in columns:
        values = rows[:, column]
        quantiles = np.quantile(values, levels, method="nearest")
        # These reach the tail of a column of mostly zeros.
        of_distinct = np.quantile(np.unique(values), levels, method="nearest")
        knots = np.union1d(quantiles, of_distinct)
        widths = np.diff(knots).clip(1e-30)
        parts.append(Ramps(np.full(len(widths), column, np.int32), knots[:-1], widths))
    return Ramps.joined(*parts)
