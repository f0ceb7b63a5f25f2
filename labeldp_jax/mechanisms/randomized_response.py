"""Randomized response (Warner, 1965) over any number of classes."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

from labeldp_jax import randomness
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import protocol, tables


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomizedResponse:
    """A randomizer that replaces each label by a random class, favouring the true one.

    The true class is released exp(epsilon) times as often as each other (Warner, 1965).
    """

    epsilon: float
    num_classes: int

    def __post_init__(self) -> None:
        protocol.check_fields(self, "epsilon")
        tables.two_level_weights(self.epsilon, 1, self.num_classes)

    @property
    def weights(self) -> tuple[int, ...]:
        """The law of (release - label) mod num_classes, out of 2**64."""
        return tables.two_level_weights(self.epsilon, 1, self.num_classes)

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return DpEvent(self.epsilon)

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a noisy class for each of int[rows] labels."""
        chex.assert_type(labels, int)
        key = randomness.unshared(key, labels)
        offsets = randomness.sample_table(key, self.weights, labels.shape)
        return (labels.astype(jnp.int32) + offsets) % self.num_classes

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a constant for each row."""
        return min(self.epsilon, 1e4) * jax.nn.one_hot(release, self.num_classes)

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        """Returns an unbiased estimate of each one-hot label."""
        kept, other = self.weights[:2]
        one_hot = jax.nn.one_hot(release, self.num_classes)
        total = randomness.TOTAL_WEIGHT
        return (one_hot - other / total) / ((kept - other) / total)

    def noisy_one_hot(self, key: jax.Array, release: jax.Array) -> jax.Array:
        """Returns the released classes as one-hot vectors."""
        return jax.nn.one_hot(release, self.num_classes)
