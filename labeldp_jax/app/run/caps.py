"""Caps the number of rows of each person, so that a guarantee can cover a whole person."""

import jax
import numpy as np

from labeldp_jax import errors, randomness

MAX_ROWS = 1000


def check_cap(group: object, cap: int | None) -> int | None:
    """Returns the most labelled rows of one person: by default 1, or None without groups."""
    if group is not None:
        return errors.integer(
            "max_rows_per_group", 1 if cap is None else cap, 1, MAX_ROWS
        )
    if cap is not None:
        raise errors.SettingsError(
            "max_rows_per_group needs the column of the groups, as --group."
        )
    return None


def check_use(groups: np.ndarray | None, cap: int | None) -> None:
    """Raises if the user chose no `cap`, and the default would leave most labels unused."""
    if groups is None or cap is not None:
        return
    sizes = np.unique(groups, return_counts=True)[1]
    if 2 * len(sizes) < len(groups):
        usual = min(int(np.median(sizes) + 0.5), MAX_ROWS)
        raise errors.SettingsError(
            f"With one row for each of the {len(sizes):,} groups, most of the {len(groups):,} "
            f"labels would go unused. Choose --max-rows-per-group: 1 gives each label the least "
            f"noise, and {max(usual, 2)} keeps {sizes.clip(max=max(usual, 2)).sum():,} labels."
        )


def capped(key: jax.Array, groups: np.ndarray, most: int | np.ndarray) -> np.ndarray:
    """Returns which rows stay: `most` of each group, one number or one for each row.

    The choice is secret and uniform. Taking the first rows would read the file's order.
    """
    order = randomness.permutation(key, len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(
        groups[order], groups[order]
    )
    return ranks < most
