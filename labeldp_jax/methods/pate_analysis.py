"""PATE's privacy analysis (Papernot et al., 2017 and 2018) of the answers to given votes.

It gives the worst-case epsilon, the data-dependent one, and a release of the latter by
smooth sensitivity.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness
from labeldp_jax.accounting import composition, renyi, smooth, vote_costs
from labeldp_jax.accounting.events import Priced, charges_of
from labeldp_jax.accounting.gaussian import check_delta
from labeldp_jax.base import Json
from labeldp_jax.mechanisms.aggregators import Analysed, is_analysed

_POINTS = 40
_ROWS_PER_CHUNK = 256

_Thresholded = mechanisms.ConfidentGNMax | mechanisms.InteractiveGNMax


def _worst_case(aggregator: Priced, queries: int, answers: int, delta: float) -> float:
    charges = charges_of(aggregator, queries, min(answers, queries))
    # The ledger refuses an event that does not hold when a label is replaced.
    ledger = accounting.Ledger("label", "replace-one", entries=tuple(charges))
    return composition.composed_epsilon(ledger.entries, delta)


def _spaced(queries: int, answers: int) -> np.ndarray:
    """Returns a few numbers of queries from first to last, closer where cost grows fast."""
    spaced = 1 + (queries - 1) * np.linspace(0, 1, _POINTS) ** 2
    return np.unique(np.append(spaced.round(), answers)).astype(int)


def _worst_cases(
    aggregator: Priced, queries: int, answers: int, delta: float
) -> np.ndarray:
    """Returns the worst case after each query.

    Only Gaussian events are quick to price. With others a few numbers of queries are
    priced, and those between take the next one's price.
    """
    asked = np.arange(1, queries + 1)
    charges = charges_of(aggregator, queries, answers)
    is_quick = all(isinstance(event, accounting.GaussianEvent) for event, _ in charges)
    priced = asked if is_quick else _spaced(queries, answers)
    prices = np.array([_worst_case(aggregator, int(n), answers, delta) for n in priced])
    return prices[np.searchsorted(priced, asked)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Queries:
    """The data-dependent Renyi DP of the queries that were asked. It is PRIVATE.

    Attributes:
      votes: int[queries, classes].
      scores: int[queries] that are compared with the threshold, if there is one.
      answered: [queries]: the chance, or the fact, that each was answered.
    """

    aggregator: Analysed
    votes: np.ndarray
    scores: np.ndarray | None
    answered: np.ndarray

    @property
    def _noisy_max(self) -> mechanisms.GNMax | mechanisms.LNMax:
        """The mechanism that gives an answer, once any threshold is passed."""
        if isinstance(self.aggregator, mechanisms.GNMax | mechanisms.LNMax):
            return self.aggregator
        return mechanisms.GNMax(sigma=self.aggregator.sigma2)

    def _threshold_rdp(self, scores: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Returns [scores, orders]: the cost of comparing each with the threshold."""
        rule = self.aggregator
        assert isinstance(rule, _Thresholded)
        return vote_costs.threshold_rdp(
            scores, rule.threshold, rule.sigma1, rule.reach, orders
        )

    def _answer_rdp(self, votes: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Returns [queries, orders]: the cost of answering each."""
        return self._noisy_max.private_renyi_dp(votes, np.ones(len(votes)), orders)

    def epsilons(self, delta: float) -> np.ndarray:
        """Returns the epsilon after each query, float[queries]."""
        orders = renyi.ORDERS
        total = np.zeros(len(orders))
        parts = []
        if self.scores is not None:
            distinct, which = np.unique(self.scores, return_inverse=True)
            checks = self._threshold_rdp(distinct, orders)
        for start in range(0, len(self.votes), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            rdp = self.answered[rows, None] * self._answer_rdp(self.votes[rows], orders)
            if self.scores is not None:
                rdp += checks[which[rows]]
            running = total + rdp.cumsum(0)
            total = running[-1]
            parts.append(renyi.renyi_epsilon(running, orders, delta))
        return np.concatenate(parts)

    def at_order(self, order: float) -> tuple[float, np.ndarray]:
        """Returns the total Renyi DP, and its sensitivity by distance."""
        orders = np.array([order], float)
        rdp = self.answered @ self._answer_rdp(self.votes, orders)[:, 0]
        noisy_max = self._noisy_max
        assert isinstance(noisy_max, mechanisms.GNMax)
        sensitivity = smooth.gnmax_sensitivity(
            self.votes, self.answered, noisy_max.sigma, order
        )
        if self.scores is not None:
            assert isinstance(self.aggregator, _Thresholded)
            costs = self._threshold_rdp(np.arange(len(sensitivity) + 1), orders)[:, 0]
            rdp += costs[self.scores].sum()
            sensitivity += smooth.table_sensitivity(
                costs, self.scores, self.aggregator.reach
            )
        return float(rdp), sensitivity


class ReleasedEpsilon(NamedTuple):
    """A data-dependent epsilon that may be published, and the terms of its release.

    Attributes:
      epsilon: A noisy estimate for these votes, the release included. It can fall
        below the true value, so it is not a guarantee.
      worst_case_epsilon: The guarantee of the answers and this release together.
    """

    epsilon: float
    delta: float
    worst_case_epsilon: float
    order: float
    beta: float
    sigma_ss: float
    secret_noise: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """The figures of a `VoteAnalysis`, which describes them and adds a plot.

    They are PRIVATE, except for the worst case and the result of `release`.
    """

    queries: int
    max_answers: int
    delta: float
    expected_answered: float = dataclasses.field(repr=False)
    epsilons: np.ndarray = dataclasses.field(repr=False)
    _aggregator: Priced = dataclasses.field(repr=False)
    _teachers: int = dataclasses.field(repr=False)
    _asked: _Queries | None = dataclasses.field(repr=False)
    _answers_known: bool = dataclasses.field(repr=False)

    @property
    def data_dependent_epsilon(self) -> float:
        """The epsilon of all the queries, given these votes. It is PRIVATE."""
        return float(self.epsilons[-1])

    @property
    def worst_case_epsilon(self) -> float:
        """The epsilon of all the queries, whatever the votes. It may be published."""
        return self._worst_case(self.queries)

    def _worst_case(self, queries: int) -> float:
        return _worst_case(self._aggregator, queries, self.max_answers, self.delta)

    def _curves(self) -> tuple[np.ndarray, list[float], np.ndarray | None]:
        """Returns some numbers of queries, their worst cases, and any data-dependent curve."""
        counts = _spaced(self.queries, self.max_answers)
        worst_cases = [self._worst_case(int(count)) for count in counts]
        return counts, worst_cases, None if self._asked is None else self.epsilons

    def _gaussian_queries(self) -> _Queries:
        if self._asked is None:
            raise errors.SettingsError(
                f"{type(self._aggregator).__name__} has no data-dependent analysis. "
                "Use worst_case_epsilon, which may be published as it is."
            )
        if isinstance(self._aggregator, mechanisms.LNMax):
            raise errors.SettingsError(
                "Smooth sensitivity is known for Gaussian noise only."
            )
        return self._asked

    def summary(self) -> Json:
        """Returns the figures as JSON; `private` names those that depend on votes."""
        private = {
            "expected_answered": self.expected_answered,
            "data_dependent_epsilon": self.data_dependent_epsilon,
        }
        asked = self._asked
        if asked is not None and isinstance(asked.aggregator, mechanisms.LNMax):
            scale = asked.aggregator.scale
            private["moments_epsilon"] = vote_costs.moments_epsilon(
                asked.votes, scale, self.delta
            )
        return {
            "covers": "one row, in the answers alone: not groups, nor labels held out",
            "queries": self.queries,
            "max_answers": self.max_answers,
            "teachers": self._teachers,
            "delta": self.delta,
            "worst_case_epsilon": self.worst_case_epsilon,
            **private,
            "private": [*private],
        }

    def smooth_sensitivity(self, *, order: float, beta: float) -> tuple[float, float]:
        """Returns the Renyi DP at `order` and its smooth sensitivity. Both are private."""
        asked = self._gaussian_queries()
        smooth.release_cost(beta, 1.0, order)
        rdp, by_distance = asked.at_order(order)
        return rdp, smooth.smooth_sensitivity(by_distance, beta)

    def release(
        self,
        key: jax.Array,
        *,
        order: float,
        beta: float | None = None,
        sigma_ss: float | None = None,
    ) -> ReleasedEpsilon:
        """Adds noise to the data-dependent epsilon, so that it can be published.

        Each call spends privacy. Fix all three numbers before you see any private
        figure; by default `beta` is 0.4 / order and `sigma_ss` is sqrt(2 order).

        Raises:
          SettingsError: if condition C5 or C6 of Papernot et al. (2018) fails, or the
            aggregator is not one of the GNMax family.
        """
        asked = self._gaussian_queries()
        if not self._answers_known:
            raise errors.SettingsError(
                "A release needs to know which queries were answered, as the chances of "
                "an answer depend on the votes too. Give them as `answered`."
            )
        order = errors.positive("order", order)
        beta = 0.4 / order if beta is None else beta
        sigma_ss = math.sqrt(2 * order) if sigma_ss is None else sigma_ss
        fixed = smooth.release_cost(beta, sigma_ss, order)
        fixed -= math.log(self.delta) / (order - 1)
        if sigma_ss < 1:  # The sampler's tails must cover a shift of one sensitivity.
            raise errors.SettingsError(
                f"sigma_ss must be at least 1, got {sigma_ss:g}."
            )
        rdp, sensitivity = self.smooth_sensitivity(order=order, beta=beta)
        noisy = rdp + sensitivity * sigma_ss * float(randomness.normal(key, ()))
        charges = asked.aggregator.charges(self.queries, self.max_answers)
        orders = np.array([order])
        worst = sum(n * composition.renyi_dp(e, orders).item() for e, n in charges)
        # A fixed grid, since the low bits would tell the sensitivity.
        epsilon = math.ceil(1000 * (max(noisy, 0.0) + fixed)) / 1000
        return ReleasedEpsilon(
            epsilon,
            self.delta,
            worst + fixed,
            order,
            beta,
            sigma_ss,
            randomness.is_secret(key),
        )


def _scores(
    aggregator: Priced, votes: np.ndarray, student: ArrayLike | None
) -> np.ndarray | None:
    """Returns what is compared with the threshold, if there is one."""
    if isinstance(aggregator, mechanisms.ConfidentGNMax):
        return aggregator.scores(votes)
    if not isinstance(aggregator, mechanisms.InteractiveGNMax):
        return None
    student = np.asarray(student)
    if student.shape != votes.shape or student.dtype.kind not in "iuf":
        raise errors.DataError(
            f"The student's probabilities must be numbers of shape {votes.shape}."
        )
    return aggregator.scores(votes, aggregator.view(student, int(votes[0].sum())))


def _checked_answers(answered: ArrayLike, queries: int, cap: int) -> np.ndarray:
    """Returns 1 or 0 for each query that is asked before the cap is reached."""
    answered = np.asarray(answered)
    if answered.shape != (queries,) or not np.isin(answered, (0, 1)).all():
        raise errors.DataError(
            f"answered must hold a 0 or 1 for each of {queries} queries."
        )
    weights = answered.astype(float)
    if weights.sum() > cap:
        raise errors.DataError(f"answered holds more answers than the cap of {cap}.")
    return weights[weights.cumsum() - weights < cap]


def _asked(
    aggregator: Analysed,
    votes: np.ndarray,
    answered: ArrayLike | None,
    cap: int,
    student: ArrayLike | None,
) -> _Queries:
    """Returns the queries, with the answers that were given or are expected."""
    scores = _scores(aggregator, votes, student)
    if scores is None:
        if answered is not None and not np.all(np.asarray(answered)[:cap]):
            raise errors.SettingsError(
                "An aggregator without a threshold answers every query."
            )
        return _Queries(aggregator, votes[:cap], None, np.ones(cap))
    assert isinstance(aggregator, _Thresholded)
    if answered is None:
        weights = special.ndtr((scores - aggregator.threshold) / aggregator.sigma1)
    else:
        weights = _checked_answers(answered, len(votes), cap)
    return _Queries(aggregator, votes[: len(weights)], scores[: len(weights)], weights)


def account(
    votes: ArrayLike,
    aggregator: Priced,
    *,
    delta: float,
    answered: ArrayLike | None = None,
    max_answers: int | None = None,
    student: ArrayLike | None = None,
) -> Analysis:
    """Returns the cost of answering int[queries, classes] of votes with `aggregator`.

    `labeldp_jax.account` describes the arguments.
    """
    if not charges_of(aggregator, 1, 1):
        raise errors.SettingsError("Cannot price an aggregator that charges nothing.")
    if isinstance(aggregator, mechanisms.InteractiveGNMax) != (student is not None):
        raise errors.SettingsError(
            "Interactive-GNMax needs the student's probabilities, and no other takes them."
        )
    votes = array_ops.check_votes(votes)
    delta = errors.positive("delta", errors.fraction("delta", delta))
    check_delta(delta)
    queries = cap = len(votes)
    if max_answers is not None:
        cap = min(errors.integer("max_answers", max_answers, 1), queries)

    asked = None
    if is_analysed(aggregator):
        asked = _asked(aggregator, votes, answered, cap, student)
        answers = asked.answered.sum()
        epsilons = asked.epsilons(delta)
    else:
        answers = cap
        if answered is not None:
            answers = _checked_answers(answered, queries, cap).sum()
        epsilons = _worst_cases(aggregator, queries, cap, delta)
    return Analysis(
        queries=queries,
        max_answers=cap,
        delta=delta,
        expected_answered=float(answers),
        epsilons=epsilons,
        _aggregator=aggregator,
        _teachers=int(votes[0].sum()),
        _asked=asked,
        _answers_known=answered is not None or asked is None or asked.scores is None,
    )
