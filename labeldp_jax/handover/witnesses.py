"""A sample of a release's rows, by which a manifest tells the release from true labels.

A row's mark is a hash of its unprotected cells, followed by a byte for its released label.
The witnesses are the smallest marks, each with its count. They follow from the release
alone and not from its order, so they cost no epsilon. Filtering and reordering rows raises
no count, while a true label that the mechanism changed makes a mark that was not there.
"""

import enum
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import errors
from labeldp_jax.data.tables import files, writing
from labeldp_jax.handover import fingerprints

MOST_MARKS = 4096
"""At epsilon 4, 1.8% of binary labels change; all these miss them with a chance of e^-74."""

_MOST_COLUMNS = 16  # More would cost time, and seldom tell more rows apart.
_PARTS = 4  # Each has witnesses of its own, which outlive a change to the others.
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
    names = {name for view in views for name in view}
    cells = {name: fingerprints.of_cells(table[name]) for name in names}
    found = []
    for view in views:
        state = np.zeros(len(table), np.uint64)
        for name in view:
            state = fingerprints.mixed(state + cells[name] + 1)
        found.append((state >> 24).view(np.int64))
    return found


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
    """Gathers the witnesses of a release, a batch at a time."""

    def __init__(self, unprotected: Sequence[str]) -> None:
        named = [name for name in unprotected if files.key(name)]
        count = min(len(named), _MOST_COLUMNS)
        whole = tuple(named[i * len(named) // count] for i in range(count))
        parts = [whole[i::_PARTS] for i in range(_PARTS)]
        sizes = dict.fromkeys([whole, *parts], MOST_MARKS // _PARTS)
        sizes[whole] = MOST_MARKS
        self._views = {view: _Smallest(size) for view, size in sizes.items() if view}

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
    AGREES = enum.auto()  # And the columns tell most rows apart.
    # Many rows are alike, so a filter may hide a change.
    AGREES_IN_COUNTS = enum.auto()
    DIFFERS = enum.auto()  # As it also would if ids had been dealt anew.
    CONTRADICTS = enum.auto()  # Most labels agree, so these are the same rows.
    UNKNOWN = enum.auto()


def _surplus(seen: np.ndarray, marks: np.ndarray, counts: np.ndarray) -> int:
    """Returns how many of `seen` go beyond the counts of the marks."""
    _, net = _summed(np.r_[seen, marks], np.r_[np.ones(len(seen)), -counts])
    return int(net.clip(0).sum())


def _verdict(witnesses: Witnesses, table: pa.Table, outcomes: np.ndarray) -> _Verdict:
    own = {files.key(name): name for name in table.column_names}
    if not all(files.key(name) in own for name in witnesses.columns):
        return _Verdict.UNKNOWN
    view = [own[files.key(name)] for name in witnesses.columns]
    batches = writing.evenly([table.select(view)])
    hashes = np.concatenate([_hashes(batch, [view])[0] for batch in batches])
    marks, counts = witnesses.counts()
    sampled = np.flatnonzero(hashes < witnesses.below)
    known = sampled[np.isin(hashes[sampled], marks >> 8)]
    labelled = known[outcomes[known] != _UNLABELLED]
    wrong = _surplus(hashes[labelled] << 8 | outcomes[labelled], marks, counts)
    is_telling = 2 * len(np.unique(marks >> 8)) > counts.sum()
    if wrong:
        # A changed cell can make one row look like another. Then some rows are too
        # common, or unknown, and the labels are not to blame.
        strays = len(sampled) - len(known)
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
    if len(known) < max(min(_ENOUGH_ROWS, len(table)), len(sampled) / 2):
        return _Verdict.UNKNOWN
    return _Verdict.AGREES if is_telling else _Verdict.AGREES_IN_COUNTS


def vouch(
    witnesses: Sequence[Witnesses],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
) -> bool | None:
    """Tells whether these are released rows with their released labels; None if unclear."""
    outcomes = _outcomes(release, has_label)
    verdicts = [_verdict(some, table, outcomes) for some in witnesses]
    if _Verdict.DIFFERS in verdicts or _Verdict.CONTRADICTS in verdicts:
        return False
    if _Verdict.AGREES in verdicts:
        return True
    if not verdicts or verdicts[0] is _Verdict.AGREES_IN_COUNTS:
        return None
    sampled = len(table) * witnesses[0].below / 2**40
    return None if sampled < min(2 * _ENOUGH_ROWS, len(table)) else False


def check(
    witnesses: Sequence[Witnesses],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
) -> None:
    """Raises if the witnesses contradict a table's labels, and warns if they cannot tell."""
    if not witnesses:
        return
    outcomes = _outcomes(release, has_label)
    whole, *parts = witnesses
    verdict = _verdict(whole, table, outcomes)
    if verdict in (_Verdict.AGREES, _Verdict.AGREES_IN_COUNTS):
        return
    if verdict is _Verdict.UNKNOWN:
        verdicts = [_verdict(part, table, outcomes) for part in parts]
        against = verdicts.count(_Verdict.DIFFERS)
        if against < 2 and _Verdict.CONTRADICTS not in verdicts:
            if _Verdict.AGREES in verdicts and not against:
                return
            doubt = ", and by some columns they differ from it" if against else ""
            warnings.warn(
                f"The labels could not be verified as the release{doubt}: too few rows "
                f"have {', '.join(map(repr, whole.columns))} as handed over. The guarantee "
                "holds only if they are the released labels. To have them checked, keep "
                "those columns and name them under --ignore.",
                errors.PrivacyWarning,
                stacklevel=2,
            )
            return
    raise errors.DataError(
        "These labels are not the ones that the manifest describes: some rows were released "
        "with other labels. True labels need --epsilon and no manifest. If you changed "
        "cells, restore them and put the new values in a new column."
    )
