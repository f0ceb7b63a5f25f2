"""Checks of shapes, which cost nothing under `jit` since they run only while it traces."""

import chex
import jax
import numpy as np

from labeldp_jax.errors import DataError


def lengths(tree: chex.ArrayTree) -> list[int | None]:
    """Returns the length of each leaf's first axis; None for a scalar."""
    shapes = map(np.shape, jax.tree.leaves(tree))
    return [shape[0] if shape else None for shape in shapes]


def common_length(name: str, tree: chex.ArrayTree) -> int:
    """Returns the length of the first axis, which all leaves must share, and not be 0."""
    sizes = lengths(tree)
    if len(set(sizes)) != 1 or not sizes[0]:
        shapes = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(tree))
        raise DataError(
            f"{name} must have first axes of one length, which is at least 1; "
            f"got the shapes {shapes or 'of no arrays'}."
        )
    return sizes[0]


def row_numbers(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns `rows` as an array, if they are some of the numbers below `count`."""
    rows = np.asarray(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        raise DataError(
            "rows must be a vector of one or more row numbers, got "
            f"{rows.dtype} of shape {rows.shape}. For a mask, use numpy.flatnonzero."
        )
    if rows.min() < 0 or rows.max() >= count:
        raise DataError(
            f"rows must be from 0 to {count - 1}, got {rows.min()} to {rows.max()}."
        )
    return rows


def check_rows(rows: jax.Array, count: int) -> None:
    """Raises unless `rows` are numbers below `count`. A trace shows only their form."""
    is_traced = isinstance(rows, jax.core.Tracer)
    row_numbers(
        np.zeros(rows.shape, rows.dtype) if is_traced else np.asarray(rows), count
    )
