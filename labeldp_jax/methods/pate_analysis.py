"""The privacy cost of answering from given votes: worst-case, and data-dependent."""

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy import special

from labeldp_jax import (
    accounting,
    array_ops,
    errors,
    mechanisms,
    randomness,
    storage,
)
from labeldp_jax.accounting import composition, smooth, vote_costs
from labeldp_jax.accounting.events import Priced, charges_of
from labeldp_jax.accounting.gaussian import check_delta
from labeldp_jax.mechanisms.aggregators import is_analysed
from labeldp_jax.methods.pate_steps import Steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS = 40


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
class VoteAnalysis:
    """The privacy analysis that `account` returns for a set of teachers' votes.

    It is PRIVATE, except for the worst case and the result of `release`.

    Attributes:
      queries: The rows of votes.
      max_answers: The cap on answers that the worst case assumes.
      delta: The delta at which every epsilon here holds.
      expected_answered: The answers expected, or given.
      epsilons: The data-dependent epsilon after each query; or the worst case, for an
        aggregator that has no data-dependent analysis.
    """

    queries: int
    max_answers: int
    delta: float
    expected_answered: float = dataclasses.field(repr=False)
    epsilons: np.ndarray = dataclasses.field(repr=False)
    _aggregator: Priced = dataclasses.field(repr=False)
    _teachers: int = dataclasses.field(repr=False)
    _steps: Steps | None = dataclasses.field(repr=False)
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

    def _gaussian_steps(self) -> Steps:
        if self._steps is None:
            raise errors.SettingsError(
                f"{type(self._aggregator).__name__} has no data-dependent analysis. "
                "Use worst_case_epsilon, which may be published as it is."
            )
        if isinstance(self._aggregator, mechanisms.LNMax):
            raise errors.SettingsError(
                "Smooth sensitivity is known for Gaussian noise only."
            )
        return self._steps

    def summary(self) -> dict[str, Any]:
        """Returns the figures as JSON; `private` names those that depend on votes."""
        private = {
            "expected_answered": self.expected_answered,
            "data_dependent_epsilon": self.data_dependent_epsilon,
        }
        steps = self._steps
        if steps is not None and isinstance(steps.aggregator, mechanisms.LNMax):
            scale = steps.aggregator.scale
            private["moments_epsilon"] = vote_costs.moments_epsilon(
                steps.votes, scale, self.delta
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
        steps = self._gaussian_steps()
        smooth.release_cost(beta, 1.0, order)
        rdp, by_distance = steps.at_order(order)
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
        steps = self._gaussian_steps()
        if not self._answers_known:
            raise errors.SettingsError(
                "A release needs to know which queries were answered, as the chances of "
                "an answer depend on the votes too. Give them as `answered`."
            )
        order = errors.positive("order", order)
        beta = 0.4 / order if beta is None else beta
        sigma_ss = math.sqrt(2 * order) if sigma_ss is None else sigma_ss
        fixed = smooth.release_cost(beta, sigma_ss, order) - math.log(self.delta) / (
            order - 1
        )
        if sigma_ss < 1:  # The sampler's tails must cover a shift of one sensitivity.
            raise errors.SettingsError(
                f"sigma_ss must be at least 1, got {sigma_ss:g}."
            )
        rdp, sensitivity = self.smooth_sensitivity(order=order, beta=beta)
        noisy = rdp + sensitivity * sigma_ss * float(randomness.normal(key, ()))
        charges = steps.aggregator.charges(self.queries, self.max_answers)
        worst = sum(
            n * order * (e.l2_sensitivity / e.stddev) ** 2 / 2 for e, n in charges
        )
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

    def plot(self) -> "Figure":
        """Draws both epsilons against the number of queries. The plot is private."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.8), layout="constrained")
        axes = figure.subplots()
        counts = _spaced(self.queries, self.max_answers)
        axes.plot(
            counts, [self._worst_case(int(n)) for n in counts], label="worst case"
        )
        if self._steps is not None:
            asked = np.arange(1, len(self.epsilons) + 1)
            axes.plot(asked, self.epsilons, label="given these votes (private)")
        axes.set(
            xlabel="queries", ylabel=f"epsilon at delta {self.delta:g}", ylim=(0, None)
        )
        axes.set_title("Private: do not publish")
        axes.legend()
        return figure

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Writes the plot as a PNG image that only its owner can read."""
        storage.write_figure(Path(path), self.plot(), private=True, kind="account")


def _scores(aggregator: Priced, votes: np.ndarray, student: Any) -> np.ndarray | None:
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


def _given_answers(answered: Any, queries: int, cap: int) -> np.ndarray:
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


def _steps(
    aggregator: Any, votes: np.ndarray, answered: Any, cap: int, student: Any
) -> Steps:
    """Returns the steps that were taken, or are expected, by an analysed aggregator."""
    scores = _scores(aggregator, votes, student)
    if scores is None:
        if answered is not None and not np.all(np.asarray(answered)[:cap]):
            raise errors.SettingsError(
                "An aggregator without a threshold answers every query."
            )
        return Steps(aggregator, votes[:cap], None, np.ones(cap))
    if answered is None:
        weights = special.ndtr((scores - aggregator.threshold) / aggregator.sigma1)
    else:
        weights = _given_answers(answered, len(votes), cap)
    return Steps(aggregator, votes[: len(weights)], scores[: len(weights)], weights)


def account(
    votes: Any,
    aggregator: Priced,
    *,
    delta: float,
    answered: Any = None,
    max_answers: int | None = None,
    student: Any = None,
) -> VoteAnalysis:
    """Computes the privacy cost of answering queries from teachers' votes, as in PATE.

    PATE is Private Aggregation of Teacher Ensembles. The result has both the worst-case
    epsilon and the data-dependent one.

    >>> analysis = account([[250, 0]] * 100, mechanisms.GNMax(sigma=52.76), delta=1e-5)
    >>> round(analysis.worst_case_epsilon, 3), analysis.data_dependent_epsilon < 1
    (1.0, True)

    Args:
      votes: int[queries, classes].
      aggregator: The rule that answers them. `LNMax`, `GNMax`, `ConfidentGNMax` and
        `InteractiveGNMax` have a data-dependent analysis. Any other, and a subclass
        that overrides anything, is priced by its `charges`: each figure is the worst case.
      delta: Above 0.
      answered: For an aggregator with a threshold, which queries the teachers answered.
        Without it each answer's cost is weighted by its chance, as in the papers.
      max_answers: The cap at which querying stops, if one was fixed in advance.
      student: [queries, classes] of probabilities, for Interactive-GNMax.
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

    steps = None
    if is_analysed(aggregator):
        steps = _steps(aggregator, votes, answered, cap, student)
        answers = steps.answered.sum()
        epsilons = steps.epsilons(delta)
    else:
        answers = cap
        if answered is not None:
            answers = _given_answers(answered, queries, cap).sum()
        epsilons = _worst_cases(aggregator, queries, cap, delta)
    return VoteAnalysis(
        queries=queries,
        max_answers=cap,
        delta=delta,
        expected_answered=float(answers),
        epsilons=epsilons,
        _aggregator=aggregator,
        _teachers=int(votes[0].sum()),
        _steps=steps,
        _answers_known=answered is not None or steps is None or steps.scores is None,
    )
