"""Tells whether two releases in one ledger mean the same thing by "a person".

Epsilons for each person add up only if they do. After one release by person and one by
visit, a person has paid for each of their visits.
"""

from typing import NamedTuple

import numpy as np

from labeldp_jax import array_ops
from labeldp_jax.array_ops.order import row_hashes


class People(NamedTuple):
    """How a release grouped its rows. It is private: the order of the ids can tell labels.

    Attributes:
      name: That of the column which holds the groups, if it has one.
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
        """False for an array of groups in a version 1 ledger, which kept no trace of it."""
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
