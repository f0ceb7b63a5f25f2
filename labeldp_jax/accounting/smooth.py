"""The smooth sensitivity of `vote_costs` (Papernot et al., 2018, Appendix B).

A sensitivity here is an array over distances: entry d bounds how much one vote can
change the total cost, once d votes have moved.
"""

import math

import numpy as np
from scipy import optimize, special

from labeldp_jax import errors
from labeldp_jax.accounting import vote_costs


class GNMaxCurve:
    """GNMax's cost at one order, as a function of `log_q`.

    Attributes:
      log_q0: From here up, the cost is the worst case.
      log_q1: The least `log_q` of a neighbour of `log_q0`.
    """

    def __init__(self, sigma: float, num_classes: int, order: float) -> None:
        self.sigma, self.order, self._others = sigma, order, num_classes - 1
        self._worst = order / sigma**2
        top = -max((1 + 1 / sigma) ** 2, ((order - 0.99) / sigma) ** 2)
        if not vote_costs.bound_applies(np.array(top), sigma, order):
            raise self._refusal("the bound's conditions fail")
        self.log_q0 = top
        self._is_continuous = self._bound(top) >= self._worst
        if self._is_continuous:
            low = 2 * top
            while self._bound(low) >= self._worst:
                low *= 1.5
            self.log_q0 = optimize.brentq(
                lambda log_q: self._bound(log_q) - self._worst, low, top
            )
        self.log_q1 = float(self._neighbour(self.log_q0, -1))

    def _refusal(self, cause: str) -> errors.SettingsError:
        return errors.SettingsError(
            f"Smooth sensitivity does not hold at sigma {self.sigma:g}, order "
            f"{self.order:g} and {self._others + 1} classes: {cause}. Use another "
            "order, or publish the worst-case epsilon."
        )

    def _bound(self, log_q: np.ndarray | float) -> np.ndarray:
        return vote_costs.gaussian_bound(np.asarray(log_q), self.sigma, self.order)

    def _neighbour(self, log_q: np.ndarray | float, direction: int) -> np.ndarray:
        """Returns the greatest (+1) or least (-1) `log_q` that one vote can reach."""
        log_others = math.log(self._others)
        z = (
            special.ndtri_exp(log_q - log_others)
            + direction * math.sqrt(2) / self.sigma
        )
        return np.minimum(log_others + special.log_ndtr(z), 0.0)

    def _cost(self, log_q: np.ndarray) -> np.ndarray:
        return np.where(log_q < self.log_q0, self._bound(log_q), self._worst)

    def conditions(self) -> tuple[bool, bool]:
        """Tells whether C5 and C6 hold, on a grid that is densest where they fail."""
        below = np.append(np.geomspace(700, 1e-6, 20_000), 0.0)
        first, second = self.log_q0 - below, self.log_q1 - below
        curves = (
            self._bound(first),
            self._bound(self._neighbour(second, 1)) - self._bound(second),
        )
        c5, c6 = (
            bool(np.all(c >= np.maximum.accumulate(c) - 1e-11 * self._worst))
            for c in curves
        )
        return c5, c6

    def check(self) -> None:
        """Raises unless C5 and C6 hold, and the cost has no jump.

        The paper allows a jump at `log_q0`. Enumerating the votes of 18 teachers at
        sigma 1 and order 1.5 shows that its bound then fails.
        """
        if not self._is_continuous:
            raise self._refusal("the cost jumps")
        for name, holds in zip(("C5", "C6"), self.conditions(), strict=True):
            if not holds:
                raise self._refusal(f"condition {name} fails")

    def local_sensitivity(self, log_q: np.ndarray) -> np.ndarray:
        """Returns the most that one vote can change the cost."""
        on_plateau = (self.log_q1 <= log_q) & (log_q <= self.log_q0)
        log_q = np.where(on_plateau, self.log_q1, log_q)
        cost = self._cost(log_q)
        up, down = (self._cost(self._neighbour(log_q, way)) for way in (1, -1))
        return np.maximum(up - cost, cost - down)


def gnmax_sensitivity(
    votes: np.ndarray, weights: np.ndarray, sigma: float, order: float
) -> np.ndarray:
    """Returns the sensitivity of the weighted sum of GNMax's costs on rows of votes.

    Each row walks, a vote at a time, toward the plateau where its sensitivity peaks.

    Raises:
      SettingsError: if the conditions of the proof fail for these settings.
    """
    teachers = int(votes[0].sum())
    classes = votes.shape[1]
    tails = vote_costs.gaussian_tails(sigma, teachers)
    unanimous = vote_costs.log_q_of_ranked(
        teachers * np.eye(1, classes, dtype=int), tails
    )
    if vote_costs.gaussian_rdp(unanimous, sigma, np.array([order])) >= order / sigma**2:
        return np.zeros(teachers)  # No votes cost less than the worst case.
    curve = GNMaxCurve(sigma, classes, order)
    curve.check()

    peak = float(curve.local_sensitivity(np.array(curve.log_q1)))
    total, arrived = np.zeros(teachers), 0.0
    ranked, weights = vote_costs.rank(votes[weights > 0]), weights[weights > 0]
    log_q = vote_costs.log_q_of_ranked(ranked, tails)
    rising = log_q < curve.log_q1
    for distance in range(teachers):
        walking = np.where(rising, log_q < curve.log_q1, log_q > curve.log_q0)
        total[distance] = arrived * peak + weights @ curve.local_sensitivity(log_q)
        walking &= np.where(rising, ranked[:, 0] - ranked[:, 1] >= 2, ranked[:, 1] > 0)
        arrived += weights[~walking].sum()
        ranked, weights, rising = ranked[walking], weights[walking], rising[walking]
        if not len(ranked):
            total[distance + 1 :] = arrived * peak
            break
        ranked[:, :2] += np.where(rising[:, None], (-1, 1), (1, -1))
        ranked = vote_costs.rank(ranked)
        log_q = vote_costs.log_q_of_ranked(ranked, tails)
    return total


def table_sensitivity(costs: np.ndarray, scores: np.ndarray, reach: int) -> np.ndarray:
    """Returns the sensitivity of `costs[scores].sum()`; a vote moves a score by `reach`.

    It takes the largest change within each distance. The 2018 code takes the one at
    that distance, and a sum of those need not be an upper bound.
    """
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    window = 2 * reach + 1
    changes = np.maximum(
        maximum_filter1d(costs, window, mode="nearest") - costs,
        costs - minimum_filter1d(costs, window, mode="nearest"),
    )
    counts, total = np.bincount(scores, minlength=len(costs)), []
    for _ in range(len(costs) - 1):
        total.append(counts @ changes)
        changes = maximum_filter1d(changes, window, mode="nearest")
    return np.array(total)


def smooth_sensitivity(by_distance: np.ndarray, beta: float) -> float:
    """Returns the largest sensitivity, each discounted by exp(-beta x distance)."""
    return float((by_distance * np.exp(-beta * np.arange(len(by_distance)))).max())


def release_cost(beta: float, sigma: float, order: float) -> float:
    """Returns the Renyi DP of adding `sigma` smooth sensitivities of noise (Theorem 23)."""
    beta, sigma = errors.positive("beta", beta), errors.positive("sigma_ss", sigma)
    if not 1 < errors.positive("order", order) < 1 / (2 * beta):
        raise errors.SettingsError(
            f"The order must lie between 1 and 1 / (2 beta), got {order:g} with beta {beta:g}."
        )
    spread = (beta * order - math.log1p(-2 * order * beta) / 2) / (order - 1)
    return order * math.exp(2 * beta) / sigma**2 + spread
