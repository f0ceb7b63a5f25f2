"""The rows of pytrees. Checks of shapes cost nothing under `jit`: they run while it traces."""

from collections.abc import Iterator

import chex
import jax
import numpy as np

from labeldp_jax import array_ops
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


def count_rows(x: chex.ArrayTree) -> int:
    """Returns the number of rows of features: a pytree of arrays or `ShapeDtypeStruct`s.

    >>> count_rows({"tokens": np.ones((5, 3)), "weight": np.ones(5)})
    5
    """
    return common_length("The features", x)


def count_rows_or_zero(x: chex.ArrayTree) -> int:
    """Returns the number of rows of features that may have none."""
    return count_rows(x) if any(lengths(x)) else 0


def example_batch(x: chex.ArrayTree) -> chex.ArrayTree:
    """Returns two rows of zeros like `x`, a pytree of arrays or `ShapeDtypeStruct`s.

    >>> example_batch({"tokens": jax.ShapeDtypeStruct((1000, 3), np.int32)})
    {'tokens': array([[0, 0, 0],
           [0, 0, 0]], dtype=int32)}
    """
    count_rows(x)

    def zeros(leaf: np.ndarray) -> np.ndarray:
        like = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return np.zeros((2, *like.shape[1:]), jax.dtypes.canonicalize_dtype(like.dtype))

    return jax.tree.map(zeros, x)


def take(tree: chex.ArrayTree, rows: np.ndarray | jax.Array | slice) -> chex.ArrayTree:
    """Returns those rows of each array."""
    return jax.tree.map(lambda array: array[rows], tree)


def padded_batches(x: chex.ArrayTree, size: int) -> Iterator[chex.ArrayTree]:
    """Yields `x` in batches of one size; the last is filled with copies of its last row."""
    leaves, structure = jax.tree.flatten(x)
    batches = (array_ops.padded_batches(leaf, size) for leaf in leaves)
    return (jax.tree.unflatten(structure, one) for one in zip(*batches, strict=True))


def row_numbers(rows: np.ndarray, count: int, name: str = "rows") -> np.ndarray:
    """Returns `rows` as an array, if they are some of the numbers below `count`."""
    rows = np.asarray(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        raise DataError(
            f"{name} must be a vector of one or more row numbers, got "
            f"{rows.dtype} of shape {rows.shape}. For a mask, use numpy.flatnonzero."
        )
    if rows.min() < 0 or rows.max() >= count:
        raise DataError(
            f"{name} must be from 0 to {count - 1}, got {rows.min()} to {rows.max()}."
        )
    return rows


def check_rows(rows: jax.Array, count: int) -> None:
    """Raises unless `rows` are numbers below `count`. A trace shows only their form."""
    is_traced = isinstance(rows, jax.core.Tracer)
    values = np.zeros(rows.shape, rows.dtype) if is_traced else np.asarray(rows)
    row_numbers(values, count)
