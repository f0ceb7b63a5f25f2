"""Row hashes, and an order by them, so that the order of the input reveals no label."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from labeldp_jax._exports import Deferred
from labeldp_jax.array_ops.rows import chunks

if TYPE_CHECKING:
    import jax
    from scipy import sparse

    from labeldp_jax.randomness import samplers
else:
    jax = Deferred("jax")
    sparse = Deferred("scipy.sparse")
    samplers = Deferred("labeldp_jax.randomness.samplers")


def row_hashes(x: np.ndarray) -> np.ndarray:
    """Returns one hash a row, uint64[rows], which equal rows share."""
    rows: Any = (
        row
        for chunk in chunks(x)
        for row in np.ascontiguousarray(chunk).reshape(len(chunk), chunk[0].size)
    )
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(x))


def share_copied(test: np.ndarray, train: np.ndarray) -> float:
    """Returns the share of `test` rows that equal exactly one row of `train`."""
    hashes, counts = np.unique(row_hashes(train), return_counts=True)
    return float(np.isin(row_hashes(test), hashes[counts == 1]).mean())


def canonical_order(
    key: jax.Array, x: np.ndarray, sparse_x: sparse.csr_array | None = None
) -> np.ndarray:
    """Returns the indices that sort the rows by a hash of their dense and sparse features.

    Files are often sorted by class, so a position can reveal a label. Rows with
    equal hashes, as equal rows have, would keep that order; `key` shuffles them,
    and must be secret. So the hash need not resist collisions.
    """
    hashes = row_hashes(x)
    ties = samplers.random_words(key, len(x))
    sparse_hashes = (
        ()
        if sparse_x is None
        else (sparse_x @ np.sin(np.arange(sparse_x.shape[1]) + 1),)
    )
    return np.lexsort((ties[:, 0], ties[:, 1], *sparse_hashes, hashes))
