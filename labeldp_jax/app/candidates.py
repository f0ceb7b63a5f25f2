"""The models that `evaluate` is given, and their public predictions."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import array_ops, randomness
from labeldp_jax.app.result import Result, load
from labeldp_jax.app.run import folders
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.columns import Column
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import class_values, match_labels
from labeldp_jax.labels.numbers import LARGEST

MAX_MODELS = 20
_ROUNDING = 0.02  # How far a row's rounded probabilities may be from a sum of 1.


class Columns(NamedTuple):
    """The names of a model's columns of scores."""

    names: tuple[str, ...]


class Rows(NamedTuple):
    """The rows to predict.

    Attributes:
      read: Their features as a reader gives them.
      original: The user's own object, if it is in memory and holds no labels.
      secret: The columns of `read` that hold the labels.
      are_numbers: Whether the labels are numbers.
    """

    read: object
    original: Any
    secret: Sequence[str]
    are_numbers: bool


def _resolved(model: object) -> object:
    """Loads a run's folder, and takes other names for `Columns`. Any other model stays."""
    if isinstance(model, str) and not Path(model, folders.MODEL).is_file():
        return Columns((model,))
    if isinstance(model, str | os.PathLike):
        return load(model)
    if isinstance(model, tuple) and model and all(isinstance(n, str) for n in model):
        return Columns(model)
    return model


def _name(model: object, place: int) -> str:
    if isinstance(model, str | os.PathLike):
        return str(model)
    if isinstance(model, tuple) and all(isinstance(name, str) for name in model):
        return ",".join(model)
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else f"model {place + 1}"


def _is_model(entry: Any) -> bool:
    """Tells an entry of a list of models from one row's score or probabilities."""
    is_named = isinstance(entry, str | os.PathLike | tuple)
    return (
        is_named or hasattr(entry, "predict") or is_foreign(entry) or np.ndim(entry) > 0
    )


def named(models: Any) -> dict[str, object]:
    """Returns one model or several by name, with runs loaded."""
    if not isinstance(models, Mapping):
        is_several = isinstance(models, list) and all(map(_is_model, models[:1]))
        listed = models if is_several else [models]
        if len(listed) <= MAX_MODELS:
            models = {_name(model, place): model for place, model in enumerate(listed)}
            if len(models) < len(listed):
                raise SettingsError("Two models have one name. Give each model once.")
    if not 1 <= len(models) <= MAX_MODELS:
        raise SettingsError(
            f"Give from 1 to {MAX_MODELS} models: runs, columns of scores, or NumPy "
            f"arrays; got {len(models):,}."
        )
    return {str(name): _resolved(model) for name, model in models.items()}


def is_foreign(model: object) -> bool:
    """Tells whether a model is another library's estimator, which may read any column."""
    predicts = hasattr(model, "predict_proba") or hasattr(model, "predict")
    return predicts and not isinstance(model, Result)


def _own_classes(model: object) -> np.ndarray | None:
    """Returns a model's own classes, if it names them."""
    return (
        model.classes if isinstance(model, Result) else getattr(model, "classes_", None)
    )


def _check_apart(name: str, columns: Sequence[str], rows: Rows) -> None:
    """Raises if a model's input columns include the label."""
    if shared := {*map(files.key, columns)} & {*map(files.key, rows.secret)}:
        raise DataError(
            f"{name} reads the label {min(shared)!r}, which its scores would give away. "
            "Name the right column with --label."
        )


def _of_columns(name: str, columns: Columns, rows: Rows) -> np.ndarray:
    if not isinstance(table := rows.read, pa.Table):
        raise DataError(f"{name} is no run's folder, and only a table has columns.")
    _check_apart("A column of scores", columns.names, rows)
    names = [files.find(table.column_names, wanted) for wanted in columns.names]
    found = (Column(n, table[n], files.notation(table.schema, n)) for n in names)
    return np.column_stack([column.numbers() for column in found])


def _of_result(name: str, result: Result, rows: Rows) -> np.ndarray:
    """Returns a run's predictions, made in the order of the rows' hashes.

    Rounding can depend on a row's place, and that may follow the labels.
    """
    x = rows.read
    if x is None:
        raise DataError(f"{name} needs the features of the rows, as x.")
    if isinstance(x, pa.Table):
        fields = result._schema.fields if result._schema else ()
        _check_apart(name, [field.name for field in fields], rows)
        x = x.drop_columns(rows.secret)
    features = result.features(x)
    # The features are embedded already, and must not be embedded again.
    result = dataclasses.replace(result, _embedder=None)
    # Equal rows are predicted once, or their order would decide which got which rounding.
    exposures = result._exposure and result._exposure.of(x, None, len(features))
    keys = features if exposures is None else np.column_stack([features, exposures])
    _, first, places = np.unique(
        row_hashes(keys), return_index=True, return_inverse=True
    )
    distinct = array_ops.take(features, first)
    if not rows.are_numbers:
        return result.predict_proba(distinct)[places]
    exposures = None if exposures is None else exposures[first]
    return result.predict(distinct, exposure=exposures)[places]


def _of_estimator(name: str, estimator: object, rows: Rows) -> np.ndarray:
    """Returns an estimator's predictions, made in a secret order: the rows' may tell labels."""
    from sklearn.utils import _safe_indexing

    if (x := rows.original) is None:
        raise DataError(
            f"{name} needs features in memory and labels apart from them, as x and y. "
            "Or give its scores."
        )
    count = x.shape[0] if hasattr(x, "shape") else len(x)
    order = randomness.permutation(randomness.secret_key(), count)
    wanted = "predict" if rows.are_numbers else "predict_proba"
    if not hasattr(estimator, wanted) or (
        rows.are_numbers and _own_classes(estimator) is not None
    ):
        raise DataError(f"{name} does not suit these labels, which need {wanted}.")
    shuffled = np.asarray(getattr(estimator, wanted)(_safe_indexing(x, order)))
    return shuffled[np.argsort(order)]


def predictions(name: str, model: object, rows: Rows) -> np.ndarray:
    """Returns the predictions of any kind of model, as float64[rows, scores]."""
    if isinstance(model, Columns):
        scores = _of_columns(name, model, rows)
    elif isinstance(model, Result):
        scores = _of_result(name, model, rows)
    elif is_foreign(model):
        scores = _of_estimator(name, model, rows)
    else:
        scores = np.asarray(model)
    if scores.dtype.kind not in "biuf" or scores.ndim not in (1, 2) or not scores.size:
        raise DataError(
            f"{name} must be a run, the name of a column, an array of scores, or a "
            "classifier with predict_proba or a regressor."
        )
    return scores.astype(float).reshape(len(scores), -1)


def check_finite(name: str, scores: np.ndarray) -> None:
    """Raises unless every row has a score."""
    if lacking := np.count_nonzero(~(np.abs(scores) <= LARGEST).all(1)):
        raise DataError(
            f"{name} has no usable score for {lacking:,} of the rows. Fill those in, or "
            "leave them out."
        )


def by_class(
    name: str, model: object, scores: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Returns [rows, 1] of scores for the second of two classes, or else [rows, classes]."""
    if scores.shape[1] == 1 and len(classes) == 2:
        return scores
    places = np.arange(scores.shape[1])
    if (model_classes := _own_classes(model)) is not None:
        places = match_labels(classes.tolist(), class_values(model_classes))
    if sorted(places) != [*range(len(classes))] or scores.shape[1] != len(classes):
        raise DataError(
            f"{name} needs a probability for each of the {len(classes)} classes, in their "
            "order. Check --classes."
        )
    if scores.min() < 0 or np.abs(scores.sum(1) - 1).max() > _ROUNDING:
        raise DataError(
            f"The probabilities of {name} do not add up to 1. For several models, give "
            "--scores once for each."
        )
    return scores[:, places[1:] if len(classes) == 2 else places].clip(max=1)
