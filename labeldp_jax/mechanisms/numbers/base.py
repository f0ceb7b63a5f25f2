"""What the randomizers of numbers share: a public grid, and a prior on it."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import DpEvent

UNIT_GRID = tuple(point / 20 for point in range(21))
"""The grid for labels that are scaled to [0, 1]. Released files rely on it."""

MAX_POINTS = 257
_ROUNDING_GRAIN = 2**24


class Lattice(NamedTuple):
    """Evenly spaced values: `origin + step * index`."""

    origin: float
    step: float


def checked_grid(grid: Sequence[float]) -> tuple[float, ...]:
    """Returns from 2 to 257 values that rise, also as float32."""
    points = np.asarray(grid, float)
    is_valid = points.ndim == 1 and 2 <= len(points) <= MAX_POINTS
    if not (
        is_valid
        and np.abs(points).max() < 1e30
        and np.diff(np.float32(points)).min() > 0
    ):
        raise errors.SettingsError(
            f"A grid needs from 2 to {MAX_POINTS} finite values that rise, also as float32."
        )
    return tuple(points.tolist())


def checked_prior(prior: Sequence[float] | None, points: int) -> tuple[float, ...]:
    """Returns a share for each of so many points; by default, equal ones."""
    weights = np.ones(points) if prior is None else np.asarray(prior, float)
    if weights.shape != (points,) or not (
        weights.min() >= 0 and 0 < weights.sum() < np.inf
    ):
        raise errors.SettingsError(
            f"A prior needs a weight for each of {points} points, none of them negative."
        )
    return tuple((weights / weights.sum()).tolist())


@dataclasses.dataclass(frozen=True, kw_only=True)
class NumberRandomizer(abc.ABC):
    """Clips a number to a public grid, rounds it at random without bias, and randomizes that.

    The ratio exp(epsilon) holds between any two points of the grid. So it holds between any
    two numbers, whatever the rounding does.

    Attributes:
      grid: The points, in rising order. Its ends are the public range.
    """

    epsilon: float
    grid: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", errors.positive("epsilon", self.epsilon))
        object.__setattr__(self, "grid", checked_grid(self.grid))

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one call of `randomize`, when one label is replaced."""
        return DpEvent(self.epsilon)

    @property
    @abc.abstractmethod
    def variance(self) -> float:
        """The mean squared error of the label's estimate, for labels on the grid."""

    @abc.abstractmethod
    def _release(self, key: jax.Array, points: jax.Array) -> jax.Array:
        """Randomizes places in the grid."""

    @abc.abstractmethod
    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | point), [rows, points], up to a row's constant."""

    @abc.abstractmethod
    def moments(self, release: np.ndarray) -> np.ndarray:
        """Returns [rows, 3]: estimates of the label and its square, and the square's worst bias."""

    def randomize(self, key: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a noisy number for each of float[rows] labels, independently. It is pure."""
        key = randomness.unshared(key, labels)
        rounding_key, noise_key = jax.random.split(key)
        last = len(self.grid) - 1
        places = jnp.interp(
            jnp.nan_to_num(jnp.asarray(labels, jnp.float32), nan=self.grid[0]),
            jnp.array(self.grid, jnp.float32),
            jnp.arange(last + 1, dtype=jnp.float32),
        )
        coins = (
            jax.random.bits(rounding_key, places.shape, jnp.uint32) % _ROUNDING_GRAIN
        )
        goes_up = coins < (places % 1) * _ROUNDING_GRAIN
        points = (places.astype(jnp.int32) + goes_up).clip(0, last)
        return self._release(noise_key, points)

    def _rounding_bias(self) -> float:
        """The most that rounding adds to the mean of a square."""
        return float(np.diff(self.grid).max() ** 2 / 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableRandomizer(NumberRandomizer):
    """A randomizer of numbers that draws from a table of probabilities, designed for a prior.

    Attributes:
      prior: A weight for each point. It must be public, or come from a release that is
        paid for. By default all are equal.
    """

    prior: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "prior", checked_prior(self.prior, len(self.grid)))

    @property
    @abc.abstractmethod
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """For each point, the law of the `outputs`, out of 2**64."""

    @property
    @abc.abstractmethod
    def outputs(self) -> np.ndarray:
        """The values that it may release, in rising order."""

    @property
    @abc.abstractmethod
    def _estimates(self) -> np.ndarray:
        """What each output says of the label."""

    @property
    def law(self) -> np.ndarray:
        """The probability of each output given each point of the grid, as [points, outputs]."""
        return np.array(self.weights, float) / randomness.TOTAL_WEIGHT

    def _error_of(self, values: np.ndarray) -> float:
        squares = np.square(values - np.array(self.grid)[:, None])
        return float(np.array(self.prior) @ (self.law * squares).sum(1))

    @property
    def squared_error(self) -> float:
        """The mean squared difference between release and label, under the prior."""
        return self._error_of(self.outputs)

    @property
    def variance(self) -> float:
        """The mean squared error of the label's estimate in `moments`, under the prior."""
        return self._error_of(self._estimates)

    def _release(self, key: jax.Array, points: jax.Array) -> jax.Array:
        drawn = randomness.sample_rows(key, self.weights, points)
        return jnp.asarray(self.outputs, jnp.float32)[drawn]

    def _places(self, release: jax.Array | np.ndarray) -> jax.Array:
        middles = (self.outputs[1:] + self.outputs[:-1]) / 2
        return jnp.searchsorted(jnp.asarray(middles, jnp.float32), jnp.asarray(release))

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        """Returns log P(release | point of the grid), as [rows, points]."""
        return jnp.asarray(np.log(self.law.T), jnp.float32)[self._places(release)]

    def moments(self, release: np.ndarray) -> np.ndarray:
        """Returns [rows, 3]: estimates of the label and its square, and the square's worst bias.

        With few outputs no estimate of the square is unbiased, so this takes a near
        one.
        """
        law, squares = self.law, np.square(self.grid)
        # Ridge regression, which trades bias against the variance over so many rows.
        penalty = np.diag(law.mean(0)) / len(release)
        of_square = np.linalg.solve(
            law.T @ law / len(law) + penalty, law.T @ squares / len(law)
        )
        bias = np.abs(law @ of_square - squares).max() + self._rounding_bias()
        table = np.column_stack([self._estimates, of_square, np.full(len(law.T), bias)])
        return table[np.asarray(self._places(release))]
