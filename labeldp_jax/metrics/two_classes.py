"""Binary metrics: AUC, accuracy, calibration and lift, from one histogram of positive rows."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from labeldp_jax.base import Json
from labeldp_jax.metrics import bins as binning
from labeldp_jax.metrics import intervals, rare_events
from labeldp_jax.metrics.base import Answer, Question
from labeldp_jax.metrics.losses import Loss

_SHARE_OF_LOSS = 0.25
_STEPS = 64  # The slices of each bin.


def _entropy(rate: float) -> float:
    return float(special.entr([rate, 1 - rate]).sum())


class TwoClasses:
    """A `Metric` of a binary classifier. Scores outside [0, 1] count by their order alone.

    Args:
      scores: float[rows].
      epsilon: What this model may spend on a row, which decides how many bins pay.
      threshold: If given, precision and recall are measured for the scores from this one up.
        Probabilities then get their average precision too.
    """

    def __init__(
        self,
        scores: np.ndarray,
        epsilon: float = math.inf,
        threshold: float | None = None,
    ) -> None:
        self._rows = len(scores)
        self._threshold = threshold
        self._shown = binning.Bins.at(scores, binning.tail_cuts(scores, epsilon))
        self._bins = self._shown
        self._loss = None
        if rare_events.are_probabilities(scores):
            self._first_yes = np.searchsorted(self._shown.scores, [0.5], "right")
            self._bins = self._shown.cut(self._first_yes)
            self._loss = Loss.log_loss("loss", np.column_stack([1 - scores, scores]))
        if threshold is not None:
            self._first_flagged = np.searchsorted(self._shown.scores, [threshold])
            self._flagged = int(np.count_nonzero(scores >= threshold))
            self._bins = self._bins.cut(self._first_flagged)
            if self._loss:
                self._bins = rare_events.finer(self._bins, epsilon)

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
        if self._loss:
            loss = self._loss.mean(answers, self._rows)
            scale = _entropy(self._shown.means @ self._shown.sizes / self._rows)
            estimates["accuracy"] = self._accuracy(positives)
            estimates["log_loss"] = loss.estimate(self._loss.bound, scale)
        about: Json = {}
        if self._threshold is not None:
            estimates |= self._of_flagged(positives)
            about = {"threshold": self._threshold, "flagged": self._flagged}
        constant = self._constant(positives)
        return {
            **{name: estimate._asdict() for name, estimate in estimates.items()},
            **about,
            "constant": {
                name: constant[name] for name in constant if name in estimates
            },
            "rate": rate._asdict(),
            "calibration": self._calibration(positives),
            "lift": self._lift(positives),
        }

    def _constant(self, positives: Answer) -> dict[str, float | None]:
        """Returns the measures of the best constant, which follow from the rate."""
        rate = float(np.clip(positives.sums.sum() / self._rows, 0, 1))
        noise = positives.noise.sum() / self._rows**2
        rarer = min(rate, 1 - rate)
        figures = {
            "accuracy": 1 - rarer,
            "log_loss": _entropy(rate),
            "average_precision": rate,
        }
        return {"auc": 0.5} | {
            name: intervals.if_precise(figure, noise, 2 * rarer)
            for name, figure in figures.items()
        }

    def _from(self, place: int) -> np.ndarray:
        """Returns 1 for each sum of a bin that begins at this place or later, and else 0."""
        return np.repeat(self._bins.starts >= place, 2).astype(float)

    @staticmethod
    def _rate(positives: Answer, mask: np.ndarray, rows: int) -> intervals.Estimate:
        noise = mask @ positives.noise @ mask
        return intervals.share_of_rows(
            mask @ positives.sums, rows, noise, positives.design_effect
        )

    def _recall(self, positives: Answer, place: int) -> intervals.Estimate:
        """Estimates the share of the positives whose scores are at this place or later."""
        both = np.array([self._from(place), self._from(0)])
        part, whole = both @ positives.sums
        noise = both @ positives.noise @ both.T
        return intervals.proportion(part, whole, noise, whole / positives.design_effect)

    def _of_flagged(self, positives: Answer) -> dict[str, intervals.Estimate]:
        """Estimates precision and recall at the threshold, and any average precision."""
        (first,) = self._first_flagged
        estimates = {
            "precision": self._rate(positives, self._from(first), self._flagged),
            "recall": self._recall(positives, first),
        }
        if self._loss:
            rows, to_positives = self._slices
            estimates["average_precision"] = rare_events.average_precision(
                rows[::-1], to_positives[::-1], positives
            )
        return estimates

    def _accuracy(self, positives: Answer) -> intervals.Estimate:
        first_yes = self._first_yes[0]
        signs = 2 * self._from(first_yes) - 1
        hits = self._bins.counts[:first_yes].sum() + signs @ positives.sums
        noise = signs @ positives.noise @ signs
        return intervals.share_of_rows(hits, self._rows, noise, positives.design_effect)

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
            lift = intervals.mapped(self._recall(positives, start), (1 / top).__mul__)
            lifts.append({"top": top, **lift._asdict()})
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
            self._auc_trials(positives.sums) / positives.design_effect,
        )

    @functools.cached_property
    def _slices(self) -> tuple[np.ndarray, np.ndarray]:
        """Thin slices of the bins: their rows, and the map from the sums to their positives.

        It takes the chance of a positive to be linear within each bin.
        """
        bins = self._bins
        steps = bins.of_scores * (_STEPS + 1) + (bins.along * _STEPS).astype(int)
        rows = np.bincount(steps, bins.counts)
        used = np.flatnonzero(rows)
        along = np.bincount(steps, bins.counts * bins.along)[used] / rows[used]
        weights = np.zeros((len(used), len(bins.starts), 2))
        weights[np.arange(len(used)), used // (_STEPS + 1)] = np.c_[1 - along, along]
        in_sums = weights.reshape(len(used), -1)
        of_rows = rows[used, None] * in_sums
        return rows[used], of_rows @ np.linalg.pinv(in_sums.T @ of_rows)

    def _auc_trials(self, sums: np.ndarray) -> float:
        """Returns A (1 - A) over the variance of the AUC A (DeLong et al., 1988)."""
        rows, to_positives = self._slices
        chances = (to_positives @ sums / rows).clip(0, 1)
        # A row more of each class, spread over all ranks, stands for the unseen outliers.
        yes = rows * (chances + 1 / self._rows)
        no = rows * (1 - chances + 1 / self._rows)
        beaten = (no.cumsum() - no / 2) / no.sum()
        beaten_by = 1 - (yes.cumsum() - yes / 2) / yes.sum()
        auc = yes @ beaten / yes.sum()
        variance = yes @ np.square(beaten - auc) / yes.sum() ** 2
        variance += no @ np.square(beaten_by - auc) / no.sum() ** 2
        return float(auc * (1 - auc) / (variance + 1e-30))
