"""Encoders of tables and embeddings: `whiten` is linear, and `kernel` is not."""

import jax
import numpy as np

from labeldp_jax.features import ramps, spectrum, standardize
from labeldp_jax.predictors import encoders

_SAMPLE_ROWS = 20_000
_MAX_COLUMNS = 2048  # Wider rows are projected at random first.
_MAX_BENT_COLUMNS = 128  # Wider rows are taken for embeddings, whose axes mean nothing.
_RAMPS = 512
_WAVES = 768
_WIDTH = 512

_expanded = jax.jit(encoders.expanded)


def _fit_scales(rng: np.random.Generator, x: np.ndarray) -> dict[str, np.ndarray]:
    arrays = standardize.fit(x.reshape(len(x), -1))
    rows = spectrum.sample(x, _SAMPLE_ROWS).reshape(-1, x[0].size).astype(np.float32)
    # Scaling a column that is nearly always one value, such as a rare category or a
    # corner pixel, to unit variance would let its few other rows dominate.
    spread = (rows.max(0) - rows.min(0)) / 4
    is_sparse = np.mean(rows == np.median(rows, 0), 0) > 0.5
    floor = np.minimum(spread, 4 * arrays["scale"])
    arrays["scale"] = np.maximum(arrays["scale"], np.where(is_sparse, floor, 0))
    if rows.shape[1] > _MAX_COLUMNS:
        arrays["sketch"] = rng.standard_normal(
            (rows.shape[1], _MAX_COLUMNS // 2), np.float32
        )
    return arrays


def _fit_ramps(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Places ramps between quantiles of each column that has over two values."""
    if rows.shape[1] > 4 * _MAX_BENT_COLUMNS:
        return {}
    bent = [index for index, column in enumerate(rows.T) if len(np.unique(column)) > 2]
    if not 0 < len(bent) <= _MAX_BENT_COLUMNS:
        return {}
    placed = ramps.between_quantiles(rows, bent, min(_RAMPS // len(bent) // 2, 8))
    return {f"ramp_{name}": array for name, array in placed._asdict().items()}


def _fit_projection(arrays: dict, x: np.ndarray, effort: int) -> dict[str, np.ndarray]:
    rows = spectrum.sample(x, _SAMPLE_ROWS)
    blocks = jax.jit(encoders.blocks)(arrays, spectrum.sample(rows, 2000))
    variances = np.array([np.var(np.asarray(block), 0).sum() for block in blocks])
    variances = np.where(variances > 1e-9, variances, 1)
    arrays["block_scales"] = variances ** np.float32(-0.5)
    expanded = np.asarray(_expanded(arrays, rows))
    most = min(spectrum.width(len(x), effort), _WIDTH * effort)
    return arrays | spectrum.fit(expanded, most)


@jax.default_matmul_precision("highest")
def fit_whiten(x: np.ndarray, effort: int) -> dict[str, np.ndarray]:
    """Standardises the columns and takes their half-whitened principal components."""
    return _fit_projection(_fit_scales(np.random.default_rng(0), x), x, effort)


@jax.default_matmul_precision("highest")
def fit_kernel(x: np.ndarray, effort: int) -> dict[str, np.ndarray]:
    """Adds random Fourier features (Rahimi and Recht, 2007) and per-column ramps."""
    rng = np.random.default_rng(0)
    arrays: dict = _fit_scales(rng, x)
    rows = spectrum.sample(x, _SAMPLE_ROWS)
    z = np.asarray(encoders.clipped(arrays, spectrum.sample(rows, 2000)))
    radius = max(np.sqrt(z.var(0).sum()), 1e-6)
    waves = _WAVES * effort
    # Several bandwidths, so that none has to be tuned.
    bandwidths = np.geomspace(1, 3, waves) / radius
    frequencies = rng.normal(size=(z.shape[1], waves)) * bandwidths
    arrays["frequencies"] = frequencies.astype(np.float32)
    arrays["phases"] = rng.uniform(0, 2 * np.pi, waves).astype(np.float32)
    arrays |= _fit_ramps(rows.reshape(len(rows), -1).astype(np.float32))
    return _fit_projection(arrays, x, effort)
