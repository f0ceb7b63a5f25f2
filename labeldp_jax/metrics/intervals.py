"""Confidence intervals at 95%, which cover both the noise and the sampling of the rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Z = 1.96

# In deviations. A ratio whose divisor is nearer to 0 is only found where noise has raised it.
_CLEAR_OF_NOISE = 3.0
# The noise's margin, as a share of a measure's scale, up to which a figure counts as exact.
_NEGLIGIBLE = 0.1


class Estimate(NamedTuple):
    """A figure, with its 95% interval. None stands for what the data leave unknown."""

    value: float | None
    low: float | None
    high: float | None


UNKNOWN = Estimate(None, None, None)


def _margin(variance: float) -> float:
    return Z * math.sqrt(max(variance, 0))


def censored(
    estimate: Estimate, noise: float, scale: float, *, is_clipped: bool
) -> Estimate:
    """Returns what is left of an estimate under noise of this variance.

    The value goes if the noise spans the `scale`, or has pushed it out of the possible range.
    The interval goes too if the noise spans twice that.

    Args:
      scale: About how far a perfect model's figure lies from a constant's.
    """
    margin = _margin(noise)
    if margin > scale:
        return UNKNOWN
    if margin > scale / 2 or (is_clipped and margin > _NEGLIGIBLE * scale / 2):
        return estimate._replace(value=None)
    return estimate


def if_precise(value: float, noise: float, scale: float) -> float | None:
    """Returns a figure that is shown without an interval, if its noise is negligible."""
    return float(value) if _margin(noise) <= _NEGLIGIBLE * scale else None


def is_lost(total: float, noise: float) -> bool:
    """Tells whether a sum is too near 0 to divide by, under noise of this variance."""
    return bool(total <= _CLEAR_OF_NOISE * math.sqrt(max(noise, 0)))


def _fieller(part: float, whole: float, covariance: np.ndarray) -> tuple[float, float]:
    """Returns Fieller's interval: each r with part - r whole within Z deviations of 0."""
    square = whole**2 - Z**2 * covariance[1, 1]
    if square <= 0:
        return -math.inf, math.inf
    linear = part * whole - Z**2 * covariance[0, 1]
    constant = part**2 - Z**2 * covariance[0, 0]
    margin = math.sqrt(max(linear**2 - square * constant, 0))
    return float((linear - margin) / square), float((linear + margin) / square)


def ratio(part: float, whole: float, covariance: np.ndarray) -> Estimate:
    """Estimates a ratio of two positive sums, whose errors have this covariance."""
    if whole <= 0:
        return UNKNOWN
    part = max(part, 0)
    low, high = _fieller(part, whole, covariance)
    return Estimate(
        float(part / whole), max(low, 0.0), high if high < math.inf else None
    )


def proportion(part: float, whole: float, noise: np.ndarray, trials: float) -> Estimate:
    """Estimates a share. Without noise, this is Wilson's interval.

    Args:
      noise: [2, 2]: the covariance of the noise on `part` and `whole`.
      trials: Sampling gives a share p the variance p (1 - p) / trials.
    """
    if is_lost(whole, noise[1, 1]):
        return UNKNOWN
    value = float(np.clip(part / whole, 0, 1))
    covariance = noise + whole**2 / trials * np.array([[0, -0.5], [-0.5, -1]])
    low, high = _fieller(value * whole, whole, covariance)
    estimate = Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))
    slopes = np.array([1, -value]) / whole
    return censored(
        estimate, slopes @ noise @ slopes, 0.5, is_clipped=not 0 <= part <= whole
    )


def share_of_rows(
    count: float, rows: float, noise: float, design_effect: float = 1.0
) -> Estimate:
    """Estimates a share of a public number of rows, from a count with this noise variance."""
    return proportion(count, rows, np.diag([max(noise, 0), 0]), rows / design_effect)


def around(value: float, variance: float, low: float, high: float) -> Estimate:
    """Returns the normal interval, within the values that are possible."""
    value = min(max(value, low), high)
    margin = _margin(variance)
    figures = np.clip(value + np.array([0, -margin, margin]), low, high)
    return Estimate(*figures.tolist())


def spanning(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the first estimate's value, with an interval that holds all the intervals."""
    lows = [estimate.low for estimate in estimates if estimate.low is not None]
    highs = [estimate.high for estimate in estimates if estimate.high is not None]
    low = min(lows) if len(lows) == len(estimates) else None
    high = max(highs) if len(highs) == len(estimates) else None
    return Estimate(estimates[0].value, low, high)


def mapped(estimate: Estimate, function: Callable[[float], float]) -> Estimate:
    """Returns the estimate of an increasing function of the figure."""
    return Estimate(*(f if f is None else function(f) for f in estimate))
