"""Backward correction of the probabilities of a model that took noisy labels for true ones."""

import os

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import errors
from labeldp_jax.app.handover import calibration
from labeldp_jax.app.handover.manifest import Manifest

MIN_ROWS = 100
"""Fewer rows than this say too little to calibrate by."""

# A corrected probability of 0 would be surer than the data allow.
_MIN_PROBABILITY = 1e-4


def correct(
    probabilities: ArrayLike,
    manifest: Manifest | str | os.PathLike[str],
    *,
    held_out: tuple[ArrayLike, ArrayLike] | None = None,
    clip: bool = True,
) -> np.ndarray:
    """Corrects the probabilities of a model that another tool trained on randomized labels.

    Such a model predicts the noisy labels, so its probabilities `q` are pulled toward uniform.
    With the manifest's `correction`, `(q - offset) / slope` estimates those of the true labels.
    For a rare class many such estimates are below 0, so they are calibrated too: best by
    `held_out`. Without it, a batch of 100 rows or more is shrunk toward its own mean, which it
    keeps, so a row's result depends on the others. It costs no epsilon.

    >>> manifest = Manifest("rr", 1.0, ("no", "yes"), "ill", secret_noise=True)
    >>> correct([0.372], manifest).round(3)
    array([0.223])

    Args:
      probabilities: [rows, classes], or [rows] for any one class. For the mechanisms `subset`
        and `laplace`, the predicted means of the released columns.
      manifest: The `Manifest` from `randomize`, or its path.
      held_out: The model's probabilities for released rows that it did not train on, and those
        rows' released labels. `cross_val_predict` gives such probabilities for all rows. One
        probability a row is for the manifest's second class.
      clip: If false, it returns the estimates as they are, which may lie outside [0, 1].
    """
    if not isinstance(manifest, Manifest):
        manifest = Manifest.read(manifest)
    if not manifest.classes:
        raise errors.SettingsError(
            "Released numbers are unbiased, and need no correction."
        )
    estimates = _estimates(probabilities, manifest)
    if not clip:
        if held_out is not None:
            raise errors.SettingsError("held_out calibrates, so leave out clip=False.")
        return estimates
    by_class = _by_class(estimates)
    if held_out is not None:
        corrected = _calibration(*held_out, manifest)(by_class)
    elif len(by_class) >= MIN_ROWS:
        corrected = calibration.by_moments(by_class)(by_class)
    else:
        corrected = by_class
    corrected = corrected.clip(_MIN_PROBABILITY / len(manifest.classes))
    corrected /= corrected.sum(1, keepdims=True)
    return (
        corrected if estimates.ndim == 2 else corrected[:, 1].reshape(estimates.shape)
    )


def _estimates(probabilities: ArrayLike, manifest: Manifest) -> np.ndarray:
    """Returns what undoing the noise makes of the probabilities, which may leave [0, 1]."""
    count = len(manifest.classes)
    try:
        noisy = np.asarray(probabilities, float)
    except (TypeError, ValueError):
        raise errors.DataError("The probabilities must be numbers.") from None
    if noisy.shape[1:] not in ((), (count,)) or not np.isfinite(noisy).all():
        raise errors.DataError(
            f"Give finite probabilities as [rows] or [rows, {count}], got {noisy.shape}."
        )
    offset, slope = manifest.correction
    return (noisy - offset) / slope


def _by_class(estimates: np.ndarray) -> np.ndarray:
    """Returns [rows, classes]. One class alone comes second, after all the others together."""
    return estimates if estimates.ndim == 2 else np.c_[1 - estimates, estimates]


def _calibration(
    probabilities: ArrayLike, labels: ArrayLike, manifest: Manifest
) -> calibration.Calibration:
    estimates = _by_class(_estimates(probabilities, manifest))
    if not manifest.is_one_column or estimates.shape[1] != len(manifest.classes):
        raise errors.SettingsError(
            "held_out needs a release by rr, and a probability for each of its classes."
        )
    released = manifest.space.encode(np.asarray(labels), name="held-out label")
    if len(released) != len(estimates) or len(released) < MIN_ROWS:
        raise errors.DataError(
            f"held_out needs {MIN_ROWS} rows or more, each with probabilities and a label."
        )
    return calibration.by_likelihood(estimates, released, *manifest.correction)
