"""The canary statistics of Malek et al. (2021), for reproducing that paper."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import special

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def guesses_by_threshold(
    trained: np.ndarray, other: np.ndarray, thresholds: Sequence[float] = THRESHOLDS
) -> tuple[list[int], list[int]]:
    """Counts an attacker's guesses about canaries, and the right ones, at each threshold.

    The attacker guesses that the likelier of two labels was the one in training. Pass both
    lists to `epsilon_lower_bound`, with delta 0.

    Args:
      trained: The model's probability of the label with which each canary was trained.
      other: Its probability of one other label, drawn independently of training.
      thresholds: The attacker abstains where both probabilities are lower, and on a tie.
    """
    guessed = [
        (np.maximum(trained, other) >= t) & (trained != other) for t in thresholds
    ]
    guesses = [int(mask.sum()) for mask in guessed]
    correct = [int((mask & (trained > other)).sum()) for mask in guessed]
    return guesses, correct


def _interval(
    trained: np.ndarray, others: np.ndarray, threshold: float
) -> tuple[float, float]:
    guessed = np.maximum(trained[:, None], others) >= threshold
    right, counts = (guessed & (trained[:, None] > others)).sum(1), guessed.sum(1)
    right, counts = right[counts > 0], counts[counts > 0]
    if not (size := len(counts)):
        return 0.0, np.inf
    weights = counts / counts.sum()
    mean = right.sum() / counts.sum()
    variance = weights @ (right / counts - mean) ** 2 / (1 - weights @ weights + 1e-8)
    margin = 1.96 * np.sqrt(variance / size)
    mean = max(mean, 1 - mean)
    low = max(0.5, mean - margin)
    if mean == 1:
        low = min(low, 1 - 3 / size) if size > 50 else 0.5
    return float(special.logit(low)), float(special.logit(min(1, mean + margin)))


def published_interval(trained: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """Estimates epsilon as Malek et al. (2021) do, which is NOT a valid confidence interval.

    It returns a low and a high end, for reproducing that paper. It treats the pairs of one canary
    as independent, counts wrong guesses as evidence, and picks its threshold on the same data. So
    it often finds a leak where there is none.

    Args:
      trained: The model's probability of each canary's label.
      others: [canaries, classes - 2] of the other wrong classes' probabilities.
    """
    warnings.warn(
        "The published estimator is not a valid interval; use epsilon_lower_bound for claims.",
        stacklevel=2,
    )
    best = (0.0, 0.0)
    for threshold in THRESHOLDS:
        low, high = _interval(trained, others, threshold)
        if low > best[0] or (low == best[0] and best[1] < high < np.inf):
            best = (low, high)
    return best
