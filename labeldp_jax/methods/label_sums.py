"""`label-sums`: sums the encoded rows of each class, with Gaussian noise."""

import math

import numpy as np

from labeldp_jax import features, learners, mechanisms, options
from labeldp_jax.app.plans import central
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import search, totals
from labeldp_jax.methods.common import clusters


def _num_columns(rows: int, num_classes: int, variance: float) -> int:
    """Returns how many columns can share a row's length before noise drowns them."""
    bearable = round(0.7 * rows / (num_classes * math.sqrt(variance)))
    return max(bearable, min(2 * num_classes, 64), 8)


def _summands(x: np.ndarray, columns: int) -> np.ndarray:
    """Returns the strongest columns, nearly whitened, and a constant; length <= 1."""
    rows = x[:, :columns] / (x[:, :columns].std(0) + 1e-6) ** 0.8
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    # Short rows waste the sensitivity, so all but the shortest reach the bound.
    rows *= 0.97 / np.maximum(lengths, np.quantile(lengths, 0.2) + 1e-6)
    return np.column_stack([rows, np.full(len(x), 0.24, np.float32)])


def _gaussian_sums(budget: RunBudget, info: DataInfo) -> mechanisms.LabelSums:
    noise = mechanisms.Gaussian.calibrated(
        epsilon=budget.gaussian(),
        delta=budget.delta,
        num_classes=info.num_classes,
    )
    return mechanisms.LabelSums(noise)


def plan(
    own: options.Central, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Sums as many columns as the noise allows."""
    mechanism = central.own_totals(own, "features", info) or _gaussian_sums(
        budget, info
    )
    classes = info.num_classes

    def measure(
        context: learners.Context, vault: RunLabels, x: np.ndarray, rows: np.ndarray
    ) -> central.Measured:
        x = x[rows]
        design = _summands(x, _num_columns(len(x), classes, mechanism.variance))
        size = {"columns": design.shape[1]}
        sums = vault.release("sums", mechanism, rows, design, about=size)
        mechanisms.check_totals_shape(mechanism, sums, design.shape[1])
        squares = np.square(design).sum(0)
        variances = mechanism.variance + totals.label_variance(classes) * squares
        measured = len(x) * squares / variances
        unmeasured = np.full(x.shape[1] + 1 - len(measured), measured[-2] / 10)
        precision = np.concatenate([measured[:-1], unmeasured, measured[-1:]])
        if x.size * classes > search.MAX_WORK:
            count = search.MAX_WORK // (x.shape[1] * classes)
            cells = clusters.find(context, x, slice(None), count, classes)
            sizes = np.bincount(cells).astype(np.float32)
            design = features.cluster_means(design, cells, len(sizes)) * sizes[:, None]
            x = features.cluster_means(x, cells, len(sizes))
        measurements = totals.Measurements(sums.astype(np.float32), variances, design)
        return central.Measured(
            x, measurements, precision, mechanisms.describe(mechanism) | size
        )

    return central.plan(
        budget, info, spec, release="sums", priced_as=mechanism, measure=measure
    )


METHOD = Method(plan, options.Central)
