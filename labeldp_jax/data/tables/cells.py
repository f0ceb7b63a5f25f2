"""Cell parsers: numbers, booleans and dates in text, the way that people write them.

Each function takes the distinct cells of a column, and gives NaN for one that it cannot read.
"""

from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.errors import DataError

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
CURRENCIES = "aud|brl|cad|chf|cny|czk|dkk|eur|gbp|inr|jpy|mxn|nok|nzd|pln|sek|usd|zar"
_WITH_UNIT = r"^(?P<amount>\PL*\d)\s*(?P<unit>[\pL°][\pL/°]*[23]?)$"
_CLOCK = (
    r"^(?P<hours>\d{1,2}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"\s*(?P<half>[ap]m)?$"
)
_DAY_AND_TIME = (
    r"^(?P<day>.*?\d)(?:,?\s+|t)(?P<hours>\d\d?):(?P<minutes>[0-5]?\d)"
    r"(?::(?P<seconds>[0-5]?\d|60)(?:[.,]\d+)?)?\s*(?P<half>[ap]m)?\s*"
    r"(?P<zone>z|utc|(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?$"
)
_DURATION = (
    r"^(?P<days>-?\d+) days?,? \+?"
    r"(?P<hours>\d\d?):(?P<minutes>\d\d):(?P<seconds>\d\d(?:\.\d+)?)$"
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
# A sign or a code of money. Its writer may well put a point between thousands.
MONEY = rf"[$€£¥]|{CURRENCIES}"


class Notation(NamedTuple):
    """What is known of how a column writes numbers, apart from its cells.

    Attributes:
      delimiter: That of its file. Decimal commas go with semicolons.
      decimal: The decimal mark that the user has named.
      has_floats: Whether its container typed some cells as numbers, which have a point.
      is_dotted: Whether it also typed some cell such as 1.234 as a string.
    """

    delimiter: str = ","
    decimal: str | None = None
    has_floats: bool = False
    is_dotted: bool = False

    def is_float(self, text: pa.Array) -> np.ndarray:
        """Tells which cells have a point that is a decimal point, whatever else holds."""
        if self.is_dotted or not self.has_floats:
            return np.zeros(len(text), bool)
        return matches(text, r"^-?\d+\.\d+(e[+-]?\d+)?$")

    def check(self, decimal: str | None, name: str) -> None:
        """Raises if the text 1.234 may stand for a number and for a string, which then differ."""
        if decimal == "," and self.has_floats and self.is_dotted:
            raise DataError(
                f"The column {name!r} has both numbers and text such as 1.234, which with a "
                "decimal comma is over a thousand. Convert that text to numbers."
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
    is_large = pa.types.is_large_string(cells.type)
    text = cells if is_large else cells.cast(pa.string())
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
    text = pc.replace_substring_regex(text, rf"^({CURRENCIES})\s*(\PL*\d)$", r"\2 \1")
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


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Tells in which cells a regular expression is found."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def is_percent(text: pa.Array) -> np.ndarray:
    """Tells which cells have the sign that `numbers` passes over, and that divides by 100."""
    return np.asarray(pc.match_substring(text, "%").fill_null(False))


def are_percentage_points(bare: np.ndarray, fractions: np.ndarray) -> bool:
    """Tells whether `bare` numbers lack the percent sign that made `fractions` of others."""
    if not (len(bare) and len(fractions)):
        return False
    return bool(np.median(np.abs(bare)) > max(1, 20 * np.median(np.abs(fractions))))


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


def _part(parts: pa.Array, name: str) -> np.ndarray:
    """Returns one number of each match, which is 0 if it was left out."""
    return _floats(pc.utf8_lpad(pc.struct_field(parts, name), 1, "0"))


def _hours(parts: pa.Array) -> np.ndarray:
    """Returns the whole hours of each match, on a dial of 24."""
    hours, half = _part(parts, "hours"), pc.struct_field(parts, "half")
    on_dial = np.where(hours <= 12, hours % 12 + 12 * matches(half, "pm"), np.nan)
    return np.where(matches(half, "m"), on_dial, hours)


def written_durations(text: pa.Array) -> np.ndarray:
    """Reads 1 days 02:00:00, as pandas writes a duration, in seconds."""
    parts = pc.extract_regex(text, _DURATION)
    hours = 24 * _part(parts, "days") + _part(parts, "hours")
    return 60 * (60 * hours + _part(parts, "minutes")) + _part(parts, "seconds")


def times(text: pa.Array) -> np.ndarray:
    """Reads 08:01, 8:01:30 and 8:01 pm, as hours."""
    parts = pc.extract_regex(text, _CLOCK)
    return _hours(parts) + _part(parts, "minutes") / 60 + _part(parts, "seconds") / 3600


def with_centuries(text: pa.Array) -> pa.Array:
    """Writes 1/10/23 as 1/10/2023. As in POSIX, the years run from 1969 to 2068."""
    for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
        pattern = rf"{_BEFORE_YEAR}({years})( |$)"
        text = pc.replace_substring_regex(text, pattern, rf"\1{century}\2\3")
    return text


def has_zone(text: pa.Array) -> np.ndarray:
    """Tells which dates have a time with an offset from UTC."""
    return matches(pc.struct_field(pc.extract_regex(text, _DAY_AND_TIME), "zone"), ".")


def dates(text: pa.Array, order: str) -> np.ndarray:
    """Reads dates, with any time, as `seconds`. `order` says how to read 01/02/2024."""
    stamps = np.full(len(text), np.nan)
    rows = np.flatnonzero(matches(text, r"\b\d{4}\b.*\d|\d.*\b\d{4}(\b|t)"))
    text = text.take(rows)
    # Arrow's strptime is the system's, and that of Windows lacks zones, AM and PM.
    parts = pc.extract_regex(text, _DAY_AND_TIME)
    hours = _hours(parts)
    offset = 60 * _part(parts, "zone_hours") + _part(parts, "zone_minutes")
    offset = np.where(matches(pc.struct_field(parts, "sign"), "-"), -offset, offset)
    minutes = 60 * np.where(hours < 24, hours, np.nan) + _part(parts, "minutes")
    clock = 60 * (minutes - offset) + _part(parts, "seconds")
    stamps[rows] = np.where(np.asarray(parts.is_valid()), clock, 0)
    days = pc.coalesce(pc.struct_field(parts, "day"), text)
    for form in dict.fromkeys([*DATE_FORMATS["iso"], *DATE_FORMATS[order]]):
        if len(rows):
            midnights = seconds(pc.strptime(days, form, "s", error_is_null=True))
            is_unread = np.isnan(midnights)
            stamps[rows[~is_unread]] += midnights[~is_unread]
            rows, days = rows[is_unread], days.filter(is_unread)
    stamps[rows] = np.nan
    return stamps
