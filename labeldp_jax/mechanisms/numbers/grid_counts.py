"""A noisy histogram of numbers, and the prior that it gives."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import DpEvent
from labeldp_jax.mechanisms import tables
from labeldp_jax.mechanisms.numbers.base import checked_grid


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridCounts:
    """A mechanism that releases a noisy histogram of numeric labels.

    It counts the labels nearest to each point of `grid`, and adds integer Laplace noise
    of scale 2 / epsilon, since a changed label moves two counts. This is a central
    mechanism, and it runs on the host.
    """

    epsilon: float
    grid: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", errors.positive("epsilon", self.epsilon))
        object.__setattr__(self, "grid", checked_grid(self.grid))

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one release, when one label is replaced."""
        return DpEvent(self.epsilon)

    def release(self, key: jax.Array, labels: np.ndarray) -> np.ndarray:
        """Returns the noisy count at each point, in float64, of float[rows] labels."""
        grid = np.array(self.grid)
        nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, labels)
        counts = np.bincount(nearest, minlength=len(grid)).tolist()
        epsilon = tables.exact_epsilon(self.epsilon)
        noise = randomness.discrete_laplace(key, 2 / epsilon, len(grid))
        return np.array([float(a + b) for a, b in zip(counts, noise, strict=True)])

    def prior(self, release: np.ndarray) -> tuple[float, ...]:
        """Turns noisy counts into a distribution over the grid, with add-one smoothing."""
        kept = np.maximum(release, 0) + 1
        return tuple((kept / kept.sum()).tolist())
