"""Ridge regression on piecewise linear features (ramps), and on sparse categories and words."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from labeldp_jax import training
from labeldp_jax.features import spectrum
from labeldp_jax.features.ramps import between_quantiles
from labeldp_jax.learners.additive.folds import Folds
from labeldp_jax.learners.likelihoods import BagLikelihood
from labeldp_jax.predictors.models import Ramps

_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # The prior's spread of a row's logit.
_GAINS = (1.0, 1.4, 2.0)
_ITERATIONS = 10
_QUANTILES = 4
_MAX_RAMPS = 1024
_MAX_VALUES = 2**26  # Of the ramps of all rows, unless each column has only one.
_SAMPLE_ROWS = 20_000
_BIAS_PRECISION = 0.25


class Ridge(NamedTuple):
    """The mean of the folds' weights, and what each fold's model gives.

    Attributes:
      weights: [ramps, width].
      sparse_weights: [sparse features, width].
      bias: [width].
      outputs: [folds, width, rows].
      variances: What each ramp, and then each sparse feature, adds to the outputs' variance.
    """

    ramps: Ramps
    weights: np.ndarray
    sparse_weights: np.ndarray
    bias: np.ndarray
    outputs: np.ndarray
    variances: np.ndarray
    scale: float
    history: training.History


def _place_ramps(x: np.ndarray, columns: np.ndarray) -> Ramps:
    """Places as many as fit between the columns' quantiles."""
    if len(columns) > _MAX_RAMPS:
        return Ramps.blank()
    room = min(_MAX_RAMPS, _MAX_VALUES // len(x)) // max(len(columns), 1)
    pieces = np.clip(room // 2, 1, _QUANTILES)
    return between_quantiles(spectrum.sample(x, _SAMPLE_ROWS), columns, pieces)


def _straight_ramps(x: np.ndarray, columns: np.ndarray) -> Ramps:
    """Gives the leading columns one ramp each, all of one width, so they keep their scales."""
    columns = columns[: min(_MAX_RAMPS, max(_MAX_VALUES // len(x), 1))]
    reach = 2 * np.abs(spectrum.sample(x, _SAMPLE_ROWS)).max() + 1e-30
    ends = np.full(len(columns), reach, np.float32)
    return Ramps(columns.astype(np.int32), -ends, 2 * ends)


class _Design:
    """Centred features: the ramps, turned to be uncorrelated; a sparse block; and a constant."""

    def __init__(self, x: np.ndarray, ramps: Ramps, block: sparse.csr_array) -> None:
        sample = np.asarray(ramps.of(spectrum.sample(x, _SAMPLE_ROWS)))
        self.ramp_means = sample.mean(0, dtype=float).astype(np.float32)
        centred = sample - self.ramp_means
        covariance = centred.T @ centred / len(sample)
        variances, self.turn = np.linalg.eigh(covariance)
        self.ramp_variances = covariance.diagonal()
        self._dense = np.empty((len(x), len(variances)), np.float32)
        for start in range(0, len(x), _SAMPLE_ROWS):
            rows = slice(start, start + _SAMPLE_ROWS)
            self._dense[rows] = (ramps.of(x[rows]) - self.ramp_means) @ self.turn
        self._block = block
        self.block_means = block.sum(0) / np.float32(len(x))
        squares = block.power(2).sum(0) / len(x) - self.block_means**2
        self.variances = np.concatenate([variances, squares, [1]]).clip(0).astype("f4")

    def parts(self, weights: np.ndarray) -> list[np.ndarray]:
        """Cuts [models, features] into the weights of the ramps, the block and the constant."""
        return np.split(weights, [self._dense.shape[1], -1], axis=1)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Maps [models, features] to [models, rows]."""
        dense, block, bias = self.parts(weights)
        offset = bias - (block @ self.block_means)[:, None]
        return dense @ self._dense.T + (self._block @ block.T).T + offset

    def transposed_times(self, slopes: np.ndarray) -> np.ndarray:
        """Maps [models, rows] to [models, features]."""
        totals = slopes.sum(1, keepdims=True)
        block = (self._block.T @ slopes.T).T - totals * self.block_means
        return np.hstack([slopes @ self._dense, block, totals])


def _search(
    design: _Design,
    likelihood: BagLikelihood,
    folds: Folds,
    base: np.ndarray,
    effort: int,
) -> tuple[np.ndarray, float, training.History]:
    """Widens the prior until the held-out loss stops falling. Returns the best and all losses."""
    shape = (folds.count, likelihood.width, int(likelihood.sizes.sum()))
    constant = base + np.zeros((1, *shape[1:]), np.float32)
    information = likelihood(constant).curvatures.sum() / likelihood.width
    total_variance = design.variances[:-1].sum() + 1e-9

    def solve(scale: float, start: np.ndarray) -> np.ndarray:
        precision = np.full_like(design.variances, total_variance / scale**2)
        precision[-1] = _BIAS_PRECISION
        units = (precision + 0.4 * information * design.variances) ** -0.5

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.astype(np.float32).reshape(start.shape) * units
            slopes = likelihood(base + design.times(weights).reshape(shape))
            trained = (slopes.gradients * folds.row_weights).reshape(len(start), -1)
            gradient = design.transposed_times(trained) + precision * weights
            loss = slopes.losses[folds.is_trained].sum(dtype=float)
            loss += (precision * weights**2).sum(dtype=float) / 2
            return loss, (gradient * units).ravel().astype(float)

        options = {"maxiter": _ITERATIONS * effort, "maxcor": 5, "ftol": 1e-5}
        found = optimize.minimize(
            objective,
            (start / units).ravel(),
            jac=True,
            method="L-BFGS-B",
            options=options,
        )
        return found.x.astype(np.float32).reshape(start.shape) * units

    weights = np.zeros((shape[0] * shape[1], len(design.variances)), np.float32)
    best = (weights, _SCALES[0])
    best_loss = np.inf
    history = []
    for scale in _SCALES:
        weights = solve(scale, weights)
        unseen = folds.out_of_fold(design.times(weights).reshape(shape))
        loss = min(
            folds.loss_and_gradient(likelihood, base + gain * unseen)[0]
            for gain in _GAINS
        )
        history.append({"prior_scale": scale, "validation_loss": loss / folds.held_out})
        if loss < best_loss:
            best = (weights, scale)
            best_loss = loss
        elif scale >= 1:
            break
    return *best, history


def fit(
    x: np.ndarray,
    columns: np.ndarray,
    sparse_x: sparse.csr_array,
    likelihood: BagLikelihood,
    folds: Folds,
    base: np.ndarray,
    effort: int,
    *,
    is_straight: bool = False,
) -> Ridge:
    """Fits what `columns` of `x` and the `sparse_x` add to the constant outputs `base`."""
    is_flag = ((x == 0) | (x == 1)).all(0)[columns]
    flags = columns[is_flag].astype(np.int32)
    ramps = (_straight_ramps if is_straight else _place_ramps)(x, columns[~is_flag])
    seen = np.flatnonzero(np.bincount(sparse_x.indices, minlength=sparse_x.shape[1]))
    ones = sparse.csr_array((x != 0)[:, flags], dtype=np.float32)
    block = sparse.hstack([ones, sparse_x[:, seen]], format="csr")
    design = _Design(x, ramps, block)
    weights, scale, history = _search(design, likelihood, folds, base, effort)
    outputs = design.times(weights).reshape(folds.count, likelihood.width, -1)

    mean = weights.reshape(folds.count, likelihood.width, -1).mean(0)
    of_ramps, of_block, bias = design.parts(mean)
    of_ramps = of_ramps @ design.turn.T
    bias = bias[:, 0] - of_ramps @ design.ramp_means - of_block @ design.block_means
    # A flag is a ramp from 0 to 1.
    steps = Ramps(flags, np.zeros(len(flags), "f4"), np.ones(len(flags), "f4"))
    ramps = Ramps.joined(ramps, steps)
    places = np.append(np.arange(len(ramps.columns)), len(ramps.columns) + seen)
    full = np.zeros(
        (len(ramps.columns) + sparse_x.shape[1], likelihood.width), np.float32
    )
    full[places] = np.hstack([of_ramps, of_block]).T
    variances = np.square(full).sum(1)
    variances[places] *= np.append(
        design.ramp_variances, design.variances[len(design.turn) : -1]
    )
    ramp_weights, sparse_weights = np.split(full, [len(ramps.columns)])
    return Ridge(
        ramps, ramp_weights, sparse_weights, bias, outputs, variances, scale, history
    )
