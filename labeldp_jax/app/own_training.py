"""Adapts a user's own training function, so that `compare` and the audits can run it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from labeldp_jax import accounting, errors
from labeldp_jax.data.label_readers import NumberReader

Train = Callable[..., Any]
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


def stated_guarantee(model: object) -> accounting.Guarantee | None:
    """Returns the `guarantee` of what a `Train` returned, if it has such a field or method."""
    guarantee = getattr(model, "guarantee", None)
    if callable(guarantee):
        guarantee = guarantee()
    if not isinstance(guarantee, accounting.Guarantee | None):
        raise errors.SettingsError(
            "Your model's guarantee must be a Guarantee, such as state.guarantee()."
        )
    return guarantee


def call(train: Train, x: np.ndarray, y: np.ndarray, **settings: float | None) -> Any:
    """Returns `train(x, y)`, with those of `settings` that it has a parameter for."""
    try:
        parameters = inspect.signature(train).parameters
    except ValueError:  # A function that is written in C.
        return train(x, y)
    bound = getattr(train, "keywords", {})
    taken = (settings.keys() & [*parameters][2:]) - bound.keys()
    return train(
        x, y, **{name: settings[name] for name in taken if settings[name] is not None}
    )
