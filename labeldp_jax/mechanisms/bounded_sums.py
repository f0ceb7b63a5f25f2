"""Noisy sums of secret values between 0 and 1, under public weights."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from labeldp_jax import errors, randomness
from labeldp_jax.accounting import DpEvent, GaussianEvent
from labeldp_jax.mechanisms import tables
from labeldp_jax.mechanisms.gaussian import add_to_sums

UNIT = 2**30
"""The integer that stands for 1."""

_MIN_EPSILON = 1e-9


class Summand(NamedTuple):
    """An input of `BoundedSums`: a secret value for each row, and its public weight in each sum.

    Attributes:
      values: float[rows]. Each may depend on its own row's label, and is clipped to [0, 1].
      weights: [rows, sums], public and not negative. Over all the summands of a release,
        a row's weights add up to at most 1.
    """

    values: np.ndarray
    weights: sparse.csr_array


def exact_sums(summands: Iterable[Summand]) -> np.ndarray:
    """Returns the private int64 sums, in `UNIT`s. One row moves them by a unit at most, in L1."""
    parts = []
    reach: np.ndarray | int = 0
    for values, weights in summands:
        weights = sparse.csr_array(weights)
        is_valid = ((weights.data >= 0) & (weights.data <= 1)).all()
        if not is_valid or np.shape(values) != weights.shape[:1]:
            raise errors.SettingsError(
                "A summand needs a value for each row, and weights from 0 to 1."
            )
        whole = (weights.data.astype(float) * UNIT).astype(np.int64)
        before = np.append(0, whole.cumsum())[weights.indptr]
        reach = reach + np.diff(before)
        bounded = np.nan_to_num(np.asarray(values, float)).clip(0, 1)
        terms = np.rint(np.repeat(bounded, np.diff(weights.indptr)) * whole)
        sums = np.zeros(weights.shape[1], np.int64)
        np.add.at(sums, weights.indices, terms.astype(np.int64))
        parts.append(sums)
    if np.max(reach) > UNIT:
        raise errors.SettingsError("The weights of a row add up to more than 1.")
    return np.concatenate(parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedSums:
    """A mechanism that releases weighted sums of secret values in [0, 1], with Laplace noise.

    Its inputs are `Summand`s, and the noise on each sum has the scale 1 / epsilon.

    This is a central mechanism, and it runs on the host. Terms are rounded to multiples of
    2**-30 and added as integers, and the noise is an exactly drawn integer too.

    >>> ill = Summand(np.array([1, 0, 1]), sparse.csr_array(np.ones((3, 1))))
    >>> BoundedSums(epsilon=1e3).release(randomness.secret_key(), [ill]).round()
    array([2.])
    """

    epsilon: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", errors.positive("epsilon", self.epsilon))
        if self.epsilon < _MIN_EPSILON:
            raise errors.SettingsError(
                f"Noisy sums need an epsilon of at least {_MIN_EPSILON:g} for a row."
            )

    @property
    def event(self) -> DpEvent:
        """The privacy cost of one release."""
        return DpEvent(self.epsilon)

    @property
    def variance(self) -> float:
        """The variance of the noise on one sum."""
        return 2 / self.epsilon / self.epsilon

    def release(self, key: jax.Array, summands: Iterable[Summand]) -> np.ndarray:
        """Returns the noisy sums of all the summands, one after another in a float64 vector."""
        sums = exact_sums(summands).tolist()
        epsilon = tables.exact_epsilon(self.epsilon)
        noise = randomness.discrete_laplace(key, UNIT / epsilon, len(sums))
        return np.array([(a + b) / UNIT for a, b in zip(sums, noise, strict=True)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaussianSums:
    """`BoundedSums` with floating-point Gaussian noise, for a run whose other noise is so."""

    stddev: float

    def __post_init__(self) -> None:
        least = randomness.MIN_RELATIVE_STDDEV
        object.__setattr__(
            self, "stddev", max(errors.positive("stddev", self.stddev), least)
        )

    @property
    def event(self) -> GaussianEvent:
        return GaussianEvent(self.stddev, 1.0)

    @property
    def variance(self) -> float:
        return self.stddev**2

    def release(self, key: jax.Array, summands: Iterable[Summand]) -> np.ndarray:
        return add_to_sums(key, exact_sums(summands) / UNIT, self.stddev)


Sums = BoundedSums | GaussianSums
