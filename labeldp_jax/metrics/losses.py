"""Bounded losses, and estimates of their mean."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from labeldp_jax.metrics import intervals
from labeldp_jax.metrics.base import Answer, Question, Value

MIN_CHANCE = 1e-6
"""Log loss takes a smaller probability for this one, so that one row's loss is bounded."""

_SHARE_OF_SQUARES = 0.15
# Of the bound. The variance allows for one such row, as a sample may lack its rare large losses.
_UNSEEN_LOSS = 0.5


class Mean(NamedTuple):
    """An estimated mean, with the variances that sampling and noise give it."""

    value: float
    sampling: float
    noise: float

    def estimate(self, bound: float, scale: float) -> intervals.Estimate:
        """Returns it with an interval from 0 to `bound`, `intervals.censored` at `scale`."""
        found = intervals.around(self.value, self.sampling + self.noise, 0, bound)
        is_clipped = not 0 < self.value < bound
        return intervals.censored(found, self.noise, scale, is_clipped=is_clipped)


class Loss(NamedTuple):
    """A loss `of` each row's label, from 0 to `bound`, whose questions go by `name`."""

    name: str
    of: Value
    bound: float

    @classmethod
    def log_loss(cls, name: str, probabilities: np.ndarray) -> "Loss":
        """Returns the log loss of [rows, classes] of probabilities."""
        losses = -np.log(probabilities.clip(MIN_CHANCE, 1))
        return cls(
            name, lambda labels: np.take_along_axis(losses, labels, 1), losses.max()
        )

    def scaled(self, labels: np.ndarray) -> np.ndarray:
        """Returns the loss of [rows, k] of labels, as a share of its bound."""
        return self.of(labels) / self.bound

    def questions(self, weights: sparse.csr_array, share: float) -> dict[str, Question]:
        """Returns questions for the sum of the loss, and for that of its squares."""
        return {
            self.name: Question(self.scaled, weights, share * (1 - _SHARE_OF_SQUARES)),
            f"{self.name} squared": Question(
                lambda labels: np.square(self.scaled(labels)),
                weights,
                share * _SHARE_OF_SQUARES,
            ),
        }

    def mean(self, answers: Mapping[str, Answer], rows: int) -> Mean:
        """Estimates the mean loss over `rows` rows."""
        first = answers[self.name]
        total = float(np.clip(first.sums[0], 0, rows))
        # The sum of squares is often lost in its noise, but it must lie between these.
        low, high = total**2 / rows, total
        squares = answers[f"{self.name} squared"].toward(math.sqrt(low * high), 1)
        sampling = float(np.clip(squares, low, high)) - low + _UNSEEN_LOSS**2
        unit = self.bound / rows
        noise = max(float(first.noise[0, 0]), 0)
        sampling *= first.design_effect
        return Mean(total * unit, sampling * unit**2, noise * unit**2)
