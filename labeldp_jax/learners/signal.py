"""Tests whether the noisy labels depend on the features at all, from all rows at once."""

from typing import NamedTuple

import numpy as np

NO_SIGNAL = "the release shows no signal beyond noise, so the model predicts nearly the base rate"

_SIGNIFICANT = 2.0  # Standard deviations.


class Signal(NamedTuple):
    """Whether the test found a dependence, and about how far it spreads a row's logit."""

    is_found: bool
    scale: float


def measure(x: np.ndarray, slopes: np.ndarray) -> Signal:
    """Returns the score test of a Gaussian prior on a linear head (Goeman et al., 2006).

    Args:
      x: [rows, columns] of centred and uncorrelated features.
      slopes: [rows, classes]: the loss's gradient at the best constant logits.
    """
    rows, classes = slopes.shape
    free = max(classes - 1, 1)  # Logits are only fixed up to their sum.
    variances = np.square(x).mean(0, dtype=float)
    information = np.square(slopes).mean(0, dtype=float).sum() + 1e-30
    scores = np.square(x.T @ slopes, dtype=float).sum(1) / (rows * information)
    excess = (scores - variances).sum()
    power = np.square(variances).sum() + 1e-30
    deviation = np.sqrt(2 * power / free)
    prior_variance = max(excess, 0) * free / (rows * information * power)
    return Signal(
        bool(excess > _SIGNIFICANT * deviation),
        float(np.sqrt(prior_variance * variances.sum())),
    )
