"""`cluster-counts`: counts the classes in small clusters of rows, under pure DP."""

import numpy as np

from labeldp_jax import features, learners, mechanisms, options
from labeldp_jax.app.run.allowance import Allowance
from labeldp_jax.app.run.vault import Vault
from labeldp_jax.learners import search, totals
from labeldp_jax.methods.base import Facts, Method, Plan
from labeldp_jax.methods.common import central, clusters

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
    own: options.Central, allowance: Allowance, facts: Facts, spec: learners.Spec
) -> Plan:
    """Sizes the clusters by the noise, which is the user's own or integer Laplace."""
    given = central.own_totals(own, "clusters", facts)

    def measure(
        context: learners.Context, vault: Vault, x: np.ndarray, rows: np.ndarray
    ) -> central.Measured:
        if given is None:
            count = clusters.how_many(len(rows), facts.num_classes, allowance.pure())
        else:
            usual = clusters.how_many_under(
                len(rows), facts.num_classes, given.variance
            )
            count = getattr(given, "num_clusters", usual)
        cells = clusters.find(context, x, rows, count, facts.num_classes)
        mechanism = given or clusters.counter(allowance.pure(), facts, cells)
        counts = clusters.release(vault, mechanism, rows, cells)
        return _measured(context, mechanism, counts, x, rows, cells)

    priced_as = given or clusters.counter(allowance.pure(), facts)
    return central.plan(
        allowance, facts, spec, release="counts", priced_as=priced_as, measure=measure
    )


METHOD = Method(plan, options.Central)
