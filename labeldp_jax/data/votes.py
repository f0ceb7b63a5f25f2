"""Reads and checks teachers' votes, and other single arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from labeldp_jax.errors import DataError

_MAX_TEACHERS = 1_000_000


def read_array(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads an .npy file."""
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError) as error:
        raise DataError(
            f"{path} is not a whole .npy file of numbers. Write it with numpy.save."
        ) from error


def check_votes(votes: Any) -> np.ndarray:
    """Returns int32[queries, classes] of an array or an .npy file. Rows have equal totals."""
    if isinstance(votes, str | os.PathLike):
        votes = read_array(votes)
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
