"""Adapts a user's own training function, so that `compare` and the audits can run it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from labeldp_jax import accounting, errors
from labeldp_jax.data.label_readers import NumberReader

Train = Callable[[np.ndarray, np.ndarray], Any]
"""Maps features and class positions to a model: a function from features to
probabilities, or an object with `predict_proba`."""


def check_options(given: Iterable[str], allowed: Iterable[str]) -> None:
    """Raises if an option was given that a training function would never see."""
    if unused := {*given} - {*allowed}:
        raise errors.SettingsError(
            f"Your own training function takes no {min(unused)}; leave it out."
        )


def log_probabilities(model: Any, x: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns [rows, classes] from what a `Train` returned."""
    predict = getattr(model, "predict_proba", model)
    found = np.asarray(predict(x), np.float64)
    if found.shape != (len(x), num_classes) or not (found >= 0).all():
        raise errors.SettingsError(
            "Your model must return a probability for each row and class."
        )
    return np.log(np.maximum(found, 1e-300))


def number_outputs(model: Any, x: np.ndarray, space: NumberReader) -> np.ndarray:
    """Returns [rows, 1] of outputs from a function to numbers, or an object with `predict`."""
    found = np.asarray(getattr(model, "predict", model)(x), np.float64)
    if found.size != len(x) or not np.isfinite(found).all():
        raise errors.SettingsError("Your model must return a number for each row.")
    return space.family.output(space.scaled(found).clip(0, 1)).reshape(-1, 1)


def claim(epsilon: float | None, delta: float | None) -> accounting.Guarantee:
    """Returns the label DP that the user claims. Nothing shows that its noise is secret."""
    if epsilon is None:
        return accounting.Guarantee()
    event = accounting.DpEvent(epsilon, delta or 0.0)
    return accounting.Guarantee("label", "replace-one", event.epsilon, event.delta)
