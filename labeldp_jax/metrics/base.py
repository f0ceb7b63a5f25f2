"""The protocols of private evaluation.

A `Question` is a weighted sum over the labels. A `Metric` lists the questions that its measures
need, and a `Source` answers them, exactly or with noise.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from labeldp_jax.base import Json

Value = Callable[[np.ndarray], np.ndarray]
"""Maps [rows, k] of labels, k candidates for each row, to [rows, k] of values in [0, 1]."""


class Question(NamedTuple):
    """A linear query: weighted sums over the rows of a value that each label decides.

    Attributes:
      weights: [rows, sums], public. Each row's add up to 1.
      share: How much of the budget it deserves, beside its metric's other questions.
    """

    value: Value
    weights: sparse.csr_array
    share: float


class Answer(NamedTuple):
    """Estimated sums, and the covariance of their errors given the rows and true labels.

    Attributes:
      design_effect: Multiplies the variance of sampling, if the rows were not drawn one by one.
    """

    sums: np.ndarray
    noise: np.ndarray
    design_effect: float = 1.0

    def toward(self, guess: float, deviations: float) -> float:
        """Returns the total nearest to `guess` within so many `deviations` of the noisy one."""
        total = self.sums.sum()
        margin = deviations * np.sqrt(max(self.noise.sum(), 0))
        return float(np.clip(guess, total - margin, total + margin))


class Metric(Protocol):
    """The protocol of a metric, which measures one model's predictions."""

    def questions(self) -> Mapping[str, Question]:
        """Returns the questions that the measures need, by name. Their shares add up to 1."""

    def measures(self, answers: Mapping[str, Answer]) -> Json:
        """Returns each measure with its interval, and under `constant` the baseline's."""


class Source(Protocol):
    """The protocol of a source, which answers questions about some rows' labels."""

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """Returns an answer to each question, all from one use of the labels."""


def design_effect(groups: np.ndarray | None) -> float:
    """Returns Kish's factor on a mean's variance, if all the rows of one group are alike.

    That is the worst case. How alike they really are is a secret of the labels.
    """
    if groups is None:
        return 1.0
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes @ sizes / sizes.sum())


def judge(
    source: Source, metrics: Sequence[Metric], groups: np.ndarray | None = None
) -> list[Json]:
    """Returns each metric's measures. They share whatever the source spends.

    Args:
      groups: Each row's person. The intervals then allow for sampling whole persons.
    """
    asked = [metric.questions() for metric in metrics]
    questions = itertools.chain.from_iterable(named.values() for named in asked)
    effect = design_effect(groups)
    answers = (a._replace(design_effect=effect) for a in source.answer([*questions]))
    return [
        metric.measures({name: next(answers) for name in named})
        for metric, named in zip(metrics, asked, strict=True)
    ]
