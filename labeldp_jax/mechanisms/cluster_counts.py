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
    """Releases int[clusters, classes] with integer Laplace noise of scale 2 / epsilon.

    This is a central mechanism: whoever runs it sees the labels. Clusters must be
    made without them. A changed label then moves two counts by one each.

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
        return DpEvent(self.epsilon)

    @property
    def variance(self) -> float:
        """The variance of the noise on one count."""
        return counts.noise_variance(self.epsilon)

    @property
    def decay(self) -> float:
        """The noise k has a chance in proportion to exp(-decay |k|)."""
        return self.epsilon / 2

    @property
    def coupling(self) -> int:
        """1 if the counts err independently, and 2 if their errors are opposite."""
        return 1

    @functools.partial(jax.jit, static_argnums=0)
    def release(
        self, key: jax.Array, labels: jax.Array, clusters: jax.Array
    ) -> jax.Array:
        """Counts `labels` by `clusters`; both are int[rows]."""
        chex.assert_type([labels, clusters], int)
        chex.assert_equal_shape([labels, clusters])
        shape = (self.num_clusters, self.num_classes)
        cells = (clusters.astype(jnp.int32), labels.astype(jnp.int32))
        exact = jnp.zeros(shape, jnp.int32).at[cells].add(1)
        return counts.add_noise(key, exact, self.epsilon, self.max_rows)

    def prior(self, release: jax.Array | np.ndarray) -> jax.Array:
        """Returns each cluster's class shares; uniform where no count is positive."""
        kept = jnp.maximum(release, 0)
        kept = jnp.where(kept.sum(-1, keepdims=True) > 0, kept, 1)
        return kept / kept.sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinaryCounts(ClusterCounts):
    """`ClusterCounts` for two classes, with noise of scale 1 / epsilon in place of 2 / epsilon.

    It counts the second class alone, so a changed label moves one count by one. The first
    class gets the rest of the cluster, whose size is public.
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
        """The noise k has a chance in proportion to exp(-decay |k|)."""
        return self.epsilon

    @property
    def coupling(self) -> int:
        """1 if the counts err independently, and 2 if their errors are opposite."""
        return 2

    @functools.partial(jax.jit, static_argnums=0)
    def release(
        self, key: jax.Array, labels: jax.Array, clusters: jax.Array
    ) -> jax.Array:
        """Counts `labels` by `clusters`; both are int[rows]."""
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
