"""Reads the first sheet of a workbook. Every cell comes as text, spelt by itself alone."""

import datetime
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from labeldp_jax.data.tables import dialect, names, objects
from labeldp_jax.data.tables.request import Request
from labeldp_jax.errors import DataError

_CELLS_PER_BATCH = 2**19


def is_workbook(path: Path) -> bool:
    """Tells whether the file's suffix is that of a spreadsheet."""
    return path.suffix.lower() in (".xlsx", ".xlsm", ".ods")


def _text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return objects.text(cell) or ""


def _rows(path: Path, request: Request) -> Iterator[list[str]]:
    try:
        import python_calamine as calamine
    except ImportError:
        raise DataError(
            f"Reading {path} needs pip install 'labeldp-jax[xlsx]'. Or save it as CSV."
        ) from None
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            visible = calamine.SheetVisibleEnum.Visible
            shown = [s.name for s in book.sheets_metadata if s.visible == visible]
            first = (shown or book.sheet_names)[0]
            others = [name for name in book.sheet_names if name != first]
            sheet = book.get_sheet_by_name(first)
    except calamine.CalamineError:
        raise DataError(
            f"{path} is damaged, locked by a password, or no workbook. Save it again."
        ) from None
    if others:
        request.notes.append(
            f"Only the sheet {first!r} of {path} was read, and not "
            f"{names.listed(others)}. To read another, move it to the front."
        )
    for row in sheet.iter_rows() if sheet.height else ():
        yield [*map(_text, row)]


def batches(path: Path, request: Request) -> Iterator[pa.Table]:
    """Yields the rows under the header, which is found as in a text table."""
    rows = _rows(path, request)
    top = [*itertools.islice(rows, dialect.SAMPLE_LINES)]
    numbered = itertools.starmap(dialect.Record, enumerate(top, 1))
    records = [record for record in numbered if "".join(record.cells).strip()]
    line, header = dialect.header(path, records)
    names.check_names(header)
    titles = [record.cells for record in records if record.last_line < line]
    request.note_titles(path, len(titles), line)
    is_certain = dialect.is_certain(header, [*itertools.chain(*titles)])
    metadata = {
        "header": "certain" if is_certain else "uncertain",
        "titles": str(len(titles)),
    }
    rows = itertools.chain(top[line:], rows)
    if not request.keep_empty_rows:
        rows = (row for row in rows if "".join(row).strip())
    while some := [*itertools.islice(rows, _CELLS_PER_BATCH // len(header))]:
        columns = [pa.array(cells, pa.string()) for cells in zip(*some, strict=True)]
        yield pa.table(columns, header, metadata=metadata)
