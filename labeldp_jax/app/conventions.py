"""Accepts features and labels as scikit-learn does, and refuses them with its messages."""

from typing import Any

import numpy as np
from scipy import sparse

from labeldp_jax import data
from labeldp_jax.errors import DataError
from labeldp_jax.labels.class_values import encode_labels


def _has_rows(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__len__")


def features(x: Any, *, is_checked: bool) -> Any:
    """Returns `x` with rows that can be indexed. Tables and sources stay as they are.

    Args:
      is_checked: Whether to refuse a matrix that is not of finite numbers.
    """
    from sklearn.utils import check_array

    if data.is_tabular(x):
        return x
    if sparse.issparse(x):
        x = x.tocsr()
    elif not _has_rows(x):
        x = np.asarray(x)
    if not is_checked:
        return x
    try:
        if isinstance(x, list | tuple):
            x = np.asarray(x)
        # Images, and types such as bfloat16, are for `fit` alone to judge.
        if getattr(x, "ndim", 3) > 2 or getattr(x.dtype, "kind", None) == "V":
            return x
        return check_array(x, accept_sparse=True, input_name="X")
    except ValueError as error:
        raise DataError(_without_values(str(error))) from None


def _without_values(message: str) -> str:
    """Removes the array that scikit-learn prints in an error: it may hold private records."""
    first, *others = message.splitlines()
    advice = [line for line in others if line.startswith("Reshape your data")]
    return " ".join([first, *advice])


def target(y: Any, classes: np.ndarray | None, *, is_needed: bool) -> Any:
    """Returns `y` as a vector. What is said of it rests on its shape and type."""
    from sklearn.utils import column_or_1d

    if y is None and is_needed:
        raise DataError("Training requires y to be passed, but the target y is None.")
    if y is None or isinstance(y, str):
        return y
    labels = np.asarray(y)
    if labels.dtype.kind == "c":
        raise DataError("Complex data not supported. Give real labels.")
    if labels.shape[1:] == (1,):
        return column_or_1d(labels, warn=True)
    if classes is not None and labels.dtype.kind == "f" and labels.ndim == 1:
        try:
            encode_labels(labels, classes)
        except DataError as error:
            raise DataError(f"{error} A continuous target has no classes.") from None
    return y if _has_rows(y) else labels
