"""Cell parsers: numbers, booleans and dates in text, the way that people write them.

Each function takes the distinct cells of a column, and gives NaN for one that it cannot read.
"""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = [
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
# Other letters before a number, as in "room 12", make a name.
_CURRENCIES = "aud|brl|cad|chf|cny|czk|dkk|eur|gbp|inr|jpy|mxn|nok|nzd|pln|sek|usd|zar"
_WITH_UNIT = r"^(?P<amount>\PL*\d)\s*(?P<unit>[\pL°][\pL/°]*[23]?)$"
_CLOCK = (
    r"^(?P<hours>\d{1,2}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"\s*(?P<half>[ap]m)?$"
)
_BEFORE_YEAR = r"^(\d\d?/\d\d?/|\d\d\.\d\d\.|\d\d?[- ][a-z]{3}[- ])"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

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


def is_text(column: pa.ChunkedArray) -> bool:
    """Tells whether a column has either of Arrow's string types."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def in_full(text: pa.Array) -> pa.Array:
    """Writes 1.2345678901e+10, which is Arrow's spelling of a float, as 12345678901."""
    is_short = pc.match_substring_regex(text, r"^-?[1-9](\.\d+)?e\+(\d|1[0-5])$")
    is_short = is_short.fill_null(False)
    full = [f"{Decimal(cell):f}" for cell in text.filter(is_short).to_pylist()]
    return pc.replace_with_mask(text, is_short, pa.array(full, text.type))


def is_rounded(floats: pa.ChunkedArray) -> np.ndarray:
    """Tells which floats are too large to tell one whole number from the next."""
    return np.abs(floats.cast(pa.float64()).to_numpy()) > 2**53


def plain(cells: pa.Array) -> pa.Array:
    """Returns cells of any type as lower-case text without outer spaces."""
    text = cells.cast(pa.string())
    # One blank turns a column of codes into floats.
    if pa.types.is_floating(cells.type):
        text = pc.if_else(pc.is_nan(cells), None, in_full(text))
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    return pc.utf8_lower(pc.utf8_trim_whitespace(text))


def without_missing(text: pa.Array) -> pa.Array:
    """Returns `plain` text with null where a cell says that it is missing."""
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)


def tidy(cells: pa.Array) -> pa.Array:
    """Returns cells as lower-case text without outer spaces, and null where they are missing."""
    return without_missing(plain(cells))


def unpadded(text: pa.Array) -> pa.Array:
    """Writes the code 02134 as 2134."""
    return pc.replace_substring_regex(text, r"^0+(\d+)$", r"\1")


def split_units(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Returns each cell without its unit, and that unit or null: 5 kg, 5eur and eur 5."""
    text = pc.replace_substring_regex(text, rf"^({_CURRENCIES})\s*(\PL*\d)$", r"\2 \1")
    parts = pc.extract_regex(text, _WITH_UNIT)
    amounts = pc.coalesce(pc.struct_field(parts, "amount"), text)
    return amounts, pc.struct_field(parts, "unit")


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
    places = pc.index_in(text, pa.array([*_BOOLEANS]))
    return _floats(pa.array([*_BOOLEANS.values()]).take(places))


def seconds(stamps: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns Arrow dates or times as whole seconds since 1970."""
    if pa.types.is_date(stamps.type):
        stamps = stamps.cast(pa.timestamp("s"))
    whole = stamps.cast(pa.timestamp("s", stamps.type.tz), safe=False)
    return _floats(whole.cast(pa.int64()))


def durations(column: pa.ChunkedArray) -> np.ndarray:
    """Returns Arrow durations in seconds, whatever their unit."""
    ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    return ticks.to_numpy() / _TICKS_PER_SECOND[column.type.unit]


def times(text: pa.Array) -> np.ndarray:
    """Reads 08:01, 8:01:30 and 8:01 pm, as hours."""
    parts = pc.extract_regex(text, _CLOCK)
    hours, minutes, rest = (
        _floats(pc.utf8_lpad(pc.struct_field(parts, name), 1, "0"))
        for name in ("hours", "minutes", "seconds")
    )
    half = pc.struct_field(parts, "half").fill_null("").to_numpy(zero_copy_only=False)
    on_dial = np.where(hours <= 12, hours % 12 + 12 * (half == "pm"), np.nan)
    return np.where(half == "", hours, on_dial) + minutes / 60 + rest / 3600


def with_centuries(text: pa.Array) -> pa.Array:
    """Writes 1/10/23 as 1/10/2023. As in POSIX, the years run from 1969 to 2068."""
    for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
        pattern = rf"{_BEFORE_YEAR}({years})( |$)"
        text = pc.replace_substring_regex(text, pattern, rf"\1{century}\2\3")
    return text


def dates(text: pa.Array, order: str) -> np.ndarray:
    """Reads dates, with any time, as `seconds`. `order` says how to read 01/02/2024."""
    stamps = np.full(len(text), np.nan)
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
                stamps[rows] = seconds(
                    pc.strptime(text, day + time, "s", error_is_null=True)
                )
                is_unread = np.isnan(stamps[rows])
                rows, text = rows[is_unread], text.filter(is_unread)
    return stamps
