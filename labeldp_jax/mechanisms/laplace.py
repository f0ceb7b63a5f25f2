"""Laplace noise on one-hot labels, the randomizer of ALIBI (Malek et al., 2021)."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

from labeldp_jax import randomness
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import protocol, tables
from labeldp_jax.mechanisms.tables import GRID


@dataclasses.dataclass(frozen=True, kw_only=True)
class Laplace:
    """A randomizer that adds Laplace noise of scale 2 / epsilon to each one-hot label.

    It is the randomizer of ALIBI, Additive Laplace with Iterative Bayesian Inference
    (Malek et al., 2021). The posterior over classes depends only on the noisy vector
    clipped to [0, 1], so that is what is released: one byte for each class, drawn from
    an exact integer table.

    >>> laplace = Laplace(epsilon=1.0, num_classes=10)
    >>> release = laplace.randomize(randomness.secret_key(), jnp.array([3, 7]))
    >>> release.shape, release.dtype.name
    ((2, 10), 'uint8')
    """

    epsilon: float
    num_classes: int

    def __post_init__(self) -> None:
        protocol.check_fields(self, "epsilon")
        tables.laplace_weights(self.epsilon)

    @property
    def weights(self) -> tuple[int, ...]:
        """The law of a false class's byte, out of 2**64. Reversed: the true one's."""
        return tables.laplace_weights(self.epsilon)

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return DpEvent(self.epsilon)

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns the noisy one-hot vectors, uint8[rows, classes], of int[rows] labels."""
        chex.assert_type(labels, int)
        key = randomness.unshared(key, labels)
        is_true = labels[..., None] == jnp.arange(self.num_classes)
        noise = randomness.sample_table(key, self.weights, is_true.shape)
        return jnp.where(is_true, GRID - noise, noise).astype(jnp.uint8)

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a constant for each row."""
        chex.assert_axis_dimension(release, -1, self.num_classes)
        # Past 1e4 the posterior is one-hot anyway, and float32 must not overflow.
        return release.astype(jnp.float32) * (min(self.epsilon, 1e4) / GRID)

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        """Returns an unbiased estimate of each one-hot label."""
        false = sum(v * w for v, w in enumerate(self.weights)) / randomness.TOTAL_WEIGHT
        scaled = (release.astype(jnp.float32) - false) / (GRID - 2 * false)
        return protocol.sum_to_one(scaled)

    def noisy_one_hot(self, key: jax.Array, release: jax.Array) -> jax.Array:
        """Returns a sample of the noisy one-hot vector as it was before clipping.

        It needs no label. Laplace tails are memoryless: how far a clipped value overshot
        is geometric whatever the label, so public randomness can draw it afterwards.
        """
        scale = 2 * GRID / self.epsilon
        overshoot = jnp.floor(scale * jax.random.exponential(key, release.shape))
        outward = (release == GRID).astype(jnp.float32) - (release == 0)
        return (release + outward * overshoot) / GRID
