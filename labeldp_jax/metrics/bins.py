"""Bins of rows by a public score. Nothing here depends on the order of the rows."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse

_TAILS = (0.5, 0.25, 0.1, 0.01)
_MIN_TAIL = 100  # In rows, at epsilon 1. Each further bin adds noise to every total.


def tail_cuts(scores: np.ndarray, epsilon: float) -> list[float]:
    """Returns quantiles that crowd toward the end of [0, 1] where scores are rare."""
    rows = len(scores) * min(epsilon, 1)
    tails = [tail for tail in _TAILS if tail * rows >= _MIN_TAIL]
    is_high = 2 * np.count_nonzero((scores > 0.5) & (scores <= 1)) > len(scores)
    return tails if is_high else [1 - tail for tail in tails]


def in_one(rows: int) -> sparse.csr_array:
    """Returns the weights of a plain sum over the rows, [rows, 1]."""
    return _weights(np.ones((rows, 1)), np.zeros((rows, 1), np.int32), 1)


def _weights(weights: np.ndarray, places: np.ndarray, sums: int) -> sparse.csr_array:
    starts = np.arange(0, weights.size + 1, weights.shape[1])
    parts = (weights.ravel(), places.ravel(), starts)
    return sparse.csr_array(parts, shape=(len(weights), sums))


@dataclasses.dataclass(frozen=True, eq=False)
class Bins:
    """Bins in the order of their scores. Rows with equal scores share one.

    Attributes:
      scores: The distinct scores, in order.
      counts: The rows that have each.
      of_rows: Each row's place in `scores`.
      starts: The place at which each bin begins.
    """

    scores: np.ndarray
    counts: np.ndarray
    of_rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def at(cls, scores: np.ndarray, quantiles: Sequence[float]) -> "Bins":
        """Returns the bins that are cut at these quantiles of the rows' scores."""
        distinct, of_rows, counts = np.unique(
            scores, return_inverse=True, return_counts=True
        )
        whole = cls(distinct + 0.0, counts, of_rows, np.zeros(1, int))
        return whole.cut(np.searchsorted(whole.ranks, quantiles))

    def cut(self, places: np.ndarray) -> "Bins":
        """Returns the bins with further ones, which begin at these places in `scores`."""
        starts = np.union1d(self.starts, places[places < len(self.scores)])
        return dataclasses.replace(self, starts=starts)

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """The share of rows below each score, counting half of those that tie with it."""
        return (self.counts.cumsum() - self.counts / 2) / len(self.of_rows)

    @property
    def sizes(self) -> np.ndarray:
        """The rows of each bin."""
        return np.add.reduceat(self.counts, self.starts)

    @property
    def means(self) -> np.ndarray:
        """The mean score of each bin."""
        return np.add.reduceat(self.counts * self.scores, self.starts) / self.sizes

    @functools.cached_property
    def of_scores(self) -> np.ndarray:
        """The bin of each score."""
        lengths = np.diff(self.starts, append=len(self.scores))
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    @property
    def ends(self) -> np.ndarray:
        """The lowest and the highest rank in each bin, [bins, 2]."""
        lasts = np.append(self.starts[1:], len(self.scores)) - 1
        return self.ranks[np.column_stack([self.starts, lasts])]

    @functools.cached_property
    def along(self) -> np.ndarray:
        """Where each score's rank lies between the `ends` of its bin, from 0 to 1."""
        low, high = self.ends.T
        widths = np.where(high > low, high - low, 1)
        return (self.ranks - low[self.of_scores]) / widths[self.of_scores]

    def flat_weights(self) -> sparse.csr_array:
        """Returns the weights that count each row in its bin, [rows, bins]."""
        places = self.of_scores[self.of_rows, None]
        return _weights(np.ones(places.shape), places, len(self.starts))

    def sloped_weights(self) -> sparse.csr_array:
        """Returns the weights that split each row between its bin's `ends`, [rows, 2 bins].

        A bin's two sums then give both its count and the sum of its ranks, and a row still
        weighs 1 in all.
        """
        along = self.along[self.of_rows]
        places = 2 * self.of_scores[self.of_rows, None] + np.arange(2, dtype=np.int32)
        weights = np.column_stack([1 - along, along])
        return _weights(weights, places, 2 * len(self.starts))
