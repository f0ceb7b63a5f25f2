"""What the metrics of a rare event need: a threshold, finer bins, and average precision."""

import math

import numpy as np

from labeldp_jax.metrics import intervals
from labeldp_jax.metrics.base import Answer
from labeldp_jax.metrics.bins import Bins

_RARE = 0.1
_MAX_BINS = 30


def are_probabilities(scores: np.ndarray) -> bool:
    """Tells whether all scores lie in [0, 1]."""
    return bool(scores.min() >= 0 and scores.max() <= 1)


def usual_threshold(scores: np.ndarray) -> float | None:
    """Returns the score that flags as many rows as the model expects to be positive.

    It is None unless the model takes the event for rare.
    """
    ordered = np.sort(scores)
    if not (are_probabilities(scores) and 0 < ordered.mean() <= _RARE):
        return None
    return float(ordered[-max(round(ordered.sum()), 1)])


def finer(bins: Bins, epsilon: float) -> Bins:
    """Cuts bins of probabilities further, into parts with equally many expected positives.

    Average precision takes the chance of a positive to be linear within a bin. Each bin adds
    noise, so there are more only where many positives make the intervals narrow.
    """
    expected = np.cumsum(bins.counts * bins.scores)
    parts = min(int(math.sqrt(expected[-1] * min(epsilon, 1)) / 3), _MAX_BINS)
    return bins.cut(
        np.searchsorted(expected, expected[-1] * np.arange(1, parts) / parts)
    )


def _from_here_on(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum()[::-1]


def _trials(rows: np.ndarray, yes: np.ndarray) -> float:
    """Returns A (1 - A) over the sampling variance of the average precision A."""
    # A row more of each class, spread over all ranks, stands for the unseen outliers.
    unseen = rows / rows.sum()
    yes, no = yes.clip(0, rows) + unseen, (rows - yes).clip(0, rows) + unseen
    above = np.cumsum(yes + no)
    precisions = yes.cumsum() / above
    average = yes @ precisions / yes.sum()
    # How one more row of each class moves the sum of the positives' precisions.
    of_no = -_from_here_on(yes * precisions / above)
    of_yes = precisions - average + _from_here_on(yes / above) + of_no
    variance = (yes @ of_yes**2 + no @ of_no**2) / yes.sum() ** 2
    return float(average * (1 - average) / variance)


def average_precision(
    rows: np.ndarray, to_positives: np.ndarray, positives: Answer
) -> intervals.Estimate:
    """Estimates the mean, over the positive rows, of the precision at their score.

    Args:
      rows: Those of each thin slice of the scores, from the highest down.
      to_positives: [slices, sums]: maps the answer's sums to the positives of each slice.
    """
    sums, noise, design_effect = positives
    form = to_positives.T @ (to_positives.cumsum(0) / rows.cumsum()[:, None])
    form = (form + form.T) / 2
    # The sum of the precisions is quadratic in the sums, so noise adds to its mean.
    of_noise = form @ noise
    slopes = np.array([2 * form @ sums, to_positives.sum(0)])
    covariance = slopes @ noise @ slopes.T
    return intervals.proportion(
        sums @ form @ sums - np.trace(of_noise),
        slopes[1] @ sums,
        covariance + np.diag([2 * np.trace(of_noise @ of_noise), 0]),
        _trials(rows, to_positives @ sums) / design_effect,
    )
