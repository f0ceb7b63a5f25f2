"""A noisy count of each class in each cluster of rows, and the prior that it gives."""

import dataclasses
import functools
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import counts, protocol


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterCounts:
    """A mechanism that releases a noisy count of each class in each cluster of rows.

    The release is int[clusters, classes], with integer Laplace noise of scale 2 /
    epsilon. This is a central mechanism: whoever runs it sees the labels. The clusters
    must be made without the labels. A changed label then moves two counts by one each.

    Attributes:
      max_rows: A public bound on the size of a cluster.
    """

    epsilon: float
    num_classes: int
    num_clusters: int
    max_rows: int
    over: ClassVar[str] = "clusters"

    def __post_init__(self) -> None:
        protocol.check_fields(self, "epsilon")
        for name in ("num_clusters", "max_rows"):
            object.__setattr__(self, name, errors.integer(name, getattr(self, name), 1))
        counts.check(self.epsilon, self.max_rows)

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one release, when one label is replaced."""
        return DpEvent(self.epsilon)

    @property
    def variance(self) -> float:
        """The variance of the noise on one count."""
        return counts.noise_variance(self.epsilon)

    @property
    def decay(self) -> float:
        """The rate of the noise: the value k has a probability proportional to exp(-decay |k|)."""
        return self.epsilon / 2

    @property
    def coupling(self) -> int:
        """A factor on the variance of a difference of counts: 1, as their noise is independent."""
        return 1

    @functools.partial(jax.jit, static_argnums=0)
    def release(
        self, key: jax.Array, labels: jax.Array, clusters: jax.Array
    ) -> jax.Array:
        """Returns the noisy counts of `labels` in `clusters`, both of which are int[rows]."""
        chex.assert_type([labels, clusters], int)
        chex.assert_equal_shape([labels, clusters])
        shape = (self.num_clusters, self.num_classes)
        cells = (clusters.astype(jnp.int32), labels.astype(jnp.int32))
        exact = jnp.zeros(shape, jnp.int32).at[cells].add(1)
        return counts.add_noise(key, exact, self.epsilon, self.max_rows)

    def prior(self, release: jax.Array | np.ndarray) -> jax.Array:
        """Estimates each cluster's class distribution; it is uniform if no count is positive."""
        kept = jnp.maximum(release, 0)
        kept = jnp.where(kept.sum(-1, keepdims=True) > 0, kept, 1)
        return kept / kept.sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinaryCounts(ClusterCounts):
    """A form of `ClusterCounts` for two classes, which needs only half the noise.

    It counts the second class alone, so a changed label moves one count by one, and the
    noise has the scale 1 / epsilon in place of 2 / epsilon. The first class gets the
    rest of the cluster, whose size is public.
    """

    num_classes: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        errors.integer("num_classes", self.num_classes, 2, 2)
        counts.check(2 * self.epsilon, self.max_rows)

    @property
    def variance(self) -> float:
        """The variance of the noise on one count."""
        return counts.noise_variance(2 * self.epsilon)

    @property
    def decay(self) -> float:
        """The rate of the noise: the value k has a probability proportional to exp(-decay |k|)."""
        return self.epsilon

    @property
    def coupling(self) -> int:
        """A factor on the variance of a difference of counts: 2, as their noise is opposite."""
        return 2

    @functools.partial(jax.jit, static_argnums=0)
    def release(
        self, key: jax.Array, labels: jax.Array, clusters: jax.Array
    ) -> jax.Array:
        """Returns the noisy counts of `labels` in `clusters`, both of which are int[rows]."""
        chex.assert_type([labels, clusters], int)
        chex.assert_equal_shape([labels, clusters])
        cells = jnp.zeros(self.num_clusters, jnp.int32).at[clusters.astype(jnp.int32)]
        exact = cells.add((labels == 1).astype(jnp.int32))
        second = counts.add_noise(key, exact, 2 * self.epsilon, self.max_rows)
        return jnp.stack([cells.add(1) - second, second], -1)


def contrast_variance(epsilon: float, num_classes: int) -> float:
    """Returns the variance times the coupling, of the best counts for so many classes."""
    if num_classes == 2:
        return 2 * counts.noise_variance(2 * epsilon)
    return counts.noise_variance(epsilon)
