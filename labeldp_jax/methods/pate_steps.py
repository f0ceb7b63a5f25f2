"""The data-dependent Renyi DP of an aggregator's steps on given votes. It is private."""

import dataclasses
from typing import Any

import numpy as np

from labeldp_jax import mechanisms
from labeldp_jax.accounting import renyi, smooth, vote_costs

_ROWS_PER_CHUNK = 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Steps:
    """Each query's steps, weighted by the chance or the fact that they were taken."""

    aggregator: Any
    votes: np.ndarray
    scores: np.ndarray | None
    answered: np.ndarray

    @property
    def sigma(self) -> float:
        return self.aggregator.sigma if self.scores is None else self.aggregator.sigma2

    def check_rdp(self, scores: np.ndarray, orders: np.ndarray) -> np.ndarray:
        rule = self.aggregator
        return vote_costs.threshold_rdp(
            scores, rule.threshold, rule.sigma1, rule.reach, orders
        )

    def answer_rdp(self, votes: np.ndarray, orders: np.ndarray) -> np.ndarray:
        rule = (
            self.aggregator
            if self.scores is None
            else mechanisms.GNMax(sigma=self.sigma)
        )
        return rule.private_renyi_dp(votes, np.ones(len(votes)), orders)

    def epsilons(self, delta: float) -> np.ndarray:
        """Returns epsilon after each query."""
        orders = renyi.ORDERS
        total = np.zeros(len(orders))
        parts = []
        if self.scores is not None:
            distinct, which = np.unique(self.scores, return_inverse=True)
            checks = self.check_rdp(distinct, orders)
        for start in range(0, len(self.votes), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            rdp = self.answered[rows, None] * self.answer_rdp(self.votes[rows], orders)
            if self.scores is not None:
                rdp += checks[which[rows]]
            running = total + rdp.cumsum(0)
            total = running[-1]
            parts.append(renyi.renyi_epsilon(running, orders, delta))
        return np.concatenate(parts)

    def at_order(self, order: float) -> tuple[float, np.ndarray]:
        """Returns the total Renyi DP, and its sensitivity by distance."""
        orders = np.array([order], float)
        rdp = self.answered @ self.answer_rdp(self.votes, orders)[:, 0]
        sensitivity = smooth.gnmax_sensitivity(
            self.votes, self.answered, self.sigma, order
        )
        if self.scores is not None:
            costs = self.check_rdp(np.arange(len(sensitivity) + 1), orders)[:, 0]
            rdp += costs[self.scores].sum()
            sensitivity += smooth.table_sensitivity(
                costs, self.scores, self.aggregator.reach
            )
        return float(rdp), sensitivity
