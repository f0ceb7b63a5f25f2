"""The `Targets` of labels that were each randomized, for classes and for numbers."""

from typing import Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import labels, mechanisms
from labeldp_jax.labels.families import Spread
from labeldp_jax.learners import likelihoods
from labeldp_jax.learners.targets import RowTargets
from labeldp_jax.learners.validation import ClassValidation, NumberValidation
from labeldp_jax.predictors import links
from labeldp_jax.training import shapes

_MIN_VARIANCE = 1e-8
_MIN_MEAN = 0.01


def targets_of(
    mechanism: mechanisms.Randomizer,
    release: np.ndarray,
    *,
    held_out: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    post_processing: str = "posterior",
) -> RowTargets:
    """Returns the `Targets` of class labels that `mechanism` has randomized. It spends nothing.

    Args:
      mechanism: The randomizer that made the release.
      release: [rows, ...], with a row for each row of the features.
      held_out: int[n] of rows to leave out, by which a built-in learner chooses its model.
      rows: int[m] of rows to train on; by default, all that are not held out.
      post_processing: One of `mechanisms.POST_PROCESSINGS`.
    """
    release = np.asarray(release)
    rows, held_out = _parted(len(release), rows, held_out)
    return RowTargets(
        rows,
        mechanism.num_classes,
        mechanisms.release_loss(mechanism, post_processing),
        (release, np.arange(len(release), dtype=np.int32)),
        ClassValidation(held_out, release[held_out], mechanism),
        is_flat=post_processing != "posterior",
    )


class Moments(Protocol):
    """The part of a `NumberRandomizer` that learning needs."""

    @property
    def variance(self) -> float: ...

    def moments(self, release: np.ndarray) -> np.ndarray: ...


def number_targets(
    mechanism: Moments,
    release: np.ndarray,
    space: labels.NumberSpace,
    held_out: np.ndarray | None = None,
    rows: np.ndarray | None = None,
) -> RowTargets:
    """Returns the space's loss on the mechanism's estimates of labels from 0 to 1."""
    rows, held_out = _parted(len(release), rows, held_out)
    family = space.family
    moments = mechanism.moments(release)
    estimates = moments[:, 0]
    # The variance of the release is that of the noise plus that of the labels.
    used = estimates[np.union1d(rows, held_out)]
    whole = max(float(used.var()), _MIN_VARIANCE)
    noise = min(mechanism.variance, 0.99 * whole)
    unit = family.unit_variance(np.array(max(used.mean(), _MIN_MEAN)), np.array(1))
    spread = Spread(1, float((whole - noise) / unit), noise)

    def loss(outputs: jax.Array, estimates: jax.Array) -> jax.Array:
        return family.loss(family.mean(outputs[..., 0]), estimates, spread)

    return RowTargets(
        rows,
        1,
        loss,
        estimates.astype(np.float32),
        NumberValidation(held_out, moments[held_out], space, spread),
        as_likelihood=lambda estimates: likelihoods.Sums(family, estimates, spread),
        standard=links.Affine.standardising(family, used.mean(), whole - noise),
    )


def _parted(
    count: int, rows: np.ndarray | None, held_out: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of `rows` that are not held out, and the held-out ones."""
    held_out = _row_numbers("held_out", () if held_out is None else held_out, count)
    others = np.delete(np.arange(count), held_out)
    if rows is None:
        return others, held_out
    return np.intersect1d(others, _row_numbers("rows", rows, count)), held_out


def _row_numbers(name: str, rows: ArrayLike, count: int) -> np.ndarray:
    """Returns int[n] of rows below `count`, where n may be 0."""
    rows = np.asarray(rows)
    return (shapes.row_numbers(rows, count, name) if rows.size else rows).astype(int)
