"""The losses for numbers, each with the mean and the variance that it assumes.

Labels are scaled to [0, 1]. A loss compares the predicted sum of some rows' labels with an
unbiased release of it, in nats. Each function takes NumPy's arrays or JAX's.
"""

from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    import jax

Array = TypeVar("Array", np.ndarray, "jax.Array")

_MIN_MEAN = 1e-3  # It bounds the Poisson loss of a released number below 0.


class Spread(NamedTuple):
    """How far a released sum strays from its prediction.

    Attributes:
      dispersion: The variance of the true sum, over the family's `unit_variance`.
      noise: The variance of the noise on it.
    """

    rows: np.ndarray | float
    dispersion: float
    noise: np.ndarray | float = 0.0


class Family(Protocol):
    """A loss."""

    clipped_dispersion: ClassVar[float]
    """It makes gradients so short that DP-SGD's default clips few, which would bias the mean."""

    def mean(self, outputs: Array) -> Array:
        """Returns the label that each output predicts."""

    def output(self, means: Array) -> Array:
        """Undoes `mean`."""

    def slope(self, means: np.ndarray) -> np.ndarray:
        """Returns the derivative of `mean` by the output."""

    def unit_variance(self, sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns what the variance of a sum of so many rows is proportional to."""

    def loss(self, sums: Array, released: Array, spread: Spread) -> Array:
        """Its derivative by `sums` is their excess over `released`, over the whole variance."""


class Squared:
    """Squared error. Outputs from -2 to 2 span the range, so they have the scale of logits."""

    clipped_dispersion: ClassVar[float] = 3.0

    def mean(self, outputs: Array) -> Array:
        return 0.5 + outputs / 4

    def output(self, means: Array) -> Array:
        return 4 * means - 2

    def slope(self, means: np.ndarray) -> np.ndarray:
        return np.full_like(means, 0.25)

    def unit_variance(self, sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows

    def loss(self, sums: Array, released: Array, spread: Spread) -> Array:
        variance = spread.dispersion * spread.rows + spread.noise
        return (sums - released) ** 2 / (2 * variance)


class Poisson:
    """Poisson deviance under a log link. Noise counts as a known shift of the mean."""

    clipped_dispersion: ClassVar[float] = 12.0

    def mean(self, outputs: Array) -> Array:
        return outputs.__array_namespace__().exp(outputs.clip(max=6) - 2)

    def output(self, means: Array) -> Array:
        return means.__array_namespace__().log(means.clip(min=1e-9)) + 2

    def slope(self, means: np.ndarray) -> np.ndarray:
        return means

    def unit_variance(self, sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return sums + _MIN_MEAN * rows

    def loss(self, sums: Array, released: Array, spread: Spread) -> Array:
        shift = spread.noise / spread.dispersion + _MIN_MEAN * spread.rows
        best = released.clip(min=0)
        log_ratio = sums.__array_namespace__().log1p((sums - best) / (best + shift))
        return (sums - best - (released + shift) * log_ratio) / spread.dispersion


FAMILIES: dict[str, Family] = {"squared": Squared(), "poisson": Poisson()}
