"""Regression metrics: squared error and calibration, for a number in a public range."""

import math
from collections.abc import Mapping

import numpy as np

from labeldp_jax.base import Json
from labeldp_jax.metrics import bins as binning
from labeldp_jax.metrics import intervals
from labeldp_jax.metrics.base import Answer, Question
from labeldp_jax.metrics.losses import Loss, Mean

_QUANTILES = (0.2, 0.4, 0.6, 0.8)


def _squared_error(name: str, guesses: np.ndarray, low: float, high: float) -> Loss:
    bound = max(guesses.max() - low, high - guesses.min()) ** 2
    return Loss(name, lambda labels: np.square(labels - guesses[:, None]), float(bound))


def _roots(squared: intervals.Estimate) -> Json:
    return {name: math.sqrt(figure) for name, figure in squared._asdict().items()}


def _explained(
    error: float, spread: float, covariance: np.ndarray
) -> intervals.Estimate:
    value, low, high = intervals.ratio(error, spread, covariance)
    return intervals.Estimate(*(r if r is None else 1 - r for r in (value, high, low)))


def _r2(error: Mean, spread: Mean) -> intervals.Estimate:
    """Estimates R^2, taking a row's two squares to be correlated as for Gaussian errors."""
    smaller, larger = sorted([error.value, spread.value])
    correlation = smaller / larger if smaller > 0 else 0
    shared = correlation * math.sqrt(error.sampling * spread.sampling)
    covariance = np.array(
        [
            [error.sampling + error.noise, shared],
            [shared, spread.sampling + spread.noise],
        ]
    )
    return _explained(error.value, spread.value, covariance)


class Numbers:
    """A `Metric` of squared error, for labels that have been clipped to [low, high]."""

    def __init__(self, predictions: np.ndarray, low: float, high: float) -> None:
        self._rows = len(predictions)
        self._predictions = predictions
        self._low = low
        self._span = high - low
        self._bins = binning.Bins.at(predictions, _QUANTILES)
        mean = self._bins.means @ self._bins.sizes / self._rows
        self._centre = float(np.clip(mean, low, high))
        self._error = _squared_error("error", predictions, low, high)
        self._spread = _squared_error("spread", np.array([self._centre]), low, high)

    def questions(self) -> dict[str, Question]:
        plain = binning.in_one(self._rows)
        return {
            "labels": Question(
                lambda labels: (labels - self._low) / self._span,
                self._bins.flat_weights(),
                0.2,
            ),
            **self._error.questions(plain, 0.55),
            **self._spread.questions(plain, 0.25),
        }

    def _variance(self, answers: Mapping[str, Answer]) -> Mean:
        """Returns the labels' mean square about their own mean."""
        labels = answers["labels"]
        unit = self._span / self._rows
        gap = self._low + unit * labels.sums.sum() - self._centre
        noise = unit**2 * labels.noise.sum()
        spread = self._spread.mean(answers, self._rows)
        return spread._replace(
            value=max(spread.value - max(gap**2 - noise, 0), 0),
            noise=spread.noise + 4 * gap**2 * noise,
        )

    def _calibration(self, labels: Answer, error: float) -> list[Json]:
        """Returns each bin's mean label, taking labels to vary as all rows' errors do."""
        sizes = self._bins.sizes
        means = self._low + self._span * labels.sums / sizes
        variances = error / sizes + labels.noise.diagonal() * (self._span / sizes) ** 2
        high = self._low + self._span
        return [
            {"rows": int(rows), "predicted": float(predicted)}
            | intervals.around(mean, variance, self._low, high)._asdict()
            for rows, predicted, mean, variance in zip(
                sizes, self._bins.means, means, variances, strict=True
            )
        ]

    def measures(self, answers: Mapping[str, Answer]) -> Json:
        error = self._error.mean(answers, self._rows)
        variance = self._variance(answers)
        return {
            "rmse": _roots(self._error.estimate(answers, self._rows)),
            "r2": _r2(error, variance)._asdict(),
            "constant": {"rmse": math.sqrt(variance.value), "r2": 0.0},
            "calibration": self._calibration(answers["labels"], error.value),
        }

    def of_moments(self, moments: np.ndarray) -> Json:
        """Returns the `measures` from a randomizer's `moments` of each label.

        Its estimate of a label's square may be biased, so the intervals allow for the worst.
        """
        values, squares, biases = moments.T
        guesses = self._predictions
        mean = float(np.clip(values.mean(), self._low, self._low + self._span))
        errors = squares - 2 * guesses * values + guesses**2
        spreads = squares - 2 * mean * values + mean**2
        covariance = np.cov(errors, spreads, ddof=0) / max(self._rows - 1, 1)
        squared, r2 = [], []
        for bias in biases.mean() * np.array([0, -1, 1]):
            error, spread = errors.mean() + bias, spreads.mean() + bias
            bound = self._error.bound
            squared.append(intervals.around(error, covariance[0, 0], 0, bound))
            r2.append(_explained(error, spread, covariance))
        weights = self._bins.flat_weights()
        scaled = (values - self._low) / self._span
        sums = scaled @ weights
        scatter = np.square(scaled) @ weights - sums**2 / self._bins.sizes
        return {
            "rmse": _roots(intervals.spanning(squared)),
            "r2": intervals.spanning(r2)._asdict(),
            "constant": {"rmse": math.sqrt(max(spreads.mean(), 0)), "r2": 0.0},
            "calibration": self._calibration(Answer(sums, np.diag(scatter)), 0),
        }
