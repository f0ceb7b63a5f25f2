"""Composition: the total epsilon of several releases of the same data."""

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from labeldp_jax.accounting import moved_vote, renyi, sampled
from labeldp_jax.accounting.events import (
    DpEvent,
    Event,
    GaussianEvent,
    SampledGaussianEvent,
)
from labeldp_jax.accounting.gaussian import calibrate_gaussian, gaussian_epsilon

# Privacy loss distributions hold exp(loss) and are convolved by FFT. Past these
# limits overflow and rounding would decide the result, so Renyi DP is used.
_MAX_PLD_EPSILON = 300.0
_MIN_PLD_DELTA = 2e-12
_MIN_NOISE = 0.1  # The least that the sampler of Gaussian noise is proved for.
_FFT_ERROR = 1e-12  # Kept back from delta; the error itself is near 1e-14.
_ORDERS = 1 + np.geomspace(1e-3, 1e7, 1000)


def _decimal_sum(terms: Iterable[tuple[float, int]]) -> float:
    """Adds the numbers as they were typed, so that three times 0.1 is 0.3."""
    return float(sum(Fraction(repr(value)) * count for value, count in terms))


def least_delta(entries: Sequence[tuple[Event, int]]) -> float:
    """Returns the sum of the deltas that the events declare."""
    return _decimal_sum((e.delta, n) for e, n in entries if isinstance(e, DpEvent))


@functools.lru_cache(maxsize=256)
def _pld_epsilon(
    entries: tuple[tuple[Event, int], ...], delta: float, scale: float
) -> float:
    """Composes each event's worst case with dp-accounting, rounding upward.

    Distributions are built directly. The accountants of dp-accounting 0.6 ignore
    the repeat count of randomized response, and refuse Laplace under replace-one.
    """
    from dp_accounting.pld import common
    from dp_accounting.pld import privacy_loss_distribution as pld

    steps = [(e, n) for e, n in entries if isinstance(e, SampledGaussianEvent)]
    interval = max([sampled.interval(e) for e, _ in steps], default=scale / 100_000)
    mu = gaussian_mu([(e, n) for e, n in entries if isinstance(e, GaussianEvent)])
    parts = [
        pld.from_privacy_parameters(
            common.DifferentialPrivacyParameters(event.epsilon, event.delta), interval
        ).self_compose(count)
        for event, count in entries
        if isinstance(event, DpEvent)
    ]
    parts += [sampled.distribution(e, interval).self_compose(n) for e, n in steps]
    if mu > 0:
        parts.append(
            pld.from_gaussian_mechanism(1 / mu, value_discretization_interval=interval)
        )
    composed = functools.reduce(lambda a, b: a.compose(b), parts)
    return float(composed.get_epsilon_for_delta(delta - _FFT_ERROR))


def renyi_dp(event: Event, orders: np.ndarray) -> np.ndarray:
    """Bounds an event's Renyi DP at each order, leaving aside any delta of its own."""
    if isinstance(event, DpEvent):
        return renyi.pure_renyi_dp(event.epsilon, orders)
    unsampled = orders * event.mu * event.mu / 2
    if isinstance(event, GaussianEvent):
        return unsampled
    # Renyi DP grows with the order, so the next one that was computed is a bound.
    computed = np.append(sampled.renyi_dp(event), np.inf)
    return np.minimum(computed[np.searchsorted(sampled.ORDERS, orders)], unsampled)


def _renyi_epsilon(entries: Sequence[tuple[Event, int]], spare: float) -> float:
    """Composes by Renyi DP, which is a little looser but holds at any delta and epsilon.

    An (epsilon, delta) event is a pure one but for a chance of delta (Kairouz et al.,
    2015), so `spare` is the delta that is left beside those chances.
    """
    is_sampled = any(isinstance(e, SampledGaussianEvent) for e, _ in entries)
    orders = sampled.ORDERS if is_sampled else _ORDERS
    total = np.sum([float(n) * renyi_dp(e, orders) for e, n in entries if n], axis=0)
    return float(renyi.renyi_epsilon(total, orders, spare))


def gaussian_mu(entries: Sequence[tuple[Event, int]]) -> float:
    """Returns the sensitivity over the noise of all Gaussian events, ignoring any sampling."""
    return math.hypot(
        *(math.sqrt(n) * e.mu for e, n in entries if not isinstance(e, DpEvent))
    )


def composed_epsilon(entries: Sequence[tuple[Event, int]], delta: float) -> float:
    """Returns an upper bound on epsilon at `delta`; infinity if there is none."""
    generic = [(e, n) for e, n in entries if isinstance(e, DpEvent)]
    mu = gaussian_mu(entries)
    is_gaussian = len(generic) < len(entries)
    spare = delta - least_delta(entries)
    if spare < 0 or (is_gaussian and spare == 0):
        return math.inf

    total = _decimal_sum((event.epsilon, count) for event, count in generic)
    if is_gaussian:
        total += gaussian_epsilon(mu, spare)
    parts = moved_vote.halved(entries)
    several = sum(n for e, n in parts if isinstance(e, DpEvent)) + is_gaussian > 1
    is_sampled = any(isinstance(e, SampledGaussianEvent) for e, _ in entries)
    if spare == 0 or not (is_sampled or (several and total > 0)):
        return total
    if spare >= _MIN_PLD_DELTA and (is_sampled or total <= _MAX_PLD_EPSILON):
        tighter = _pld_epsilon(parts, delta, total + mu)
        if 0 <= tighter < min(total, _MAX_PLD_EPSILON):
            if is_sampled:
                return tighter
            total = tighter  # The grid is coarse for thousands of pure events.
    return min(total, _renyi_epsilon(parts, spare))


@functools.lru_cache(maxsize=64)
def calibrate_sampled(
    *, epsilon: float, delta: float, rate: float, steps: int, replaces: bool
) -> float:
    """Returns about the least noise multiplier at which DP-SGD meets (epsilon, delta).

    The run takes `steps` steps, each on a Poisson sample that includes a row with
    probability `rate`. With `replaces`, neighbouring data sets differ by one replaced
    row; otherwise by one added or removed row.
    """
    from scipy import optimize

    def excess(log_noise: float) -> float:
        event = SampledGaussianEvent(math.exp(log_noise), rate, replaces)
        return math.log(max(composed_epsilon([(event, steps)], delta), 1e-9) / epsilon)

    sensitivity = 2 if replaces else 1
    enough = calibrate_gaussian(
        epsilon=epsilon, delta=delta, l2_sensitivity=sensitivity, count=steps
    )
    least = _MIN_NOISE * sensitivity
    low = high = math.log(max(enough * rate, least))
    while excess(high) > 0:
        low, high = high, high + 0.4
    while excess(low) <= 0:
        if low <= math.log(least):
            return least
        low, high = max(low - 0.4, math.log(least)), low
    log_noise = optimize.brentq(excess, low, high, xtol=1e-5)
    while excess(log_noise) > 0:
        log_noise += 2e-5
    return math.exp(log_noise)
