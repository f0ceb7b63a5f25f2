"""Reads and checks what `evaluate` is given, before anything is spent."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import data, evaluation
from labeldp_jax.api import candidates, reading
from labeldp_jax.api.result import Result
from labeldp_jax.data.tables import files, labels, spans
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.handover.manifest import Manifest
from labeldp_jax.labels import ClassSpace


class Scored(NamedTuple):
    """The rows that have a label.

    Attributes:
      scores: Each model's [rows, scores], by its name.
      y: Their true labels; or for a release, unbiased one-hot rows.
      classes: The class set, unless the labels are numbers in `range`.
    """

    scores: dict[str, np.ndarray]
    y: np.ndarray
    groups: np.ndarray | None
    classes: np.ndarray | None
    range: tuple[float, float] | None

    def of_rows(self, is_kept: np.ndarray) -> "Scored":
        """Returns only these."""
        scores = {name: own[is_kept] for name, own in self.scores.items()}
        groups = None if self.groups is None else self.groups[is_kept]
        return self._replace(scores=scores, y=self.y[is_kept], groups=groups)

    def rubrics(self, epsilon: float = math.inf) -> list[evaluation.Rubric]:
        """Returns each model's, given what all of them together may spend on a row."""
        share = epsilon / len(self.scores)

        def rubric(scores: np.ndarray) -> evaluation.Rubric:
            if self.range is not None:
                return evaluation.Numbers(scores[:, 0], *self.range)
            if scores.shape[1] == 1:
                return evaluation.TwoClasses(scores[:, 0], share)
            return evaluation.for_classes(scores, share)

        return [*map(rubric, self.scores.values())]


def _checked_range(ends: Any) -> tuple[float, float]:
    is_pair = np.shape(ends) == (2,) and all(isinstance(e, numbers.Real) for e in ends)
    low, high = map(float, ends) if is_pair else (0.0, 0.0)
    largest = candidates.LARGEST
    if not (-largest <= low and high <= largest and high - low >= 1 / largest):
        raise SettingsError(
            f"range must be two finite numbers, the lower first, as in 0,100; got {ends!r}."
        )
    return low, high


def _public_classes(
    classes: data.Classes | None,
    models: Sequence[Any],
    dataset: data.Dataset,
    manifest: Manifest | None,
) -> data.Dataset:
    """Another library's `classes_` were read from labels, so they are not taken."""
    offers = [
        classes,
        *(model.classes for model in models if isinstance(model, Result)),
        manifest.classes if manifest else None,
    ]
    return dataset.with_classes(next((o for o in offers if o is not None), None))


def _numbers(
    split: data.Split, label: str | None, how: reading.Reading
) -> reading.Labelled:
    if split.y is None and label is not None:
        spans.check_any_column(split.x)
        column, delimiter = split.x[label], files.delimiter(split.x.schema)
    elif split.y is not None and np.ndim(split.y) == 1:
        column, delimiter = files.read({"label": split.y})[0], ","
    else:
        raise DataError("Give one label for each row, as y.")
    found = labels.numbers(column, delimiter, allow_empty=how.allow_unlabelled)
    return reading.Labelled(found[~np.isnan(found)], ~np.isnan(found))


def _label_column(
    split: data.Split, wanted: str | None, classes: np.ndarray | None
) -> str | None:
    """Returns the table's own name for it; None if the labels came apart."""
    if split.y is not None:
        if wanted is not None:
            raise DataError("Only a table has a column of labels.")
        return None
    if not isinstance(split.x, pa.Table):
        raise DataError("There are no labels. Give them as y, or in a table.")
    if classes is None:
        return files.find_label(split.x.column_names, wanted)
    return labels.find(split.x, wanted, classes)


def _released_columns(
    split: data.Split, wanted: str | None, manifest: Manifest
) -> list[str]:
    if wanted is not None and files.key(wanted) != files.key(manifest.label):
        raise DataError(
            f"The manifest is for the column {manifest.label!r}, not {wanted!r}."
        )
    return _named_like(split.x, *manifest.columns)


def _named_like(x: Any, *wanted: object) -> list[str]:
    """Returns the columns of any table that have one of these names."""
    keys = {files.key(name) for name in wanted if isinstance(name, str)}
    return [name for name in getattr(x, "column_names", ()) if files.key(name) in keys]


def _check_unlike(name: str, scores: np.ndarray, y: np.ndarray) -> None:
    """Raises if scores are the labels themselves, whose mean would go out without noise."""
    is_telling = np.count_nonzero(y != y[0]) >= 10  # Else a match may be chance.
    if y.dtype.kind != "f":
        _, first, places = np.unique(y, return_index=True, return_inverse=True)
        y = scores[first][places]
        is_telling &= bool((y != y[0]).any())
    if is_telling and np.array_equal(scores, y.reshape(len(y), -1)):
        raise DataError(
            f"The scores of {name} follow from the labels alone, and would give them away. "
            "Name the right column, or a model that does not read the labels."
        )


def read(
    models: dict[str, Any],
    x: Any,
    y: Any,
    how: reading.Reading,
    *,
    classes: data.Classes | None,
    range: Any,
    manifest: Manifest | None,
) -> Scored:
    """Returns the labelled rows of a source's test split, or of its only one."""
    wanted, y = (y, None) if isinstance(y, str) else (None, y)
    dataset = how.read(x, manifest.label if manifest else wanted)
    values = None
    if range is None:
        dataset = _public_classes(classes, [*models.values()], dataset, manifest)
        values = data.class_values(dataset.classes)  # type: ignore[arg-type]
    elif classes is not None or manifest is not None:
        raise SettingsError("A range is for labels that are numbers, not classes.")
    else:
        range = _checked_range(range)
    split = dataset.split() if y is None else data.Split(dataset.split().x, y)
    if isinstance(how.group, str):
        how.check(split.x)

    label = None
    if manifest is not None and values is not None:
        secret = _released_columns(split, wanted, manifest)
        labelled = reading.released_labels(split, manifest, values)
    else:
        label = _label_column(split, wanted, values)
        secret = _named_like(split.x, label or getattr(split.y, "name", None))
        labelled = (
            _numbers(split, label, how)
            if values is None
            else how.labels(split, label, ClassSpace(values))
        )
    if not len(labelled.y):
        raise DataError("No row has a label.")
    count = len(labelled.y if labelled.rows is None else labelled.rows)

    is_apart = not secret and not isinstance(x, str | os.PathLike)
    if is_apart and any(map(candidates.is_foreign, models.values())):
        reading.check_apart(x, y)
    rows = candidates.Rows(split.x, x if is_apart else None, secret)
    scores = {}
    for name, model in models.items():
        found = candidates.predictions(name, model, rows)
        if len(found) != count:
            raise DataError(f"{name} has {len(found):,} scores for {count:,} labels.")
        found = labelled.of(found)
        candidates.check_finite(name, found)
        if values is not None:
            found = candidates.by_class(name, model, found, values)
        elif found.shape[1] > 1:
            raise DataError(f"With a range, {name} must predict one number a row.")
        if manifest is None:
            _check_unlike(name, found, labelled.y)
        scores[name] = found

    groups = how.groups(split.x if isinstance(split.x, pa.Table) else split.y, label)
    return Scored(
        scores,
        labelled.y if range is None else labelled.y.clip(*range),
        None if groups is None else labelled.of(groups),
        values,
        range,
    )
