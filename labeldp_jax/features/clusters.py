"""Clusters similar rows by k-means."""

import math

import numpy as np
from scipy import sparse

from labeldp_jax.features.k_means import Room, k_means

_MAX_AT_ONCE = 1024


def cluster_means(x: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    """Returns each cluster's mean row; zeros for an empty one."""
    shares = 1 / np.bincount(clusters, minlength=count)[clusters].astype(np.float32)
    return (
        sparse.csr_array((shares, (clusters, np.arange(len(x)))), (count, len(x))) @ x
    )


def cluster_strongest(
    rng: np.random.Generator, x: np.ndarray, count: int, num_classes: int
) -> np.ndarray:
    """Returns int[rows] of clusters on the first of float[rows, columns], ranked by strength."""
    return cluster(rng, x[:, : strongest_columns(num_classes)], count)


def strongest_columns(num_classes: int) -> int:
    """Returns how many ranked columns are worth clustering on."""
    return max(100, min(num_classes, 256))


def cluster(rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    """Returns each row's cluster, numbered without gaps; there are about `count`.

    Many clusters are found in two levels, which takes time sqrt(count) a row.
    """
    x, count = np.ascontiguousarray(x, np.float32), int(min(count, len(x)))
    groups = count if count <= _MAX_AT_ONCE else math.isqrt(count)
    coarse = k_means(rng, x, groups, Room.of(len(x), groups))
    clusters = coarse * len(x)
    if groups < count:
        sizes = np.bincount(coarse)
        counts = np.rint(count * sizes / len(x)).astype(int)
        room = Room.of(int(sizes.max()), int(counts.max()))
        for group, own in enumerate(counts):
            rows = np.flatnonzero(coarse == group)
            clusters[rows] += k_means(rng, x[rows], own, room)
    return np.unique(clusters, return_inverse=True)[1].astype(np.int32)
