"""Calibrates a model that took randomized labels for true ones.

Undoing the noise turns its predictions into estimates of the true probabilities. Their errors
grow with them, and for a rare class many fall below 0. Clipping those would raise the mean. So
the estimates are shrunk toward their mean, and bent by a softplus to stay above 0.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

_MIN_MEAN = 1e-5
_MIN_SOFTNESS = 1e-6
_MIN_SLOPE = 0.01
# Half a row of each class, so that no rate is 0 just because the noise allows it.
_PRIOR_ROWS = 0.5
_PRIOR_VARIANCE = 2.0  # Of the logarithms of the slope and the softness.
_USUAL_SOFTNESS = 0.1  # Relative to the estimates' deviation.
_NEWTON_STEPS, _TOLERANCE = 30, 1e-3


class Calibration(NamedTuple):
    """Maps an estimate s to a softplus of `intercepts + slope * s`, which bends over `softness`."""

    intercepts: np.ndarray
    slope: float
    softness: float

    def __call__(self, estimates: np.ndarray) -> np.ndarray:
        """Returns [rows, classes] of probabilities, for estimates of that shape."""
        bent = _softplus((self.intercepts + self.slope * estimates) / self.softness)
        return bent / bent.sum(1, keepdims=True)


def _softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, values.clip(-100))


def by_likelihood(
    estimates: np.ndarray,
    released: np.ndarray,
    offset: float,
    slope: float,
    weights: np.ndarray | None = None,
) -> Calibration:
    """Returns the calibration under which held-out randomized labels are likeliest.

    Args:
      estimates: [rows, classes], by a model that did not see these rows.
      released: int[rows] of their randomized labels.
      offset: A class of probability p is released with the probability `offset + slope * p`.
      weights: How much each row counts.
    """
    rows, means = np.arange(len(estimates)), estimates.mean(0)
    weights = np.ones(len(rows)) if weights is None else weights / weights.mean()
    gaps = estimates - means
    deviation = max(gaps.std(), 10 * _MIN_SOFTNESS)
    _, guess, bend = by_moments(estimates)
    usual = np.log([guess, max(bend, _USUAL_SOFTNESS * guess * deviation)])
    unit = 1 / (slope * np.sqrt(len(rows)))  # About the standard error of a rate.

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        shrink, softness = np.exp(point[:2])
        places = (unit * point[2:] + shrink * gaps) / softness
        bent = _softplus(places)
        totals = bent.sum(1, keepdims=True)
        chances = bent / totals
        likelihoods = offset + slope * chances[rows, released]
        sums = chances.sum(0)
        surprises = (point[:2] - usual) / _PRIOR_VARIANCE
        loss = -weights @ np.log(likelihoods) - _PRIOR_ROWS * np.log(sums).sum()

        by_chance = np.tile(-_PRIOR_ROWS / sums, (len(rows), 1))
        by_chance[rows, released] -= weights * slope / likelihoods
        by_bent = (by_chance - (chances * by_chance).sum(1, keepdims=True)) / totals
        by_place = by_bent * special.expit(places)
        by_logs = [
            (by_place * gaps).sum() * shrink / softness,
            -(by_place * places).sum(),
        ]
        gradient = np.append(by_logs + surprises, by_place.sum(0) * unit / softness)
        return loss + surprises @ (point[:2] - usual) / 2, gradient

    shares = np.bincount(released, weights, len(means)) / len(rows)
    start = np.append(usual, ((shares - offset) / slope / unit).clip(1))
    bounds = np.log([(_MIN_SLOPE, 1 / _MIN_SLOPE), (_MIN_SOFTNESS, 1)]).tolist()
    found = optimize.minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds + [(None, None)] * len(means),
        options={"ftol": 1e-10, "maxfun": 300},
    ).x
    shrink, softness = np.exp(found[:2])
    return Calibration(unit * found[2:] - shrink * means, shrink, softness)


def by_moments(estimates: np.ndarray) -> Calibration:
    """Returns a calibration that keeps each class's mean, for [rows, classes] without labels.

    No probability is below 0, so the estimates that are show how large the errors are.
    """
    means = estimates.mean(0)
    # With two classes, one's estimate below 0 is the other's above 1.
    outside = estimates - estimates.clip(0, 1)
    error = 2 * np.square(outside).mean()
    shrink = max(1 - error / max(estimates.var(0).mean(), 1e-30), _MIN_SLOPE)
    softness = max(shrink * np.sqrt(error), _MIN_SOFTNESS)

    found = Calibration((1 - shrink) * means, shrink, softness)
    wanted = means.clip(_MIN_MEAN) / means.clip(_MIN_MEAN).sum()
    for _ in range(_NEWTON_STEPS):
        excess = found(estimates).mean(0) - wanted
        if (np.abs(excess) < _TOLERANCE * wanted).all():
            break
        places = (found.intercepts + shrink * estimates) / softness
        rises = special.expit(places).mean(0).clip(wanted)
        found = found._replace(intercepts=found.intercepts - excess / rises)
    return found
