"""Target leakage checks, chosen by the kind of label and of features."""

from typing import Any

import jax
import numpy as np
import pyarrow as pa
from scipy import sparse

from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    PairReader,
)
from labeldp_jax.data.tables import files, giveaways, pair_columns
from labeldp_jax.refusals import Allowed


def check_features(
    space: LabelReader,
    features: object,
    labels: np.ndarray,
    allowed: Allowed,
    *,
    remedy: str = "",
    groups: np.ndarray | None = None,
) -> None:
    """Raises if the features that a model will read give the labels away.

    Args:
      features: A table without the labels, or an array. Pairs are `arranged`.
      labels: The encoded label of each row, below 0 for none.
      remedy: The flag that leaves a column out, if there is one.
      groups: Each row's person, if the guarantee is for each person.
    """
    if isinstance(space, PairReader):
        giveaways.check_repeats(_item_hashes(space, features), labels, allowed)
    elif isinstance(features, pa.Table):
        giveaways.check(features, labels, allowed, remedy=remedy, groups=groups)
    elif isinstance(space, ClassReader) and _is_matrix(features):
        matrix = (
            sparse.csr_array(features)
            if sparse.issparse(features)
            else np.asarray(features)
        )
        giveaways.check_matrix(matrix, labels, allowed)


def _is_matrix(x: Any) -> bool:
    """Tells whether `x` is an array that may have been a table, with its labels left in."""
    if not (isinstance(x, np.ndarray | jax.Array) or sparse.issparse(x)):
        return False
    return (
        x.ndim == 2 and 1 < x.shape[1] <= files.MAX_COLUMNS and x.dtype.kind in "biuf"
    )


def _item_hashes(space: PairReader, pairs: object) -> np.ndarray:
    """Returns a hash of each item of each pair, uint64[pairs, 2]."""
    if space.pairing.columns is not None:
        return pair_columns.contents(pairs, space.pairing.columns)
    return np.column_stack(
        [row_hashes(np.asarray(pairs)[:, side]) for side in range(2)]
    )
