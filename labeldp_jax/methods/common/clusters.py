"""Clusters a run's rows without their labels, and releases the class counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labeldp_jax import array_ops, features, learners, mechanisms
from labeldp_jax.app.plans.base import DataInfo
from labeldp_jax.app.run.labels import RunLabels
from labeldp_jax.learners import additive
from labeldp_jax.mechanisms.counts import noise_variance

_MAX_COUNTS = 2 * 10**7
_MAX_CLUSTERS = 30_000  # More take long to find, and their counts are noisier.


def how_many(rows: int, num_classes: int, epsilon: float) -> int:
    """Returns so many clusters that the top count of each stands clear of the noise."""
    return how_many_under(rows, num_classes, noise_variance(epsilon))


def how_many_under(rows: int, num_classes: int, variance: float) -> int:
    """Returns the number of clusters for noise of this variance on each count.

    The largest noise among the classes grows as the log of their number. There is
    always room for more clusters than classes.
    """
    size = 5 * math.sqrt(variance) * max(1, math.log10(num_classes))
    count = max(min(rows / max(size, 1), _MAX_CLUSTERS), 2 * num_classes)
    count = min(count, _MAX_COUNTS / num_classes)
    return max(1, round(min(count, rows)))


def counter(
    epsilon: float, info: DataInfo, clusters: np.ndarray | None = None
) -> mechanisms.ClusterCounts:
    """Returns the counts with the least noise, unless the run was begun with others.

    Without `clusters` it serves only for its price, which does not depend on them.
    """
    begun_with = info.begun.noise.get("counts", {}).get("name")
    is_binary = (
        info.num_classes == 2 and begun_with != mechanisms.ClusterCounts.__name__
    )
    kind = mechanisms.BinaryCounts if is_binary else mechanisms.ClusterCounts
    sizes = np.ones(1, int) if clusters is None else np.bincount(clusters)
    return kind(
        epsilon=epsilon,
        num_classes=info.num_classes,
        num_clusters=len(sizes),
        max_rows=sizes.max(),
    )


def find(
    context: learners.Context,
    x: np.ndarray,
    rows: np.ndarray | slice,
    count: int,
    num_classes: int,
) -> np.ndarray:
    """Clusters `rows` on the strongest columns. A resume gets the same clusters."""
    context.progress.say(f"finding about {count:,} clusters")
    strongest = x.reshape(len(x), -1)[:, : max(100, min(num_classes, 256))]
    return context.workspace.once(
        "clusters",
        lambda: features.cluster(
            context.public_rng("clusters"), strongest[rows], count
        ),
    )


def release(
    vault: RunLabels,
    mechanism: mechanisms.Totals,
    rows: np.ndarray,
    clusters: np.ndarray,
    name: str = "counts",
) -> np.ndarray:
    """Returns the noisy counts of `rows`, each of which lies in one of `clusters`."""
    about = {"rows": array_ops.digest(rows, clusters)}
    return vault.release(name, mechanism, rows, clusters, about=about)


class Counted(NamedTuple):
    """One release of counts: the cell of each of `rows`, and [cells, classes] of counts."""

    mechanism: mechanisms.ClusterCounts
    rows: np.ndarray
    cells: np.ndarray
    counts: np.ndarray


def joined(releases: Sequence[Counted]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sizes and the counts of all their cells."""
    sizes = np.concatenate([np.bincount(one.cells) for one in releases])
    return sizes, np.concatenate([one.counts for one in releases])


def evidence(releases: Sequence[Counted]) -> tuple[np.ndarray, additive.Counts]:
    """Returns the rows cell after cell, and what releases with the same noise say of them."""
    rows = [one.rows[np.argsort(one.cells, stable=True)] for one in releases]
    sizes, counts = joined(releases)
    noise = releases[0].mechanism
    return np.concatenate(rows), additive.Counts(
        sizes, counts, noise.variance, noise.decay
    )
