"""Sources of answers about labels. Only `Summed` spends anything."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from labeldp_jax import mechanisms
from labeldp_jax.metrics.base import Answer, Question

# A 95% interval reaches 2.12 deviations of Laplace noise, and 1.96 of Gaussian noise.
_FOR_HEAVY_TAILS = (2.12 / 1.96) ** 2

Summands = Callable[[np.ndarray], Iterator[mechanisms.Summand]]


def _for_each_class(question: Question, shape: tuple[int, ...]) -> np.ndarray:
    """Returns [rows, classes]: each row's value if its label were that class."""
    return np.asarray(
        question.value(np.broadcast_to(np.arange(shape[1]), shape)), float
    )


def _of_labels(question: Question, labels: np.ndarray) -> np.ndarray:
    return np.asarray(question.value(labels[:, None]), float)[:, 0]


class Exact(NamedTuple):
    """A `Source` of labels that were declared public."""

    labels: np.ndarray

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        sums = (_of_labels(q, self.labels) @ q.weights for q in questions)
        return [Answer(part, np.zeros((len(part), len(part)))) for part in sums]


class Randomized(NamedTuple):
    """A `Source` of randomized labels: [rows, classes] whose mean is the one-hot label."""

    one_hot: np.ndarray

    def _answer(self, question: Question) -> Answer:
        values = _for_each_class(question, self.one_hot.shape)
        weighted = self.one_hot * values
        estimates = weighted.sum(1)
        # The mean of the first square is the true one plus the variance.
        variances = np.square(estimates) - (weighted * values).sum(1)
        weights = question.weights
        noise = weights.T @ weights.multiply(variances[:, None])
        return Answer(estimates @ weights, noise.toarray())

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        return [*map(self._answer, questions)]


@dataclasses.dataclass(frozen=True, eq=False)
class Counted:
    """A `Source` of noisy class counts, for rows that lie bag after bag.

    A count does not say which rows of its bag had the class. Each row keeps its prediction,
    and takes an equal part of what the bag's predictions miss. So within a bag the model
    is believed, which matters little while a bag's predictions are alike.

    Attributes:
      probabilities: [rows, classes], by a model that did not see the row's bag.
      counts: [bags, classes].
      variance: That of the noise on one count, times its coupling.
    """

    probabilities: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray
    variance: float

    @functools.cached_property
    def _bag_means(self) -> sparse.csr_array:
        """The matrix that takes the mean over each bag, [bags, rows]."""
        weights = np.repeat(1 / self.sizes, self.sizes)
        starts = np.append(0, self.sizes.cumsum())
        return sparse.csr_array((weights, np.arange(len(weights)), starts))

    def _answer(self, question: Question) -> Answer:
        values = _for_each_class(question, self.probabilities.shape)
        sums = (values * self.probabilities).sum(1) @ question.weights
        noise = np.zeros((len(sums), len(sums)))
        expected = self.sizes[:, None] * (self._bag_means @ self.probabilities)
        # The sum over classes is public, so only their differences count.
        contrasts = values - values.mean(1, keepdims=True)
        for contrast, missed in zip(
            contrasts.T, (self.counts - expected).T, strict=True
        ):
            slopes = self._bag_means @ question.weights.multiply(contrast[:, None])
            sums += missed @ slopes
            noise += self.variance * (slopes.T @ slopes).toarray()
        return Answer(sums, noise)

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        return [*map(self._answer, questions)]


class Summed(NamedTuple):
    """A `Source` of secret labels, which answers all questions by one release.

    Attributes:
      release: Passes the true labels through the given function and `mechanism`, and pays.
    """

    mechanism: mechanisms.Sums
    release: Callable[[Summands], np.ndarray]

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        shares = np.array([question.share for question in questions], float)
        shares /= shares.sum()

        def summands(labels: np.ndarray) -> Iterator[mechanisms.Summand]:
            for question, share in zip(questions, shares, strict=True):
                values = _of_labels(question, labels)
                yield mechanisms.Summand(values, share * question.weights)

        ends = np.cumsum([question.weights.shape[1] for question in questions])
        parts = np.split(self.release(summands), ends[:-1])
        variance = _FOR_HEAVY_TAILS * self.mechanism.variance
        return [
            Answer(sums / share, np.eye(len(sums)) * variance / share**2)
            for sums, share in zip(parts, shares, strict=True)
        ]
