"""The public class set, and the matching of labels to it."""

import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from labeldp_jax.errors import DataError, SettingsError

Classes = int | Sequence[Any] | np.ndarray

_MAX_CLASSES = 65_536


def _normal(value: Any) -> Any:
    """Returns a form in which " Yes" equals "yes", and "1.0" equals 1."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, (numbers.Integral, np.bool_)):
        return int(value)
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    for parse in (int, float):
        try:
            if math.isfinite(number := parse(re.sub(r",0{1,2}$", "", text))):
                return number
        except (ValueError, OverflowError):
            continue
    return {"false": 0, "true": 1}.get(text, text)


def class_values(classes: Classes) -> np.ndarray:
    """Returns the classes as an array; a count N means 0 to N - 1."""
    if isinstance(classes, numbers.Integral):
        count, values = int(classes), np.arange(min(max(int(classes), 0), _MAX_CLASSES))
    else:
        values = np.asarray(classes)
        if values.ndim != 1:
            raise SettingsError(
                f"classes must be a count or a list of classes, got {classes!r}."
            )
        if values.dtype.kind == "O":
            values = np.array(values.tolist())
        if values.dtype.kind not in "biuf":
            values = values.astype(str)
        count = len(values)
    if not 2 <= count <= _MAX_CLASSES:
        raise SettingsError(f"There must be from 2 to 65,536 classes, got {count}.")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise SettingsError("A class cannot be NaN or infinite.")
    seen = set()
    for value in values.tolist():
        if _normal(value) in seen or _normal(value) == "":
            raise SettingsError(f"The class {value!r} is empty or listed twice.")
        seen.add(_normal(value))
    return values


def match_labels(labels: Sequence[Any], classes: Classes) -> np.ndarray:
    """Returns the position in `classes` that has each label's value, or -1."""
    positions = {_normal(v): i for i, v in enumerate(class_values(classes).tolist())}
    return np.array([positions.get(_normal(label), -1) for label in labels], np.int32)


def unknown_label(
    label: Any, place: str, classes: Classes, name: str = "label"
) -> DataError:
    """Returns the error for a label that is not among the classes."""
    names = [
        f'"{v}"' if "," in v else v for v in map(str, class_values(classes).tolist())
    ]
    listed = ", ".join(names if len(names) <= 10 else [*names[:3], "...", names[-1]])
    return DataError(
        f"The {name} {label!r} in {place} is not among the classes ({listed}). "
        "Correct it, or give other classes."
    )


def encode_labels(labels: Any, classes: Classes, *, name: str = "label") -> np.ndarray:
    """Returns each label's position in `classes`, as int32.

    Labels match by value. When the labels have a numeric type and the classes are
    names, they are positions already. The choice rests on types, not on values.
    """
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise DataError(
            f"Expected one {name} a row, got shape {labels.shape}. "
            "For one-hot labels, take argmax(axis=1)."
        )
    values = class_values(classes).tolist()
    matched = classes
    if labels.dtype.kind in "biuf" and any(isinstance(_normal(v), str) for v in values):
        if any(
            _normal(v) != i
            for i, v in enumerate(values)
            if not isinstance(_normal(v), str)
        ):
            raise DataError(
                "The classes mix names and numbers, so a numeric label could be a "
                "class or a position. Give the labels as text."
            )
        matched = len(values)
    if labels.dtype.kind == "O":
        labels = np.array(
            [v if isinstance(v, (str, bytes)) else str(v) for v in labels]
        )
    distinct, inverse = np.unique(labels, return_inverse=True)
    found = match_labels(list(distinct), matched)[inverse]
    if (found < 0).any():
        row = int(np.argmax(found < 0))
        raise unknown_label(
            labels[row].item(), f"row {row} (counting from 0)", classes, name
        )
    return found
