"""Calibration of Hot PATE: from a budget to noise and a threshold, before any record is read."""

import math
from collections.abc import Callable
from typing import NamedTuple

from labeldp_jax import accounting, errors, mechanisms, randomness
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.events import Charges, charges_of
from labeldp_jax.accounting.moved_vote import MovedVoteEvent
from labeldp_jax.accounting.target_charging import target_charged
from labeldp_jax.mechanisms import counts, tokens, voting

_AGGREGATORS: dict[str, Callable[..., mechanisms.Aggregator]] = {
    "plurality": mechanisms.Homogeneous,
    "homogeneous": mechanisms.Homogeneous,
    "heterogeneous": mechanisms.Heterogeneous,
}


class Design(NamedTuple):
    """An aggregator, and how much use of it a budget pays for.

    Attributes:
      paid_for: The attempts that are paid for; under target charging, the hits.
      charges_hits: Whether target charging prices the run.
      charges: The cost of all those attempts or hits.
    """

    aggregator: mechanisms.Aggregator
    num_teachers: int
    vocabulary: int
    budget: accounting.Budget
    paid_for: int
    charges_hits: bool
    charges: Charges


def _laplace_epsilon(
    budget: accounting.Budget, attempts: int, max_hits: int | None
) -> float:
    """Returns about the largest epsilon of one attempt at which the run fits the budget."""

    def cost(epsilon: float) -> float:
        if max_hits is not None:
            return target_charged(epsilon, max_hits, budget.delta).epsilon
        charges = [(MovedVoteEvent(epsilon), attempts)]
        return composition.composed_epsilon(charges, budget.delta)

    low = counts.MIN_EPSILON if max_hits else budget.epsilon / attempts * (1 - 1e-12)
    high = min(budget.epsilon, 5.0)
    while high > low * 1.002:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if cost(middle) <= budget.epsilon else (low, middle)
    return low


def _user_charges(
    aggregator: mechanisms.Aggregator, teachers: int, vocabulary: int, attempts: int
) -> Charges:
    """Checks the user's aggregator, and returns the cost of all the attempts."""
    mechanisms.check_aggregator(aggregator, vocabulary)
    voting.check_teachers(aggregator, teachers)
    # Each attempt is a call of its own, so no discount for a batch applies.
    return [(event, count * attempts) for event, count in charges_of(aggregator, 1, 1)]


def _threshold(
    user_threshold: float | None,
    noise_bound: float,
    stddev: float,
    teachers: int,
    *,
    needs_majority: bool,
) -> float:
    """Returns the threshold, if unanimous teachers pass it by two standard deviations.

    A threshold acts on counts that are already noisy, so it has no part in the price.
    """
    if user_threshold is not None:
        threshold = user_threshold
        needed = errors.positive("threshold", threshold) + 2 * stddev
    elif needs_majority:
        threshold = noise_bound + teachers / 2
        needed = 2 * (noise_bound + 2 * stddev)
    else:
        threshold = noise_bound
        needed = noise_bound + 2 * stddev
    if teachers < needed:
        raise errors.SettingsError(
            f"{teachers} teachers cannot outvote the noise of this budget; it needs at least "
            f"{math.ceil(needed)}. Or ask for fewer tokens, or give a larger epsilon."
        )
    return threshold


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
    """Returns the design with the least noise that the budget allows.

    Raises:
      SettingsError: with the number needed, if the teachers could not outvote the noise.
    """
    budget = accounting.Budget(epsilon, delta)
    delta = budget.delta
    if not isinstance(aggregator, str):
        if (noise, threshold, max_hits) != (None, None, None):
            raise errors.SettingsError(
                "An aggregator object has its own noise and threshold, and is not priced "
                "by target charging; leave out noise, threshold and max_hits."
            )
        charges = _user_charges(aggregator, teachers, vocabulary, attempts)
        return Design(
            aggregator, teachers, vocabulary, budget, attempts, False, charges
        )
    noise = noise or ("gaussian" if delta and max_hits is None else "laplace")
    if aggregator not in _AGGREGATORS or noise not in ("gaussian", "laplace"):
        raise errors.SettingsError(
            "The aggregator is plurality, homogeneous or heterogeneous, "
            "and the noise gaussian or laplace."
        )
    if max_hits is not None and (noise == "gaussian" or not delta):
        raise errors.SettingsError("Target charging needs Laplace noise and a delta.")

    if noise == "gaussian":
        sigma = accounting.calibrate_gaussian(
            epsilon=budget.epsilon, delta=delta, l2_sensitivity=2**0.5, count=attempts
        )
        stddev = max(sigma, randomness.MIN_RELATIVE_STDDEV)
        level = {"sigma": stddev}
    else:
        level = {"epsilon": _laplace_epsilon(budget, attempts, max_hits)}
        stddev = math.sqrt(counts.noise_variance(level["epsilon"]))
    threshold = _threshold(
        threshold,
        tokens.noise_bound(vocabulary, **level),
        stddev,
        teachers,
        needs_majority=aggregator == "homogeneous",
    )
    rule = _AGGREGATORS[aggregator](threshold=threshold, num_teachers=teachers, **level)
    if max_hits is None:
        charges = rule.charges(attempts, attempts)
        return Design(rule, teachers, vocabulary, budget, attempts, False, charges)
    charges = [(target_charged(level["epsilon"], max_hits, delta), 1)]
    return Design(rule, teachers, vocabulary, budget, max_hits, True, charges)
