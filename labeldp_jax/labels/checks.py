"""Checks that the features of any kind of label do not give it away."""

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax.data.order import row_hashes
from labeldp_jax.data.tables import giveaways, sides
from labeldp_jax.labels.base import LabelSpace
from labeldp_jax.labels.classes import ClassSpace
from labeldp_jax.labels.pairs import PairSpace
from labeldp_jax.refusals import Allowed


def check_features(
    space: LabelSpace,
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
    if isinstance(space, PairSpace):
        giveaways.check_repeats(_items(space, features), labels, allowed)
    elif isinstance(features, pa.Table):
        giveaways.check(features, labels, allowed, remedy=remedy, groups=groups)
    elif isinstance(space, ClassSpace) and _is_matrix(features):
        giveaways.check_matrix(np.asarray(features), labels, allowed)


def _is_matrix(x: object) -> bool:
    """Tells whether `x` is an array of several columns, as a table becomes with its labels in."""
    if not isinstance(x, np.ndarray | jax.Array):
        return False
    return x.ndim == 2 and x.shape[1] > 1 and x.dtype.kind in "biuf"


def _items(space: PairSpace, pairs: object) -> np.ndarray:
    """Returns uint64[pairs, 2] of hashes."""
    if space.pairing.columns is not None:
        return sides.contents(pairs, space.pairing.columns)
    return np.column_stack(
        [row_hashes(np.asarray(pairs)[:, side]) for side in range(2)]
    )
