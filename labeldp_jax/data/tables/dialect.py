"""Finds how a text table was saved: its encoding, its delimiter and its header."""

import codecs
import collections
import contextlib
import csv
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from labeldp_jax.data.tables import quotes, spans
from labeldp_jax.data.tables.quotes import open_bytes
from labeldp_jax.errors import DataError

_SAMPLE_BYTES = 64
_SAMPLE_LINES = 200
_DELIMITERS = ",;\t|"
_BOMS = {
    codecs.BOM_UTF8: "utf8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Dialect(NamedTuple):
    """How to read a file.

    Attributes:
      skipped: The lines before the first row: titles, and the header.
      names: The header's cells, as they are.
      rivals: The cells that another choice of header or delimiter would take for names.
    """

    encoding: str
    delimiter: str
    skipped: int
    names: list[str]
    rivals: list[str]


def encoding(path: Path, sample: bytes) -> str:
    """Returns UTF-16, UTF-8 or else Windows-1252, for a file that starts with `sample`."""
    for mark, name in _BOMS.items():
        if sample.startswith(mark):
            return name
    if sample.count(0) > len(sample) / 4:
        return "utf-16-be" if sample[0] == 0 else "utf-16-le"
    decoder = codecs.getincrementaldecoder("utf8")()
    with open_bytes(path) as file:  # The first accent may come late.
        try:
            while block := file.read(2**22):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf8"


class _Record(NamedTuple):
    last_line: int
    cells: list[str]


def _first_lines(path: Path, codec: str) -> list[str]:
    """Counts in lines, since a sample of so many bytes would depend on the labels' lengths."""
    with io.TextIOWrapper(open_bytes(path), codec, "replace", newline="") as file:
        lines = iter(lambda: file.readline(quotes.BLOCK_BYTES), "")
        first = next(lines, "").removeprefix("\ufeff")
        if "\0" in first[:200]:
            raise DataError(f"{path} is not a text table. Save it as CSV or Parquet.")
        return [first, *itertools.islice(lines, _SAMPLE_LINES - 1)]


def _records(lines: list[str], delimiter: str) -> list[_Record]:
    """Returns each record that holds anything, up to any that is too long for `csv`."""
    reader = csv.reader(lines, delimiter=delimiter)
    records = []
    with contextlib.suppress(csv.Error):
        for row in reader:
            if "".join(row).strip():
                records.append(_Record(reader.line_num, row))
    return records


def _width(records: list[_Record]) -> tuple[int, int]:
    """Returns how many records have the commonest width above 1, and that width."""
    counts = collections.Counter(len(row) for _, row in records if len(row) > 1)
    return max(((n, width) for width, n in counts.items()), default=(0, 1))


def _delimiter(parsed: dict[str, list[_Record]]) -> str:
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


def _is_one_column(records: list[_Record]) -> bool:
    widths = [len(row) for _, row in records]
    return len(widths) > 8 and widths[0] == 1 and widths.count(1) > len(widths) / 2


def _header(path: Path, records: list[_Record]) -> _Record:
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
    for count, (line, row) in zip(filled, records, strict=True):
        # A header may leave out the name of an index, and of empty columns at the end.
        if width - 1 <= len(row) <= width + 1 and count >= max(
            fullest - 1, min(fullest, 2)
        ):
            if len(row) < width and any(
                r[-1].strip() for _, r in records if len(r) == width
            ):
                continue
            return _Record(line, [*row, ""][:width])
    raise DataError(f"{path} has no header. Give each column a name in the first row.")


def sniff(path: Path) -> Dialect:
    """Finds the dialect from the start of the file, and checks the quotes in all of it."""
    with open_bytes(path) as file:
        codec = encoding(path, file.read(_SAMPLE_BYTES))
    lines = _first_lines(path, codec)
    if declared := re.fullmatch(r'"?sep=([\t -~])"?\s*', lines[0]):
        lines[0] = "\n"
    parsed = {d: _records(lines, d) for d in (declared[1] if declared else _DELIMITERS)}
    delimiter = _delimiter(parsed)
    if is_one_column := _is_one_column(parsed[delimiter]):
        delimiter = next(iter(parsed))
    source = quotes.Text(path, codec, delimiter)
    source.check()
    records = parsed[delimiter]
    skipped, names = records[0] if is_one_column else _header(path, records)
    titles = [row for line, row in records if line < skipped]
    spans.check_head(source, titles, names)
    own = next(row for line, row in records if line == skipped)
    rivals = [
        cell
        for line, row in itertools.chain(*parsed.values())
        if line < skipped or (line == skipped and row != own)
        for cell in row
    ]
    return Dialect(codec, delimiter, skipped, names, rivals)
