"""PD-SGD's privacy test (Bao et al., 2025). It is an empirical defence, with no epsilon."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import special


class PrivacyTest(NamedTuple):
    """The test by which plausibly deniable SGD (PD-SGD) accepts or rejects a noisy gradient.

    The gradient comes from one batch, the seed. It passes if enough other batches could
    plausibly have given it (Bao et al., 2025). The test has no epsilon.

    Attributes:
      sigma: The noise on each coordinate of a batch's mean gradient.
      gamma: A batch is plausible if its log-likelihood is within this of the seed's.
      threshold: The plausible batches needed, not counting the seed. 0 accepts all.
    """

    sigma: Any
    gamma: Any
    threshold: Any

    def gap(
        self, seed: chex.ArrayTree, other: chex.ArrayTree, noise: chex.ArrayTree
    ) -> jax.Array:
        """Returns the log-likelihood ratio of `seed + noise` under `seed` and under `other`.

        Both are gradients. The ratio is computed directly: subtracting the two
        log-densities, each about half the dimension in size, would lose it to rounding.
        """

        def part(seed: jax.Array, other: jax.Array, noise: jax.Array) -> jax.Array:
            distance = (seed - other) / self.sigma
            return jnp.sum(distance * (distance / 2 + noise / self.sigma))

        return sum(
            jax.tree.leaves(jax.tree.map(part, seed, other, noise)), jnp.float32(0)
        )

    def is_plausible(
        self, seed: chex.ArrayTree, other: chex.ArrayTree, noise: chex.ArrayTree
    ) -> jax.Array:
        """Tells whether the gradient `other` could have given `seed + noise`.

        That is so if their `gap` is finite, and at most `gamma` in size.
        """
        gap = self.gap(seed, other, noise)
        return jnp.isfinite(gap) & (jnp.abs(gap) <= self.gamma)

    def pass_rate(self, distance: ArrayLike) -> np.ndarray:
        """Returns the chance that a batch is plausible, at this L2 distance from the seed."""
        r = np.maximum(np.asarray(distance, float) / self.sigma, 1e-30)
        return special.ndtr(self.gamma / r - r / 2) - special.ndtr(
            -self.gamma / r - r / 2
        )
