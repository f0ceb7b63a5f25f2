"""Regression from noisy sums of numeric labels in small bags, in three stages of disjoint rows.

A model of the earlier stages shapes the bags of the next, and each of that stage's labels is
clipped to a narrow band around the model's prediction, which lowers the sensitivity and so the
noise. One more sum, of unclipped labels, sets the mean prediction.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, mechanisms
from labeldp_jax.features import bags as cutting
from labeldp_jax.labels import NumberSpace
from labeldp_jax.labels.numbers import MAX_LEVELLED
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, Predictor, PredictorT
from labeldp_jax.learners.targets import (
    SumTargets,
)
from labeldp_jax.methods import banded_sums, base
from labeldp_jax.methods.banded_sums import Band, ReleaseSums, Stage
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels

RELEASES = ("total", "sums-1", "error-2", "sums-2", "error-3", "sums-3")

# The constants were tuned on splits of the training rows of two tables.
_ENDS = (0.2, 0.5)  # Of the first two stages, as shares of the rows.
_MIN_FOR_STAGES = 1000  # Rows times epsilon.
_ROWS_PER_NOISE = 15.0  # A bag's size, over the deviation of its noise.
_MAX_BAGS = 100_000  # In a stage.


def staged_sums(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float,
    range: tuple[float, float],
    loss: str | None = None,
    rows: np.ndarray | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Sums numeric labels in small bags of rows, in three stages, and fits `learner` to that.

    Each row is in one stage and in the total, which cost `epsilon` together, under pure DP.
    The learner is fitted once a stage, and gives one output a row. The result's `predict` turns
    that into a number. The other arguments are those of `staged_counts`.

    Args:
      range: The public bounds of the labels. Labels outside are clipped.
      loss: "squared" (default) or "poisson".
    """
    base.check_arguments(key, labels, x, learner, SumTargets)
    space = NumberSpace.of(range, loss)
    shares = Shares.of(errors.positive("epsilon", epsilon), len(x))
    staging = _Staging(key, ReleaseSums(labels, space), x, learner)
    order = base.shuffled(key, labels, Features.of(x), rows)
    ends = [round(end * len(order)) or 1 for end in _ENDS if shares.later]
    first, *others = [np.sort(part) for part in np.split(order, ends) if len(part)]

    weights = np.zeros(len(x))
    weights[order] = Features.of(x).weights_of(order)

    total = None
    if shares.total is not None:
        total = banded_sums.release_total(
            staging.release, "total", shares.total, order, weights[order]
        )
    stages = [staging.first(shares.first, first)]
    for part in others:
        say(f"stage {len(stages) + 1} of {len(others) + 1}")
        stages.append(staging.later(shares, stages, part))

    best_total = banded_sums.best_total(stages, total, weights)
    stages = banded_sums.unclipped(stages, best_total, weights)
    targets = banded_sums.sum_targets(stages, space.family)
    predictor = learner.fit(key, x, targets)
    sample = np.sort(order[:MAX_LEVELLED])
    outputs = base.outputs_of(predictor, x, sample)
    mean = best_total / len(order)
    offset = space.levelling_offset(outputs, Features.of(x).weights_of(sample), mean)
    info = {
        "mechanism": mechanisms.describe(shares.later or shares.first),
        "stages": [
            {
                "rows": len(s.rows),
                "cells": len(s.sums),
                "band": s.band.width * space.span,
            }
            for s in stages
        ],
    }
    return MethodResult(predictor, targets, info, offset, space)


class Shares(NamedTuple):
    """The mechanisms that share a row's epsilon. Too few rows get only the `first` sums."""

    first: mechanisms.BoundedSums
    total: mechanisms.BoundedSums | None = None
    error: mechanisms.BoundedSums | None = None
    later: mechanisms.BoundedSums | None = None

    @classmethod
    def of(cls, epsilon: float, rows: int) -> "Shares":
        if rows * epsilon < _MIN_FOR_STAGES or rows < 100:
            return cls(mechanisms.BoundedSums(epsilon=epsilon))
        total = float(np.clip(800 / rows, 0.01 * epsilon, 0.1 * epsilon))
        error = float(np.clip(400 / rows, 0.01 * epsilon, 0.04 * epsilon))
        first = base.what_is_left(epsilon, total)
        later = base.what_is_left(epsilon, total, error)
        parts = (first, total, error, later)
        return cls(*(mechanisms.BoundedSums(epsilon=part) for part in parts))


def _sizes(rows: int, band: Band, mechanism: mechanisms.BoundedSums) -> np.ndarray:
    size = _ROWS_PER_NOISE * band.width * mechanism.variance**0.5
    # A few rows still get some bags, and very many get no more than are quick to draw.
    return np.full(rows, np.clip(size, max(rows / _MAX_BAGS, 1), max(rows / 8, 1)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Staging:
    """Partitions and releases each stage's rows."""

    key: jax.Array
    release: ReleaseSums
    x: Inputs
    learner: Learner[Predictor]

    def _points(self, rows: np.ndarray) -> tuple[cutting.Space, np.ndarray]:
        table = Features.of(self.x)
        points = table[rows].flat
        return cutting.Space.fit(points, table.is_direction), points

    def first(self, mechanism: mechanisms.BoundedSums, rows: np.ndarray) -> Stage:
        """Releases bags that are cut by all columns alike."""
        band = Band(np.zeros(len(rows)))

        def partition() -> np.ndarray:
            space, points = self._points(rows)
            sizes = _sizes(len(rows), band, mechanism)
            return base.cut_into_bags(
                self.key, Features.of(self.x), rows, space.project(points, 32), sizes
            )

        bags = self.release.labels.once("sums-1-cells", partition)
        return Stage.release(self.release, "sums-1", mechanism, rows, bags, band)

    def later(self, shares: Shares, before: list[Stage], rows: np.ndarray) -> Stage:
        """Releases bags and bands that follow a model of the stages `before`."""
        assert shares.error and shares.later
        mechanism, number = shares.later, len(before) + 1
        labels, numbers = self.release.labels, self.release.space

        @functools.cache  # A resumed run that has this stage's choices fits nothing.
        def guide() -> Predictor:
            targets = banded_sums.sum_targets(before, numbers.family)
            return self.learner.fit(self.key, self.x, targets)

        means = labels.once(
            f"sums-{number}-means",
            lambda: numbers.means(base.outputs_of(guide(), self.x, rows)),
        )
        error = banded_sums.release_error(
            self.release, f"error-{number}", shares.error, rows, means
        )
        band = Band.around(means, error)

        def partition() -> np.ndarray:
            space, points = self._points(rows)
            importance = base.column_importance(guide(), points.shape[1])
            if importance is None:
                projected = space.project(points, 32)
            else:
                projected = space.guided(points, means[:, None], importance)
            sizes = _sizes(len(rows), band, mechanism)
            return base.cut_into_bags(
                self.key, Features.of(self.x), rows, projected, sizes
            )

        bags = labels.once(f"sums-{number}-cells", partition)
        return Stage.release(
            self.release, f"sums-{number}", mechanism, rows, bags, band
        )
