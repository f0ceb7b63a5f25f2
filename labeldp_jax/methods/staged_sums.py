"""Regression from noisy sums of numeric labels in small bags, in three stages of disjoint rows.

A model of the earlier stages shapes the bags of the next, and each of that stage's labels is
clipped to a narrow band around the model's prediction, which lowers the sensitivity and so the
noise. One more sum, of unclipped labels, sets the mean prediction.
"""

import contextlib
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
from labeldp_jax.learners.targets import SumTargets
from labeldp_jax.methods import banded_sums, base
from labeldp_jax.methods.banded_sums import BagTerms, Band, ReleaseSums, Stage, Total
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels

RELEASES = ("total", "sums-1", "error-2", "sums-2", "error-3", "sums-3")

# The constants were tuned on splits of the training rows of two tables.
_ENDS = (0.2, 0.5)  # Of the first two stages, as shares of the rows.
_REMOTE_ENDS = (0.3,)  # Each stage is a round with the other party.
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
    earlier: base.Released | None = None,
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
    rows = base.new_rows(rows, len(x), earlier)
    if earlier is not None and earlier.totals.ndim != 1:
        raise errors.SettingsError("The earlier release holds counts, and not sums.")
    count = len(x) if earlier is None else len(rows)
    shares = Shares.of(errors.positive("epsilon", epsilon), count)
    staging = _Staging(key, ReleaseSums(labels, space), x, learner)
    order = base.shuffled(key, labels, Features.of(x), rows)
    before = [] if earlier is None else [Stage.of(earlier)]
    parts = _parts(order, shares, is_remote=labels.is_remote, is_guided=bool(before))
    weights = np.zeros(len(x))
    weights[order] = Features.of(x).weights_of(order)

    total = moments = None
    if shares.total is not None:
        with labels.with_the_next():
            total = banded_sums.release_total(
                staging.release, "total", shares.total, order, weights[order]
            )
    if labels.is_remote and total is not None:
        # A guided stage uses them at once, and a first stage does not.
        with contextlib.nullcontext() if before else labels.with_the_next():
            moments = staging.squares(shares, parts[-1]), total.value / len(order)
    stages: list[Stage] = []
    for part in parts:
        if shares.later and (before or stages):
            say(f"stage {len(stages) + 1} of {len(parts)}")
            stages.append(staging.later(shares, [*before, *stages], part, moments))
        else:
            stages.append(staging.first(shares.first, part))

    best_total = banded_sums.best_total(stages, total, weights)
    stages = [*before, *banded_sums.unclipped(stages, best_total, weights)]
    targets = banded_sums.sum_targets(stages, space.family)
    predictor = learner.fit(key, x, targets)
    mean = best_total / len(order)
    if earlier is not None:
        mean = (best_total + (earlier.mean or 0) * len(earlier.rows)) / len(
            targets.rows
        )
        order = base.named_rng(key, "levelled").permutation(targets.rows)
    sample = np.sort(order[:MAX_LEVELLED])
    outputs = base.outputs_of(predictor, x, sample)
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
    released = base.Released.joined([stage.released for stage in stages], float(mean))
    return MethodResult(predictor, targets, info, offset, space, released=released)


def _parts(
    order: np.ndarray, shares: "Shares", *, is_remote: bool, is_guided: bool
) -> list[np.ndarray]:
    """Returns the rows of each stage. With a model to guide it, one stage takes all."""
    ends = () if is_guided or not shares.later else _REMOTE_ENDS if is_remote else _ENDS
    cuts = [round(end * len(order)) or 1 for end in ends]
    return [np.sort(part) for part in np.split(order, cuts) if len(part)]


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

    def squares(self, shares: Shares, rows: np.ndarray) -> Total:
        """Releases the sum of the squared labels, which stands in for the last stage's error."""
        assert shares.error
        terms = BagTerms.of_all("sums of squares", len(rows))
        (value,) = self.release.of_bags("error-2", shares.error, rows, terms)
        return Total(value, shares.error.variance)

    def later(
        self,
        shares: Shares,
        before: list[Stage],
        rows: np.ndarray,
        moments: tuple[Total, float] | None,
    ) -> Stage:
        """Releases bags and bands that follow a model of the stages `before`.

        Args:
          moments: For remote labels, their `squares` and their mean. Each bag then has one band.
        """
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
        if moments is None:
            error = banded_sums.release_error(
                self.release, f"error-{number}", shares.error, rows, means
            )
        else:
            error = banded_sums.error_by_variance(*moments, means)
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
        if moments is not None:
            band = Band.around(
                (np.bincount(bags, means) / np.bincount(bags))[bags], error
            )
        return Stage.release(
            self.release, f"sums-{number}", mechanism, rows, bags, band
        )
