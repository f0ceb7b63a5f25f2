"""Privacy filters: composition rules that stay valid when releases are chosen adaptively.

A filter adds up a cost for each event, and stops at a limit that follows from the
budget. Composing privacy loss distributions, as a ledger does, is not a filter.
"""

import dataclasses
import math
from typing import Literal, NoReturn

import numpy as np

from labeldp_jax import errors
from labeldp_jax.accounting import composition, gaussian, moved_vote, renyi, sampled
from labeldp_jax.accounting.events import (
    DpEvent,
    Event,
    GaussianEvent,
    SampledGaussianEvent,
)
from labeldp_jax.accounting.ledger import Budget

Composition = Literal["pure", "gaussian", "renyi"]

_MARGIN = 1e-12  # Kept back from a limit, for the rounding of float64.


def _refuse(event: Event, name: Composition) -> NoReturn:
    remedy = "Give composition='renyi' and a budget with a delta."
    if isinstance(event, DpEvent) and event.delta:
        remedy = "An event with a delta of its own belongs in a Ledger."
    raise errors.SettingsError(f"The {name} composition cannot price {event}. {remedy}")


@dataclasses.dataclass(frozen=True)
class PureFilter:
    """The filter of pure DP, which adds up epsilons."""

    limit: float

    def cost(self, event: Event) -> float:
        if not isinstance(event, DpEvent) or event.delta:
            _refuse(event, "pure")
        return event.epsilon


@dataclasses.dataclass(frozen=True)
class GaussianFilter:
    """The filter of Gaussian DP, which adds up mu squared (Smith and Thakurta, 2022)."""

    limit: float

    def cost(self, event: Event) -> float:
        if not isinstance(event, GaussianEvent):
            _refuse(event, "gaussian")
        return event.mu * event.mu


@dataclasses.dataclass(frozen=True)
class RenyiFilter:
    """The filter of Renyi DP at one order (Feldman and Zrnic, 2021)."""

    limit: float
    order: float

    def cost(self, event: Event) -> float:
        if isinstance(event, DpEvent) and event.delta:
            _refuse(event, "renyi")
        ((part, count),) = moved_vote.halved([(event, 1)])
        cost = count * float(composition.renyi_dp(part, np.array([self.order]))[0])
        if isinstance(event, SampledGaussianEvent):
            # This is the logarithm of a sum near 1, so its error is absolute.
            cost += _MARGIN / (self.order - 1)
        return cost


Filter = PureFilter | GaussianFilter | RenyiFilter


def _renyi_filter(budget: Budget, order: float | None) -> RenyiFilter:
    """Returns the filter at `order`, or else at the best order for Gaussian releases."""
    if order is not None and errors.positive("order", order) <= 1:
        raise errors.SettingsError(f"order must be above 1, got {order:g}.")
    orders = sampled.ORDERS if order is None else np.array([order], float)
    added = renyi.conversion(orders, budget.delta)
    limits = budget.epsilon - added - _MARGIN * (budget.epsilon + np.abs(added))
    best = np.argmax(limits / orders)
    if not limits[best] > 0:
        enough = math.ceil(1 - 2 * math.log(budget.delta) / budget.epsilon)
        raise errors.SettingsError(
            f"At order {orders[best]:g} this budget affords nothing; try order={enough}."
        )
    return RenyiFilter(float(limits[best]), float(orders[best]))


def choose(name: Composition, budget: Budget, order: float | None) -> Filter:
    """Returns the filter that keeps to `budget`."""
    if name not in ("pure", "gaussian", "renyi"):
        raise errors.SettingsError(
            f"composition must be pure, gaussian or renyi, got {name!r}."
        )
    if order is not None and name != "renyi":
        raise errors.SettingsError("Only the renyi composition takes an order.")
    if name == "pure":
        return PureFilter(budget.epsilon)
    if not budget.delta:
        raise errors.SettingsError(
            f"The {name} composition needs a budget with a delta, such as 1e-5."
        )
    if name == "renyi":
        return _renyi_filter(budget, order)
    stddev = gaussian.least_stddev(budget.epsilon, budget.delta)
    return GaussianFilter((1 - _MARGIN) / stddev / stddev)
