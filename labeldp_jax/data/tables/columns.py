"""Decides what a column holds, and reads it. Nothing here depends on the rows' order."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import cells, files
from labeldp_jax.errors import DataError

_STYLES = {"number": (".", ","), "date": ("day-first", "month-first")}
_ENOUGH = 0.8  # The share of cells from which a column is taken for numbers or dates.


class Column:
    """One column of a table.

    Args:
      name: For messages.
      values: Its cells.
      delimiter: That of its file, which says something about decimal commas.
      first_row: The number of its first cell, for messages.
    """

    def __init__(
        self,
        name: str,
        values: pa.ChunkedArray,
        delimiter: str = ",",
        first_row: int = 1,
    ) -> None:
        self.name, self._values, self._delimiter = name.strip(), values, delimiter
        self.first_row = first_row
        self._readings: dict[tuple[str, str], np.ndarray] = {}
        kind = values.type
        self._typed = None
        if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
            self._typed = "date"
        elif not files.holds_text(kind):
            raise DataError(
                f"The column {self.name!r} holds {kind}. Leave it out with --ignore."
            )
        elif pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
            self._typed = None if pa.types.is_time(kind) else "number"

    @functools.cached_property
    def _coded(self) -> tuple[pa.Array, np.ndarray]:
        coded = pc.dictionary_encode(
            self._values, null_encoding="encode"
        ).unify_dictionaries()
        indices = np.concatenate([chunk.indices.to_numpy() for chunk in coded.chunks])
        return cells.tidy(coded.chunk(0).dictionary), indices

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """How often each distinct cell occurs; 0 for one that is missing."""
        text, indices = self._coded
        return np.bincount(indices, minlength=len(text)) * np.asarray(text.is_valid())

    def _reading(self, kind: str, style: str) -> np.ndarray:
        if (kind, style) not in self._readings:
            text = self._coded[0]
            found = (cells.dates if kind == "date" else cells.numbers)(text, style)
            if kind == "number":
                found = np.where(np.isnan(found), cells.booleans(text), found)
            self._readings[kind, style] = found
        return self._readings[kind, style]

    def _unread(self, kind: str, style: str) -> np.ndarray:
        return self._counts * np.isnan(self._reading(kind, style))

    def kind(self) -> str:
        """Returns "number" (booleans too), "date" or "category"."""
        if self._typed:
            return self._typed
        for kind, styles in _STYLES.items():
            for style in styles:
                unread = self._unread(kind, style)
                most = (1 - _ENOUGH) * self._counts.sum()
                # Few distinct numbers beside a word, as in 1, 2, "more", are categories.
                if not unread.any() or (
                    unread.sum() < most and np.count_nonzero(self._counts - unread) > 10
                ):
                    return kind
        return "category"

    def evident_style(self, kind: str) -> str | None:
        """Returns the decimal mark or the date order, if the cells allow only one."""
        if self._typed:
            return None
        first, second = _STYLES[kind]
        gap = self._unread(kind, first).sum() - self._unread(kind, second).sum()
        return None if gap == 0 else second if gap > 0 else first

    def style(self, kind: str, usual: str | None) -> str | None:
        """Returns the evident style, or else `usual`. None means that it does not matter."""
        if self._typed or (evident := self.evident_style(kind)):
            return None if self._typed else evident
        one, other = (self._reading(kind, style) for style in _STYLES[kind])
        differing = (one != other) & ~np.isnan(one)
        if usual or not differing.any():
            return usual
        has_comma = pc.any(pc.match_substring(self._coded[0], ",")).as_py()
        if kind == "number" and has_comma == (self._delimiter == ";"):
            return "," if has_comma else "."
        if kind == "number" and self._delimiter == ",":
            return "."
        remedy = "without thousands separators" if kind == "number" else "as YYYY-MM-DD"
        raise self._error(
            differing, f"can be read in two ways. Write the column {remedy}."
        )

    def _error(self, is_wrong: np.ndarray, cause: str) -> DataError:
        row = int(np.argmax(is_wrong[self._coded[1]]))
        return DataError(
            f"{self._values[row].as_py()!r} in row {row + self.first_row} of the "
            f"column {self.name!r} {cause}"
        )

    def read(self, kind: str, style: str | None) -> np.ndarray:
        """Returns float64 numbers, or dates in seconds, with NaN where a cell is missing."""
        if self._typed == kind == "date":
            return cells.seconds(self._values)
        if self._typed == kind:
            values = self._values
            if pa.types.is_duration(values.type):
                values = values.cast(pa.int64())
            return values.cast(pa.float64(), safe=False).to_numpy()
        style = style or ("." if kind == "number" else "iso")
        if (unread := self._unread(kind, style)).any():
            raise self._error(
                unread > 0,
                f"is not a {kind}. Correct or empty the cell; or when training, name the "
                "column under --categorical or --ignore.",
            )
        return self._reading(kind, style)[self._coded[1]]

    def categories(self) -> tuple[pa.Array, np.ndarray]:
        """Returns the distinct cells as comparable text, and each row's place among them."""
        text, indices = self._coded
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
        coded = pc.dictionary_encode(
            pc.replace_substring_regex(text, r"\s+", " ").fill_null("")
        )
        return coded.dictionary, coded.indices.to_numpy()[indices]
