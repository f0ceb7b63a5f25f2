"""The noisy aggregators of PATE, Private Aggregation of Teacher Ensembles.

Each turns the teachers' votes on a query into one private answer (Papernot et al., 2017
and 2018).
"""

import dataclasses
import typing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import GaussianEvent, vote_costs
from labeldp_jax.accounting.events import Charges
from labeldp_jax.accounting.moved_vote import MovedVoteEvent
from labeldp_jax.accounting.vote_costs import Array
from labeldp_jax.mechanisms import counts, tables
from labeldp_jax.mechanisms.voting import NO_ANSWER, Answers, as_votes


class StudentView(NamedTuple):
    """The student's side of an interactive query: the votes that it expects, and its label.

    The label is `NO_ANSWER` where the student is not confident.
    """

    votes: jax.Array | np.ndarray
    labels: jax.Array | np.ndarray


class _Analysed:
    """An aggregator with a data-dependent analysis: it costs less where teachers agree."""

    def private_renyi_dp(
        self, votes: Array, answered: Array, orders: np.ndarray, *student: StudentView
    ) -> Array:
        """Returns the data-dependent Renyi DP, [queries, orders]. It is PRIVATE."""
        if not is_analysed(self):
            raise errors.SettingsError(
                f"{type(self).__name__} overrides part of its parent, so it has no "
                "data-dependent analysis. An Accountant prices its worst case."
            )
        if isinstance(self, InteractiveGNMax) != bool(student):
            raise errors.SettingsError(
                "Interactive-GNMax needs the student's view, and no other takes it."
            )
        *queries, classes = as_votes(votes).shape
        if classes < 2 or answered.shape != (tuple(queries) or (1,)):
            raise errors.DataError(
                "Give votes for at least two classes, and one answer for each row of them."
            )
        checks = self._check_rdp(votes, orders, *student)
        return checks + answered[:, None] * self._answer_rdp(
            votes.reshape(-1, classes), orders
        )

    def _check_rdp(
        self, votes: Array, orders: np.ndarray, *student: StudentView
    ) -> Array | float:
        return 0.0

    def _answer_rdp(self, votes: Array, orders: np.ndarray) -> Array:
        raise NotImplementedError


def _check_sigma(aggregator: object, name: str, reach: int = 1) -> None:
    sigma = errors.positive(name, getattr(aggregator, name))
    if not (least := reach * randomness.MIN_RELATIVE_STDDEV) <= sigma <= 1e30:
        raise errors.SettingsError(
            f"{name} must be from {least:g} to 1e30, got {sigma:g}."
        )
    object.__setattr__(aggregator, name, sigma)


def _all_answered(noisy: jax.Array) -> Answers:
    return Answers(noisy.argmax(-1).astype(jnp.int32), jnp.ones(noisy.shape[:-1], bool))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LNMax(_Analysed):
    """The Laplace noisy max aggregator: adds Laplace noise to vote counts, and takes the argmax.

    It is the aggregator of Papernot et al. (2017). Each answer is pure DP, with an
    epsilon of 2 / `scale`.

    Laplace noise is an integer part plus an independent fraction. The integer part is
    drawn exactly and gives the guarantee; the fraction is post-processing.
    """

    scale: float
    num_teachers: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", errors.positive("scale", self.scale))
        teachers = errors.integer("num_teachers", self.num_teachers, 1)
        object.__setattr__(self, "num_teachers", teachers)
        counts.check(2 / self.scale, teachers)

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost, as (event, count) pairs, of these queries and answers."""
        return [(MovedVoteEvent(2 / self.scale), min(queries, answers))]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Returns the class with the most noisy votes, for every query."""
        votes = as_votes(votes)
        whole_key, fraction_key = jax.random.split(key)
        whole = counts.add_noise(whole_key, votes, 2 / self.scale, self.num_teachers)
        uniform = jax.random.uniform(fraction_key, (2, *votes.shape))
        fractions = -self.scale * jnp.log1p(uniform * np.expm1(-1 / self.scale))
        return _all_answered(
            whole - whole.max(-1, keepdims=True) + fractions[0] - fractions[1]
        )

    def _answer_rdp(self, votes: Array, orders: np.ndarray) -> Array:
        log_q = vote_costs.lnmax_log_q(votes, self.scale / (1 - tables.RING_MARGIN))
        return vote_costs.pure_rdp(log_q, 2 / self.scale, orders)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GNMax(_Analysed):
    """The Gaussian noisy max aggregator: adds Gaussian noise to vote counts, and takes the argmax.

    It is from Papernot et al. (2018). `sigma` is the standard deviation of the noise.

    >>> votes = jnp.array([[90, 10], [5, 95]])
    >>> GNMax(sigma=2).aggregate(randomness.secret_key(), votes).labels.tolist()
    [0, 1]
    """

    sigma: float

    def __post_init__(self) -> None:
        _check_sigma(self, "sigma")

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost, as (event, count) pairs, of these queries and answers."""
        return [(GaussianEvent(self.sigma, 2**0.5), min(queries, answers))]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Returns the class with the most noisy votes, for every query."""
        votes = as_votes(votes)
        key = randomness.unshared(key, votes)
        return _all_answered(votes + self.sigma * randomness.normal(key, votes.shape))

    def _answer_rdp(self, votes: Array, orders: np.ndarray) -> Array:
        log_q = vote_costs.gnmax_log_q(votes, self.sigma)
        return vote_costs.gaussian_rdp(log_q, self.sigma, orders)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Thresholded(_Analysed):
    """GNMax at `sigma2`, where a score plus noise of `sigma1` reaches `threshold`."""

    threshold: float
    sigma1: float
    sigma2: float

    def __post_init__(self) -> None:
        threshold = errors.non_negative("threshold", self.threshold)
        object.__setattr__(self, "threshold", threshold)
        _check_sigma(self, "sigma1", self.reach)
        _check_sigma(self, "sigma2")

    @property
    def reach(self) -> int:
        """The sensitivity of the score: the most that one changed vote moves it."""
        return 1

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost, as (event, count) pairs, of these queries and answers."""
        check = GaussianEvent(self.sigma1, self.reach)
        return [(check, queries), *GNMax(sigma=self.sigma2).charges(queries, answers)]

    def _answer(
        self, key: jax.Array, votes: jax.Array, scores: jax.Array, otherwise: ArrayLike
    ) -> Answers:
        key = randomness.unshared(key, scores)
        check_key, answer_key = jax.random.split(key)
        noise = self.sigma1 * randomness.normal(check_key, scores.shape)
        passed = scores + noise >= self.threshold
        labels = GNMax(sigma=self.sigma2).aggregate(answer_key, votes).labels
        return Answers(jnp.where(passed, labels, otherwise), passed)

    def _check_rdp(
        self, votes: Array, orders: np.ndarray, *student: StudentView
    ) -> Array:
        scores = self.scores(votes, *student).reshape(-1)  # type: ignore[attr-defined]
        return vote_costs.threshold_rdp(
            scores, self.threshold, self.sigma1, self.reach, orders
        )

    def _answer_rdp(self, votes: Array, orders: np.ndarray) -> Array:
        return GNMax(sigma=self.sigma2)._answer_rdp(votes, orders)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfidentGNMax(_Thresholded):
    """An aggregator that answers only the queries on which the teachers largely agree.

    It is Confident-GNMax (Gaussian noisy max) of Papernot et al. (2018). If the top
    vote count plus Gaussian noise reaches `threshold`, it answers as `GNMax` with noise
    `sigma2`. Otherwise it abstains.

    Attributes:
      sigma1: The standard deviation of the noise in the threshold check.
      on_margin: Check the lead of the top count over the second instead.
    """

    on_margin: bool = False

    @property
    def reach(self) -> int:
        """The sensitivity of the score: the most that one changed vote moves it."""
        return 2 if self.on_margin else 1

    def scores(self, votes: Array) -> Array:
        """Returns each query's top count, or its lead, from NumPy or JAX votes.

        This is what is compared with the threshold, before noise.
        """
        if not self.on_margin:
            return votes.max(-1)
        ordered = vote_costs.namespace(votes).sort(votes, axis=-1)
        return ordered[..., -1] - ordered[..., -2]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers or abstains on each query."""
        votes = as_votes(votes)
        return self._answer(key, votes, self.scores(votes), NO_ANSWER)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InteractiveGNMax(_Thresholded):
    """An aggregator that answers only the queries on which teachers and student disagree.

    It is Interactive-GNMax (Gaussian noisy max) of Papernot et al. (2018). If some
    class has `threshold` more votes than the student expects, after Gaussian noise of
    `sigma1`, it answers as `GNMax` with noise `sigma2`.

    Attributes:
      confidence: On other queries, a student whose top probability is above this keeps
        its own label.
    """

    confidence: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        confidence = errors.fraction("confidence", self.confidence)
        object.__setattr__(self, "confidence", confidence)

    def view(self, probabilities: ArrayLike, num_teachers: int) -> StudentView:
        """Turns the student's probabilities into the argument `student` of `aggregate`.

        It rounds them to expected vote counts, so that scores are exact integers.
        """
        xp = jnp if isinstance(probabilities, jax.core.Tracer) else np
        shares = xp.clip(xp.nan_to_num(xp.asarray(probabilities, float)), 0, 1)
        labels = xp.where(
            shares.max(-1) > self.confidence, shares.argmax(-1), NO_ANSWER
        )
        expected = xp.ceil(num_teachers * shares - 0.5)
        return StudentView(expected.astype(np.int32), labels.astype(np.int32))

    def scores(self, votes: Array, student: StudentView) -> Array:
        """Returns each query's largest excess of votes over what the student expects.

        This is what is compared with the threshold, before noise.
        """
        if student.votes.shape != votes.shape:
            raise errors.DataError(
                f"The student's view has shape {student.votes.shape}, "
                f"but the votes have {votes.shape}."
            )
        return (votes - student.votes).max(-1).clip(0)  # type: ignore[return-value]

    def aggregate(
        self, key: jax.Array, votes: jax.Array, student: StudentView
    ) -> Answers:
        """Answers, defers to the student, or abstains on each query."""
        votes = as_votes(votes)
        return self._answer(key, votes, self.scores(votes, student), student.labels)


Analysed = LNMax | GNMax | ConfidentGNMax | InteractiveGNMax


def is_analysed(aggregator: object) -> typing.TypeGuard[Analysed]:
    """Tells whether the data-dependent bounds were proved for `aggregator`.

    They hold for the four classes here, and for a subclass that overrides nothing.
    Having a field of the same name proves nothing.
    """
    classes = type(aggregator).__mro__
    ours = [c for c in classes if c in typing.get_args(Analysed)]
    if not ours:
        return False
    names = {name for name in dir(ours[0]) if not name.startswith("__")}
    names |= {field.name for field in dataclasses.fields(ours[0])}
    names |= {"__post_init__", "__getattribute__"}
    return all(names.isdisjoint(vars(c)) for c in classes if c not in ours[0].__mro__)


AGGREGATORS = ("gnmax", "lnmax", "confident", "margin", "interactive")


def check_name(name: object) -> None:
    """Raises unless `name` is one of `AGGREGATORS`."""
    if name not in AGGREGATORS:
        raise errors.SettingsError(
            f"Unknown aggregator {name!r}; use {', '.join(AGGREGATORS)}."
        )


def build_aggregator(
    aggregator: str | None,
    *,
    threshold: float | None,
    sigma1: float | None,
    sigma2: float,
    teachers: int,
) -> Analysed:
    """Returns one of `AGGREGATORS`. For "lnmax", `sigma2` is the Laplace scale."""
    checks = (threshold, sigma1) != (None, None)
    name = aggregator or ("confident" if checks else "gnmax")
    check_name(name)
    if name in ("gnmax", "lnmax"):
        if checks:
            raise errors.SettingsError(
                f"The aggregator {name} takes no threshold or sigma1."
            )
        return (
            GNMax(sigma=sigma2)
            if name == "gnmax"
            else LNMax(scale=sigma2, num_teachers=teachers)
        )
    if threshold is None or sigma1 is None:
        raise errors.SettingsError(
            f"The aggregator {name} needs a threshold and sigma1."
        )
    fields: Any = {"threshold": threshold, "sigma1": sigma1, "sigma2": sigma2}
    if name == "interactive":
        return InteractiveGNMax(**fields)
    return ConfidentGNMax(**fields, on_margin=name == "margin")
