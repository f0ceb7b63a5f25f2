"""Gaussian noise on one-hot labels."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import accounting, randomness
from labeldp_jax.accounting.gaussian import check_delta
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms import protocol

_SENSITIVITY = math.sqrt(2)  # One cell goes from 1 to 0, and another from 0 to 1.


def add_to_sums(key: jax.Array, sums: np.ndarray, stddev: float) -> np.ndarray:
    """Returns float64 `sums` of any size, plus N(0, stddev^2) on a fixed grid."""
    # Noise is added to the small remainder alone, which float32 holds precisely.
    grid = randomness.noise_grid(stddev)
    whole = np.floor(sums / grid) * grid
    rest = jnp.asarray(sums - whole, jnp.float32)
    return whole + np.asarray(randomness.add_gaussian_noise(key, rest, stddev))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian:
    """A randomizer that adds Gaussian noise to each one-hot label.

    The noise is floating-point, with standard deviation `stddev`. Its guarantee needs a
    delta above 0.
    """

    stddev: float
    num_classes: int

    def __post_init__(self) -> None:
        protocol.check_fields(self, "stddev")
        if not randomness.MIN_RELATIVE_STDDEV <= self.stddev <= 1e15:
            raise SettingsError(
                f"stddev must be from {randomness.MIN_RELATIVE_STDDEV} to 1e15 for "
                f"float32 noise to follow its law, got {self.stddev}."
            )

    @classmethod
    def calibrated(
        cls, *, epsilon: float, delta: float, num_classes: int
    ) -> "Gaussian":
        """Returns the mechanism with the least noise that meets (epsilon, delta)."""
        stddev = accounting.calibrate_gaussian(
            epsilon=epsilon, delta=delta, l2_sensitivity=_SENSITIVITY
        )
        check_delta(delta)
        stddev = max(stddev, randomness.MIN_RELATIVE_STDDEV)
        return cls(stddev=stddev, num_classes=num_classes)

    @property
    def event(self) -> accounting.GaussianEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return accounting.GaussianEvent(self.stddev, _SENSITIVITY)

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns the noisy one-hot vectors, float[rows, classes], of int[rows] labels."""
        chex.assert_type(labels, int)
        key = randomness.unshared(key, labels)
        one_hot = jax.nn.one_hot(labels.astype(int), self.num_classes)
        return randomness.add_gaussian_noise(key, one_hot, self.stddev)

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | class), [rows, classes], up to a constant for each row."""
        chex.assert_axis_dimension(release, -1, self.num_classes)
        return release / self.stddev**2

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        """Returns an unbiased estimate of each one-hot label."""
        return protocol.sum_to_one(release)

    def noisy_one_hot(self, key: jax.Array, release: jax.Array) -> jax.Array:
        """Returns the release itself, which is the one-hot label plus noise."""
        return release
