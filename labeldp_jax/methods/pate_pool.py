"""PATE's pool of public rows: its checks, and the order in which its rows are asked about."""

import chex
import jax
import numpy as np
from numpy.typing import ArrayLike

from labeldp_jax import array_ops, errors, features, randomness
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.learners.base import named_rng
from labeldp_jax.methods.state import mark

_ROWS_PER_QUERY = 100  # The most that are clustered to choose the queries.


def _is_one_array(x: object) -> bool:
    """Tells features that NumPy can convert, such as a list of rows, from a pytree of them."""
    return isinstance(x, list) or jax.tree_util.all_leaves([x])


def checked_rows(x: chex.ArrayTree, name: str) -> chex.ArrayTree:
    """Checks features but keeps their type, which one record must not decide for the rest."""

    def checked(array: ArrayLike) -> np.ndarray:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise errors.DataError(
                f"Given labels, PATE needs the values of the {name}."
            )
        array_ops.check_features(array, name=name)
        return np.asarray(array)

    return jax.tree.map(checked, x, is_leaf=_is_one_array)


def check_alike(x: chex.ArrayTree, pool: chex.ArrayTree) -> None:
    """Raises unless a row of the pool has the shape of a row of `x`."""
    private, public = (jax.tree.map(lambda a: a.shape[1:], rows) for rows in (x, pool))
    if public != private:
        raise errors.DataError(
            f"A row of the pool has the shape {public}, and one of x {private}."
        )


def digest(pool: chex.ArrayTree) -> np.ndarray:
    """Returns int32[4], by which a state recalls its pool."""
    return mark(array_ops.digest(*jax.tree.leaves(pool)).encode())


def check_records(x: chex.ArrayTree, pool: chex.ArrayTree | None) -> None:
    """Raises unless private records have one type, and the public pool is another array."""
    private = jax.tree.leaves(x, _is_one_array)
    if any(
        not isinstance(a, np.ndarray | jax.Array) or a.dtype == object for a in private
    ):
        raise errors.DataError(
            "Give private records as an array of one type, which no record may decide."
        )
    public = jax.tree.leaves(pool, _is_one_array)
    pairs = [*zip(map(np.asarray, public), private, strict=False)]
    if any(np.shares_memory(*p) for p in pairs) or all(
        np.array_equal(*p) for p in pairs
    ):
        raise errors.SettingsError(
            "To protect records, give a pool of public rows that are not among x."
        )


def shuffled(key: jax.Array, noise_key: jax.Array, pool: chex.ArrayTree) -> np.ndarray:
    """Returns the rows of the pool in a random order that their positions do not affect.

    A public shuffle of positions would tell where each of the student's examples stood,
    and rows are often sorted by label.
    """
    if not isinstance(pool, np.ndarray):
        pool = np.column_stack([*map(row_hashes, jax.tree.leaves(pool))])
    order = array_ops.canonical_order(randomness.named_key(noise_key, "pool"), pool)
    shuffle_key = randomness.named_key(key, "queries")
    return order[np.asarray(jax.random.permutation(shuffle_key, len(pool)))]


def choose_queries(key: jax.Array, pool: np.ndarray, count: int) -> np.ndarray:
    """Returns int[count] of rows to ask PATE's teachers about, in the order of asking.

    They are the centres of clusters, which teach a student more than random rows do. It reads
    no label, and takes the order of the pool as public.

    Args:
      key: A public key.
      pool: float[rows, columns] of public features, with the strongest columns first.
      count: The number of queries. If that is over half of the pool, they are random rows.
    """
    rng = named_rng(key, "queries")
    rows = rng.permutation(len(pool))
    if 2 * count > len(pool):
        return rows[:count]
    rows = rows[: _ROWS_PER_QUERY * count]
    strongest = pool[rows, :100]
    clusters = features.cluster(rng, strongest, count)
    centres = features.cluster_means(strongest, clusters, clusters.max() + 1)
    nearest = np.argsort(np.square(strongest - centres[clusters]).sum(1), kind="stable")
    central = rows[nearest[np.unique(clusters[nearest], return_index=True)[1]]]
    spare = rows[~np.isin(rows, central)]
    return np.concatenate([rng.permutation(central), spare])[:count]
