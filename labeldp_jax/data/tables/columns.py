"""Type inference and parsing for one column. Nothing here depends on the rows' order."""

import contextlib
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import cells, files, objects
from labeldp_jax.errors import DataError

FIRST_RULES = 1
"""The rules of version 0.1, which its models and its unfinished runs keep."""
RULES = 2
"""Adds times, units, short years, words among numbers, and `NA` as a category."""

STYLES = {"number": (".", ","), "date": ("day-first", "month-first")}
_MIN_PARSED = (
    0.8  # The share of cells that must parse, in a column of numbers or dates.
)
_FEW = 10  # So few distinct numbers beside a word, as in 1, 2, "more", are categories.


class AmbiguousError(DataError):
    """A column's cells can be read in two ways."""


class Column:
    """One column of a table.

    Args:
      name: For messages.
      values: Its cells.
      delimiter: Its file's delimiter, which says something about decimal commas.
      first_row: The number of its first cell, for messages.
      rules: `FIRST_RULES` or `RULES`.
      unit: What may stand beside a number, such as "kg".
    """

    def __init__(
        self,
        name: str,
        values: pa.ChunkedArray,
        delimiter: str = ",",
        first_row: int = 1,
        *,
        rules: int = FIRST_RULES,
        unit: str | None = None,
    ) -> None:
        self.name, self._values, self._delimiter = name.strip(), values, delimiter
        self.first_row, self.rules, self.unit = first_row, rules, unit
        self._readings: dict[tuple[str, str | None], np.ndarray] = {}
        arrow_type = values.type
        self._declared_kind = None
        if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
            self._declared_kind = "date"
        elif not files.holds_text(arrow_type):
            raise DataError(
                f"The column {self.name!r} holds {arrow_type}. Leave it out with --ignore."
            )
        elif pa.types.is_primitive(arrow_type) or pa.types.is_decimal(arrow_type):
            self._declared_kind = None if pa.types.is_time(arrow_type) else "number"

    def __len__(self) -> int:
        return len(self._values)

    def under(self, rules: int, unit: str | None = None) -> "Column":
        """Returns a column of the same cells, which is read by these `rules` and `unit`."""
        place = self._delimiter, self.first_row
        return Column(self.name, self._values, *place, rules=rules, unit=unit)

    @property
    def is_duration(self) -> bool:
        """Whether its type is a length of time."""
        return bool(pa.types.is_duration(self._values.type))

    @functools.cached_property
    def _coded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as plain text, and each row's place among them."""
        values = self._values
        if pa.types.is_null(values.type):
            values = values.cast(pa.string())
        coded = pc.dictionary_encode(values, null_encoding="encode")
        coded = coded.unify_dictionaries()
        indices = np.concatenate([chunk.indices.to_numpy() for chunk in coded.chunks])
        return cells.plain(coded.chunk(0).dictionary), indices

    @functools.cached_property
    def _text(self) -> pa.Array:
        """The distinct cells without the unit; null for one that is missing."""
        text = cells.without_missing(self._coded[0])
        if self.unit is None:
            return text
        amounts, units = cells.split_units(text)
        return pc.if_else(pc.equal(units, self.unit).fill_null(False), amounts, text)

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """How often each distinct cell occurs; 0 for one that is missing."""
        counts = np.bincount(self._coded[1], minlength=len(self._text))
        return counts * np.asarray(self._text.is_valid())

    @functools.cached_property
    def _has_digit(self) -> np.ndarray:
        has_digit = pc.match_substring_regex(self._text, r"\pN")
        return np.asarray(has_digit.fill_null(False))

    def _parse(self, kind: str, style: str | None) -> np.ndarray:
        text = self._text
        if kind == "time":
            return cells.times(text)
        if kind == "number":
            numbers = cells.numbers(text, style or ".")
            return np.where(np.isnan(numbers), cells.booleans(text), numbers)
        if style is None:
            one, other = (self._reading(kind, order) for order in STYLES[kind])
            return np.where(one == other, one, np.nan)
        if self.rules > FIRST_RULES:
            text = cells.with_centuries(text)
        return cells.dates(text, style)

    def _reading(self, kind: str, style: str | None) -> np.ndarray:
        """Returns each distinct cell parsed as `kind`, with NaN where that fails."""
        if (kind, style) not in self._readings:
            self._readings[kind, style] = self._parse(kind, style)
        return self._readings[kind, style]

    def _unread(self, kind: str, style: str | None) -> np.ndarray:
        """Returns how often each distinct cell occurs if it does not parse, and else 0."""
        return self._counts * np.isnan(self._reading(kind, style))

    def _holds(self, kind: str, style: str | None) -> bool:
        """Tells whether enough cells parse for the column to be of `kind`."""
        unread, total = self._unread(kind, style), self._counts.sum()
        if not unread.any():
            return True
        if np.count_nonzero(self._counts - unread) <= _FEW:
            return False
        if self.unit is None and unread.sum() < (1 - _MIN_PARSED) * total:
            return True
        if self.rules == FIRST_RULES or unread[self._has_digit].any():
            return False
        words = len(pc.unique(self._text.filter(unread > 0)))
        return words == 1 or (words <= _FEW and unread.sum() < total / 2)

    def kind(self) -> str:
        """Returns "number" (booleans too), "date", "time" or "category"."""
        if self._declared_kind:
            return self._declared_kind
        for kind, styles in STYLES.items():
            if any(self._holds(kind, style) for style in styles):
                return kind
        if self.rules > FIRST_RULES and self._holds("time", None):
            return "time"
        return "category"

    def with_evident_unit(self) -> "Column":
        """Returns the column with its unit set, if it holds many amounts in one unit."""
        if self.rules == FIRST_RULES or self.kind() != "category":
            return self
        units = cells.split_units(self._text)[1].drop_null()
        if len(units) <= _FEW or len(pc.unique(units)) > 1:
            return self
        amounts = self.under(self.rules, units[0].as_py())
        return amounts if amounts.kind() == "number" else self

    def evident_style(self, kind: str) -> str | None:
        """Returns the decimal mark or the date order, if the cells allow only one."""
        if self._declared_kind or kind not in STYLES:
            return None
        first, second = STYLES[kind]
        gap = self._unread(kind, first).sum() - self._unread(kind, second).sum()
        return None if gap == 0 else second if gap > 0 else first

    def style(self, kind: str, usual: str | None) -> str | None:
        """Returns the evident style, or else `usual`. None means that it does not matter."""
        if self._declared_kind or kind not in STYLES:
            return None
        if evident := self.evident_style(kind):
            return evident
        one, other = (self._reading(kind, style) for style in STYLES[kind])
        differing = (one != other) & ~np.isnan(one)
        if usual or not differing.any():
            return usual
        has_comma = pc.any(pc.match_substring(self._text, ",")).as_py()
        if kind == "number" and has_comma == (self._delimiter == ";"):
            return "," if has_comma else "."
        if kind == "number" and self._delimiter == ",":
            return "."
        remedy = "without thousands separators" if kind == "number" else "as YYYY-MM-DD"
        raise AmbiguousError(
            f"{self._first(differing)} can be read in two ways. Write the column {remedy}."
        )

    def _first(self, is_wrong: np.ndarray) -> str:
        """Names the first row whose distinct cell `is_wrong`, for a message."""
        row = int(np.argmax(is_wrong[self._coded[1]]))
        cell = self._values[row].as_py()
        return f"{cell!r} in row {row + self.first_row} of the column {self.name!r}"

    def words(self, kind: str, style: str | None) -> dict[str, int]:
        """Counts the cells that have no digit and cannot be read, such as "unknown"."""
        if (
            self._declared_kind == kind
            or not (unread := self._unread(kind, style)).any()
        ):
            return {}
        counts: dict[str, int] = {}
        for place in np.flatnonzero(unread * ~self._has_digit):
            word = self._text[place].as_py()
            counts[word] = counts.get(word, 0) + int(unread[place])
        return counts

    def read(
        self, kind: str, style: str | None, *, skip_words: bool = False
    ) -> np.ndarray:
        """Returns float64 numbers, dates in seconds or times in hours; NaN where missing.

        With `skip_words`, the cells that `words` counts are missing and not an error.
        """
        if self._declared_kind == kind == "date":
            return cells.seconds(self._values)
        if self._declared_kind == kind:
            values = self._values
            if self.is_duration and self.rules > FIRST_RULES:
                return cells.durations(values)
            if self.is_duration:
                values = values.cast(pa.int64())
            return values.cast(pa.float64(), safe=False).to_numpy()
        is_wrong = self._unread(kind, style) > 0
        if skip_words and is_wrong.any():
            is_wrong &= self._has_digit
        if is_wrong.any():
            raise DataError(
                f"{self._first(is_wrong)} is not a {describe(kind, style, self.unit)}. "
                "Write it so or empty the cell; or when training, name the column under "
                "--categorical or --ignore."
            )
        return self._reading(kind, style)[self._coded[1]]

    def texts(self) -> list[str]:
        """Returns each cell as it is written, but for outer spaces; a missing one is empty."""
        return [(objects.text(cell) or "").strip() for cell in self._values.to_pylist()]

    def numbers(self) -> np.ndarray:
        """Returns float64[rows] of a column that must hold numbers, in its cells' style."""
        if not self._declared_kind and self._delimiter != ";":
            # Millions of distinct cells are slow to code, and plain ones need none of it.
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return self._values.cast(pa.float64()).to_numpy()
        return self.read("number", self.style("number", None))

    def categories(self) -> tuple[pa.Array, np.ndarray]:
        """Returns the distinct cells as comparable text, and each row's place among them."""
        text, indices = self._coded
        if self.rules == FIRST_RULES:
            text = self._text
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
        coded = pc.dictionary_encode(
            pc.replace_substring_regex(text, r"\s+", " ").fill_null("")
        )
        return coded.dictionary, coded.indices.to_numpy()[indices]


def describe(kind: str, style: str | None, unit: str | None) -> str:
    """Returns words such as "number in kg with a decimal comma"."""
    styles = {
        ".": "a decimal point",
        ",": "a decimal comma",
        "day-first": "the day first",
        "month-first": "the month first",
    }
    text = f"{kind} in {unit}" if unit else kind
    return f"{text} with {styles[style]}" if style else text
