"""`cluster-counts`: counts the classes in small clusters of rows, under pure DP."""

import numpy as np

from labeldp_jax import features, learners, mechanisms, options
from labeldp_jax.app.plans import central
from labeldp_jax.app.plans.base import DataInfo, Method, Plan
from labeldp_jax.app.run.budget import RunBudget
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import search, totals
from labeldp_jax.methods.common import clusters

_MAX_POINTS = 500_000


def _measured(
    context: learners.Context,
    mechanism: mechanisms.Totals,
    counts: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    cells: np.ndarray,
) -> central.Measured:
    """Describes the counts of `rows` of `x`, which lie in `cells`, for `totals.fit`."""
    sizes = np.bincount(cells).astype(np.float32)
    counts = counts[: len(sizes)]  # A mechanism may have room for more clusters.
    mechanisms.check_totals_shape(mechanism, counts, len(sizes))
    of_labels = totals.label_variance(mechanism.num_classes) * sizes
    variances = getattr(mechanism, "coupling", 1) * (mechanism.variance + of_labels)
    # Of very many rows a sample from each cluster predicts its counts well enough.
    draws = context.public_rng("points").random(len(rows))
    sample = np.flatnonzero(draws * len(rows) < _MAX_POINTS)
    sample = np.union1d(sample, np.unique(cells, return_index=True)[1])
    points, cells = x[rows[sample]], cells[sample]
    design = (sizes / np.bincount(cells))[cells].astype(np.float32)
    if points.size * mechanism.num_classes > search.MAX_WORK:
        points = features.cluster_means(points, cells, len(sizes))
        design = sizes
        cells = np.arange(len(sizes), dtype=np.int32)
    return central.Measured(
        points,
        totals.Measurements(counts.astype(np.float32), variances, design, cells),
        float((sizes**2 / variances).sum()),
        mechanisms.describe(mechanism),
    )


def plan(
    own: options.Central, budget: RunBudget, info: DataInfo, spec: learners.Spec
) -> Plan:
    """Sizes the clusters by the noise, which is the user's own or integer Laplace."""
    given = central.own_totals(own, "clusters", info)

    def measure(
        context: learners.Context, vault: RunLabels, x: np.ndarray, rows: np.ndarray
    ) -> central.Measured:
        if given is None:
            count = clusters.how_many(len(rows), info.num_classes, budget.pure())
        else:
            usual = clusters.how_many_under(len(rows), info.num_classes, given.variance)
            count = getattr(given, "num_clusters", usual)
        cells = clusters.find(context, x, rows, count, info.num_classes)
        mechanism = given or clusters.counter(budget.pure(), info, cells)
        counts = clusters.release(vault, mechanism, rows, cells)
        return _measured(context, mechanism, counts, x, rows, cells)

    priced_as = given or clusters.counter(budget.pure(), info)
    return central.plan(
        budget, info, spec, release="counts", priced_as=priced_as, measure=measure
    )


METHOD = Method(plan, options.Central)
