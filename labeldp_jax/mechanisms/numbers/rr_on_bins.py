"""RR-on-Bins (Ghazi et al., arXiv 2212.06074), for squared loss."""

import dataclasses
import functools
import math

import numpy as np

from labeldp_jax.mechanisms import tables
from labeldp_jax.mechanisms.numbers.base import TableRandomizer

_SATURATED = 40.0


def _best_starts(grid: np.ndarray, prior: np.ndarray, boost: float) -> list[int]:
    """Returns where each bin begins, for the least squared error, by dynamic programming."""
    centred = grid - prior @ grid
    masses, moments = (np.append(0, np.cumsum(v)) for v in (prior, prior * centred))
    mass, moment = (edges - edges[:, None] for edges in (masses, moments))
    is_bin = np.triu(np.ones(mass.shape, bool), 1)
    gains = np.where(
        is_bin, (boost * moment) ** 2 / (1 + boost * mass.clip(0)), -np.inf
    )
    # totals[end] is the most that so many bins gain on the points before `end`.
    totals = gains[0]
    last_starts, scores = [], []
    for bins in range(2, len(grid) + 1):
        extended = totals[:, None] + gains
        last_starts.append(extended.argmax(0))
        totals = extended.max(0)
        scores.append(totals[-1] / (bins + boost))
    starts = [len(grid)]
    for choices in last_starts[int(np.argmax(scores)) :: -1]:
        starts.append(int(choices[starts[-1]]))
    return [0, *starts[:0:-1]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RROnBins(TableRandomizer):
    """A randomizer of numeric labels: randomized response (RR) on bins of a grid.

    It is from Ghazi et al. (arXiv 2212.06074). Under `prior`, no other randomizer's
    release is nearer to the label in squared error. In return it is biased: its outputs
    lean toward the prior's mean.

    >>> bins = RROnBins(epsilon=0.5, grid=[0, 1, 2], prior=[0.6, 0.25, 0.15])
    >>> bins.bins.tolist(), bins.outputs.round(2).tolist()
    ([0, 1, 1], [0.4, 0.72])
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.weights  # It raises now if the table cannot be drawn exactly.

    @property
    def _boost(self) -> float:
        return math.expm1(min(self.epsilon, _SATURATED))

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        """The prior, with a trace on every point so that each bin has a mean of its own."""
        return (np.array(self.prior) + 1e-9) / (1 + 1e-9 * len(self.grid))

    @functools.cached_property
    def bins(self) -> np.ndarray:
        """The bin of each point of the grid."""
        starts = _best_starts(np.array(self.grid), self._shares, self._boost)
        return np.searchsorted(starts, np.arange(len(self.grid)), "right") - 1

    @functools.cached_property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        count = int(self.bins[-1]) + 1
        law = tables.two_level_weights(self.epsilon, 1, count)
        return tuple(
            law[count - true_bin :] + law[: count - true_bin] for true_bin in self.bins
        )

    @property
    def outputs(self) -> np.ndarray:
        """The values that it may release, one for each bin, in rising order."""
        mass = np.bincount(self.bins, self._shares)
        moment = np.bincount(self.bins, self._shares * self.grid)
        return (moment.sum() + self._boost * moment) / (1 + self._boost * mass)

    @property
    def _estimates(self) -> np.ndarray:
        """Their mean is that of the label's bin, under the prior."""
        mass = np.bincount(self.bins, self._shares)
        means = np.bincount(self.bins, self._shares * self.grid) / mass
        return ((self._boost + len(means)) * means - means.sum()) / self._boost
