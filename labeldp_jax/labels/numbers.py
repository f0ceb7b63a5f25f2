"""Labels that are numbers in a public range."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from labeldp_jax._exports import Deferred
from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError
from labeldp_jax.labels.base import Scores
from labeldp_jax.labels.families import FAMILIES, Array, Family, Spread

if TYPE_CHECKING:
    import jax
    from scipy import optimize

    from labeldp_jax import metrics
else:
    optimize = Deferred("scipy.optimize")
    metrics = Deferred("labeldp_jax.metrics")


LARGEST = 1e30
"""Of a score or a range, so that a square of a square is finite."""

MAX_LEVELLED = 50_000
"""So many rows are enough to set a model's mean prediction by."""

_NARROWEST = 1e-9  # Relative to its ends, so that float64 resolves the range.


@dataclasses.dataclass(frozen=True)
class NumberSpace:
    """A `LabelSpace` that clips labels to a range and scales that to [0, 1].

    A model has one output, which the `family` of the loss turns into a mean.
    """

    kind: ClassVar[str] = "numbers"
    outputs: ClassVar[int] = 1

    low: float
    high: float
    loss_name: str = "squared"

    @classmethod
    def of(cls, ends: Sequence[float], loss: str | None = None) -> Self:
        """Checks the user's range and loss."""
        is_pair = np.shape(ends) == (2,) and all(
            isinstance(end, numbers.Real) for end in ends
        )
        low, high = map(float, ends) if is_pair else (0.0, 0.0)
        least = max(1 / LARGEST, _NARROWEST * abs(low))
        if not (low >= -LARGEST and high <= LARGEST and high - low >= least):
            raise SettingsError(
                f"range must be two finite numbers, the lower first, as in 0,100; got {ends!r}."
            )
        if (loss := loss or "squared") not in FAMILIES:
            raise SettingsError(f"loss must be {' or '.join(FAMILIES)}, got {loss!r}.")
        if loss == "poisson" and low < 0:
            raise SettingsError("The loss poisson needs a range from 0 or above.")
        return cls(low, high, loss)

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def family(self) -> Family:
        return FAMILIES[self.loss_name]

    def describe(self) -> Json:
        return {"classes": None, "range": [self.low, self.high], "loss": self.loss_name}

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Maps the range to [0, 1], and clips nothing."""
        return (np.asarray(values, float) - self.low) / self.span

    def unscaled(self, scaled: Array) -> Array:
        """Undoes `scaled`."""
        return self.low + self.span * scaled

    def unscaled_moments(self, moments: np.ndarray) -> np.ndarray:
        """Returns a randomizer's [rows, 3] of `moments` in the units of the range."""
        values, squares, biases = moments.T
        low, span = self.low, self.span
        of_squares = low**2 + 2 * low * span * values + span**2 * squares
        return np.column_stack([self.unscaled(values), of_squares, span**2 * biases])

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        family = self.family
        spread = Spread(1, family.clipped_dispersion)
        return family.loss(family.mean(outputs[..., 0]), labels, spread)

    def means(self, outputs: Array) -> Array:
        """Returns each row's prediction, as an encoded label."""
        return self.family.mean(outputs[..., 0]).clip(0, 1)

    def levelling_offset(
        self, outputs: np.ndarray, weights: np.ndarray, mean: float
    ) -> float:
        """Returns what to add to [rows, 1] of outputs, for `means` with this weighted mean.

        Predictions are clipped to the range, which moves their mean if many are at an end.
        """
        mean = float(np.clip(mean, 1e-6, 1 - 1e-6))
        reach = np.abs(outputs).max() + 20

        def excess(offset: float) -> float:
            return np.average(self.means(outputs + offset), weights=weights) - mean

        return optimize.brentq(excess, -reach, reach)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        found = self.unscaled(self.means(outputs.astype(float)))
        return found.clip(self.low, self.high)

    def score(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        errors = self.means(outputs.astype(float)) - labels
        squared = np.square(errors).mean()
        return {
            "test_r2": float(1 - squared / labels.var()) if np.ptp(labels) else None,
            "test_rmse": float(self.span * np.sqrt(squared)),
            "test_mae": float(self.span * np.abs(errors).mean()),
        }

    def _in_own_units(self, measures: Json, basis: str, rows: int) -> Json:
        def stretched(figures: Scores) -> Scores:
            return {
                name: value and self.span * value for name, value in figures.items()
            }

        return {
            "basis": basis,
            "rows": rows,
            "rmse": stretched(measures["rmse"]),
            "r2": measures["r2"],
            "constant": stretched(measures["constant"]),
        }

    def quality(
        self,
        source: metrics.Source,
        outputs: np.ndarray,
        basis: str,
        epsilon: float,
        groups: np.ndarray | None = None,
    ) -> Json:
        metric = metrics.Numbers(self.means(outputs.astype(float)), 0, 1)
        (measures,) = metrics.judge(source, [metric], groups)
        return self._in_own_units(measures, basis, len(outputs))

    def score_release(
        self,
        outputs: np.ndarray,
        unbiased: np.ndarray,
        basis: str,
        groups: np.ndarray | None = None,
    ) -> tuple[Scores, Json]:
        """No estimate of the absolute error is unbiased, so there is none."""
        metric = metrics.Numbers(self.means(outputs.astype(float)), 0, 1)
        measures = metric.of_moments(unbiased, groups)
        quality = self._in_own_units(measures, basis, len(outputs))
        scores = {f"test_{name}": quality[name]["value"] for name in ("r2", "rmse")}
        return scores, quality
