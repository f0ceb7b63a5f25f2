"""Reads and checks what `evaluate` is given, before anything is spent."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import data, metrics
from labeldp_jax.app import candidates, reading
from labeldp_jax.app.handover.manifest import Manifest, in_words
from labeldp_jax.app.result import Result
from labeldp_jax.data.label_checks import check_features
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.tables import files
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import Classes, class_values


class Scored(NamedTuple):
    """The rows that have a label.

    Attributes:
      scores: Each model's [rows, scores], by its name.
      y: Their encoded labels; or for a release, what `space.score_release` takes.
      features: Their table or array, if the models needed one.
      label: The column of the labels, if they had one.
      columns: Those that the models read.
    """

    scores: dict[str, np.ndarray]
    y: np.ndarray
    groups: np.ndarray | None
    space: LabelReader
    features: Any = None
    label: str | None = None
    columns: Sequence[str] = ()

    @property
    def labels(self) -> np.ndarray:
        """The true labels, as the rubrics take them."""
        space = self.space
        return space.unscaled(self.y) if isinstance(space, NumberReader) else self.y

    def of_rows(self, is_kept: np.ndarray) -> "Scored":
        """Returns the subset of rows that `is_kept` selects."""
        scores = {name: own[is_kept] for name, own in self.scores.items()}
        groups = None if self.groups is None else self.groups[is_kept]
        return self._replace(scores=scores, y=self.y[is_kept], groups=groups)

    def rubrics(self, epsilon: float = math.inf) -> list[metrics.Metric]:
        """Returns a rubric for each model. Together they may spend `epsilon` on a row."""
        share = epsilon / len(self.scores)

        def rubric(scores: np.ndarray) -> metrics.Metric:
            if isinstance(self.space, NumberReader):
                return metrics.Numbers(scores[:, 0], self.space.low, self.space.high)
            if scores.shape[1] == 1:
                return metrics.TwoClasses(scores[:, 0], share)
            return metrics.for_classes(scores, share)

        return [*map(rubric, self.scores.values())]

    def measures_of_release(self) -> list[metrics.Json]:
        """Returns each model's metrics, for labels that are randomized already."""
        space = self.space
        if not isinstance(space, NumberReader):
            return metrics.judge(metrics.Randomized(self.y), self.rubrics())
        moments = space.unscaled_moments(self.y)
        return [
            metrics.Numbers(own[:, 0], space.low, space.high).of_moments(moments)
            for own in self.scores.values()
        ]


def _space(
    asked: LabelReader | None,
    models: Sequence[Any],
    dataset: data.Dataset,
    manifest: Manifest | None,
) -> tuple[data.Dataset, LabelReader]:
    """Returns the data and their label space, from the arguments, the runs or the manifest.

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
    if space is not None and space.kind != ClassReader.kind:
        return dataset.labelled(), space
    dataset = dataset.with_classes(space.spellings if space else None)
    assert dataset.classes is not None
    return dataset, ClassReader(class_values(dataset.classes))


def _label_column(
    split: data.Split, wanted: str | None, space: LabelReader
) -> str | None:
    """Returns the table's own name for it; None if the labels came apart."""
    if split.y is not None:
        if wanted is not None:
            raise DataError("Only a table has a column of labels.")
        return None
    if not isinstance(split.x, pa.Table):
        raise DataError("There are no labels. Give them as y, or in a table.")
    return space.find(split.x, wanted)


def _named_like(x: Any, *wanted: object) -> list[str]:
    """Returns the columns of any table that have one of these names."""
    keys = {files.key(name) for name in wanted if isinstance(name, str)}
    return [name for name in getattr(x, "column_names", ()) if files.key(name) in keys]


def _check_unlike(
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


def _check_runs_alone(models: dict[str, Any]) -> None:
    """Raises unless every model of preferences is a `Result`.

    Another model's scores follow the sides as they came, which may reveal the labels.
    """
    for name, model in models.items():
        if not isinstance(model, Result):
            raise SettingsError(
                f"Preferences are scored for runs alone, unlike {name}."
            )


def _columns_read(models: dict[str, Any], rows: candidates.Rows) -> list[str]:
    """Returns the table's columns that the models take as features. No other bears on a figure."""
    names = [n for n in getattr(rows.read, "column_names", ()) if n not in rows.secret]
    if any(map(candidates.is_foreign, models.values())):
        return names
    schemas = (model._schema for model in models.values() if isinstance(model, Result))
    read = {field.name for schema in schemas if schema for field in schema.fields}
    return [name for name in names if files.key(name) in read]


def read(
    models: dict[str, Any],
    x: Any,
    y: Any,
    how: reading.Reading,
    *,
    classes: Classes | None,
    manifest: Manifest | None,
) -> Scored:
    """Returns the labelled rows of a source's test split, or of its only one."""
    wanted, y = (y, None) if isinstance(y, str) else (None, y)
    asked = how.space(classes)
    dataset = how.read(x)
    dataset, space = _space(asked, [*models.values()], dataset, manifest)
    split = dataset.split() if y is None else data.Split(dataset.split().x, y)
    if isinstance(how.group, str):
        how.check(split.x)
    if isinstance(space, PairReader):
        _check_runs_alone(models)
    split, wanted = space.arranged(reading.as_released(split, manifest), wanted)

    label = None
    if manifest is not None:
        reading.check_released_column(manifest, wanted)
        secret = _named_like(split.x, *manifest.columns)
        labelled = reading.released_labels(split, manifest, space, how.allowed)
    else:
        label = _label_column(split, wanted, space)
        secret = _named_like(split.x, label or getattr(split.y, "name", None))
        labelled = how.labels(split, label, space)
    if not len(labelled.y):
        raise DataError("No row has a label.")
    count = len(labelled.y if labelled.rows is None else labelled.rows)

    is_apart = not secret and not isinstance(x, str | os.PathLike)
    rows = candidates.Rows(
        split.x, x if is_apart else None, secret, isinstance(space, NumberReader)
    )
    groups = how.groups(split.x if isinstance(split.x, pa.Table) else split.y, label)
    columns = _columns_read(models, rows)
    features = None
    if manifest is None and reading.count_rows(split.x) == count:
        features = split.x
        is_narrowed = isinstance(features, pa.Table) and not isinstance(
            space, PairReader
        )
        read = features.select(columns) if is_narrowed else features
        check_features(space, read, labelled.of_all(), how.allowed, groups=groups)
        features = (
            labelled.of_table(features) if isinstance(features, pa.Table) else features
        )
    groups = None if groups is None else labelled.of(groups)
    label = label or (manifest.label if manifest else reading.name_of_series(y))
    scores = {}
    for name, model in models.items():
        found = candidates.predictions(name, model, rows)
        if len(found) != count:
            raise DataError(f"{name} has {len(found):,} scores for {count:,} labels.")
        found = labelled.of(found)
        candidates.check_finite(name, found)
        if isinstance(space, ClassReader):
            found = candidates.by_class(name, model, found, space.values)
        elif found.shape[1] > 1:
            raise DataError(f"With a range, {name} must predict one number a row.")
        if manifest is None:
            _check_unlike(name, found, labelled.y, space)
        scores[name] = found

    return Scored(scores, labelled.y, groups, space, features, label, columns)
