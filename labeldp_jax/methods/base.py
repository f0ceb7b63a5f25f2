"""What the methods that take a learner share: their result, and the choice of their rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import jax
import numpy as np

from labeldp_jax import array_ops, errors, mechanisms, randomness
from labeldp_jax.base import Json
from labeldp_jax.features import bags as cutting
from labeldp_jax.labels import NumberSpace
from labeldp_jax.learners import Features, Targets, additive
from labeldp_jax.learners.additive import folds
from labeldp_jax.learners.base import (
    Fitted,
    Inputs,
    Predictor,
    PredictorT,
    check_takes,
    named_rng,
)
from labeldp_jax.predictors import links
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.training import shapes

Once = Callable[[str, Callable[[], np.ndarray]], np.ndarray]
"""`PrivateLabels.once`, or a store's."""

Say = Callable[[str], None]
"""Gets a line about what a method is doing, as `print` does."""

# All columns together have a variance of about 1, so unlike weights are cut apart first.
_SCALE_OF_WEIGHTS = 4.0
_NEARLY_ALL = 0.75  # Of the rows. `fit` passes on nine tenths or more.


def silent(line: str) -> None:
    """Says nothing."""


class Released(NamedTuple):
    """The noisy totals of a method's bags, to which a later call can add those of new rows.

    Attributes:
      rows: int[n] of places among the features, each in one of int[n] `bags`.
      totals: [bags, classes] of counts, or [bags] of sums of labels that are scaled to [0, 1].
      variances: float[bags] of their noise.
      mean: For numbers, the estimate of those labels' mean.
    """

    rows: np.ndarray
    bags: np.ndarray
    totals: np.ndarray
    variances: np.ndarray
    mean: float | None = None

    @classmethod
    def joined(
        cls, parts: Sequence["Released"], mean: float | None = None
    ) -> "Released":
        """Returns the bags of all the parts, whose rows are disjoint."""
        starts = np.cumsum([0, *(len(part.totals) for part in parts)])
        return cls(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([p.bags + s for p, s in zip(parts, starts, strict=False)]),
            np.concatenate([part.totals for part in parts]),
            np.concatenate([part.variances for part in parts]),
            mean,
        )


def new_rows(
    rows: np.ndarray | None, count: int, earlier: Released | None
) -> np.ndarray:
    """Returns `rows`, by default all, without those that are in the `earlier` bags."""
    rows = rows_or_all(rows, count)
    if earlier is not None:
        rows = rows[~np.isin(rows, rows_or_all(earlier.rows, count))]
    if not len(rows):
        raise errors.DataError("There is no row that has not been released.")
    return rows


@dataclasses.dataclass(frozen=True, eq=False)
class MethodResult(Generic[PredictorT]):
    """A learner's predictor, with what it was fitted to. The labels' guarantee covers all of it.

    Attributes:
      predictor: What the learner returned.
      targets: What the releases say. Another learner can be fitted to them at no further cost.
      info: The mechanisms and the sizes that the method chose.
      offset: What the method adds to the predictor's outputs.
      space: For labels that are numbers, their range and loss.
      link: What turns the predictor's outputs into one for a number, if they are not that.
      released: For a method of bags, what a call on further rows takes as `earlier`.
    """

    predictor: PredictorT
    targets: Targets = dataclasses.field(repr=False)
    info: Json
    offset: float = 0.0
    space: NumberSpace | None = None
    link: links.Link | None = None
    released: Released | None = dataclasses.field(default=None, repr=False)

    def logits(self, x: Inputs) -> np.ndarray:
        """Returns float[rows, outputs]: a logit for each class, or one output for numbers."""
        outputs = np.asarray(self.predictor.logits(x)) + np.float32(self.offset)
        return outputs if self.link is None else self.link(outputs)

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
    key: jax.Array,
    count: int,
    fraction: float,
    once: Once,
    groups: np.ndarray | None = None,
    rows: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted rows to train on, and those to hold out. It reads no label.

    Args:
      count: The number of all rows, of which at most `fraction` are held out.
      groups: int[count] of each row's person, who then lies on one side alone.
      rows: Those to split; by default, all.
    """

    def shuffle() -> np.ndarray:
        rng = named_rng(key, "split")
        if groups is None:
            return rng.permutation(count)
        return np.argsort(rng.permutation(groups.max() + 1)[groups], stable=True)

    end = int(count * errors.fraction("validation_fraction", fraction))
    order = once("split", shuffle)
    if rows is not None:
        order = order[np.isin(order, rows_or_all(rows, count))]
    end = min(end, len(order) - 1)
    if groups is not None:
        end = np.argmax(groups[order] == groups[order[end]]).item()
    return np.sort(order[end:]), np.sort(order[:end])


def rows_to_split(rows: np.ndarray | None, count: int) -> int:
    """Returns the number of rows of which a method's `validation_fraction` is a share.

    It is that of `rows`. If those are nearly all it is `count`, as under `fit`, whose
    fraction is a share of the whole data set.
    """
    used = len(rows_or_all(rows, count))
    return count if used >= _NEARLY_ALL * count else used


def split_for_validation(
    key: jax.Array,
    labels: PrivateLabels,
    fraction: float,
    groups: np.ndarray | None,
    rows: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted `rows` that a method trains on, and those that choose its model."""
    used = rows_to_split(rows, len(labels)) / len(labels)
    of_all = used * errors.fraction("validation_fraction", fraction)
    return hold_out(key, len(labels), of_all, labels.once, groups, rows)


def cut_into_bags(
    key: jax.Array,
    x: Features,
    rows: np.ndarray,
    points: np.ndarray,
    wanted_sizes: np.ndarray,
) -> np.ndarray:
    """Returns the bag of each of `rows`, by their `points`.

    A learner takes a bag as a whole. So its rows have similar weights, and its persons lie in
    one of the learner's folds.
    """
    rng = named_rng(key, "bags")
    if x.weights is not None:
        by_weight = _SCALE_OF_WEIGHTS * np.sqrt(x.weights_of(rows))
        points = np.column_stack([points, by_weight.astype(points.dtype)])
    if x.groups is None:
        return cutting.cut(rng, points, wanted_sizes)
    bags = np.full(len(rows), -1, np.int32)
    of_rows = folds.of_groups(x.groups[rows])
    for fold in np.unique(of_rows):
        own = of_rows == fold
        bags[own] = bags.max() + 1 + cutting.cut(rng, points[own], wanted_sizes[own])
    return bags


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


def outputs_of(predictor: Predictor, x: Inputs, rows: np.ndarray) -> np.ndarray:
    """Returns float64[len(rows), outputs], with what any exposures add to the last."""
    outputs = np.array(predictor.logits(take(x, rows)), float)
    outputs[:, -1] += Features.of(x).offsets_of(rows)
    return outputs


def as_fitted(result: MethodResult[Fitted]) -> Fitted:
    """Returns a built-in learner's predictor, with the method's offset and link in it."""
    fitted = result.predictor.shifted(result.offset)
    return dataclasses.replace(fitted, link=result.link or fitted.link)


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
