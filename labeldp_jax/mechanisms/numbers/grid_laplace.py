"""Laplace noise on a number, in whole steps of a grid."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors
from labeldp_jax.mechanisms import counts
from labeldp_jax.mechanisms.numbers.base import Lattice, NumberRandomizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridLaplace(NumberRandomizer):
    """A randomizer that adds discrete Laplace noise to a numeric label.

    The label is rounded at random to an evenly spaced `grid`, and the noise is a whole
    number of its steps, of scale range / epsilon. The release is unbiased and needs no
    prior. `OptimalUnbiased` has about half its variance.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.allclose(np.diff(self.grid), self.lattice.step, rtol=1e-6, atol=0):
            raise errors.SettingsError("Laplace noise needs an evenly spaced grid.")
        if self._for_two_steps < counts.MIN_EPSILON:
            raise errors.SettingsError(
                "epsilon is too small for Laplace noise on so fine a grid; use a larger one."
            )
        counts.check(self._for_two_steps, len(self.grid))

    @property
    def lattice(self) -> Lattice:
        """The values that it may release: the grid, continued on both sides."""
        step = (self.grid[-1] - self.grid[0]) / (len(self.grid) - 1)
        return Lattice(self.grid[0], step)

    @property
    def _for_two_steps(self) -> float:
        """What `counts` calls epsilon. It is rounded down, so that all steps stay in budget."""
        return 2 * min(self.epsilon, 1e4) / (len(self.grid) - 1) * (1 - 1e-12)

    @property
    def variance(self) -> float:
        """The variance of the noise."""
        return counts.noise_variance(self._for_two_steps) * self.lattice.step**2

    @property
    def squared_error(self) -> float:
        """The mean squared difference between release and label."""
        return self.variance

    def _release(self, key: jax.Array, points: jax.Array) -> jax.Array:
        steps = counts.add_noise(key, points, self._for_two_steps, len(self.grid))
        return self.lattice.origin + self.lattice.step * steps.astype(jnp.float32)

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | point), [rows, points], up to a constant for each row."""
        steps = jnp.round((release - self.lattice.origin) / self.lattice.step)
        gaps = steps.clip(0, len(self.grid) - 1)[:, None] - jnp.arange(len(self.grid))
        return -jnp.abs(gaps) * self._for_two_steps / 2

    def moments(self, release: np.ndarray) -> np.ndarray:
        """Returns [rows, 3]: estimates of the label and its square, and the square's worst bias."""
        values = np.asarray(release, float)
        bias = np.full(len(values), self._rounding_bias())
        return np.column_stack([values, np.square(values) - self.variance, bias])
