"""Fits a linear head to noisy class totals, by matching the totals it predicts.

Plain softmax regression on a noisy total chases values that no labelling gives.
Here each total is an observation with a known variance, so it weighs only as much
as it deserves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import training
from labeldp_jax.base import Progress
from labeldp_jax.learners import search
from labeldp_jax.runtime import sums

Array = np.ndarray | jax.Array

_FISSION = 0.5
_PRECISE = 0.02  # A standard error, relative to the rarest class's count.


class Measurements(NamedTuple):
    """Noisy linear measurements of the one-hot labels of some points.

    A point is a row, or the mean of a group of rows.

    Attributes:
      values: [totals, classes].
      variances: [totals]: of the noise, plus that of labels given their features.
      design: [points, totals]; or with `bags`, [points]: how much a point counts.
      bags: [points]: the one total that each point adds to.
    """

    values: Array
    variances: Array
    design: Array
    bags: Array | None = None


def label_variance(num_classes: int) -> float:
    """Returns a guess at p (1 - p) for one class of one row, given its features."""
    return 0.2 / num_classes


def misfit(logits: jax.Array, totals: Measurements) -> jax.Array:
    """Returns float[totals]: the Gaussian loss of each, given [points, classes] of logits."""
    probabilities = jax.nn.softmax(logits)
    if totals.bags is None:
        predicted = (probabilities.T @ totals.design).T
    else:
        weighted = totals.design[:, None] * probabilities
        predicted = sums.segment_sum(weighted, totals.bags, len(totals.values))
    gaps = predicted - totals.values
    gaps -= gaps.mean(1, keepdims=True)  # The sum over classes is public.
    return jnp.square(gaps).sum(1) / totals.variances / 2


def _match_shares(
    weights: np.ndarray, points: np.ndarray, totals: Measurements
) -> np.ndarray:
    """Moves the bias to give the class shares of the counts, if those are precise.

    A head that misses some structure otherwise overrates a rare class.
    """
    if totals.bags is None:
        return weights
    counts = np.asarray(totals.values).sum(0, dtype=float)
    design = np.asarray(totals.design)
    # The sum over classes is public.
    counts += (design.sum() - counts.sum()) / len(counts)
    if np.sqrt(np.sum(totals.variances)) > _PRECISE * counts.min():
        return weights
    logits = training.linear_logits(weights, points)
    shift = search.matching_shift(logits, design, counts)
    return np.vstack([weights[:-1], weights[-1] + shift])


def fit(
    rng: np.random.Generator,
    points: np.ndarray,
    totals: Measurements,
    *,
    precision: float | np.ndarray,
    passes: int,
    progress: Progress,
) -> search.Choice:
    """Returns the head, whose `weights` are final.

    The prior is chosen by data fission (Leiner et al., 2023): adding public noise
    to the release, and subtracting a multiple of it, gives two copies whose errors
    are uncorrelated. One is fitted and the other judges, at no cost in privacy.

    Args:
      rng: Public randomness.
      points: [points, columns] of encoded features.
      totals: The release.
      precision: How sharply the totals pin the class shares along a column of mean
        square 1; one number, or one for each column and the bias.
      passes: L-BFGS iterations at each scale.
      progress: Where to report.
    """
    num_classes = totals.values.shape[1]
    solver = training.LinearSolver(points, num_classes, misfit)
    noise = (
        rng.standard_normal(totals.values.shape, np.float32)
        * np.sqrt(totals.variances)[:, None]
    )
    totals = jax.device_put(totals)
    blurred = totals._replace(
        values=totals.values + _FISSION * noise,
        variances=totals.variances * (1 + _FISSION**2),
    )
    held_out = totals._replace(values=totals.values - noise / _FISSION)

    def solve(
        scale: float,
        start: np.ndarray | None,
        columns: int | None,
        given: Measurements = blurred,
    ) -> np.ndarray:
        curvature = precision * 0.03 / num_classes
        return solver.solve(
            given,
            scale=scale,
            curvature=curvature,
            passes=passes,
            start=start,
            columns=columns,
        )

    def validate(weights: np.ndarray) -> dict[str, float]:
        return {"validation_loss": solver.loss(weights, held_out) / len(totals.values)}

    choice = search.search(solve, validate, points, progress, cautious=True)
    weights = solve(choice.prior_scale, choice.weights, None, totals)
    weights = search.sharpen(weights, choice.gain, points)
    return choice._replace(weights=_match_shares(weights, points, totals))
