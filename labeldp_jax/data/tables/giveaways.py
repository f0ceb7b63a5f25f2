"""Target leakage: finds a column, or an order of rows, from which the labels can be read.

Label DP takes the features as public, so its guarantee is empty if they hold the labels. The
test is a runs test: sort the rows by a column, and count how often neighbours have different
labels. A strong feature lowers that count, and a copy of the labels all but removes it.

Everything here reads true labels. So it only ever refuses, and changes nothing that goes out.
"""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax import errors, refusals
from labeldp_jax._exports import Deferred
from labeldp_jax.data.dependence import (
    COPY,
    MIN_EVIDENCE,
    has_evidence,
    has_few_changes,
    in_order_of,
    is_function,
    is_relabelling,
    is_sorted,
)
from labeldp_jax.data.tables import cells, files, fingerprints

if TYPE_CHECKING:
    from scipy import sparse, special
else:
    sparse = Deferred("scipy.sparse")
    special = Deferred("scipy.special")


_MAX_ROWS, _MIN_ROWS, _MAX_CELLS = 4000, 400, 2**20  # Of the sample that is checked.
_MIN_GROUPS = 50
_QUANTILES = 8


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _strata(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the classes; or for numbers, their quantiles and whether each is the mode."""
    if labels.dtype.kind != "f":
        return [labels]
    distinct, counts = np.unique(labels, return_counts=True)
    is_mode = labels == distinct[counts.argmax()]
    if is_mode.all():
        return [is_mode.astype(int)]
    edges = np.quantile(labels[~is_mode], np.arange(1, _QUANTILES) / _QUANTILES)
    quantiles = np.searchsorted(edges, labels)
    if counts.max() < len(labels) / _QUANTILES:
        return [quantiles]
    return [np.where(is_mode, _QUANTILES, quantiles), is_mode.astype(int)]


def _sample(strata: np.ndarray, size: int) -> np.ndarray:
    """Returns about `size` row numbers in a shuffled order, equally many of each stratum."""
    counts = np.bincount(strata)
    quota = max(size / np.count_nonzero(counts), 4)
    draws = fingerprints.mixed(np.arange(1, len(strata) + 1, dtype=np.uint64)) / 2.0**64
    rows = np.flatnonzero(draws * counts[strata] <= quota)
    return rows[np.argsort(fingerprints.mixed(draws[rows].view(np.uint64)))]


class _Labels(NamedTuple):
    """The labels of the rows that are checked, and what those of all rows show.

    Attributes:
      rows: The sampled rows, whose labels are `values`.
      strata: Each way to divide the sample by label.
      counts: How many of all rows are in each stratum of the first way.
      are_sorted: Whether the order of all rows tells their labels.
    """

    rows: np.ndarray
    values: np.ndarray
    strata: list[np.ndarray]
    counts: np.ndarray
    are_sorted: bool

    @classmethod
    def of(cls, labels: np.ndarray, groups: np.ndarray | None, columns: int) -> _Labels:
        rows = np.flatnonzero(labels >= 0)
        strata = _strata(labels[rows])
        counts = np.bincount(strata[0])
        if groups is not None and len(np.unique(groups[rows])) >= _MIN_GROUPS:
            # A person's rows may well share a label, and the guarantee allows for that.
            hashes = fingerprints.mixed(groups[rows]) + strata[0].astype(np.uint64)
            firsts = np.sort(np.unique(hashes, return_index=True)[1])
            rows, strata = rows[firsts], [way[firsts] for way in strata]
        size = np.clip(_MAX_CELLS // max(columns, 1), _MIN_ROWS, _MAX_ROWS)
        sample = _sample(strata[0], size)
        are_sorted = any(map(is_sorted, strata))
        return cls(
            rows[sample],
            labels[rows[sample]],
            [w[sample] for w in strata],
            counts,
            are_sorted,
        )

    @property
    def are_classes(self) -> bool:
        return self.values.dtype.kind != "f"


class _Column(NamedTuple):
    """A column of the sample.

    Attributes:
      codes: int[rows], equal for equal cells; 0 for a missing one.
      orders: For each way to sort the cells, a key for each row; NaN if it has no place.
      is_numeric: Whether the cells are numbers.
      whole: The whole number in each cell, such as 17 in P-0017, if all have one.
    """

    codes: np.ndarray
    orders: list[np.ndarray]
    is_numeric: bool
    whole: np.ndarray | None

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> _Column:
        coded = pc.dictionary_encode(cells.tidy(column.combine_chunks()))
        texts = coded.dictionary
        codes = coded.indices.fill_null(-1).to_numpy() + 1
        readings = (cells.numbers(texts, mark) for mark in ".,")
        numbers = next(
            (n for n in readings if np.isfinite(n).sum() > 0.9 * len(n)), None
        )
        is_numeric = numbers is not None
        orders: list[np.ndarray] = []
        # Ids can have more digits than a float holds.
        if numbers is None or np.nanmax(np.abs(numbers)) > 2**53:
            orders += _text_orders(texts)
        if numbers is None:
            numbers = cells.numbers(_digits(texts), ".")
        orders.append(numbers)
        by_row = [np.r_[np.nan, keys][codes] for keys in orders]
        is_whole = codes.all() and (numbers == np.rint(numbers)).all()
        return cls(codes, by_row, is_numeric, by_row[-1] if is_whole else None)

    @property
    def is_distinct(self) -> bool:
        return len(np.unique(self.codes)) >= 0.95 * len(self.codes)

    def is_counter(self, rows: int) -> bool:
        """Tells whether it may number `rows` rows: its numbers differ, and leave few gaps."""
        return (
            self.whole is not None
            and self.is_distinct
            and np.ptp(self.whole) < 10 * rows
        )


def _digits(texts: pa.Array) -> pa.Array:
    """Returns the digits of each text, or null if it has none or too many for a float."""
    digits = pc.replace_substring_regex(texts, r"\D+", "")
    return pc.if_else(pc.match_substring_regex(digits, r"^\d{1,15}$"), digits, None)


def _text_orders(texts: pa.Array) -> Iterator[np.ndarray]:
    """Yields sort keys: by the alphabet, by length and then the alphabet, and by date."""
    ranks = pc.rank(texts).to_numpy().astype(float)
    yield ranks
    yield pc.utf8_length(texts).to_numpy() * (len(texts) + 1.0) + ranks
    is_date = pc.match_substring_regex(texts, r"^\w{1,3}[-/. ]\w{1,3}[-/., ]+\d{4}")
    if pc.any(is_date).as_py():
        yield from (cells.dates(texts, order) for order in ("day-first", "month-first"))


def _holds_labels(column: _Column, labels: _Labels, is_published: bool) -> bool:
    """Tells whether the labels follow from the column, or the column from the labels."""
    codes = column.codes
    if is_relabelling(labels.strata[0], codes):
        return True
    is_filled = codes > 0
    is_commonest = codes == np.bincount(codes).argmax()
    if any(is_function(way, is_commonest.astype(int)) for way in labels.strata):
        return True
    if labels.are_classes:
        is_derived = is_function(codes, labels.values)
    else:
        is_derived = has_few_changes(in_order_of(labels.values, codes), COPY)
    if is_derived:
        return True
    # A measurement may part two classes perfectly. A model then learns that, as it should.
    is_measurement = (
        column.is_numeric
        and codes.max() > 2 * len(labels.counts)
        and not column.is_counter(labels.counts.sum())
    )
    if is_measurement and labels.are_classes and not is_published:
        return False
    for way in labels.strata:
        if is_function(way[is_filled], codes[is_filled]):
            return True
        for keys in column.orders:
            has_key = ~np.isnan(keys)
            if has_few_changes(in_order_of(keys[has_key], way[has_key]), COPY):
                return True
    return False


def _counts_each_label(numbers: np.ndarray, labels: _Labels) -> bool:
    """Tells whether each label's rows are numbered apart, as after `pandas.concat`."""
    strata = labels.strata[0]
    if len(np.unique(strata)) > 20 or not has_evidence(strata):
        return False
    for stratum in np.unique(strata):
        stratum_numbers = numbers[strata == stratum]
        count = labels.counts[stratum]
        if (
            len(np.unique(stratum_numbers)) < len(stratum_numbers)
            or not 0.9 * count <= np.ptp(stratum_numbers) + 1 <= count
        ):
            return False
    return True


def _numbers_by_label(column: _Column, labels: _Labels) -> bool:
    """Tells whether the column numbers the rows in an order that follows their labels."""
    if (whole := column.whole) is None:
        return False
    by_number = (in_order_of(whole, way) for way in labels.strata)
    if column.is_counter(labels.counts.sum()) and any(map(is_sorted, by_number)):
        return True
    return _counts_each_label(whole, labels)


def _holds_order(column: _Column, labels: _Labels) -> bool:
    """Tells whether sorting by the column restores the table's own order."""
    has_fractions = column.is_numeric and column.whole is None and column.codes.all()
    if not column.is_distinct or has_fractions:
        return False
    for keys in column.orders:
        in_table = in_order_of(labels.rows, keys)
        steps = np.diff(in_table[~np.isnan(in_table)])
        if len(steps) > len(keys) / 2 and ((steps >= 0).all() or (steps <= 0).all()):
            return True
    return False


def _is_sorted_in_blocks(features: pa.Table, labels: np.ndarray) -> bool:
    """Tells whether a label follows from its row being the first or last with some cell."""
    features, labels = features[:_MAX_ROWS], labels[:_MAX_ROWS]
    if not (has_label := labels >= 0).any():
        return False
    strata = _strata(labels[has_label])[-1]
    for column in features.columns:
        starts = np.diff(fingerprints.of_whole_cells(column)) != 0
        for is_end in (np.r_[True, starts], np.r_[starts, True]):
            if is_function(strata, is_end[has_label].astype(int)):
                return True
    return False


def _parts(column: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yields the column as text or numbers; or else hashes of its cells, and any fields."""
    if files.holds_text(column.type):
        yield column
        return
    yield pa.chunked_array([fingerprints.of_whole_cells(column)])
    for field in column.flatten() if pa.types.is_struct(column.type) else ():
        yield from _parts(field)


def refuse_column(
    name: str,
    cause: str,
    remedy: str,
    allowed: refusals.Allowed,
    way_out: str = "Leave it out.",
) -> None:
    """Refuses a column, unless the user allows it. `remedy` is any flag that leaves it out."""
    if files.key(name) in map(files.key, allowed.columns):
        return
    name = name.strip()
    title = f"The column {name!r}" if name else "The column without a name"
    if remedy:
        way_out = f"Leave it out with {remedy} {shlex.quote(errors.printable(name))}."
    raise errors.DataError(
        f"{title} {cause}. {way_out} {refusals.how_to_allow(refusals.COLUMN + name)}"
    )


def check(
    features: pa.Table,
    labels: np.ndarray,
    allowed: refusals.Allowed,
    *,
    remedy: str,
    groups: np.ndarray | None = None,
    is_published: bool = False,
    keeps_order: bool = False,
) -> None:
    """Raises if a column of `features`, or their order, gives the labels away.

    Args:
      labels: The encoded label of each row: int for classes, float for numbers, below 0 for none.
      remedy: The flag that leaves a column out, if there is one.
      groups: Each row's person, if the guarantee is for each person.
      is_published: Whether the cells themselves go out, and not just a model of them.
      keeps_order: Whether they go out in this order.
    """
    if not (labels >= 0).any():
        return
    sample = _Labels.of(labels, groups, features.num_columns)
    if np.count_nonzero(sample.counts) < 2:
        return

    @functools.cache
    def order_tells() -> bool:
        return sample.are_sorted or _is_sorted_in_blocks(features, labels)

    def cause(column: _Column) -> str | None:
        if is_published and (
            _numbers_by_label(column, sample)
            or (_holds_order(column, sample) and order_tells())
        ):
            return "numbers the rows in an order that follows the labels, and gives them away"
        if not _holds_labels(column, sample, is_published):
            return None
        may_name_people = groups is None and bool(column.codes.max() > MIN_EVIDENCE)
        needs_hint = may_name_people and not column.is_distinct
        hint = " (if it names people, use --group)" if needs_hint else ""
        return f"gives the labels away, and is not protected{hint}"

    if keeps_order and order_tells():
        allowed.refuse(
            "row-order",
            "The order of the rows follows their labels, and would give them away. Leave "
            "out --keep-order.",
        )
    for name, column in zip(features.column_names, features.columns, strict=True):
        parts = map(_Column.of, _parts(_taken(column, sample.rows)))
        if reason := next(filter(None, map(cause, parts)), None):
            refuse_column(name, reason, remedy, allowed)


def _taken(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Returns the cells of distinct `rows`, without `take`'s copy of the whole column."""
    is_taken = np.zeros(len(column), bool)
    is_taken[rows] = True
    return column.filter(is_taken).take(np.argsort(np.argsort(rows)))


def check_matrix(
    x: np.ndarray | sparse.csr_array, classes: np.ndarray, allowed: refusals.Allowed
) -> None:
    """Raises if a column of the array [rows, features] follows from each row's class."""
    if not len(classes):
        return
    rows = np.sort(_sample(classes, _MIN_ROWS))
    x, classes = x[rows], classes[rows]
    x = x.toarray() if sparse.issparse(x) else x  # type: ignore[union-attr]
    _, firsts, places = np.unique(classes, return_index=True, return_inverse=True)
    for place in np.flatnonzero((x == x[firsts][places]).all(0)):
        if is_function(_codes(x[:, place]), classes):
            cause = "of the array follows from the labels, and is not protected"
            refuse_column(str(place), cause, "", allowed)


def check_repeats(
    items: np.ndarray, preferred: np.ndarray, allowed: refusals.Allowed
) -> None:
    """Raises if the winner of a pair can be told by which of its items recurs more often.

    Args:
      items: uint64[pairs, 2] of hashes.
      preferred: int[pairs], the place of each winner; below 0 for none.
    """
    _, codes, counts = np.unique(items.ravel(), return_inverse=True, return_counts=True)
    codes = codes.reshape(-1, 2)
    is_telling = (counts[codes[:, 0]] != counts[codes[:, 1]]) & (preferred >= 0)
    codes, preferred = codes[is_telling], preferred[is_telling]
    commoner = counts[codes].argmax(1)
    recurring = np.unique(codes[np.arange(len(codes)), commoner])
    if len(recurring) < MIN_EVIDENCE or is_telling.mean() < 0.02:
        return
    share = np.mean(commoner == preferred)
    exceptions = round(min(share, 1 - share) * len(recurring))
    p_value = special.bdtr(exceptions, len(recurring), 0.5)
    if max(share, 1 - share) >= 0.9 and p_value < 1e-3:
        allowed.refuse(
            "repeated-items",
            "How often an item recurs tells whether it was preferred, as when each winner is "
            "paired with several losers. Keep one pair for each prompt, or all pairs of its items.",
        )
