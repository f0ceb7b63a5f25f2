"""CSV dialect sniffing: a text table's delimiter and header."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from labeldp_jax.data.tables import decoding, multiline, names, quotes
from labeldp_jax.errors import DataError

SAMPLE_LINES = 200
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d+)?\s*")


class Dialect(NamedTuple):
    """How to read a file.

    Attributes:
      skipped: The lines before the first row: titles, and the header.
      titles: How many records stand above the header.
      names: The header's cells, as they are.
      is_certain: Whether no other choice of header or delimiter has any of these names.
      escapes_quotes: Whether the file shows that its writer escapes every quote in a cell.
    """

    delimiter: str
    skipped: int
    titles: int
    names: list[str]
    is_certain: bool
    escapes_quotes: bool


class Record(NamedTuple):
    """A row's cells, and the line on which it ends."""

    last_line: int
    cells: list[str]


def _first_lines(path: Path, codec: str) -> list[bytes]:
    """Returns the sample: the first `SAMPLE_LINES` lines.

    A sample of so many bytes would depend on the labels' lengths.
    """
    sample = b""
    lines: list[bytes] = []
    for block in decoding.blocks(path, codec, quotes.BLOCK_BYTES):
        sample += block
        lines = sample.splitlines(keepends=True)
        if len(lines) > SAMPLE_LINES or len(lines[-1]) > 2 * quotes.BLOCK_BYTES:
            break
    if lines and b"\0" in lines[0][:200]:
        raise DataError(
            f"{path} is not a text table. Save it as CSV or Parquet; or if it is UTF-16, give "
            "--encoding utf-16-le or utf-16-be."
        )
    return lines[:SAMPLE_LINES] or [b""]


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _records(lines: list[bytes], delimiter: str) -> list[Record]:
    """Returns the records that are not blank."""
    content = quotes.with_literal_quotes(b"".join(lines), delimiter)
    text = io.StringIO(content.decode(), newline="")
    reader = csv.reader(text, delimiter=delimiter)
    with _long_cells():
        return [Record(reader.line_num, row) for row in reader if "".join(row).strip()]


def _width(records: list[Record]) -> tuple[int, int]:
    """Returns how many records have the commonest width above 1, and that width."""
    counts = collections.Counter(len(row) for _, row in records if len(row) > 1)
    return max(((n, width) for width, n in counts.items()), default=(0, 1))


def _delimiter(parsed: dict[str, list[Record]]) -> str:
    """Returns the delimiter that splits the most records evenly."""
    splitting = [d for d, records in parsed.items() if _width(records[:1])[0]]
    # Under a wrong delimiter each line of a quoted text is a record, so those may be more.
    # The sample's end may have cut the last record short.
    if len(splitting) == 1:
        records = parsed[splitting[0]]
        if len({len(row) for _, row in records[:-1]}) <= 1:
            return splitting[0]
    # Decimal commas can split the rows evenly too, but not the header with them.
    return max(parsed, key=lambda d: _width(parsed[d]))


def _is_one_column(records: list[Record]) -> bool:
    widths = [len(row) for _, row in records]
    return len(widths) > 8 and widths[0] == 1 and widths.count(1) > len(widths) / 2


def _is_data(records: list[Record]) -> bool:
    """Tells whether the first record holds a number, or a cell that recurs in its column."""
    if not records:
        return False
    first, *later = (row for _, row in records)
    return any(map(_NUMBER.fullmatch, first)) or any(
        cell.strip() and cell == other
        for row in later
        if row != first
        for cell, other in zip(first, row, strict=False)
    )


def _leaves_index_unnamed(row: list[str], width: int) -> bool:
    """Tells whether the only cells without a name are the first, as pandas writes them."""
    named = [*itertools.dropwhile(lambda cell: not cell.strip(), row)]
    is_full = len(named) > 1 and all(map(str.strip, named))
    return len(row) == width and is_full and not _is_data([Record(0, named)])


def header(path: Path, records: list[Record]) -> Record:
    """Returns the first record that fills the table, with a name for each column."""
    records = [
        r
        for r in records
        if not r.cells[0].startswith("# ") or all(r.cells[1:] or [""])
    ]
    if not records:
        raise DataError(f"{path} is empty.")
    width = _width(records)[1]
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in records]
    fullest = max(
        n for n, (_, row) in zip(filled, records, strict=True) if len(row) == width
    )
    for place, (line, row) in enumerate(records):
        # A header may leave out the name of an index, and of empty columns at the end.
        if width - 1 <= len(row) <= width + 1 and filled[place] >= max(
            fullest - 1, min(fullest, 2)
        ):
            if len(row) < width and any(
                r[-1].strip() for _, r in records if len(r) == width
            ):
                if place == 0 and filled[place] == len(row):
                    # If it is the header, skipping it would make a row the header.
                    raise DataError(
                        f"Line {line} of {path} has {len(row)} cells and the rows have "
                        f"{width}. Give each column a name there, or remove it if it is "
                        "a title."
                    )
                continue
            return Record(line, [*row, ""][:width])
        if _leaves_index_unnamed(row, width) and _is_data(records[place + 1 :]):
            return Record(line, row)
    raise DataError(f"{path} has no header. Give each column a name in the first row.")


def _has_row_names(lines: list[bytes], records: list[Record]) -> bool:
    """Tells whether each row starts with a quoted name that the header lacks, as in R."""
    if len(records) < 2:
        return False
    (_, first), *rows = records
    # The sample's end may have cut the last one short.
    whole = rows if len(lines) < SAMPLE_LINES else rows[:-1]
    return (
        min(len(first), len(whole)) > 1
        and lines[0].startswith(b'"')
        and all(lines[line].startswith(b'"') for line, _ in records[:-1])
        and all(len(row) == len(first) + 1 and row[-1] for _, row in whole)
        and len({row[0] for _, row in rows}) == len(rows)
    )


def is_certain(header: list[str], rivals: list[str]) -> bool:
    """Tells whether `header` shares no name with the cells that might have been the header."""
    return not ({*map(names.key, header)} & {*map(names.key, rivals)}) - {""}


def sniff(path: Path, codec: str) -> Dialect:
    """Finds the dialect from the start of the file, and checks the quotes in all of it."""
    lines = _first_lines(path, codec)
    if declared := re.fullmatch(rb'"?sep=([\t -~])"?\s*', lines[0]):
        lines[0] = b"\n"
    delimiters = declared[1].decode() if declared else _DELIMITERS
    parsed = {d: _records(lines, d) for d in delimiters}
    delimiter = _delimiter(parsed)
    if is_one_column := _is_one_column(parsed[delimiter]):
        delimiter = next(iter(parsed))
    source = quotes.Text(path, codec, delimiter)
    escapes_quotes = source.check()
    records = parsed[delimiter]
    if is_one_column:
        skipped, column_names = records[0]
    elif _has_row_names(lines, records):
        skipped, column_names = records[0].last_line, ["", *records[0].cells]
    else:
        skipped, column_names = header(path, records)
    titles = [row for line, row in records if line < skipped]
    multiline.check_head(source, [*titles, column_names])
    header_cells = next(row for line, row in records if line == skipped)
    rivals = [
        cell
        for line, row in itertools.chain(*parsed.values())
        if line < skipped or (line == skipped and row != header_cells)
        for cell in row
    ]
    certain = is_certain(column_names, rivals)
    return Dialect(
        delimiter, skipped, len(titles), column_names, certain, escapes_quotes
    )
