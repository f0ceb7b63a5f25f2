"""The `Evidence` of labels that are numbers."""

import numpy as np
from scipy import special

from labeldp_jax.labels.families import Family, Spread
from labeldp_jax.learners.additive.evidence import Slopes

# Laplace noise of scale 1 tells about as much as Gaussian noise of this variance.
_AS_GAUSSIAN = 1.5


class Sums:
    """An unbiased release of the sum of each cell's labels. `spread.rows` are their sizes."""

    width = 1

    def __init__(self, family: Family, released: np.ndarray, spread: Spread) -> None:
        self.sizes = np.broadcast_to(spread.rows, released.shape).astype(int)
        self._family = family
        self._released = released
        self._spread = spread
        self._starts = np.cumsum(self.sizes) - self.sizes

    def _for_rows(self, of_cells: np.ndarray) -> np.ndarray:
        return np.repeat(of_cells.astype(np.float32), self.sizes, -1)

    def __call__(self, outputs: np.ndarray) -> Slopes:
        family, spread = self._family, self._spread
        means = family.mean(outputs)
        slopes = family.slope(means)
        sums = np.add.reduceat(means, self._starts, -1, float)
        variances = spread.dispersion * family.unit_variance(sums, self.sizes)
        variances = variances + spread.noise

        # A cell's rows are alike, so a step moves them together.
        together = np.add.reduceat(slopes, self._starts, -1)
        return Slopes(
            family.loss(sums, self._released, spread)[:, 0],
            slopes * self._for_rows((sums - self._released) / variances),
            slopes * self._for_rows(together / variances),
        )


class LaplaceSums(Sums):
    """`Sums` under squared loss and Laplace noise, by their exact likelihood.

    A cell's true sum is taken as Gaussian. In small cells this has up to twice the
    information of the variance alone.
    """

    def __call__(self, outputs: np.ndarray) -> Slopes:
        means = self._family.mean(outputs)
        gaps = np.add.reduceat(means, self._starts, -1, float) - self._released
        scale = np.sqrt(self._spread.noise / 2)
        deviation = np.sqrt(self._spread.dispersion * self.sizes)
        # The noise was either below 0, or above.
        below, above = (
            special.log_ndtr(side * gaps / deviation - deviation / scale)
            - side * gaps / scale
            for side in (1, -1)
        )
        losses = -np.logaddexp(below, above) - (deviation / scale) ** 2 / 2
        slopes = self._family.slope(means)
        by_sum = np.tanh((below - above) / 2) / scale
        together = np.add.reduceat(slopes, self._starts, -1)
        information = 1 / (deviation**2 + _AS_GAUSSIAN * scale**2)
        return Slopes(
            losses[:, 0],
            slopes * self._for_rows(by_sum),
            slopes * self._for_rows(together * information),
        )
