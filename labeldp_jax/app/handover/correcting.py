"""Backward correction of the probabilities of a model that took noisy labels for true ones."""

import os

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import errors
from labeldp_jax.app.handover.manifest import Manifest

# A corrected probability of 0 would be surer than the data allow.
_MIN_PROBABILITY = 1e-4


def correct(
    probabilities: ArrayLike,
    manifest: Manifest | str | os.PathLike[str],
    *,
    clip: bool = True,
) -> np.ndarray:
    """Corrects the probabilities of a model that another tool trained on randomized labels.

    Such a model predicts the noisy labels, so its probabilities `q` are pulled toward uniform.
    This returns `(q - offset) / slope`, with the manifest's `correction`, which estimates the
    probabilities of the true labels. It costs no epsilon.

    >>> manifest = Manifest("rr", 1.0, ("no", "yes"), "ill", secret_noise=True)
    >>> correct([0.372], manifest).round(3)
    array([0.223])

    Args:
      probabilities: [rows, classes], or [rows] for any one class. For the mechanisms `subset`
        and `laplace`, the predicted means of the released columns.
      manifest: The `Manifest` from `randomize`, or its path.
      clip: Whether to keep each probability above 0 and below 1. That raises the mean of a rare
        class and ties the lowest scores, so leave it off for totals and rankings.
    """
    if not isinstance(manifest, Manifest):
        manifest = Manifest.read(manifest)
    if not (count := len(manifest.classes)):
        raise errors.SettingsError(
            "Released numbers are unbiased, and need no correction."
        )
    try:
        noisy = np.asarray(probabilities, float)
    except (TypeError, ValueError):
        raise errors.DataError("The probabilities must be numbers.") from None
    if noisy.shape[1:] not in ((), (count,)) or not np.isfinite(noisy).all():
        raise errors.DataError(
            f"Give finite probabilities as [rows] or [rows, {count}], got {noisy.shape}."
        )
    offset, slope = manifest.correction
    corrected = (noisy - offset) / slope
    if not clip:
        return corrected
    if noisy.ndim < 2:
        return corrected.clip(_MIN_PROBABILITY / count, 1 - _MIN_PROBABILITY / count)
    corrected = corrected.clip(_MIN_PROBABILITY / count)
    return corrected / corrected.sum(1, keepdims=True)
