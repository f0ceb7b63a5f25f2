"""The ids of rows, and the fingerprints that show whether each has stayed with its row.

Whatever counts by id, be it a ledger, a series of exports or an update, holds only while that is
so. Ids that were made anew would make old rows look new.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import special

from labeldp_jax.array_ops.order import row_hashes
from labeldp_jax.data.images import Images
from labeldp_jax.data.tables import cells, files, fingerprints, labels
from labeldp_jax.errors import DataError

Views = Sequence[Sequence[str]]
"""Lists of columns, each of which gives a row one fingerprint."""

UNKNOWN = 0
"""In place of a fingerprint that was never taken."""
# The share of numbered rows whose cells may change for the most part.
_MAX_CHANGED = 0.25
_BY_CHANCE = 1e-4


@dataclasses.dataclass(frozen=True, eq=False)
class Ids:
    """The ids of some rows.

    Attributes:
      column: The key of the column that holds them.
      hashes: uint64[rows], which all differ.
      groups: uint64[rows] of hashes of each row's person, if there are groups.
      table: The rows without their ids and their labels; None if nothing else is known of them.
      are_numbered: Whether the ids are consecutive numbers, as row numbers are.
      epsilons: What each row pays, if not all pay the same.
      among: The whole table that these rows are a part of, which shows better where ids stayed.
    """

    column: str
    hashes: np.ndarray
    groups: np.ndarray | None = None
    table: pa.Table | None = None
    are_numbered: bool = False
    epsilons: np.ndarray | None = None
    among: "Ids | None" = None

    @classmethod
    def of(
        cls, source: object, id: str | ArrayLike, x: object, secret: Sequence[str] = ()
    ) -> "Ids":
        """Reads the ids of a table, of a folder of images, or of an array.

        Args:
          id: The name of their column, which is "file" for images; or the ids themselves.
          x: The rows as an array, by which they are recognised if they are no table.
          secret: The columns of the labels.
        """
        name = id if isinstance(id, str) else "id"
        if isinstance(source, pa.Table):
            unread = [*secret, id] if isinstance(id, str) else secret
            table = files.without(source, unread)
        else:
            table = pa.table({"row": row_hashes(np.asarray(x)) >> 16})
        if not isinstance(id, str):
            column = files.read({name: np.asarray(id).ravel()})[0]
        elif isinstance(source, Images) and id == "file":
            column = pa.chunked_array([[path.as_posix() for path in source.names]])
        else:
            column = _column_of(source, id)
        if len(column) != len(table):
            raise DataError(
                "id must be the name of a column, or hold a value for each row."
            )
        hashes = labels.identifiers(column, name)
        if repeat := labels.repeated_id(hashes, name):
            raise DataError(repeat)
        return cls(files.key(name), hashes, None, table, are_consecutive(column))

    def of_rows(self, is_kept: np.ndarray) -> "Ids":
        """Returns those of the rows where bool[rows] is true."""
        if is_kept.all():
            return self
        return dataclasses.replace(
            self,
            hashes=self.hashes[is_kept],
            groups=None if self.groups is None else self.groups[is_kept],
            table=None if self.table is None else self.table.filter(is_kept),
        )

    @property
    def owners(self) -> np.ndarray:
        """uint64[rows] of each row's person, or zeros."""
        return np.zeros_like(self.hashes) if self.groups is None else self.groups

    @property
    def views(self) -> list[list[str]]:
        """The views by which these rows are best recognised."""
        names = [] if self.table is None else self.table.column_names
        return [[*view] for view in fingerprints.views(names)]

    @functools.cached_property
    def _taken(self) -> dict[str, np.ndarray]:
        return {}

    def fingerprints(self, views: Views) -> np.ndarray:
        """Returns uint64[rows, views] of hashes, with `UNKNOWN` where a column is absent."""
        if repr(views) not in self._taken:
            hashes = np.full((len(self.hashes), len(views)), UNKNOWN, np.uint64)
            if (table := self.table) is not None:
                has_view = np.array(
                    [fingerprints.has_view(table, v) for v in views], bool
                )
                present = [*itertools.compress(views, has_view)]
                hashes[:, has_view] = fingerprints.of_rows(table, present).T
            self._taken[repr(views)] = hashes
        return self._taken[repr(views)]

    def have_left(
        self, ids: np.ndarray, before: np.ndarray, views: Views
    ) -> np.ndarray:
        """Returns bool[earlier rows] of those whose id is missing here, or names another row.

        It takes the arguments of `doubt`.
        """
        is_old, places = match(ids, self.hashes)
        have_left = np.ones(len(ids), bool)
        have_left[places] = ~_have_stayed(
            before[places], self.fingerprints(views)[is_old]
        )
        return have_left

    def doubt(
        self,
        ids: np.ndarray,
        before: np.ndarray,
        views: Views,
        *,
        are_known: bool = False,
    ) -> str | None:
        """Returns why the ids cannot be trusted to have stayed with their rows, if they cannot.

        Args:
          ids: uint64[earlier rows], sorted.
          before: Their `fingerprints` under `views`.
          are_known: Whether something else shows that some of these rows are earlier ones.
        """
        if not len(before):
            return None
        now = self.fingerprints(views)
        is_old, places = match(ids, self.hashes)
        have_left = self.have_left(ids, before, views)
        has_stayed = ~have_left[places]
        have_arrived = ~is_old
        have_arrived[is_old] = ~has_stayed
        have_moved = _have_moved(before[have_left], now[have_arrived])
        if have_moved or _has_one_moved(*joined(before, now), have_left, have_arrived):
            return "Rows that were released before have other ids now, as happens to row numbers."
        if self.are_numbered and np.sum(~has_stayed) > _MAX_CHANGED * len(has_stayed):
            return "The ids look like row numbers, and many of their rows are not what they were."
        if not is_old.any() and (are_known or not _can_compare(before, now)):
            return "No id is among those released before, and nothing shows that the rows are new."
        return None


def _column_of(source: object, name: str) -> pa.ChunkedArray:
    if not isinstance(source, pa.Table):
        raise DataError(
            f"Only a table has a column {name!r}. A folder of images has the id 'file', and for "
            "an array, give the ids themselves."
        )
    return source[files.find(source.column_names, name)]


def are_consecutive(ids: pa.ChunkedArray) -> bool:
    """Tells whether ids that all differ are numbers without a gap."""
    numbers = cells.numbers(cells.tidy(ids.combine_chunks()), ".")
    return bool(np.ptp(numbers) == len(numbers) - 1)


def match(stored_ids: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns bool[rows] of the ids that are stored, and their places in `stored_ids`."""
    if not len(stored_ids):
        return np.zeros(len(ids), bool), np.zeros(0, int)
    places = np.searchsorted(stored_ids, ids).clip(max=len(stored_ids) - 1)
    is_old = stored_ids[places] == ids
    return is_old, places[is_old]


def joined(before: np.ndarray, now: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns one fingerprint a row of both tables, uint64[rows], by the views that both have.

    If they have none in common, all rows look alike.
    """
    is_known = (before != UNKNOWN).all(0) & (now != UNKNOWN).all(0)
    return before.sum(1, where=is_known), now.sum(1, where=is_known)


def _have_stayed(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Tells which rows kept at least half their fingerprints. A row's cells may change a little."""
    is_known = (before != UNKNOWN) & (now != UNKNOWN)
    return 2 * ((before != now) & is_known).sum(1) <= is_known.sum(1)


def _have_moved(left: np.ndarray, arrived: np.ndarray) -> bool:
    """Tells whether the rows that have left their ids are those that turn up under others."""
    for view in range(left.shape[1]):
        known = [h[h != UNKNOWN] for h in (left[:, view], arrived[:, view])]
        if fingerprints.overlap(*known) or (view == 0 and fingerprints.covered(*known)):
            return True
    return False


def _has_one_moved(
    before: np.ndarray, now: np.ndarray, have_left: np.ndarray, have_arrived: np.ndarray
) -> bool:
    """Tells whether more rows turn up whole under other ids than twins among all would explain.

    Where no two rows of either table are alike, one is enough.
    """
    left, arrived = before[have_left], now[have_arrived]
    counts = [np.unique(rows, return_counts=True)[1] for rows in (before, now)]
    twins = sum(float(count @ (count - 1.0)) for count in counts)
    chance = twins / (len(before) ** 2 + len(now) ** 2)
    matches = np.isin(arrived, left).sum()
    expected = 2 * chance * len(left) * len(arrived)
    return bool(matches and special.pdtrc(matches - 1, expected) < _BY_CHANCE)


def _can_compare(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether some view is known for both, and tells most of the stored rows apart."""
    return any(
        (present != UNKNOWN).any() and 2 * len(np.unique(stored)) > len(stored)
        for stored, present in zip(before.T, now.T, strict=True)
    )
