"""Turns a budget into noise and a threshold, before any record is read."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from labeldp_jax import accounting, errors, mechanisms
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.events import Charges, charges_of
from labeldp_jax.accounting.gaussian import check_delta
from labeldp_jax.accounting.moved_vote import MovedVoteEvent
from labeldp_jax.accounting.target_charging import target_charged
from labeldp_jax.mechanisms import counts, tokens

_RULES: dict[str, Callable[..., mechanisms.Aggregator]] = {
    "plurality": mechanisms.Homogeneous,
    "homogeneous": mechanisms.Homogeneous,
    "heterogeneous": mechanisms.Heterogeneous,
}


class Design(NamedTuple):
    """The aggregator, and what it may be used for.

    Attributes:
      allowance: The attempts that are paid for; under target charging, the hits.
      charges: Their cost.
      delta: That at which to state it.
    """

    aggregator: mechanisms.Aggregator
    allowance: int
    charges: Charges
    delta: float


def _largest(cost: Callable[[float], float], epsilon: float, low: float) -> float:
    """Returns about the largest epsilon of an attempt whose `cost` fits, from `low` up."""
    high = min(epsilon, 5.0)
    while high > low * 1.002:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if cost(middle) <= epsilon else (low, middle)
    return low


def _given(
    aggregator: mechanisms.Aggregator, teachers: int, vocabulary: int, attempts: int
) -> Charges:
    """Checks the caller's own aggregator, and returns the cost of all the attempts."""
    mechanisms.check_aggregator(aggregator, vocabulary)
    if (built_for := getattr(aggregator, "num_teachers", teachers)) != teachers:
        raise errors.SettingsError(
            f"The aggregator is for {built_for} teachers, but there are {teachers}."
        )
    # Each attempt is a call of its own, so no discount for a batch applies.
    return [(event, count * attempts) for event, count in charges_of(aggregator, 1, 1)]


def choose(
    *,
    epsilon: float,
    delta: float,
    teachers: int,
    vocabulary: int,
    attempts: int,
    aggregator: str | mechanisms.Aggregator,
    noise: str | None,
    threshold: float | None,
    max_hits: int | None,
) -> Design:
    """Raises, with the number needed, if the teachers could not outvote the noise."""
    epsilon = errors.positive("epsilon", epsilon)
    delta = errors.fraction("delta", delta)
    check_delta(delta)
    if not isinstance(aggregator, str):
        if (noise, threshold, max_hits) != (None, None, None):
            raise errors.SettingsError(
                "An aggregator object has its own noise and threshold, and is not priced "
                "by target charging; leave out noise, threshold and max_hits."
            )
        charges = _given(aggregator, teachers, vocabulary, attempts)
        return Design(aggregator, attempts, charges, delta)
    noise = noise or ("gaussian" if delta and max_hits is None else "laplace")
    if aggregator not in _RULES or noise not in ("gaussian", "laplace"):
        raise errors.SettingsError(
            "The aggregator is plurality, homogeneous or heterogeneous, "
            "and the noise gaussian or laplace."
        )
    if max_hits is not None and (noise == "gaussian" or not delta):
        raise errors.SettingsError("Target charging needs Laplace noise and a delta.")

    level: dict[str, Any]
    if noise == "gaussian":
        sigma = accounting.calibrate_gaussian(
            epsilon=epsilon, delta=delta, l2_sensitivity=2**0.5, count=attempts
        )
        spread = max(sigma, 0.1)
        level = {"sigma": spread}
    else:

        def cost(each: float) -> float:
            if max_hits is not None:
                return target_charged(each, max_hits, delta).epsilon
            charges = [(MovedVoteEvent(each), attempts)]
            return composition.composed_epsilon(charges, delta)

        each = _largest(
            cost,
            epsilon,
            counts.MIN_EPSILON if max_hits else epsilon / attempts * (1 - 1e-12),
        )
        spread = math.sqrt(counts.noise_variance(each))
        level = {"epsilon": each}

    bound = tokens.noise_bound(vocabulary, **level)
    # A threshold acts on counts that are already noisy, so it has no part in the price.
    wants_majority = aggregator == "homogeneous"
    # Unanimous teachers should pass by two standard deviations.
    needed = (
        math.ceil(2 * (bound + 2 * spread))
        if wants_majority
        else math.ceil(bound + 2 * spread)
    )
    if threshold is None:
        threshold = bound + wants_majority * teachers / 2
    else:
        needed = math.ceil(errors.positive("threshold", threshold) + 2 * spread)
    if teachers < needed:
        raise errors.SettingsError(
            f"{teachers} teachers cannot outvote the noise of this budget; it needs at least "
            f"{needed}. Or ask for fewer tokens, or give a larger epsilon."
        )
    rule = _RULES[aggregator](threshold=threshold, num_teachers=teachers, **level)
    if max_hits is None:
        return Design(rule, attempts, rule.charges(attempts, attempts), delta)
    return Design(
        rule, max_hits, [(target_charged(level["epsilon"], max_hits, delta), 1)], delta
    )
