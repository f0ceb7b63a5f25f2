"""Confidence intervals at 95%, which cover both the noise and the sampling of the rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.96


class Estimate(NamedTuple):
    """A figure, with its 95% interval. None stands for what the data leave unbounded."""

    value: float | None
    low: float | None
    high: float | None


def _fieller(part: float, whole: float, covariance: np.ndarray) -> tuple[float, float]:
    """Returns Fieller's interval: each r with part - r whole within Z deviations of 0."""
    square = whole**2 - Z**2 * covariance[1, 1]
    if whole <= 0 or square <= 0:
        return -math.inf, math.inf
    linear = part * whole - Z**2 * covariance[0, 1]
    constant = part**2 - Z**2 * covariance[0, 0]
    margin = math.sqrt(max(linear**2 - square * constant, 0))
    return float((linear - margin) / square), float((linear + margin) / square)


def ratio(part: float, whole: float, covariance: np.ndarray) -> Estimate:
    """Estimates a ratio of two positive sums, whose errors have this covariance."""
    part = max(part, 0)
    low, high = _fieller(part, whole, covariance)
    value = float(part / whole) if whole > 0 else None
    return Estimate(value, max(low, 0.0), high if high < math.inf else None)


def proportion(
    part: float, whole: float, noise: np.ndarray, trials: float | None = None
) -> Estimate:
    """Estimates a share. Without noise, this is Wilson's interval.

    Args:
      noise: [2, 2]: the covariance of the noise on `part` and `whole`.
      trials: Sampling gives a share p the variance p (1 - p) / trials. By default, `whole`.
    """
    if whole <= 0:
        return Estimate(0.5, 0.0, 1.0)
    part = min(max(part, 0), whole)
    scale = whole**2 / (whole if trials is None else trials)
    covariance = noise + scale * np.array([[0, -0.5], [-0.5, -1]])
    value = float(part / whole)
    if whole**2 <= Z**2 * noise[1, 1]:
        return Estimate(value, 0.0, 1.0)
    low, high = _fieller(part, whole, covariance)
    return Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def share_of_rows(count: float, rows: float, noise: float) -> Estimate:
    """Estimates a share of a public number of rows, from a count with this noise variance."""
    return proportion(count, rows, np.diag([max(noise, 0), 0]))


def around(value: float, variance: float, low: float, high: float) -> Estimate:
    """Returns the normal interval, within the values that are possible."""
    value = min(max(value, low), high)
    margin = Z * math.sqrt(max(variance, 0))
    figures = np.clip(value + np.array([0, -margin, margin]), low, high)
    return Estimate(*figures.tolist())


def spanning(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the first estimate's value, with an interval that holds all the intervals."""
    lows = [estimate.low for estimate in estimates if estimate.low is not None]
    highs = [estimate.high for estimate in estimates if estimate.high is not None]
    low = min(lows) if len(lows) == len(estimates) else None
    high = max(highs) if len(highs) == len(estimates) else None
    return Estimate(estimates[0].value, low, high)
