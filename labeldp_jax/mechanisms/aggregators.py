"""PATE's noisy aggregators (Papernot et al., 2017 and 2018).

`votes` is int[queries, classes]. Every teacher casts one vote a query, so a neighbour
moves at most one vote in each row.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import Event, GaussianEvent
from labeldp_jax.accounting.moved_vote import MovedVoteEvent
from labeldp_jax.mechanisms import counts

NO_ANSWER = -1

Charges = list[tuple[Event, int]]
"""Events, each with its number of repeats."""


class Answers(NamedTuple):
    """What an aggregator releases.

    Attributes:
      labels: A class for each query, or `NO_ANSWER`.
      from_teachers: Which queries the teachers answered.
    """

    labels: Any
    from_teachers: Any

    def capped(self, most: int) -> "Answers":
        """Returns what is released if querying stops at the teachers' answer `most`."""
        asked = self.from_teachers.cumsum() - self.from_teachers < most
        return Answers(
            jnp.where(asked, self.labels, NO_ANSWER), self.from_teachers & asked
        )


def cast_votes(logits: jax.Array) -> jax.Array:
    """Returns one class for each row: the first on a tie, and never one that is NaN.

    A row that is all NaN votes for the first class.
    """
    return jnp.where(jnp.isnan(logits), -jnp.inf, logits).argmax(-1).astype(jnp.int32)


def count_votes(predictions: Any, num_classes: int) -> np.ndarray:
    """Turns int[teachers, queries] of class positions into `votes`.

    >>> count_votes([[0, 2], [0, 1], [1, 1]], 3).tolist()
    [[2, 1, 0], [0, 2, 1]]
    """
    chosen = np.asarray(predictions)
    is_valid = chosen.ndim == 2 and chosen.size and chosen.dtype.kind in "iu"
    if not (is_valid and chosen.min() >= 0 and chosen.max() < num_classes):
        raise errors.DataError(
            f"Predictions must be [teachers, queries] of integers from 0 to {num_classes - 1}."
        )
    votes = np.zeros((chosen.shape[1], num_classes), np.int32)
    for row in chosen:
        votes[np.arange(len(row)), row] += 1
    return votes


def _check_sigma(aggregator: Any, name: str, reach: int = 1) -> None:
    sigma = errors.positive(name, getattr(aggregator, name))
    if not (least := reach * randomness.MIN_RELATIVE_STDDEV) <= sigma <= 1e30:
        raise errors.SettingsError(
            f"{name} must be from {least:g} to 1e30, got {sigma:g}."
        )
    object.__setattr__(aggregator, name, sigma)


def _all_answered(noisy: jax.Array) -> Answers:
    return Answers(noisy.argmax(-1).astype(jnp.int32), jnp.ones(len(noisy), bool))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LNMax:
    """The argmax after Laplace noise. Each answer is pure DP, at 2 / `scale`.

    Laplace noise is an integer part plus an independent fraction. The integer part
    is drawn exactly and gives the guarantee; the fraction is post-processing.
    """

    scale: float
    num_teachers: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", errors.positive("scale", self.scale))
        teachers = errors.integer("num_teachers", self.num_teachers, 1)
        object.__setattr__(self, "num_teachers", teachers)
        counts.check(2 / self.scale, teachers)

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost of so many queries and teachers' answers."""
        return [(MovedVoteEvent(2 / self.scale), min(queries, answers))]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers every query."""
        whole_key, fraction_key = jax.random.split(key)
        whole = counts.add_noise(whole_key, votes, 2 / self.scale, self.num_teachers)
        uniform = jax.random.uniform(fraction_key, (2, *votes.shape))
        fractions = -self.scale * jnp.log1p(uniform * np.expm1(-1 / self.scale))
        return _all_answered(
            whole - whole.max(-1, keepdims=True) + fractions[0] - fractions[1]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GNMax:
    """The argmax after Gaussian noise.

    >>> votes = jnp.array([[90, 10], [5, 95]])
    >>> GNMax(sigma=2).aggregate(randomness.secret_key(), votes).labels.tolist()
    [0, 1]
    """

    sigma: float

    def __post_init__(self) -> None:
        _check_sigma(self, "sigma")

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost of so many queries and teachers' answers."""
        return [(GaussianEvent(self.sigma, 2**0.5), min(queries, answers))]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers every query."""
        chex.assert_type(votes, int)
        return _all_answered(votes + self.sigma * randomness.normal(key, votes.shape))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Thresholded:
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
        """The most that one vote moves the score."""
        return 1

    def charges(self, queries: int, answers: int) -> Charges:
        """Returns the worst-case cost of so many queries and teachers' answers."""
        check = GaussianEvent(self.sigma1, self.reach)
        return [(check, queries), *GNMax(sigma=self.sigma2).charges(queries, answers)]

    def _answer(
        self, key: jax.Array, votes: jax.Array, scores: jax.Array, otherwise: Any
    ) -> Answers:
        check_key, answer_key = jax.random.split(key)
        noise = self.sigma1 * randomness.normal(check_key, scores.shape)
        passed = scores + noise >= self.threshold
        labels = GNMax(sigma=self.sigma2).aggregate(answer_key, votes).labels
        return Answers(jnp.where(passed, labels, otherwise), passed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfidentGNMax(_Thresholded):
    """Answers by GNMax at `sigma2` where the top count plus noise reaches `threshold`.

    Attributes:
      sigma1: The noise of that check.
      on_margin: Check the lead of the top count over the second instead.
    """

    on_margin: bool = False

    @property
    def reach(self) -> int:
        return 2 if self.on_margin else 1

    def scores(self, votes: Any) -> Any:
        """Returns what is compared with the threshold, for NumPy or JAX votes."""
        if not self.on_margin:
            return votes.max(-1)
        ordered = votes.__array_namespace__().sort(votes, axis=-1)
        return ordered[:, -1] - ordered[:, -2]

    def aggregate(self, key: jax.Array, votes: jax.Array) -> Answers:
        """Answers or abstains on each query."""
        return self._answer(key, votes, self.scores(votes), NO_ANSWER)


class StudentView(NamedTuple):
    """The votes that a student expects, and its own label or `NO_ANSWER`."""

    votes: Any
    labels: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class InteractiveGNMax(_Thresholded):
    """Answers by GNMax where some class has `threshold` more votes than expected.

    Attributes:
      confidence: Elsewhere a student that is surer than this keeps its own label.
    """

    confidence: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        confidence = errors.fraction("confidence", self.confidence)
        object.__setattr__(self, "confidence", confidence)

    def view(self, probabilities: Any, num_teachers: int) -> StudentView:
        """Rounds the student's probabilities, so that scores are exact integers."""
        shares = np.clip(np.nan_to_num(np.asarray(probabilities, float)), 0, 1)
        labels = np.where(
            shares.max(-1) > self.confidence, shares.argmax(-1), NO_ANSWER
        )
        expected = np.ceil(num_teachers * shares - 0.5)
        return StudentView(expected.astype(np.int32), labels.astype(np.int32))

    def scores(self, votes: Any, student: StudentView) -> Any:
        """Returns what is compared with the threshold."""
        chex.assert_equal_shape([votes, student.votes])
        return (votes - student.votes).max(-1).clip(0)

    def aggregate(
        self, key: jax.Array, votes: jax.Array, student: StudentView
    ) -> Answers:
        """Answers, defers to the student, or abstains on each query."""
        return self._answer(key, votes, self.scores(votes, student), student.labels)


Aggregator = LNMax | GNMax | ConfidentGNMax | InteractiveGNMax

AGGREGATORS = ("gnmax", "lnmax", "confident", "margin", "interactive")


def build_aggregator(
    aggregator: str | None,
    *,
    threshold: float | None,
    sigma1: float | None,
    sigma2: float,
    teachers: int,
) -> Aggregator:
    """Returns one of `AGGREGATORS`. For "lnmax", `sigma2` is the Laplace scale."""
    checks = (threshold, sigma1) != (None, None)
    name = aggregator or ("confident" if checks else "gnmax")
    if name not in AGGREGATORS:
        raise errors.SettingsError(
            f"Unknown aggregator {name!r}; use {', '.join(AGGREGATORS)}."
        )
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
