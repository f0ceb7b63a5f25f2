"""The `Evidence` of labels that are numbers."""

import numpy as np

from labeldp_jax.labels.families import Family, Spread
from labeldp_jax.learners.additive.evidence import Slopes


class Sums:
    """An unbiased release of the sum of each cell's labels. `spread.rows` are their sizes."""

    width = 1

    def __init__(self, family: Family, released: np.ndarray, spread: Spread) -> None:
        self.sizes = np.broadcast_to(spread.rows, released.shape).astype(int)
        self._family = family
        self._released = released
        self._spread = spread
        self._starts = np.cumsum(self.sizes) - self.sizes

    def __call__(self, outputs: np.ndarray) -> Slopes:
        family, spread = self._family, self._spread
        means = family.mean(outputs)
        slopes = family.slope(means)
        sums = np.add.reduceat(means, self._starts, -1, float)
        variances = spread.dispersion * family.unit_variance(sums, self.sizes)
        variances = variances + spread.noise

        def by_output(of_cells: np.ndarray) -> np.ndarray:
            return slopes * np.repeat(of_cells.astype(np.float32), self.sizes, -1)

        # A cell's rows are alike, so a step moves them together.
        together = np.add.reduceat(slopes, self._starts, -1)
        return Slopes(
            family.loss(sums, self._released, spread)[:, 0],
            by_output((sums - self._released) / variances),
            by_output(together / variances),
        )
