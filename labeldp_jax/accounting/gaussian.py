"""The exact privacy curve of Gaussian noise (Balle and Wang, 2018, Theorem 8).

`mu` is the sensitivity over the standard deviation. Every search returns the end
of its bracket that is safe, which a general root finder does not ensure.
"""

import math
from collections.abc import Callable

from scipy import special

from labeldp_jax import errors

MIN_DELTA = 1e-12
"""The least delta that is claimed for Gaussian noise.

Its sampler's tails end, and this is well above the mass beyond them; see
`randomness.MIN_RELATIVE_STDDEV`.
"""


def check_delta(delta: float) -> None:
    """Raises if `delta` is positive but finer than the sampler of Gaussian noise."""
    if 0 < delta < MIN_DELTA:
        raise errors.SettingsError(
            f"Floating-point noise cannot promise a delta below {MIN_DELTA:g}. "
            "Give a larger one, or none for pure DP."
        )


def _log_delta(mu: float, epsilon: float) -> float:
    """Returns an upper bound on log delta that is tight up to rounding."""
    first = special.log_ndtr(mu / 2 - epsilon / mu)
    if first == -math.inf:
        return -math.inf
    second = special.log_ndtr(-mu / 2 - epsilon / mu)
    rounding = 2e-15 * (1 + abs(first) + abs(second) + epsilon)
    gap = min(epsilon + second - first, 0.0) - rounding
    return float(first + math.log(-math.expm1(gap)))


def _least(is_safe: Callable[[float], bool]) -> float:
    """Returns the least positive value that is safe, or just above it."""
    low, high = 0.0, 1.0
    while not is_safe(high):
        low, high = high, 2 * high
        if high == math.inf:
            raise errors.SettingsError(
                "The noise and epsilon are too far out of range."
            )
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if is_safe(middle) else (middle, high)
    return high


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Returns the least epsilon at `delta` > 0."""
    if mu == 0 or _log_delta(mu, 0.0) <= math.log(delta):
        return 0.0
    return _least(lambda epsilon: _log_delta(mu, epsilon) <= math.log(delta))


def least_stddev(epsilon: float, delta: float) -> float:
    """Returns the least noise at which sensitivity 1 costs (epsilon, delta > 0)."""
    return _least(lambda stddev: _log_delta(1 / stddev, epsilon) <= math.log(delta))


def calibrate_gaussian(
    *, epsilon: float, delta: float, l2_sensitivity: float, count: int = 1
) -> float:
    """Returns the least standard deviation of Gaussian noise that meets (epsilon, delta).

    The budget covers `count` releases, each of the given L2 sensitivity.

    >>> round(calibrate_gaussian(epsilon=1, delta=1e-5, l2_sensitivity=1), 3)
    3.731
    """
    epsilon = errors.positive("epsilon", epsilon)
    if errors.fraction("delta", delta) == 0:
        raise errors.SettingsError(
            "Gaussian noise needs a delta above 0, such as 1e-5."
        )
    shift = errors.positive("l2_sensitivity", l2_sensitivity)
    shift *= math.sqrt(errors.integer("count", count, 1))
    stddev = shift * least_stddev(epsilon, delta)
    # The margin keeps the ledger, which inverts the curve again, within the target.
    return stddev * (1 + 1e-9)
