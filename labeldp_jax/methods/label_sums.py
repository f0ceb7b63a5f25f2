"""Sufficient-statistics perturbation: each class's sum of feature vectors, with Gaussian noise.

Those sums are all that a linear model needs of the labels.
"""

import math

import jax
import numpy as np

from labeldp_jax import errors, mechanisms
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT
from labeldp_jax.learners.targets import LabelSumTargets
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels


def label_sums(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float | None = None,
    delta: float = 0.0,
    num_classes: int,
    mechanism: mechanisms.Totals | None = None,
    rows: np.ndarray | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Sums the features of each class with Gaussian noise, and fits `learner` to match the sums.

    It sums as many of the first columns as the noise allows, so they should be centred and
    uncorrelated, with the strongest first. It needs a `delta` above 0 beside `epsilon`, or in
    their place a `mechanism` that is a `Totals` over features. The other arguments are those
    of `cluster_counts`.
    """
    base.check_arguments(key, labels, x, learner, LabelSumTargets)
    rows = base.rows_or_all(rows, len(x))
    if mechanism is None:
        epsilon = errors.positive("epsilon", epsilon)  # type: ignore[arg-type]
        mechanism = gaussian_sums(epsilon, delta, num_classes)
    elif delta:
        raise errors.SettingsError("A mechanism has its own noise; leave out delta.")
    else:
        mechanism = base.checked_totals(mechanism, "features", num_classes, epsilon)

    columns = _num_columns(len(rows), num_classes, mechanism.variance)
    design = _summands(Features.of(x).flat[rows], columns)
    say(f"summing {design.shape[1]:,} columns over {len(rows):,} rows")
    sums = labels.release("sums", mechanism, rows, design)
    mechanisms.check_totals_shape(mechanism, sums, design.shape[1])

    targets = LabelSumTargets(rows, num_classes, design, sums, mechanism.variance)
    info = {"mechanism": mechanisms.describe(mechanism) | {"columns": design.shape[1]}}
    return MethodResult(learner.fit(key, x, targets), targets, info)


def gaussian_sums(
    epsilon: float, delta: float, num_classes: int
) -> mechanisms.LabelSums:
    """Returns the mechanism with the least noise that meets (epsilon, delta)."""
    noise = mechanisms.Gaussian.calibrated(
        epsilon=epsilon, delta=delta, num_classes=num_classes
    )
    return mechanisms.LabelSums(noise)


def _num_columns(rows: int, num_classes: int, variance: float) -> int:
    """Returns how many columns can share a row's length before noise drowns them."""
    bearable = round(0.7 * rows / (num_classes * math.sqrt(variance)))
    return max(bearable, min(2 * num_classes, 64), 8)


def _summands(x: np.ndarray, columns: int) -> np.ndarray:
    """Returns float[rows, columns + 1] of length <= 1: nearly whitened columns, and a constant."""
    rows = x[:, :columns] / (x[:, :columns].std(0) + 1e-6) ** 0.8
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    # Short rows waste the sensitivity, so all but the shortest reach the bound.
    rows *= 0.97 / np.maximum(lengths, np.quantile(lengths, 0.2) + 1e-6)
    return np.column_stack([rows, np.full(len(x), 0.24, np.float32)])
