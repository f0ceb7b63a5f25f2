"""The sum of the feature rows of each class, with Gaussian noise."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from scipy import sparse

from labeldp_jax.accounting import GaussianEvent
from labeldp_jax.errors import DataError
from labeldp_jax.mechanisms.gaussian import Gaussian, add_to_sums

_UNIT = 2**20
_ROWS_PER_CHUNK = 8192


@dataclasses.dataclass(frozen=True)
class LabelSums:
    """A mechanism that releases the sum of each class's feature vectors, with Gaussian noise.

    The release, float[features, classes], is all that a linear model needs of the
    labels. This is a central mechanism: whoever runs it sees the labels. It clips each
    row to an L2 norm of 1, so a changed label moves the sums by at most sqrt(2),
    exactly as it moves a one-hot vector. `noise` is the `Gaussian` randomizer for such
    a vector, and gives the scale.

    It runs on the host, where rows are rounded toward zero to multiples of 2**-20
    and added as integers. A floating-point sum could move by more than one row.
    """

    noise: Gaussian
    over: ClassVar[str] = "features"

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.noise.num_classes

    @property
    def variance(self) -> float:
        """The variance of the noise on one sum."""
        return self.noise.stddev**2

    @property
    def event(self) -> GaussianEvent:
        """The privacy cost of one release, when one label is replaced."""
        return self.noise.event

    def exact_sums(self, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the sums without noise, in float64. They are private."""
        sums = np.zeros((self.noise.num_classes, rows.shape[1]), np.int64)
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = np.array(rows[start : start + _ROWS_PER_CHUNK], np.float64)
            lengths = np.linalg.norm(chunk, axis=1, keepdims=True) * (1 + 1e-12)
            if not np.isfinite(lengths).all():
                raise DataError("Label sums need finite features.")
            fixed = (chunk * (_UNIT / np.maximum(lengths, 1))).astype(np.int64)
            cells = (labels[start : start + _ROWS_PER_CHUNK], np.arange(len(chunk)))
            ones = np.ones(len(chunk), np.int64)
            sums += sparse.csr_array((ones, cells), (len(sums), len(chunk))) @ fixed
        return sums.T / _UNIT

    def release(
        self, key: jax.Array, labels: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Returns the noisy sums of float[n, features] `rows`, grouped by int[n] `labels`."""
        sums = self.exact_sums(np.asarray(labels), rows)
        return add_to_sums(key, sums, self.noise.stddev)
