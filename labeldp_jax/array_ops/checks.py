"""Checks of arrays of features and of votes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax.array_ops.rows import Rows, chunks, max_bytes
from labeldp_jax.errors import DataError

_MAX_TEACHERS = 1_000_000


def _reshaped(x: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns [rows, *shape] from rows that are flattened, or differ in axes of length 1."""
    same_axes = [n for n in x.shape[1:] if n > 1] == [n for n in shape if n > 1]
    flat = x[0].size == np.prod(shape) and 1 in (x.ndim - 1, len(shape))
    if not (same_axes or flat):
        raise DataError(
            f"The model takes rows of shape {shape}, but the {name} have rows of shape "
            f"{x.shape[1:]}."
        )
    return x.reshape(len(x), *shape)


def check_features(
    x: Any, *, shape: tuple[int, ...] | None = None, name: str = "features"
) -> np.ndarray:
    """Returns [rows, *shape] as integers or finite float32; a vector is a column.

    Many rows come back as `Rows`, which copies none of them.
    """
    try:
        x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
        if x.dtype.kind == "O":
            x = x.astype(np.float64)
    except (TypeError, ValueError):
        raise DataError(f"The {name} must be numbers, in rows of one shape.") from None
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise DataError(f"The {name} must be numbers, got the type {x.dtype}.")
    if x.ndim == 0 or len(x) == 0:
        raise DataError(f"The {name} have no rows.")
    if x.size == 0:
        raise DataError(f"The {name} have no columns.")
    if x.ndim == 1:
        x = x[:, None]
    rows: Any = Rows.of(x) if 4 * x.size > max_bytes() else x
    if shape is not None:
        rows = _reshaped(rows, shape, name)
    # JAX would wrap integers past 32 bits around.
    if x.dtype.kind in "iu" and x.min() >= -(2**31) and x.max() < 2**31:
        return rows if x.dtype == np.uint8 else rows.astype(np.int32, copy=False)
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
        start = 0
        for chunk in chunks(rows):
            if not (is_finite := np.isfinite(chunk)).all():
                row = start + int(np.argmin(is_finite.reshape(len(chunk), -1).all(1)))
                raise DataError(
                    f"The {name} hold NaN, infinity or a value beyond float32 in row {row} "
                    "(counting from 0). Fill it in or drop the row."
                )
            start += len(chunk)
    return rows


def check_votes(votes: ArrayLike) -> np.ndarray:
    """Returns int32[queries, classes] of counts, whose rows have equal totals."""
    try:
        votes = np.asarray(votes)
    except ValueError:
        raise DataError(
            "Every row of the votes needs a count for each class."
        ) from None
    if votes.ndim != 2 or len(votes) == 0 or votes.shape[1] < 2:
        raise DataError(
            "The votes need a row for each query and a column for each of two or more "
            f"classes, but have the shape {votes.shape}."
        )
    if votes.dtype.kind not in "iuf" or not np.all(
        (votes >= 0) & (votes == np.floor(votes))
    ):
        raise DataError("The votes must be counts: whole numbers, none below 0.")
    totals = votes.sum(1, dtype=float)
    if (totals != totals[0]).any():
        row = int(np.argmax(totals != totals[0]))
        raise DataError(
            f"Row 0 of the votes adds up to {totals[0]:g} and row {row} to {totals[row]:g}, "
            "but each teacher casts one vote a query. For classes by teacher, use count_votes."
        )
    if not 1 <= totals[0] <= _MAX_TEACHERS:
        raise DataError(
            f"There must be 1 to {_MAX_TEACHERS:,} teachers, got {totals[0]:g}."
        )
    return votes.astype(np.int32)
