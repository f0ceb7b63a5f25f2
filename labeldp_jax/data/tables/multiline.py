"""Multi-line cells: refuses a well-formed one whose lines can be rows of its table.

A stray quote may close a cell that was cut short, and the file then follows RFC 4180. The
cell holds the rest of its own row, whole rows, and the start of the row that closed it.
Only tables that were parsed from text are checked: no other can have a cut cell.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import quotes
from labeldp_jax.errors import DataError
from labeldp_jax.labels.class_values import Classes, match_labels

_LINE_BREAK = re.compile(r"\r\n|\r|\n")


class MultilineCell(NamedTuple):
    """A cell of several lines.

    Attributes:
      place: Its column, counting from 0.
      names: The table's header.
    """

    text: str
    place: int
    names: Sequence[str]
    delimiter: str

    def lines(self) -> list[list[str]]:
        """Returns the pieces between the delimiters, line by line."""
        return [line.split(self.delimiter) for line in _LINE_BREAK.split(self.text)]

    def _is_prose(self, pieces: Sequence[str]) -> bool:
        """Tells whether a space follows each delimiter, as it does nowhere in the header."""
        return (
            len(pieces) > 1
            and all(piece.startswith(" ") for piece in pieces[1:])
            and not any(name.startswith(" ") for name in self.names[1:])
        )

    def _later_lines(self) -> list[tuple[list[str], bool]]:
        """Returns the lines after the first that are not blank, and whether each can be a row.

        The last line can only be a row's start, up to the column that closes the quote.
        """
        _, *middle, last = self.lines()
        width = len(self.names)
        return [
            *((line, len(line) == width) for line in middle if "".join(line).strip()),
            (last, len(last) == self.place + 1),
        ]

    def _row_ends(self) -> list[list[str]]:
        """Returns the lines that can end the row that was cut, whose cell may have had several."""
        needed = len(self.names) - self.place
        return [line for line in self.lines()[:-1] if len(line) >= needed]

    def may_hold_a_cell(self) -> bool:
        """Tells whether any line can hold a cell of another column, whatever that holds."""
        lines = [line for line, fits in self._later_lines() if fits]
        if self.place < len(self.names) - 1:
            lines += self._row_ends()
        return any(len(line) > 1 and not self._is_prose(line) for line in lines)

    def is_only_rows(self) -> bool:
        """Tells whether it holds two rows' delimiters, and no line that is not a row."""
        if not self.text.count(self.delimiter) >= 2 * (len(self.names) - 1) > 0:
            return False
        later = self._later_lines()
        return len(later) > 1 and all(
            fits and not self._is_prose(line) for line, fits in later
        )

    def possible_labels(self, label: int) -> Iterator[str]:
        """Yields the pieces that stand where the column `label` would, if the lines were rows."""
        from_end = label - len(self.names)
        if label > self.place:
            # The cut text may hold delimiters, so only the line's end fixes the places.
            yield from (line[from_end] for line in self._row_ends())
            for line in self.lines()[:-1]:
                if not self._is_prose(line):  # The row may have lost its end as well.
                    yield from line[label - self.place :]
        for line, fits in self._later_lines():
            # A line of another length may be a row that is damaged too.
            if len(line) > label and (fits or not self._is_prose(line)):
                yield line[label]
                if len(line) > len(self.names):
                    yield line[from_end]


def _source(table: pa.Table) -> quotes.Text | None:
    """Returns the text file that the table was parsed from, or None."""
    metadata = table.schema.metadata or {}
    if b"path" not in metadata:
        return None
    return quotes.Text(
        Path(metadata[b"path"].decode(errors="surrogateescape")),
        metadata[b"encoding"].decode(),
        metadata[b"delimiter"].decode(),
    )


def unchecked(table: pa.Table) -> pa.Table:
    """Returns the table without its file's path, so that the checks in this module skip it."""
    metadata = dict(table.schema.metadata or {})
    metadata.pop(b"path", None)
    return table.replace_schema_metadata(metadata)


def _has_line_break(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(column.type):
        return False
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    return any(b"\n" in content or b"\r" in content for content in contents)


def _in_header(names: Sequence[str], delimiter: str) -> Iterator[MultilineCell]:
    for place, name in enumerate(names):
        if _LINE_BREAK.search(name):
            yield MultilineCell(name, place, names, delimiter)


def _multiline_cells(table: pa.Table, delimiter: str) -> Iterator[MultilineCell]:
    names = table.column_names
    yield from _in_header(names, delimiter)
    for place, column in enumerate(table.columns):
        if _has_line_break(column):
            for chunk in column.chunks:
                cells = chunk.filter(pc.match_substring_regex(chunk, "[\r\n]"))
                for text in cells.to_pylist():
                    yield MultilineCell(text, place, names, delimiter)


def _swallowing(source: quotes.Text, cell: str) -> DataError:
    """Returns the error for a cell that may hold rows. It never shows them, or their labels."""
    line = None
    with contextlib.suppress(OSError):  # The table may have outlived its file.
        line = source.line_of(cell)
    quote = "A quote in" if line is None else f"The quote that opens on line {line} of"
    return DataError(
        f"{quote} {source.path} may swallow other rows: the lines inside it can be read "
        f"as rows of the table. {quotes.REMEDY}"
    )


def check_head(
    source: quotes.Text, titles: Sequence[Sequence[str]], names: Sequence[str]
) -> None:
    """Raises if a cell of the header, or of a title above it, may hold rows."""
    for row in titles:
        for cell in _in_header(row, source.delimiter):
            later = cell._replace(names=names).lines()[1:]
            if any(len(line) >= len(names) > 1 for line in later):
                raise _swallowing(source, cell.text)
    for cell in _in_header(names, source.delimiter):
        if cell.may_hold_a_cell():
            raise _swallowing(source, cell.text)


def check_evident(table: pa.Table) -> None:
    """Raises if a cell consists of rows. Every reader of a text table checks this much."""
    if source := _source(table):
        for cell in _multiline_cells(table, source.delimiter):
            if cell.is_only_rows():
                raise _swallowing(source, cell.text)


def check_any_column(table: pa.Table) -> None:
    """Raises if a cell may hold a cell of another column; for use without a class set."""
    if source := _source(table):
        for cell in _multiline_cells(table, source.delimiter):
            if cell.may_hold_a_cell():
                raise _swallowing(source, cell.text)


def check_labels(table: pa.Table, label: str, classes: Classes) -> None:
    """Raises if a cell spells any of `classes` where the column `label` could stand."""
    if not (source := _source(table)):
        return
    place = table.column_names.index(label)
    cell_with: dict[str, str] = {}
    for cell in _multiline_cells(table, source.delimiter):
        if cell.place == place and cell.text != label:
            if match_labels([cell.text], classes)[0] < 0 and cell.text.strip():
                raise _swallowing(source, cell.text)
            continue
        for piece in cell.possible_labels(place):
            cell_with.setdefault(piece, cell.text)
    if cell_with and (is_class := match_labels([*cell_with], classes) >= 0).any():
        raise _swallowing(source, [*cell_with.values()][is_class.argmax()])
