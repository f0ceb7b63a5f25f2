"""What the methods that take a learner share: their result, and the choice of their rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Generic

import jax
import numpy as np

from labeldp_jax import array_ops, errors, mechanisms, randomness
from labeldp_jax.base import Json
from labeldp_jax.labels import NumberSpace
from labeldp_jax.learners import Features, Targets, additive
from labeldp_jax.learners.base import (
    Fitted,
    Inputs,
    Predictor,
    PredictorT,
    check_takes,
    named_rng,
)
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.training import shapes

Once = Callable[[str, Callable[[], np.ndarray]], np.ndarray]
"""`PrivateLabels.once`, or a store's."""

Say = Callable[[str], None]
"""Gets a line about what a method is doing, as `print` does."""


def silent(line: str) -> None:
    """Says nothing."""


@dataclasses.dataclass(frozen=True, eq=False)
class MethodResult(Generic[PredictorT]):
    """A learner's predictor, with what it was fitted to. The labels' guarantee covers all of it.

    Attributes:
      predictor: What the learner returned.
      targets: What the releases say. Another learner can be fitted to them at no further cost.
      info: The mechanisms and the sizes that the method chose.
      offset: What the method adds to the predictor's outputs.
      space: For labels that are numbers, their range and loss.
    """

    predictor: PredictorT
    targets: Targets = dataclasses.field(repr=False)
    info: Json
    offset: float = 0.0
    space: NumberSpace | None = None

    def logits(self, x: Inputs) -> np.ndarray:
        """Returns float[rows, outputs]: a logit for each class, or one output for numbers."""
        return np.asarray(self.predictor.logits(x)) + np.float32(self.offset)

    def predict(self, x: Inputs) -> np.ndarray:
        """Returns [rows] of the likeliest classes, or of numbers within the range."""
        logits = self.logits(x)
        return logits.argmax(-1) if self.space is None else self.space.predict(logits)


def check_arguments(
    key: jax.Array, labels: PrivateLabels, x: Inputs, learner: object, targets: type
) -> None:
    """Raises, before anything is spent, unless these fit a method that makes such `targets`."""
    if not isinstance(labels, PrivateLabels):
        raise errors.SettingsError(
            "Give the labels as labeldp_jax.PrivateLabels(y, labeldp_jax.secret_key())."
        )
    if len(x) != len(labels):
        raise errors.DataError(
            f"Got {len(x)} rows of features and {len(labels)} labels."
        )
    randomness.check_public(key)
    if not isinstance(x, Features):  # Those come from `fit`, which has checked them.
        array_ops.check_features(x)
    check_takes(learner, targets)


def checked_totals(
    mechanism: object, over: str, num_classes: int, epsilon: float | None = None
) -> mechanisms.Totals:
    """Returns a user's mechanism, if it adds up `over` what the method does."""
    if not isinstance(mechanism, mechanisms.Totals) or mechanism.over != over:
        raise errors.SettingsError(
            f"This method takes no mechanism but a Totals over {over}; leave it out."
        )
    if epsilon is not None:
        raise errors.SettingsError("A mechanism has its own noise; leave out epsilon.")
    return mechanisms.checked_totals(mechanism, num_classes)


def rows_or_all(rows: np.ndarray | None, count: int) -> np.ndarray:
    """Returns `rows` as checked indices below `count`; by default, all."""
    return (
        np.arange(count)
        if rows is None
        else shapes.row_numbers(np.asarray(rows), count)
    )


def hold_out(
    key: jax.Array, rows: int, fraction: float, once: Once
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted rows to train on, and the `fraction` to hold out. It reads no label."""
    count = int(rows * errors.fraction("validation_fraction", fraction))
    order = once("split", lambda: named_rng(key, "split").permutation(rows))
    return np.sort(order[count:]), np.sort(order[:count])


def shuffled(
    key: jax.Array, labels: PrivateLabels, x: Features, rows: np.ndarray | None
) -> np.ndarray:
    """Returns `rows` in a public random order, from which a method cuts its stages."""
    rows = rows_or_all(rows, len(x))
    order = labels.once("stages", lambda: named_rng(key, "stages").permutation(rows))
    return additive.as_many_as_fit(order, x.dense)


def held_out_logits(predictor: Predictor, x: Inputs, rows: np.ndarray) -> np.ndarray:
    """Returns [len(rows), outputs] for its targets' held-out rows, by a model that saw none."""
    if isinstance(predictor, Fitted):  # It may have been fitted to them afterwards.
        return predictor.held_out_logits
    return np.asarray(predictor.logits(take(x, rows)))


def take(x: Inputs, rows: np.ndarray) -> Inputs:
    """Returns these rows of the features, in the form that they came in."""
    return x[rows] if isinstance(x, Features) else array_ops.take(x, rows)


def column_importance(predictor: Predictor, columns: int) -> np.ndarray | None:
    """Returns float[columns] of the shares that a model rests on; None if it predicts too little.

    A predictor that does not say is taken to rest on all columns alike.
    """
    if not getattr(predictor, "is_informative", True):
        return None
    importance = getattr(predictor, "importance", None)
    return np.full(columns, 1 / columns) if importance is None else importance


def what_is_left(epsilon: float, *spent: float) -> float:
    """Returns a hair less than the rest, so that no rounding takes the sum past `epsilon`."""
    return (epsilon - math.fsum(spent)) * (1 - 1e-12)
