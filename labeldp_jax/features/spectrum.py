"""Principal components, half whitened: the last step of the fitted encoders.

Each component is divided by the fourth root of its variance. Under one Gaussian
prior on all weights, a linear model then trusts the strong components most.
"""

from types import ModuleType

import chex
import jax
import jax.numpy as jnp
import numpy as np

_MAX_VALUES = 2**28  # Of the encoded rows together: 1 GiB.
_WORTH_COMPILING = 10**10  # Multiplications. Less is done on the host.
_MAX_SOLVED_WHOLE = 2048
_SPARE = 128
_POWER_STEPS = 3


def width(rows: int, effort: int) -> int:
    """Returns the most components to keep."""
    return int(np.clip(min(rows // 3, effort * _MAX_VALUES // rows), 64, 1024 * effort))


def sample(x: np.ndarray, rows: int) -> np.ndarray:
    """Returns at most `rows` of the rows, evenly spaced."""
    return x[np.linspace(0, len(x) - 1, min(rows, len(x))).astype(int)]


def _eigen(
    matrix: chex.Array, most: int, xp: ModuleType
) -> tuple[np.ndarray, chex.Array]:
    """Returns the largest eigenvalues of a covariance, falling, and their vectors.

    A large one is first restricted to about the right subspace (Halko et al., 2011). The
    vectors still give uncorrelated columns, whose variances are exactly the values.
    """
    basis = None
    if len(matrix) > max(_MAX_SOLVED_WHOLE, 2 * (most + _SPARE)):
        shape = len(matrix), most + _SPARE
        basis = np.random.default_rng(0).standard_normal(shape, np.float32)
        for _ in range(_POWER_STEPS):
            basis = xp.linalg.qr(matrix @ basis)[0]
        matrix = basis.T @ (matrix @ basis)
    values, vectors = xp.linalg.eigh(matrix)
    vectors = vectors[:, : -most - 1 : -1]
    if basis is not None:
        vectors = basis @ vectors
    return np.asarray(values)[: -most - 1 : -1], vectors


@jax.jit
def _inner_products(columns: jax.Array) -> jax.Array:
    return columns.T @ columns


@jax.default_matmul_precision("highest")  # Weak components drown in any less.
def components(
    rows: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the mean, the top variances in falling order, and their directions."""
    mean = rows.mean(0, dtype=np.float64).astype(np.float32)
    centred = rows - mean
    is_wide = len(rows) < rows.shape[1]
    columns = centred.T if is_wide else centred
    if rows.size * min(rows.shape) > _WORTH_COMPILING:
        variances, vectors = _eigen(_inner_products(columns), most, jnp)
    else:
        variances, vectors = _eigen(columns.T @ columns, most, np)
    directions = np.array(columns @ vectors if is_wide else vectors)
    directions /= np.maximum(np.linalg.norm(directions, axis=0), 1e-30)
    variances = np.maximum(variances / len(rows), 1e-12)
    keep = variances >= 1e-6 * variances[0]  # The rest is rounding error.
    return mean, variances[keep], np.ascontiguousarray(directions[:, keep])


def fit(rows: np.ndarray, most: int) -> dict[str, np.ndarray]:
    """Returns the `centre` and `projection` whose outputs have a mean square of 1."""
    mean, variances, directions = components(rows, most)
    scales = variances**-0.25 / np.sqrt(np.sqrt(variances).mean())
    return {"centre": mean, "projection": (directions * scales).astype(np.float32)}
