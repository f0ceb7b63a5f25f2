"""Integer Laplace noise of scale 2 / epsilon on counts of at most `most`.

Counts are taken modulo a power of two so far beyond `most` and the noise that none
wraps in practice. That gives every count the same finite support, on which the noise
is drawn exactly. Moving one unit between two counts costs epsilon.
"""

import math

import chex
import jax

from labeldp_jax import errors, randomness
from labeldp_jax.mechanisms import tables

MIN_EPSILON = 2e-4


def modulus(epsilon: float, most: int) -> int:
    """Returns the length of the ring."""
    return 1 << math.ceil(math.log2(2 * most + 200 / epsilon + 2))


def check(epsilon: float, most: int) -> None:
    """Raises if the noise cannot be drawn exactly."""
    if epsilon < MIN_EPSILON or modulus(epsilon, most) > 2**24:
        raise errors.SettingsError(
            "Noisy counts need an epsilon of at least 2e-4 each, and must be under 4 million."
        )
    tables.ring_weights(epsilon, modulus(epsilon, most))


def add_noise(
    key: jax.Array, counts: jax.Array, epsilon: float, most: int
) -> jax.Array:
    """Returns the noisy counts."""
    chex.assert_type(counts, int)
    key = randomness.unshared(key, counts)
    size = modulus(epsilon, most)
    noise = randomness.sample_table(
        key, tables.ring_weights(epsilon, size), counts.shape
    )
    return (counts + noise + size // 2) % size - size // 2


def noise_variance(epsilon: float) -> float:
    """Returns the variance of the noise."""
    return 2 * math.exp(-epsilon / 2) / math.expm1(-epsilon / 2) ** 2
