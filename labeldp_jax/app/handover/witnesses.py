"""A sample of a release's rows, by which a manifest tells the release from true labels.

A row's mark is a hash of its unprotected cells, followed by a byte for its released label.
The witnesses are the smallest marks, each with its count. They follow from the release
alone and not from its order, so they cost no epsilon. Filtering and reordering rows raises
no count, while a true label that the mechanism changed makes a mark that was not there.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import errors
from labeldp_jax.data.tables import fingerprints

MIN_MARKS, _MAX_MARKS = 4096, 2**18
_CHANGED_MARKS = (
    300  # So many sampled labels should have changed. A twentieth then verifies.
)
_BY_CHANCE = 1e-3  # How often true labels may pass for the release.
_OUTCOMES = 16  # Releases fall in so many bins, which bounds the marks of equal rows.
_UNLABELLED = 0xFF
_ENOUGH_ROWS = 30
_STRAY_SHARE = 0.01  # The rows that rounding by another tool may make unknown.


class Witnesses(NamedTuple):
    """The smallest marks of a release, by some of its columns.

    Attributes:
      columns: Those whose cells are hashed.
      below: Every row whose hash is below this is among the marks.
      marks: Words MARK:COUNT, with the mark in hexadecimal.
    """

    columns: tuple[str, ...]
    below: int
    marks: str

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "Witnesses":
        """Reads the JSON form. Raises `KeyError` or `TypeError` if it is damaged."""
        try:
            columns = tuple(map(str, stored["columns"]))
            witnesses = cls(columns, int(stored["below"]), str(stored["marks"]))
            witnesses.counts()
        except (ValueError, OverflowError) as error:
            raise TypeError("its witnesses cannot be read") from error
        if not columns:
            raise KeyError("its witnesses name no column")
        return witnesses

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the marks, and how often the release has each."""
        words = [word.partition(":") for word in self.marks.split()]
        marks = np.array([int(mark, 16) for mark, _, _ in words], np.int64)
        return marks, np.array([int(count) for _, _, count in words], np.int64)


def _outcomes(release: np.ndarray, has_label: np.ndarray) -> np.ndarray:
    """Returns the last byte of each row's mark. `release` is of the rows that have one."""
    if release.ndim == 2:
        weights = fingerprints.mixed(
            np.arange(1, release.shape[1] + 1, dtype=np.uint64)
        )
        sums = np.einsum("rc,c->r", release.astype(np.uint8), weights)
        release = fingerprints.mixed(sums)
    outcomes = np.full(len(has_label), _UNLABELLED, np.int64)
    outcomes[has_label] = release % _OUTCOMES
    return outcomes


def _hashes(table: pa.Table, views: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Returns a 40-bit hash of each row for each view, which is a list of columns."""
    hashes = fingerprints.of_rows(table, views, fingerprints.of_cells)
    return [*(hashes >> 24).view(np.int64)]


def _summed(marks: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct marks in order, and the sum of the counts of each."""
    distinct, places = np.unique(marks, return_inverse=True)
    return distinct, np.bincount(places, counts, len(distinct)).astype(np.int64)


class _Smallest:
    """Counts the smallest marks of a stream; all those of a hash, or none."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._below = 2**40
        self._marks = np.zeros(0, np.int64)
        self._counts = np.zeros(0, np.int64)

    def add(self, hashes: np.ndarray, outcomes: np.ndarray) -> None:
        is_small = hashes < self._below
        new, repeats = np.unique(
            hashes[is_small] << 8 | outcomes[is_small], return_counts=True
        )
        marks, counts = _summed(np.r_[self._marks, new], np.r_[self._counts, repeats])
        if len(marks) > self._most:
            self._below = int(marks[self._most] >> 8)
        is_kept = marks >> 8 < self._below
        self._marks = marks[is_kept]
        self._counts = counts[is_kept]

    def witnesses(self, columns: tuple[str, ...]) -> Witnesses:
        pairs = zip(self._marks.tolist(), self._counts.tolist(), strict=True)
        words = (f"{mark:x}:{count}" for mark, count in pairs)
        return Witnesses(columns, self._below, " ".join(words))


class Collector:
    """Gathers the witnesses of a release, a batch at a time.

    Args:
      changed: The chance that the noise changes a label. The less, the more rows it takes to
        tell true labels from released ones.
    """

    def __init__(self, unprotected: Sequence[str], changed: float) -> None:
        wanted = math.ceil(_CHANGED_MARKS / max(changed, 1 / _MAX_MARKS))
        size = min(max(wanted, MIN_MARKS), _MAX_MARKS)
        views = fingerprints.views(unprotected)
        self._views = {view: _Smallest(size // fingerprints.PARTS) for view in views}
        self._views |= {view: _Smallest(size) for view in views[:1]}

    def hashes(self, batch: pa.Table) -> list[np.ndarray]:
        """Does the slow work for `add`, and may run in another thread."""
        return _hashes(batch, [*self._views])

    def add(
        self, found: list[np.ndarray], release: np.ndarray, has_label: np.ndarray
    ) -> None:
        """Takes in the `hashes` of some rows. `release` is of those that have a label."""
        outcomes = _outcomes(release, has_label)
        for smallest, hashes in zip(self._views.values(), found, strict=True):
            smallest.add(hashes, outcomes)

    def witnesses(self) -> tuple[Witnesses, ...]:
        """Returns those of the whole row, and then those of its parts."""
        return tuple(kept.witnesses(view) for view, kept in self._views.items())


class _Verdict(enum.Enum):
    AGREES = enum.auto()  # And true labels would not have.
    # Nothing is amiss, but the rows are too few or too alike for that to show much.
    MAY_AGREE = enum.auto()
    DIFFERS = enum.auto()  # As it also would if ids had been dealt anew.
    CONTRADICTS = enum.auto()  # Most labels agree, so these are the same rows.
    UNKNOWN = enum.auto()


def _surplus(seen: np.ndarray, marks: np.ndarray, counts: np.ndarray) -> int:
    """Returns how many of `seen` go beyond the counts of the marks."""
    _, net = _summed(np.r_[seen, marks], np.r_[np.ones(len(seen)), -counts])
    return int(net.clip(0).sum())


def _is_certain(
    hashes: np.ndarray, marks: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Tells for which rows agreement with the marks shows that their labels are the released ones.

    Of rows that are alike, a part could be chosen to agree. So they count only if all are there,
    or all were released with one label.
    """
    distinct, places, outcomes = np.unique(
        marks >> 8, return_inverse=True, return_counts=True
    )
    own = np.searchsorted(distinct, hashes)
    is_whole = np.bincount(own, minlength=len(distinct)) == np.bincount(places, counts)
    return (is_whole | (outcomes == 1))[own]


def _verdict(
    witnesses: Witnesses, table: pa.Table, outcomes: np.ndarray, changed: float
) -> _Verdict:
    view = witnesses.columns
    if not fingerprints.has_view(table, view):
        return _Verdict.UNKNOWN
    hashes = _hashes(table, [view])[0]
    marks, counts = witnesses.counts()
    sampled = np.flatnonzero(hashes < witnesses.below)
    known = sampled[np.isin(hashes[sampled], marks >> 8)]
    labelled = known[outcomes[known] != _UNLABELLED]
    wrong = _surplus(hashes[labelled] << 8 | outcomes[labelled], marks, counts)
    is_telling = 2 * len(np.unique(marks >> 8)) > counts.sum()
    strays = len(sampled) - len(known)
    if wrong:
        # A changed cell can make one row look like another. Then some rows are too
        # common, or unknown, and the labels are not to blame.
        is_intact = (
            not _surplus(hashes[known], marks >> 8, counts)
            and strays <= _STRAY_SHARE * len(sampled)
            and strays < wrong
        )
        if not is_intact:
            return _Verdict.UNKNOWN
        shares = np.bincount(outcomes[labelled]) / len(labelled)
        by_chance = len(labelled) * (1 - shares @ shares)
        is_same = is_telling and by_chance >= _ENOUGH_ROWS and wrong < by_chance / 3
        return _Verdict.CONTRADICTS if is_same else _Verdict.DIFFERS
    # Rows that were never released may have come with their true labels.
    if len(known) < min(_ENOUGH_ROWS, len(table)) or strays:
        return _Verdict.UNKNOWN
    is_certain = _is_certain(hashes[known], marks, counts) & (
        outcomes[known] != _UNLABELLED
    )
    if is_certain.sum() == np.count_nonzero(outcomes != _UNLABELLED):
        return _Verdict.AGREES
    checks = len(np.unique(hashes[known[is_certain]]))
    return (
        _Verdict.AGREES if (1 - changed) ** checks < _BY_CHANCE else _Verdict.MAY_AGREE
    )


def recognise(
    witnesses: Sequence[Witnesses],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
    changed: float,
) -> bool | None:
    """Tells whether these are released rows with their released labels; None if unclear."""
    outcomes = _outcomes(release, has_label)
    verdicts = [_verdict(some, table, outcomes, changed) for some in witnesses]
    if _Verdict.DIFFERS in verdicts or _Verdict.CONTRADICTS in verdicts:
        return False
    if _Verdict.AGREES in verdicts:
        return True
    if not verdicts or verdicts[0] is _Verdict.MAY_AGREE:
        return None
    sampled = len(table) * witnesses[0].below / 2**40
    return None if sampled < min(2 * _ENOUGH_ROWS, len(table)) else False


def verify(
    witnesses: Sequence[Witnesses],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
    changed: float,
) -> bool:
    """Tells whether the labels are certainly the released ones. Raises if they certainly are not.

    Args:
      changed: The chance that the noise changed a label.
    """
    outcomes = _outcomes(release, has_label)
    whole, *parts = witnesses
    verdict = _verdict(whole, table, outcomes, changed)
    if verdict in (_Verdict.AGREES, _Verdict.MAY_AGREE):
        return verdict is _Verdict.AGREES
    if verdict is _Verdict.UNKNOWN:
        verdicts = [_verdict(part, table, outcomes, changed) for part in parts]
        against = verdicts.count(_Verdict.DIFFERS)
        if against < 2 and _Verdict.CONTRADICTS not in verdicts:
            return _Verdict.AGREES in verdicts and not against
    raise errors.DataError(
        "These labels are not the ones that the manifest describes: some rows were released "
        "with other labels. True labels need --epsilon and no manifest. If you changed "
        "cells, restore them and put the new values in a new column."
    )
