"""`account`: PATE's privacy analysis of votes from an array or a file, and its plot."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import storage
from labeldp_jax.accounting.events import Priced
from labeldp_jax.data.numpy_files import read_votes
from labeldp_jax.methods import pate_analysis

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class VoteAnalysis(pate_analysis.Analysis):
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

    def plot(self) -> "Figure":
        """Draws both epsilons against the number of queries. The plot is private."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.8), layout="constrained")
        axes = figure.subplots()
        counts, worst_cases, epsilons = self._curves()
        axes.plot(counts, worst_cases, label="worst case")
        if epsilons is not None:
            asked = np.arange(1, len(epsilons) + 1)
            axes.plot(asked, epsilons, label="given these votes (private)")
        axes.set(
            xlabel="queries", ylabel=f"epsilon at delta {self.delta:g}", ylim=(0, None)
        )
        axes.set_title("Private: do not publish")
        axes.legend()
        return figure

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Writes the plot as a PNG image that only its owner can read."""
        storage.write_figure(Path(path), self.plot(), private=True, kind="account")


def account(
    votes: ArrayLike | os.PathLike[str],
    aggregator: Priced,
    *,
    delta: float,
    answered: ArrayLike | None = None,
    max_answers: int | None = None,
    student: ArrayLike | None = None,
) -> VoteAnalysis:
    """Computes the privacy cost of answering queries from teachers' votes, as in PATE.

    PATE is Private Aggregation of Teacher Ensembles. The result has both the worst-case
    epsilon and the data-dependent one.

    >>> from labeldp_jax import mechanisms
    >>> analysis = account([[250, 0]] * 100, mechanisms.GNMax(sigma=52.76), delta=1e-5)
    >>> round(analysis.worst_case_epsilon, 3), analysis.data_dependent_epsilon < 1
    (1.0, True)

    Args:
      votes: int[queries, classes], or an .npy file of them.
      aggregator: The rule that answers them. `LNMax`, `GNMax`, `ConfidentGNMax` and
        `InteractiveGNMax` have a data-dependent analysis. Any other, and a subclass
        that overrides anything, is priced by its `charges`: each figure is the worst case.
      delta: Above 0.
      answered: For an aggregator with a threshold, which queries the teachers answered.
        Without it each answer's cost is weighted by its chance, as in the papers.
      max_answers: The cap at which querying stops, if one was fixed in advance.
      student: [queries, classes] of probabilities, for Interactive-GNMax.
    """
    analysis = pate_analysis.account(
        read_votes(votes),
        aggregator,
        delta=delta,
        answered=answered,
        max_answers=max_answers,
        student=student,
    )
    return VoteAnalysis(**vars(analysis))
