"""The inputs of `evaluate`: scores and labels, read and checked before anything is spent."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from labeldp_jax import data, metrics
from labeldp_jax.app import candidates, label_reading
from labeldp_jax.app.handover.manifest import Manifest, in_words
from labeldp_jax.app.label_reading import Labelled
from labeldp_jax.app.reading import Reading, with_space
from labeldp_jax.app.result import Result
from labeldp_jax.app.run.ids import Ids
from labeldp_jax.base import Json
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.tables import files
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import Classes

Threshold = Callable[[np.ndarray], float | None]
"""Maps a model's scores for the second class to the one from which it flags a row, if any."""


class Scored(NamedTuple):
    """The rows that have a label.

    Attributes:
      scores: Each model's [rows, scores], by its name.
      y: Their encoded labels; or for a release, what `space.score_release` takes.
      features: Their table or array, if the models needed one.
      label: The column of the labels, if they had one.
      columns: The columns that the models read, and those of scores.
      ids: Those of the rows, if they have any.
    """

    scores: dict[str, np.ndarray]
    y: np.ndarray
    groups: np.ndarray | None
    space: LabelReader
    features: object = None
    label: str | None = None
    columns: Sequence[str] = ()
    ids: Ids | None = None

    @property
    def labels(self) -> np.ndarray:
        """The true labels, as the metrics take them."""
        space = self.space
        return space.unscaled(self.y) if isinstance(space, NumberReader) else self.y

    def of_rows(self, is_kept: np.ndarray) -> "Scored":
        """Returns the subset of rows that `is_kept` selects."""
        scores = {name: array[is_kept] for name, array in self.scores.items()}
        groups = None if self.groups is None else self.groups[is_kept]
        return self._replace(scores=scores, y=self.y[is_kept], groups=groups)

    def model_metrics(
        self, threshold_of: Threshold, epsilon: float = math.inf
    ) -> list[metrics.Metric]:
        """Returns the metrics of each model. Together they may spend `epsilon` on a row."""
        share = epsilon / len(self.scores)

        def of_model(scores: np.ndarray) -> metrics.Metric:
            if isinstance(self.space, NumberReader):
                return metrics.Numbers(scores[:, 0], self.space.low, self.space.high)
            if scores.shape[1] > 2:
                return metrics.for_classes(scores, share)
            return metrics.TwoClasses(scores[:, -1], share, threshold_of(scores[:, -1]))

        return [*map(of_model, self.scores.values())]

    def measures_of_release(self, threshold_of: Threshold) -> list[Json]:
        """Returns each model's estimates, for labels that are randomized already."""
        space = self.space
        if not isinstance(space, NumberReader):
            source = metrics.Randomized(self.y)
            return metrics.judge(source, self.model_metrics(threshold_of), self.groups)
        moments = space.unscaled_moments(self.y)
        return [
            metrics.Numbers(scores[:, 0], space.low, space.high).of_moments(
                moments, self.groups
            )
            for scores in self.scores.values()
        ]


def _space(
    asked: LabelReader | None, models: Iterable[object], manifest: Manifest | None
) -> LabelReader | None:
    """Returns the label space that the arguments, the runs or the manifest name, if any.

    Another library's `classes_` were read from labels, so they are not used.
    """
    of_runs = [model.space for model in models if isinstance(model, Result)]
    offers = [asked, *of_runs, manifest.space if manifest else None]
    space = next((offer for offer in offers if offer is not None), None)
    for other in of_runs:
        assert space is not None
        are_same_pairs = other.describe().get("pair") == space.describe().get("pair")
        if other.kind != space.kind or not are_same_pairs:
            raise SettingsError(
                f"A model predicts {in_words(other)}, and cannot be scored on "
                f"{in_words(space)}."
            )
    return space


def _check_not_labels(
    name: str, scores: np.ndarray, y: np.ndarray, space: LabelReader
) -> None:
    """Raises if scores are the labels themselves, whose mean would go out without noise."""
    is_telling = np.count_nonzero(y != y[0]) >= 10  # Else a match may be chance.
    if isinstance(space, NumberReader):
        scores = space.scaled(scores.clip(space.low, space.high))
    else:
        _, first, places = np.unique(y, return_index=True, return_inverse=True)
        y = scores[first][places]
        is_telling &= bool((y != y[0]).any())
    if is_telling and np.array_equal(scores, y.reshape(len(y), -1)):
        raise DataError(
            f"The scores of {name} follow from the labels alone, and would give them away. "
            "Name the right column, or a model that does not read the labels."
        )


def _check_runs_alone(models: Mapping[str, object]) -> None:
    """Raises unless every model of preferences is a `Result`.

    Another model's scores follow the sides as they came, which may reveal the labels.
    """
    for name, model in models.items():
        if not isinstance(model, Result):
            raise SettingsError(
                f"Preferences are scored for runs alone, unlike {name}."
            )


def _columns_read(
    models: Mapping[str, object], x: object, secret: Sequence[str] = ()
) -> list[str]:
    """Returns the table's columns that the models take as features. No other bears on a figure."""
    names = [name for name in getattr(x, "column_names", ()) if name not in secret]
    if any(map(candidates.is_foreign, models.values())):
        return names
    runs = [model for model in models.values() if isinstance(model, Result)]
    read = {field.name for run in runs if run._schema for field in run._schema.fields}
    read |= {run._exposure.column or "" for run in runs if run._exposure}
    return [name for name in names if files.key(name) in read]


def _arranged(
    models: Mapping[str, object],
    split: data.Split,
    column: str | None,
    space: LabelReader,
    reading: Reading,
    manifest: Manifest | None,
) -> tuple[data.Split, str | None]:
    """Returns `label_reading.arranged`, after the checks of preferences that `fit` makes."""
    if isinstance(space, PairReader):
        _check_runs_alone(models)
    if manifest is None:
        read = _columns_read(models, split.x)
        unread = [n for n in getattr(split.x, "column_names", ()) if n not in read]
        label_reading.check_sides(split, column, space, unread, reading.allowed)
    return label_reading.arranged(split, column, space, manifest)


def _checked_features(
    x: pa.Table | np.ndarray,
    columns: Sequence[str],
    labelled: Labelled,
    space: LabelReader,
    reading: Reading,
) -> object:
    """Returns the features for the history, and raises if they give the true labels away.

    Only a table or an array with a row for each label can be checked. For others it is None.
    """
    is_checkable = isinstance(x, pa.Table) or getattr(x, "ndim", 0) > 1
    if not is_checkable or x.shape[0] != labelled.num_rows:
        return None
    read = x
    if isinstance(x, pa.Table):
        read = x if isinstance(space, PairReader) else x.select(columns)
        x = labelled.of_table(x)
    check_features(
        space, read, labelled.of_all(), reading.allowed, groups=labelled.groups
    )
    return x


def _scores(
    name: str,
    model: object,
    rows: candidates.Rows,
    labelled: Labelled,
    space: LabelReader,
) -> np.ndarray:
    """Returns a model's checked predictions, as float64[labelled rows, scores]."""
    scores = candidates.predictions(name, model, rows)
    if len(scores) != labelled.num_rows:
        raise DataError(
            f"{name} has {len(scores):,} scores for {labelled.num_rows:,} labels."
        )
    scores = labelled.of(scores)
    candidates.check_finite(name, scores)
    if isinstance(space, ClassReader):
        return candidates.by_class(name, model, scores, space.values)
    if scores.shape[1] > 1:
        raise DataError(f"With a range, {name} must predict one number a row.")
    return scores


def read(
    models: Mapping[str, object],
    x: object,
    y: ArrayLike | None,
    reading: Reading,
    *,
    classes: Classes | None,
    manifest: Manifest | None,
) -> Scored:
    """Returns the labelled rows of a source's test split, or of its only one."""
    column, y = label_reading.column_or_labels(y)
    named = _space(reading.space(classes), models.values(), manifest)
    dataset, space = with_space(reading.read(x), named)
    split = label_reading.with_labels(dataset.split(), y)
    if isinstance(reading.group, str):
        reading.check(split.x)
    split, column = _arranged(models, split, column, space, reading, manifest)
    labelled = reading.labels(split, column, space, manifest)
    if manifest is not None:
        labelled = labelled.unbiased(manifest, space)
    if not len(labelled.y):
        raise DataError("No row has a label.")

    label = labelled.column or label_reading.name_of_series(y)
    label_columns = manifest.columns if manifest else [*filter(None, [label])]
    secret = label_reading.columns_named(split.x, label_columns)
    is_apart = not secret and not isinstance(x, str | os.PathLike)
    rows = candidates.Rows(
        split.x, x if is_apart else None, secret, isinstance(space, NumberReader)
    )
    columns = _columns_read(models, split.x, secret)
    features = None
    if manifest is None:
        features = _checked_features(split.x, columns, labelled, space, reading)
    scores = {}
    for name, model in models.items():
        scores[name] = _scores(name, model, rows, labelled, space)
        if manifest is None:
            _check_not_labels(name, scores[name], labelled.y, space)
    groups = labelled.of_groups()
    ids = None
    if manifest is None and reading.id is not None:
        if not isinstance(split.x, pa.Table):
            raise SettingsError("evaluate takes an id only with a table; leave it out.")
        ids = reading.ids(split.x, None, labelled)
    for model in models.values():
        if isinstance(model, candidates.Columns):
            columns += model.names
    return Scored(scores, labelled.y, groups, space, features, label, columns, ids)
