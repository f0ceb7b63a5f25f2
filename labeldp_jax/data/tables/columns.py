"""Type inference and parsing for one column. Nothing here depends on the rows' order."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import cells, files, frames, nested, objects
from labeldp_jax.errors import DataError

FIRST_RULES = 1
"""The rules of version 0.1, which its models and its unfinished runs keep."""
SECOND_RULES = 2
"""Adds times, units, short years, words among numbers, and `NA` as a category."""
RULES = 3
"""Adds percents as fractions, lists, records, and text that is written without spaces."""

STYLES = {"number": (".", ","), "date": ("day-first", "month-first")}
# The share of cells that must parse, in a column of numbers or dates.
_MIN_PARSED = 0.8
_LARGE_BYTES = 2**27  # Normalised, such text could pass the 2 GiB of Arrow's string.
_FEW = 10  # So few distinct numbers beside a word, as in 1, 2, "more", are categories.


_REMEDIES = {
    "number": "Name its decimal mark, with --decimal . or --decimal ,",
    "date": "Write the column as YYYY-MM-DD.",
}


def _is_filled(lists: pa.Array) -> np.ndarray:
    """Tells which cells of a part of `Column._lists` are neither missing nor an empty list."""
    if nested.holds_numbers(lists.type):
        return nested.is_vector(lists)
    is_short = pc.less(pc.binary_length(lists), 16)
    short = cells.tidy(pc.if_else(is_short, lists, "filled"))
    return np.asarray(pc.not_equal(short, "[]").fill_null(False))


class AmbiguousError(DataError):
    """A column's cells can be read in two ways."""


class Column:
    """One column of a table.

    Args:
      name: For messages.
      values: Its cells.
      notation: What its source says about decimal marks.
      first_row: The number of its first cell, for messages.
      rules: From `FIRST_RULES` to `RULES`.
      unit: What may stand beside a number, such as "kg".
    """

    def __init__(
        self,
        name: str,
        values: pa.ChunkedArray,
        notation: cells.Notation | None = None,
        first_row: int = 1,
        *,
        rules: int = RULES,
        unit: str | None = None,
    ) -> None:
        self.name, self._values = name.strip(), nested.unwrapped(values)
        self._notation = notation or cells.Notation()
        self.first_row, self.rules, self.unit = first_row, rules, unit
        self._readings: dict[tuple[str, str | None], np.ndarray] = {}
        arrow_type = self._values.type
        self._declared_kind = None
        if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
            self._declared_kind = "date"
        elif not files.is_readable(arrow_type):
            raise DataError(
                f"The column {self.name!r} holds {arrow_type}. Leave it out with --ignore."
            )
        elif pa.types.is_primitive(arrow_type) or pa.types.is_decimal(arrow_type):
            self._declared_kind = None if pa.types.is_time(arrow_type) else "number"

    def __len__(self) -> int:
        return len(self._values)

    def under(self, rules: int, unit: str | None = None) -> "Column":
        """Returns a column of the same cells, which is read by these `rules` and `unit`."""
        place = self._notation, self.first_row
        return Column(self.name, self._values, *place, rules=rules, unit=unit)

    @property
    def is_duration(self) -> bool:
        """Whether its type is a length of time."""
        return bool(pa.types.is_duration(self._values.type))

    @functools.cached_property
    def _flat(self) -> pa.ChunkedArray:
        """The cells, with lists and records as JSON."""
        if pa.types.is_nested(self._values.type):
            return nested.as_json(self._values)
        if pa.types.is_null(self._values.type):
            return self._values.cast(pa.string())
        return self._values

    @functools.cached_property
    def _coded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as plain text, and each row's place among them."""
        values = self._flat
        if values.nbytes > _LARGE_BYTES:
            values = frames.enlarged(values)
        # Arrow cannot unify dictionaries that hold a null.
        coded = pc.dictionary_encode(values).unify_dictionaries()
        distinct = coded.chunk(0).dictionary
        places = (chunk.indices.fill_null(len(distinct)) for chunk in coded.chunks)
        indices = np.concatenate([chunk.to_numpy() for chunk in places])
        if values.null_count:
            distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
        if self.rules > SECOND_RULES and cells.is_text(values):
            distinct = nested.all_in_words(distinct)
        return cells.plain(distinct), indices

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
        return cells.matches(self._text, r"\pN")

    def _parse_numbers(self, decimal: str) -> np.ndarray:
        text = self._text
        numbers = cells.numbers(text, decimal)
        if decimal == "," and (is_float := self._notation.is_float(text)).any():
            numbers = np.where(is_float, self._reading("number", "."), numbers)
        if self.rules > SECOND_RULES:
            numbers = np.where(cells.is_percent(text), numbers / 100, numbers)
            if (is_unread := np.isnan(numbers)).any():
                numbers[is_unread] = cells.written_durations(text.filter(is_unread))
        return np.where(np.isnan(numbers), cells.booleans(text), numbers)

    def _parse(self, kind: str, style: str | None) -> np.ndarray:
        text = self._text
        if kind == "time":
            return cells.times(text)
        if kind == "number":
            return self._parse_numbers(style or ".")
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

    def _lists(self) -> Iterator[pa.Array]:
        """Yields the cells in parts, as lists of numbers if they are typed so, or as text."""
        if nested.holds_numbers(self._values.type):
            return nested.batches(self._values)
        return nested.batches(self._flat.cast(pa.large_string()))

    @functools.cached_property
    def _holds_vectors(self) -> bool:
        """Whether most cells are lists of numbers, other than lists of ids of any length."""
        count = sum(nested.is_vector(part).sum() for part in self._lists())
        if not count or 2 * count < sum(_is_filled(p).sum() for p in self._lists()):
            return False
        lengths: set[int] = set()
        for _, part_lengths, numbers in self.vectors(are_all=False):
            lengths.update(part_lengths)
            if (numbers % 1 > 0).any():
                return True
        return len(lengths) == 1

    def vectors(
        self, *, are_all: bool = True
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields, in parts, the rows that hold a list of numbers, its length, and the numbers.

        Args:
          are_all: Whether any other cell that is not missing is an error.
        """
        start = 0
        for part in self._lists():
            is_vector = nested.is_vector(part)
            if are_all and not is_vector.all():
                rows = start + np.flatnonzero(~is_vector)
                if (is_wrong := _is_filled(part.filter(~is_vector))).any():
                    raise DataError(
                        f"Row {rows[is_wrong][0] + self.first_row} of the column "
                        f"{self.name!r} is not a list of numbers. Correct or empty the cell."
                    )
            try:
                yield (
                    start + np.flatnonzero(is_vector),
                    *nested.vectors(part.filter(is_vector)),
                )
            except pa.ArrowInvalid:
                raise DataError(
                    f"The lists in the column {self.name!r} were cut short with '...' when "
                    "they were written. Save the table as Parquet or JSON Lines."
                ) from None
            start += len(part)

    def kind(self) -> str:
        """Returns "number" (booleans too), "date", "time", "vector" or "category"."""
        if self._declared_kind:
            return self._declared_kind
        if self.rules > SECOND_RULES and self._holds_vectors:
            return "vector"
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
        if evident := self._named_style(kind) or self.evident_style(kind):
            return evident
        one, other = (self._reading(kind, style) for style in STYLES[kind])
        differing = (one != other) & ~np.isnan(one)
        if usual or not differing.any():
            return usual
        if kind == "number" and (presumed := self._presumed_mark()):
            return presumed
        raise AmbiguousError(
            f"{self._first(differing)} can be read in two ways. {_REMEDIES[kind]}"
        )

    def _named_style(self, kind: str) -> str | None:
        return self._notation.decimal if kind == "number" else None

    def _presumed_mark(self) -> str | None:
        """Returns the decimal mark that the kind of file suggests, if nothing speaks against it."""
        delimiter, written = self._notation.delimiter, self._coded[0]
        is_current = self.rules > SECOND_RULES
        if cells.matches(written, ",").any():
            is_dollars = is_current and cells.matches(written, "[$£]").any()
            return "." if is_dollars else {",": ".", ";": ","}.get(delimiter)
        # Beside 950, or with a currency, 1.200 is likely to be over a thousand.
        doubts = cells.MONEY if delimiter == "," else rf"{cells.MONEY}|^\d+$"
        is_doubtful = is_current and cells.matches(written, doubts).any()
        return None if is_doubtful or delimiter == ";" else "."

    def _first(self, is_wrong: np.ndarray) -> str:
        """Names the first row whose distinct cell `is_wrong`, for a message."""
        row = int(np.argmax(is_wrong[self._coded[1]]))
        cell = self._values[row].as_py()
        return f"{cell!r} in row {row + self.first_row} of the column {self.name!r}"

    def words(self, kind: str, style: str | None) -> dict[str, int]:
        """Counts the cells that have no digit and cannot be read, such as "unknown"."""
        if self._declared_kind == kind:
            return {}
        unread = self._unread(kind, self._named_style(kind) or style)
        if not unread.any():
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
        style = self._named_style(kind) or style
        self._notation.check(style, self.name)
        reading = self._in_either_style(kind, style)
        is_wrong = np.isnan(reading) & (self._counts > 0)
        if skip_words and is_wrong.any():
            is_wrong &= self._has_digit
        if is_wrong.any():
            raise DataError(
                f"{self._first(is_wrong)} is not a {describe(kind, style, self.unit)}. "
                "Write it so or empty the cell; or when training, name the column under "
                "--categorical or --ignore."
            )
        return reading[self._coded[1]]

    def _in_either_style(self, kind: str, style: str | None) -> np.ndarray:
        """Returns each distinct cell parsed. `style` decides those that have two readings."""
        reading = self._reading(kind, style)
        if style is None or self.rules == FIRST_RULES:
            return reading
        if not self._unread(kind, style).any():
            return reading
        other = self._reading(kind, next(s for s in STYLES[kind] if s != style))
        is_other = np.isnan(reading) & ~np.isnan(other)
        has_two = (reading != other) & ~np.isnan(reading + other)
        if is_other.any() and has_two.any() and not self._named_style(kind):
            raise AmbiguousError(
                f"{self._first(is_other)} is not a {describe(kind, style, self.unit)}, so "
                f"{self._first(has_two)} can be read in two ways. {_REMEDIES[kind]}"
            )
        return np.where(is_other, other, reading)

    def is_percent(self) -> np.ndarray:
        """Tells which rows were divided by 100 for their percent sign."""
        if self._declared_kind or self.rules <= SECOND_RULES:
            return np.zeros(len(self), bool)
        return cells.is_percent(self._text)[self._coded[1]]

    def has_zone(self) -> np.ndarray:
        """Tells which rows hold a time with a zone, and so were converted to UTC."""
        if self._declared_kind:
            is_zoned = bool(getattr(self._values.type, "tz", None))
            return np.asarray(self._values.is_valid()) & is_zoned
        return cells.has_zone(self._text)[self._coded[1]]

    def texts(self) -> list[str]:
        """Returns each cell as it is written, but for outer spaces; a missing one is empty."""
        texts = (objects.text(cell) or "" for cell in self._flat.to_pylist())
        if self.rules > SECOND_RULES:
            return [nested.in_words(text).strip() for text in texts]
        return [text.strip() for text in texts]

    def numbers(self) -> np.ndarray:
        """Returns float64[rows] of a column that must hold numbers, in its cells' style."""
        has_points = self._notation.delimiter != ";" and self._notation.decimal != ","
        if has_points and not self._declared_kind:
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
