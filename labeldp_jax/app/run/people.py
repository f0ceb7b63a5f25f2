"""User-level privacy: the cap on each person's rows, and what a ledger keeps of a grouping.

Epsilons for each person add up only if the releases mean the same by "a person". After one
release by person and one by visit, a person has paid for each of their visits.
"""

from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import array_ops, errors, randomness
from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.base import Json
from labeldp_jax.data.tables import files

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


def check_default_cap(groups: np.ndarray | None, cap: int | None) -> None:
    """Raises if the user chose no `cap`, and the default would leave most labels unused."""
    if groups is None or cap is not None:
        return
    sizes = np.unique(groups, return_counts=True)[1]
    if 2 * len(sizes) < len(groups):
        suggested = max(min(int(np.median(sizes) + 0.5), MAX_ROWS), 2)
        raise errors.SettingsError(
            f"With one row for each of the {len(sizes):,} groups, most of the {len(groups):,} "
            f"labels would go unused. Choose --max-rows-per-group: 1 gives each label the least "
            f"noise, and {suggested} keeps {sizes.clip(max=suggested).sum():,} labels."
        )


def within_cap(key: jax.Array, groups: np.ndarray, cap: int | np.ndarray) -> np.ndarray:
    """Returns bool[rows], true for at most `cap` rows of each group.

    `cap` is one number, or one for each row. The choice is secret and uniform, since taking
    the first rows would read the file's order.
    """
    order = randomness.permutation(key, len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    group_starts = np.searchsorted(groups[order], groups[order])
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - group_starts
    return ranks < cap


def numbered(groups: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0 in the order of their first rows, which forgets their ids.

    Ids may have been given out by the labels, so no split may depend on them.
    """
    _, firsts, owners = np.unique(groups, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[owners]


def at_the_cap(rows: int, cap: int | None) -> np.ndarray | None:
    """Returns groups of `cap` rows, which widen intervals as far as any grouping could.

    They stand in for those of a release, which does not say which rows are one person's.
    """
    return None if cap is None else np.arange(rows) // cap


class People(NamedTuple):
    """How a release grouped its rows. It is private: the order of the ids can tell labels.

    Attributes:
      name: The name of the column that holds the groups, if it has one.
      ids: A digest of each row's group in turn, if the groups have no name.
      rows: A digest of the features.
      partition: A digest of which rows are together, whatever their groups are called.
        If most rows have a twin, unlike groupings can look alike, so it covers the name too.
    """

    name: str | None = None
    ids: str | None = None
    rows: str | None = None
    partition: str | None = None

    @classmethod
    def of(cls, name: str | None, groups: np.ndarray, x: np.ndarray) -> "People":
        """Describes the group of each row of `x`."""
        hashes = row_hashes(x)
        distinct, owners = np.unique(groups, return_inverse=True)
        totals = np.zeros(len(distinct), np.uint64)
        np.add.at(totals, owners, hashes)
        ids = None if name else array_ops.digest(groups)[:16]
        parts = [np.sort(totals)]
        if (np.unique(hashes, return_counts=True)[1] == 1).sum() < len(x) / 2:
            parts.append(np.frombuffer(f"{name} {ids}".encode(), np.uint8))
        rows = array_ops.digest(np.sort(hashes))[:16]
        return cls(name, ids, rows, array_ops.digest(*parts)[:16])

    @property
    def is_known(self) -> bool:
        """Whether the grouping can be compared. Version 1 kept no trace of an array."""
        return self.name is not None or self.ids is not None

    def agrees(self, other: "People") -> bool:
        """Tells whether both mean the same people: by the groups if the rows are the same.

        For other rows it can only compare the columns' names, or the arrays of ids.
        """
        if self.rows is not None and self.rows == other.rows:
            return self.partition == other.partition
        if self.name is not None and other.name is not None:
            return self.name == other.name
        return self.ids == other.ids


def ledger_fields(group: object, groups: np.ndarray | None, x: np.ndarray) -> Json:
    """Returns what a ledger keeps of a grouping.

    Args:
      group: The user's argument: a column's name, a Series, an array or None.
      groups: A number for the person of each row of `x`.
    """
    name = group if isinstance(group, str) else getattr(group, "name", None)
    name = files.key(name) if isinstance(name, str) else None
    if groups is None:
        return {"group": name}
    people = People.of(name, groups, x)._asdict()
    del people["name"]
    return {"group": name, "people": people}
