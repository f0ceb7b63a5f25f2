"""Bottom-k samples of row hashes, to detect true labels that are passed as randomized ones.

A row's mark is a 40-bit hash of its unprotected cells, followed by a byte for its released
label. A sample holds the smallest marks, each with its count. It follows from the release
alone and not from its order, so it costs no epsilon. Filtering and reordering rows raises
no count, while a true label that the mechanism changed makes a mark that was not there.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from labeldp_jax import errors
from labeldp_jax.base import Json
from labeldp_jax.data.tables import fingerprints

MIN_MARKS = 4096
_MAX_MARKS = 2**18
# So many sampled labels should have changed. A twentieth of the table then verifies.
_CHANGED_MARKS = 300
_MAX_FALSE_PASS = 1e-3  # How often true labels may pass for the release.
_LABEL_BINS = 16  # Releases fall in so many bins, which bounds the marks of equal rows.
_UNLABELLED = 0xFF
_MIN_ROWS = 30
_MAX_UNKNOWN = 0.01  # The share of rows that rounding by another tool may make unknown.


class RowSample(NamedTuple):
    """The smallest marks of a release, by some of its columns.

    Attributes:
      columns: The columns whose cells are hashed.
      below: Every row whose hash is below this is among the marks.
      marks: Words MARK:COUNT, with the mark in hexadecimal.
    """

    columns: tuple[str, ...]
    below: int
    marks: str

    @classmethod
    def parse(cls, stored: Json) -> "RowSample":
        """Reads the JSON form. Raises `KeyError` or `TypeError` if it is damaged."""
        try:
            columns = tuple(map(str, stored["columns"]))
            sample = cls(columns, int(stored["below"]), str(stored["marks"]))
            sample.counts()
        except (ValueError, OverflowError) as error:
            raise TypeError("its witnesses cannot be read") from error
        if not columns:
            raise KeyError("its witnesses name no column")
        return sample

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns int64[marks] of the marks, and how often the release has each."""
        words = [word.partition(":") for word in self.marks.split()]
        marks = np.array([int(mark, 16) for mark, _, _ in words], np.int64)
        return marks, np.array([int(count) for _, _, count in words], np.int64)


def _label_bytes(release: np.ndarray, has_label: np.ndarray) -> np.ndarray:
    """Returns int64[rows] of each mark's last byte. `release` is of the labelled rows."""
    if release.ndim == 2:
        weights = fingerprints.mixed(
            np.arange(1, release.shape[1] + 1, dtype=np.uint64)
        )
        sums = np.einsum("rc,c->r", release.astype(np.uint8), weights)
        release = fingerprints.mixed(sums)
    label_bytes = np.full(len(has_label), _UNLABELLED, np.int64)
    label_bytes[has_label] = release % _LABEL_BINS
    return label_bytes


def _hashes(table: pa.Table, views: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Returns int64[rows] of 40-bit hashes for each view, which is a list of columns."""
    hashes = fingerprints.of_rows(table, views, fingerprints.of_cells)
    return [*(hashes >> 24).view(np.int64)]


def _summed(marks: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct marks in order, and the sum of the counts of each."""
    distinct, places = np.unique(marks, return_inverse=True)
    return distinct, np.bincount(places, counts, len(distinct)).astype(np.int64)


class _BottomK:
    """Counts the `k` smallest marks of a stream. It keeps all those of a hash, or none."""

    def __init__(self, k: int) -> None:
        self._k = k
        self._below = 2**40
        self._marks = np.zeros(0, np.int64)
        self._counts = np.zeros(0, np.int64)

    def add(self, hashes: np.ndarray, label_bytes: np.ndarray) -> None:
        is_small = hashes < self._below
        new, repeats = np.unique(
            hashes[is_small] << 8 | label_bytes[is_small], return_counts=True
        )
        marks, counts = _summed(np.r_[self._marks, new], np.r_[self._counts, repeats])
        if len(marks) > self._k:
            self._below = int(marks[self._k] >> 8)
        is_kept = marks >> 8 < self._below
        self._marks = marks[is_kept]
        self._counts = counts[is_kept]

    def sample(self, columns: tuple[str, ...]) -> RowSample:
        pairs = zip(self._marks.tolist(), self._counts.tolist(), strict=True)
        words = (f"{mark:x}:{count}" for mark, count in pairs)
        return RowSample(columns, self._below, " ".join(words))


class Sampler:
    """Takes the row samples of a release, a batch at a time.

    Args:
      unprotected: The columns that go out as they are.
      changed: The chance that the noise changes a label. The lower it is, the more rows it takes
        to tell true labels from released ones.
    """

    def __init__(self, unprotected: Sequence[str], changed: float) -> None:
        wanted = math.ceil(_CHANGED_MARKS / max(changed, 1 / _MAX_MARKS))
        size = min(max(wanted, MIN_MARKS), _MAX_MARKS)
        views = fingerprints.views(unprotected)
        self._views = {view: _BottomK(size // fingerprints.PARTS) for view in views}
        self._views |= {view: _BottomK(size) for view in views[:1]}

    def hashes(self, batch: pa.Table) -> list[np.ndarray]:
        """Returns a batch's hashes for `add`. It is slow, and may run in another thread."""
        return _hashes(batch, [*self._views])

    def add(
        self, hashes: list[np.ndarray], release: np.ndarray, has_label: np.ndarray
    ) -> None:
        """Takes in the `hashes` of a batch. `release` is of its labelled rows."""
        label_bytes = _label_bytes(release, has_label)
        for smallest, of_view in zip(self._views.values(), hashes, strict=True):
            smallest.add(of_view, label_bytes)

    def samples(self) -> tuple[RowSample, ...]:
        """Returns the sample by all the columns, and then the samples by parts of them."""
        return tuple(smallest.sample(view) for view, smallest in self._views.items())


class _Verdict(enum.Enum):
    """How a table's labels compare with one sample."""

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
    """Returns bool[rows], true where agreement shows that a label is the released one.

    Of rows that are alike, a part could be chosen to agree. So they count only if all are there,
    or all were released with one label.
    """
    distinct, of_mark, num_labels = np.unique(
        marks >> 8, return_inverse=True, return_counts=True
    )
    of_row = np.searchsorted(distinct, hashes)
    present = np.bincount(of_row, minlength=len(distinct))
    is_whole = present == np.bincount(of_mark, counts)
    return (is_whole | (num_labels == 1))[of_row]


def _verdict(
    sample: RowSample, table: pa.Table, label_bytes: np.ndarray, changed: float
) -> _Verdict:
    if not fingerprints.has_view(table, sample.columns):
        return _Verdict.UNKNOWN
    (hashes,) = _hashes(table, [sample.columns])
    marks, counts = sample.counts()
    sampled = np.flatnonzero(hashes < sample.below)
    known = sampled[np.isin(hashes[sampled], marks >> 8)]
    has_label = label_bytes[known] != _UNLABELLED
    labelled = known[has_label]
    wrong = _surplus(hashes[labelled] << 8 | label_bytes[labelled], marks, counts)
    unknown = len(sampled) - len(known)
    if wrong:
        # A changed cell can make one row look like another. Then some rows are too
        # common, or unknown, and the labels are not to blame.
        is_intact = (
            not _surplus(hashes[known], marks >> 8, counts)
            and unknown <= _MAX_UNKNOWN * len(sampled)
            and unknown < wrong
        )
        if not is_intact:
            return _Verdict.UNKNOWN
        are_distinct = 2 * len(np.unique(marks >> 8)) > counts.sum()
        shares = np.bincount(label_bytes[labelled]) / len(labelled)
        by_chance = len(labelled) * (1 - shares @ shares)
        is_same = are_distinct and by_chance >= _MIN_ROWS and wrong < by_chance / 3
        return _Verdict.CONTRADICTS if is_same else _Verdict.DIFFERS
    # Rows that were never released may have come with their true labels.
    if len(known) < min(_MIN_ROWS, len(table)) or unknown:
        return _Verdict.UNKNOWN
    is_certain = _is_certain(hashes[known], marks, counts) & has_label
    if is_certain.sum() == np.count_nonzero(label_bytes != _UNLABELLED):
        return _Verdict.AGREES
    checks = len(np.unique(hashes[known[is_certain]]))
    if (1 - changed) ** checks < _MAX_FALSE_PASS:
        return _Verdict.AGREES
    return _Verdict.MAY_AGREE


def recognise(
    samples: Sequence[RowSample],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
    changed: float,
) -> bool | None:
    """Tells whether these are released rows with their released labels; None if unclear.

    It takes the arguments of `verify`.
    """
    label_bytes = _label_bytes(release, has_label)
    verdicts = [_verdict(sample, table, label_bytes, changed) for sample in samples]
    if _Verdict.DIFFERS in verdicts or _Verdict.CONTRADICTS in verdicts:
        return False
    if _Verdict.AGREES in verdicts:
        return True
    if not verdicts or verdicts[0] is _Verdict.MAY_AGREE:
        return None
    sampled = len(table) * samples[0].below / 2**40
    return None if sampled < min(2 * _MIN_ROWS, len(table)) else False


def verify(
    samples: Sequence[RowSample],
    table: pa.Table,
    release: np.ndarray,
    has_label: np.ndarray,
    changed: float,
) -> bool:
    """Tells whether the labels are certainly the released ones. Raises if they certainly are not.

    Args:
      release: The labels of the labelled rows, as whole numbers.
      has_label: bool[rows].
      changed: The chance that the noise changed a label.
    """
    label_bytes = _label_bytes(release, has_label)
    whole, *parts = samples
    verdict = _verdict(whole, table, label_bytes, changed)
    if verdict in (_Verdict.AGREES, _Verdict.MAY_AGREE):
        return verdict is _Verdict.AGREES
    if verdict is _Verdict.UNKNOWN:
        verdicts = [_verdict(part, table, label_bytes, changed) for part in parts]
        against = verdicts.count(_Verdict.DIFFERS)
        if against < 2 and _Verdict.CONTRADICTS not in verdicts:
            return _Verdict.AGREES in verdicts and not against
    raise errors.DataError(
        "These labels are not the ones that the manifest describes: some rows were released "
        "with other labels. True labels need --epsilon and no manifest. If you changed "
        "cells, restore them and put the new values in a new column."
    )
