"""Reads numbers, booleans and dates from text, the way that people write them.

Each function takes the distinct cells of a column, and gives NaN for one that it cannot read.
"""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = [
    "",
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "\\n",
    "<na>",
    "nat",
]
_BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}

DATE_FORMATS = {
    "iso": [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%d.%m.%Y",
        "%d %b %Y",
        "%d-%b-%Y",
        "%b %d, %Y",
        "%b %d %Y",
    ],
    "day-first": ["%d/%m/%Y", "%d-%m-%Y"],
    "month-first": ["%m/%d/%Y", "%m-%d-%Y"],
}
_TIMES = (
    "",
    " %H:%M:%S",
    " %H:%M",
    " %H:%M:%S%z",
    " %H:%M%z",
    " %I:%M:%S %p",
    " %I:%M %p",
)


def in_full(text: pa.Array) -> pa.Array:
    """Writes 1.2345678901e+10, which is Arrow's spelling of a float, as 12345678901."""
    is_short = pc.match_substring_regex(text, r"^-?[1-9](\.\d+)?e\+(\d|1[0-5])$")
    is_short = is_short.fill_null(False)
    full = [f"{Decimal(cell):f}" for cell in text.filter(is_short).to_pylist()]
    return pc.replace_with_mask(text, is_short, pa.array(full, text.type))


def is_rounded(floats: pa.ChunkedArray) -> np.ndarray:
    """Tells which floats are too large to tell one whole number from the next."""
    return np.abs(floats.cast(pa.float64()).to_numpy()) > 2**53


def tidy(cells: Any) -> pa.Array:
    """Returns text without case or outer spaces; null where the cell says it is missing."""
    text = cells.cast(pa.string())
    if pa.types.is_floating(
        cells.type
    ):  # One blank turns a column of codes into floats.
        text = in_full(text)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text)


def _floats(text: pa.Array) -> np.ndarray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def numbers(text: pa.Array, decimal: str) -> np.ndarray:
    """Reads 1234.5, 1,234.5, 1 234.5, $5, 5%, (5) and 5-; `decimal` is "." or ","."""
    if decimal == ".":
        try:
            return _floats(text)
        except pa.ArrowInvalid:
            pass
    other = "," if decimal == "." else "."
    text = pc.replace_substring_regex(text, r"\s*[$€£¥%]\s*", "")
    text = pc.replace_substring_regex(text, r"^\((.+)\)$|^(.+)-$", r"-\1\2")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)"
    pattern = (
        rf"^[+-]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    )
    text = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    text = pc.replace_substring_regex(text, rf"[{other} ']", "")
    return _floats(pc.replace_substring(text, ",", "."))


def booleans(text: pa.Array) -> np.ndarray:
    """Reads true and false, yes and no, and their first letters."""
    found = pc.index_in(text, pa.array([*_BOOLEANS]))
    return _floats(pa.array([*_BOOLEANS.values()]).take(found))


def seconds(stamps: Any) -> np.ndarray:
    """Returns Arrow dates or times as whole seconds since 1970."""
    if pa.types.is_date(stamps.type):
        stamps = stamps.cast(pa.timestamp("s"))
    whole = stamps.cast(pa.timestamp("s", stamps.type.tz), safe=False)
    return _floats(whole.cast(pa.int64()))


def dates(text: pa.Array, order: str) -> np.ndarray:
    """Reads dates, with any time, as `seconds`. `order` says how to read 01/02/2024."""
    found = np.full(len(text), np.nan)
    rows = np.flatnonzero(
        pc.match_substring_regex(text, r"\b\d{4}\b.*\d|\d.*\b\d{4}\b").fill_null(False)
    )
    text = pc.replace_substring_regex(text.take(rows), r"(\d)t(\d)", r"\1 \2")
    text = pc.replace_substring_regex(text, r"(:\d\d)[.,]\d+", r"\1")
    text = pc.replace_substring_regex(text, r"\s*(z|utc)$", "+0000")
    for day in {
        **dict.fromkeys(DATE_FORMATS["iso"]),
        **dict.fromkeys(DATE_FORMATS[order]),
    }:
        for time in _TIMES:
            if len(rows):
                found[rows] = seconds(
                    pc.strptime(text, day + time, "s", error_is_null=True)
                )
                left = np.isnan(found[rows])
                rows, text = rows[left], text.filter(left)
    return found
