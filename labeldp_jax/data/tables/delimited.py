"""CSV and other delimited text. Every cell comes as it is, as text."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from labeldp_jax.data.tables import decoding, dialect, multiline, quotes
from labeldp_jax.data.tables.names import check_names
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

_LINE_END = re.compile(rb"\r\n|\r|\n")


def _without_blank_rows(table: pa.Table) -> pa.Table:
    is_blank = None
    for column in table.columns:
        is_empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
        if not pc.any(is_blank).as_py():
            return table
    return table.filter(pc.invert(is_blank))


def _blocks(source: quotes.Text, skipped: int) -> Iterator[tuple[int, bytes]]:
    """Yields blocks of whole rows after the first `skipped` lines, with their offsets."""
    ended_in_return = False
    for offset, rows in source.sound_rows():
        start = int(ended_in_return and rows.startswith(b"\n"))
        if rows:
            ended_in_return = rows.endswith(b"\r")
        for end in itertools.islice(_LINE_END.finditer(rows, start), skipped):
            start = end.end()
            skipped -= 1
        if start < len(rows):
            yield offset + start, rows[start:]


def _parsed(
    source: quotes.Text, offset: int, rows: bytes, width: int
) -> list[pa.ChunkedArray]:
    """Returns the columns of a block. Only in a table of one column is a blank line a row."""
    places = [str(i) for i in range(width)]
    ragged = []

    def on_ragged(row: csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"{source.delimiter}'):
            return "skip"
        ragged.append(row)
        return "error"

    # A first line to skip keeps Arrow from taking a cell's start for a byte order mark.
    content = b"\n" + quotes.with_literal_quotes(rows, source.delimiter)
    content.decode()  # Arrow would take bytes of another encoding for a damaged file.
    try:
        return csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(
                use_threads=False,
                block_size=2 * len(content) + 1,
                skip_rows=1,
                column_names=places,
            ),
            csv.ParseOptions(
                delimiter=source.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=width > 1,
                invalid_row_handler=on_ragged,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        ).columns
    except pa.ArrowInvalid:
        if not ragged:
            raise
    whole_row = rb"[\r\n]" + re.escape(ragged[0].text.encode()) + rb"[\r\n]"
    match = re.search(whole_row, content)
    above = content[1 : match.start() + 1] if match else b""
    line = source.line_at(offset) + len(_LINE_END.findall(above))
    raise DataError(
        f"Line {line} of {source.path} has {ragged[0].actual_columns} cells and the header "
        f"has {width}. Remove the line, or put quotes around a cell that holds "
        f"{source.delimiter!r}."
    )


def batches(path: Path, request: Request) -> Iterator[pa.Table]:
    """Yields the rows under the header, in tables whose metadata tell how they were read."""
    codec = decoding.codec_of(path, request.encoding)
    sniffed = dialect.sniff(path, codec)
    source = quotes.Text(path, codec, sniffed.delimiter)
    names = sniffed.names
    check_names(names)
    request.note_titles(path, sniffed.titles, sniffed.skipped)
    metadata = {
        "delimiter": sniffed.delimiter,
        "encoding": source.encoding,
        "path": os.fsencode(path),
        "header": "certain" if sniffed.is_certain else "uncertain",
        "titles": str(sniffed.titles),
    }
    if sniffed.escapes_quotes:
        metadata["escapes quotes"] = "yes"
    for offset, rows in _blocks(source, sniffed.skipped):
        columns = _parsed(source, offset, rows, len(names))
        table = pa.table(columns, names, metadata=metadata)
        multiline.check_evident(table)
        yield table if request.keep_empty_rows else _without_blank_rows(table)
