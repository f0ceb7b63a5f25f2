"""The privacy loss of DP-SGD's steps, from dp-accounting."""

import functools
import logging
import math
from typing import TYPE_CHECKING

import numpy as np

from labeldp_jax.accounting.events import SampledGaussianEvent

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

ORDERS = np.concatenate(
    [
        1 + np.geomspace(0.02, 0.5, 20, endpoint=False),
        np.arange(30, 100) / 20,
        np.arange(50, 120) / 10,
        np.arange(24, 128) / 2,
        np.geomspace(64, 2048, 21).round(),
    ]
)
"""The orders of `renyi_dp`. A large order is slow to compute, so there are few."""


def interval(event: SampledGaussianEvent) -> float:
    """Returns a grid that is fine beside one step's loss, yet of a workable length."""
    mu = event.mu
    spread = min(event.rate * math.sqrt(math.expm1(min(mu**2, 50))), mu)
    return max(spread / 20, (10 * mu + mu**2) / 100_000)


def distribution(event: SampledGaussianEvent, grid: float) -> "PrivacyLossDistribution":
    """Returns one step's privacy loss distribution, rounded toward more loss."""
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution as pld

    relation = "REPLACE_ONE" if event.replaces else "ADD_OR_REMOVE_ONE"
    return pld.from_gaussian_mechanism(
        event.noise_multiplier,
        value_discretization_interval=grid,
        sampling_prob=event.rate,
        neighboring_relation=NeighboringRelation[relation],
    )


def renyi_dp(event: SampledGaussianEvent) -> np.ndarray:
    """Returns a bound on one step's Renyi DP at each of `ORDERS`."""
    added = _added_renyi_dp(event.noise_multiplier, event.rate)
    bound = _replaced_renyi_dp(event, added) if event.replaces else added
    return np.minimum(bound, ORDERS * event.mu * event.mu / 2)


@functools.lru_cache(maxsize=64)
def _added_renyi_dp(noise_multiplier: float, rate: float) -> np.ndarray:
    """Returns the Renyi DP for adding or removing a row (Mironov et al., 2019)."""
    import dp_accounting

    def is_news(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant = dp_accounting.rdp.RdpAccountant(ORDERS.tolist())
    # An order whose series does not converge comes back as infinity, which is safe.
    logger = logging.getLogger("absl")
    logger.addFilter(is_news)
    try:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, noise))
    finally:
        logger.removeFilter(is_news)
    return np.where(np.isnan(accountant.rdp), np.inf, accountant.rdp).clip(0)


def _replaced_renyi_dp(event: SampledGaussianEvent, added: np.ndarray) -> np.ndarray:
    """Returns the Renyi DP for replacing a row, by way of the data without it.

    Let P and Q be a step's laws with either row, and R its law with neither. For any
    order b above a, and c = (a - 1) b / (b - a), Holder's inequality gives
    D_a(P, Q) <= a (b - 1) / (b (a - 1)) D_b(P, R) + D_(c + 1)(R, Q).
    This is the weak triangle inequality of Mironov (2017), at its best b.
    """
    lower, upper = np.triu_indices(len(ORDERS), 1)
    a, b = ORDERS[lower], ORDERS[upper]
    c = (a - 1) * b / (b - a)
    at_next_order = np.append(added, np.inf)[np.searchsorted(ORDERS, c + 1)]
    removed = np.minimum(at_next_order, _removed_renyi_dp(event, c))
    bounds = np.full(len(ORDERS), np.inf)
    np.minimum.at(bounds, lower, a * (b - 1) / (b * (a - 1)) * added[upper] + removed)
    return bounds


def _removed_renyi_dp(event: SampledGaussianEvent, c: np.ndarray) -> np.ndarray:
    """Bounds D_(c + 1)(R, Q), which stays small at orders where D(Q, R) does not.

    It is log(mean of r ** -c) / c, for r = Q / R under R. That ratio has mean 1 and is
    at least 1 - rate, so Taylor's theorem bounds the mean by the variance of r.
    """
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        log_variance = 2 * math.log(event.rate) + np.log(
            np.expm1(np.float64(event.noise_multiplier) ** -2)
        )
        log_curvature = np.log(c * (c + 1) / 2) - (c + 2) * np.log1p(-event.rate)
        bound = np.logaddexp(0, log_curvature + log_variance) / c
    return np.where(np.isnan(bound), np.inf, bound)
