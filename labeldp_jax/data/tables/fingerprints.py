"""Row fingerprints: hashes that survive a trip through pandas, a spreadsheet or Parquet.

Manifests, ledgers and the history store these hashes, so every rule here is part of their formats.
That is why none is shared with the readers of features, which are free to improve. A cell's hash
depends on that cell alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from labeldp_jax._exports import Deferred
from labeldp_jax.data.tables import cells, files, names

if TYPE_CHECKING:
    from scipy import special
else:
    special = Deferred("scipy.special")


View = tuple[str, ...]
"""The columns that are hashed together to recognise a row."""

_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$"
_BLANK = (
    r"^(?:(n/a|#n/a|#na|<na>|na|nat|null|none|[+-]?(nan(\(\w*\))?|inf|infinity))?$"
    # Every tool writes dates and times in its own way, so they count as blank too.
    r"|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}($|[ t]\d)|\d\d?:\d\d)"
)
_OF_BLANK = np.uint64(xxhash.xxh3_64_intdigest(b""))
_TRUTH_VALUES = pa.array(["false", "true"])
_DROPPED_BITS = 36  # Of a fraction's 52, which leaves about five digits.
_EXACT_BELOW = 1e15  # A spreadsheet keeps fifteen digits.
_MAX_COLUMNS = 16  # More would cost time, and seldom tell more rows apart.
_BY_CHANCE = 1e-4  # How often `overlap` may take other rows for the same.
_BATCH_ROWS = 2**16
PARTS = 4


def mixed(values: np.ndarray) -> np.ndarray:
    """Returns uint64 values scrambled one to one, by the finalizer of SplitMix64."""
    values = values ^ (values >> 30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values


def _of_numbers(column: pa.Array) -> np.ndarray:
    """Returns one hash a number, uint64[rows]. Whole ones, which may be ids, are not rounded."""
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values + 0.0  # Minus zero becomes zero.
        # A float32 and its shortest decimal form agree only as float32.
        single = values.astype(np.float32).astype(np.float64) + 0.0
        is_exact = (np.rint(values) == values) & (np.abs(values) < _EXACT_BELOW)
    bits = single.view(np.uint64) + (1 << _DROPPED_BITS - 1)
    bits &= np.uint64(2**64 - 2**_DROPPED_BITS)
    np.copyto(bits, values.view(np.uint64), where=is_exact)
    bits[~np.isfinite(single)] = _OF_BLANK
    return bits


def _of_distinct_text(text: pa.Array) -> np.ndarray:
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    text = pc.if_else(pc.match_substring_regex(text, _BLANK), "", text)
    truth = pc.index_in(text, _TRUTH_VALUES)
    text = pc.coalesce(truth.cast(text.type), text)
    is_number = pc.match_substring_regex(text, _NUMBER)
    numbers = pc.replace_substring(text.filter(is_number), ",", ".")
    words = text.filter(pc.invert(is_number)).cast(pa.large_binary())
    hashes = np.empty(len(text), np.uint64)
    hashes[np.asarray(is_number)] = _of_numbers(numbers)
    hashes[~np.asarray(is_number)] = np.fromiter(
        map(xxhash.xxh3_64_intdigest, words.to_numpy(zero_copy_only=False)), np.uint64
    )
    return hashes


def _of_text(text: pa.Array) -> np.ndarray:
    with contextlib.suppress(pa.ArrowInvalid):  # Plain numbers have a faster way.
        text[:64].cast(pa.float64())  # Arrow is slow to fail on a long column.
        return _of_numbers(text)
    coded = pc.dictionary_encode(text.fill_null(""))
    return _of_distinct_text(coded.dictionary)[coded.indices.to_numpy()]


def of_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Returns one hash a cell, uint64[rows]. "007", 7 and 7.0 hash alike, as do "A " and "a"."""
    arrow_type = column.type
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return _of_text(column.cast(pa.large_string()).combine_chunks())
    if (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
        or pa.types.is_boolean(arrow_type)
    ):
        return _of_numbers(column.combine_chunks())
    return np.full(len(column), _OF_BLANK)


def _of_values(column: pa.ChunkedArray) -> np.ndarray:
    """Returns one hash a list, record or byte string, uint64[rows]."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        # So many entries are enough to tell embeddings apart.
        column = pc.list_slice(column, 0, _MAX_COLUMNS)
    texts = (
        repr(cell).encode() for chunk in column.chunks for cell in chunk.to_pylist()
    )
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(column))


def of_whole_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Returns one hash a cell, uint64[rows], that also tells times, lists and bytes apart.

    `of_cells` takes those for blank, since they change on a trip through another tool. But a
    partner can join two exports on them.
    """
    if not files.holds_text(column.type):
        return _of_values(column)
    is_plain = pa.types.is_temporal(column.type) or pa.types.is_dictionary(column.type)
    column = column.cast(pa.large_string()) if is_plain else column
    hashes = of_cells(column)
    is_blank = hashes == _OF_BLANK
    if cells.is_text(column) and is_blank.any():
        digits = pc.replace_substring_regex(column.filter(is_blank), r"\D+", "")
        coded = pc.dictionary_encode(
            pc.utf8_rtrim(digits, "0").fill_null("").combine_chunks()
        )
        of_digits = map(
            xxhash.xxh3_64_intdigest,
            coded.dictionary.cast(pa.large_binary()).to_pylist(),
        )
        hashes[is_blank] = np.fromiter(of_digits, np.uint64)[coded.indices.to_numpy()]
    return hashes


def views(columns: Sequence[str]) -> list[View]:
    """Returns the column sets to hash: the whole row, then parts that outlive edits to others."""
    named = [name for name in columns if names.key(name)]
    count = min(len(named), _MAX_COLUMNS)
    whole = tuple(named[i * len(named) // count] for i in range(count))
    parts = (whole[i::PARTS] for i in range(PARTS))
    return [*dict.fromkeys(filter(None, [whole, *parts]))]


def has_view(table: pa.Table, view: Sequence[str]) -> bool:
    """Tells whether the table has all these columns."""
    return {*map(names.key, view)} <= {*map(names.key, table.column_names)}


def of_rows(
    table: pa.Table,
    views: Sequence[Sequence[str]],
    hash_cells: Callable[[pa.ChunkedArray], np.ndarray] = of_whole_cells,
) -> np.ndarray:
    """Returns a hash of each row under each view, uint64[views, rows]."""
    places = {names.key(name): place for place, name in enumerate(table.column_names)}
    columns = {
        name: table.column(places[names.key(name)]) for view in views for name in view
    }
    hashes = np.zeros((len(views), len(table)), np.uint64)

    def fill(start: int) -> None:
        rows = slice(start, start + _BATCH_ROWS)
        hashed = {name: hash_cells(column[rows]) for name, column in columns.items()}
        for state, view in zip(hashes, views, strict=True):
            for name in view:
                state[rows] = mixed(state[rows] + hashed[name] + 1)

    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        [*threads.map(fill, range(0, len(table), _BATCH_ROWS))]
    return hashes


def overlap(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether two lists of row hashes share more rows than two samples of people would.

    Different people can have equal rows. The Good-Turing estimate says how often: a new row
    equals one that occurred once with a chance of 2 (rows that occurred twice) / (all rows).
    """
    if not (len(before) and len(now)):
        return False
    distinct, counts = np.unique(before, return_counts=True)
    shared = np.isin(distinct[counts == 1], now).sum()
    expected = (2 * np.sum(counts == 2) + 1) * len(now) / len(before)
    return bool(shared and special.pdtrc(shared - 1, 2 * expected) < _BY_CHANCE)


def covered(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether nearly all of `before` recur in `now`, counting repeats.

    Where many rows are alike, `overlap` sees nothing, and this is all that can be asked. Any
    much longer list would cover them, so such a one does not count.
    """
    distinct, counts = np.unique(before, return_counts=True)
    now = np.sort(now)
    again = np.searchsorted(now, distinct, "right") - np.searchsorted(now, distinct)
    shared = np.minimum(counts, again).sum()
    return bool(shared >= max(3, 0.9 * (len(before) - 1), len(now) / 2))


def is_part(before: np.ndarray, now: np.ndarray) -> bool:
    """Tells whether `now` has far fewer unseen rows than a sample of other people would.

    By the Good-Turing estimate, their share would be that of the rows which occurred once.
    """
    distinct, counts = np.unique(before, return_counts=True)
    expected = len(now) * np.sum(counts == 1) / max(len(before), 1)
    unseen = np.count_nonzero(~np.isin(now, distinct))
    return bool(special.pdtr(unseen, expected / 4) < _BY_CHANCE)
