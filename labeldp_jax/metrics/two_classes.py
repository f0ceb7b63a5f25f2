"""Binary metrics: AUC, accuracy, calibration and lift, from one histogram of positive rows."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from labeldp_jax.base import Json
from labeldp_jax.metrics import bins as binning
from labeldp_jax.metrics import intervals
from labeldp_jax.metrics.base import Answer, Question
from labeldp_jax.metrics.losses import Loss

_SHARE_OF_LOSS = 0.25
_STEPS = 64  # In each bin, for the variance of the AUC.


class TwoClasses:
    """A `Metric` of a binary classifier. Scores outside [0, 1] count by their order alone.

    Args:
      scores: float[rows].
      epsilon: What this model may spend on a row, which decides how many bins pay.
    """

    def __init__(self, scores: np.ndarray, epsilon: float = math.inf) -> None:
        self._rows = len(scores)
        self._shown = binning.Bins.at(scores, binning.tail_cuts(scores, epsilon))
        self._bins = self._shown
        self._loss = None
        if scores.min() >= 0 and scores.max() <= 1:
            self._first_yes = np.searchsorted(self._shown.scores, [0.5], "right")
            self._bins = self._shown.cut(self._first_yes)
            self._loss = Loss.log_loss("loss", np.column_stack([1 - scores, scores]))

    def questions(self) -> dict[str, Question]:
        asked = {}
        if self._loss:
            asked = self._loss.questions(binning.in_one(self._rows), _SHARE_OF_LOSS)
        share = 1 - sum(question.share for question in asked.values())
        positives = Question(np.asarray, self._bins.sloped_weights(), share)
        return {"positives": positives, **asked}

    def measures(self, answers: Mapping[str, Answer]) -> Json:
        positives = answers["positives"]
        rate = self._rate(positives, self._from(0), self._rows)
        estimates = {"auc": self._auc(positives)}
        constant = {"auc": 0.5}
        if self._loss:
            estimates["accuracy"] = self._accuracy(positives)
            estimates["log_loss"] = self._loss.estimate(answers, self._rows)
            shares = np.array([0, 1]) + np.array([1, -1]) * (rate.value or 0)
            constant["accuracy"] = float(shares.max())
            constant["log_loss"] = float(special.entr(shares).sum())
        return {
            **{name: estimate._asdict() for name, estimate in estimates.items()},
            "constant": constant,
            "rate": rate._asdict(),
            "calibration": self._calibration(positives),
            "lift": self._lift(positives),
        }

    def _from(self, place: int) -> np.ndarray:
        """Returns 1 for each sum of a bin that begins at this place or later, and else 0."""
        return np.repeat(self._bins.starts >= place, 2).astype(float)

    @staticmethod
    def _rate(positives: Answer, mask: np.ndarray, rows: int) -> intervals.Estimate:
        noise = mask @ positives.noise @ mask
        return intervals.share_of_rows(mask @ positives.sums, rows, noise)

    def _accuracy(self, positives: Answer) -> intervals.Estimate:
        first_yes = self._first_yes[0]
        signs = 2 * self._from(first_yes) - 1
        hits = self._bins.counts[:first_yes].sum() + signs @ positives.sums
        noise = signs @ positives.noise @ signs
        return intervals.share_of_rows(hits, self._rows, noise)

    def _calibration(self, positives: Answer) -> list[Json]:
        shown = self._shown
        later = np.array([*map(self._from, [*shown.starts, len(shown.scores)])])
        return [
            {"rows": int(rows), "predicted": float(mean)}
            | self._rate(positives, mask, rows)._asdict()
            for mask, rows, mean in zip(
                later[:-1] - later[1:], shown.sizes, shown.means, strict=True
            )
        ]

    def _lift(self, positives: Answer) -> list[Json]:
        """Returns the rate among the highest scores over the rate among all."""
        lifts = []
        for start in self._shown.starts[:0:-1]:
            top = float(self._shown.counts[start:].sum() / self._rows)
            both = np.array([self._from(start), self._from(0)])
            part, whole = both @ positives.sums
            recall = intervals.proportion(part, whole, both @ positives.noise @ both.T)
            figures = {name: v / top for name, v in recall._asdict().items()}
            lifts.append({"top": top, **figures})
        return lifts

    def _auc(self, positives: Answer) -> intervals.Estimate:
        """Estimates the AUC: 1/2 + sum(rank - 1/2) / (P (1 - P / rows)) over P positives."""
        count = float(np.clip(positives.sums.sum(), 0, self._rows))
        rate = count / self._rows
        pairs = count * (1 - rate)
        offsets = self._bins.ends.ravel() - 0.5
        by_pairs = np.full(len(offsets), 1 - 2 * rate)
        slopes = np.array([offsets + by_pairs / 2, by_pairs])
        return intervals.proportion(
            offsets @ positives.sums + pairs / 2,
            pairs,
            slopes @ positives.noise @ slopes.T,
            self._auc_trials(positives.sums),
        )

    @functools.cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Thin slices of the bins: the rows of each, and their mean weight in each sum."""
        bins = self._bins
        steps = bins.of_scores * (_STEPS + 1) + (bins.along * _STEPS).astype(int)
        rows = np.bincount(steps, bins.counts)
        used = np.flatnonzero(rows)
        along = np.bincount(steps, bins.counts * bins.along)[used] / rows[used]
        weights = np.zeros((len(used), len(bins.starts), 2))
        weights[np.arange(len(used)), used // (_STEPS + 1)] = np.c_[1 - along, along]
        return rows[used], weights.reshape(len(used), -1)

    def _auc_trials(self, sums: np.ndarray) -> float:
        """Returns A (1 - A) over the variance of the AUC A (DeLong et al., 1988).

        It takes the chance of a positive to be linear within each bin.
        """
        rows, weights = self._steps
        at_ends = np.linalg.pinv(weights.T @ (rows[:, None] * weights)) @ sums
        chances = (weights @ at_ends).clip(0, 1)
        # A row more of each class, spread over all ranks, stands for the unseen outliers.
        yes = rows * (chances + 1 / self._rows)
        no = rows * (1 - chances + 1 / self._rows)
        beaten = (no.cumsum() - no / 2) / no.sum()
        beaten_by = 1 - (yes.cumsum() - yes / 2) / yes.sum()
        auc = yes @ beaten / yes.sum()
        variance = yes @ np.square(beaten - auc) / yes.sum() ** 2
        variance += no @ np.square(beaten_by - auc) / no.sum() ** 2
        return float(auc * (1 - auc) / (variance + 1e-30))
