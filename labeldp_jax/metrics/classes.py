"""Multiclass metrics: the accuracy, log loss and calibration of class probabilities."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from labeldp_jax.base import Json
from labeldp_jax.metrics import bins as binning
from labeldp_jax.metrics import intervals, rare_events
from labeldp_jax.metrics.base import Answer, Metric, Question
from labeldp_jax.metrics.losses import MIN_CHANCE, Loss
from labeldp_jax.metrics.two_classes import TwoClasses


class ManyClasses:
    """A `Metric` of accuracy by confidence, and of log loss.

    A count of each class would take most of the budget. So the constant to beat is the
    model's own mean prediction.
    """

    def __init__(self, probabilities: np.ndarray, epsilon: float = math.inf) -> None:
        self._rows = len(probabilities)
        self._likeliest = probabilities.argmax(1)[:, None]
        confidence = probabilities.max(1)
        self._bins = binning.Bins.at(confidence, binning.tail_cuts(confidence, epsilon))
        self._loss = Loss.log_loss("loss", probabilities)
        # Sorting keeps the order of the rows out of the last digits.
        self._shares = np.sort(probabilities, 0).mean(0).clip(MIN_CHANCE, 1)
        self._surprises = -np.log(self._shares)
        self._entropy = float(special.entr(self._shares).sum())

    def questions(self) -> dict[str, Question]:
        plain = binning.in_one(self._rows)
        scaled = self._surprises / self._surprises.max()
        commonest = self._shares.argmax()
        return {
            "hits": Question(self._likeliest.__eq__, self._bins.flat_weights(), 0.55),
            **self._loss.questions(plain, 0.35),
            "constant's hits": Question(
                lambda labels: labels == commonest, plain, 0.05
            ),
            "constant's loss": Question(scaled.take, plain, 0.05),
        }

    def _constant(self, answers: Mapping[str, Answer]) -> Json:
        """Returns the measures of a constant model that gives the mean prediction."""

        def mean(name: str, bound: float, scale: float) -> float | None:
            (total,), noise, _ = answers[name]
            unit = bound / self._rows
            value = unit * np.clip(total, 0, self._rows)
            return intervals.if_precise(value, unit**2 * noise.sum(), scale)

        return {
            "accuracy": mean("constant's hits", 1, 0.5),
            "log_loss": mean("constant's loss", self._surprises.max(), self._entropy),
        }

    def measures(self, answers: Mapping[str, Answer]) -> Json:
        hits = answers["hits"]
        accuracy = intervals.share_of_rows(
            hits.sums.sum(), self._rows, hits.noise.sum(), hits.design_effect
        )
        loss = self._loss.mean(answers, self._rows)
        by_bin = zip(
            hits.sums,
            self._bins.sizes,
            hits.noise.diagonal(),
            self._bins.means,
            strict=True,
        )
        return {
            "accuracy": accuracy._asdict(),
            "log_loss": loss.estimate(self._loss.bound, self._entropy)._asdict(),
            "constant": self._constant(answers),
            "calibration": [
                {"rows": int(rows), "predicted": float(confidence)}
                | intervals.share_of_rows(
                    count, rows, noise, hits.design_effect
                )._asdict()
                for count, rows, noise, confidence in by_bin
            ],
        }


def for_classes(probabilities: np.ndarray, epsilon: float = math.inf) -> Metric:
    """Returns the metric that suits [rows, classes] of probabilities."""
    if probabilities.shape[1] == 2:
        scores = probabilities[:, 1]
        return TwoClasses(scores, epsilon, rare_events.usual_threshold(scores))
    return ManyClasses(probabilities, epsilon)
