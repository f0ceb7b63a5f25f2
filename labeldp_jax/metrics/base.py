"""Defines the protocols of private evaluation.

A `Question` is a weighted sum over the labels. A `Metric` lists the questions that its metrics
need, and a `Source` answers them, exactly or with noise.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

Json = dict[str, Any]

Value = Callable[[np.ndarray], np.ndarray]
"""Maps [rows, k] of labels, k candidates for each row, to [rows, k] of values in [0, 1]."""


class Question(NamedTuple):
    """Asks for weighted sums over the rows of a value that each label decides.

    Attributes:
      weights: [rows, sums], public. Each row's add up to 1.
      share: How much of the budget it deserves, beside its rubric's other questions.
    """

    value: Value
    weights: sparse.csr_array
    share: float


class Answer(NamedTuple):
    """Estimated sums, and the covariance of their errors given the rows and true labels."""

    sums: np.ndarray
    noise: np.ndarray

    def toward(self, guess: float, deviations: float) -> float:
        """Returns the total nearest to `guess` that the noise could have turned into this."""
        total = self.sums.sum()
        margin = deviations * np.sqrt(max(self.noise.sum(), 0))
        return float(np.clip(guess, total - margin, total + margin))


class Metric(Protocol):
    """How one model's predictions are judged."""

    def questions(self) -> Mapping[str, Question]:
        """Returns what it must know. The shares add up to 1."""

    def measures(self, answers: Mapping[str, Answer]) -> Json:
        """Returns each measure with its interval, and under `constant` the baseline's."""


class Source(Protocol):
    """What is known, or may be asked, of some rows' labels."""

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """Answers them all at once."""


def judge(source: Source, rubrics: Sequence[Metric]) -> list[Json]:
    """Returns each rubric's measures. They share whatever the source spends."""
    asked = [rubric.questions() for rubric in rubrics]
    questions = itertools.chain.from_iterable(own.values() for own in asked)
    answers = iter(source.answer([*questions]))
    return [
        rubric.measures({name: next(answers) for name in own})
        for rubric, own in zip(rubrics, asked, strict=True)
    ]
