"""Multi-line cells: refuses a well-formed one whose lines are rows of its table.

A stray quote may close a cell that was cut short, and the file then follows RFC 4180. The
cell holds the rest of its own row, whole rows, and the start of the row that closed it.
Only tables that were parsed from text are checked: no other can have a cut cell.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labeldp_jax.data.tables import quotes
from labeldp_jax.errors import DataError

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
# Where this share of a column's cells begin with a space, a space does not mark prose.
_SPACED = 0.1
# How a piece of prose or of a number such as 1,000 begins.
_PADDINGS = r"^ ", r"^0\d\d$"

Pieces = list[str]


class MultilineCell(NamedTuple):
    """A cell of several lines, in the column `place` of `width`.

    Attributes:
      is_spaced: Whether the table's own cells often have a space after the delimiter.
    """

    text: str
    place: int
    width: int
    delimiter: str
    is_spaced: bool = False

    def split(self) -> tuple[list[Pieces], list[Pieces], Pieces]:
        """Returns the cell's own lines, the whole rows after them, and the start of a row.

        All are empty if no row can have closed the cell.
        """
        first, *middle, last = _LINE_BREAK.split(self.text)
        start = last.split(self.delimiter)
        # The quote that opens a row can close a cell of the last column.
        is_row_start = self.place == self.width - 1 and not last
        if len(start) != self.place + 1 and not is_row_start:
            return [], [], []
        # The reader skips a line of nothing but these, however many cells it has.
        filled = (line for line in middle if line.strip(f' \t"{self.delimiter}'))
        own = [line.split(self.delimiter) for line in (first, *filled)]
        rows = []
        while len(own) > 1 and len(own[-1]) == self.width:
            rows.append(own.pop())
        return own, rows, start

    def possible_labels(self, label: int) -> Iterator[str]:
        """Yields the pieces that stand in the column `label`, if the cell was cut."""
        own, rows, start = self.split()
        for row in (*rows, start):
            is_prose = len(row) > 1 and all(p.startswith(" ") for p in row[1:])
            if len(row) > label and (self.is_spaced or not is_prose):
                yield row[label]
        if own and label > self.place:
            # The cut text may hold delimiters, so only the line's end fixes the places.
            is_whole = len(own[-1]) >= self.width - self.place
            end = own[-1][label - self.place :]
            yield from [own[-1][label - self.width]] if is_whole else end

    def is_rows(self, doubt: int = 0) -> bool:
        """Tells whether more than `doubt` lines can hold cells of other columns.

        One more is needed if the cell begins with lines of its own.
        """
        own, rows, start = self.split()
        ends = [line[self.place - self.width :] for line in own[-1:]]
        lines = [*ends, *rows, start]
        if self.is_spaced:
            lines = [[piece.strip() for piece in line] for line in lines]
        return sum(map(_has_cells, lines)) > doubt + (len(own) > 1)


def _has_cells(line: Pieces) -> bool:
    """Tells a row from prose, whose delimiters end a clause or stand as in "1,000 miles"."""
    return not all(re.match(r"$| |\d{3}\W", piece) for piece in line[1:])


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


def _is_spaced(table: pa.Table) -> bool:
    return any(name.startswith(" ") for name in table.column_names[1:]) or any(
        (pc.mean(pc.starts_with(column, " ")).as_py() or 0) >= _SPACED
        for column in table.columns[1:]
        if pa.types.is_string(column.type)
    )


def _multiline_cells(table: pa.Table, delimiter: str) -> Iterator[MultilineCell]:
    is_spaced = functools.cache(lambda: _is_spaced(table))
    width = table.num_columns
    for place, column in enumerate(table.columns):
        for chunk in column.chunks if pa.types.is_string(column.type) else ():
            content = bytes(chunk.buffers()[2] or b"")
            if b"\n" in content or b"\r" in content:
                cells = chunk.filter(pc.match_substring_regex(chunk, "[\r\n]"))
                for text in cells.to_pylist():
                    yield MultilineCell(text, place, width, delimiter, is_spaced())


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


def check_head(source: quotes.Text, rows: Sequence[Sequence[str]]) -> None:
    """Raises if a cell of the header, or of a title above it, has the delimiters of a row."""
    for cell in (cell for row in rows for cell in row if _LINE_BREAK.search(cell)):
        lines = (line.split(source.delimiter) for line in _LINE_BREAK.split(cell))
        if any(map(_has_cells, lines)):
            raise _swallowing(source, cell)


def check_evident(table: pa.Table) -> None:
    """Raises if a cell is only rows, and repeats cells of another column. All readers check it."""
    if not (source := _source(table)):
        return
    cells_of = functools.cache(lambda place: {*table.column(place).to_pylist()} - {""})
    for cell in _multiline_cells(table, source.delimiter):
        own, rows, _ = cell.split()
        if rows and len(own) == 1 and cell.is_rows():
            others = {*range(cell.width)} - {cell.place}
            if any(cells_of(p).intersection(cell.possible_labels(p)) for p in others):
                raise _swallowing(source, cell.text)


def check_any_column(table: pa.Table) -> None:
    """Raises if a cell consists of rows; for tables in which any text may be a secret.

    With no label to recognise, the writer's habits count too. One that escapes every quote
    leaves none to close a cut cell, so its file needs one more such line to be refused.
    """
    escapes_quotes = b"escapes quotes" in (table.schema.metadata or {})
    if source := _source(table):
        for cell in _multiline_cells(table, source.delimiter):
            if cell.is_rows(doubt=escapes_quotes):
                raise _swallowing(source, cell.text)


def check_labels(
    table: pa.Table, label: str, is_label: Callable[[pa.Array], np.ndarray]
) -> None:
    """Raises if a cell holds a label where the column `label` would stand.

    Args:
      is_label: Tells which texts are valid labels.
    """
    if not (source := _source(table)):
        return
    place = table.column_names.index(label)
    cell_with: dict[str, str] = {}
    for cell in _multiline_cells(table, source.delimiter):
        if cell.place != place:
            for piece in cell.possible_labels(place):
                cell_with.setdefault(piece, cell.text)
        elif cell.text.strip() and not is_label(pa.array([cell.text]))[0]:
            raise _swallowing(source, cell.text)
    if not cell_with:
        return
    pieces = pa.array([*cell_with], pa.string())
    is_swallowed = is_label(pieces)
    for padding in _PADDINGS:
        if not pc.any(pc.match_substring_regex(table[label], padding)).as_py():
            is_swallowed &= ~np.asarray(pc.match_substring_regex(pieces, padding))
    if is_swallowed.any():
        raise _swallowing(source, [*cell_with.values()][is_swallowed.argmax()])
