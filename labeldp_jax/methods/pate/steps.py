"""The data-dependent Renyi DP of an aggregator's steps on given votes. It is private."""

import dataclasses
import math
import typing
from typing import Any

import numpy as np

from labeldp_jax import mechanisms
from labeldp_jax.accounting import renyi, smooth, vote_costs
from labeldp_jax.mechanisms import tables

_ROWS_PER_CHUNK = 256


def is_analysed(aggregator: object) -> bool:
    """Tells whether the bounds here were proved for `aggregator`.

    They hold for the four classes of `mechanisms.Aggregator`, and for a subclass that
    overrides nothing. Having a field of the same name proves nothing.
    """
    classes = type(aggregator).__mro__
    ours = [c for c in classes if c in typing.get_args(mechanisms.Aggregator)]
    if not ours:
        return False
    names = {name for name in dir(ours[0]) if not name.startswith("__")}
    names |= {field.name for field in dataclasses.fields(ours[0])}
    names |= {"__post_init__", "__getattribute__"}
    return all(names.isdisjoint(vars(c)) for c in classes if c not in ours[0].__mro__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Steps:
    """Each query's steps, weighted by the chance or the fact that they were taken."""

    aggregator: Any
    votes: np.ndarray
    scores: np.ndarray | None
    answered: np.ndarray

    @property
    def check_sigma(self) -> float:
        """The GNMax noise that has the threshold step's worst-case cost."""
        return math.sqrt(2) * self.aggregator.sigma1 / self.aggregator.reach

    @property
    def sigma(self) -> float:
        return self.aggregator.sigma if self.scores is None else self.aggregator.sigma2

    def check_rdp(self, scores: np.ndarray, orders: np.ndarray) -> np.ndarray:
        rule = self.aggregator
        log_q = vote_costs.threshold_log_q(scores, rule.threshold, rule.sigma1)
        return vote_costs.gaussian_rdp(log_q, self.check_sigma, orders)

    def answer_rdp(self, votes: np.ndarray, orders: np.ndarray) -> np.ndarray:
        if isinstance(self.aggregator, mechanisms.LNMax):
            scale = self.aggregator.scale
            log_q = vote_costs.lnmax_log_q(votes, scale / (1 - tables.RING_MARGIN))
            return vote_costs.pure_rdp(log_q, 2 / scale, orders)
        log_q = vote_costs.gnmax_log_q(votes, self.sigma)
        return vote_costs.gaussian_rdp(log_q, self.sigma, orders)

    def epsilons(self, delta: float) -> np.ndarray:
        """Returns epsilon after each query."""
        orders, total, parts = renyi.ORDERS, 0.0, []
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
