"""Subset selection (Ye and Barg, 2018)."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import protocol, tables


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubsetSelection:
    """A randomizer that replaces each label by a random set of `size` classes.

    A set that holds the true label is exp(epsilon) times as likely as one that does not
    (Ye and Barg, 2018). The release is a mask, bool[rows, classes].

    The classes are put on a ring in a random order, and one of the arcs of `size`
    neighbours is drawn from an exact table. The ring does not depend on the label,
    so the guarantee holds for every ring, however imperfect the shuffle.

    Attributes:
      size: By default num_classes / (exp(epsilon) + 1), which is about the most
        informative. With 1 this is randomized response.
    """

    epsilon: float
    num_classes: int
    size: int = 0

    def __post_init__(self) -> None:
        protocol.check_fields(self, "epsilon")
        best = max(1, round(self.num_classes / (math.exp(min(self.epsilon, 50)) + 1)))
        size = errors.integer("size", self.size or best, 1, self.num_classes - 1)
        object.__setattr__(self, "size", size)
        tables.two_level_weights(self.epsilon, size, self.num_classes)

    @property
    def weights(self) -> tuple[int, ...]:
        """The law of how far the arc starts before the label, out of 2**64."""
        return tables.two_level_weights(self.epsilon, self.size, self.num_classes)

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return DpEvent(self.epsilon)

    @property
    def rates(self) -> tuple[float, float]:
        """The chances that the true class, and any one other class, are in the set."""
        true = sum(self.weights[: self.size]) / randomness.TOTAL_WEIGHT
        return true, (self.size - true) / (self.num_classes - 1)

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a set of classes, bool[rows, classes], for each of int[rows] labels."""
        chex.assert_type(labels, int)
        key = randomness.unshared(key, labels)
        ring_key, arc_key = jax.random.split(key)
        shape = (*labels.shape, self.num_classes)
        places = jnp.argsort(jax.random.bits(ring_key, shape, jnp.uint32), axis=-1)
        true_place = jnp.take_along_axis(
            places, labels.astype(int)[..., None], -1, mode="clip"
        )
        start = true_place - randomness.sample_table(
            arc_key, self.weights, true_place.shape
        )
        return (places - start) % self.num_classes < self.size

    def log_likelihood(self, release: jax.Array | np.ndarray) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a constant for each row."""
        chex.assert_axis_dimension(release, -1, self.num_classes)
        return min(self.epsilon, 1e4) * release.astype(jnp.float32)

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        """Returns an unbiased estimate of each one-hot label."""
        true, other = self.rates
        return (release.astype(jnp.float32) - other) / (true - other)
