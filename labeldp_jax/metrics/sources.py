"""Sources of answers about labels. Only `Summed` spends anything."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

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
