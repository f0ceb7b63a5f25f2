"""Hashes cells so that a trip through pandas, a spreadsheet or Parquet changes nothing.

Manifests store these hashes, so every rule here is part of their format. That is why none
is shared with the readers of features, which are free to improve. A cell's hash depends on
that cell alone.
"""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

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


def mixed(values: np.ndarray) -> np.ndarray:
    """Returns uint64 values scrambled one to one, by the finalizer of SplitMix64."""
    values = values ^ (values >> 30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values


def _of_numbers(column: pa.Array) -> np.ndarray:
    """Keeps whole numbers, which may be ids, and rounds the others. Blank is NaN."""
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
    """Returns a uint64 for each cell: one for "007", 7 and 7.0, and one for "A " and "a"."""
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return _of_text(column.cast(pa.large_string()).combine_chunks())
    if (
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or pa.types.is_decimal(kind)
        or pa.types.is_boolean(kind)
    ):
        return _of_numbers(column.combine_chunks())
    return np.full(len(column), _OF_BLANK)
